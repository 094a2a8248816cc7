"""Which runs are seeds of one setting? Those with the same flags, data and code."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from evaluation.conditions import bases_of, first_inequality, reply_budgets
from sparring.run import upgrade
from sparring.run.flags import Flags
from sparring.run.health import MOST_OVERFLOWS, overflowed
from sparring.run.history import changes_in, length_of
from sparring.run.stored import StoredRun

# These do not change what a run learns.
IGNORED = {spec.name for spec in fields(Flags) if spec.metadata.get("may_change")}
IGNORED = IGNORED - {"steps", "hours", "tokens", "dtype"} | {"seed", "eval_every", "eval_opponents"}
MOST_UNEVEN = 1.1  # the tokens of a timed seed, as a multiple of another's


@dataclass
class Setting:
    name: str = ""
    runs: dict[int, StoredRun] = field(default_factory=dict)  # by seed
    failed_starts: int = 0  # a sweep's further seeds, which failed before they had a folder
    departures: list[str] = field(default_factory=list)  # from the first setting, beyond its flags

    @cached_property
    def logs(self) -> list[list[dict[str, Any]]]:
        """With --tokens or --hours, seeds end at different steps.

        So that every point is a mean over all of them, the steps that only some took are left out,
        and their last evaluations are all put at the latest step.
        """
        logs = {run.folder: run.metrics for run in self.runs.values()}
        last_steps = [run.flags["steps"] for run in self.finished]
        for run in self.finished:
            *earlier, evaluation = logs[run.folder]
            shared = [line for line in earlier if line["step"] <= min(last_steps)]
            logs[run.folder] = [*shared, evaluation | {"step": max(last_steps)}]
        return list(logs.values())

    @cached_property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs.values() if run.has_final_evaluation]

    @cached_property
    def problems(self) -> frozenset[str]:
        return self.finished[0].tested_on()

    @property
    def faults(self) -> list[str]:
        """Why the mean over its finished seeds may mislead."""
        faults = []
        seeds = len(self.runs) + self.failed_starts
        if lost := seeds - len(self.finished):  # the worst seeds may be the ones that die
            faults.append(f"{lost} of {seeds} seeds did not finish")
        if overflowing := sum(map(mostly_overflowed, self.finished)):
            faults.append(f"updates overflowed and were skipped in {overflowing} of {seeds} seeds")
        for run in self.finished:
            faults += [x for x in upgrade.faults_of(run.flags, run.metrics) if x not in faults]
        timed = [run.own_tokens() or 0 for run in self.finished if run.flags["hours"]]
        if timed and max(timed) > MOST_UNEVEN * min(timed):
            faults.append(f"the same --hours gave from {min(timed):,} to {max(timed):,} tokens")
        return faults

    @property
    def notes(self) -> list[str]:
        """All that must be known beside its figures."""
        return self.faults + self.departures


def mostly_overflowed(run: StoredRun) -> bool:
    steps = run.step_metrics
    return sum(map(overflowed, steps)) > MOST_OVERFLOWS * len(steps)


def runs_in(paths: Sequence[Path]) -> list[StoredRun]:
    """A run that is named twice counts once. A sweep's or a night's baseline comes first."""

    def place(folder: Path) -> tuple[int, bool, str]:
        return folder.name.count("="), not folder.name.startswith("grpo-seed"), folder.name

    folders: list[Path] = []
    # A pattern such as agon-seed* also matches the logs that lie beside a sweep's runs.
    but_logs = [path for path in paths if not (path.suffix == ".log" and path.is_file())]
    for path in but_logs or paths:
        inside = [] if StoredRun.find(path) else [p for p in path.glob("*") if StoredRun.find(p)]
        folders += sorted(inside, key=place) or [path]
    distinct = {folder.resolve(): folder for folder in folders}
    return [StoredRun.open(folder) for folder in distinct.values()]


def without_seed(folder: Path) -> str:
    return re.sub(r"-seed\d+$", "", str(folder))


def failed_starts_beside(run: StoredRun) -> int:
    """Of a seed that failed as it started, a sweep has only the log."""
    folder = run.folder.resolve()
    tried = [log.with_suffix("") for log in folder.parent.glob("*-seed*.log")]
    siblings = [other for other in tried if without_seed(other) == without_seed(folder)]
    return sum(StoredRun.find(other) is None for other in siblings)


def code_of(run: StoredRun) -> Hashable:
    """Each code that trained it, from which step, and on which schedule.

    A seed that overflowed and went on in bf16 still belongs with the others.
    """
    spells = []
    for key, entries in groupby(run.config["history"], lambda x: (x["code"], length_of(x))):
        spells.append((next(entries)["first_step"], *key))
    if run.flags["hours"]:  # the step at which anything changed depends on the machine's speed
        return tuple(dict.fromkeys(spell[1:] for spell in spells))
    return tuple(spells)


def inputs_of(run: StoredRun) -> Hashable:
    names = ("start", "problems", "grader", "data_sha256", "test_data_sha256")
    return bases_of(run), *map(run.config.get, names)


def deciding_flags(run: StoredRun) -> dict[str, object]:
    is_planned = run.flags["hours"] or run.flags["tokens"]
    ignored = IGNORED | {"steps"} if is_planned else IGNORED
    return {name: x for name, x in run.flags.items() if name not in ignored}


def pooled(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """The runs in groups that may be averaged. A seed that comes again starts another group."""
    groups: dict[Hashable, list[StoredRun]] = {}
    for run in runs:
        deciding = deciding_flags(run)
        if run.config["start"]:  # its weights are among the inputs, wherever they lay
            del deciding["init_from"]
        flags = tuple(sorted(deciding.items()))
        repeat = 0
        while True:
            group = groups.setdefault((flags, inputs_of(run), code_of(run), repeat), [])
            if all(other.flags["seed"] != run.flags["seed"] for other in group):
                group.append(run)
                break
            repeat += 1
    return list(groups.values())


def settings_of(runs: Sequence[StoredRun]) -> list[Setting]:
    """Each is named after its folder, and notes where it departs from the first."""
    groups, first = pooled(runs), runs[0]
    settings = [Setting("", {run.flags["seed"]: run for run in group}) for group in groups]
    for setting, [run, *_], name in zip(settings, groups, folder_names(settings), strict=True):
        setting.name = name
        if inequality := first_inequality([*setting.finished[:1], *settings[0].finished[:1]]):
            setting.departures.append(inequality.note)
        elif deciding_flags(run) == deciding_flags(first) and inputs_of(run) != inputs_of(first):
            setting.departures.append("other data or starting weights")
        if run.outcomes() and first.outcomes() and reply_budgets(run) != reply_budgets(first):
            setting.departures.append("other budgets for a reply")
        if run.config["history"][0]["code"] != first.config["history"][0]["code"]:
            setting.departures.append("other code")
        changes = (change for own in setting.runs.values() for change in changes_in(own.config))
        setting.departures += dict.fromkeys(changes)
        setting.failed_starts = failed_starts_beside(run)
    return settings


def folder_names(settings: Sequence[Setting]) -> list[str]:
    """The shortest names that tell the settings apart, from the folder of each one's first run."""
    folders = [next(iter(setting.runs.values())).folder for setting in settings]
    for names in (
        [without_seed(Path(folder.resolve().name)) for folder in folders],
        [folder.resolve().name for folder in folders],
        [without_seed(folder) for folder in folders],
    ):
        if len(set(names)) == len(names):
            return names
    return list(map(str, folders))
