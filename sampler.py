"""Continuous batching: many replies of unequal length, written on a fixed number of cache slots.

    until every reply is done:
        1. give each free slot to a waiting reply, or close the gap if none is waiting
        2. prefill the new prompts, less any start that some slot has already cached
        3. decode a few steps, over only the live rows and only as far as the longest of them

A reply is a *writer*: a Python generator that yields a Request and is sent the Completion. It may then
yield a longer request, which goes on in the same slot. That is how reply.py guides a reply without
the decode loop knowing anything but stop ids and budgets.
"""

import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

import torch
from torch import Tensor

from adapters import Adapted
from decode import Sampling, Slots
from extras.cpu import speed_up, worth_speeding_up
from machinery.errors import UserError
from machinery.ranks import progress
from model import Model
from prefixes import batches

WORTH_A_PREFILL = 24  # fewer new tokens than this ride along in decode steps, which run anyway


@dataclass(frozen=True)
class Request:
    ids: Sequence[int]
    budget: int  # tokens to write, at most
    stops: frozenset[int] = frozenset()  # a stop token ends the completion, and is its last token
    choices: tuple[int, ...] = ()  # if any, only these tokens may be written
    seed: int = 0  # the completion depends on this, and not on which slot it gets or when

    def uniforms(self) -> Tensor:
        """[budget] the random number behind each token."""
        generator = torch.Generator().manual_seed(random.Random(self.seed).getrandbits(32))
        return torch.rand(self.budget, generator=generator)


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    logprobs: list[float]


Writer = Generator[Request, Completion, None]


class Scribe(ABC):
    """All that the rest of the code asks of a sampler. extras/families.py has a second one."""

    def __init__(self, model: Adapted, context: int, batch_tokens: int):
        self.model, self.context, self.batch_tokens = model, context, batch_tokens

    @abstractmethod
    def generate(self, writers: Sequence[Writer], adapter: str, sampling: Sampling) -> None:
        """Run every writer to its end."""

    def complete(self, requests: Sequence[Request], adapter: str, sampling: Sampling) -> list[Completion]:
        """Plain generation: one completion for each request."""
        completions = {}

        def writer(index: int) -> Writer:
            completions[index] = yield requests[index]

        self.generate([writer(index) for index in range(len(requests))], adapter, sampling)
        return [completions[index] for index in range(len(requests))]

    def checked(self, request: Request) -> Request:
        if not request.ids or request.budget < 1:
            raise ValueError("a request needs at least one id and a budget of at least one token")
        if len(request.ids) + request.budget > self.context:
            raise UserError(
                f"a prompt of {len(request.ids)} tokens and a reply of {request.budget} do not fit the context "
                f"of {self.context}. Raise --context-tokens."
            )
        return request


@dataclass
class Row:
    writer: Writer
    request: Request
    length: int = 0  # the host's copy of Slots.length; 0 until the request is loaded


def shared_start(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, a, b)))


@lru_cache(maxsize=64)
def as_mask(ids: frozenset[int], vocab: int, device: torch.device) -> Tensor:
    return torch.zeros(vocab, dtype=torch.bool).index_fill_(0, torch.tensor([*ids], dtype=torch.long), True).to(device)


