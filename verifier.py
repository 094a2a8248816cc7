"""Is this answer right? A false "yes" is the worst error, since training will find it.

    a choice    the same letter
    a number    the same number, exactly, and written as a number: 3 + 4 is not yet an answer
    a list      the same parts; so too a tuple, an interval, a date     tasks/comparing.py
    words       the same words
    a formula   equal by math-verify, under a time limit                tasks/algebra.py
    a program   it passes every test                                    tasks/sandbox.py

A name before the value and a unit after it may be left out, but two that are given must agree.
When in doubt, the answer is no.
"""

import re
from collections.abc import Sequence

from notation import latex, numbers, units
from notation.latex import TEXT as TEXT
from notation.latex import as_words, plain_words, readable, spelling, tidy
from notation.latex import squeeze as squeeze
from notation.numbers import as_number, without_name
from notation.units import measured, same_unit, with_letter_as_unit
from tasks.algebra import equivalent
from tasks.comparing import same_compound, same_label
from tasks.grading import Grade, Grader
from tasks.problem import Problem
from tasks.rewriting import possible_sources
from tasks.sandbox import Sandbox

# math-verify would work these out, so a model could box the question and be paid for it.
UNWORKED = re.compile(
    r"\\(?:i+nt|oint|sum|prod|lim|det|gcd|lcm|b?mod|pmod|max|min|partial"
    r"|[lr]floor|[lr]ceil)|\\frac\{d"
)


def same_answer(gold: str, answer: str | None) -> bool:
    """Do two spellings name the same number, words or formula?

    >>> same_answer("1,200", "1200.0"), same_answer("0.5", r"\\dfrac{1}{2}")
    (True, True)
    >>> same_answer("12", "1 2")
    False
    """
    if answer is None or not (readable(gold) and readable(answer) and tidy(gold)):
        return False
    if (gold + answer).isascii() and gold.isdigit() and answer.isdigit():
        return int(gold) == int(answer)  # by far the commonest case
    if units.is_other_currency(gold, answer):
        return False
    return same_value(tidy(gold), tidy(answer))


def same_value(gold: str, answer: str) -> bool:
    """For two tidy answers, or two of their parts."""
    (gold_name, gold_value), (name, value) = without_name(gold), without_name(answer)
    number = as_number(gold)
    if gold_name and name and gold_name != name:  # x = 3 is not y = 3, but y = x is x = y
        return number is None and same_formula(gold, answer)
    if (verdict := same_label(gold_value, value)) is not None:
        return verdict
    if number is not None:
        value = with_letter_as_unit(value)
        return (
            number == as_number(value)
            and "=" not in value
            and same_unit(measured(gold_value).unit, measured(value).unit)
        )

    words = as_words(gold_value)
    if spelling(gold) == spelling(answer) or words == plain_words(value):
        return True
    if (verdict := same_compound(gold, answer, same_value)) is not None:
        return verdict
    if words is not None:
        return False
    if "=" in gold_value + value:  # an equation, with more than a name on its left
        return same_formula(gold, answer)

    (gold_value, gold_unit), (value, unit) = measured(gold_value), measured(value)
    if not same_unit(gold_unit, unit):
        return False
    return spelling(gold_value) == spelling(value) or same_formula(gold_value, value)


def same_formula(gold: str, answer: str) -> bool:
    is_chain = answer.count("=") > max(gold.count("="), 1)  # of a = b = c, math-verify reads only c
    is_unworked = not set(UNWORKED.findall(answer)) <= set(UNWORKED.findall(gold))
    return not is_chain and not is_unworked and equivalent(gold, answer)


def repeats_the_question(problem: Problem, answer: str) -> bool:
    """Is this the formula that was to be rewritten, perhaps in disguise? See tasks/rewriting.py."""
    if as_number(tidy(answer)) is not None:
        return False
    _, gold = without_name(tidy(problem.answer))
    sources = possible_sources(problem.question, problem.answer, answer)
    return any(same_formula(gold, formula) for formula in sources)


class Judge:
    """Grades answers. It is made before training, so code that cannot run safely is refused."""

    def __init__(
        self, problems: Sequence[Problem], unsafe_code: bool = False, grade: Grade | None = None
    ):
        self.grader = Grader(grade, problems) if grade else None  # a task's own
        runs_code = not grade and any(problem.tests for problem in problems)
        self.sandbox = Sandbox(unsafe_code) if runs_code else None

    def __call__(self, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[float]:
        """True or False for each answer, unless the task's own grader gives partial credit."""
        pairs = list(zip(problems, answers, strict=True))
        if self.grader:
            return [self.grader(*pair) for pair in pairs]
        # Programs are slow to run, so all go to the sandbox together.
        jobs = {(answer, problem.tests) for problem, answer in pairs if problem.tests and answer}
        passed = self.sandbox.passing(jobs) if self.sandbox else set()

        def right(problem: Problem, answer: str | None) -> bool:
            if problem.tests:
                return (answer, problem.tests) in passed
            if problem.choices or answer is None:
                return answer == problem.answer
            return same_answer(problem.answer, answer) and not repeats_the_question(problem, answer)

        return [right(*pair) for pair in pairs]


# Names from the first release.
LONGEST, DECIMAL, NUMBER, NAMED = latex.LONGEST, numbers.DECIMAL, numbers.NUMBER, numbers.NAMED
UNIT, NOT_A_UNIT = units.UNIT, units.NOT_A_UNIT
