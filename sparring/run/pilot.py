"""--pilot: the trainer's own loop, for one step, with no folder and no evaluation.

If that step is unhealthy, other flags are tried on the same batch until one is not. The last line
is then the command that has them.
"""

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from typing import Any

from sparring.run.health import Checkup, table
from sparring.run.presets import preset_for
from sparring.run.remedies import BUDGETS, enough_for, remedies
from sparring.run.run import Run
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import UserError, as_command
from sparring.system.flags import AnyFlags, Flags, option
from sparring.system.hardware import free_up

UNHEALTHY = 3  # the exit status
MOST_TRIALS = 5


class Pilot(Run):
    """A run that writes nothing, and ends with its checkup. A second step is only for timing."""

    @contextmanager
    def open(self) -> Iterator[None]:
        ranks.say("Pilot: one step on training data, and one to time. Nothing is stored.")
        yield

    def steps(self) -> Iterator[int]:
        self.is_rehearsal, self.flags.steps = True, max(self.flags.steps, 1)
        for self.step in (1, 1):
            self.start_step()
            yield self.step

    def check(self, checkup: Checkup, overflowed: bool) -> None:
        if len(self.clock.steps) == 1:
            if overflowed:
                fix = "no loss scale helps, so try --dtype float32, or another --model"
                checkup.add("the gradient", "not finite", True, fix, "dtype")
            self.checkup = checkup
            ranks.say(table(checkup.figures))
        if len(self.clock.steps) == 2 or not checkup.is_healthy:
            self.clock.started -= self.clock.first * self.clock.sampling  # as if it had evaluated
            ranks.say(table(self.costs(checkup)))
            raise Landed(self.flags, self.checkup)


class Landed(Exception):
    """Takes a pilot's flags and checkup out of the trainer, which lets go of its model."""


def fly(train: Callable[[AnyFlags], object], flags: AnyFlags) -> tuple[AnyFlags, Checkup]:
    free_up()
    try:
        train(flags)
    except Landed as landed:
        return landed.args
    raise AssertionError("a pilot ends with its checkup")


def mended(train: Callable[[AnyFlags], object], flags: AnyFlags, checkup: Checkup) -> AnyFlags:
    """Flags whose pilot is healthy, or else the nearest that were found."""
    first = flags
    for _ in range(MOST_TRIALS):
        if checkup.is_healthy or not (changes := remedies(checkup, flags)):
            break
        ranks.say(f"Trying {as_command(*as_words(changes))}")
        try:
            with redirect_stdout(io.StringIO()):
                flags, checkup = fly(train, replace(flags, **changes))
        except UserError as error:
            ranks.say(f"That cannot run here: {error}")
            break
    if not checkup.is_healthy:
        ranks.say("No flags were found that mend all of it. Mend the rest as it says above.")
        return flags
    raised = [name for name in BUDGETS if getattr(flags, name, 0) > getattr(first, name, 0)]
    budgets: dict[str, Any] = {x: enough_for(x, checkup.turns, getattr(flags, x)) for x in raised}
    return replace(flags, **budgets)


def as_words(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(option(name if value else f"no_{name}"))
        else:
            for each in map(str, value if isinstance(value, tuple) else [value]):
                words += [f"{option(name)}={each}"] if each[:1] == "-" else [option(name), each]
    return words


def command_for(flags: Flags) -> str:
    """The shortest command that gives these flags."""
    trainer, values = flags.trainer, vars(flags)
    usual = {spec.name: spec.default for spec in fields(flags)}
    usual |= preset_for(trainer, flags.preset, values.get("games"))
    if Path(flags.out).parent == Path("runs") and flags.out.startswith(f"runs/{trainer}-2"):
        usual["out"] = flags.out  # it was made up
    if flags.work_tokens == usual["work_tokens"] and type(usual["work_tokens"]) is not int:
        usual["work_tokens"] = None  # the preset's depends on the model
    script = sys.argv[0] if "--pilot" in sys.argv and sys.argv[0].endswith(".py") else ""
    own = f"train_{trainer}"
    program = [script] if script else [f"{own}.py"] if Path(f"{own}.py").is_file() else ["-m", own]
    changed = {name: x for name, x in values.items() if x != usual[name] and name != "pilot"}
    return as_command("python", *program, *as_words(changed), "--pilot")


Train = Callable[[AnyFlags], StoredRun | None]


def with_pilot(train: Train[AnyFlags]) -> Train[AnyFlags]:
    @wraps(train)
    def train_or_try(flags: AnyFlags) -> StoredRun | None:
        if not flags.pilot:
            return train(flags)
        flags, checkup = fly(train, flags)
        if checkup.is_healthy:
            ranks.say("This looks healthy. Leave out --pilot to train.")
            return None
        command = command_for(mended(train, flags, checkup))
        ranks.say(f"Run this next, and then again without --pilot:\n{command}")
        sys.exit(UNHEALTHY)

    return train_or_try
