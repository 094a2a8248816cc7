"""Continuous batching: replies of unequal length, generated side by side on one paged KV cache.

    until every reply is done:
        1. give each free slot to a waiting request
        2. prefill the new prompts, less any prefix that some slot has already cached
        3. allocate each row the blocks for its next tokens; if they run out, preempt the shortest
        4. decode a few steps, over only the live rows; or if they are few, one step with guesses
        5. hand back what has finished, and close the gaps that nobody is waiting for

A preempted row is prefilled again, with what it had generated. Each of its positions has its
own random number, so it goes on to the same tokens.

A coroutine's next request goes on in the same slot, so a guided reply keeps its cache.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from model import Model
from sampler import Completion, Coroutine, Request, Sampling, batches, sample_choice
from sparring.fast.blocks import BlockTables
from sparring.fast.cpu import pack_adapter
from sparring.fast.decode import BLOCK, PagedCache, blocks_for
from sparring.fast.flash import MOST_BLOCKS
from sparring.fast.kernels import fastest_step
from sparring.fast.prefixes import common_prefix_length
from sparring.fast.scoring import SharingSampler
from sparring.fast.speculation import (
    MOST_GUESSES,
    SHORT,
    Speculator,
    Text,
    costs_of,
    slots_with_riders,
)
from sparring.system.ranks import progress

WORTH_A_PREFILL = 24  # fewer new tokens than this ride along in decode steps, which run anyway
PATIENCE = 5  # on a GPU, bursts' worth of steps between two prefill passes, which wait for Python
LOOKAHEAD = 2 * BLOCK  # a row comes in only if every row then has room for this many more tokens


@dataclass
class Row:
    """One reply in the batch, with the request that it is now on."""

    coroutine: Coroutine[Any]
    request: Request
    length: int = 0  # the host's copy of PagedCache.length; 0 until the request is loaded
    earlier: Completion = field(default_factory=lambda: Completion([], []))  # before a preemption
    text: Text | None = None  # once it is loaded, if it is long enough to guess for

    @property
    def prompt(self) -> list[int]:
        return [*self.request.ids, *self.earlier.ids]

    @property
    def limit(self) -> int:
        return len(self.request.ids) + self.request.max_tokens


class FastSampler(SharingSampler):
    """The scheduler: it decides which request is in which slot. decode.py does the computing."""

    def __init__(
        self,
        model: Model,
        max_num_seqs: int,
        max_model_len: int,
        batch_tokens: int = 2048,
        graphs: bool = True,
        fused: bool = False,
        cache_tokens: int = 0,  # with none, every slot has room for the whole context
        speculates: bool = True,
    ):
        context = max_model_len
        most_slots = MOST_BLOCKS // blocks_for(context)
        slots = min(max_num_seqs, most_slots)
        super().__init__(model, slots, context, batch_tokens)
        needed = blocks_for(cache_tokens) if cache_tokens else slots * blocks_for(context)
        blocks = max(needed, blocks_for(context), slots) + 2  # block 0, and one to copy into
        self.speculates, self.costs = speculates, costs_of(model.config, model.device, model.dtype)
        all_slots = min(slots_with_riders(slots, model.device.type), most_slots)
        self.kv_cache = PagedCache(model, all_slots, context, blocks)
        self.step = fastest_step(self.kv_cache, graphs, fused)
        # Decode steps between two looks at which rows have finished. Each makes a GPU wait.
        self.burst = 16 if model.device.type == "cuda" else 1

    @torch.inference_mode()
    def run(self, coroutines: Sequence[Coroutine[Any]], adapter: str, sampling: Sampling) -> None:
        self.model.use(adapter)
        requests = self.advance(dict.fromkeys(coroutines))
        # Moves with nothing written before them need no cache, and all fit in a pass or two.
        while requests and all(request.choices for request in requests.values()):
            completions = self.choose(list(requests.values()), sampling)
            requests = self.advance(dict(zip(requests, completions, strict=True)))
        if requests:
            self.schedule([Row(*each) for each in requests.items()], sampling)

    def schedule(self, waiting: Sequence[Row], sampling: Sampling) -> None:
        pack_adapter(self.model)
        # What is in the cache is from other weights, so it starts empty.
        self.waiting = deque(waiting)
        self.blocks = BlockTables(self.kv_cache)
        self.speculator = Speculator(self.kv_cache, self.blocks, self.step, self.costs)
        self.cached: list[Sequence[int]] = [()] * self.max_num_seqs  # the ids that each slot holds
        self.is_full = False  # a row has found no room, and none has finished since
        self.steps = 0  # since the last prefill pass
        self.kv_cache.park(slice(None))
        rows: list[Row] = []  # rows[i] is in slot i, so the live rows are always the first ones
        with progress("sampling") as bar:
            while rows or self.waiting:
                self.admit(rows)  # 1.
                self.prefill_new(rows)  # 2.
                self.allocate_or_preempt(rows)  # 3.
                finished, written = self.decode(rows, sampling) if rows else ([], 0)  # 4.
                self.finish(finished, rows, sampling)  # 5.
                left = len(rows) + len(self.waiting)
                bar.set_postfix_str(f"{left} of {len(waiting)} left", refresh=False)
                bar.update(written)

    def admit(self, rows: list[Row]) -> None:
        if self.is_full and rows:
            return
        while self.waiting and len(rows) < self.max_num_seqs:
            rows.append(self.waiting.popleft())

    def prefill_new(self, rows: list[Row]) -> None:
        """Get each new request's prompt into the cache. Those that find no room go back to wait."""
        # For each new request, the tokens that its own slot lacks.
        lacking = {}
        for slot, row in enumerate(rows):
            if row.length == 0:
                held = common_prefix_length(row.prompt, self.cached[slot])
                lacking[slot] = len(row.prompt) - held
        has_waited = self.steps >= PATIENCE * self.burst
        is_due = self.burst == 1 or has_waited or 2 * len(lacking) > len(rows)
        new_slots = [slot for slot in lacking if is_due or lacking[slot] < WORTH_A_PREFILL]
        if not new_slots:
            return
        for slot, row in enumerate(rows):  # those that are under way come first
            if row.length:
                self.blocks.allocate(slot, min(row.length + LOOKAHEAD, row.limit))
        # A token that is only attended to takes far less room than one that is computed.
        costs = [max(lacking[slot], len(rows[slot].prompt) // 8) for slot in new_slots]
        for batch in batches(costs, 2 * self.batch_tokens):
            if not self.prefill({slot: rows[slot] for slot in new_slots[batch]}):
                break
        left_out = [slot for slot in new_slots if rows[slot].length == 0]
        for slot in reversed(left_out):
            self.preempt(slot, rows)
        self.is_full = len(left_out) == len(new_slots)

    def prefill(self, rows: dict[int, Row]) -> bool:
        """Reuse what some slot holds, and compute the rest in one pass. False if room ran out."""
        prompts = {}
        for slot, row in rows.items():
            prompt = row.prompt[:-1]  # the last id is left for the decode step
            self.reuse_cache(slot, prompt)
            if not self.blocks.allocate(slot, min(len(prompt) + LOOKAHEAD, row.limit)):
                break
            prompts[slot] = prompt

        todo = {slot: ids for slot, ids in prompts.items() if len(ids) > len(self.cached[slot])}
        starts = [len(self.cached[slot]) for slot in todo]
        new_tokens = [len(ids) - start for ids, start in zip(todo.values(), starts, strict=True)]
        has_latents = any(min(ids) < 0 for ids in todo.values())  # a decode step cannot read one
        # A decode step costs a GPU the same with a few more rows. A CPU pays for each.
        cost = sum(new_tokens) if self.burst == 1 else max(new_tokens, default=0)
        if cost >= WORTH_A_PREFILL or has_latents:
            self.steps = 0
            self.blocks.upload()
            self.kv_cache.prefill(list(todo), list(todo.values()), starts)
            self.blocks.merge_equal(todo)
            for slot, prompt in todo.items():
                self.cached[slot] = prompt
        for slot in prompts:
            rows[slot].length = len(self.cached[slot]) + 1
            self.upload_request(slot, rows[slot])
        return len(prompts) == len(rows)

    def reuse_cache(self, slot: int, prompt: Sequence[int]) -> None:
        """Prefix caching: begin with the longest prefix of `prompt` that any slot holds."""
        source = slot
        longest = common_prefix_length(prompt, self.cached[slot])
        for other, ids in enumerate(self.cached):
            may_be_longer = longest < len(ids) and longest < len(prompt)
            if may_be_longer and ids[longest] == prompt[longest]:
                shared = common_prefix_length(prompt, ids)
                if shared > longest:
                    source, longest = other, shared
        self.cached[slot] = prompt[: self.blocks.fork(source, slot, longest)]

    def upload_request(self, slot: int, row: Row) -> None:
        """Copy a request into the tensors that the decode step reads."""
        cache, request, prompt = self.kv_cache, row.request, row.prompt
        cache.ids[slot, : len(prompt)] = torch.tensor(prompt)
        cache.uniforms[slot, len(request.ids) : row.limit] = request.uniforms()
        cache.length[slot], cache.given[slot] = row.length, len(prompt)
        cache.limit[slot] = row.limit
        cache.stops[slot] = as_mask(request.stop_ids, self.model.vocab, self.model.device)
        if self.guesses_for(request):
            row.text = Text(prompt, len(prompt), row.limit, request.stop_ids)

    def guesses_for(self, request: Request) -> bool:
        return self.speculates and request.max_tokens > SHORT

    def allocate_or_preempt(self, rows: list[Row]) -> None:
        """The shortest row is the cheapest to compute again."""

        def has_room(slot: int, row: Row) -> bool:
            return self.blocks.allocate(slot, min(row.length + self.burst - 1, row.limit))

        while not all(has_room(slot, row) for slot, row in enumerate(rows)):
            self.preempt(min(range(len(rows)), key=lambda slot: rows[slot].length), rows)
            self.is_full = True

    def preempt(self, slot: int, rows: list[Row]) -> None:
        """Free a row's blocks, and put it first among the waiting."""
        row = rows[slot]
        self.waiting.appendleft(Row(row.coroutine, row.request, 0, self.completion(slot, row)))
        self.close_gap(slot, rows)

    def decode(self, rows: list[Row], sampling: Sampling) -> tuple[list[int], int]:
        """A burst of steps, or one with riders. Returns the finished slots and the tokens added."""
        cache = self.kv_cache
        loaded = {slot: row for slot, row in enumerate(rows) if row.length}  # the others sit it out
        lengths = [row.length or len(self.cached[slot]) + 1 for slot, row in enumerate(rows)]
        # A row that is still reading its prompt has nothing to guess.
        texts = {s: r.text for s, r in loaded.items() if r.text and r.length >= r.text.given}
        riders = self.speculator.choose(texts, lengths) if texts else []
        self.blocks.upload()
        if riders:
            self.speculator.decode(texts, riders, lengths, sampling)
            self.steps += 1
        else:
            burst = 1 if texts and self.speculator.has_paid_lately else self.burst
            steps = min(burst, max((r.limit - r.length for r in loaded.values()), default=0))
            span = cache.span_for([min(length + steps - 1, cache.context) for length in lengths])
            for _ in range(steps):
                self.step(len(rows), span, sampling)
            self.steps += burst

        lengths, limits, last_ids = cache.ends(len(rows), max(self.burst, MOST_GUESSES + 1))
        written = sum(lengths[slot] - row.length for slot, row in loaded.items())
        for slot, row in loaded.items():
            if row.length < len(row.request.ids):  # it was still reading its prompt
                self.cached[slot] = row.request.ids[: lengths[slot] - 1]
            row.length = lengths[slot]
            if row.text and (new := row.length - len(row.text.ids)) > 0:
                row.text.ids += last_ids[slot][-new:]
        finished = [slot for slot in loaded if lengths[slot] >= limits[slot]]
        return finished, written

    def completion(self, slot: int, row: Row) -> Completion:
        """All that a row has written for its request so far."""
        new = slice(len(row.request.ids) + len(row.earlier.ids), row.length)
        ids, logprobs = self.kv_cache.ids[slot, new], self.kv_cache.logprobs[slot, new]
        return Completion(row.earlier.ids + ids.tolist(), row.earlier.logprobs + logprobs.tolist())

    def finish(self, finished: Sequence[int], rows: list[Row], sampling: Sampling) -> None:
        """Send each finished request's completion to its coroutine, which may ask for more."""
        completions = {slot: self.completion(slot, rows[slot]) for slot in finished}
        # The step knows no choices. Its token is put aside, and one is picked from the same state.
        if choosers := [slot for slot in finished if rows[slot].request.choices]:
            choices = [rows[slot].request.choices for slot in choosers]
            found = self.among(self.kv_cache.hidden[choosers], choices, sampling.temperature)
            for slot, logprobs in zip(choosers, found, strict=True):
                completions[slot] = sample_choice(rows[slot].request, logprobs)
        for slot in reversed(finished):
            row, self.is_full = rows[slot], False
            self.cached[slot] = [*row.request.ids, *completions[slot].ids[:-1]]
            if asked := self.advance({row.coroutine: completions[slot]}):
                rows[slot] = Row(row.coroutine, asked[row.coroutine])
            elif self.waiting:
                rows[slot] = self.waiting.popleft()
            else:
                self.close_gap(slot, rows)

    def close_gap(self, slot: int, rows: list[Row]) -> None:
        """Move the last row into a slot that nobody is waiting for, so that the batch shrinks."""
        last_slot = len(rows) - 1
        last_row = rows.pop()
        if slot < last_slot:
            self.kv_cache.move(last_slot, slot)
            self.blocks.assign(slot, self.blocks.tables[last_slot])
            rows[slot], self.cached[slot] = last_row, self.cached[last_slot]
        self.blocks.assign(last_slot, [])
        self.cached[last_slot] = ()
        self.kv_cache.park(last_slot)


@lru_cache(maxsize=64)
def as_mask(ids: frozenset[int], vocab: int, device: torch.device) -> Tensor:
    """[vocab] True at these ids."""
    mask = torch.zeros(vocab, dtype=torch.bool)
    mask[torch.tensor(list(ids), dtype=torch.long)] = True
    return mask.to(device)
