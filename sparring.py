"""The Python interface: train a run, open a stored one, and ask it a question.

    import sparring

    run = sparring.train("agon", preset="cpu", out="runs/sums")
    run = sparring.load_run("runs/sums")
    run.config["flags"]["steps"], run.metrics[-1]["eval/pass@1"]
    run.ask("What is 58 + 27?")

docs/interface.md lists the public names.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import train_agon
import train_marshal
from machinery.errors import UserError, user_errors
from training import plugins
from training.command_line import resolve
from training.stored import StoredRun

__all__ = ["StoredRun", "UserError", "load_run", "train"]


@user_errors()
def train(trainer: str, **flags: Any) -> StoredRun | None:
    """Train as the command would with these flags. Returns the stored run, or None for a pilot."""
    if trainer == "agon":
        return train_agon.train(resolve(train_agon.AgonFlags, trainer, train_agon.PRESETS, flags))
    if trainer == "marshal":
        kind, presets = train_marshal.MarshalFlags, train_marshal.PRESETS
        return train_marshal.train(resolve(kind, trainer, presets, flags))
    raise UserError(f'there is no trainer {trainer!r}. Pass "marshal" or "agon".')


def load_run(folder: str | Path, plugin: str | Path | Sequence[str | Path] = ()) -> StoredRun:
    """The run in a trainer's folder. It may still be training. Only the plug-ins given are run."""
    plugins.load([plugin] if isinstance(plugin, str | Path) else plugin)
    return StoredRun.open(folder)
