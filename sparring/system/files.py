"""JSON files and logs that a kill or a full disk cannot leave unreadable."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sparring.system.errors import UserError, first_line, warn


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Restore it.") from error


def move(source: Path, target: Path) -> None:
    """Windows refuses while another process, such as a report, has a file open. So this waits."""
    for _ in range(100):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.1)
    os.replace(source, target)


def write_text(path: Path, text: str | bytes) -> None:
    """A rename is atomic, so neither a kill nor a full disk leaves half a file."""
    unfinished = path.with_name(f"{path.name}.partial")
    try:
        unfinished.write_bytes(text.encode(errors="replace") if isinstance(text, str) else text)
        move(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """A folder to fill, which then takes this name. What a kill leaves goes at the next try."""
    folder = folder.resolve()
    unfinished = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        if folder.exists():
            folder.rmdir()
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def write_json(path: Path, value: Mapping[str, object]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_lines(path: Path, lines: Iterable[Mapping[str, object]]) -> None:
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))


def append_lines(path: Path, lines: Iterable[Mapping[str, object]]) -> int:
    """Returns the log's new size in bytes."""
    with open(path, "a", encoding="utf-8", errors="replace", newline="\n") as log:
        log.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        return log.tell()


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A log's lines, less any that was left half written."""
    try:
        *lines, _ = path.read_bytes().split(b"\n")  # the last may still be being written
    except OSError as error:
        raise UserError(f"cannot read {path} ({first_line(error)}). Restore it.") from error
    for number, line in enumerate(lines, start=1):
        # A whole line may have been appended to the half of one.
        for candidate in (line, line[line.rfind(b'{"step": ') :]):
            with suppress(ValueError, TypeError):
                row = dict(json.loads(candidate))
                break
        else:
            if line.strip():
                warn(f"line {number} of {path} is damaged, and is left out.")
            continue
        yield row


def cut_log(path: Path, size: int | None = None) -> int:
    """Keep the whole lines in a log's first `size` bytes, and return its new size."""
    with open(path, "a+b") as log:
        log.seek(0)
        return log.truncate(log.read(size).rfind(b"\n") + 1)
