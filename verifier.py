"""Is this answer right? A false "yes" is the worst error, since training will find it.

    a choice    the same letter
    a number    the same number, exactly, and written as a number: 3 + 4 is not yet an answer
    words       the same words
    a formula   equal by math-verify, under a time limit             tasks/algebra.py
    a program   it passes every test                                 tasks/sandbox.py

When in doubt, the answer is no.
"""

import re
from collections.abc import Sequence

from tasks import notation
from tasks.algebra import equivalent
from tasks.grading import Grade, Grader
from tasks.notation import NAMED, TEXT, as_number, as_words, readable, squeeze, tidy
from tasks.problem import Problem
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
    gold, answer = tidy(gold), tidy(answer)

    number = as_number(gold)
    if number is not None:
        variables = {match[1] for text in (gold, answer) if (match := NAMED.match(text))}
        return number == as_number(answer) and len(variables) <= 1  # x = 3 is not y = 3

    if squeeze(gold).replace(", ", ",") == squeeze(answer).replace(", ", ","):
        return True

    words = as_words(gold)
    if words is not None:
        answer_words = " ".join(TEXT.sub(r"\1", answer).casefold().split())
        return words == answer_words.strip("()")

    # A formula. Of the chain a = b = c, math-verify would read only c.
    is_chain = answer.count("=") > max(gold.count("="), gold.count(",") + 1)
    is_unworked = not set(UNWORKED.findall(answer)) <= set(UNWORKED.findall(gold))
    return not is_chain and not is_unworked and equivalent(gold, answer)


def repeats_the_question(problem: Problem, answer: str) -> bool:
    """Asked to simplify a formula, a model could box it unchanged, and it would equal the gold."""
    formula, gold = squeeze(tidy(answer)), squeeze(tidy(problem.answer))
    question = squeeze(tidy(problem.question))
    is_formula = as_number(formula) is None and len(formula) > 4
    return is_formula and formula in question and gold not in question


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
LONGEST, DECIMAL, NUMBER = notation.LONGEST, notation.DECIMAL, notation.NUMBER
UNIT, NOT_A_UNIT = notation.UNIT, notation.NOT_A_UNIT
