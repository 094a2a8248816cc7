"""Is this answer right? A false "yes" is the worst error, since training will find it.

    a choice    the same letter
    a number    the same number, exactly, and written as a number: 3 + 4 is not yet an answer
    a list      the same parts; so too a tuple, an interval, a date     comparing.py
    words       the same words
    a formula   equal by algebra, under a time limit                    algebra.py
    a program   it passes every test                                    sandbox.py

Those files are in sparring/answers/. An answer must also be worked out, so that boxing the question
earns nothing: see finished.py. A name before the value and a unit after it may be left out, but two
that are given must agree. When in doubt, the answer is no.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from sparring.answers.algebra import equivalent
from sparring.answers.comparing import order_counts, same_compound, same_label
from sparring.answers.finished import is_finished_formula, is_finished_number
from sparring.answers.grading import Grade, Grader
from sparring.answers.latex import is_words, plain_words, readable, spelling, tidy
from sparring.answers.numbers import read_number, without_name
from sparring.answers.problem import Problem
from sparring.answers.sandbox import Sandbox
from sparring.answers.units import is_other_currency, measured, same_unit, with_letter_as_unit


def same_answer(gold: str, answer: str | None, question: str | None = None) -> bool:
    """Do two spellings name the same value? Given the question, it must also be worked out.

    >>> same_answer("12", "84/7"), same_answer("12", "84/7", "What is 84 / 7?")
    (True, False)
    """
    if answer is None or not (readable(gold) and readable(answer) and tidy(gold)):
        return False
    if (gold + answer).isascii() and gold.isdigit() and answer.isdigit():
        return int(gold) == int(answer)  # by far the commonest case
    return not is_other_currency(gold, answer) and same_value(tidy(gold), tidy(answer), question)


def same_value(gold: str, answer: str, question: str | None) -> bool:
    """For two tidy answers, or two of their parts."""
    if spelling(gold) == spelling(answer):
        return True
    (gold_name, gold_value), (name, value) = without_name(gold), without_name(answer)
    gold_number = read_number(gold)
    if gold_name and name and gold_name != name:  # x = 3 is not y = 3, but y = x is x = y
        return not gold_number and same_formula(gold, answer, question)
    if (verdict := same_label(gold_value, value)) is not None:
        is_copied = value != gold_value and value in (question or "")
        return verdict and not is_copied

    if gold_number:
        value = with_letter_as_unit(value)
        number = None if "=" in value else read_number(value)
        if not number or number.value != gold_number.value:
            return False
        is_finished = question is None or is_finished_number(gold_number, number, question)
        return is_finished and same_unit(measured(gold_value).unit, measured(value).unit)

    same_part, in_order = partial(same_value, question=question), order_counts(question or "")
    if (verdict := same_compound(gold, answer, same_part, in_order)) is not None:
        return verdict
    if is_words(gold_value) or is_words(value):  # to algebra, "on" and "no" are the same product
        is_product = len(gold_value) <= 3 and not is_words(value)  # as xy is, against x · y
        if not is_product:
            return plain_words(gold_value) == plain_words(value)
    if "=" in gold_value + value:  # an equation, with more than a name on its left
        return same_formula(gold, answer, question)
    (gold_value, gold_unit), (value, unit) = measured(gold_value), measured(value)
    return same_unit(gold_unit, unit) and same_formula(gold_value, value, question)


def same_formula(gold: str, answer: str, question: str | None) -> bool:
    if spelling(gold) == spelling(answer):
        return True
    # Algebra would take one side of an equation for all of it, and IV or ∠ABC for a product.
    if gold.count("=") != answer.count("=") or gold.count("=") > 1:
        return False
    is_finished = question is None or is_finished_formula(gold, answer, question)
    return is_finished and capitals(gold) == capitals(answer) and equivalent(gold, answer)


def capitals(formula: str) -> set[str]:
    return set(re.findall(r"[A-Z][A-Z\d]+", spelling(formula)))


class Judge:
    """Grades answers. It is made before training, so code that cannot run safely is refused."""

    def __init__(
        self, problems: Sequence[Problem], unsafe_code: bool = False, grade: Grade | None = None
    ):
        self.grader = Grader(grade, problems) if grade else None  # a task's own
        runs_code = not grade and any(problem.tests for problem in problems)
        self.sandbox = Sandbox(unsafe_code) if runs_code else None

    def of_turns(self, problems: Sequence[Problem], turns: Sequence[Any]) -> list[float]:
        """A task's own grader may ask for the whole reply. Ours reads only the answer."""
        if self.grader:
            return list(map(self.grader, problems, turns))
        return self(problems, [turn.answer for turn in turns])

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
            return same_answer(problem.answer, answer, problem.question)

        return [right(*pair) for pair in pairs]
