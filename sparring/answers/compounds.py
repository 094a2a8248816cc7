"""Answers made of several values: lists of solutions, tuples and intervals."""

import re
from typing import NamedTuple

from sparring.answers.latex import unwrapped
from sparring.answers.numbers import without_name

SEPARATOR = r",?\s*(?:\\text\{\s*,?\s*(?:or|and)\s*\}|\b(?:or|and)\b)|[,;]"
RELATION = r"(<|>|\\le(?![a-z])|\\ge(?![a-z])|\\ne(?![a-z]))"
VARIABLE = r"[a-zA-Z]|\\(?:theta|alpha|beta|lambda)"
SET_BUILDER = re.compile(
    rf"\\\{{\s*({VARIABLE})\s*(?:\\in\s*\\mathbb\{{R\}}\s*)?(?:\\mid|\||:)(.*)\\\}}"
)
MOST_ITEMS = 40


class Compound(NamedTuple):
    """`brackets` is empty for a list or a set, whose order does not count."""

    items: list[str]
    brackets: str = ""


def split_outside_brackets(text: str, separator: str) -> list[str] | None:
    """None if the text closes a bracket that it has not opened."""
    parts, start, depth = [], 0, 0
    tokens = rf"(?P<cut>{separator})|(?P<open>\\begin\b|[(\[{{])|(?P<close>\\end\b|[)\]}}])"
    for match in re.finditer(tokens, text):
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
        if depth < 0:
            return None
        if match.lastgroup == "cut" and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def with_both_signs(item: str) -> list[str]:
    r"""
    >>> with_both_signs(r"1 \pm x"), with_both_signs(r"\pm 2")
    (['1 + x', '1 - x'], ['+ 2', '- 2'])
    """
    if len(re.findall(r"\\pm(?![a-z])|\\mp(?![a-z])", item)) != 1:
        return [item]
    return [re.sub(r"\\pm(?![a-z])|\\mp(?![a-z])", sign, item) for sign in "+-"]


def as_compound(text: str) -> Compound | None:
    r"""
    >>> as_compound(r"x = 1 \text{ or } x = 4").items, as_compound("[1, 3)"), as_compound("(1)(2)")
    (['x = 1', 'x = 4'], Compound(items=['1', '3'], brackets='[)'), None)
    """
    name, value = without_name(text)
    if ", " in value:  # then the comma in 1,200 separates nothing
        value = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", value)
    if value[:1] in "([" and value[-1:] in ")]":
        items = split_outside_brackets(value[1:-1], "[,;]") or []
        if 1 < len(items) <= MOST_ITEMS:
            return Compound(items, value[0] + value[-1])
    value = re.sub(rf"^(?:{VARIABLE})\s*\\in\s*(?=\\\{{)", "", value)
    if value.startswith("\\{") and value.endswith("\\}") and not SET_BUILDER.fullmatch(value):
        inside = split_outside_brackets(value[2:-2], SEPARATOR)
    else:
        inside = None
    listed = inside or split_outside_brackets(value, SEPARATOR) or []
    items = [signed for item in listed for signed in with_both_signs(item)]
    is_compound = (inside or len(items) > 1) and all(items) and len(items) <= MOST_ITEMS
    if not is_compound:
        return None
    return Compound([f"{name} = {item}" if name and "," not in name else item for item in items])


def as_point(compound: Compound) -> list[str] | None:
    """The values of `x = 2, y = 3`, in the order of their names."""
    named = dict(map(without_name, compound.items))
    is_point = "" not in named and len(named) == len(compound.items) > 1
    return [named[name] for name in sorted(named)] if is_point else None


def intervals_of(inequality: str) -> tuple[str, list[str]] | None:
    """The variable of one inequality such as 1 ≤ x < 3, and the intervals that it allows."""
    parts = [part.strip() for part in re.split(RELATION, inequality)]
    terms, relations = parts[::2], parts[1::2]
    places = [index for index, term in enumerate(terms) if re.fullmatch(VARIABLE, term)]
    if len(terms) == 3 and 1 in places:
        places = [1]
    if len(places) != 1 or not all(terms) or len(terms) != 2 + (places == [1] and len(terms) == 3):
        return None
    variable, low, high = terms[places[0]], r"(-\infty", r"\infty)"
    for index, relation in enumerate(relations):
        is_left = index < places[0]
        bound = terms[index] if is_left else terms[index + 1]
        if variable in re.findall(r"\\[a-zA-Z]+|[a-zA-Z]", bound):
            return None
        if relation == r"\ne":
            holed = [rf"(-\infty, {bound})", rf"({bound}, \infty)"]
            return (variable, holed) if len(relations) == 1 else None
        is_closed = relation not in "<>"
        if (relation in ("<", r"\le")) == is_left:
            low = ("[" if is_closed else "(") + bound
        else:
            high = bound + ("]" if is_closed else ")")
    is_one_way = len({relation in ("<", r"\le") for relation in relations}) == 1
    return (variable, [f"{low}, {high}"]) if is_one_way else None


def as_region(text: str) -> tuple[str, list[str]] | None:
    r"""A part of the real line, however it is written: its variable, if named, and its intervals.

    >>> as_region(r"1 \le x < 3"), as_region(r"\{t \mid t > 2\}")
    (('x', ['[1, 3)']), ('', ['(2, \\infty)']))
    """
    if built := SET_BUILDER.fullmatch(text):
        region = as_region(built[2].strip())
        return ("", region[1]) if region and region[0] == built[1] else None
    member = re.fullmatch(rf"({VARIABLE})\s*\\in(?![a-z])\s*(.*)", text)
    variables, text = {member[1]} if member else set(), member[2] if member else text
    if text == r"\mathbb{R}" or unwrapped(text).lower() == "all real numbers":
        return "".join(variables), [r"(-\infty, \infty)"]

    intervals = []
    for part in split_outside_brackets(text, r"\\cup(?![a-z])|\\text\{\s*or\s*\}|\bor\b") or [""]:
        compound = as_compound(part) if part[:1] in ("(", "[") else None
        if compound and compound.brackets and len(compound.items) == 2:
            intervals.append(part)
        elif solved := intervals_of(part):
            variables.add(solved[0])
            intervals += solved[1]
        else:
            return None
    is_tuples = len(intervals) > 1 and not variables and r"\cup" not in text
    return None if len(variables) > 1 or is_tuples else ("".join(variables), intervals)
