"""Agon at inference: one rival drafts, the other challenges, and the challenger's answer counts."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import ranks
from problems import Problem
from reply import Ask, Policy
from rival import duel, measure, prompt


def evaluate(
    drafter: Policy, challenger: Policy, problems: Sequence[Problem], seed: int, control: bool
) -> dict[str, float]:
    """One sample a problem. The `control` challenges again, each time with another problem's draft.

    If that does as well, the challenger is not using what it reads.
    """
    drafter, challenger = (
        replace(p, sampling=replace(p.sampling, top_k=100, top_p=0.95)) for p in (drafter, challenger)
    )
    rng = random.Random(f"{seed}/evaluation")
    seeded = [(problem, rng.getrandbits(32)) for problem in problems]
    duels = [d for [d] in ranks.split_work(partial(duel, drafter=drafter, challenger=challenger, size=1), seeded)]
    metrics = measure(duels)
    if control:  # the problems are in random order, so a neighbour's draft is a random one
        asks = [Ask(prompt(d.problem, duels[i - 1].shown), rng.getrandbits(32)) for i, d in enumerate(duels)]
        turns = ranks.split_work(challenger.reply, asks)
        metrics["pass@1_shuffled_drafts"] = fmean(d.right(turn) for d, turn in zip(duels, turns, strict=True))
    return metrics
