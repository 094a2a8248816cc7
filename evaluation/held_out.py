"""The problems that a command tests on. What a run has seen in training is never among them."""

import argparse
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from machinery import ranks
from machinery.errors import UserError
from problems import TASKS, Problem, Task, find_task
from tasks.columns import plain
from tasks.hub import BENCHMARKS, SETS
from training import version1
from training.folder import data_checksum
from training.seen import read_seen, unseen
from training.stored import StoredRun

FlagValues = Mapping[str, Any]


def runs_on(name: str, runs: Sequence[FlagValues], flag: str = "data") -> list[FlagValues]:
    spellings = plain(name), plain(str(Path(name).expanduser().resolve()))
    return [run for run in runs if plain(run.get(flag, "")) in spellings]


def task_for(name: str, runs: Sequence[FlagValues], args: argparse.Namespace, part: str) -> Task:
    """A run's own data is read, asked and graded as in training, and so is its --test-data."""
    own = runs_on(name, runs) or runs_on(name, runs, "test_data")
    stored = own[0] if own else {}
    question = args.question_column or stored.get("question_column", "")
    answer = args.answer_column or stored.get("answer_column", "")
    data = version1.data_under(stored.get("rules_version", 2), name)
    task = find_task(data, stored.get("difficulty", args.difficulty), question, answer, part)
    if name not in TASKS and stored.get("data") in TASKS:
        task = replace(TASKS[stored["data"]], problems=task.problems)
    trained_with = runs[0].get("system_prompt") if runs else ""
    system_prompt = getattr(args, "system_prompt", "") or trained_with or task.system_prompt
    return replace(task, system_prompt=system_prompt)


def held_out(name: str, runs: Sequence[FlagValues], args: argparse.Namespace) -> list[Problem]:
    """A set's test problems, in a fixed random order. A training set is cut as trainers do."""
    own = runs_on(name, runs)
    training_sets = ["arithmetic", *TASKS, *(known for known in SETS if known not in BENCHMARKS)]
    for_training = plain(name) in map(plain, training_sets)
    part = partial(task_for, name, runs, args)
    task = part("train" if for_training else "test")
    problems = task.all_problems
    if for_training or (own and problems == part("train").all_problems):
        size = min((run["eval_problems"] for run in own), default=min(300, len(problems) - 1))
        return task.split(0, size).test
    return random.Random(0).sample(problems, len(problems))


def seen_by(run: StoredRun, args: argparse.Namespace) -> set[str]:
    """A run of the first release kept no record, so its own file is cut again."""
    flags, checksum = run.flags, run.config.get("data_sha256")
    if (recorded := read_seen(run.folder)) or not checksum:
        return recorded
    if checksum != data_checksum(flags):
        if any(runs_on(name, [flags]) for name in args.data):
            raise UserError(
                f"{flags['data']} has changed since {run.folder} trained on it, and that run has "
                "no record of its problems. Restore the file, or test on another."
            )
        ranks.say(f"warning: {flags['data']} has changed or gone, so overlap is not checked.")
        return set()
    task = task_for(flags["data"], [flags], args, "train")
    return task.split(flags["validation_problems"], flags["eval_problems"]).seen()


def problems_to_test(
    name: str, runs: Sequence[StoredRun], args: argparse.Namespace
) -> list[Problem]:
    seen = set().union(*(seen_by(run, args) for run in runs))
    flags = [run.flags for run in runs]
    is_edited = any(
        runs_on(name, [run.flags]) and run.config.get("data_sha256") != data_checksum(run.flags)
        for run in runs
    )
    if is_edited:  # the trainer's cut no longer means anything
        problems = task_for(name, flags, args, "test").all_problems
        return unseen(random.Random(0).sample(problems, len(problems)), seen, name)
    return unseen(held_out(name, flags, args), seen, name)
