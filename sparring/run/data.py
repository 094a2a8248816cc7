"""From Agon's flags to its task and its split, and what a model's weights have seen."""

import random
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field, fields, replace
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from problems import DataFlags, Problem, Prompt, Split, Task, without_repeats
from sparring.data.tasks import find_task
from sparring.loading.adapter_files import is_adapter
from sparring.loading.weights import locate
from sparring.reading.thinning import thinned
from sparring.run import upgrade
from sparring.run.flags import Flags
from sparring.run.folder import data_checksum, read_run
from sparring.run.reward_files import functions_of
from sparring.run.seen import read_seen, unseen, with_twins
from sparring.system import fingerprint, ranks
from sparring.system.errors import UserError, printable
from sparring.system.files import read_json
from sparring.system.flags import flags_from
from sparring.system.hardware import no_garbage_collection


class Past(NamedTuple):
    """What a run's weights have seen before its next step."""

    seen: set[str]  # the questions' digests
    run: str = ""  # its folder, if it has already begun


@dataclass
class Data:
    """A run's problems."""

    task: Task
    split: Split
    seen: set[str]  # the digests of all the questions that its weights will have seen
    screening: list[dict[str, Any]] = field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        """All that may be asked."""
        return self.task.all_problems + self.split.test


def task_of(flags: DataFlags, data: str, part: str = "train") -> Task:
    columns, rewards = (flags.question_column, flags.answer_column), functions_of(flags.reward)
    task = find_task(data, flags.difficulty, *columns, part, rewards)
    return replace(task, system_prompt=flags.system_prompt or task.system_prompt)


def seen_by(source: str) -> set[str]:
    """The record of a run, an adapter or a model, with that of the base under it."""
    folder = Path(source).expanduser()
    if is_adapter(folder):
        above = folder.resolve().parent
        if above.name == "adapters" and read_run(above.parent):
            return seen_by(str(above.parent))
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path") or ""
        return read_seen(folder) | (read_seen(Path(base)) if base else set())
    if not folder.is_dir():
        return read_seen(locate(source, weights=False))
    config = read_run(folder)
    return seen_in_run(folder, config) if config.get("trainer") == "agon" else read_seen(folder)


def seen_in_run(run: Path, config: dict[str, Any]) -> set[str]:
    record, flags = read_seen(run), flags_from(DataFlags, config["flags"])
    if flags.reward:  # its record is whole, and its functions are not ours to load
        return record
    if not record:
        was, now = config["data_sha256"], data_checksum(config["flags"])
        if was and not now:
            ranks.say(f"warning: {flags.data} has gone, so what {run} has seen is not known.")
            return set()
        task = task_of(flags, flags.data)
        record = upgrade.worked_out_record(run, config["flags"], task, was in (None, now))
    if Path(flags.data).is_file():  # a record may lack the questions without their instruction
        with suppress(UserError), redirect_stdout(StringIO()):
            problems = task_of(replace(flags, system_prompt=""), flags.data).all_problems
            return with_twins(record, problems)
    return record


def past_of(flags: Flags, rival_model: str = "") -> Past:
    if flags.resume and upgrade.has_begun(Path(flags.out)):
        return Past(seen_by(flags.out), flags.out)
    sources = {flags.model, rival_model, flags.init_from if Path(flags.init_from).is_dir() else ""}
    return Past(set().union(*map(seen_by, sources - {""})))


def content_of(problem: Problem) -> list[object]:
    """All that is asked, and all that it is graded by."""
    return [getattr(problem, spec.name) for spec in fields(problem)]


def fingerprint_of(split: Split) -> str:
    problems = (*split.training, *split.validation, *split.test)
    return fingerprint.of_value([content_of(problem) for problem in problems])


@no_garbage_collection()
def split_data(flags: DataFlags, past: Past) -> Data:
    task = task_of(flags, flags.data)
    split = task.split(flags.validation_problems, 0 if flags.test_data else flags.eval_problems)
    seen = with_twins(past.seen if past.run else past.seen | split.seen(), task.all_problems)
    if past.run and not split.seen() <= seen:
        split = upgrade.split_by_record(task, seen, flags, past.run)

    test = split.test
    if flags.test_data:
        # They are asked and graded as the training problems are.
        listed = replace(task, problems=task_of(flags, flags.test_data, "test").problems)
        distinct = without_repeats(listed.all_problems)
        test = random.Random(0).sample(distinct, len(distinct))
    elif past.run and all(problem.digest in seen for problem in test):
        cause = f"today's reading of {flags.data} would hold out other problems than the run's"
        raise UserError(f"{cause}. Start a new run with --init-from {past.run} --test-data FILE.")
    test = unseen(test, seen, flags.test_data or "the test")[: flags.eval_problems]
    split = split._replace(test=test)
    if flags.answer_share < 1:
        answers = [problem.answer for problem in split.training]
        kept = thinned(answers, len(answers), flags.answer_share)
        split = split._replace(training=[split.training[index] for index in kept])
    return Data(task, split, seen)


def load_data(flags: DataFlags, past: Past) -> Data:
    """It shows the first problem, so that a file that was misread is noticed at once."""
    data = split_data(flags, past)
    ranks.say(f"{flags.data}: {data.split}. The first, as the model will see it:")
    ranks.say(as_shown(data.split.training[0]))
    return data


def as_shown(problem: Problem) -> str:
    """Shortened, and with nothing in it that would act on the terminal."""
    gold = f"{len(problem.tests)} tests" if problem.tests else problem.answer
    parts = [*problem.opening, ("user", problem.question)]
    if not isinstance(problem, Prompt):
        parts.append(("gold", gold))
    elif others := {name: x for name, x in problem.columns.items() if name != "prompt"}:
        parts.append(("hidden", str(others)))
    lines = []
    for role, text in parts:
        shortened = text if len(text) <= 600 else f"{text[:400]} … {text[-200:]}"
        one_line = printable(shortened).replace("\n", r"\n")
        lines.append(f"  {role:<6} {one_line}")
    return "\n".join(lines)
