"""--plugin: a file of the user's that adds to GAMES, TASKS, ESTIMATORS or METHODS.

A run records its plug-ins, but opening it never runs them. Only --plugin does.
"""

import shlex
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from advantage import ESTIMATORS
from games import GAMES, Game
from machinery.errors import UserError, first_line
from problems import TASKS, Task
from rival import METHODS, Method

Record = Mapping[str, str]  # a plug-in's path and its sha256
TABLES: dict[str, dict[str, Any]] = {
    "GAMES": GAMES,
    "TASKS": TASKS,
    "ESTIMATORS": ESTIMATORS,
    "METHODS": METHODS,
}
LOADED: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}  # (path, sha256) -> what it added


def load(files: Iterable[str | Path]) -> list[Record]:
    """Run each file, unless this process has already run the same text."""
    records: list[Record] = []
    for path in dict.fromkeys(Path(file).expanduser().resolve() for file in files):
        try:
            source = path.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {path} ({error.strerror}). Check --plugin.") from error
        key = str(path), sha256(source).hexdigest()
        LOADED[key] = LOADED.pop(key, {}) or additions_of(path, source, f"plugin_{key[1][:12]}")
        for table, entries in LOADED[key].items():
            TABLES[table].update(entries)
        records.append({"path": key[0], "sha256": key[1]})
    return records


def records_of(paths: Sequence[str]) -> list[Record]:
    """Of the text that was run, which may have been edited since."""
    latest = dict(LOADED.keys())
    return [{"path": path, "sha256": latest[path]} for path in paths if path in latest]


def additions_of(path: Path, source: bytes, module_name: str) -> dict[str, dict[str, Any]]:
    before = {name: dict(table) for name, table in TABLES.items()}
    # Under torchrun, ranks send each other games, whose classes are found through this name.
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        fix = "Install it" if isinstance(error, ModuleNotFoundError) else "Mend the plug-in"
        raise UserError(f"{where}: {described(error)}. {fix}.") from error

    added = {}
    for name, table in TABLES.items():
        added[name] = {key: x for key, x in table.items() if before[name].get(key) is not x}
        for key, value in added[name].items():
            if needed := what_it_must_be(name, value):
                raise UserError(f"{path}: {name}[{key!r}] must be {needed}, not {value!r:.60}.")
    if not any(added.values()):
        raise UserError(f"{path} adds nothing. Have it add to one of {', '.join(TABLES)}.")
    return added


def what_it_must_be(table: str, value: object) -> str:
    """Empty if the value suits its table."""
    suits, needed = {
        "GAMES": (isinstance(value, type) and issubclass(value, Game), "a subclass of games.Game"),
        "TASKS": (isinstance(value, Task) and callable(value.problems), "a Task of functions"),
        "ESTIMATORS": (callable(value), "a function"),
        "METHODS": (isinstance(value, Method), "a rival.Method"),
    }[table]
    return "" if suits else needed


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def require(recorded: Sequence[Record], folder: Path) -> None:
    """Refuse to go on unless the user has passed each of a run's plug-ins."""
    hashes, names = {digest for _, digest in LOADED}, {Path(path).name for path, _ in LOADED}
    other_text = [Path(record["path"]) for record in recorded if record["sha256"] not in hashes]
    if missing := [path for path in other_text if path.name not in names]:
        flags = " ".join(f"--plugin {shlex.quote(str(path))}" for path in missing)
        raise UserError(
            f"{folder} was trained with a plug-in, and its code is never run unasked. If you trust "
            f"it, add {flags}"
        )
    for path in other_text:  # it may have been mended, which must not cost the run
        print(f"warning: {path.name} has changed since {folder} last trained.", file=sys.stderr)
