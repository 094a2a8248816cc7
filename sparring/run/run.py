"""A run in progress: it counts steps, writes the logs, and saves on time and when it is stopped.

Resuming cuts the logs back to the checkpoint, and every step draws its random numbers from
(seed, step) alone, so a resumed run is the same run.
"""

import gc
import json
import math
import re
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo import Learner
from reply import Policy
from sparring.run import checkpoint
from sparring.run.board import Board
from sparring.run.clock import AIM, Clock, as_time, steps_for_tokens
from sparring.run.folder import LOGS, locked, refuse_used
from sparring.run.health import NO_ANSWERS, OVERFLOW, Checkup, Figure, overflowed, table
from sparring.run.history import refuse_other_bases, write_config
from sparring.run.presets import departures
from sparring.run.seen import write_seen
from sparring.run.snapshots import save_snapshot
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import UserError, as_command, stop_signals, writing_in
from sparring.system.files import append_lines, cut_log, read_lines, write_text
from sparring.system.flags import Flags
from sparring.system.hardware import GIB, peak_memory

Metrics = Mapping[str, float]
Lines = Sequence[Mapping[str, object]]
PATIENCE = 5  # steps in a row that must go wrong before the run says so
# The metrics that a run prints as it goes, and at its end.
HEADLINES = r"\w+/(\w+/(return|blind_baseline|welfare|equality|intent_kept)|perfect_moves"
HEADLINES += r"|(exploitability|nash_conv)\w*)|(validation/)?(draft_)?pass@1|constant_answer"
SUMMARY = rf"(?!validation)({HEADLINES})|.*forfeits|([ab]/|._then_./)pass@1|score|b_drafts"
SUMMARY += r"|pass@1_\w+(drafts|samples|length)|rescued|spoiled|\w+_overlap|(pass@1)?\w+_tokens"


