"""What must be equal for a fair comparison? A run's config.json records it, and this compares it.

The test, its grader and the starting weights must be the same. The budgets need only not favour
the setting that is in front.
"""

from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from sparring.run.stored import StoredRun

FAIR = 1.1  # the most that the setting in front may have spent, as a multiple of the other's


class Inequality(NamedTuple):
    note: str  # for a table's row
    cause: str  # for a verdict, with its fix


INEQUALITIES = {
    "questions": Inequality(
        "another test", "Their tests differ. Give both the same --test-data and --eval-problems."
    ),
    "grader": Inequality(
        "another grader",
        "Other code graded them. Train both with the same code, reward functions and plug-ins.",
    ),
    "answers": Inequality(
        "other gold answers", "Their tests have other gold answers. Give both the same data."
    ),
    "start": Inequality(
        "another start",
        "They began from different weights, and their seeds do not cover that luck. "
        "Train both from one start.",
    ),
}


def bases_of(run: StoredRun) -> tuple[str, ...]:
    return tuple(base["fingerprint"] for base in run.config["bases"].values())


def conditions_of(run: StoredRun) -> dict[str, Hashable]:
    return {
        "questions": run.tested_on(),
        "grader": run.config.get("grader"),  # a game has none, and no gold answers
        "answers": run.config.get("test"),
        "start": (frozenset(bases_of(run)), run.config["start"]),
    }


def first_inequality(runs: Sequence[StoredRun]) -> Inequality | None:
    """Only the first, as it may be the cause of the later ones."""
    records = list(map(conditions_of, runs))
    for name, inequality in INEQUALITIES.items():
        if len({record[name] for record in records}) > 1:
            return inequality
    return None


def reply_budgets(run: StoredRun) -> tuple[int, int, int]:
    """The most tokens of a reply's reasoning: alone, with an answer, and with a program."""
    flags = run.flags
    reasoning = flags["think_tokens"] + flags["work_tokens"]
    return reasoning, reasoning + flags["answer_tokens"], reasoning + flags["code_tokens"]


def mean_count(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else round(fmean(count or 0 for count in counts))


def unfairness(front: Sequence[StoredRun], back: Sequence[StoredRun]) -> str:
    """Why the lead of these runs over those may not be their method's doing; or nothing."""
    if inequality := first_inequality([*front, *back]):
        return inequality.cause
    budgets = zip(reply_budgets(front[0]), reply_budgets(back[0]), strict=True)
    if any(longer > FAIR * shorter for longer, shorter in budgets):
        return "The one in front had longer replies. Give both the same budgets for a reply."
    if back[0].flags["steps"] == 0:  # the untrained model is a fair baseline for any training
        return ""
    more, fewer = (mean_count(list(map(StoredRun.own_tokens, runs))) for runs in (front, back))
    if more is None or fewer is None:
        return "It is not known how many tokens trained them. Train both again."
    # A screening that both had would hide a gap in their training.
    shared = min(run.screening_tokens for run in [*front, *back])
    more, fewer = more - shared, fewer - shared
    if more > FAIR * fewer:
        cause = f"The one in front had {more:,} training tokens, against {fewer:,}"
        return f"{cause}. Set --tokens so that they are equal."
    return ""
