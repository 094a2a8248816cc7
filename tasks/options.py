"""Multiple choice: a row's options, and which of them its answer means."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

from machinery.errors import UserError
from tasks.problem import Problem

Options = dict[str, Any]  # each option under its label, in order
MARK = re.compile(r"\(?([A-Za-z]|\d\d?)(?:\)\s*|[:.]\s+|(?<=[A-Z])[:.])")
Reading = Callable[[str, Sequence[str]], int]
READINGS: dict[str, Reading] = {
    "a letter": lambda key, options: list(ascii_uppercase).index(key.strip("().").upper()),
    "an index from 0": lambda key, options: int(key),
    "an index from 1": lambda key, options: int(key) - 1,
    "the option's text": lambda key, options: options.index(key),
}


def in_order(labelled: Sequence[tuple[Any, Any]]) -> Options | None:
    """None unless the labels are A, B, C..., or count from 0 or from 1, in whatever order."""
    options = {str(label).strip("(). ").upper(): text for label, text in labelled}
    count = len(labelled)
    for labels in (ascii_uppercase[:count], range(count), range(1, count + 1)):
        if set(options) == set(map(str, labels)) and len(options) == count:
            return {str(label): options[str(label)] for label in labels}
    return None


def labelled_options(cell: Any) -> Options | None:
    """From {"B": x}, {"label": [...], "text": [...]}, [{"label": "B", "text": x}] or ["B) x"]."""
    if isinstance(cell, dict):
        labels, texts = cell.get("label"), cell.get("text")
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            return in_order(list(zip(labels, texts, strict=True)))
        # In parquet, every row has the keys of the row with the most.
        return in_order([(label, text) for label, text in cell.items() if text is not None])
    if not isinstance(cell, list):
        return None
    if all(isinstance(item, dict) for item in cell):
        return in_order(
            [(x.get("label", x.get("key")), x.get("text", x.get("value"))) for x in cell]
        )
    marked = []
    for text in map(str, cell):
        if not (mark := MARK.match(text := text.strip())):
            return None
        marked.append((mark[1], re.sub(rf"^(?:\(?{mark[1]}[):]\s*)+", "", text[mark.end() :])))
    return in_order(marked)


def right_options(keys: Sequence[tuple[str, str, Sequence[str]]]) -> list[int]:
    """Which option each (where, answer, options) means, by the one reading that fits all."""
    fitting: dict[str, list[int]] = {name: [] for name in READINGS}
    for where, key, options in keys:
        for name in list(fitting):
            try:
                fitting[name].append(range(len(options)).index(READINGS[name](key, options)))
            except ValueError:
                del fitting[name]
        if not fitting:
            raise UserError(
                f"{where}: the answer {key[:30]!r} names no option as the other rows do. Use its "
                "letter."
            )
    if list(fitting) == ["an index from 0", "an index from 1"]:
        print(
            f"{keys[0][0]} and on: numbers are read as counting the options from 0. If they count "
            "from 1, use letters."
        )
    elif "a letter" not in fitting and len(set(map(tuple, fitting.values()))) > 1:
        raise UserError(
            f"{keys[0][0]}: the answer {keys[0][1]!r} could be {' or '.join(fitting)}. Use letters."
        )
    return next(iter(fitting.values()))


def multiple_choice(question: str, options: Sequence[str], right: int) -> Problem:
    lines = [
        f"{letter}) {option}" for letter, option in zip(ascii_uppercase, options, strict=False)
    ]
    return Problem("\n".join([question, *lines]), ascii_uppercase[right], tuple(options))
