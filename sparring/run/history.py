"""A run's config.json: all that decides its result, which is its settings, data, weights and code.

Mending a bug must not cost a run. So its history has an entry for its start, and one for each time
that it went on with other code, another precision or another length.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from grpo import Learner
from problems import Problem, Prompt, Task
from sparring.loading.adapter_files import refuse_other_base
from sparring.loading.lab_model import GAMES_MODEL, SHARED_MODEL
from sparring.run import plugins, reward_files
from sparring.run.checkpoint import Done
from sparring.run.data import Data, fingerprint_of
from sparring.run.flags import Flags, RunFlags
from sparring.run.folder import FILE_FLAGS, FORMAT, data_checksum, read_run
from sparring.run.origins import start_fingerprint
from sparring.run.stored import StoredRun
from sparring.system import fingerprint
from sparring.system.errors import UserError
from sparring.system.files import read_json, write_json, write_text
from sparring.system.hardware import dtype_name

Entry = dict[str, Any]


def code_now(flags: RunFlags) -> str:
    theirs = plugins.fingerprints(flags.plugin)
    theirs += reward_files.fingerprints(getattr(flags, "reward", ()))
    return fingerprint.of_value([fingerprint.of_code(), *theirs])


def grader_now(task: Task, plugin_paths: Sequence[str], reward: Sequence[str]) -> str:
    """The functions of --reward; or our checker, and the files that may define a task's own."""
    if reward:
        return fingerprint.of_value(reward_files.fingerprints(reward))
    parts = [fingerprint.of_grading()]
    own = list(task.rewards.values()) or list(filter(None, [task.grade]))
    for function in own:
        file = Path(getattr(inspect.getmodule(function), "__file__", None) or "")
        parts.append(fingerprint.of_source(file.read_bytes()) if file.is_file() else "")
    if own:
        parts += plugins.fingerprints(plugin_paths)
    return fingerprint.of_value(parts)


def fingerprint_of_test(test: Sequence[Problem]) -> str:
    """The questions with their gold answers. How they are asked is the method's own business."""
    if rows := [fingerprint.of_value(p.columns) for p in test if isinstance(p, Prompt)]:
        return fingerprint.of_value(sorted(rows))  # any of their columns may hold an answer
    return fingerprint.of_value(sorted((p.question, p.answer, p.tests) for p in test))


def instruction_of(training: Sequence[Problem]) -> str:
    """For run.ask and an export's card. Prompts have one only if they all share it."""
    first = training[0]
    if isinstance(first, Prompt) and any(x.instruction != first.instruction for x in training):
        return ""
    return first.instruction


def tokens_at_start(init_from: str, model: str) -> int | None:
    """What a new run inherits. It records that, as its source may later train on or be deleted."""
    source = StoredRun.find(init_from or model)
    if source is None:
        return None if init_from else 0  # someone else's adapter, or a plain model
    if "snapshot" in source.config:
        run = StoredRun.find(source.folder.resolve().parent.parent)
        return run.training_tokens(source.config["snapshot"]) if run else None
    return source.training_tokens(source.unfinished_step)


def extended(history: Sequence[Entry], done: int, now: Entry, run: Path) -> list[Entry]:
    """With an entry for the steps after `done`, unless the last entry describes them too."""
    kept = [entry for entry in history if entry["first_step"] <= done]
    code = now["code"]
    if kept and all(kept[-1].get(name, value) == value for name, value in now.items()):
        return kept
    commit, edits = fingerprint.commit_and_edits()
    entry = {"first_step": done + 1, **now, "commit": commit}
    if edits:
        entry["edits"] = f"edits/{code[:12]}.diff"
        (run / "edits").mkdir(exist_ok=True)
        write_text(run / f"edits/{code[:12]}.diff", edits)
    return [*kept, entry]


