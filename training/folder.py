"""A run's folder: what it holds, and who may write in it.

config.json              the format's version, the trainer, its flags, and where the run came from
metrics.jsonl            one flat object for each step and each evaluation
transcripts.jsonl        a few of each step's games or duels, as text
checkpoint.safetensors   see checkpoint.py
adapters/NAME/           each adapter in PEFT's format (model/NAME/ when all weights train)
seen_questions.txt       a digest of each question that Agon trained or validated on
snapshots/STEP/          with --snapshot-every: a config and the weights, which open as a run does
edits/                   how the code that ran differs from its commit, if it does
tensorboard/             with --tensorboard
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from machinery import fingerprint, ranks
from machinery.errors import UserError
from machinery.files import read_json
from tasks.binary_tables import is_saved_dataset

FORMAT = 1
# Stored as absolute paths, if they are paths.
PATH_FLAGS = ("model", "rival_model", "init_from", "data", "test_data", "opponent")
FILE_FLAGS = ("data", "test_data")  # the others are folders
RELEASED_NAMES = {"adam_beta1": "momentum"}  # a renamed flag is still stored under its first name
LOCK = ".lock"
LOGS = ("metrics.jsonl", "transcripts.jsonl")


def refuse_newer(found: int, path: Path) -> None:
    if found > FORMAT:
        raise UserError(
            f"{path} has format {found}, and this release knows only up to {FORMAT}. Update "
            "sparring."
        )


def read_run(folder: Path) -> dict[str, Any]:
    """A run's config.json; empty if the folder is not a run's."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "trainer" not in config:
        return {}
    refuse_newer(config["format"], folder)
    flags = config["flags"]
    flags.setdefault("rules_version", 1)  # the first release did not store it
    if "history" not in config:
        code = [
            config.get("code_sha256"),
            config.get("commit"),
            *(p["sha256"] for p in config.get("plugins", ())),
        ]
        first = {"first_step": 1, "steps": flags["steps"], "code": fingerprint.of_value(code)}
        config["history"] = [first | {"commit": config.get("commit")}]
    for name in flags.keys() & PATH_FLAGS:
        flags[name] = followed(flags[name], folder, is_file=name in FILE_FLAGS)
    return config


def whole_models(run: Path) -> list[Path]:
    """The trained models of a run in which all weights trained."""
    return sorted(run.glob("model/*"))


def stored_names(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {RELEASED_NAMES.get(name, name): value for name, value in flags.items()}


def field_names(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of stored_names."""
    current = {old: new for new, old in RELEASED_NAMES.items()}
    return {current.get(name, name): value for name, value in flags.items()}


def followed(stored: str, run: Path, is_file: bool) -> str:
    """Where a stored path is now.

    If it has gone, it may have moved with the project that holds the run.

    /old/project/data/sums.csv is found as /new/place/data/sums.csv by the run
    /new/place/runs/first.
    """
    path = Path(stored)
    if not path.is_absolute() or path.exists():
        return stored
    # The more of the old path that matches, the surer the find.
    for start in range(1, len(path.parts)):
        for ancestor in run.resolve().parents:
            moved = ancestor.joinpath(*path.parts[start:])
            if (
                moved.is_file() or is_saved_dataset(moved)
                if is_file
                else any(moved.glob("*config.json"))
            ):
                return str(moved)
    return stored


def refuse_used(folder: Path, resumable: bool = True) -> None:
    if resumable and read_run(folder):
        raise UserError(
            f"{folder} already holds a run. Add --resume to go on with it, or choose another --out."
        )
    leftovers = (LOCK, "config.partial", "config.json.partial")  # of a start that was killed
    if folder.exists() and (
        not folder.is_dir() or any(path.name not in leftovers for path in folder.iterdir())
    ):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another --out.")


@contextmanager
def locked(folder: Path, patience: float = 0) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends."""
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=patience)
    except Timeout as error:
        fix = "Stop it, or choose another --out"
        raise UserError(f"another run is writing in {folder}. {fix}.") from error
    with lock:
        yield


def refuse_busy(folder: Path, patience: float = 0) -> None:
    if ranks.rank() == 0 and (folder / LOCK).is_file():
        with locked(folder, patience):
            pass


def data_checksum(flags: Mapping[str, Any], flag: str = "data") -> str | None:
    """Of the user's own file or folder of problems, if the run has one."""
    path = Path(flags.get(flag) or "")
    if flags.get(flag) and is_saved_dataset(path):
        return fingerprint.of_files(path.rglob("data-*.arrow"))
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
