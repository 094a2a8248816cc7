"""Continuous batching: many replies of unequal length, written on a fixed number of cache slots.

    until every reply is done:
        1. give each free slot to a waiting request
        2. prefill the new prompts, less any prefix that some slot has already cached
        3. decode a few steps, over only the live rows and only as far as the longest of them
        4. hand back what has finished, and close the gaps that nobody is waiting for

A reply is made by a *writer*: a Python generator that yields a Request and is sent its Completion.
It may then yield a longer request, which goes on in the same slot. That is how reply.py guides a
reply while the decode loop knows only stop ids and budgets.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from decode import KVCache, Sampling
from engine.cuda import fastest_step
from engine.requests import BaseSampler, Completion, Request, Writer, as_mask
from machinery.compat import keep_attributes
from machinery.ranks import progress
from model import Model
from prefixes import batches, common_prefix_length

WORTH_A_PREFILL = 24  # fewer new tokens than this ride along in decode steps, which run anyway


@dataclass
class Row:
    """One reply in the batch, with the request that it is now on."""

    writer: Writer
    request: Request
    length: int = 0  # the host's copy of KVCache.length; 0 until the request is loaded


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
    ):
        super().__init__(model, context, batch_tokens)
        padded_context = context + -context % 16  # CUDA's attention likes whole tiles
        self.kv_cache = KVCache(model, slots, padded_context)
        self.cached: list[Sequence[int]] = []  # the ids whose keys and values each slot holds

        self.step: Callable[[int, int, Sampling], None] = self.kv_cache.step
        self.burst = 1  # decode steps between two looks at which rows have finished
        if model.device.type == "cuda":
            self.step = fastest_step(self.kv_cache, graphs, fused)
            self.burst = 16  # each look makes the GPU wait for Python

    @torch.inference_mode()
    def generate(self, writers: Sequence[Writer], adapter: str, sampling: Sampling) -> None:
        waiting = deque(Row(writer, self.checked(next(writer))) for writer in writers)
        self.model.use(adapter)
        self.cached = [()] * self.kv_cache.count  # what other weights computed is of no use now
        self.kv_cache.limit.zero_()
        rows: list[Row] = []  # rows[i] is in slot i, so the live rows are always the first ones
        with progress("sampling") as bar:
            while rows or waiting:
                while waiting and len(rows) < self.kv_cache.count:  # 1.
                    rows.append(waiting.popleft())
                self.load(rows)  # 2.
                finished, written = self.decode(rows, sampling)  # 3.
                for slot in reversed(finished):  # 4.
                    wants_more = self.hand_over(slot, rows[slot])
                    if wants_more:
                        continue
                    if waiting:
                        rows[slot] = waiting.popleft()
                    else:
                        self.close_gap(slot, rows)
                left = len(rows) + len(waiting)
                bar.set_postfix_str(f"{left} of {len(writers)} replies left", refresh=False)
                bar.update(written)

    def load(self, rows: list[Row]) -> None:
        """Put each new request into its slot, and get its prompt into the cache."""
        new_slots = [slot for slot, row in enumerate(rows) if row.length == 0]
        lengths = [len(rows[slot].request.ids) for slot in new_slots]
        for batch in batches(lengths, self.batch_tokens):
            # A prompt's last id is left for the decode step, which samples what follows it.
            self.prefill({slot: rows[slot].request.ids[:-1] for slot in new_slots[batch]})
        for slot in new_slots:
            rows[slot].length = len(self.cached[slot]) + 1
            self.write_request(slot, rows[slot])

    def prefill(self, prompts: dict[int, Sequence[int]]) -> None:
        """Cache each slot's prompt: copy what some slot holds, and compute the rest in one pass."""
        for slot, prompt in prompts.items():
            self.reuse_cache(slot, prompt)
        slots = [slot for slot in prompts if len(prompts[slot]) > len(self.cached[slot])]
        starts = [len(self.cached[slot]) for slot in slots]
        new_tokens = sum(len(prompts[slot]) for slot in slots) - sum(starts)
        has_latents = any(min(prompts[slot]) < 0 for slot in slots)  # a decode step cannot read one
        if new_tokens >= WORTH_A_PREFILL or has_latents:
            self.kv_cache.prefill(slots, [prompts[slot] for slot in slots], starts)
            for slot in slots:
                self.cached[slot] = prompts[slot]

    def reuse_cache(self, slot: int, prompt: Sequence[int]) -> None:
        """Prefix caching: begin with the longest prefix of `prompt` that any slot holds."""
        source, longest = slot, common_prefix_length(prompt, self.cached[slot])
        for other, ids in enumerate(self.cached):
            may_be_longer = longest < len(ids) and longest < len(prompt)
            if may_be_longer and ids[longest] == prompt[longest]:
                shared = common_prefix_length(prompt, ids)
                if shared > longest:
                    source, longest = other, shared
        if source != slot:
            self.kv_cache.copy_cache(source, slot, longest)
        self.cached[slot] = prompt[:longest]

    def write_request(self, slot: int, row: Row) -> None:
        """Copy a request into the tensors that the decode step reads."""
        cache, request = self.kv_cache, row.request
        vocab, device = self.model.vocab, self.model.device
        given = len(request.ids)
        limit = given + request.budget
        cache.ids[slot, :given] = torch.tensor(request.ids)
        cache.uniforms[slot, given:limit] = request.uniforms()
        cache.length[slot], cache.given[slot], cache.limit[slot] = row.length, given, limit
        cache.stops[slot] = as_mask(request.stops, vocab, device)
        if request.choices:
            cache.banned[slot] = ~as_mask(frozenset(request.choices), vocab, device)
        else:
            cache.banned[slot] = False

    def decode(self, rows: list[Row], sampling: Sampling) -> tuple[list[int], int]:
        """A burst of steps.

        Returns the slots that have finished, and the tokens that were added.
        """
        cache = self.kv_cache
        most_left = max(len(row.request.ids) + row.request.budget - row.length for row in rows)
        steps = min(self.burst, most_left)
        span = min(max(row.length for row in rows) + steps - 1, cache.context)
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

    def hand_over(self, slot: int, row: Row) -> bool:
        """Send a finished request's completion to its writer. True if the writer asks for more."""
        given = len(row.request.ids)
        ids = self.kv_cache.ids[slot, : row.length].tolist()
        logprobs = self.kv_cache.logprobs[slot, given : row.length].tolist()
        self.cached[slot] = ids[:-1]
        try:
            request = row.writer.send(Completion(ids[given:], logprobs))
        except StopIteration:
            return False
        row.request, row.length = self.checked(request), 0
        return True

    def close_gap(self, slot: int, rows: list[Row]) -> None:
        """Move the last row into a slot that nobody is waiting for, so that the batch shrinks."""
        last_slot = len(rows) - 1
        last_row = rows.pop()
        if slot < last_slot:
            tokens = max(last_row.length, len(self.cached[last_slot]))
            self.kv_cache.move(last_slot, slot, tokens)
            rows[slot], self.cached[slot] = last_row, self.cached[last_slot]


# Names from the first release.
Scribe, shared_start = BaseSampler, common_prefix_length
keep_attributes(Sampler, slots="kv_cache")