def write_config(
    flags: Flags, learners: Collection[Learner], data: Data | None, done: Done, steps: int | None
) -> None:
    """`steps` is the run's last step, or None while its hours or tokens last."""
    folder, values = Path(flags.out), asdict(flags)
    values["steps"] = steps
    stored = read_run(folder)
    del values["plugin"]  # they are recorded apart
    code = code_now(flags)
    history, problems = stored.get("history", []), fingerprint_of(data.split) if data else ""
    if stored and stored["problems"] not in (None, problems) and history[-1]["code"] == code:
        fix = f"Restore them, or start a new run with --init-from {folder}"
        raise UserError(f"the problems have changed since {folder} began. {fix}.")
    dtype = dtype_name(next(iter(learners)).model.dtype)  # the flag may be "auto"
    is_finished = bool(stored) and done.evaluated == steps == stored["flags"]["steps"]
    if is_finished:  # nothing more will be done, so it keeps the length that it had
        values |= {name: history[-1][name] for name in ("hours", "tokens")}
    else:
        now = {"hours": flags.hours, "tokens": flags.tokens, "code": code, "dtype": dtype}
        if not (flags.hours or flags.tokens):
            now["steps"] = steps
        history = extended(history, done.trained, now, folder)
    bases = {}
    for learner in learners:
        model = learner.model
        base = {"model": model.source, "revision": model.revision, "fingerprint": model.fingerprint}
        bases[learner.adapter] = base
    config = {"format": FORMAT, "trainer": flags.trainer, "flags": values, "bases": bases}
    if stored and done.trained == steps:  # nothing more will be trained in today's precision
        config["dtype"] = stored["dtype"]
    else:
        config["dtype"] = dtype
    config |= {f"{name}_sha256": data_checksum(values, name) for name in FILE_FLAGS}
    if stored:
        config |= {name: stored[name] for name in ("inherited_tokens", "start")}
    else:
        config["inherited_tokens"] = tokens_at_start(flags.init_from, flags.model)
        config["start"] = start_fingerprint(flags.init_from)
    if data:
        config["instruction"] = instruction_of(data.split.training)
        config["rewards"] = list(data.task.rewards)
        if is_finished:  # its stored outcomes stand, however they would be graded today
            config |= {"test": stored["test"], "grader": stored["grader"]}
        else:
            config["test"] = fingerprint_of_test(data.split.test)
            config["grader"] = grader_now(data.task, flags.plugin, values["reward"])
        # Mended reward functions may score on another scale, so earlier evaluations do not count.
        is_mended = data.task.rewards and stored and stored["grader"] != config["grader"]
        config["graded_since"] = done.evaluated + 1 if is_mended else stored.get("graded_since", 0)
    config |= {"problems": problems, "plugins": plugins.records_of(flags.plugin)}
    config |= {"history": history, "versions": fingerprint.versions()}
    config |= {"commit": history[-1]["commit"], "code_sha256": history[-1]["code"]}
    write_json(folder / "config.json", config)


def write_dtype(folder: Path, done: int, dtype: str) -> None:
    """The run has left fp16, and the steps after `done` are in this precision."""
    config = read_json(folder / "config.json")
    kept = [entry for entry in config["history"] if entry["first_step"] <= done]
    entry = config["history"][-1] | {"first_step": done + 1, "dtype": dtype}
    write_json(folder / "config.json", config | {"dtype": dtype, "history": [*kept, entry]})


def write_last_step(folder: Path, step: int) -> None:
    """Once a run's hours or tokens have run out."""
    config = read_json(folder / "config.json")
    config["flags"]["steps"] = step
    write_json(folder / "config.json", config)


def refuse_other_bases(folder: Path, learners: Iterable[Learner]) -> None:
    for learner in learners:
        model = learner.model
        base = read_run(folder)["bases"].get(learner.adapter, {})
        if Path(model.source).name not in (GAMES_MODEL, SHARED_MODEL):  # those can be made anew
            refuse_other_base(base.get("fingerprint"), model.fingerprint, model.source, folder)


def length_of(entry: Entry) -> str:
    """The flag that set the run's length at that time."""
    if entry["hours"]:
        return f"--hours {entry['hours']:g}"
    if entry["tokens"]:
        return f"--tokens {entry['tokens']}"
    return f"--steps {entry['steps']}"


def changes_in(config: Mapping[str, Any]) -> list[str]:
    """What changed along the way, in words."""
    history, changes = config["history"], []
    for before, entry in zip(history, history[1:], strict=False):
        if entry["code"] != before["code"]:
            changes.append(f"other code from step {entry['first_step']}")
        if length_of(entry) != length_of(before):
            changes.append(f"{length_of(before)} until step {entry['first_step'] - 1}")
        if before["dtype"] not in ("auto", entry["dtype"]):
            changes.append(f"{before['dtype']} until step {entry['first_step'] - 1}")
    return changes
