"""What is logged about duels. The reference explains each figure."""

import re
from collections.abc import Sequence
from statistics import fmean

from rival import Duel


def outcomes(duels: Sequence[Duel]) -> dict[str, list[bool]]:
    """For each rate, the cases that it is taken over."""
    return {
        "pass@1": [d.challenge.solved for d in duels],
        "draft_pass@1": [d.draft.solved for d in duels],
        "rescued": [d.challenge.solved for d in duels if not d.draft.solved],
        "spoiled": [not d.challenge.solved for d in duels if d.draft.solved],
    }


def tokens_of(duel: Duel) -> int:
    return sum(len(turn.samples) for turn in duel.turns)


def measure_duels(duels: Sequence[Duel]) -> dict[str, float]:
    turns = [turn for duel in duels for turn in duel.turns]
    cases: dict[str, Sequence[float]] = {
        **outcomes(duels),
        "score": [d.challenge.correct for d in duels],
        "draft_score": [d.draft.correct for d in duels],
        "empty_drafts": [not re.search(r"\w", t.shown) for t in turns if t.shown is not None],
        "well_formed": [turn.well_formed for turn in turns],
        "draft_tokens": [len(d.draft.samples) for d in duels],
        "challenge_tokens": [tokens_of(d) - len(d.draft.samples) for d in duels],
    }
    return {name: fmean(values) for name, values in cases.items() if values}


def measure_groups(groups: Sequence[Sequence[Duel]]) -> dict[str, float]:
    duels = [d for group in groups for d in group]
    return {
        "draft_reward": fmean(d.draft.reward for d in duels),
        "challenge_reward": fmean(d.challenge.reward for d in duels),
        "flat_draft_groups": fmean(not any(d.draft.advantage for d in g) for g in groups),
        "flat_challenge_groups": fmean(not any(d.challenge.advantage for d in g) for g in groups),
        # The bonus can only tell challenges apart where some drafts are right and some are wrong.
        "mixed_groups": fmean(len({d.draft.correct for d in g}) > 1 for g in groups),
    }
