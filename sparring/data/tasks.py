"""From what --data names to its task."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from problems import TASKS, Problem, Task, arithmetic
from sparring.data.binary_tables import is_saved_dataset
from sparring.data.columns import read_problems
from sparring.data.grading import checked_problems
from sparring.data.hub import from_hub
from sparring.data.puzzles import PUZZLES, mixed_problems

TASKS.update({f"lab-{name}": Task(puzzle.problems) for name, puzzle in PUZZLES.items()})
TASKS["lab-mixed"] = Task(mixed_problems)


def find_task(
    data: str,
    difficulty: int = 1,
    question_column: str = "",
    answer_column: str = "",
    split: str = "train",
) -> Task:
    if data in TASKS:
        task = TASKS[data]
    elif data == "arithmetic":
        task = Task(partial(arithmetic, difficulty))
    else:
        task = Task(partial(read_or_fetch, data, question_column, answer_column, split))
    return replace(task, problems=partial(checked_problems, task.problems))


def read_or_fetch(
    path: str | Path, question_column: str, answer_column: str, split: str
) -> list[Problem]:
    file = Path(path).expanduser()
    if file.is_file() or is_saved_dataset(file):
        return read_problems(file, question_column, answer_column, split)
    return from_hub(str(path), question_column, answer_column, split)
