r"""Is this answer right? A false "yes" is the worst error, since training will find it.

    1. find the answer     what the last \boxed{} holds, an option's letter, or a program
    2. compare             math-verify says whether two formulas are equal
    3. apply the vetoes    an equal answer may be in another unit, a copy, or unfinished

A program is instead run in a sandbox, and is right if it passes every test. What is not clearly one
mathematical value is text, and must have the same words in the same order. When in doubt, the
answer is no.

A task's own `grade` replaces steps 2 and 3. Its reward functions replace all three.

The first step is done as a reply ends, by its problem's format, and sets the turn's `answer`:

>>> problem = Problem("What is 84 / 7?", "12")
>>> problem.form.find(r"Seven twelves are 84, so it is \boxed{12}.")
'12'
>>> Judge([problem])([problem] * 4, ["12.0", "13", "84/7", "12 or 13"])  # a copy, and a hedge
[True, False, False, False]
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from problems import Problem
from sparring.data.own_grader import Grade, Grader
from sparring.data.rewards import RewardFunction, Rewards
from sparring.grading.algebra import same_formula
from sparring.grading.finished import is_worked_out
from sparring.grading.latex import same_text
from sparring.grading.matching import same_parts
from sparring.grading.numbers import as_number, same_label
from sparring.grading.questions import BITS
from sparring.grading.values import Values, read_values
from sparring.sandbox.running import Sandbox


class Judge:
    """Grades answers. It is made before training, so code that cannot run safely is refused."""

    def __init__(
        self,
        problems: Sequence[Problem],
        unsafe_code: bool = False,
        grade: Grade | None = None,
        rewards: Mapping[str, RewardFunction] | None = None,
    ):
        self.rewards = Rewards.tried_on(problems, rewards) if rewards else None
        self.grader = Grader(grade, problems) if grade and not rewards else None  # a task's own
        runs_code = not grade and any(problem.tests for problem in problems)
        self.sandbox = Sandbox(unsafe_code) if runs_code else None

    def at_step(self, step: int, total_steps: float) -> "Judge":
        """The judge of one training step. A reward function may ask how far the run has come."""
        judge = copy(self)
        if self.rewards:
            judge.rewards = replace(self.rewards, steps_done=step - 1, total_steps=total_steps)
        return judge

    def of_turns(self, problems: Sequence[Problem], turns: Sequence[Any]) -> Sequence[float | None]:
        """A task's own functions may ask for the whole reply.Turn. We read only its answer."""
        if self.rewards:
            return self.rewards.of_turns(problems, turns)  # None where no function applies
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


def same_answer(gold: str, answer: str | None, question: str | None = None) -> bool:
    """Do two spellings name the same value? Given the question, it must also be worked out.

    >>> same_answer("12", "84/7"), same_answer("12", "84/7", "What is 84 / 7?")
    (True, False)
    """
    if answer is None:
        return False
    if (gold + answer).isascii() and gold.isdigit() and answer.isdigit():  # the commonest case
        if set(gold) <= {"0", "1"} and BITS.search(question or ""):  # as bits, 011 is not 11
            return gold == answer
        return gold.zfill(3) == answer.zfill(3)  # a contest writes 25 as 025
    # same_parts accepts the gold answer's own spelling, and compares a yes or no. Anything else it
    # takes apart, if it is a list or a chain such as 1/4 = 0.25, and calls same_value on each pair.
    return same_parts(gold, answer, question or "", partial(same_value, question=question))


def same_value(gold: str, answer: str, question: str | None) -> bool:
    values = read_values(gold, answer, question or "")  # of "x = 5 cm", that is the number 5
    if not are_equal(values):
        return False
    if not values.units_agree:  # 5 km is not 5 cm, though a unit may be left out
        return False
    # Refuse an unfinished answer, or copying the question would earn the reward.
    return question is None or is_worked_out(values, question)


def are_equal(values: Values) -> bool:
    gold, answer = values.gold, values.answer
    if values.kind == "number":  # exactly; and 3 + 4 is not yet a number
        return as_number(gold) == as_number(answer)
    if values.kind == "label":  # such as a date, whose dashes are no subtraction
        return bool(same_label(gold, answer))
    if values.are_formulas:  # equations and inequalities too
        return same_formula(gold, answer)  # math-verify, in a process with a time limit
    return same_text(gold, answer)  # the same words, in the same order
