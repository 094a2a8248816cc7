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
    """

    def __init__(self) -> None:
        self.is_busy = False
        self.pending = 0  # the number of a signal that came while it was busy

    @contextmanager
    def caught(self, learners: Sequence[Learner]) -> Iterator[None]:
        with ExitStack() as stack:
            for learner in learners:
                stack.enter_context(learner.optimizer.register_step_pre_hook(self.on_update))
            if threading.current_thread() is threading.main_thread():  # only it may handle them
                for number in stop_signals():
                    earlier_handler = signal.signal(number, self.on_signal)
                    stack.callback(signal.signal, number, earlier_handler)
            yield

    def on_update(self, *_: object) -> None:
        self.is_busy = True

    def on_signal(self, number: int, _: object) -> None:
        is_second_ctrl_c = self.pending == number == signal.SIGINT and ranks.count() == 1
        if not self.is_busy or is_second_ctrl_c:
            sys.exit(128 + number)
        self.pending = number
        ranks.say("Finishing this update, so that it can be saved. Ctrl-C again gives it up.")

    def exit_if_asked(self) -> None:
        if self.pending:
            sys.exit(128 + self.pending)
