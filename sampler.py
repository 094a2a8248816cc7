"""Continuous batching: many replies of unequal length, written side by side on one paged KV cache.

    until every reply is done:
        1. give each free slot to a waiting request
        2. prefill the new prompts, less any prefix that some slot has already cached
        3. find each row the blocks for its next tokens; if they run out, the shortest row waits
        4. decode a few steps, over only the live rows
        5. hand back what has finished, and close the gaps that nobody is waiting for

A row that had to wait is prefilled again, with what it had written. Each of its positions has its
own random number, so it goes on to the same tokens.

A reply is made by a *writer*: a Python generator that yields a Request and is sent its Completion.
It may then yield a longer request, which goes on in the same slot. That is how reply.py guides a
reply while the decode loop knows only stop ids and budgets.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from blocks import BlockTables
from decode import BLOCK, KVCache, Sampling, blocks_for
from engine.fastest import fastest_step
from engine.pairs import PairedModel
from engine.requests import BaseSampler, Completion, Request, Writer, as_mask
from machinery.compat import keep_attributes
from machinery.ranks import progress
from model import Model
from prefixes import batches, common_prefix_length

WORTH_A_PREFILL = 24  # fewer new tokens than this ride along in decode steps, which run anyway
LOOKAHEAD = 2 * BLOCK  # a row comes in only if every row then has room for this many more tokens


@dataclass
class Row:
    """One reply in the batch, with the request that it is now on."""

    writer: Writer
    request: Request
    length: int = 0  # the host's copy of KVCache.length; 0 until the request is loaded
    earlier: Completion = field(default_factory=lambda: Completion([], []))  # before it had to wait

    @property
    def prompt(self) -> list[int]:
        return [*self.request.ids, *self.earlier.ids]

    @property
    def limit(self) -> int:
        return len(self.request.ids) + self.request.budget


class Sampler(BaseSampler):
    """The scheduler: it decides which request is in which slot. decode.py does the computing."""

    def __init__(
        self,
        model: Model,
        slots: int,
        context: int,
        batch_tokens: int = 2048,
        graphs: bool = True,
        fused: bool = False,
        cache_tokens: int = 0,
        pair: tuple[str, ...] = (),
    ):
        """With no `cache_tokens`, every slot has room for the whole context.

        The two adapters of a `pair` can write in one batch.
        """
        super().__init__(model, context, batch_tokens, pair)
        needed = blocks_for(cache_tokens) if cache_tokens else slots * blocks_for(context)
        blocks = max(needed, blocks_for(context), slots) + 2  # block 0, and one to copy into
        self.paired = PairedModel(model) if pair else None
        self.kv_cache = KVCache(self.paired or model, slots, context, blocks)
        self.step = fastest_step(self.kv_cache, graphs, fused)
        # Decode steps between two looks at which rows have finished. Each makes a GPU wait.
        self.burst = 16 if model.device.type == "cuda" else 1
        self.start_afresh("")

    def start_afresh(self, adapter: str) -> None:
        """What other weights have computed is of no use now."""
        self.adapter, self.blocks = adapter, BlockTables(self.kv_cache)
        self.waiting: deque[Row] = deque()
        self.is_full = False  # a row has found no room, and none has finished since
        # For each slot, the ids whose keys and values it holds, and the adapter that made them.
        self.cached: list[Sequence[int]] = [()] * self.kv_cache.count
        self.cached_by = [adapter] * self.kv_cache.count
        self.kv_cache.limit.zero_()

    @torch.inference_mode()
    def generate(self, writers: Sequence[Writer], adapter: str, sampling: Sampling) -> None:
        self.start_afresh(adapter)
        self.waiting.extend(Row(writer, self.checked(next(writer))) for writer in writers)
        self.model.use(adapter)
        if self.paired:
            self.paired.use_both(adapter, next(name for name in self.pair if name != adapter))
        rows: list[Row] = []  # rows[i] is in slot i, so the live rows are always the first ones
        with progress("sampling") as bar:
            while rows or self.waiting:
                self.admit(rows)  # 1.
                self.load(rows)  # 2.
                self.make_room(rows)  # 3.
                finished, written = self.decode(rows, sampling) if rows else ([], 0)  # 4.
                for slot in reversed(finished):  # 5.
                    self.is_full = False
                    wants_more = self.hand_over(slot, rows[slot])
                    if wants_more:
                        continue
                    if self.waiting:
                        rows[slot] = self.waiting.popleft()
                    else:
                        self.close_gap(slot, rows)
                left = len(rows) + len(self.waiting)
                bar.set_postfix_str(f"{left} of {len(writers)} left", refresh=False)
                bar.update(written)

    def admit(self, rows: list[Row]) -> None:
        if self.is_full and rows:
            return
        while self.waiting and len(rows) < self.kv_cache.count:
            rows.append(self.waiting.popleft())

    def load(self, rows: list[Row]) -> None:
        """Get each new request's prompt into the cache. Those that find no room go back to wait."""
        new_slots = [slot for slot, row in enumerate(rows) if row.length == 0]
        if not new_slots:
            return
        for slot, row in enumerate(rows):  # those that are under way come first
            if row.length:
                self.blocks.grow(slot, min(row.length + LOOKAHEAD, row.limit))
        for adapter in dict.fromkeys(self.adapter_of(rows[slot]) for slot in new_slots):
            own_slots = [slot for slot in new_slots if self.adapter_of(rows[slot]) == adapter]
            for batch in batches((len(rows[slot].prompt) for slot in own_slots), self.batch_tokens):
                if not self.prefill({slot: rows[slot] for slot in own_slots[batch]}, adapter):
                    break
        left_out = [slot for slot in new_slots if rows[slot].length == 0]
        for slot in reversed(left_out):
            self.send_back(slot, rows)
        self.is_full = len(left_out) == len(new_slots)

    def adapter_of(self, row: Row) -> str:
        return row.request.adapter if self.paired and row.request.adapter else self.adapter

    def prefill(self, rows: dict[int, Row], adapter: str) -> bool:
        """Reuse what some slot holds, and compute the rest in one pass. False if room ran out."""
        prompts = {}
        for slot, row in rows.items():
            prompt = row.prompt[:-1]  # the last id is left for the decode step
            if self.cached_by[slot] != adapter:
                self.cached[slot], self.cached_by[slot] = (), adapter
            self.reuse_cache(slot, prompt)
            if not self.blocks.grow(slot, min(len(prompt) + LOOKAHEAD, row.limit)):
                break
            prompts[slot] = prompt

        todo = {slot: ids for slot, ids in prompts.items() if len(ids) > len(self.cached[slot])}
        starts = [len(self.cached[slot]) for slot in todo]
        new_tokens = sum(map(len, todo.values())) - sum(starts)
        has_latents = any(min(ids) < 0 for ids in todo.values())  # a decode step cannot read one
        self.kv_cache.is_second[list(prompts)] = adapter != self.adapter
        if new_tokens >= WORTH_A_PREFILL or has_latents:
            self.blocks.upload()
            self.kv_cache.prefill(list(todo), list(todo.values()), starts)
            self.blocks.merge_equal(todo)
            for slot, prompt in todo.items():
                self.cached[slot] = prompt
        for slot in prompts:
            rows[slot].length = len(self.cached[slot]) + 1
            self.write_request(slot, rows[slot])
        return len(prompts) == len(rows)

    def reuse_cache(self, slot: int, prompt: Sequence[int]) -> None:
        """Prefix caching: begin with the longest prefix of `prompt` that any slot holds."""
        source, longest = slot, common_prefix_length(prompt, self.cached[slot])
        for other, ids in enumerate(self.cached):
            may_be_longer = longest < len(ids) and longest < len(prompt)
            if may_be_longer and ids[longest] == prompt[longest]:
                shared = common_prefix_length(prompt, ids)
                if shared > longest and self.cached_by[other] == self.cached_by[slot]:
                    source, longest = other, shared
        self.cached[slot] = prompt[: self.blocks.fork(source, slot, longest)]

    def write_request(self, slot: int, row: Row) -> None:
        """Copy a request into the tensors that the decode step reads."""
        cache, request, prompt = self.kv_cache, row.request, row.prompt
        vocab, device = self.model.vocab, self.model.device
        cache.ids[slot, : len(prompt)] = torch.tensor(prompt)
        cache.uniforms[slot, len(request.ids) : row.limit] = request.uniforms()
        cache.length[slot], cache.given[slot] = row.length, len(prompt)
        cache.limit[slot] = row.limit
        cache.stops[slot] = as_mask(request.stops, vocab, device)
        if request.choices:
            cache.banned[slot] = ~as_mask(frozenset(request.choices), vocab, device)
        else:
            cache.banned[slot] = False

    def make_room(self, rows: list[Row]) -> None:
        """Preemption. The shortest row is the cheapest to compute again."""

        def has_room(slot: int, row: Row) -> bool:
            return self.blocks.grow(slot, min(row.length + self.burst - 1, row.limit))

        while not all(has_room(slot, row) for slot, row in enumerate(rows)):
            self.send_back(min(range(len(rows)), key=lambda slot: rows[slot].length), rows)
            self.is_full = True

    def send_back(self, slot: int, rows: list[Row]) -> None:
        """Free a row's blocks, and put it first among the waiting."""
        row = rows[slot]
        self.waiting.appendleft(Row(row.writer, row.request, 0, self.written(slot, row)))
        self.close_gap(slot, rows)

    def decode(self, rows: list[Row], sampling: Sampling) -> tuple[list[int], int]:
        """A burst of steps. Returns the slots that have finished, and the tokens added."""
        cache = self.kv_cache
        steps = min(self.burst, max(row.limit - row.length for row in rows))
        span = min(max(row.length for row in rows) + steps - 1, cache.context)
        self.blocks.upload()
        for _ in range(steps):
            self.step(len(rows), span, sampling)

        state = torch.cat([cache.length, cache.limit], dim=1)[: len(rows)]  # [rows, 2]
        lengths, limits = state.T.tolist()  # the one read from the device
        written = sum(lengths) - sum(row.length for row in rows)
        for slot, row in enumerate(rows):
            if row.length < len(row.request.ids):  # it was still reading its prompt
                self.cached[slot] = row.request.ids[: lengths[slot] - 1]
            row.length = lengths[slot]
        finished = [slot for slot in range(len(rows)) if lengths[slot] >= limits[slot]]
        return finished, written

    def written(self, slot: int, row: Row) -> Completion:
        """All that a row has written for its request so far."""
        new = slice(len(row.request.ids) + len(row.earlier.ids), row.length)
        ids, logprobs = self.kv_cache.ids[slot, new], self.kv_cache.logprobs[slot, new]
        return Completion(row.earlier.ids + ids.tolist(), row.earlier.logprobs + logprobs.tolist())

    def hand_over(self, slot: int, row: Row) -> bool:
        """Send a finished request's completion to its writer. True if the writer asks for more."""
        completion = self.written(slot, row)
        self.cached[slot] = [*row.request.ids, *completion.ids[:-1]]
        try:
            request = row.writer.send(completion)
        except StopIteration:
            return False
        row.request, row.length, row.earlier = self.checked(request), 0, Completion([], [])
        return True

    def close_gap(self, slot: int, rows: list[Row]) -> None:
        """Move the last row into a slot that nobody is waiting for, so that the batch shrinks."""
        last_slot = len(rows) - 1
        last_row = rows.pop()
        if slot < last_slot:
            self.kv_cache.move(last_slot, slot, last_row.length)
            self.blocks.assign(slot, self.blocks.tables[last_slot])
            rows[slot], self.cached[slot] = last_row, self.cached[last_slot]
            self.cached_by[slot] = self.cached_by[last_slot]
        self.blocks.assign(last_slot, [])
        self.cached[last_slot] = ()
        self.kv_cache.park(last_slot)


# Names from the first release.
Scribe, shared_start = BaseSampler, common_prefix_length
keep_attributes(Sampler, slots="kv_cache")
