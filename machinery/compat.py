"""Released names keep working after they are moved or renamed. Nothing else needs this file."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class MovedModules(MetaPathFinder, Loader):
    """Importing an old path gives the very module at the new one, so patching either patches both.

    A module that was split lists all its parts. The first is given, with the names of the others.
    """

    def __init__(self, package: str, moves: Mapping[str, Sequence[str]]):
        self.moves = {f"{package}.{old}": parts for old, parts in moves.items()}

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.moves else None

    def exec_module(self, module: ModuleType) -> None:
        main, *others = map(import_module, self.moves[module.__name__])
        for other in others:
            for name, value in vars(other).items():
                vars(main).setdefault(name, value)
        sys.modules[module.__name__] = main


def forward_modules(package: str, **moves: Sequence[str]) -> None:
    sys.meta_path.append(MovedModules(package, moves))


def with_old_keywords(function: Callable[..., Any], **renamed: str) -> Callable[..., Any]:
    """`function`, also taking each old keyword for its new one. It shows the released signature."""
    signature = inspect.signature(function)
    renamed = {old: new for old, new in renamed.items() if new in signature.parameters}
    if not renamed:
        return function

    @functools.wraps(function)
    def forward(*args: Any, **keywords: Any) -> Any:
        for old in renamed.keys() & keywords.keys():  # dataclasses.replace passes both; old wins
            keywords[renamed[old]] = keywords.pop(old)
        return function(*args, **keywords)

    old_names = {new: old for old, new in renamed.items()}
    parameters = signature.parameters.values()
    released = [p.replace(name=old_names.get(p.name, p.name)) for p in parameters]
    vars(forward)["__signature__"] = signature.replace(parameters=released)
    return forward


def keep_keywords(*owners: Any, **renamed: str) -> None:
    """Let these functions, and the methods of these classes, be called with their old keywords."""
    for owner in owners:
        if inspect.isclass(owner):
            for name, method in list(vars(owner).items()):
                if inspect.isfunction(method):
                    setattr(owner, name, with_old_keywords(method, **renamed))
        else:
            setattr(
                sys.modules[owner.__module__], owner.__name__, with_old_keywords(owner, **renamed)
            )


def keep_attributes(owner: type, **renamed: str) -> None:
    """Let each old attribute of a class read and write its new one."""

    def alias(new: str) -> property:
        return property(lambda self: getattr(self, new), lambda self, x: setattr(self, new, x))

    for old, new in renamed.items():
        is_method = inspect.isfunction(getattr(owner, new, None))
        setattr(owner, old, getattr(owner, new) if is_method else alias(new))


def keep_fields(owner: type, **renamed: str) -> None:
    """For a dataclass's renamed fields, which are both attributes and keywords."""
    keep_keywords(owner, **renamed)
    keep_attributes(owner, **renamed)
