"""Continuous batching: replies of unequal length, generated side by side on one paged KV cache.

    until every reply is done:
        1. prefill the new prompts, less any prefix that some slot has already cached
        2. allocate each row the blocks for its next tokens; if they run out, preempt the shortest
        3. decode a few steps, over only the live rows; or if they are few, one step with guesses
        4. hand back what has finished
        5. give free slots to waiting requests while the cache has room, and close the other gaps

A preempted row is prefilled again, with what it had generated. Each of its positions has its
own random number, so it goes on to the same tokens.

A coroutine's next request goes on in the same slot, so a guided reply keeps its cache.
"""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from model import Model
from sampler import Completion, Coroutine, Request, Sampling, batches, has_overflowed, sample_choice
from sparring.fast.blocks import BlockTables
from sparring.fast.cache_memory import BLOCK, blocks_for
from sparring.fast.decode import PagedCache
from sparring.fast.kernels import fastest_step
from sparring.fast.prefixes import common_prefix_length
from sparring.fast.rows import Row, read_completions, upload_requests
from sparring.fast.scoring import SharingSampler
from sparring.fast.speculation import (
    MOST_GUESSES,
    SHORT,
    Speculator,
    Text,
    costs_of,
    slots_with_riders,
)
from sparring.system.hardware import no_garbage_collection
from sparring.system.ranks import progress

WORTH_A_PREFILL = 24  # fewer new tokens than this ride along in decode steps, which run anyway
PATIENCE = 5  # on a GPU, bursts' worth of steps between two prefill passes, which wait for Python
LOOKAHEAD = 2 * BLOCK  # a row comes in only if every row then has room for this many more tokens
Requests = Mapping[Coroutine[Any], Request]


