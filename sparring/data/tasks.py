"""From what --data names to its task."""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from problems import TASKS, Prompt, Task, arithmetic, load_problems
from sparring.data.own_grader import checked_problems
from sparring.data.puzzles import PUZZLES, mixed_problems
from sparring.data.rewards import RewardFunction
from sparring.reading.columns import plain
from sparring.reading.hub import SETS
from sparring.reading.prompts import read_prompts

LAB_TASKS = {f"lab-{name}": Task(puzzle.problems) for name, puzzle in PUZZLES.items()}
LAB_TASKS["lab-mixed"] = Task(mixed_problems)
# A small model that is not told to be brief mostly rambles until it is cut off.
SHORT_SUMS = {"short-sums": Task(arithmetic, system_prompt="Answer in one line.")}
NAMED_TASKS = ChainMap(TASKS, LAB_TASKS, SHORT_SUMS)  # a view, so it has what a plug-in adds later


def load_prompts(source: str, column: str = "", split: str = "train") -> list[Prompt]:
    prompts = []
    for (*earlier, (_, question)), columns in read_prompts(source, column, split):
        prompts.append(Prompt(question, "", earlier=tuple(earlier), columns=columns))
    return prompts


def takes_difficulty(data: str) -> bool:
    """A named task gets --difficulty if the function that makes its problems asks for one."""
    if data not in NAMED_TASKS:
        return data == "arithmetic"
    parameter = inspect.signature(NAMED_TASKS[data].problems).parameters.get("difficulty")
    return parameter is not None and parameter.default is parameter.empty


def find_task(
    data: str,
    difficulty: int = 1,
    question_column: str = "",
    answer_column: str = "",
    split: str = "train",
    rewards: Mapping[str, RewardFunction] | None = None,
) -> Task:
    """With `rewards`, those score its replies, and a file or a hub id is read with every column."""
    is_our_set = plain(data) in map(plain, SETS) and not Path(data).is_file()
    if data in NAMED_TASKS:
        task = NAMED_TASKS[data]
        if takes_difficulty(data):
            task = replace(task, problems=partial(task.problems, difficulty=difficulty))
    elif data == "arithmetic":
        task = Task(partial(arithmetic, difficulty))
    elif rewards and not is_our_set:
        task = Task(partial(load_prompts, data, question_column, split))
    else:
        columns = {"question_column": question_column, "answer_column": answer_column}
        task = Task(partial(load_problems, data, split=split, **columns))
    problems = partial(checked_problems, task.problems)
    return replace(task, problems=problems, rewards=rewards or task.rewards)
