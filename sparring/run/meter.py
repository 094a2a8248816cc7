"""What does a step cost, in time, tokens and memory?"""

import math
import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from grpo import Learner
from reply import Turn
from sparring.run.health import Figure
from sparring.system import ranks
from sparring.system.hardware import GIB, peak_memory


class Cost(NamedTuple):
    seconds: float
    update_seconds: float  # the part of them that went to learning
    tokens: int  # sampled by the policies that learn, on all ranks

    @property
    def sampling_seconds(self) -> float:
        return self.seconds - self.update_seconds


class Meter:
    def __init__(self, learners: Sequence[Learner]):
        self.learners = learners
        self.reset()

    def reset(self) -> None:
        self.started = time.monotonic()
        for learner in self.learners:
            learner.seconds = 0.0
            learner.sampler.sampled.clear()

    def read(self) -> Cost:
        """The cost of all that was done since the last reading."""
        tokens = sum(learner.sampler.sampled[learner.adapter] for learner in self.learners)
        update_seconds = sum(learner.seconds for learner in self.learners)
        cost = Cost(time.monotonic() - self.started, update_seconds, sum(ranks.all_gather(tokens)))
        self.reset()
        return cost


def cost_figures(cost: Cost, learner: Learner, turns: Sequence[Turn]) -> list[Figure]:
    speed = cost.tokens / cost.sampling_seconds
    sampling = f"{cost.sampling_seconds:.1f} s, at {speed:,.0f} tokens a second"
    update = f"{cost.update_seconds:.1f} s"
    if skipped := fmean(not learner.has_gradient(turn) for turn in turns):
        update += f", skipping the {skipped:.0%} of replies that had no gradient"
    peak = peak_memory(learner.model.device) / GIB
    memory = "unknown" if math.isnan(peak) else f"{peak:.1f} GiB"
    return [
        Figure("sampling", sampling),
        Figure("the update", update),
        Figure("peak memory", memory),
    ]
