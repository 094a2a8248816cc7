"""Which runs are seeds of one setting? Those with the same flags, data and code."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from sparring.loading.flags import Flags
from sparring.run.history import changes_in, length_of
from sparring.run.stored import StoredRun
from sparring.system.flags import option

# These do not change what a run learns.
IGNORED = {spec.name for spec in fields(Flags) if spec.metadata.get("may_change")}
IGNORED = IGNORED - {"steps", "hours", "tokens", "dtype"} | {"seed", "eval_opponents"}


@dataclass
class Setting:
    name: str = ""
    runs: dict[int, StoredRun] = field(default_factory=dict)  # by seed

    @cached_property
    def logs(self) -> list[list[dict[str, Any]]]:
        return [run.metrics for run in self.runs.values()]


def code_of(run: StoredRun) -> Hashable:
    """Each code that trained it, from which step, and on which schedule."""
    history = run.config["history"]
    if run.flags.get("hours"):  # the step at which anything changed depends on the machine's speed
        return tuple(dict.fromkeys((entry["code"], length_of(entry)) for entry in history))
    return tuple((entry["first_step"], entry["code"], length_of(entry)) for entry in history)


def inputs_of(run: StoredRun) -> Hashable:
    bases = tuple(base["fingerprint"] for base in run.config.get("bases", {}).values())
    return bases, *(run.config.get(x) for x in ("problems", "data_sha256", "test_data_sha256"))


def deciding_flags(run: StoredRun) -> dict[str, object]:
    is_planned = run.flags.get("hours") or run.flags.get("tokens")
    ignored = IGNORED | {"steps"} if is_planned else IGNORED
    return {name: x for name, x in run.flags.items() if name not in ignored}


def pooled(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """The runs in groups that may be averaged. A seed that comes again starts another group."""
    groups: dict[Hashable, list[StoredRun]] = {}
    for run in runs:
        flags = tuple(sorted(deciding_flags(run).items()))
        repeat = 0
        while True:
            group = groups.setdefault((flags, inputs_of(run), code_of(run), repeat), [])
            if all(other.flags["seed"] != run.flags["seed"] for other in group):
                group.append(run)
                break
            repeat += 1
    return list(groups.values())


def settings_of(runs: Sequence[StoredRun]) -> list[Setting]:
    """Each is named by how it differs from the first."""
    settings: list[Setting] = []
    usual = deciding_flags(runs[0])
    for group in pooled(runs):
        run = group[0]
        differing = {name: x for name, x in deciding_flags(run).items() if usual.get(name) != x}
        changes = []
        for name, value in differing.items():
            changes.append(option(name) if value is True else f"{option(name)} {value}")
        if not changes and inputs_of(run) != inputs_of(runs[0]):
            changes.append("(other data or base)")
        if run.config["history"][0]["code"] != runs[0].config["history"][0]["code"]:
            changes.append("(other code)")
        name = " ".join(changes)
        if not name or name in [setting.name for setting in settings]:
            name = f"{name} {run.folder.resolve().name}".strip()
            if not settings:
                name = name.removesuffix(f"-seed{run.flags['seed']}")
        name += "".join(f" ({change})" for change in changes_in(run.config))
        settings.append(Setting(name, {each.flags["seed"]: each for each in group}))
    return settings


def labels_of(settings: Sequence[Setting]) -> list[str]:
    """For a chart. Where flags are too long for that, a folder's own name will do."""
    folders = [next(iter(setting.runs.values())).folder.resolve().name for setting in settings]
    short = [re.sub(r"-seed\d+$", "", folder) for folder in folders]
    pairs = zip(settings, short, strict=True)
    return [x.name if len(x.name) <= 28 or short.count(y) > 1 else y for x, y in pairs]
