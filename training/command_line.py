"""How a command line becomes a trainer's flags.

A value comes from the first of these that has it: the command line, the resumed run, the preset,
the field's default.
"""

import argparse
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from flags import Flags, Presets, option
from machinery.errors import UserError
from training.checkpoint import refuse_lost_checkpoint
from training.folder import (
    PATH_FLAGS,
    RELEASED_NAMES,
    data_checksum,
    field_names,
    read_run,
    refuse_busy,
    refuse_used,
)

GROUPS = ("run", "method", "data", "replies", "update", "machine")
TrainerFlags = TypeVar("TrainerFlags", bound=Flags)


class Parser(argparse.ArgumentParser):
    """argparse, with its errors as one line."""

    def __init__(self, description: str | None, **options: Any):
        # An abbreviation that works today would break when a later release adds a flag that starts
        # the same way.
        super().__init__(description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def add_flag(group: argparse._ActionsContainer, spec: Field[Any], shown: object = "") -> None:
    how: dict[str, Any] = {"type": spec.type, "choices": spec.metadata.get("choices")}
    how["metavar"] = {int: "N", float: "X"}.get(how["type"])
    # A machine flag has a --no- form even if it is off by default, as it may change on resume.
    if spec.type is bool:
        negatable = spec.default or spec.metadata["group"] == "machine"
        how = {"action": argparse.BooleanOptionalAction if negatable else "store_true"}
    names = dict.fromkeys([spec.name, RELEASED_NAMES.get(spec.name, spec.name)])
    text = f"{spec.metadata['help']} [{shown}]".removesuffix(" []")
    group.add_argument(*map(option, names), help=text, **how)


def defaults_of(spec: Field[Any], presets: Presets) -> str:
    """For --help.

    The lab's model is so unlike the others that its value has a bracket of its own.
    """
    values = {name: preset.get(spec.name, spec.default) for name, preset in presets.items()}
    lab = f"] [lab: {values['lab']}" if spec.name in presets.get("lab", {}) else ""
    values.pop("lab", None)
    if len(distinct := set(values.values())) == 1:
        return f"{distinct.pop()}{lab}"
    return ", ".join(f"{name}: {value}" for name, value in values.items()) + lab


def given_flags(kind: type[Flags], presets: Presets, argv: Sequence[str] | None) -> dict[str, Any]:
    """Only those that the command line names."""
    parser = Parser(kind.__doc__, argument_default=argparse.SUPPRESS)
    groups = {name: parser.add_argument_group(name) for name in GROUPS}
    for spec in fields(kind):
        add_flag(groups[spec.metadata["group"]], spec, defaults_of(spec, presets))
    return with_absolute_paths(vars(parser.parse_args(argv)))


def with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """So that the run opens from any other folder."""
    for name in PATH_FLAGS:
        path = Path(given.get(name, "")).expanduser()
        if given.get(name) and (path.is_file() if name == "data" else path.is_dir()):
            given[name] = str(path.resolve())
    return given


def refuse_changes(kind: type[Flags], stored: dict[str, Any], given: dict[str, Any]) -> None:
    """A resumed run must be the run that was started."""
    flags = field_names(stored["flags"])
    if unknown := flags.keys() - {spec.name for spec in fields(kind)}:
        raise UserError(
            f"the run was started with {option(min(unknown))}, which this release lacks. Update "
            "sparring."
        )
    for spec in fields(kind):
        was = flags.get(spec.name, spec.default)
        has_moved = spec.name in PATH_FLAGS and Path(was).is_absolute() and not Path(was).exists()
        if given.get(spec.name, was) != was and not spec.metadata.get("free") and not has_moved:
            raise UserError(
                f"the run was started with {option(spec.name)} {was}. Leave that flag out to "
                "resume it."
            )
    if stored.get("data_sha256") and stored["data_sha256"] != data_checksum(flags | given):
        raise UserError(
            f"{(flags | given)['data']} has changed or moved since the run began, so other "
            "problems would be held out. Restore it, give its new place with --data, or start a "
            f"new run with --init-from {given['out']}."
        )


def parse(
    kind: type[TrainerFlags], trainer: str, presets: Presets, argv: Sequence[str] | None
) -> TrainerFlags:
    return resolve(kind, trainer, presets, given_flags(kind, presets, argv))


def resolve(
    kind: type[TrainerFlags], trainer: str, presets: Presets, given: Mapping[str, Any]
) -> TrainerFlags:
    """A run's flags, from those that were given on the command line or in a call."""
    given = {name: str(x) if isinstance(x, Path) else x for name, x in field_names(given).items()}
    given = with_absolute_paths(given)
    if unknown := given.keys() - {spec.name for spec in fields(kind)}:
        raise UserError(f"train_{trainer}.py has no flag {option(min(unknown))}. See its --help.")
    if given.get("resume") and not given.get("out"):
        raise UserError("--resume needs --out, the folder of the run to go on with.")
    if given.get("pilot") and given.get("resume"):
        raise UserError(
            "--pilot tries a new run. Leave out --resume; --init-from starts from a run's adapters."
        )
    # A script may start several runs in one second.
    new_folder = f"runs/{trainer}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.randbelow(10**6):06}"
    out = Path(given.get("out") or new_folder).expanduser()
    given["out"] = str(out)
    refuse_busy(out)
    if given.get("resume") and (stored := read_run(out)):
        if stored["trainer"] != trainer:
            raise UserError(f"{out} does not hold a run of train_{trainer}.py. Check --out.")
        bands = ("deepmath-easy", "deepmath-medium")
        if given.get("data") == "deepmath" and stored["flags"]["data"] in bands:
            del given["data"]  # the run has stored the band that this stood for
        if given.get("model") == "lab" and Path(stored["flags"]["model"]).name.startswith("lab-"):
            del given["model"]  # and the folder that this stood for
        refuse_changes(kind, stored, given)
        refuse_lost_checkpoint(out)
        return kind(**field_names(stored["flags"]) | given)

    # A whole command with --resume may also start its run: it may have been killed before it wrote
    # anything.
    if given.get("resume") and not given.keys() & {"preset", "model"}:
        raise UserError(f"{out} holds no run. Check --out, or leave out --resume to start one.")
    refuse_used(out)
    if (name := given.get("preset", "gpu")) not in presets:
        raise UserError(f"--preset must be one of {', '.join(presets)}, not {name}.")
    preset = field_names(presets[name])
    adjusted = preset | field_names(kind.adjustments(preset | given))
    chosen: dict[str, Any] = adjusted | given | {"resume": False}
    return kind(**chosen)
