"""Problem sets: generated arithmetic, or a JSON Lines file. No question is both trained on and held out."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from errors import UserError, first_line

ARITHMETIC_SIZE = 3000


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str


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


def load_problems(path: str | Path) -> list[Problem]:
    """One {"question": ..., "answer": ...} a line. GSM8K's "working #### answer" is understood."""
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Pass arithmetic or a UTF-8 .jsonl file.") from error
    problems = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_int=str, parse_float=str)  # a number keeps its spelling
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: not JSON. Put one JSON object on each line.") from error
        question, answer = (row.get(key) if isinstance(row, dict) else None for key in ("question", "answer"))
        answer = answer.rpartition("####")[2].strip() if isinstance(answer, str) else None
        if not (isinstance(question, str) and question.strip() and answer):
            raise UserError(f'{path}, line {number}: give it a "question" and an "answer", as text or a number.')
        problems.append(Problem(question.strip(), answer))
    return problems


def split(problems: list[Problem], held_out: int) -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems. The cut does not depend on --seed, so all runs meet the same test."""
    distinct = list({problem.question: problem for problem in problems}.values())
    if len(distinct) <= held_out:
        raise UserError(
            f"the data has {len(distinct)} distinct problems, so holding out {held_out} leaves none to train on. "
            "Lower --eval-problems, or add problems."
        )
    random.Random(0).shuffle(distinct)
    held = {problem.question for problem in distinct[:held_out]}
    return [problem for problem in problems if problem.question not in held], distinct[:held_out]


def batch_for_step(problems: list[Problem], size: int, step: int, seed: int) -> list[Problem]:
    """Steps 1, 2, ... walk through the problems, in a new order on each pass."""
    orders: dict[int, list[Problem]] = {}
    batch = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, len(problems))
        if epoch not in orders:
            orders[epoch] = random.Random(f"{seed}/pass/{epoch}").sample(problems, len(problems))
        batch.append(orders[epoch][index])
    return batch
