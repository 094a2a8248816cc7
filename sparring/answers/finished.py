"""Is an equal answer also worked out? Otherwise a model could box the question, and be paid.

a number    is in lowest terms
a formula   has the operands of the gold answer, or of one of its normal forms, such as the
                expanded or the factored one
a region    has no number in it that the gold answer lacks: x > 3, and not yet 2x > 6
any of them is no copy of the question's own, and is in the form that is asked for
"""

import re
from collections import Counter
from fractions import Fraction

from sparring.answers.algebra import equivalent, normal_forms
from sparring.answers.latex import INEQUALITY, tidy
from sparring.answers.numbers import Number, read_number
from sparring.answers.questions import forms_asked, formulas_in

# What a region is written with, besides its bounds.
REGION_SIGNS = rf"{INEQUALITY}|\\(?!frac|sqrt|pi|ln|log)[a-z]+|\b(?:or|and|[a-zA-Z])\b"
ONLY_A_LOOK = r"\\(?:cdot|times|text|mathrm|operatorname|(?:begin|end)\{\w+\})"


def symbols(formula: str) -> Counter[str]:
    r"""What a formula is written with, in any order.

    >>> symbols(r"-6 + \frac{1}{2} \cdot x") == symbols("x/2 - 6")
    True
    """
    formula = re.sub(r"\\frac\{-?1\}|(?<![\d.^])1\s*/|\\frac|:", "/", formula)
    formula = re.sub(ONLY_A_LOOK, " ", formula.replace(r"\ln", r"\log").replace("^{-1}", "^-"))
    negated_sum = r"-(?= ?\([^()]*\)(?! ?[/(^])| ?-)"
    token = rf"\\[a-zA-Z]+|sqrt|sin|cos|tan|log|\d*\.?\d+|\^\{{?-|{negated_sum}|[\w/^!'|]"
    return Counter(found.lstrip("\\").replace("{", "") for found in re.findall(token, formula))


def operands(formula: str) -> Counter[str]:
    """Its numbers, letters and functions. 0.25 counts as 1/4 does, and a root as its power."""
    found: Counter[str] = Counter()
    for symbol in symbols(re.sub(r"= ?0$", "", formula)).elements():
        if "." in symbol:
            found.update(str(part) for part in Fraction(symbol).as_integer_ratio() if part != 1)
        elif symbol == "sqrt":
            found["2"] += 1
        elif symbol not in ("/", "^", "^-"):
            found[symbol] += 1
    return found


def written_alike(gold: str, answer: str) -> bool:
    golds, answers = ([symbols(side) for side in text.split("=")] for text in (gold, answer))
    return answers in (golds, golds[::-1])


def letters(formula: str) -> set[str]:
    """Its variables and functions."""
    return {operand for operand in operands(formula) if not operand.isdigit()}


def is_finished_number(gold: Number, answer: Number, question: str) -> bool:
    if gold.is_finished and not answer.is_finished:
        return False
    if gold.form == answer.form:
        return True
    asked = forms_asked(question)
    if gold.form in asked and answer.form not in asked:
        return False
    given = filter(None, map(read_number, formulas_in(question)))
    is_copy = any((number.value, number.form) == (answer.value, answer.form) for number in given)
    return answer.form == "words" or not is_copy


def bounds(region: str) -> Counter[str]:
    return operands(re.sub(REGION_SIGNS, " ", region))


def is_finished_region(gold: str, answer: str, question: str) -> bool:
    """An inequality of the question may be given back as an interval, and the reverse."""
    is_copy = any(
        bounds(given) == bounds(answer)
        and bool(re.search(INEQUALITY, given)) == bool(re.search(INEQUALITY, answer))
        and equivalent(given, answer)
        for given in sorted(formulas_in(question))
    )
    return bounds(answer).keys() <= bounds(gold).keys() and not is_copy


def is_to_be_rewritten(gold: str, answer: str, question: str) -> bool:
    """Does the question hold the same formula in another form? Then the form is all that it asks.

    It may say expand, factor, simplify or rationalise. But sin 45° is a value still to be found.
    """
    return any(
        given.count("=") == gold.count("=")
        and letters(gold) <= letters(given) <= letters(gold) | letters(answer)
        and not written_alike(gold, given)
        and equivalent(gold, given)
        for given in sorted(formulas_in(question))
    )


def has_finished_operands(gold: str, answer: str) -> bool:
    used = operands(answer)
    is_constant = not any(len(letter) == 1 for letter in letters(answer))
    if used == operands(gold) or (is_constant and used <= operands(gold)):
        return True
    return used in map(operands, map(tidy, normal_forms(gold)))


def is_finished_formula(gold: str, answer: str, question: str) -> bool:
    if written_alike(gold, answer):
        return True
    if "formula" in forms_asked(question) or not has_finished_operands(gold, answer):
        return False
    return not is_to_be_rewritten(gold, answer, question)
