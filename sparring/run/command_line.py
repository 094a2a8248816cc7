"""How a command line becomes a trainer's flags, and the other way round.

A value comes from the first of these that has it: the command line, the resumed run, the preset,
the field's default.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

from rival import METHODS
from sparring.run import plugins, reward_files
from sparring.run.checkpoint import refuse_lost_checkpoint
from sparring.run.flags import PRESET_NAMES, Flags, TrainerFlags
from sparring.run.folder import (
    FILE_FLAGS,
    PATH_FLAGS,
    data_checksum,
    holds,
    read_run,
    refuse_busy,
    refuse_used,
    whole_models,
)
from sparring.run.log_files import writer_class
from sparring.run.presets import Values, preset_for
from sparring.system import ranks
from sparring.system.errors import UserError, as_command, user_errors
from sparring.system.flags import flags_from, option

GROUPS = ("run", "method", "data", "replies", "update", "machine")
ONLY_ON = ("resume", "pilot")
PLUGIN_HELP = "a file that adds games, tasks, estimators or methods; it may repeat"


def whole_number(text: str) -> int:
    number = int(text)
    if abs(number) > 2**32:
        raise argparse.ArgumentTypeError(f"{text:.20} is past the limit of {2**32:,}")
    return number


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if whole_number(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return count


class Parser(argparse.ArgumentParser):
    """argparse, with its errors as one line."""

    def __init__(self, description: str | None, **options: Any):
        # An abbreviation that works today would break when a later flag starts the same way.
        super().__init__(description=description, allow_abbrev=False, **options)
        self.register("type", int, whole_number)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class PluginParser(Parser):
    """It takes --plugin, and runs those files first: other flags may name what they add."""

    def __init__(self, description: str | None, **options: Any):
        super().__init__(description, **options)
        self.add_argument("--plugin", action="append", metavar="FILE", help=PLUGIN_HELP)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        plugins.load(peek(args, "--plugin"))
        return super().parse_known_args(args, namespace)


def peek(argv: Sequence[str] | None, flag: str) -> list[str]:
    """The values that a command line gives to one flag, before it is parsed."""
    parser = Parser(None, add_help=False)
    parser.add_argument(flag, dest="values", action="append", default=[])
    return parser.parse_known_args(argv)[0].values


def add_flag(group: argparse._ActionsContainer, spec: Field[Any], shown: object = "") -> None:
    how: dict[str, Any] = {"type": spec.type, "choices": spec.metadata.get("choices")}
    how["metavar"] = {int: "N", float: "X"}.get(how["type"])
    # A switch that may change on a resume has a --no- form, even if it is off by default.
    if spec.type is bool:
        may_change = spec.metadata.get("may_change") and spec.name not in ONLY_ON
        negatable = spec.default or may_change
        how = {"action": argparse.BooleanOptionalAction if negatable else "store_true"}
    if isinstance(spec.default, tuple):
        how, shown = {"action": "append"}, ""
    text = f"{spec.metadata['help']} [{shown}]".removesuffix(" []")
    group.add_argument(option(spec.name), help=text, **how)


def defaults_of(spec: Field[Any], presets: Mapping[str, Values]) -> str:
    """For --help: the value under the first of the presets, and under each that differs from it."""
    values = {name: preset.get(spec.name, spec.default) for name, preset in presets.items()}
    usual = next(iter(values.values()))
    others = [f"{name}: {value}" for name, value in values.items() if value != usual]
    return "; ".join(filter(None, [str(usual), ", ".join(others)]))


def given_flags(kind: type[Flags], argv: Sequence[str] | None) -> dict[str, Any]:
    """Only those that the command line names."""
    parser = PluginParser(kind.__doc__, argument_default=argparse.SUPPRESS)
    groups = {name: parser.add_argument_group(name) for name in GROUPS}
    names = peek(argv, "--preset")[-1:] or ["gpu", *PRESET_NAMES]
    games = "".join(peek(argv, "--games")[-1:])
    shown = {name: preset_for(kind.trainer, name, games) for name in names}
    for spec in fields(kind):
        if spec.name != "plugin":
            add_flag(groups[spec.metadata["group"]], spec, defaults_of(spec, shown))
    return vars(parser.parse_args(argv))


def with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """So that the run opens from any other folder."""
    for name in PATH_FLAGS:
        path = Path(given.get(name, "")).expanduser()
        exists = holds(path, is_file=True) if name in FILE_FLAGS else path.is_dir()
        # A folder that happens to be called lab or random is not what those words mean.
        is_word = name in ("model", "opponent") and not any(path.glob("*config.json"))
        if given.get(name) and exists and not is_word:
            given[name] = str(path.resolve())
    return given


def bases_from(init_from: str, method: str) -> dict[str, str]:
    """A run that trained all its weights has no adapters. Its models become the new run's bases."""
    models = list(map(str, whole_models(Path(init_from)))) if init_from else []
    rivals = len(METHODS[method].adapters) if method in METHODS else 1
    return dict(zip(("model", "rival_model"), models[:rivals], strict=False))


