"""A task: its problems, how to ask for their answers, and how to grade them.

    the problems    generated ones, a set by name, a hub id or a file       find_task
    how to ask      each problem's instruction names its answer's format    Problem.instruction
    how to grade    by verifier.py, or by the task's own function           Task.judge

A task is split once into training, validation and test problems. No question is in two parts.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sparring.answers.grading import Grade, checked_problems
from sparring.answers.problem import Problem
from sparring.data.binary_tables import is_saved_dataset
from sparring.data.columns import read_problems
from sparring.data.guessing import constant_answer
from sparring.data.hub import from_hub
from sparring.data.puzzles import PUZZLES
from sparring.system.errors import UserError
from verifier import Judge

ARITHMETIC_SIZE = 3000


@dataclass(frozen=True)
class Split:
    """Training problems; validation problems, to make choices by; and test problems, to report."""

    training: list[Problem]
    validation: list[Problem]
    test: list[Problem]

    def __str__(self) -> str:
        held_out = f"{len(self.validation)} to validate, {len(self.test)} to test"
        return f"{len(self.training)} problems to train on, {held_out}"

    def seen(self) -> set[str]:
        """The digests of the questions that a run learns from or is steered by."""
        return {problem.digest for problem in self.training + self.validation}

    @cached_property
    def constant_answer(self) -> tuple[str | None, float]:
        """The commonest answer in training, and its share. A policy learns it without reading."""
        return constant_answer(self.training)

    def constant_score(self, judge: Judge) -> float:
        """The test score of always giving that answer: the baseline for any accuracy."""
        answer, _ = self.constant_answer
        answers = [None if problem.tests else answer for problem in self.test]
        return judge(self.test, answers).count(1) / len(self.test)


@dataclass(frozen=True)
class Task:
    """What the Agon trainer and the evaluation commands know of a set of problems."""

    problems: Callable[[], list[Problem]]  # a function, so that nothing is fetched until it is used
    grade: Grade | None = None  # (problem, answer) -> a score from 0 to 1
    request: str = ""  # how to ask for the answer, which goes in \boxed{}
    system_prompt: str = ""  # what comes before that request
    withhold: Callable[[Problem, str, str], str] | None = None  # (_, rationale, answer) -> shown

    @cached_property
    def all_problems(self) -> list[Problem]:
        problems = checked_problems(self.problems)
        asking = {"request": self.request, "system_prompt": self.system_prompt}
        own: dict[str, Any] = {name: text for name, text in asking.items() if text}
        return [replace(problem, **own) for problem in problems] if own else problems

    def split(self, validation: int, test: int) -> Split:
        return Split(*hold_out(self.all_problems, validation, test))

    def judge(self, unsafe_code: bool = False, others: Sequence[Problem] = ()) -> Judge:
        """For the task's problems, and for any `others` that are graded in the same way."""
        return Judge([*self.all_problems, *others], unsafe_code, self.grade)


TASKS = {f"lab-{name}": Task(puzzle.problems) for name, puzzle in PUZZLES.items()}


def find_task(
    data: str,
    difficulty: int = 1,
    question_column: str = "",
    answer_column: str = "",
    split: str = "train",
) -> Task:
    """The task that `--data` names."""
    if data in TASKS:
        return TASKS[data]
    if data == "arithmetic":
        return Task(partial(arithmetic, difficulty))
    columns = {"question_column": question_column, "answer_column": answer_column}
    return Task(partial(load_problems, data, split=split, **columns))


def load_problems(
    path: str | Path, *, question_column: str = "", answer_column: str = "", split: str = "train"
) -> list[Problem]:
    """From a file, a set's name or a hub id. `split` picks among a set's parts, if it has any."""
    file = Path(path).expanduser()
    if file.is_file() or is_saved_dataset(file):
        return read_problems(file, question_column, answer_column, split)
    return from_hub(str(path), question_column, answer_column, split)


def arithmetic(difficulty: int) -> list[Problem]:
    """Distinct sums. Difficulty 1 is a + b, both below 100. Each level adds a term and a digit."""
    rng = random.Random(difficulty)
    size = difficulty + 1  # the terms, and the digits in each
    answers: dict[str, int] = {}
    while len(answers) < ARITHMETIC_SIZE:
        # The largest term comes first, so that a held-out a + b is never trained on as b + a.
        first, *rest = sorted((rng.randrange(1, 10**size) for _ in range(size)), reverse=True)
        text, total = str(first), first
        for index, term in enumerate(rest):
            if index % 2 == 0:
                text, total = f"{text} + {term}", total + term
            else:
                text, total = f"{text} - {term}", total - term
        answers[f"What is {text}?"] = total
    return [Problem(question, str(answer)) for question, answer in answers.items()]


def without_repeats(problems: Sequence[Problem]) -> list[Problem]:
    return list({problem.digest: problem for problem in problems}.values())


def hold_out(problems: Sequence[Problem], validation: int, test: int) -> list[list[Problem]]:
    """Training, validation and test problems. The cut is the same whatever the --seed."""
    distinct = without_repeats(problems)
    if len(distinct) <= validation + test:
        held = f"holding out {validation} + {test} of {len(distinct)} distinct problems"
        fix = "Lower --validation-problems and --eval-problems, or add problems"
        raise UserError(f"{held} leaves none to train on. {fix}.")
    random.Random(0).shuffle(distinct)
    held_out = {problem.digest for problem in distinct[: test + validation]}
    training = [problem for problem in problems if problem.digest not in held_out]
    return [training, distinct[test : test + validation], distinct[:test]]


def batch_for_step(problems: Sequence[Problem], size: int, step: int, seed: int) -> list[Problem]:
    """Steps 1, 2, ... walk through the problems, in a new order in each epoch."""
    orders: dict[int, list[Problem]] = {}
    batch = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, len(problems))
        if epoch not in orders:
            orders[epoch] = random.Random(f"{seed}/pass/{epoch}").sample(problems, len(problems))
        batch.append(orders[epoch][index])
    return batch
