"""Lists are compared item by item, in order, unless the gold or the question makes one a set."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sparring.grading.claims import Same
from sparring.grading.latex import OR, TEXT, is_words, split_outside_brackets, unwrapped
from sparring.grading.numbers import as_date, read_number, without_name
from sparring.grading.questions import asks_for_a_set, is_rearranged

SEPARATOR = rf",?\s*(?:{OR}|\\text\{{\s*,?\s*and\s*\}}|\band\b)|[,;]"
PLUS_MINUS = re.compile(r"\\(?:pm|mp)(?![a-z])")
COLUMN_VECTOR = re.compile(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}")


class Items(NamedTuple):
    """A single value is a list of one."""

    items: list[str]
    brackets: str = ""  # of a tuple or an interval
    is_a_set: bool = False  # it says so itself, as with braces, "or" or ±


def with_both_signs(item: str) -> list[str]:
    r"""
    >>> with_both_signs(r"1 \pm x"), with_both_signs(r"\pm 2")
    (['1 + x', '1 - x'], ['+ 2', '- 2'])
    """
    if len(PLUS_MINUS.findall(item)) != 1:
        return [item]
    return [PLUS_MINUS.sub(sign, item) for sign in "+-"]


def items_of(text: str) -> Items:
    r"""
    >>> items_of(r"x = 1 \text{ or } x = 4").items, items_of("[1, 3)").brackets
    (['x = 1', 'x = 4'], '[)')
    """
    if read_number(text) or as_date(text):  # such as 1,200 or March 5, 2024
        return Items([text])
    name, value = without_name(unwrapped(text) if TEXT.fullmatch(text) else text)
    if ", " in value:  # then the commas in "1,200, 3,400" are of two kinds
        value = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", value)
    if vector := COLUMN_VECTOR.fullmatch(value):
        value = "(" + vector[1].strip(" \\").replace("\\\\", ", ") + ")"
    if value[:1] in "([" and value[-1:] in ")]":
        inside = split_outside_brackets(value[1:-1], "[,;]")
        if len(inside) > 1:
            return Items(inside, brackets=value[0] + value[-1])

    in_braces = re.fullmatch(r"\\?\{(.*?)\\?\}", value)  # bare ones may be an array's
    listed = split_outside_brackets(in_braces[1] if in_braces else value, SEPARATOR)
    items = [signed for item in listed for signed in with_both_signs(item)]
    is_a_list = len(items) > 1 or (items and in_braces)
    if not (is_a_list and all(items)):
        return Items([text])
    if name and "," not in name:
        items = [f"{name} = {item}" for item in items]
    unknowns = {without_name(item)[0] for item in items}
    is_one_unknown = len(unknowns) == 1 and "" not in unknowns
    has_or = re.search(OR, value) and not any(map(is_words, listed))
    has_marks = bool(value.startswith(r"\{") or has_or) or len(items) > len(listed)
    return Items(items, is_a_set=is_one_unknown or has_marks)


def unknowns_of(listed: Items) -> set[str]:
    """Empty unless each item has a name. x_1 and x_2 are values of x."""
    names = {without_name(item)[0].partition("_")[0] for item in listed.items}
    return set() if "" in names else names


def same_items(golds: Items, answers: Items, same: Same, question: str) -> bool:
    if len(golds.items) != len(answers.items):
        return False
    if golds.brackets or answers.brackets:  # a tuple may be written without them
        same_brackets = (golds.brackets or "()") == (answers.brackets or "()")
        if not same_brackets or golds.is_a_set or answers.is_a_set:
            return False
        return all(map(same, by_name(golds.items, question), by_name(answers.items, question)))
    are_named = unknowns_of(golds) and unknowns_of(answers)  # then the names pair them up
    is_a_point = len(unknowns_of(golds) | unknowns_of(answers)) > 1
    is_asked_as_a_set = asks_for_a_set(question) and not is_rearranged(golds.items, question)
    if are_named or golds.is_a_set or (is_asked_as_a_set and not is_a_point):
        return same_in_any_order(golds.items, answers.items, same)
    return all(map(same, golds.items, by_name(answers.items, question)))


def by_name(items: Sequence[str], question: str) -> list[str]:
    """y = 3, x = 2 is the point (2, 3), unless the question speaks of the pair (y, x)."""
    named = {without_name(item)[0]: item for item in items}
    if len(named) < len(items) or any(len(name) != 1 for name in named):
        return list(items)
    tuples = [re.findall(r"\w", found) for found in re.findall(r"\(\w(?:, ?\w)+\)", question)]
    order = next((names for names in tuples if sorted(names) == sorted(named)), sorted(named))
    return [named[name] for name in order]


def same_in_any_order(golds: Sequence[str], answers: Sequence[str], same: Same) -> bool:
    left = list(answers)
    for gold in golds:
        match = gold if gold in left else next((x for x in left if same(gold, x)), None)
        if match is None:
            return False
        left.remove(match)
    return True
