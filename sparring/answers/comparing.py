"""The kinds of answer that algebra would misread. Each test gives a verdict, or None to pass."""

import re
from collections.abc import Callable, Sequence

from sparring.answers.compounds import Compound, as_compound, as_point, as_region
from sparring.answers.latex import unwrapped
from sparring.answers.numbers import as_date, in_a_base, same_time, times_of_day, without_name

Same = Callable[[str, str], bool]  # for the parts
ORDER = re.compile(
    r"\b(?:in (?!any )(?:\w+ ){0,2}order\b(?! to| for)|[ad]e?scending|sort|arrange|rank\b|first\b"
    r"|\w+st to \w+st\b|respectively|sequence|system|simultaneous|(?:in|de)creasing order)",
    re.IGNORECASE,
)
A_SET = re.compile(
    r"\b(?:all|every|any order|possible|which|set|list|name|solve|solutions|roots|zeroe?s|\w*values"
    r"(?! of \W*\w\W*(?:,|and))|factors|divisors|primes|numbers|integers|points|\w*cepts)\b",
    re.IGNORECASE,
)


def order_counts(question: str) -> bool:
    """In a list it does, as in "the mean and the median", unless the question asks for a set."""
    has_words = len(question.split()) > 2
    return bool(ORDER.search(question)) or (has_words and not A_SET.search(question))


def same_in_order(golds: Sequence[str], answers: Sequence[str], same: Same) -> bool:
    return len(golds) == len(answers) and all(map(same, golds, answers))


def same_in_any_order(golds: Sequence[str], answers: Sequence[str], same: Same) -> bool:
    """Repeats count: 2, 2, 5 is not 2, 5, 5."""
    if len(golds) != len(answers):
        return False
    left = list(answers)
    for gold in golds:
        match = gold if gold in left else next((x for x in left if same(gold, x)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def same_label(gold: str, answer: str) -> bool | None:
    """Times, dates and numerals in another base are never worked out."""
    if times_of_day(gold) or times_of_day(answer):
        return same_time(gold, answer)
    if as_date(gold) or as_date(answer):
        return as_date(gold) == as_date(answer)
    bases = in_a_base(gold), in_a_base(answer)
    if bases[0] and not bases[1]:  # the question has named the base
        return bases[0][0] == unwrapped(answer).upper().lstrip("0")
    if bases[1]:
        return bases[1] == (bases[0] or (gold.lstrip("0"), 10))
    return None


def same_compound(gold: str, answer: str, same: Same, in_order: bool) -> bool | None:
    """Intervals, lists and tuples are compared part by part."""
    regions = as_region(gold), as_region(answer)
    if regions[0] and regions[1]:
        (gold_variable, golds), (variable, answers) = regions[0], regions[1]
        if len({gold_variable, variable} - {""}) > 1:
            return False
        return same_in_any_order(golds, answers, lambda a, b: bool(same_items(a, b, same)))
    return same_items(gold, answer, same, in_order)


def same_items(gold: str, answer: str, same: Same, in_order: bool = True) -> bool | None:
    golds, answers = as_compound(gold), as_compound(answer)
    if not golds and not answers:
        return None
    if not golds or not answers:
        if "matrix" in gold + answer:  # a vector may be written as a tuple, which algebra knows
            return None
        golds, answers = golds or Compound([gold]), answers or Compound([answer])
    if golds.brackets and answers.brackets:
        return golds.brackets == answers.brackets and same_in_order(
            golds.items, answers.items, same
        )

    points = as_point(golds), as_point(answers)
    if golds.brackets or answers.brackets:  # a tuple, and its values without the brackets
        ordered = points[0] or golds.items, points[1] or answers.items
        is_bare = "\\{" not in gold + answer and "\\pm" not in gold + answer
        is_one_name = any(names_repeat(compound) for compound in (golds, answers))
        is_tuple = golds.brackets + answers.brackets == "()" and is_bare and not is_one_name
        return is_tuple and same_in_order(*ordered, same)
    if bool(points[0]) != bool(points[1]) and "_" not in gold + answer:  # x_1 and x_2 are roots
        return same_in_order(points[0] or golds.items, points[1] or answers.items, same)
    is_a_set = re.search(r"\\\{|\\pm|\bor\b|=", gold)  # or its names tell its parts apart
    compare = same_in_order if in_order and not is_a_set else same_in_any_order
    return compare(golds.items, answers.items, same)


def names_repeat(compound: Compound) -> bool:
    """As in x = 1 or x = 4, which are two solutions and not one point."""
    names = [name for name, _ in map(without_name, compound.items) if name]
    return len(set(names)) < len(names)
