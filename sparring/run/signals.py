"""Ctrl-C, a closed terminal or a scheduler's signal ends a run where it can be saved."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from grpo import Learner
from sparring.system import ranks
from sparring.system.errors import stop_signals


class StopSignals:
    """A signal ends the run at once, unless it is busy. Then it ends at `exit_if_asked`.

    The run is busy while it saves, and from a step's first change to the weights until that step
    is logged. At those times there is nothing whole to save.

    Ranks must all make an update or a save, or none. So before it gets busy a rank says "go",
    before it stops it says "stop", and the first word holds for all.
    """

    def __init__(self) -> None:
        self.is_busy = False
        self.is_ending = False
        self.pending = 0  # the number of a signal that came while it was busy
        self.key, self.vote = ranks.new_key(), 0  # each busy time has a vote of its own

    @contextmanager
    def caught(self, learners: Sequence[Learner]) -> Iterator[None]:
        with ExitStack() as stack:
            for learner in learners:
                stack.enter_context(learner.optimizer.register_step_pre_hook(self.get_busy))
            if threading.current_thread() is threading.main_thread():  # only it may handle them
                for number in stop_signals():
                    earlier_handler = signal.signal(number, self.on_signal)
                    stack.callback(signal.signal, number, earlier_handler)
            yield

    def agree_to(self, word: str) -> bool:
        return ranks.first_word(f"{self.key}-{self.vote}", word) == word

    def may_stop(self) -> bool:
        return not self.is_busy and self.agree_to("stop")

    def get_busy(self, *_: object) -> None:
        if not (self.is_busy or self.is_ending or self.agree_to("go")):
            self.is_ending = True
            sys.exit(128 + signal.SIGTERM)
        self.is_busy = True

    def on_signal(self, number: int, _: object) -> None:
        is_alone = ranks.count() == 1
        if self.is_ending and not is_alone:  # it may hear of a stop from torchrun and from a rank
            return
        is_second_ctrl_c = self.pending == number == signal.SIGINT and is_alone
        if self.may_stop() or is_second_ctrl_c:
            self.is_ending = True
            sys.exit(128 + number)
        self.pending = number
        way_out = " Ctrl-C again gives it up." if is_alone else ""
        ranks.say(f"Finishing this update, so that it can be saved.{way_out}")

    def end_update(self) -> None:
        """If a signal came during it, all ranks are to stop, though only some may have had it."""
        heard = max(ranks.all_gather(self.pending))
        self.pending = self.pending or heard
        self.vote += 1
        self.is_busy = False
        if self.pending and not heard and self.may_stop():  # it came too late to tell the others
            self.is_ending = True
            self.exit_if_asked()

    def exit_if_asked(self) -> None:
        if self.pending:
            sys.exit(128 + self.pending)
