"""Is an equal answer also worked out? Otherwise a model could box the question, and be paid.

a number    is in lowest terms
a formula   is a closed form, with no sum left to do on the question's own numbers
a region    keeps no number of the question that the gold answer is rid of: x > 3, not yet 2x > 6
any of them is no copy of the question's own, and is in the form that is asked for
"""

import re
from collections import Counter
from fractions import Fraction

from sparring.grading.algebra import ask, equivalent
from sparring.grading.latex import INEQUALITY, tidy
from sparring.grading.numbers import Number, read_number
from sparring.grading.questions import LETTER_CASE, forms_asked, formulas_in
from sparring.grading.values import Values

# What a region is written with, besides its bounds.
REGION_SIGNS = rf"{INEQUALITY}|\\(?!frac|sqrt|pi|ln|log)[a-z]+|\b(?:or|and|[a-zA-Z])\b"
OPERATION = re.compile(r"(?:arc)?(?:sin|cos|tan|sec|csc|cot)|log|i*nt|sum|prod|lim|partial|d|binom")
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
    left_over = bounds(answer).keys() - bounds(gold).keys()
    return left_over.isdisjoint(["0", *re.findall(r"\d+", question)]) and not is_copy


def is_to_be_rewritten(gold: str, answer: str, question: str) -> bool:
    """Does the question hold the same formula in another form? Then the form is all that it asks.

    It may say expand or simplify. For a value to be found, as of sin 45°, only a copy is refused.
    """
    for given in sorted(formulas_in(question)):
        is_rewriting = letters(gold) <= letters(given) <= letters(gold) | letters(answer)
        is_copied = operands(given) <= operands(answer)
        is_other_form = given.count("=") == gold.count("=") and not written_alike(gold, given)
        if (is_rewriting or is_copied) and is_other_form and equivalent(gold, given):
            return True
    return False


def is_only_set_up(gold: str, answer: str, question: str) -> bool:
    """Does working it out use up an operation, or a number of the question, as in √(3² + 5²)?"""
    used_up = operands(answer) - operands(gold)
    for form in ask("worked_out", answer) or ():
        used_up &= operands(answer) - operands(tidy(form))
    given = set(re.findall(r"\d+", question)) - {"1"}
    return any(operand in given or OPERATION.fullmatch(operand) for operand in used_up)


def is_finished_formula(gold: str, answer: str, question: str) -> bool:
    if written_alike(gold, answer):  # but a copy in another order may differ, as nω does from ωn
        is_reordered = list(operands(gold)) != list(operands(answer))
        return not (is_reordered and answer in formulas_in(question))
    if "formula" in forms_asked(question) or is_only_set_up(gold, answer, question):
        return False
    return not is_to_be_rewritten(gold, answer, question)


def is_worked_out(values: Values, question: str) -> bool:
    """For two values that are equal."""
    gold, answer = values.gold, values.answer
    if values.kind == "number":
        gold_number, number = read_number(gold), read_number(answer)
        return bool(gold_number and number and is_finished_number(gold_number, number, question))
    is_recased = gold != answer and gold.lower() == answer.lower()
    if values.kind == "label" or (is_recased and LETTER_CASE.search(question)):
        return answer == gold or answer not in question
    if values.kind == "region":
        return is_finished_region(gold, answer, question)
    return values.kind == "statement" or not question or is_finished_formula(gold, answer, question)