class Run:
    def __init__(
        self,
        flags: Flags,
        policies: Sequence[Policy],
        clock: Clock,
        seen: Collection[str] = (),  # the digests of the questions that the weights will have seen
        problems: str = "",  # the fingerprint of Agon's
    ):
        self.flags, self.folder = replace(flags), Path(flags.out)
        self.clock, self.seen, self.problems = clock, seen, problems
        self.learners = {p.adapter: Learner(p.sampler, p.adapter, self.flags) for p in policies}
        self.done = self.saved = checkpoint.Progress()
        self.step, self.stop_signal, self.saving, self.is_rehearsal = 0, 0, False, False
        self.may_replan = False
        self.saved_at = self.lap = time.monotonic()
        self.sampled: list[int] = []  # the tokens of each step
        self.streaks: Counter[str] = Counter()
        self.board: Board | None = None
        ranks.say(departures(flags))

    @contextmanager
    def open(self) -> Iterator[None]:
        """Take the folder. If the block ends early, save what is whole and say how to go on."""
        with ExitStack() as stack:
            ranks.all_gather(None)  # no rank is still looking at the folder when rank 0 takes it
            with self.writing():
                if ranks.rank() == 0:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(self.folder))
                self.prepare()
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
        if threading.current_thread() is threading.main_thread():  # only it may handle them
            for number in stop_signals():
                stack.callback(signal.signal, number, signal.signal(number, self.on_signal))

    def say_how_to_go_on(self) -> None:
        plugin_flags = chain(*(("--plugin", path) for path in self.flags.plugin))
        step = self.saved.trained
        resume = as_command("--resume", "--out", self.folder, *plugin_flags)
        ranks.say(f"Stopped. The checkpoint is at step {step}. To go on: {resume}")
        if 0 < step < self.flags.steps:
            ranks.say(f"To end it there, with the final evaluation: {resume} --steps {step}")

    def prepare(self) -> None:
        """Restore the checkpoint, write config.json, and cut the logs back to the checkpoint."""
        flags, learners = self.flags, self.learners.values()
        if flags.resume:
            refuse_other_bases(self.folder, learners)
            self.done = self.saved = checkpoint.restore(self.folder, learners)
        if flags.tokens and self.done.trained:
            logged = [line.get("sampled_tokens") for line in read_lines(self.folder / LOGS[0])]
            self.sampled = list(filter(None, logged))[: self.done.trained]
            flags.steps = steps_for_tokens(flags.tokens, self.sampled)
        if self.done.trained > flags.steps:
            raise UserError(f"the run has already done {self.done.trained} steps. Raise --steps.")
        if ranks.rank() == 0:
            if not flags.resume:  # another run may have come and gone while the model was loading
                refuse_used(self.folder)
            write_config(flags, learners, self.problems, self.done)
            write_seen(self.folder, self.seen)
            sizes = {name: cut_log(self.folder / name, self.done.log_bytes[name]) for name in LOGS}
            self.done = replace(self.done, log_bytes=sizes)
            self.save()  # if the logs were shorter than the checkpoint says
            if flags.resume:
                checkpoint.match_folder(self.folder, learners, self.done)
        if any(ranks.all_gather(ranks.rank() == 0 and self.lacks_final_evaluation())):
            self.done = replace(self.done, evaluated=self.done.evaluated - 1)
        doing = f"Resuming after step {self.done.trained}" if flags.resume else "Writing"
        ranks.say(f"{doing} in {self.folder}")

    def lacks_final_evaluation(self) -> bool:
        """Agon may be told to end on a step that had only one of the smaller evaluations."""
        if not self.problems or self.done.evaluated != self.flags.steps:
            return False
        tested = [line["step"] for line in self.evaluations() if "eval/pass@1" in line]
        return self.flags.steps not in tested

    def evaluations(self) -> list[dict[str, Any]]:
        lines = read_lines(self.folder / LOGS[0])
        return [line for line in lines if any(name.startswith("eval/") for name in line)]

    def writing(self) -> AbstractContextManager[None]:
        return writing_in(self.folder, "Make room and --resume, or choose another --out")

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
        """The steps still to do. The first is trained, or is 0, but may want its evaluation."""
        flags, self.step = self.flags, self.done.trained
        self.may_replan = flags.hours > 0 and self.step == 0  # a resumed run keeps its steps
        with ranks.progress("run", flags.steps, " steps", initial=self.step) as bar:
            while self.step <= flags.steps:
                self.start_step()
                yield self.step
                bar.total = flags.steps
                bar.update(self.step - bar.n)
                self.end_step()
                if self.step == 0 and flags.steps and (flags.hours or flags.tokens):
                    yield from self.rehearse()
                self.step += 1

    def start_step(self) -> None:
        self.lap = time.monotonic()
        for learner in self.learners.values():
            learner.seconds = 0.0
            learner.sampler.sampled.clear()

    def end_step(self) -> None:
        flags, learners = self.flags, self.learners.values()
        if flags.snapshot_every and self.step % flags.snapshot_every == 0 and ranks.rank() == 0:
            with self.writing():
                save_snapshot(self.folder, self.step, learners, self.evaluations())
        is_late = time.monotonic() - self.saved_at >= 60 * flags.checkpoint_minutes
        if is_late or self.step in (self.done.evaluated, flags.steps):
            self.save()
        if self.stop_signal:
            sys.exit(128 + self.stop_signal)
        if ranks.output_lost.is_set() and self.step < flags.steps:
            ranks.output_lost.clear()
            sys.exit(141)  # as a shell reports a broken pipe

    def rehearse(self) -> Iterator[int]:
        """The schedule needs the number of steps. So a few are taken to measure, and undone."""
        flags, self.is_rehearsal = self.flags, True
        for self.step in range(1, flags.steps + 1):
            self.start_step()
            yield self.step
            if any(ranks.all_gather(self.stop_signal or self.clock.has_rehearsed(flags.hours))):
                break
        checkpoint.restore(self.folder, self.learners.values())
        self.step, self.is_rehearsal = 0, False
        if self.stop_signal:
            sys.exit(128 + self.stop_signal)
        if flags.tokens:
            steps = steps_for_tokens(flags.tokens, self.sampled)
        elif not (steps := ranks.all_gather(self.steps_within_hours())[0]):
            least = self.clock.whole(0, 1, 0) / 3600 / AIM
            raise UserError(f"one step and the evaluations need --hours {least:.2g}. Give it more.")
        self.sampled = []
        self.replan(steps)
        ranks.say(f"It will train for about {steps} steps.")

    def steps_within_hours(self) -> int:
        return self.clock.steps_within(self.flags.hours, self.step, self.flags.eval_every)

    def replan(self, steps: int) -> None:
        """The new schedule starts from a checkpoint, so that a resume meets it at the same step."""
        if steps != self.flags.steps:
            self.flags.steps = steps
            if ranks.rank() == 0:
                with self.writing():
                    write_config(self.flags, self.learners.values(), self.problems, self.done)
                if self.flags.hours:
                    self.save()

    def training_due(self) -> bool:
        return self.step > self.done.trained

    def evaluation_due(self) -> bool:
        every = self.flags.eval_every
        scheduled = self.step in (0, self.flags.steps) or (every > 0 and self.step % every == 0)
        is_wanted = self.step > self.done.evaluated and not self.is_rehearsal
        return scheduled and is_wanted and not self.stop_signal

    def log_step(
        self, metrics: Metrics, transcripts: Lines, shown: Sequence[str], checkup: Checkup
    ) -> None:
        flags, clock, learners = self.flags, self.clock, self.learners.values()
        tokens = sum(learner.sampler.sampled[learner.adapter] for learner in learners)
        self.sampled.append(sum(ranks.all_gather(tokens)))
        clock.steps.append(time.monotonic() - self.lap)
        clock.updating = sum(learner.seconds for learner in learners)
        clock.sampling = clock.steps[-1] - clock.updating
        self.check(checkup, overflowed(metrics))
        if self.is_rehearsal:
            return
        line = {**metrics, "sampled_tokens": self.sampled[-1]}
        self.log(line, transcripts, replace(self.done, trained=self.step))
        if flags.tokens:
            self.replan(steps_for_tokens(flags.tokens, self.sampled))
        elif self.may_replan and self.step % (flags.steps // 10 + 1) == 0:
            is_on_time = clock.is_on_time(flags.hours, self.step, flags.steps, flags.eval_every)
            self.replan(
                ranks.all_gather(flags.steps if is_on_time else self.steps_within_hours())[0]
            )

        whole = clock.whole(self.step, flags.steps, flags.eval_every)
        figures = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
        timing = f"  | about {as_time(whole - clock.elapsed())} left of {as_time(whole)}"
        ranks.say(f"step {self.step}/{flags.steps}  {figures}{timing * (len(clock.steps) > 1)}")
        self.warn_if(overflowed(metrics), OVERFLOW)
        self.warn_if(metrics["well_formed"] == 0, NO_ANSWERS)
        for message, sick in checkup.alarms.items():
            self.warn_if(sick, message)

    def check(self, checkup: Checkup, overflowed: bool) -> None:
        """The first step shows the run's health, and the second what it will cost."""
        if len(self.clock.steps) == 1:
            ranks.say(table(checkup.figures))
        if len(self.clock.steps) == min(2, self.flags.steps - self.saved.trained):
            ranks.say(table(self.costs(checkup)))

    def costs(self, checkup: Checkup) -> list[Figure]:
        flags, clock, learner = self.flags, self.clock, next(iter(self.learners.values()))
        speed = f"{self.sampled[-1] / clock.sampling:,.0f} tokens a second"
        skipped = fmean(not learner.teaches(turn) for turn in checkup.turns)
        skipping = f", skipping the {skipped:.0%} of replies that had nothing to teach"
        steps = self.steps_within_hours() if flags.hours else flags.steps
        whole = clock.whole(min(self.step, steps), steps, flags.eval_every) / 3600
        peak = peak_memory(learner.model.device) / GIB
        return [
            Figure("sampling", f"{clock.sampling:.1f} s, at {speed}"),
            Figure("the update", f"{clock.updating:.1f} s{skipping * bool(skipped)}"),
            Figure("peak memory", "unknown" if math.isnan(peak) else f"{peak:.1f} GiB"),
            Figure("the whole run", f"about {whole:.2f} hours for {steps} steps and evaluations"),
        ][: 3 if flags.tokens else 4]

    def log_evaluation(self, metrics: Metrics, outcomes: Lines = ()) -> None:
        clock = self.clock
        size = {0: clock.first, self.flags.steps: clock.last}.get(self.step, clock.middle)
        clock.evaluating = (time.monotonic() - self.lap) / size
        if outcomes and ranks.rank() == 0:
            with self.writing():
                (self.folder / "outcomes").mkdir(exist_ok=True)
                lines = "".join(json.dumps(outcome) + "\n" for outcome in outcomes)
                write_text(self.folder / f"outcomes/{self.step}.jsonl", lines)
        line = {f"eval/{name}": value for name, value in metrics.items()}
        self.log(line, [], replace(self.done, evaluated=self.step))
        figures = [
            f"{name} {x:.3f}" for name, x in metrics.items() if re.fullmatch(HEADLINES, name)
        ]
        ranks.say(f"evaluation at step {self.step}  " + "  ".join(figures))

    def log(self, metrics: Metrics, transcripts: Lines, done: checkpoint.Progress) -> None:
        """Append to the logs, and only then count the work as done."""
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

    def warn_if(self, sick: bool, message: str) -> None:
        """One bad step means little. A warning waits for several in a row, then comes every 50."""
        self.streaks[message] = self.streaks[message] + 1 if sick else 0
        if sick and self.streaks[message] % 50 == min(PATIENCE, self.flags.steps):
            ranks.say(f"warning: since step {self.step - self.streaks[message] + 1}, {message}")

    def summarise(self) -> None:
        """The first evaluation beside the last."""
        if ranks.rank() > 0:
            return
        evaluations = self.evaluations()
        first, last = evaluations[0], evaluations[-1]
        ranks.say(f"\n{'':40}{'before':>9}{'after':>9}")
        for name in filter(re.compile(f"eval/({SUMMARY})").fullmatch, last):
            before, after = (
                "-" if x is None else f"{x:.3f}" for x in (first.get(name), last[name])
            )
            ranks.say(f"{name.removeprefix('eval/'):40}{before:>9}{after:>9}")
        ranks.say(f"\nTook {as_time(self.clock.elapsed())}. The run is in {self.folder}")

    def stored(self) -> StoredRun | None:
        """The run as its folder now holds it. None on a rank that cannot see the folder."""
        return StoredRun.find(self.folder)