class FastSampler(SharingSampler):
    """The scheduler: it decides which request is in which slot. decode.py does the computing."""

    model: Model

    def __init__(
        self,
        model: Model,
        max_num_seqs: int,
        max_model_len: int,
        batch_tokens: int = 2048,
        graphs: bool = True,
        compiles: bool = False,
        cache_tokens: int = 0,  # with none, every slot has room for the whole context
        speculates: bool = True,
    ):
        slots, context = max_num_seqs, max_model_len
        super().__init__(model, slots, context, batch_tokens, compiles)
        self.graphs, self.speculates = graphs, speculates
        self.prefill_tokens = 2 * batch_tokens  # in one pass, which the memory plan may change
        # Decode steps between two looks at which rows have finished. Each makes a GPU wait.
        self.burst = 16 if self.on_card else 1
        self.quickest_pass = math.inf  # in seconds, so far

        fewest = max(blocks_for(context), slots) + 2  # with block 0, and one to copy into
        wanted = blocks_for(cache_tokens) or slots * blocks_for(context)
        all_slots = slots_with_riders(slots, model.device.type)
        self.kv_cache = PagedCache(model, all_slots, context, max(wanted + 2, fewest), self.on_card)
        self.kv_cache.memory.fewest_blocks = fewest
        self.tune_decoding()

    def retune(self) -> None:
        super().retune()
        self.kv_cache.follow_dtype()
        self.tune_decoding()

    def tune_decoding(self) -> None:
        self.step = fastest_step(self.kv_cache, self.graphs, self.compiles)
        self.costs = costs_of(self.model.config, self.model.device, self.model.dtype)

    @torch.inference_mode()
    def run(self, coroutines: Sequence[Coroutine[Any]], adapter: str, sampling: Sampling) -> None:
        self.model.use(adapter)
        requests: Requests = self.advance(dict.fromkeys(coroutines))
        while requests := self.serve(requests, sampling):
            self.recover_from_overflow(adapter)

    def serve(self, requests: Requests, sampling: Sampling) -> Requests:
        """Run them to their ends. If the model overflows, it returns those that are unanswered."""
        # Moves with nothing written before them need no cache, and all fit in a pass or two.
        while requests and all(request.choices for request in requests.values()):
            completions = self.choose(list(requests.values()), sampling)
            if has_overflowed(completions):
                return requests
            requests = self.advance(dict(zip(requests, completions, strict=True)))
        if not requests:
            return {}
        with self.kv_cache.memory.in_use(), no_garbage_collection():
            unanswered = self.schedule([Row(*each) for each in requests.items()], sampling)
        return {row.coroutine: row.request for row in unanswered}

    def schedule(self, waiting: Sequence[Row], sampling: Sampling) -> list[Row]:
        # What is in the cache is from other weights, so it starts empty.
        self.waiting = deque(waiting)
        self.blocks = BlockTables(self.kv_cache)
        self.speculator = Speculator(self.kv_cache, self.blocks, self.step, self.costs)
        self.cached: list[Sequence[int]] = [[]] * self.max_num_seqs  # the ids that each slot holds
        self.steps = 0  # since the last prefill pass
        self.kv_cache.park(slice(None))
        rows: list[Row] = []  # rows[i] is in slot i, so the live rows are always the first ones
        self.admit(rows, vacant=[])
        with progress("sampling") as bar:
            while rows:
                self.prefill_new(rows)  # 1.
                self.allocate_or_preempt(rows)  # 2.
                finished, written = self.decode(rows, sampling) if rows else ({}, 0)  # 3.
                vacant = self.finish(finished, rows, sampling) if finished else []  # 4.
                if vacant is None:
                    break
                self.admit(rows, vacant)  # 5.
                left = len(rows) + len(self.waiting)
                bar.set_postfix_str(f"{left} of {len(waiting)} left", refresh=False)
                bar.update(written)
        return [*rows, *self.waiting]

    def admit(self, rows: list[Row], vacant: Sequence[int]) -> None:
        """A vacant slot is taken first, as what it has cached may serve the next request too."""
        gaps = sorted(vacant)
        if self.waiting and (gaps or len(rows) < self.max_num_seqs):
            spare = len(self.blocks.free) + self.blocks.held_only_by(gaps)
            for slot in set(range(len(rows))).difference(gaps):
                spare -= max(blocks_wanted(rows[slot]) - len(self.blocks.tables[slot]), 0)
            while self.waiting and (gaps or len(rows) < self.max_num_seqs):
                spare -= blocks_wanted(self.waiting[0])
                is_alone = len(gaps) == len(rows)  # and the cache has room for any one row
                if spare < 0 and not is_alone:
                    break
                if gaps:
                    rows[gaps.pop(0)] = self.waiting.popleft()
                else:
                    rows.append(self.waiting.popleft())
        for slot in reversed(gaps):
            self.close_gap(slot, rows)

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
        for batch in batches(costs, self.prefill_tokens):
            if not self.prefill({slot: rows[slot] for slot in new_slots[batch]}):
                break
        left_out = [slot for slot in new_slots if rows[slot].length == 0]
        for slot in reversed(left_out):
            self.preempt(slot, rows)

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
        new_ids = [ids[len(self.cached[slot]) :] for slot, ids in todo.items()]
        has_latents = any(min(ids) < 0 for ids in new_ids)  # a decode step cannot read one
        # A decode step costs a GPU the same with a few more rows. A CPU pays for each.
        cost = sum(map(len, new_ids)) if self.burst == 1 else max(map(len, new_ids), default=0)
        if cost >= WORTH_A_PREFILL or has_latents:
            self.compute(todo)

        loaded = {slot: rows[slot] for slot in prompts}
        for slot, row in loaded.items():
            row.length = len(self.cached[slot]) + 1
            if self.guesses_for(row.request):
                row.text = Text(list(row.prompt), len(row.prompt), row.limit, row.request.stop_ids)
        if loaded:
            upload_requests(self.kv_cache, loaded)
        return len(loaded) == len(rows)

    def compute(self, prompts: Mapping[int, list[int]]) -> None:
        """The prefill pass. A prompt that is too long for one pass is taken in pieces."""
        self.steps = 0
        self.blocks.upload()
        while left := [slot for slot, ids in prompts.items() if len(self.cached[slot]) < len(ids)]:
            starts = [len(self.cached[slot]) for slot in left]
            for slot, start in zip(left, starts, strict=True):
                self.cached[slot] = prompts[slot][: start + self.prefill_tokens]
            self.kv_cache.prefill(left, [self.cached[slot] for slot in left], starts)
        self.blocks.merge_equal(prompts)

    def reuse_cache(self, slot: int, prompt: list[int]) -> None:
        """Prefix caching: begin with the longest prefix of `prompt` that any slot holds."""
        source = slot
        longest = common_prefix_length(prompt, self.cached[slot])
        for other, ids in enumerate(self.cached):
            if longest == len(prompt):
                break
            if longest < len(ids) and ids[longest] == prompt[longest]:  # or else it is no longer
                shared = common_prefix_length(prompt, ids)
                if shared > longest:
                    source, longest = other, shared
        self.cached[slot] = prompt[: self.blocks.fork(source, slot, longest)]

    def guesses_for(self, request: Request) -> bool:
        return self.speculates and request.max_tokens > SHORT

    def allocate_or_preempt(self, rows: list[Row]) -> None:
        """The shortest row is the cheapest to compute again."""

        def has_room(slot: int, row: Row) -> bool:
            return self.blocks.allocate(slot, min(row.length + self.burst - 1, row.limit))

        while not all(has_room(slot, row) for slot, row in enumerate(rows)):
            self.preempt(min(range(len(rows)), key=lambda slot: rows[slot].length), rows)

    def preempt(self, slot: int, rows: list[Row]) -> None:
        """Free a row's blocks, and put it first among the waiting."""
        row = rows[slot]
        so_far = read_completions(self.kv_cache, {slot: row})[slot] if row.length else row.earlier
        self.waiting.appendleft(Row(row.coroutine, row.request, 0, so_far))
        self.close_gap(slot, rows)

    def decode(self, rows: list[Row], sampling: Sampling) -> tuple[dict[int, Row], int]:
        """A burst of steps, or one with riders. Returns the finished rows and the tokens added."""
        cache = self.kv_cache
        loaded = {slot: row for slot, row in enumerate(rows) if row.length}  # the others sit it out
        lengths = [row.length or len(self.cached[slot]) + 1 for slot, row in enumerate(rows)]
        texts = {}
        if self.quickest_pass >= self.costs.least_pass_seconds:
            # A row that is still reading its prompt has nothing to guess.
            texts = {s: r.text for s, r in loaded.items() if r.text and r.length >= r.text.given}
        riders = self.speculator.choose(texts, lengths) if texts else []
        self.blocks.upload()
        started = time.perf_counter()
        if riders:
            self.speculator.decode(texts, riders, lengths, sampling)
            steps = burst = 1
        else:
            burst = 1 if texts and self.speculator.has_paid_lately else self.burst
            steps = min(burst, max((r.limit - r.length for r in loaded.values()), default=0))
            span = min(max(lengths) + steps - 1, cache.context)
            for _ in range(steps):
                self.step(len(rows), span, sampling)
        self.steps += burst

        lengths, limits, last_ids = cache.ends(len(rows), max(self.burst, MOST_GUESSES + 1))
        if steps:
            self.quickest_pass = min(self.quickest_pass, (time.perf_counter() - started) / steps)
        written = sum(lengths[slot] - row.length for slot, row in loaded.items())
        for slot, row in loaded.items():
            if row.length < len(row.request.ids):  # it was still reading its prompt
                self.cached[slot] = row.request.ids[: lengths[slot] - 1]
            row.length = lengths[slot]
            if row.text and (new := row.length - len(row.text.ids)) > 0:
                row.text.ids += last_ids[slot][-new:]
        finished = {slot: row for slot, row in loaded.items() if lengths[slot] >= limits[slot]}
        return finished, written

    def finish(
        self, finished: Mapping[int, Row], rows: list[Row], sampling: Sampling
    ) -> list[int] | None:
        """Send each completion to its coroutine, which may ask for more.

        Returns the slots of those that did not; or None, with nothing sent, after an overflow.
        """
        completions = self.completions(finished, sampling)
        if has_overflowed(completions.values()):
            return None
        asked = self.advance({finished[slot].coroutine: x for slot, x in completions.items()})
        vacant = []
        for slot, row in finished.items():
            self.cached[slot] = [*row.request.ids, *completions[slot].ids[:-1]]
            if row.coroutine in asked:
                rows[slot] = Row(row.coroutine, asked[row.coroutine])
            else:
                vacant.append(slot)
        return vacant

    def completions(self, finished: Mapping[int, Row], sampling: Sampling) -> dict[int, Completion]:
        completions = read_completions(self.kv_cache, finished)
        # The step knows no choices. Its token is put aside, and one is picked from the same state.
        if choosers := [slot for slot, row in finished.items() if row.request.choices]:
            choices = [finished[slot].request.choices for slot in choosers]
            found = self.among(self.kv_cache.hidden[choosers], choices, sampling.temperature)
            for slot, logprobs in zip(choosers, found, strict=True):
                completions[slot] = sample_choice(finished[slot].request, logprobs)
        return completions

    def close_gap(self, slot: int, rows: list[Row]) -> None:
        """Move the last row into a slot that nobody is waiting for, so that the batch shrinks."""
        last_slot = len(rows) - 1
        last_row = rows.pop()
        if slot < last_slot:
            self.kv_cache.move(last_slot, slot)
            self.blocks.assign(slot, self.blocks.tables[last_slot])
            rows[slot], self.cached[slot] = last_row, self.cached[last_slot]
        self.blocks.assign(last_slot, [])
        self.cached[last_slot] = []
        self.kv_cache.park(last_slot)


def blocks_wanted(row: Row) -> int:
    """For all that it has so far, and its next tokens."""
    return blocks_for(min(max(row.length, len(row.prompt)) + LOOKAHEAD, row.limit))
