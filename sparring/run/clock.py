"""How long will a run take, and how many steps fit --hours or --tokens?

    the whole = the time so far + steps left × a recent step + the evaluations left

The first step also records graphs and fills caches, so it counts only while there is no other.
"""

import sys
import time
from bisect import bisect
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean

AIM = 0.91  # of --hours, which leaves room for steps that grow slower
WINDOW = (0.8, 1.0)  # the steps are chosen anew if the run is heading outside this
REHEARSAL = 0.02  # of --hours, spent on timing steps before the schedule is fixed


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Clock:
    def __init__(self, started: float, first: float, middle: float, last: float):
        """The first evaluation samples as much as `first` steps do, and so on."""
        # A command has already spent a few seconds on its imports.
        self.started = started - min(time.process_time(), 10) * ("--hours" in sys.argv)
        self.first, self.middle, self.last = first, middle, last
        self.steps: list[float] = []  # each one's seconds
        self.sampling = self.updating = 0.0  # those of the latest step
        self.evaluating = 0.0  # for each step's worth of the latest evaluation

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def seconds_left(self, step: int, steps: int, eval_every: int) -> tuple[float, float]:
        """In training and in evaluations, once `step` is trained."""
        recent = self.steps[1:][-max(5, len(self.steps) // 4) :] or self.steps
        middles = len(range(0, steps, eval_every or steps)[1:]) if steps else 0
        middles -= min((step - 1) // eval_every, middles) if eval_every and step else 0
        evaluations = middles * self.middle + self.last
        return (steps - step) * fmean(recent), evaluations * (self.evaluating or self.sampling)

    def whole(self, step: int, steps: int, eval_every: int) -> float:
        return self.elapsed() + sum(self.seconds_left(step, steps, eval_every))

    def has_rehearsed(self, hours: float) -> bool:
        """Two steps at least, unless one is a large part of all the time."""
        return sum(self.steps) > REHEARSAL * 3600 * hours * (8 if len(self.steps) == 1 else 1)

    def steps_within(self, hours: float, step: int, eval_every: int) -> int:
        def whole(steps: int) -> float:
            return self.whole(step, steps, eval_every)

        return max(step, bisect(range(10**9), AIM * 3600 * hours, lo=step, key=whole) - 1)

    def is_on_time(self, hours: float, step: int, steps: int, eval_every: int) -> bool:
        return WINDOW[0] < self.whole(step, steps, eval_every) / (3600 * hours) < WINDOW[1]


def steps_for_tokens(tokens: int, sampled: Sequence[int]) -> int:
    """`sampled` has each step's so far.

    >>> steps_for_tokens(1000, [90, 110]), steps_for_tokens(240, [90, 110])
    (10, 2)
    """
    return len(sampled) + max(0, round((tokens - sum(sampled)) / fmean(sampled[-10:])))
