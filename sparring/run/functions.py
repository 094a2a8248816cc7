"""The fingerprint of a function that was passed from Python.

Its file will not do. A notebook has none, and a script also holds the seed and the method, which
are no part of the grader. So this follows the function itself: its code, and whatever that names.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from sparring.run.plugins import own_file
from sparring.system import fingerprint

MOST_NUMBERS = 10**5  # of an array, that are read
PLAIN = (str, Number, PurePath, list, tuple, set, dict)


def fingerprint_of_function(function: object) -> str:
    return fingerprint.of_value(described(function, ()))


def is_from_a_library(value: FunctionType | type) -> bool:
    module = sys.modules.get(value.__module__)
    if value.__module__ in sys.builtin_module_names:
        return True
    return hasattr(module, "__file__") and not own_file(module)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def described(value: Any, within: tuple[int, ...]) -> object:
    """Nested lists of text. `within` has the ids of the values that led here, to end loops."""
    if value is None or isinstance(value, str | bytes | Number | PurePath | range):
        return repr(value)
    if id(value) in within:
        return "itself"
    if isinstance(value, ModuleType):
        file = own_file(value)
        return fingerprint.of_source(file.read_bytes()) if file else value.__name__
    parts = [described(part, (*within, id(value))) for part in parts_of(value)]
    return sorted(parts, key=str) if isinstance(value, set | frozenset) else parts


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType):
        return [value.__name__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        settings = [value.__defaults__, value.__kwdefaults__, enclosed]
        if is_from_a_library(value):
            return [value.__qualname__, settings]
        named = [value.__globals__.get(name) for name in names_in(value.__code__)]
        return [value.__code__, named, settings]
    if isinstance(value, type):
        if is_from_a_library(value):
            return [value.__qualname__]
        members = [x for name, x in vars(value).items() if name != "__firstlineno__"]
        return [members, value.__bases__]
    if hasattr(value, "__array__"):  # an array, a tensor or a table
        array = value.detach().double().cpu() if isinstance(value, torch.Tensor) else value
        return numpy.asarray(array).ravel()[:MOST_NUMBERS].tolist()
    state = dict(getattr(value, "__dict__", {}))
    state |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    if is_from_a_library(type(value)):  # such as a model or a client: only its plain settings count
        state = {name: x for name, x in state.items() if name[0] != "_" and isinstance(x, PLAIN)}
    return [type(value), state, getattr(value, "__wrapped__", None)]
