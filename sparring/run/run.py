"""A run in progress: it logs what the trainer's loop hands it, and saves when that is due.

Resuming cuts the logs back to the checkpoint, and every step draws its random numbers from
(seed, step) alone, so a resumed run is the same run.
"""

import gc
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch

from grpo import Learner
from sparring.loading import precision
from sparring.run import checkpoint
from sparring.run.budget import Budget
from sparring.run.checkpoint import Done
from sparring.run.console import Console
from sparring.run.data import Data
from sparring.run.flags import Flags
from sparring.run.folder import locked
from sparring.run.health import overflowed
from sparring.run.history import write_dtype, write_last_step
from sparring.run.log_files import Board, Lines, append_to_logs, evaluations_in, write_outcomes
from sparring.run.logs import StepLog
from sparring.run.meter import Meter
from sparring.run.opening import last_evaluated, prepare_folder, restore
from sparring.run.presets import departures
from sparring.run.shards import RankLost, Shards
from sparring.run.snapshots import save_snapshot
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import Overflow, writing_in
from sparring.system.hardware import dtype_name
from sparring.system.signals import StopSignals

BROKEN_PIPE = 141  # the exit status, as a shell reports it
PATIENCE = timedelta(minutes=5)  # at a stop, for a rank that is alive; a dead one shows at once


def writing(folder: Path) -> AbstractContextManager[None]:
    return writing_in(folder, "Make room and --resume, or choose another --out")


class Run:
    """Only rank 0 writes. Work counts as done once it is in the logs."""

    def __init__(self, flags: Flags, learners: Sequence[Learner], budget: Budget, done: Done):
        self.flags, self.folder = flags, Path(flags.out)
        self.learners, self.budget = learners, budget
        self.done = done
        self.saved, self.saved_at = done, time.monotonic()  # what the checkpoint holds
        self.shards = Shards(learners)
        self.meter, self.signals = Meter(learners), StopSignals()
        self.console = Console(budget, learners[0])
        self.board: Board | None = None
        self.dtype = learners[0].model.dtype  # what config.json says

    def log_step(self, log: StepLog) -> None:
        """It also charges the step to the budget."""
        budget, cost = self.budget, self.meter.read()
        was_open_ended = budget.steps is None
        metrics = {**log.metrics, "sampled_tokens": cost.tokens, "seconds": round(cost.seconds, 3)}
        with self.signals.busy():
            budget.spend_step(cost.tokens, cost.seconds)
            self.log(metrics, log.transcripts, replace(self.done, trained=budget.spent.steps))
            if was_open_ended and not budget.lasts():
                self.save()  # first, so that a resume never finds a last step that is still to do
                if ranks.rank() == 0:
                    with writing(self.folder):
                        write_last_step(self.folder, self.done.trained)
        self.console.show_step(log, cost)
        self.stop_if_overflowed(log)
        self.meter.reset()

    def stop_if_overflowed(self, log: StepLog) -> None:
        """On a card without bf16. The update has been skipped, so the step can be saved whole."""
        model = self.learners[0].model
        is_stuck = model.dtype == torch.float16 and not precision.can_compute_bf16(model.device)
        if overflowed(log.metrics) and self.flags.dtype == "auto" and is_stuck:
            raise Overflow(model.dtype)

    def evaluation_is_due(self) -> bool:
        return self.budget.evaluation_is_due() and self.done.evaluated < self.done.trained

    def log_evaluation(self, results: Mapping[str, float], outcomes: Lines = ()) -> None:
        seconds, step = self.meter.read().seconds, self.done.trained
        metrics = {f"eval/{name}": value for name, value in results.items()}
        metrics["seconds"] = round(seconds, 3)
        if outcomes and ranks.rank() == 0:
            with writing(self.folder):
                write_outcomes(self.folder, step, outcomes)
        with self.signals.busy():
            self.budget.spend_evaluation(seconds)
            self.log(metrics, [], replace(self.done, evaluated=step))
        self.console.show_evaluation(results)
        self.budget.refuse_too_few_hours()

    def log(self, metrics: Mapping[str, float], transcripts: Lines, done: Done) -> None:
        self.record_dtype()
        if ranks.rank() == 0:
            with writing(self.folder):
                sizes = append_to_logs(self.folder, done.trained, metrics, transcripts, self.board)
            done = replace(done, log_bytes=sizes)
        self.done = replace(done, spent=self.budget.spent)

    def record_dtype(self) -> None:
        """An overflow may have taken the model to bf16, in the work that is about to be logged."""
        learner = self.learners[0]
        learner.match_other_ranks()
        if learner.model.dtype != self.dtype:
            self.dtype = learner.model.dtype
            if ranks.rank() == 0:
                with writing(self.folder):
                    write_dtype(self.folder, self.done.trained, dtype_name(self.dtype))

    def save_if_due(self) -> None:
        """After each evaluation, and every --checkpoint-minutes."""
        flags, step = self.flags, self.done.trained
        if flags.snapshot_every and step % flags.snapshot_every == 0:
            self.snapshot()
        is_late = time.monotonic() - self.saved_at >= 60 * flags.checkpoint_minutes
        is_late, is_unread = ranks.all_gather((is_late, ranks.output_lost.is_set()))[0]
        if is_late or step == self.done.evaluated:
            with self.signals.busy():
                self.save()
                ranks.meet()  # all stay busy, however long rank 0 takes to write
        if is_unread and self.budget.lasts():
            ranks.output_lost.clear()
            sys.exit(BROKEN_PIPE)
        self.meter.reset()

    def save(self, patience: timedelta = ranks.TIMEOUT) -> None:
        """Every rank calls this, as each may hold a share of what rank 0 is to write."""
        if self.done != self.saved:
            with self.shards.gathered(patience):
                if ranks.rank() == 0:
                    checkpoint.save(self.folder, self.learners, self.done)
            self.saved, self.saved_at = self.done, time.monotonic()

    def snapshot(self) -> None:
        """A snapshot is whole or absent, so a stop waits only for the ranks to gather it."""
        with ExitStack() as stack:
            with self.signals.busy():
                stack.enter_context(self.shards.gathered())
            if ranks.rank() == 0:
                evaluations = evaluations_in(self.folder)
                with writing(self.folder):
                    save_snapshot(self.folder, self.done.trained, self.learners, evaluations)

    def stop_early(self) -> None:
        """Save what is whole, and say how to go on."""
        saved_before = self.saved
        try:
            is_saved = self.save_at_a_stop()
        finally:
            if not self.budget.has_too_few_hours():  # that refusal says how to go on
                self.console.show_how_to_go_on(self.saved.trained)
        if is_saved:
            is_slow_to_write = bool(self.shards.models) and self.saved != saved_before
            self.signals.wait_for_the_others(ranks.TIMEOUT if is_slow_to_write else PATIENCE)

    def save_at_a_stop(self) -> bool:
        """False, with the reason, if there is nothing whole to save."""
        if not self.signals.begin_ending():
            ranks.say("An update or a save was broken off, so the last whole checkpoint stands.")
            return False
        if self.budget.steps is None and self.done.spent:  # an unfinished step used up time too
            spent = replace(self.done.spent, seconds=self.budget.elapsed())
            self.done = replace(self.done, spent=spent)
        try:
            self.save(PATIENCE)
        except RankLost as error:
            ranks.say(f"warning: {error}")
            return False
        return True


