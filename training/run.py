"""The clock of a run: it counts steps, writes the logs, and saves on time and when it is stopped.

Resuming cuts the logs back to the checkpoint, and every step draws its random numbers from
(seed, step) alone, so a resumed run is the same run.
"""

import gc
import math
import random
import re
import shlex
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from flags import Flags
from grpo import Learner
from machinery import fingerprint, ranks
from machinery.errors import UserError
from machinery.files import append_lines, cut_log, read_lines, write_json
from machinery.hardware import peak_memory
from reply import Policy, Turn
from training import checkpoint, plugins, seen
from training.board import Board
from training.folder import (
    FORMAT,
    LOGS,
    data_checksum,
    locked,
    read_run,
    refuse_used,
    stored_names,
)
from training.health import NO_ANSWERS, OVERFLOW, Checkup, Costs, overflowed, table
from training.history import code_now, extended
from training.snapshots import save_snapshot
from training.stored import StoredRun

Metrics = Mapping[str, float]
PATIENCE = 5  # steps in a row that must go wrong before the run says so


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def evaluations_left(flags: Flags, step: int = 1) -> int:
    """How many evaluations there are from `step` on, the last included."""
    every = flags.eval_every or max(flags.steps, 1)
    return (flags.steps - 1) // every - (step - 1) // every + 1


