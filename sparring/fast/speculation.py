"""Exact speculative decoding: while the batch has room, a row tries for several tokens in one pass.

A pass over a few rows mostly waits for the weights, so a further row costs little. A guessed token
*rides* as such a row, in a free slot, with the block table of the row that it is a guess for:

                  reads         draws
    the row       … a           b
    a rider       … a b         c        the guess b was right, so c counts
    a rider       … a b x       y        the guess x was wrong, so y is dropped

Each position has its own random number, whichever row draws it. So the tokens that count are the
very ones that the row would have drawn alone, at any temperature, unless rounding tips a draw. The
step and its graphs know nothing of this. A wrong guess leaves keys and values past the row's end,
which are overwritten.

Say that reading the weights costs 1, and that a row adds c, for its arithmetic and for reading its
keys and values. In a pass over n rows, a token then costs 1 / n + c, and a rider costs c. So

    a guess is worth riding if its chance > c / (1 / n + c)
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import torch

from model import Config
from sampler import Sampling
from sparring.fast.blocks import BlockTables
from sparring.fast.cache_memory import cache_bytes, cache_dtype
from sparring.fast.decode import PagedCache, weights_in
from sparring.fast.graphs import Step
from sparring.fast.ngrams import NGrams

# A row's arithmetic, as a share of reading the weights. The CPU's are measured with SmolLM2-135M's
# packed weights, and the GPU's follows from 600 GB/s and 80 TFLOP/s, as on an RTX 4090.
ARITHMETIC = {"cpu": 1 / 12, "cpu in bf16": 1 / 24, "cuda": 1 / 128}
FULL = {"cpu": 32, "cuda": 64}  # rows, with their riders; a larger batch has too little to gain
# On an H100, guesses saved a fifth of the passes, and cost the host 2 ms in each of the others. So
# they pay only where a pass takes 8 ms. A CPU's pass is always that much slower than its guessing.
LEAST_PASS_SECONDS = {"cpu": 0.0, "cuda": 0.008}
SPARE_SLOTS = 8  # beyond those for replies, so that even a lone reply has room for its guesses
MOST_GUESSES = 7  # for one row
LATELY = 8  # searches for guesses
SHORT = 32  # tokens; a reply with no larger budget ends before guessing could pay


def slots_with_riders(slots: int, device: str) -> int:
    return max(slots, min(slots + SPARE_SLOTS, FULL[device]))


class Costs(NamedTuple):
    """What a row adds to a pass is c = arithmetic + its length · token."""

    arithmetic: float
    token: float
    full: int
    least_pass_seconds: float = 0.0


def costs_of(c: Config, device: torch.device, dtype: torch.dtype) -> Costs:
    """The weights are taken to be read in 16 bits."""
    token = cache_bytes(c, cache_dtype(device.type == "cuda", dtype)) / (2 * weights_in(c))
    kind = "cpu in bf16" if (device.type, dtype) == ("cpu", torch.bfloat16) else device.type
    return Costs(ARITHMETIC[kind], token, FULL[device.type], LEAST_PASS_SECONDS[device.type])


@dataclass
class Text:
    """The host's copy of a row's ids, and when the row ends."""

    ids: list[int]
    given: int  # of those, the prompt's
    limit: int
    stop_ids: Collection[int]
    read: int = 0  # the ids that the n-grams have read


class Rider(NamedTuple):
    slot: int  # of the row that it is a guess for
    position: int  # of the guess
    guess: int


class Speculator:
    """For one call of the sampler, so that no step of a run depends on the guesses of another."""

    def __init__(self, kv_cache: PagedCache, blocks: BlockTables, step: Step, costs: Costs):
        self.kv_cache, self.blocks, self.step = kv_cache, blocks, step
        self.costs, self.device = costs, kv_cache.model.device
        self.ngrams = NGrams()
        self.searches = LATELY  # since a rider's token last counted, which none has yet

    def room_beside(self, rows: int) -> int:
        return max(min(self.kv_cache.count, self.costs.full) - rows, 0)

    @property
    def has_paid_lately(self) -> bool:
        """True while a GPU should take single steps, as a burst would skip chances to guess."""
        return self.searches < LATELY

    def decode(
        self,
        texts: Mapping[int, Text],
        riders: Sequence[Rider],
        lengths: Sequence[int],
        sampling: Sampling,
    ) -> None:
        """One pass over rows of these lengths, and their riders."""
        rows = len(lengths)
        self.seat(riders, rows)
        span = max(*lengths, *(rider.position + 1 for rider in riders))
        self.step(rows + len(riders), span, sampling)
        self.keep_what_agrees(texts, riders, rows)
        self.kv_cache.park(slice(rows, rows + len(riders)))

    def choose(self, texts: Mapping[int, Text], lengths: Sequence[int]) -> list[Rider]:
        """The likeliest guesses that are worth riding. A row's own are in order, with no gap."""
        rows = len(lengths)
        self.searches += 1
        if not self.room_beside(rows):
            return []
        for text in texts.values():
            if not text.read:
                self.ngrams.read_prompt(text.ids[: text.given])
            self.ngrams.read_reply(text.ids, start=max(text.read, text.given))
            text.read = len(text.ids)

        row_cost = self.costs.arithmetic + self.costs.token * fmean(lengths)
        least_chance = row_cost / (1 / rows + row_cost)
        candidates = []
        for slot, text in texts.items():
            left = text.limit - len(text.ids) - 1  # the last rider draws one more
            guesses = islice(self.ngrams.guesses(text.ids), min(left, MOST_GUESSES))
            for position, (guess, chance) in enumerate(guesses, start=len(text.ids)):
                if chance < least_chance or guess in text.stop_ids:  # nothing follows a stop
                    break
                candidates.append((-chance, Rider(slot, position, guess)))
        likeliest = [rider for _, rider in sorted(candidates)[: self.room_beside(rows)]]
        return [x for x in sorted(likeliest) if self.blocks.allocate(x.slot, x.position + 1)]

    def seat(self, riders: Sequence[Rider], rows: int) -> None:
        """Each gets a slot after the rows', as a row that ends on its guess and wants one token."""
        cache, seats = self.kv_cache, slice(rows, rows + len(riders))
        slots, positions, guesses = torch.tensor(riders, device=self.device).split(1, dim=1)
        cache.tables[seats] = cache.tables[slots[:, 0]]
        cache.ids[seats].scatter_(1, positions, guesses)  # the step reads only a row's last id
        cache.uniforms[seats].scatter_(1, positions + 1, cache.uniforms[slots, positions + 1])
        cache.length[seats] = cache.given[seats] = positions + 1
        cache.limit[seats] = positions + 2

    def keep_what_agrees(
        self, texts: Mapping[int, Text], riders: Sequence[Rider], rows: int
    ) -> None:
        """A rider's token goes to its row if that row has come to the rider's guess."""
        cache, all_rows = self.kv_cache, rows + len(riders)
        drawn = cache.ids[:all_rows].gather(1, cache.length[:all_rows] - 1)[:, 0].tolist()
        last_id = {slot: (len(text.ids), drawn[slot]) for slot, text in texts.items()}
        kept = []
        for seat, (slot, position, guess) in enumerate(riders, start=rows):
            if last_id[slot] == (position, guess):
                last_id[slot] = position + 1, drawn[seat]
                kept.append((seat, slot, position + 1))
        if not kept:
            return
        self.searches = 0
        seats, slots, positions = torch.tensor(kept, device=self.device).T
        cache.ids[slots, positions] = cache.ids[seats, positions]
        cache.logprobs[slots, positions] = cache.logprobs[seats, positions]

        ends = []
        for slot in {slot for _, slot, _ in kept}:
            position, token = last_id[slot]
            limit = position + 1 if token in texts[slot].stop_ids else texts[slot].limit
            ends.append((slot, position + 1, limit))
        slots, lengths, limits = torch.tensor(ends, device=self.device).T
        cache.length[slots, 0], cache.limit[slots, 0] = lengths, limits
