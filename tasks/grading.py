"""A task's own functions, checked before training. A grader that fails later does not end a run."""

import sys
import traceback
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np

from machinery.errors import UserError, first_line
from tasks.problem import Problem

Grade = Callable[[Problem, str], float]
MOST_WARNINGS = 10


def checked_problems(make: Callable[[], list[Problem]]) -> list[Problem]:
    try:
        problems = list(make())
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"making the problems raised {type(error).__name__} ({first_line(error)}) in "
            f"{place.filename}, line {place.lineno}. Mend that."
        ) from error
    if not problems:
        raise UserError("the task has no problems. Have its function return a list of them.")
    for problem in problems:
        is_problem = isinstance(problem, Problem)
        if not (
            is_problem and isinstance(problem.question, str) and isinstance(problem.answer, str)
        ):
            raise UserError(f"the task gave {problem!r:.80}. Make it a Problem of two texts.")
    return problems


def score_or_fault(grade: Grade, problem: Problem, answer: str) -> tuple[float, str]:
    """The score; or 0, and what went wrong."""
    try:
        score = grade(problem, answer)
        if isinstance(score, Real | np.bool_) and 0 <= float(score) <= 1:
            return float(score), ""
        fault = f"gave {score!r:.40}, not a score from 0 to 1,"
    except Exception as error:
        fault = f"raised {type(error).__name__} ({first_line(error)})"
    return 0.0, f"the grader {fault} on the answer {answer[:60]!r} to {problem.question[:80]!r}"


class Grader:
    def __init__(self, grade: Grade, problems: Sequence[Problem]):
        """It is first tried on a few gold answers, so that a broken one is refused at once."""
        self.grade, self.failures = grade, 0
        for problem in problems[:: len(problems) // 8 + 1]:
            _, fault = score_or_fault(grade, problem, problem.answer or "0")
            if fault:
                raise UserError(f"{fault}. Mend the grader.")

    def __call__(self, problem: Problem, answer: str | None) -> float:
        if answer is None:
            return 0.0
        score, fault = score_or_fault(self.grade, problem, answer)
        self.failures += bool(fault)
        if fault and (self.failures <= MOST_WARNINGS or self.failures % 1000 == 0):
            print(
                f"warning: {fault}. It scores 0. Failures so far: {self.failures}.", file=sys.stderr
            )
        return score