@contextmanager
def open_run(
    flags: Flags,
    learners: Sequence[Learner],
    budget: Budget,
    data: Data | None = None,
) -> Iterator[Run]:
    """Take the folder. With --resume, restore the learners and the budget from its checkpoint."""
    folder = Path(flags.out)
    ranks.say(departures(flags))
    with ExitStack() as stack:
        ranks.meet()  # no rank is still looking at the folder when rank 0 takes it
        with writing(folder):
            if ranks.rank() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(folder))
            stored = StoredRun.find(folder)
            was_finished = stored is not None and stored.is_finished
            done = restore(flags, learners, budget)
            if ranks.rank() == 0:
                done = prepare_folder(flags, learners, budget, done, data)
            evaluated = last_evaluated(folder, budget, done) if data else done.evaluated
            if evaluated != done.evaluated:
                done = replace(done, evaluated=evaluated)
                if ranks.rank() == 0:  # or a stop in the last evaluation would leave it as finished
                    checkpoint.save(folder, learners, done)
            run = Run(flags, learners, budget, done)
            stack.enter_context(closing(run.console))
            if ranks.rank() == 0 and flags.tensorboard:
                run.board = stack.enter_context(closing(Board(folder)))
        stack.enter_context(run.signals.caught())
        # Each step makes many small objects. Without this, the collector that they set off goes
        # through everything that torch and transformers have imported, again and again.
        gc.freeze()
        stack.callback(gc.unfreeze)

        doing = f"Resuming after step {done.trained}" if flags.resume else "Writing"
        ranks.say(f"{doing} in {folder}")
        try:
            yield run
        except BaseException:
            run.stop_early()
            raise
        if ranks.rank() == 0:
            spent = run.done.spent or budget.spent
            evaluations = evaluations_in(folder)
            is_comparable = StoredRun.open(folder).is_comparable_with_last(evaluations[0]["step"])
            run.console.show_summary(evaluations, spent.seconds, is_comparable)
        if was_finished and run.done == done:
            ranks.say(
                "It had already finished. To train on, raise its --steps, --hours or --tokens."
            )