def lineage(run: str) -> dict[str, Values]:
    """The flags of a run, of the one that it started from, and so on, by their folders."""
    runs: dict[str, Values] = {}
    while run and run not in runs and (stored := read_run(Path(run))):
        runs[run] = stored["flags"]
        run = stored["flags"]["init_from"]
    return runs


def refuse_other_bases(given: Values, bases: Mapping[str, str]) -> None:
    """The models of --init-from replace only those that they were trained from."""
    for name, base in bases.items():
        runs, named = lineage(given["init_from"]), given.get(name) or base
        earlier = [base, *runs, *(flags.get(name) for flags in runs.values())]
        if not any(named == model or stands_for(named, model) for model in earlier):
            cause = f"--init-from holds a whole model, which would replace {option(name)} {named}"
            raise UserError(f"{cause}. Leave one of them out.")


def stands_for(word: object, stored: object) -> bool:
    """A run records what `--model lab` or `--data deepmath` came to, such as deepmath-easy."""
    return word in ("lab", "deepmath") and Path(str(stored)).name.startswith(f"{word}-")


def refuse_changes(kind: type[Flags], stored: dict[str, Any], given: dict[str, Any]) -> None:
    """A resumed run must be the run that was started."""
    flags = stored["flags"]
    if unknown := flags.keys() - {spec.name for spec in fields(kind)}:
        raise UserError(f"the run has {option(min(unknown))}, which is new. Update sparring.")
    for spec in fields(kind):
        was = flags.get(spec.name, spec.default)
        has_moved = spec.name in PATH_FLAGS and Path(was).is_absolute() and not Path(was).exists()
        is_now_named = spec.name == "answer_column" and not was  # the reader may ask for that
        is_checked = spec.name == "reward"  # by its names, as its file may have moved
        may_change = spec.metadata.get("may_change") or has_moved or is_now_named or is_checked
        if given.get(spec.name, was) != was and not may_change:
            fix = "Leave that flag out to resume it"
            raise UserError(f"the run was started with {option(spec.name)} {was}. {fix}.")
    for name in FILE_FLAGS:
        checksum = stored[f"{name}_sha256"]
        if checksum and checksum != data_checksum(flags | given, name):
            raise UserError(
                f"{(flags | given)[name]} has changed or moved since the run began, so other "
                f"problems would be held out. Restore it, give its new place with {option(name)}, "
                f"or start a new run with --init-from {given['out']}."
            )


def with_one_length(given: dict[str, Any]) -> dict[str, Any]:
    """The flag that sets a run's length takes the place of the one that it had."""
    named = [name for name in ("hours", "tokens") if given.get(name)]
    if "steps" in given:  # even 0 is a length
        named.insert(0, "steps")
    if len(named) > 1:
        raise UserError(f"--{named[0]} and --{named[1]} both set the length. Leave one out.")
    if "steps" in given:
        return given | {"hours": 0.0, "tokens": 0}
    if named:
        return {"hours": 0.0, "tokens": 0} | given
    # An --hours or --tokens of 0 sets no length, so a resumed run keeps its own.
    return {name: value for name, value in given.items() if name not in ("hours", "tokens")}


def parse(kind: type[TrainerFlags], argv: Sequence[str] | None) -> TrainerFlags:
    return resolve(kind, given_flags(kind, argv))


