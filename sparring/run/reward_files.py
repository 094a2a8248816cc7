"""--reward FILE:FUNCTION, or the function itself from Python: finding it, and knowing it again.

A run records where its functions were. Like a plug-in, such a file is run only if it is named.
"""

import ast
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from sparring.data.rewards import RewardFunction
from sparring.run import plugins
from sparring.run.functions import fingerprint_of_function
from sparring.system import fingerprint
from sparring.system.errors import UserError, as_command

PASSED = "<python>"  # it stands for the file of a function that was passed itself


class Loaded(NamedTuple):
    function: RewardFunction
    fingerprint: str


LOADED: dict[str, Loaded] = {}  # by FILE:FUNCTION, with an absolute path


def load(rewards: Any) -> tuple[str, ...]:
    """One or several, each a function or FILE:FUNCTION. Returns them as a run records them."""
    places: list[str] = []
    for reward in rewards if isinstance(rewards, list | tuple) else [rewards]:
        if not isinstance(reward, str):
            places.append(keep(reward, places))
        elif reward.startswith(PASSED) and reward in LOADED:
            places.append(reward)
        else:
            places.append(load_from_file(reward))
    return tuple(places)


def keep(function: Any, taken: Sequence[str]) -> str:
    if not callable(function) or isinstance(function, torch.nn.Module):
        fix = "Pass a function that takes `completions`, and returns a score for each"
        raise UserError(f"a {type(function).__name__} is no reward function. {fix}.")
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    place = unlike(f"{PASSED}:{name}", taken)
    LOADED[place] = Loaded(function, fingerprint_of_function(function))
    return place


def load_from_file(reward: str) -> str:
    file, _, name = reward.rpartition(":")  # a path may have a colon of its own
    if not (file and name.isidentifier()):
        raise UserError(f"--reward {reward} is not FILE:FUNCTION. Write it as rewards.py:short.")
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}). Check --reward.") from error
    beside = imported_beside(path)
    try:
        found = vars(module_of(path, source))
    except UserError as error:
        for hidden in beside:  # ours are imported first
            if hidden.parent == path.parent and hidden.name in fingerprint.SOURCE:
                cause = f"{hidden} has the name of one of sparring's own files"
                raise UserError(f"{error} Note that {cause}, so rename it.") from error
        raise
    if not callable(found.get(name)):
        others = [x for x, value in found.items() if callable(value) and not x.startswith("_")]
        raise UserError(f"{path} has no function {name}. It has: {', '.join(others) or 'none'}.")
    imported = {fingerprint.of_source(file.read_bytes()) for file in beside}
    imported.update(plugins.IMPORTED[str(path)])
    code = [name, fingerprint.of_source(source), *sorted(imported)]
    LOADED[f"{path}:{name}"] = Loaded(found[name], fingerprint.of_value(code))
    return f"{path}:{name}"


def imported_beside(path: Path) -> list[Path]:
    """The user's files in or below its folder that it imports, even in a function or by another."""
    ours = {fingerprint.ROOT / name for name in fingerprint.SOURCE}
    files = [path]
    for file in files:  # the list grows as they are found
        for module in imports_of(file, path.parent):
            candidates = {module.with_name(f"{module.name}.py"), module / "__init__.py"} - ours
            files += [found for found in candidates if found.is_file() and found not in files]
    return files[1:]


def imports_of(file: Path, folder: Path) -> list[Path]:
    """Where each module that it names would lie, less its suffix: `a.b` gives a and a/b."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # running it will say so
        return []
    modules = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        start, package = folder, []
        if isinstance(node, ast.ImportFrom):
            start = file.parents[: node.level][-1] if node.level else folder
            package = node.module.split(".") if node.module else []
        for alias in node.names:
            parts = package + alias.name.split(".")
            modules += [start.joinpath(*parts[: end + 1]) for end in range(len(parts))]
    return modules


@cache
def module_of(path: Path, source: bytes) -> ModuleType:
    """It may import the files beside it. They come last, so that they hide none of ours."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return plugins.run_file(path, source, f"rewards_{fingerprint.of_value([path, source])[:12]}")


def unlike(name: str, taken: Iterable[str]) -> str:
    """
    >>> unlike("short", ["long"]), unlike("short", ["short", "short_2"])
    ('short', 'short_3')
    """
    same = sum(bool(re.fullmatch(rf"{re.escape(name)}(_\d+)?", other)) for other in taken)
    return f"{name}_{same + 1}" if name in taken else name


def names_of(places: Sequence[str]) -> list[str]:
    """Those under which their scores are logged."""
    names: list[str] = []
    for place in places:
        names.append(unlike(place.rpartition(":")[2], names))
    return names


def functions_of(places: Sequence[str]) -> dict[str, RewardFunction]:
    """Of those that `load` has returned. It runs no file."""
    pairs = zip(names_of(places), places, strict=True)
    return {name: LOADED[place].function for name, place in pairs}


def fingerprints(places: Sequence[str]) -> list[str]:
    return sorted(LOADED[place].fingerprint for place in places)


def as_flags(places: Sequence[str]) -> list[str]:
    """What to type for them."""
    return [word for place in places for word in ("--reward", place.replace(PASSED, "FILE"))]


def require(recorded: Sequence[str], given: Sequence[str], run: object) -> None:
    """Refuse to go on unless the user has named the run's functions. Their files may have moved."""
    if sorted(names_of(recorded)) == sorted(names_of(given)):
        return
    if not recorded:
        raise UserError(f"{run} was started with no --reward. Leave that flag out.")
    cause = f"{run} was trained with reward functions, and their code is never run unasked"
    raise UserError(f"{cause}. If you trust it, pass {as_command(*as_flags(recorded))}")
