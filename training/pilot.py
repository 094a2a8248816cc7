"""--pilot: the trainer's own loop, for one step, with no folder and no evaluation."""

import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from flags import Flags
from machinery import ranks
from reply import Policy
from training.health import Checkup, overflowed
from training.run import Metrics, Run

UNHEALTHY = 3  # the exit status


class Pilot(Run):
    """A run that ends after one step with its checkup, and writes nothing."""

    @contextmanager
    def open(self, trainer: str, questions: Collection[str] = ()) -> Iterator[None]:
        ranks.say("Pilot: one step on training data. Nothing is stored.")
        yield

    def steps(self) -> Iterator[int]:
        self.step, self.lap = 1, time.monotonic()
        yield 1

    def evaluation_due(self) -> bool:
        return False

    def log_step(
        self, metrics: Metrics, transcripts: Sequence[Mapping[str, object]], shown: Sequence[str]
    ) -> None:
        self.step_seconds.append(time.monotonic() - self.lap)
        self.overflowed = overflowed(metrics)

    def check(self, checkup: Checkup) -> None:
        if self.overflowed:
            checkup.add("the gradient", "not finite", sick=True, fix="try --dtype float32")
        ranks.say(self.checkup_table(checkup))
        if any(figure.fix for figure in checkup.figures):
            ranks.say("Mend what is unhealthy, and try the pilot again.")
            sys.exit(UNHEALTHY)
        ranks.say("This looks healthy. Leave out --pilot to train.")

    def summarise(self, shown: str) -> None:
        """There are no evaluations to compare."""

    def stored(self) -> None:
        return None


def new_run(
    flags: Flags, policies: Sequence[Policy], evaluation_batches: float, final_metric: str = ""
) -> Run:
    kind = Pilot if flags.pilot else Run
    return kind(flags, policies, evaluation_batches, final_metric)
