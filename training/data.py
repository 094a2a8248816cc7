"""From Agon's flags to its task and its split."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from machinery import ranks
from machinery.errors import UserError
from machinery.hardware import no_garbage_collection
from problems import Split, Task, find_task, without_repeats
from training import version1
from training.seen import read_seen, unseen


def task_of(flags: Any, data: str, part: str = "train") -> Task:
    name = version1.data_under(flags.rules_version, data)
    task = find_task(name, flags.difficulty, flags.question_column, flags.answer_column, part)
    return replace(task, system_prompt=flags.system_prompt or task.system_prompt)


@no_garbage_collection()
def split_of(flags: Any, task: Task, quiet: bool = False) -> tuple[Split, set[str]]:
    """The split, and the digests of all the questions that the weights will have seen."""
    split = task.split(flags.validation_problems, 0 if flags.test_data else flags.eval_problems)
    own = split.seen()

    recorded = read_seen(Path(flags.out)) if flags.resume else set()
    if recorded and not own <= recorded:
        raise UserError(
            f"{flags.data} gives other problems than when the run began. Restore it, or start a "
            f"new run with --init-from {flags.out}."
        )
    seen = own | (recorded or (read_seen(Path(flags.init_from)) if flags.init_from else set()))

    test = split.test
    if flags.test_data:
        # They are asked and graded as the training problems are.
        listed = replace(task, problems=task_of(flags, flags.test_data, "test").problems)
        distinct = without_repeats(listed.all_problems)
        test = random.Random(0).sample(distinct, len(distinct))
    test = unseen(test, seen, flags.test_data or "the test")[: flags.eval_problems]
    split = replace(split, test=test)
    if not quiet:
        ranks.say(f"{flags.data}: {split}")
    return split, seen
