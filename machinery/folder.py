"""A run's folder: what it holds, and who may write in it.

config.json              the format's version, the trainer, its flags, library versions, the commit, the data's checksum
metrics.jsonl            one flat object for each step and each evaluation
transcripts.jsonl        a few of each step's games or duels, as text
checkpoint.safetensors   see checkpoint.py
adapters/NAME/           each adapter in PEFT's format (model/NAME/ when all weights train)
"""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from machinery.errors import UserError, first_line

FORMAT = 1
PATH_FLAGS = ("model", "rival_model", "init_from", "data")  # stored as absolute paths, if they are paths
LOGS = ("metrics.jsonl", "transcripts.jsonl")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Restore or download it again.") from error


def write_json(path: Path, value: Mapping[str, object]) -> None:
    """A rename is atomic, so neither a kill nor a full disk leaves half a file."""
    path.with_suffix(".partial").write_text(json.dumps(value, indent=2) + "\n")
    path.with_suffix(".partial").replace(path)


def append_lines(path: Path, lines: Iterable[Mapping[str, object]]) -> int:
    """Returns the log's new size in bytes."""
    with open(path, "a", encoding="utf-8", errors="replace") as log:
        log.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        return log.tell()


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A log's lines, less any that was left half written."""
    try:
        with open(path, "rb") as log:
            for number, line in enumerate(log, start=1):
                if not line.endswith(b"\n") or not line.strip():  # it is still being written
                    continue
                # A whole line may have been appended to the half of one.
                for candidate in (line, line[line.rfind(b'{"step": ') :]):
                    with suppress(ValueError, TypeError):
                        row = dict(json.loads(candidate))
                        break
                else:
                    print(f"warning: line {number} of {path} is damaged, and is left out.", file=sys.stderr)
                    continue
                yield row
    except OSError as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Check the path, or restore the file.") from error


def cut_log(path: Path, size: int | None = None) -> int:
    """Keep the whole lines in a log's first `size` bytes, so that what is appended starts a line. Returns its size."""
    with open(path, "a+b") as log:
        log.seek(0)
        return log.truncate(log.read(size).rfind(b"\n") + 1)


def refuse_newer(found: int, path: Path) -> None:
    if found > FORMAT:
        raise UserError(f"{path} has format {found}, and this release knows only up to {FORMAT}. Update sparring.")


def read_run(folder: Path) -> dict[str, Any]:
    """A run's config.json; empty if the folder is not a run's."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "trainer" not in config:
        return {}
    refuse_newer(config["format"], folder)
    flags = config["flags"]
    flags.setdefault("rules_version", 1)  # the first release did not store it
    for name in flags.keys() & PATH_FLAGS:
        flags[name] = followed(flags[name], folder, is_file=name == "data")
    return config


def followed(stored: str, run: Path, is_file: bool) -> str:
    """Where a stored path is now. If it has gone, it may have moved with the project that holds the run.

    /old/project/data/sums.csv is found as /new/place/data/sums.csv by the run /new/place/runs/first.
    """
    path = Path(stored)
    if not path.is_absolute() or path.exists():
        return stored
    for start in range(1, len(path.parts)):  # the more of the old path that matches, the surer the find
        for ancestor in run.resolve().parents:
            moved = ancestor.joinpath(*path.parts[start:])
            if moved.is_file() if is_file else any(moved.glob("*config.json")):
                return str(moved)
    return stored


def refuse_used(folder: Path, resumable: bool = True) -> None:
    if resumable and read_run(folder):
        raise UserError(f"{folder} already holds a run. Add --resume to go on with it, or choose another --out.")
    if folder.exists() and (not folder.is_dir() or any(path.name != "config.partial" for path in folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another --out.")


@contextmanager
def locked(folder: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except OSError as error:  # any other failure is a file system with no locks
            if isinstance(error, BlockingIOError):
                raise UserError(f"another run is writing in {folder}. Stop it, or choose another --out.") from error
        yield
    finally:
        os.close(descriptor)


def refuse_busy(folder: Path) -> None:
    if folder.is_dir() and os.access(folder, os.R_OK):
        with locked(folder, fcntl.LOCK_SH):  # shared, as every rank asks at once
            pass


def data_checksum(flags: Mapping[str, Any]) -> str | None:
    """Of the user's own file of problems, if the run has one."""
    with suppress(KeyError, OSError), open(flags["data"], "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def provenance() -> dict[str, object]:
    here, commit = Path(__file__).parents[1], None
    with suppress(Exception):  # no git, or installed from a wheel
        if (here / ".git").exists():
            git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.check_output(git, cwd=here, text=True, stderr=subprocess.DEVNULL).strip()
        else:
            commit = json.loads(distribution("sparring").read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    return {"versions": {name: version(name) for name in ("torch", "transformers")}, "commit": commit}
