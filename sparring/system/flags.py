"""A flag is a field of a dataclass, with a help text and rules: `top_k` is typed as `--top-k`."""

import math
from dataclasses import Field, field
from typing import Any

from sparring.system.errors import UserError


def flag(default: Any, help: str, group: str = "method", **rules: Any) -> Any:
    """A field with its help text, its group in --help, and its rules.

    The rules are `choices`; the bounds `least`, `above` and `most`; and `may_change`, if the flag
    may change on --resume.
    """
    metadata = {"help": help, "group": group, "least": 0, "most": 10**9} | rules
    return field(default=default, metadata=metadata)


def option(name: str) -> str:
    """A field's name as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def check(spec: Field[Any], value: Any) -> None:
    """Refuse a value that breaks its flag's rules."""
    rules, needs = spec.metadata, None
    if "choices" in rules and value not in rules["choices"]:
        needs = "one of " + ", ".join(rules["choices"])
    elif spec.type in (int, float):
        if not -math.inf < value < math.inf:
            needs = "a finite number"
        elif value <= rules.get("above", -math.inf):
            needs = f"above {rules['above']}"
        elif value < rules["least"]:
            needs = f"at least {rules['least']}"
        elif value > rules["most"]:
            needs = f"at most {rules['most']:,}"
    if needs:
        raise UserError(f"{option(spec.name)} must be {needs}, not {str(value):.40}.")
