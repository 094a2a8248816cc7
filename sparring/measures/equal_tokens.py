"""A cascade is two replies. How may a method that reads no drafts spend as many tokens?

    twice_the_length   one reply, with twice the budget for its rationale
    two_samples        two replies, of which the first counts unless it was cut off
    likelier_of_two    two replies, of which the one that the model is surer of counts
    cascade            the second reply reads the first, though it was never trained to

Each way gives duels whose last turn is the one that counts. Validation problems choose among them.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from problems import Prompt
from reply import Policy, Turn
from rival import Duel, Method, challenge, draft, grade
from sparring.system import ranks
from verifier import Judge


def reply_once(policy: Policy, judge: Judge, duels: Sequence[Duel]) -> list[Duel]:
    """One graded reply for each. Several GPUs share them out."""

    def play(duels: Sequence[Duel]) -> list[Duel]:
        draft(policy, duels)
        grade(duels, judge)
        return list(duels)

    return ranks.split_work(play, duels)


def at_twice_the_length(
    policy: Policy, judge: Judge, duels: Sequence[Duel], rng: random.Random
) -> list[Duel]:
    """It takes the room that a challenger has for its draft."""
    longer = replace(policy, rationale_tokens=2 * policy.rationale_tokens)
    return reply_once(longer, judge, [Duel(duel.problem, rng.getrandbits(32)) for duel in duels])


def of_two_samples(duels: Sequence[Duel]) -> list[Duel]:
    """Two samples cannot outvote each other, so the first counts unless it was cut off."""
    return [replace(d, turns=d.turns[::-1]) if d.draft.well_formed else d for d in duels]


def confidence(turn: Turn) -> tuple[bool, float]:
    """A finished reply comes first. The mean log-prob decides, as a sum favours the shorter."""
    return turn.well_formed, fmean(sample.logprob for sample in turn.samples)


def likelier_of_two(duels: Sequence[Duel]) -> list[Duel]:
    return [replace(duel, turns=sorted(duel.turns, key=confidence)) for duel in duels]


def read_and_reply(
    policy: Policy, method: Method, judge: Judge, duels: Sequence[Duel]
) -> list[Duel]:
    challenge(policy, duels, replace(method, reads=True))
    grade(duels, judge)
    return list(duels)


def ways_to_answer(
    policy: Policy, method: Method, judge: Judge, duels: Sequence[Duel], rng: random.Random
) -> dict[str, list[Duel]]:
    """`duels` have two independent replies each. In a tie, the way that is listed first wins."""
    ways = {}
    if not isinstance(duels[0].problem, Prompt):  # a reward function may pay for length itself
        ways["twice_the_length"] = at_twice_the_length(policy, judge, duels, rng)
    drafted = [Duel(duel.problem, rng.getrandbits(32), [replace(duel.draft)]) for duel in duels]
    return ways | {
        "two_samples": of_two_samples(duels),
        "likelier_of_two": likelier_of_two(duels),
        "cascade": ranks.split_work(partial(read_and_reply, policy, method, judge), drafted),
    }
