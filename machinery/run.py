"""The clock of a run: it counts steps, writes the logs, and saves on time and when it is stopped.

Resuming cuts the logs back to the checkpoint, and every step draws its random numbers from
(seed, step) alone, so a resumed run is the same run.
"""

import math
import random
import re
import shlex
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from flags import Flags
from grpo import Learner
from machinery import checkpoint, ranks
from machinery.errors import UserError
from machinery.folder import (
    FORMAT,
    LOGS,
    append_lines,
    data_checksum,
    locked,
    provenance,
    read_lines,
    refuse_used,
    write_json,
)
from reply import Policy

Metrics = Mapping[str, float]
PATIENCE = 5  # steps in a row that must go wrong before the run says so


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Run:
    def __init__(self, flags: Flags, policies: Sequence[Policy]):
        self.flags, self.folder = flags, Path(flags.out)
        planned = replace(flags, micro_batch_tokens=policies[0].sampler.batch_tokens)
        self.learners = {p.adapter: Learner(p.sampler.model, p.adapter, planned) for p in policies}
        self.done = self.saved = checkpoint.Progress()
        self.step, self.stop_signal, self.saving = 0, 0, False
        self.started = self.saved_at = self.lap = time.monotonic()
        self.step_seconds: deque[float] = deque(maxlen=20)
        self.eval_seconds = 0.0
        self.streaks: Counter[str] = Counter()

    @contextmanager
    def open(self, trainer: str) -> Iterator[None]:
        """Take the folder. If the block ends early, save what is whole and say how to go on."""
        with ExitStack() as stack:
            ranks.gather(None)  # no rank is still looking at the folder when rank 0 takes it
            with self.writing():
                if ranks.rank() == 0:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(self.folder))
                self.prepare(trainer)
            if threading.current_thread() is threading.main_thread():  # only it may handle signals
                for number in (signal.SIGINT, signal.SIGTERM):
                    before = signal.signal(number, self.on_signal)
                    stack.callback(signal.signal, number, before)
            try:
                yield
            except BaseException:
                if self.at_rest():
                    self.save()
                resume = f"--resume --out {shlex.quote(str(self.folder))}"
                ranks.say(f"Stopped. The checkpoint is at step {self.saved.trained}. To go on: {resume}")
                raise

    def prepare(self, trainer: str) -> None:
        if self.flags.resume:
            self.done = self.saved = checkpoint.restore(self.folder, self.learners.values())
        if self.done.trained > self.flags.steps:
            raise UserError(f"the run has already done {self.done.trained} steps. Raise --steps.")
        if ranks.rank() == 0:
            if not self.flags.resume:
                refuse_used(self.folder)  # another run may have come and gone while the model was loading
            flags = asdict(self.flags)
            config = {"format": FORMAT, "trainer": trainer, "flags": flags, "data_sha256": data_checksum(flags)}
            write_json(self.folder / "config.json", config | provenance())
            for name, size in self.done.log_bytes.items():
                with open(self.folder / name, "ab") as log:
                    log.truncate(min(size, log.tell()))
        ranks.say(f"{f'Resuming after step {self.done.trained}' if self.flags.resume else 'Writing'} in {self.folder}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Make room and --resume, or choose another --out"
            raise UserError(f"cannot write in {self.folder} ({error.strerror}). {fix}.") from error

    def at_rest(self) -> bool:
        """Are the weights those of a whole step? Not from a step's first optimiser step until it is logged."""
        return not self.saving and all(learner.changed_at <= self.done.trained for learner in self.learners.values())

    def on_signal(self, number: int, _: object) -> None:
        if self.at_rest() or (self.stop_signal == number == signal.SIGINT and ranks.count() == 1):
            sys.exit(128 + number)
        self.stop_signal = number
        ranks.say("Finishing this update, so that it can be saved. Ctrl-C again gives it up.")

    def save(self) -> None:
        if ranks.rank() == 0 and self.done != self.saved:
            self.saving = True
            checkpoint.save(self.folder, self.learners.values(), self.done)
            self.saved, self.saved_at, self.saving = self.done, time.monotonic(), False

    def steps(self) -> Iterator[int]:
        """The steps still to do. The first has been trained, or is step 0, but may still want its evaluation."""
        with ranks.progress("run", self.flags.steps, " steps", initial=self.done.trained) as bar:
            for step in range(self.done.trained, self.flags.steps + 1):
                self.step, self.lap = step, time.monotonic()
                yield step
                bar.update(step - bar.n)
                minutes = (time.monotonic() - self.saved_at) / 60
                if step in (0, self.flags.steps) or minutes >= self.flags.checkpoint_minutes:
                    self.save()
                if self.stop_signal:
                    sys.exit(128 + self.stop_signal)

    def rng(self) -> random.Random:
        return random.Random(f"{self.flags.seed}/{self.step}")

    def training_due(self) -> bool:
        return self.step > self.done.trained

    def evaluation_due(self) -> bool:
        every = self.flags.eval_every
        scheduled = self.step in (0, self.flags.steps) or (every > 0 and self.step % every == 0)
        return scheduled and self.step > self.done.evaluated and not self.stop_signal

    def log_step(self, metrics: Metrics, transcripts: Sequence[Mapping[str, object]], shown: Sequence[str]) -> None:
        self.step_seconds.append(self.log(metrics, transcripts, replace(self.done, trained=self.step)))
        steps, every = self.flags.steps, self.flags.eval_every or self.flags.steps
        evaluations = (steps - 1) // every - (self.step - 1) // every + 1
        left = (steps - self.step) * fmean(self.step_seconds) + evaluations * self.eval_seconds
        whole = time.monotonic() - self.started + left
        figures = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
        ranks.say(f"step {self.step}/{steps}  {figures}  | about {clock(left)} left of {clock(whole)}")
        skipped = any(value for name, value in metrics.items() if name.endswith("nonfinite_updates"))
        self.warn_if(skipped, "the gradient is not finite, so updates are skipped. Lower --lr, or try --dtype float32.")
        self.warn_if(
            metrics["well_formed"] == 0,
            "every reply is cut off or has no answer. Raise --think-tokens, --work-tokens or --answer-tokens.",
        )

    def log_evaluation(self, metrics: Metrics, shown: str) -> None:
        line = {f"eval/{name}": value for name, value in metrics.items()}
        self.eval_seconds = self.log(line, [], replace(self.done, evaluated=self.step))
        figures = [f"{name} {value:.3f}" for name, value in metrics.items() if re.fullmatch(shown, name)]
        ranks.say(f"evaluation at step {self.step}  " + "  ".join(figures))

    def log(self, metrics: Metrics, transcripts: Sequence[Mapping[str, object]], done: checkpoint.Progress) -> float:
        """Append to the logs, and only then count the work as done. Returns the seconds that it took."""
        before, self.lap = self.lap, time.monotonic()
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        line["seconds"] = round(self.lap - before, 3)
        if ranks.rank() == 0:
            with self.writing():
                sizes = {
                    name: append_lines(self.folder / name, [{"step": self.step, **x} for x in lines])
                    for name, lines in zip(LOGS, ([line], transcripts), strict=True)
                }
            done = replace(done, log_bytes=sizes)
        self.done = done
        return self.lap - before

    def warn_if(self, sick: bool, message: str) -> None:
        """One bad step means little, so a warning waits for several in a row; then it comes every 50."""
        self.streaks[message] = self.streaks[message] + 1 if sick else 0
        if sick and self.streaks[message] % 50 == min(PATIENCE, self.flags.steps):
            ranks.say(f"warning: since step {self.step - self.streaks[message] + 1}, {message}")

    def summarise(self, shown: str) -> None:
        """The first evaluation beside the last, for the metrics that match the pattern `shown`."""
        if ranks.rank() == 0:
            lines = [line for line in read_lines(self.folder / LOGS[0]) if any("eval/" in name for name in line)]
            ranks.say(f"\n{'':40}{'before':>9}{'after':>9}")
            for name in (name for name in lines[-1] if re.fullmatch(f"eval/({shown})", name)):
                values = (lines[0].get(name), lines[-1][name])
                ranks.say(f"{name[5:]:40}" + "".join(f"{'-' if v is None else f'{v:.3f}':>9}" for v in values))
            ranks.say(f"\nTook {clock(time.monotonic() - self.started)}. The run is in {self.folder}")