@user_errors()
def resolve(kind: type[TrainerFlags], given: Mapping[str, Any]) -> TrainerFlags:
    """A run's flags, from those that were given on the command line or in a call."""
    trainer = kind.trainer
    given = {name: str(x) if isinstance(x, Path) else x for name, x in given.items()}
    given = with_absolute_paths(given)
    if unknown := given.keys() - {spec.name for spec in fields(kind)}:
        raise UserError(f"train_{trainer}.py has no flag {option(min(unknown))}. See its --help.")
    files = given.get("plugin", ())
    loaded = plugins.load([files] if isinstance(files, str) else files)
    given["plugin"] = tuple(record["path"] for record in loaded)  # never those of a stored run
    if "reward" in given:
        given["reward"] = reward_files.load(given["reward"])
    if given.get("tensorboard"):
        writer_class()
    if given.get("resume") and not given.get("out"):
        raise UserError("--resume needs --out, the folder of the run to go on with.")
    if given.get("pilot") and given.get("resume"):
        raise UserError("--pilot tries a new run. Use --init-from in place of --resume.")
    given = with_one_length(given)
    if not given.get("out"):  # the trainer will name a new folder
        return new_run(kind, given)
    out = Path(given["out"]).expanduser()
    given["out"] = str(out)
    refuse_busy(out)
    if given.get("resume") and (stored := read_run(out)):
        if stored["trainer"] != trainer:
            raise UserError(f"{out} does not hold a run of train_{trainer}.py. Check --out.")
        if "snapshot" in stored:
            raise UserError(f"{out} is a snapshot. Start a new run from it with --init-from {out}.")
        plugins.require(stored["plugins"], out)
        reward_files.require(stored["flags"].get("reward", ()), given.get("reward", ()), out)
        given |= bases_from(given.get("init_from", ""), stored["flags"].get("method", ""))
        for name in ("model", "data"):
            if stands_for(given.get(name), stored["flags"].get(name)):
                del given[name]
        refuse_changes(kind, stored, given)
        refuse_lost_checkpoint(out)
        return flags_from(kind, stored["flags"] | given)

    # A whole command with --resume may also start its run: it may have been killed before it wrote
    # anything.
    if given.get("resume") and not given.keys() & {"preset", "model"}:
        raise UserError(f"{out} holds no run. Check --out, or leave out --resume to start one.")
    refuse_used(out)
    return new_run(kind, given)


def new_run(kind: type[TrainerFlags], given: Values) -> TrainerFlags:
    name, steps = given.get("preset", "gpu"), given.get("steps", 0)
    preset = preset_for(kind.trainer, name, given.get("games"), steps)
    chosen: Values = preset | given | {"resume": False}
    if given.get("shared_baseline"):  # as its help says; another --baseline is refused later
        chosen["baseline"] = given.get("baseline", "seat")
    method = chosen.get("method", getattr(kind, "method", ""))
    bases = bases_from(chosen.get("init_from", ""), method)
    refuse_other_bases(given, bases)
    chosen |= bases
    return kind(**chosen)


def as_words(values: Mapping[str, Any]) -> list[str]:
    """Flags, as they are typed."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(option(name if value else f"no_{name}"))
            continue
        repeats = value if isinstance(value, tuple | list) else [value]
        for each in map(str, repeats):
            if each.startswith("-"):  # as a word of its own, it would be taken for a flag
                words.append(f"{option(name)}={each}")
            else:
                words += [option(name), each]
    return words


def command_for(flags: Flags, script: str = "") -> str:
    """The shortest command that gives these flags. `script` may be one of the user's."""
    trainer, values = flags.trainer, vars(flags)
    usual = {spec.name: spec.default for spec in fields(flags)}
    usual |= preset_for(trainer, flags.preset, values.get("games"), flags.steps)
    changed = {name: value for name, value in values.items() if value != usual[name]}

    if script.endswith(".py"):
        program = [script]
    elif Path(f"train_{trainer}.py").is_file():
        program = [f"train_{trainer}.py"]
    else:
        program = ["-m", f"train_{trainer}"]
    launcher = ["torchrun", "--nproc-per-node", ranks.count()] if ranks.count() > 1 else ["python"]
    return as_command(*launcher, *program, *as_words(changed))
