"""Is this answer right? A false "yes" is the worst error, since training will find it.

    a choice    the same letter
    a number    the same number, exactly, and written as a number: 3 + 4 is not yet an answer
    words       the same words
    a formula   equal by math-verify, under a time limit             extras/algebra.py
    a program   it passes every test                                 extras/sandbox.py

When in doubt, the answer is no.
"""

import re
from collections.abc import Sequence
from fractions import Fraction

from extras.algebra import equivalent
from extras.sandbox import Sandbox
from forms import closing_brace
from problems import Problem

LONGEST = 1000  # characters in an answer
DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,20}|\d{1,300})(?:\.\d{0,300})?|\.\d{1,300}"
NUMBER = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<plain>{DECIMAL})(?:(?:[eE]|\\(?:times|cdot)10\^)\{{?(?P<power>[+-]?\d{{1,3}})\}}?)?"
    rf"|(?P<whole>\d{{1,300}}(?=\\))?(?:\\frac\{{)?(?P<top>-?(?:{DECIMAL}))(?:/|\}}\{{)(?P<bottom>{DECIMAL})\}}?)",
    re.ASCII,
)
NAMED = re.compile(r"^(\\?[A-Za-z]+)\s*=")
TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm)\s*\{([^{}]*)\}")
UNIT = re.compile(r"(?:\^\{?\\circ\}?|°|\\?%|\\(?:text|mbox|mathrm)\{[A-Za-z ./]*\}(?:\^\{?[23]\}?)?)$")
NOT_A_UNIT = re.compile(
    r"\b(?:or|not|least|most|more|less|[ei]|pi|dozen|hundred|thousand|\w+illion)s?\b|\{[ap]\.?m", re.I
)
# math-verify would work these out, so a model could box the question and be paid for it.
UNWORKED = re.compile(
    r"\\(?:i+nt|oint|sum|prod|lim|det|gcd|lcm|b?mod|pmod|max|min|partial|[lr]floor|[lr]ceil)|\\frac\{d"
)


def tidy(answer: str) -> str:
    """Take out what changes only the look."""
    answer = re.sub(r"\\[dt]frac", r"\\frac", answer.replace("−", "-").replace("{,}", ",").replace(",\\!", ","))
    answer = re.sub(r"\\left\b|\\right\b|\\displaystyle|\\?\$|\\!", "", answer)
    answer = re.sub(r"\\frac\s*(?:(\d)|\{(\d+)\})\s*(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}", answer)
    answer = re.sub(r"π|(?<![\\A-Za-z])pi\b", r"\\pi ", answer)
    return re.sub(r"(?<!\\)\\[,;: ]|~", " ", answer).strip().removesuffix(".")


def squeeze(text: str) -> str:
    return re.sub(r"(?<![\d,\s])\s+|\s+(?![\d\s])", "", text)  # "1 2" is not 12, nor "1, 200" 1200


def as_number(text: str) -> Fraction | None:
    """
    >>> [str(as_number(text)) for text in ("x = 1,200", r"2 \\frac{1}{2} \\text{ cm}", "3e-2", "3 + 4")]
    ['1200', '5/2', '3/100', 'None']
    """
    if (unit := UNIT.search(text)) and not NOT_A_UNIT.search(unit[0]):
        text = text[: unit.start()]
    match = NUMBER.fullmatch(squeeze(NAMED.sub("", text)))
    if not match:
        return None
    part = {name: Fraction(x.replace(",", "")) for name, x in match.groupdict().items() if x and name != "sign"}
    if "plain" in part:
        value = part["plain"] * Fraction(10) ** int(part.get("power", 0))
    elif part["bottom"]:
        value = part.get("whole", 0) + part["top"] / part["bottom"]
    else:
        return None
    return -value if match["sign"] == "-" else value


def as_words(text: str) -> str | None:
    """To algebra, "on" and "no" are the same product."""
    words = " ".join(TEXT.sub(r"\1", text).casefold().split())
    spelled = TEXT.fullmatch(text) or words == "no" or re.search(r"[^\W\d_]{3}", words)
    return words.strip("()") if spelled and re.fullmatch(r"\(?[^\W\d_](?:[^\W\d_]|[ '-])*\)?", words) else None


def readable(gold: str) -> bool:
    """A gold answer that is empty or broken off matches nothing, not even itself."""
    return len(gold) <= LONGEST and bool(re.search(r"[\w∞∅]", gold)) and closing_brace(gold + " }") == len(gold) + 1


def same_answer(gold: str, answer: str | None) -> bool:
    """
    >>> same_answer("1,200", "1200.0"), same_answer("0.5", r"\\dfrac{1}{2}"), same_answer("12", "1 2")
    (True, True, False)
    """
    if answer is None or not (readable(gold) and readable(answer) and tidy(gold)):
        return False
    gold, answer = tidy(gold), tidy(answer)
    if (number := as_number(gold)) is not None:
        names = {match[1] for text in (gold, answer) if (match := NAMED.match(text))}
        return number == as_number(answer) and len(names) <= 1  # x = 3 is not y = 3
    if squeeze(gold).replace(", ", ",") == squeeze(answer).replace(", ", ","):
        return True
    if (words := as_words(gold)) is not None:
        return words == " ".join(TEXT.sub(r"\1", answer).casefold().split()).strip("()")
    if answer.count("=") > max(gold.count("="), gold.count(",") + 1):  # of a = b = c, math-verify reads only c
        return False
    return set(UNWORKED.findall(answer)) <= set(UNWORKED.findall(gold)) and equivalent(gold, answer)


def repeats_the_question(problem: Problem, answer: str) -> bool:
    """Asked to simplify a formula, a model could box it unchanged, and it would equal the gold."""
    formula, gold, question = (squeeze(tidy(text)) for text in (answer, problem.answer, problem.question))
    return as_number(formula) is None and len(formula) > 4 and formula in question and gold not in question


class Judge:
    """Made before training starts, so that a set of code problems is refused at once if it cannot be run safely."""

    def __init__(self, problems: Sequence[Problem], unsafe_code: bool = False):
        self.sandbox = Sandbox(unsafe_code) if any(problem.tests for problem in problems) else None

    def __call__(self, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[bool]:
        pairs = list(zip(problems, answers, strict=True))
        jobs = {(answer, problem.tests) for problem, answer in pairs if problem.tests and answer}
        passed = self.sandbox.passing(jobs) if self.sandbox else set()

        def right(problem: Problem, answer: str | None) -> bool:
            if problem.tests:
                return (answer, problem.tests) in passed
            if problem.choices or answer is None:
                return answer == problem.answer
            return same_answer(problem.answer, answer) and not repeats_the_question(problem, answer)

        return [right(*pair) for pair in pairs]
