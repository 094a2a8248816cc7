"""Which code trained which steps? Mending a bug must not cost a run, so the run records each.

A run's history has an entry for its start, and one for each resume with other code or --steps.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from machinery import fingerprint
from machinery.files import write_text
from training import plugins

Entry = dict[str, Any]


def code_now(plugin_paths: Sequence[str]) -> str:
    return fingerprint.of_value([fingerprint.of_code(), *plugins.fingerprints(plugin_paths)])


def extended(history: Sequence[Entry], done: int, steps: int, code: str, run: Path) -> list[Entry]:
    """With an entry for the steps after `done`, unless the last entry describes them too."""
    kept = [entry for entry in history if entry["first_step"] <= done]
    if kept and (kept[-1]["code"], kept[-1]["steps"]) == (code, steps):
        return kept
    commit, edits = fingerprint.commit_and_edits()
    entry = {"first_step": done + 1, "steps": steps, "code": code, "commit": commit}
    if edits:
        entry["edits"] = f"edits/{code[:12]}.diff"
        (run / "edits").mkdir(exist_ok=True)
        write_text(run / f"edits/{code[:12]}.diff", edits)
    return [*kept, entry]


def changes_in(config: Mapping[str, Any]) -> list[str]:
    """What changed along the way, in words."""
    history, changes = config["history"], []
    for before, entry in zip(history, history[1:], strict=False):
        if entry["code"] != before["code"]:
            changes.append(f"other code from step {entry['first_step']}")
        if entry["steps"] != before["steps"]:
            changes.append(f"--steps {before['steps']} until step {entry['first_step'] - 1}")
    return changes
