"""Is this reply right? A false "yes" is the worst error, since training will find it.

So two answers agree only if they are the same number, or the same text but for spacing.
"""

import re
from fractions import Fraction

NUMBER = re.compile(r"[+-]?(?:(?:\d{1,3}(?:,\d{3}){1,20}|\d{1,100})(?:\.\d{0,100})?|\.\d{1,100})", re.ASCII)
FRACTION = re.compile(r"(-?)\\frac\{([^{}]+)\}\{([^{}]+)\}|()([^/]+)/([^/]+)")
BOX = re.compile(r"\\boxed\s*\{")


def closing_brace(text: str) -> int | None:
    """Where the brace that was opened just before `text` is closed.

    >>> closing_brace(r"\\frac{1}{2}} and so"), closing_brace(r"\\{1, 2\\}")
    (11, None)
    """
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def boxed_answer(text: str) -> str | None:
    """What the last box holds, if it is closed and not empty."""
    *before, last = BOX.split(text)
    end = closing_brace(last) if before else None
    return None if end is None else last[:end].strip() or None


def tidy(answer: str) -> str:
    answer = re.sub(r"\\[dt]frac", r"\\frac", answer.replace("−", "-").strip().strip("$"))
    answer = re.sub(r"\\left\b|\\right\b|\\[,!; ]", "", answer)
    return re.sub(r"(?<![\d,\s])\s+|\s+(?![\d\s])", "", answer).strip()  # "1 2" is not 12, nor "1, 200" 1200


def as_number(text: str) -> Fraction | None:
    if NUMBER.fullmatch(text):
        return Fraction(text.replace(",", ""))
    if match := FRACTION.fullmatch(text):
        sign, top, bottom = (part for part in match.groups() if part is not None)
        if NUMBER.fullmatch(top) and NUMBER.fullmatch(bottom) and (divisor := Fraction(bottom.replace(",", ""))):
            return Fraction(top.replace(",", "")) / (-divisor if sign else divisor)
    return None


def same_answer(gold: str, answer: str | None) -> bool:
    """
    >>> same_answer("1,200", "1200.0"), same_answer("0.5", r"\\dfrac{1}{2}"), same_answer("12", "1 2")
    (True, True, False)
    """
    if answer is None or len(answer) > 1000 or not tidy(gold):
        return False
    gold, answer = tidy(gold), tidy(answer)
    value = as_number(gold)
    return gold.replace(", ", ",") == answer.replace(", ", ",") if value is None else value == as_number(answer)
