"""An evaluation's folder: its settings and each finished item, so that it can be resumed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparring.run import plugins
from sparring.run.folder import FORMAT, locked, refuse_newer, refuse_used
from sparring.system import fingerprint
from sparring.system.errors import UserError, writing_in
from sparring.system.files import append_lines, cut_log, read_json, read_lines, write_json

Record = dict[str, Any]
IDENTITY = ("model", "team", "data", "game", "index", "question", "gold")


def identity(record: Record) -> tuple[object, ...]:
    return tuple(record.get(name) for name in IDENTITY) + (record.get("sample", 0),)


def read_settings(folder: Path) -> dict[str, Any]:
    """Empty if the folder is not an evaluation's."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    refuse_newer(config.get("format", FORMAT), folder)
    return config.get("evaluation", {})


def with_code(settings: Mapping[str, Any], plugin: Sequence[str] | None) -> dict[str, Any]:
    """Verdicts are reused only while the code that gave them is the same."""
    theirs = plugins.fingerprints([record["path"] for record in plugins.load(plugin or ())])
    code = [fingerprint.of_code((*fingerprint.TRAINING, "evaluation/")), fingerprint.versions()]
    return {"code": fingerprint.of_value([*code, *theirs]), **settings}


class Store:
    """The finished items of an evaluation, by what was asked of whom."""

    def __init__(self, path: Path):
        self.path = path
        self.records: dict[tuple[object, ...], Record] = {}
        if path.exists():
            self.records = {identity(record): record for record in read_lines(path)}

    def __contains__(self, item: Record) -> bool:
        """Not if the problem has changed since, in its tests or in how it is asked."""
        stored = self.records.get(identity(item))
        parts = item.keys() & {"problem", "messages"}
        return stored is not None and all(stored.get(part) == item[part] for part in parts)

    def __getitem__(self, item: Record) -> Record:
        return self.records[identity(item)]

    def add(self, records: Sequence[Record]) -> None:
        append_lines(self.path, records)
        self.records |= {identity(record): record for record in records}

    @classmethod
    @contextmanager
    def open(cls, folder: Path, settings: Mapping[str, Any]) -> Iterator["Store"]:
        """A setting that is new to the folder, such as another model's weights, is added."""
        stored = read_settings(folder)
        if stored:
            known = {"code": ""} | stored  # code that was not recorded counts as other code
            for name, value in settings.items():
                if known.get(name, value) != value:
                    fix = "Choose another --out"
                    raise UserError(f"{folder} holds an evaluation with other {name}. {fix}.")
        else:
            refuse_used(folder, resumable=False)
        config = {"format": FORMAT, "evaluation": {**stored, **settings}}
        config |= {"versions": fingerprint.versions(), "commit": fingerprint.commit_and_edits()[0]}
        with writing_in(folder, "Make room, or choose another --out"):
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder):
                write_json(folder / "config.json", config)
                cut_log(folder / "transcripts.jsonl")  # a kill may have left half a line
                yield cls(folder / "transcripts.jsonl")
