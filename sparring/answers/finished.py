"""Is an equal answer also worked out? Otherwise a model could box the question, and be paid.

a number    is in lowest terms
a formula   has the operands of the gold answer, or of one of its normal forms, such as the
                expanded or the factored one
either      is written as the gold answer is, if the question asks for a form, or if the
            question itself holds the other way to write it
"""

import re
from collections import Counter
from fractions import Fraction

from sparring.answers.algebra import normal_forms
from sparring.answers.latex import tidy
from sparring.answers.numbers import Number, read_number, without_name

NUMBER_FORM = re.compile(
    r"\b(?:as|in|to|into) (?:an? )?(?:\w+ )?"
    r"(?:decimal|fraction|mixed|notation|standard form|words|figures|digits|numeral)",
    re.IGNORECASE,
)
FORMULA_FORM = re.compile(
    r"\b(?:expan[ds]|multiply|product|distribute|factor(?!ial|s? of)|brackets|parenthes"
    r"|rationali[sz]|the square\b(?! root)|partial fraction|(?<!closed.)form\b"
    r"|(?:re)?write\b.{0,200} as\b)",
    re.IGNORECASE,
)
# Words end a formula, and so do punctuation and the marks around LaTeX.
BETWEEN_FORMULAS = re.compile(
    r"\$+|\\[\[\]()]|[?\n]|[.,:](?:\s|$)|\\(?:begin|end)\{(?:align|equation)\*?\}"
    r"|(?<![\\\w])(?!sqrt)[A-Za-z]{4,}\b|\b(?:is|of|the|to|as|in|and|or|for|[Ii]f)\b"
)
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
        elif symbol not in ("/", "^", "^-"):
            found["2" if symbol == "sqrt" else symbol] += 1
    return found


def written_alike(gold: str, answer: str) -> bool:
    golds, answers = ([symbols(side) for side in text.split("=")] for text in (gold, answer))
    return answers in (golds, golds[::-1])


def formulas_in(question: str) -> set[str]:
    """Each equation comes whole, and side by side."""
    pieces = BETWEEN_FORMULAS.split(question.replace(" divided by ", "/"))
    return {tidy(part) for piece in pieces for part in (piece, *piece.split("="))}


def is_finished_number(gold: Number, answer: Number, question: str) -> bool:
    if gold.is_finished and not answer.is_finished:
        return False
    if gold.form == answer.form:
        return True
    given = filter(None, map(read_number, formulas_in(question)))
    is_given_otherwise = any(number.value == gold.value and number != gold for number in given)
    return not is_given_otherwise and not NUMBER_FORM.search(question)


def is_finished_formula(gold: str, answer: str, question: str) -> bool:
    if written_alike(gold, answer):
        return True
    is_to_be_solved = "=" in question and without_name(gold)[0]
    if is_to_be_solved or FORMULA_FORM.search(question):
        return False
    used = operands(answer)
    if used in map(operands, formulas_in(question)):
        return False
    is_constant = not any(len(operand) == 1 and operand.isalpha() for operand in used)
    if used == operands(gold) or (is_constant and used <= operands(gold)):
        return True
    return used in map(operands, map(tidy, normal_forms(gold)))