class Sampler(Scribe):
    def __init__(
        self, model: Model, slots: int, context: int, batch_tokens: int = 2048, graphs: bool = True, fused: bool = False
    ):
        super().__init__(model, context, batch_tokens)
        self.slots = Slots(model, slots, -(-context // 16) * 16)  # CUDA's attention likes whole tiles
        self.step: Callable[[int, int, Sampling], None] = self.slots.step
        self.burst = 1  # steps for each host read. On a CPU a read is free and an idle row is not.
        self.cached: list[Sequence[int]] = []  # the ids whose keys and values each slot holds
        if worth_speeding_up(model, model.device):
            speed_up(model)
        if model.device.type == "cuda":
            from extras.flash import use_flash

            self.burst = 16  # which also lets several new prompts share a prefill, as dear as six steps
            use_flash(self.slots)
            if fused:
                from extras.fuse import fuse

                fuse(model)
            if graphs:
                from extras.graphs import GraphedStep, cuda_capture

                self.step = GraphedStep(self.slots, cuda_capture())

    @torch.inference_mode()
    def generate(self, writers: Sequence[Writer], adapter: str, sampling: Sampling) -> None:
        waiting = deque(Row(writer, self.checked(next(writer))) for writer in writers)
        self.model.use(adapter)
        self.cached = [()] * self.slots.count  # what other weights computed is of no use now
        self.slots.limit.zero_()
        rows: list[Row] = []  # rows[i] is in slot i, so the live rows are always the first ones
        with progress("sampling") as bar:
            while rows or waiting:
                while waiting and len(rows) < self.slots.count:
                    rows.append(waiting.popleft())
                self.load(rows)
                finished, written = self.decode(rows, sampling)
                for slot in reversed(finished):
                    if self.hand_over(slot, rows[slot]):
                        continue
                    if waiting:
                        rows[slot] = waiting.popleft()
                    else:
                        self.close_gap(slot, rows)
                bar.set_postfix_str(f"{len(rows) + len(waiting)} of {len(writers)} replies left", refresh=False)
                bar.update(written)

    def load(self, rows: list[Row]) -> None:
        """Put each new request into its slot, and get its prompt into the cache."""
        new = [slot for slot, row in enumerate(rows) if not row.length]
        for batch in batches((len(rows[slot].request.ids) for slot in new), self.batch_tokens):
            prompts = {slot: rows[slot].request.ids[:-1] for slot in new[batch]}  # the step reads the last id
            for slot, prompt in prompts.items():
                self.reuse_cache(slot, prompt)
            prompts = {slot: prompt for slot, prompt in prompts.items() if len(prompt) > len(self.cached[slot])}
            starts = [len(self.cached[slot]) for slot in prompts]
            if sum(map(len, prompts.values())) - sum(starts) >= WORTH_A_PREFILL:
                self.slots.prefill(list(prompts), list(prompts.values()), starts)
                for slot, prompt in prompts.items():
                    self.cached[slot] = prompt
        for slot in new:
            rows[slot].length = len(self.cached[slot]) + 1
            self.write_request(slot, rows[slot])

    def reuse_cache(self, slot: int, prompt: Sequence[int]) -> None:
        """Start the slot from the longest start of `prompt` that any slot holds."""
        shared = [shared_start(prompt, ids) for ids in self.cached]
        longest = max(shared)
        if shared[slot] < longest:
            self.slots.copy_cache(shared.index(longest), slot, longest)
        self.cached[slot] = prompt[:longest]

    def write_request(self, slot: int, row: Row) -> None:
        slots, request, vocab, device = self.slots, row.request, self.model.vocab, self.model.device
        given, limit = len(request.ids), len(request.ids) + request.budget
        slots.ids[slot, :given] = torch.tensor(request.ids)
        slots.uniforms[slot, given:limit] = request.uniforms()
        slots.length[slot], slots.given[slot], slots.limit[slot] = row.length, given, limit
        slots.stops[slot] = as_mask(request.stops, vocab, device)
        slots.banned[slot] = ~as_mask(frozenset(request.choices), vocab, device) if request.choices else False

    def decode(self, rows: list[Row], sampling: Sampling) -> tuple[list[int], int]:
        """A burst of steps, then one read: which slots have finished, and how many tokens were added."""
        steps = min(self.burst, max(len(row.request.ids) + row.request.budget - row.length for row in rows))
        span = min(max(row.length for row in rows) + steps - 1, self.slots.context)
        for _ in range(steps):
            self.step(len(rows), span, sampling)
        lengths, limits = torch.cat([self.slots.length, self.slots.limit], dim=1)[: len(rows)].T.tolist()
        written = sum(lengths) - sum(row.length for row in rows)
        for slot, row in enumerate(rows):
            if row.length < len(row.request.ids):  # it was still reading its prompt
                self.cached[slot] = row.request.ids[: lengths[slot] - 1]
            row.length = lengths[slot]
        return [slot for slot in range(len(rows)) if lengths[slot] >= limits[slot]], written

    def hand_over(self, slot: int, row: Row) -> bool:
        """Send a finished request's completion to its writer. True if the writer asks for more."""
        given = len(row.request.ids)
        ids = self.slots.ids[slot, : row.length].tolist()
        self.cached[slot] = ids[:-1]
        try:
            request = row.writer.send(Completion(ids[given:], self.slots.logprobs[slot, given : row.length].tolist()))
        except StopIteration:
            return False
        row.request, row.length = self.checked(request), 0
        return True

    def close_gap(self, slot: int, rows: list[Row]) -> None:
        """Move the last row into a slot that nobody is waiting for, so that the batch shrinks."""
        last = rows.pop()
        if slot < len(rows):
            self.slots.move(len(rows), slot, max(last.length, len(self.cached[len(rows)])))
            rows[slot], self.cached[slot] = last, self.cached[len(rows)]
