"""Problem sets: generated sums, a set by name, a hub id or a file. No question is in two parts of a split."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase

from forms import BOX, CHOICE, CODE, Form
from machinery.errors import UserError

ARITHMETIC_SIZE = 3000
Tests = tuple[tuple[str, str], ...]  # a program's stdin, and the stdout that is expected


@dataclass(frozen=True)
class Problem:
    question: str  # with its options, if it has any
    answer: str  # a letter for multiple choice; empty for code
    choices: tuple[str, ...] = ()
    tests: Tests = ()

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(ascii_uppercase[: len(self.choices)])

    @property
    def form(self) -> Form:
        return CODE if self.tests else CHOICE if self.choices else BOX


def arithmetic(difficulty: int) -> list[Problem]:
    """Distinct sums in a fixed order. Difficulty 1 is a + b below 100 each; each level adds a term and a digit."""
    rng = random.Random(difficulty)
    answers: dict[str, int] = {}
    while len(answers) < ARITHMETIC_SIZE:
        # The largest term comes first, so that a held-out a + b is never trained on as b + a.
        first, *rest = sorted((rng.randrange(1, 10 ** (difficulty + 1)) for _ in range(difficulty + 1)), reverse=True)
        signed = [-term if index % 2 else term for index, term in enumerate(rest)]
        terms = "".join(f" {'+' if term > 0 else '-'} {abs(term)}" for term in signed)
        answers[f"What is {first}{terms}?"] = first + sum(signed)
    return [Problem(question, str(answer)) for question, answer in answers.items()]


def load_problems(
    path: str | Path, *, question_column: str = "", answer_column: str = "", split: str = "train"
) -> list[Problem]:
    """From a file, a set's name or a hub id. `split` picks among a set's own parts, if it has more than one."""
    from extras.columns import read_problems
    from extras.hub import from_hub

    file = Path(path).expanduser()
    if file.is_file():
        return read_problems(file, question_column, answer_column)
    return from_hub(str(path), question_column, answer_column, split)


def hold_out(problems: Sequence[Problem], validation: int, test: int) -> list[list[Problem]]:
    """Training, validation and test problems. The cut does not depend on --seed, so all runs meet the same test."""

    def key(problem: Problem) -> str:
        return "".join(problem.question.casefold().split())

    distinct = list({key(problem): problem for problem in problems}.values())
    if len(distinct) <= validation + test:
        raise UserError(
            f"the data has {len(distinct)} distinct problems, so holding out {validation} + {test} leaves none to "
            "train on. Lower --validation-problems and --eval-problems, or add problems."
        )
    random.Random(0).shuffle(distinct)
    held = set(map(key, distinct[: test + validation]))
    training = [problem for problem in problems if key(problem) not in held]
    return [training, distinct[test : test + validation], distinct[:test]]


def batch_for_step(problems: Sequence[Problem], size: int, step: int, seed: int) -> list[Problem]:
    """Steps 1, 2, ... walk through the problems, in a new order on each pass."""
    orders: dict[int, list[Problem]] = {}
    batch = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, len(problems))
        if epoch not in orders:
            orders[epoch] = random.Random(f"{seed}/pass/{epoch}").sample(problems, len(problems))
        batch.append(orders[epoch][index])
    return batch
