"""The problems that a command tests on. What a run has seen in training is never among them."""

import argparse
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from problems import Problem, Task, without_repeats
from sparring.data.tasks import NAMED_TASKS, find_task
from sparring.reading.columns import plain
from sparring.reading.hub import BENCHMARKS, SETS
from sparring.run.data import seen_by
from sparring.run.reward_files import functions_of
from sparring.run.seen import unseen, with_twins

FlagValues = Mapping[str, Any]


def runs_on(name: str, runs: Sequence[FlagValues], flag: str = "data") -> list[FlagValues]:
    spellings = plain(name), plain(str(Path(name).expanduser().resolve()))
    return [run for run in runs if plain(run[flag]) in spellings]


def trained_on(name: str, runs: Sequence[FlagValues]) -> FlagValues:
    """The flags of the first run that had this set as its --data, or else as its --test-data."""
    return next(iter(runs_on(name, runs) + runs_on(name, runs, "test_data")), {})


def task_name(name: str, runs: Sequence[FlagValues]) -> str:
    """A run's --test-data is asked, graded and withheld as its own task is."""
    own = trained_on(name, runs).get("data", "")
    return own if own in NAMED_TASKS and name not in NAMED_TASKS else name


def task_for(name: str, runs: Sequence[FlagValues], args: argparse.Namespace, part: str) -> Task:
    """A run's own data is read as in training."""
    stored = trained_on(name, runs)
    question = args.question_column or stored.get("question_column", "")
    answer = args.answer_column or stored.get("answer_column", "")
    own = task_name(name, runs)
    rewards = functions_of(args.reward) or (NAMED_TASKS[own].rewards if own in NAMED_TASKS else {})
    difficulty = stored.get("difficulty", args.difficulty)
    task = find_task(name, difficulty, question, answer, part, rewards)
    if own != name:
        task = replace(NAMED_TASKS[own], problems=task.problems, rewards=rewards)
    trained_with = runs[0]["system_prompt"] if runs else ""
    system_prompt = args.system_prompt or trained_with or task.system_prompt
    return replace(task, system_prompt=system_prompt)


def problems_to_test(
    name: str, runs: Sequence[FlagValues], args: argparse.Namespace
) -> list[Problem]:
    """A set's test problems in a fixed random order, less those that any of the models has seen."""
    training_sets = ["arithmetic", *NAMED_TASKS, *(SETS.keys() - BENCHMARKS)]
    is_for_training = plain(name) in map(plain, training_sets)
    task = task_for(name, runs, args, "train" if is_for_training else "test")
    problems = task.all_problems
    seen = with_twins(set().union(*map(seen_by, args.model)), problems)
    if is_for_training:  # it is cut as the trainer cuts it
        sizes = [run["eval_problems"] for run in runs_on(name, runs)]
        return unseen(task.split(0, min(sizes or [300, len(problems) - 1])).test, seen, name)
    distinct = without_repeats(problems)
    return unseen(random.Random(0).sample(distinct, len(distinct)), seen, name)
