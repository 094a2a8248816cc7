"""Is method B ahead of method A? A score is lucky in two ways, and an interval must cover both.

    the test's luck    other problems, or other samples, would give another score
    training's luck    another seed would give other weights

    margin² = (the test's margin)² + (the seeds' margin)²

The test's margin pairs A with B case by case, after a mean over their seeds. The seeds' margin is
Welch's, from each seed's mean over the cases. Both include the noise of sampling the replies, so
the interval errs on the wide side.

One seed shows nothing of training's luck. It compares two sets of weights, and names no winner.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from evaluation.tables import Rows
from sparring.measures.intervals import (
    cautious_mean,
    difference,
    score_difference,
    share,
    student_mean,
    welch_margin,
)

CANNOT_TELL = "cannot tell"
Scores = Mapping[Any, float]  # of one set of weights, on each problem or game


class Answer(NamedTuple):
    """What a comparison found, for people and for programs."""

    words: list[str]  # paragraphs
    table: Rows
    figures: dict[str, Any]  # empty if there is no verdict


class Estimate(NamedTuple):
    """A value in its 95% interval."""

    value: float
    low: float
    high: float

    def widened(self, margin: float) -> "Estimate":
        below = math.hypot(self.value - self.low, margin)
        above = math.hypot(self.high - self.value, margin)
        return Estimate(self.value, self.value - below, self.value + above)

    def within(self, least: float, most: float) -> "Estimate":
        return Estimate(self.value, max(self.low, least), min(self.high, most))


@dataclass(frozen=True)
class Side:
    """A method's scores."""

    name: str
    seeds: Sequence[Scores]
    is_trained: bool = True  # an untrained model has had no luck in training


@dataclass(frozen=True)
class Exam:
    """The cases on which the sides are compared."""

    cases: Sequence[Any]
    unit: str = "test problems"
    is_pass_or_fail: bool = True  # or else its scores are the returns of games

    def by_case(self, side: Side) -> list[float]:
        return [fmean(scores[case] for scores in side.seeds) for case in self.cases]

    def seeds_margin(self, *sides: Side) -> float:
        def means(side: Side) -> list[float]:
            return [fmean(scores[case] for case in self.cases) for scores in side.seeds]

        return welch_margin([means(side) for side in sides if side.is_trained])

    def score(self, side: Side) -> Estimate:
        margin = self.seeds_margin(side)
        if self.is_pass_or_fail:
            return Estimate(*share("", self.by_case(side)).values()).widened(margin).within(0, 1)
        return Estimate(*cautious_mean("", self.by_case(side)).values()).widened(margin)

    def gap(self, a: Side, b: Side) -> Estimate:
        """B less A."""
        first, second = self.by_case(a), self.by_case(b)
        margin = self.seeds_margin(a, b)
        if self.is_pass_or_fail:
            return Estimate(*difference("", first, second).values()).widened(margin).within(-1, 1)
        gains = [y - x for x, y in zip(first, second, strict=True)]
        return Estimate(*cautious_mean("", gains).values()).widened(margin)

    def shown(self, estimate: Estimate, sign: str = "") -> str:
        """
        >>> Exam([]).shown(Estimate(0.05, -0.012, 0.112), sign="+")
        '+5.0 (-1.2 to +11.2)'
        """
        scale, digits = (100, 1) if self.is_pass_or_fail else (1, 2)
        value, low, high = (f"{scale * x:{sign}.{digits}f}" for x in estimate)
        return f"{value} ({low} to {high})"


@dataclass(frozen=True)
class ScoredExam(Exam):
    """Its scores come from reward functions, so they may be on any scale."""

    is_pass_or_fail: bool = False

    def score(self, side: Side) -> Estimate:
        return estimate_of(student_mean("", self.by_case(side))).widened(self.seeds_margin(side))

    def gap(self, a: Side, b: Side) -> Estimate:
        gains = score_difference("", self.by_case(a), self.by_case(b))
        return estimate_of(gains).widened(self.seeds_margin(a, b))

    def shown(self, estimate: Estimate, sign: str = "") -> str:
        digits = ".2e" if 0 < max(map(abs, estimate)) < 0.01 else ".3f"
        value, low, high = (f"{x:{sign}{digits}}" for x in estimate)
        return f"{value} ({low} to {high})"


def estimate_of(metrics: Mapping[str, float]) -> Estimate:
    """One case gives no interval."""
    return Estimate(metrics[""], metrics.get("_low", -math.inf), metrics.get("_high", math.inf))


def cases_in_common(sides: Sequence[Side]) -> list[Any]:
    first, *others = (scores for side in sides for scores in side.seeds)
    return [case for case in first if all(case in scores for scores in others)]


def verdict(a: Side, b: Side, exam: Exam, doubts: Sequence[str] = ()) -> tuple[str, dict[str, Any]]:
    """In words and as numbers. Any of the `doubts`, each a sentence or two, rules out a winner."""
    gap = exam.gap(a, b)
    seeds = min(len(side.seeds) for side in (a, b) if side.is_trained)
    standing = CANNOT_TELL
    if doubts:
        opening = f"We cannot tell {b.name} from {a.name}. {' '.join(doubts)}"
    elif seeds == 1:
        opening = "One seed compares two sets of weights. It cannot tell which method is better."
    elif gap.low <= 0 <= gap.high:
        opening = f"We cannot tell {b.name} from {a.name}."
    elif gap.low > 0:
        standing, opening = "ahead", f"The verdict is that {b.name} is ahead of {a.name}."
    else:
        standing, opening = "behind", f"The verdict is that {b.name} is behind {a.name}."

    points = " points" if exam.is_pass_or_fail else ""
    figure = f"{b.name} less {a.name} is {exam.shown(gap, sign='+')}{points}"
    words = [opening, f"On {len(exam.cases)} {exam.unit}, {figure}."]
    if seeds == 1:
        words.append("That 95% interval leaves out the luck of training, which takes more seeds.")
    else:
        words.append(f"That 95% interval covers the luck of the test, and of {seeds} seeds.")
    if seeds > 1 and standing == CANNOT_TELL and not doubts:
        margin = (gap.high - gap.low) / 2
        is_mostly_seeds = exam.seeds_margin(a, b) ** 2 > margin**2 / 2
        words.append(f"More {'seeds' if is_mostly_seeds else exam.unit} would narrow it most.")

    figures = {"difference": gap.value, "low": gap.low, "high": gap.high, "verdict": standing}
    figures |= {"seeds": seeds, "problems": len(exam.cases)}
    return " ".join(words), figures | {"words": " ".join(words)}
