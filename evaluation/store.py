"""An evaluation's folder: its settings and each finished item, so that it can be resumed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from machinery.errors import UserError
from machinery.files import append_lines, cut_log, read_json, read_lines, write_json
from training.folder import FORMAT, locked, provenance, refuse_newer, refuse_used

Record = dict[str, Any]
IDENTITY = ("model", "team", "data", "index", "question", "gold")


def identity(record: Record) -> tuple[object, ...]:
    return tuple(record[name] for name in IDENTITY) + (record.get("sample", 0),)


def read_settings(folder: Path) -> dict[str, Any]:
    """Empty if the folder is not an evaluation's."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    refuse_newer(config.get("format", FORMAT), folder)
    return config.get("evaluation", {})


def differences(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    changed = [name for name, value in settings.items() if stored.get(name, value) != value]
    is_asked_otherwise = stored.get("system prompt") != settings.get("system prompt")
    return changed + ["system prompt"] * is_asked_otherwise


class Store:
    """The finished items of an evaluation, by what was asked of whom."""

    def __init__(self, path: Path):
        self.path = path
        self.records = (
            {identity(record): record for record in read_lines(path)} if path.exists() else {}
        )

    def __contains__(self, item: Record) -> bool:
        return identity(item) in self.records

    def __getitem__(self, item: Record) -> Record:
        return self.records[identity(item)]

    def add(self, records: Sequence[Record]) -> None:
        append_lines(self.path, records)
        self.records |= {identity(record): record for record in records}

    @classmethod
    @contextmanager
    def open(cls, folder: Path, settings: Mapping[str, Any]) -> Iterator["Store"]:
        """A setting that is new to the folder, such as another model's weights, is added."""
        if not (stored := read_settings(folder)):
            refuse_used(folder, resumable=False)
        elif changed := differences(stored, settings):
            raise UserError(
                f"{folder} holds an evaluation with other {changed[0]}. Choose another --out."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder):
                write_json(
                    folder / "config.json",
                    {"format": FORMAT, "evaluation": {**stored, **settings}} | provenance(),
                )
                cut_log(folder / "transcripts.jsonl")  # a kill may have left half a line
                yield cls(folder / "transcripts.jsonl")
        except OSError as error:
            raise UserError(
                f"cannot write in {folder} ({error.strerror}). Make room, or choose another --out."
            ) from error