class Run:
    """A run in progress: its learners, its folder, and how far it has got."""

    def __init__(
        self,
        flags: Flags,
        policies: Sequence[Policy],
        evaluation_batches: float = 0,
        final_metric: str = "",
    ):
        """`evaluation_batches` is for the estimate: all evaluations sample as much as that many
        steps. `final_metric` is one that the last evaluation has and those along the way lack.
        """
        self.flags, self.folder = flags, Path(flags.out)
        self.evaluation_batches, self.final_metric = evaluation_batches, final_metric
        self.device = policies[0].sampler.model.device
        sampler = policies[0].sampler
        recompute = flags.checkpointing and sampler.recompute
        planned = replace(flags, micro_batch_tokens=sampler.batch_tokens, checkpointing=recompute)
        self.learners = {p.adapter: Learner(p.sampler.model, p.adapter, planned) for p in policies}
        self.done = self.saved = checkpoint.Progress()
        self.step, self.stop_signal, self.saving = 0, 0, False
        self.started = self.saved_at = self.lap = time.monotonic()
        self.step_seconds: deque[float] = deque(maxlen=20)
        self.eval_seconds = self.update_seconds = 0.0
        self.streaks: Counter[str] = Counter()
        self.board: Board | None = None

    @contextmanager
    def open(
        self, trainer: str, questions: Collection[str] = (), problems: str = ""
    ) -> Iterator[None]:
        """Take the folder. If the block ends early, save what is whole and say how to go on.

        `questions` are the digests of those that the weights will have seen, and `problems` is
        the fingerprint of the run's own.
        """
        self.problems = problems
        with ExitStack() as stack:
            ranks.all_gather(None)  # no rank is still looking at the folder when rank 0 takes it
            with self.writing():
                if ranks.rank() == 0:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(self.folder))
                self.prepare(trainer, questions)
                if ranks.rank() == 0 and self.flags.tensorboard:
                    self.board = stack.enter_context(closing(Board(self.folder)))
            self.catch_signals(stack)
            # Each step makes many small objects. Without this, the collector that they set off goes
            # through everything that torch and transformers have imported, again and again.
            gc.freeze()
            stack.callback(gc.unfreeze)
            try:
                yield
            except BaseException:
                if self.at_rest():
                    self.save()
                self.say_how_to_go_on()
                raise

    def catch_signals(self, stack: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():  # only it may handle them
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            before = signal.signal(number, self.on_signal)
            stack.callback(signal.signal, number, before)

    def say_how_to_go_on(self) -> None:
        step, resume = self.saved.trained, f"--resume --out {shlex.quote(str(self.folder))}"
        resume += "".join(f" --plugin {shlex.quote(path)}" for path in self.flags.plugin)
        ranks.say(f"Stopped. The checkpoint is at step {step}. To go on: {resume}")
        if 0 < step < self.flags.steps:
            ranks.say(f"To end it there, with the final evaluation: {resume} --steps {step}")

    def prepare(self, trainer: str, questions: Collection[str]) -> None:
        """Restore the checkpoint, write config.json, and cut the logs back to the checkpoint."""
        if self.flags.resume:
            self.done = self.saved = checkpoint.restore(self.folder, self.learners.values())
        if self.done.trained > self.flags.steps:
            raise UserError(f"the run has already done {self.done.trained} steps. Raise --steps.")
        if ranks.rank() == 0:
            if not self.flags.resume:
                # Another run may have come and gone while the model was loading.
                refuse_used(self.folder)
            write_json(self.folder / "config.json", self.config(trainer))
            seen.write_seen(self.folder, questions)
            sizes = {name: cut_log(self.folder / name, self.done.log_bytes[name]) for name in LOGS}
            self.done = replace(self.done, log_bytes=sizes)
            self.save()  # if the logs were shorter than the checkpoint says
            if self.flags.resume:
                checkpoint.match_folder(self.folder, self.learners.values(), self.done)
        if any(ranks.all_gather(ranks.rank() == 0 and self.lacks_final_evaluation())):
            self.done = replace(self.done, evaluated=self.done.evaluated - 1)
        doing = f"Resuming after step {self.done.trained}" if self.flags.resume else "Writing"
        ranks.say(f"{doing} in {self.folder}")

    def config(self, trainer: str) -> dict[str, object]:
        """All that decides the run's result: its settings, data, weights and code."""
        flags, stored = stored_names(asdict(self.flags)), read_run(self.folder)
        code, history = code_now(flags.pop("plugin")), stored.get("history", [])
        has_other_problems = stored.get("problems", self.problems) != self.problems
        if has_other_problems and history[-1]["code"] == code:
            raise UserError(
                f"the problems have changed since {self.folder} began. Restore them, or start a "
                f"new run with --init-from {self.folder}."
            )
        if not history or self.done.evaluated < self.flags.steps:
            history = extended(history, self.done.trained, self.flags.steps, code, self.folder)
        bases = {}
        for name, learner in self.learners.items():
            model = learner.model
            bases[name] = {"model": model.source, "revision": model.revision}
            bases[name]["fingerprint"] = model.fingerprint
        return {
            "format": FORMAT,
            "trainer": trainer,
            "flags": flags,
            "data_sha256": data_checksum(flags),
            "test_data_sha256": data_checksum(flags, "test_data"),
            "problems": self.problems,
            "bases": bases,
            "plugins": plugins.records_of(self.flags.plugin),
            "history": history,
            "versions": fingerprint.versions(),
            "commit": history[-1]["commit"],
            "code_sha256": history[-1]["code"],
        }

    def lacks_final_evaluation(self) -> bool:
        """A run may be told to end on a step that had only one of the smaller evaluations."""
        if not self.final_metric or self.done.evaluated != self.flags.steps:
            return False
        tested = [line["step"] for line in self.evaluations() if self.final_metric in line]
        return self.flags.steps not in tested

    def evaluations(self) -> list[dict[str, Any]]:
        lines = read_lines(self.folder / LOGS[0])
        return [line for line in lines if any(name.startswith("eval/") for name in line)]

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Make room and --resume, or choose another --out"
            raise UserError(f"cannot write in {self.folder} ({error.strerror}). {fix}.") from error

    def at_rest(self) -> bool:
        """Are the weights those of a whole step? Not from its first change until it is logged."""
        changed_at = max(learner.changed_at for learner in self.learners.values())
        return not self.saving and changed_at <= self.done.trained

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
        """The steps still to do.

        The first has been trained, or is step 0, but may still want its evaluation.
        """
        with ranks.progress("run", self.flags.steps, " steps", initial=self.done.trained) as bar:
            for step in range(self.done.trained, self.flags.steps + 1):
                self.step, self.lap, self.update_seconds = step, time.monotonic(), 0.0
                yield step
                bar.update(step - bar.n)
                self.snapshot_if_due()
                minutes = (time.monotonic() - self.saved_at) / 60
                if (
                    self.done.evaluated == step
                    or step == self.flags.steps
                    or minutes >= self.flags.checkpoint_minutes
                ):
                    self.save()
                if self.stop_signal:
                    sys.exit(128 + self.stop_signal)
                if ranks.output_lost.is_set() and step < self.flags.steps:
                    ranks.output_lost.clear()
                    sys.exit(128 + signal.SIGPIPE)

    def snapshot_if_due(self) -> None:
        every = self.flags.snapshot_every
        if every and self.step % every == 0 and ranks.rank() == 0:
            with self.writing():
                save_snapshot(self.folder, self.step, self.learners.values(), self.evaluations())

    def rng(self) -> random.Random:
        return random.Random(f"{self.flags.seed}/{self.step}")

    def training_due(self) -> bool:
        return self.step > self.done.trained

    def evaluation_due(self) -> bool:
        every = self.flags.eval_every
        scheduled = self.step in (0, self.flags.steps) or (every > 0 and self.step % every == 0)
        return scheduled and self.step > self.done.evaluated and not self.stop_signal

    def update(self, adapter: str, turns: Sequence[Turn]) -> dict[str, float]:
        """Let one adapter learn from its turns, and time it."""
        start = time.monotonic()
        metrics = self.learners[adapter].update(turns, self.step)
        self.update_seconds += time.monotonic() - start
        return metrics

    def checkup_table(self, checkup: Checkup) -> str:
        """The first step's figures, with what it cost and what the whole run will cost."""
        learner = next(iter(self.learners.values()))
        costs = Costs(
            tokens=sum(len(turn.samples) for turn in checkup.turns),
            sampling_seconds=self.step_seconds[0] - self.update_seconds,
            update_seconds=self.update_seconds,
            skipped=fmean(not learner.teaches(turn) for turn in checkup.turns),
            peak_bytes=peak_memory(self.device),
        )
        return table(checkup.figures + costs.figures(self.flags.steps, self.evaluation_batches))

    def check(self, checkup: Checkup) -> None:
        """Print all figures after the first step, and from then on warn of what goes wrong."""
        if len(self.step_seconds) == 1:
            ranks.say(self.checkup_table(checkup))
        for message, sick in checkup.alarms.items():
            self.warn_if(sick, message)

    def log_step(
        self, metrics: Metrics, transcripts: Sequence[Mapping[str, object]], shown: Sequence[str]
    ) -> None:
        seconds = self.log(metrics, transcripts, replace(self.done, trained=self.step))
        self.step_seconds.append(seconds)
        steps, evaluations = self.flags.steps, evaluations_left(self.flags, self.step)
        left = (steps - self.step) * fmean(self.step_seconds) + evaluations * self.eval_seconds
        whole = time.monotonic() - self.started + left
        figures = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
        timing = f"about {clock(left)} left of {clock(whole)}"
        ranks.say(f"step {self.step}/{steps}  {figures}  | {timing}")
        self.warn_if(overflowed(metrics), OVERFLOW)
        self.warn_if(metrics["well_formed"] == 0, NO_ANSWERS)

    def log_evaluation(self, metrics: Metrics, shown: str) -> None:
        line = {f"eval/{name}": value for name, value in metrics.items()}
        self.eval_seconds = self.log(line, [], replace(self.done, evaluated=self.step))
        figures = [
            f"{name} {value:.3f}" for name, value in metrics.items() if re.fullmatch(shown, name)
        ]
        ranks.say(f"evaluation at step {self.step}  " + "  ".join(figures))

    def log(
        self,
        metrics: Metrics,
        transcripts: Sequence[Mapping[str, object]],
        done: checkpoint.Progress,
    ) -> float:
        """Append to the logs, and only then count the work as done. Returns its seconds."""
        before, self.lap = self.lap, time.monotonic()
        # JSON has no NaN.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        line["seconds"] = round(self.lap - before, 3)
        if ranks.rank() == 0:
            sizes = {}
            with self.writing():
                for name, lines in zip(LOGS, ([line], transcripts), strict=True):
                    numbered = [{"step": self.step, **each} for each in lines]
                    sizes[name] = append_lines(self.folder / name, numbered)
            done = replace(done, log_bytes=sizes)
            if self.board:
                self.board.add({"step": self.step, **line})
        self.done = done
        return self.lap - before

    def warn_if(self, sick: bool, message: str) -> None:
        """One bad step means little. A warning waits for several in a row, then comes every 50."""
        self.streaks[message] = self.streaks[message] + 1 if sick else 0
        if sick and self.streaks[message] % 50 == min(PATIENCE, self.flags.steps):
            ranks.say(f"warning: since step {self.step - self.streaks[message] + 1}, {message}")

    def summarise(self, shown: str) -> None:
        """The first evaluation beside the last, for the metrics that match the pattern `shown`."""
        if ranks.rank() > 0:
            return
        evaluations = self.evaluations()
        first, last = evaluations[0], evaluations[-1]
        ranks.say(f"\n{'':40}{'before':>9}{'after':>9}")
        for name in last:
            if re.fullmatch(f"eval/({shown})", name):
                before, after = (
                    "-" if x is None else f"{x:.3f}" for x in (first.get(name), last[name])
                )
                ranks.say(f"{name.removeprefix('eval/'):40}{before:>9}{after:>9}")
        ranks.say(f"\nTook {clock(time.monotonic() - self.started)}. The run is in {self.folder}")

    def stored(self) -> StoredRun | None:
        """The run as its folder now holds it. None on a rank that cannot see the folder."""
        return StoredRun.find(self.folder)
