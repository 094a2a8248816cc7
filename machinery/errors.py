"""A mistake that the user can fix ends the program with one line: the cause, then the fix."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

exit_status = 0  # kept for ranks.leave, since Python does not tell an exit handler


class UserError(Exception):
    """Bad input. The message names the cause and the fix."""


def first_line(error: Exception) -> str:
    """A library's explanation, cut down to fit inside one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextmanager
def system_errors() -> Iterator[None]:
    """A path that the system refuses, as too long or not ours to read, is bad input too."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        cause = f"cannot use {error.filename!s:.120} ({error.strerror})"
        raise UserError(f"{cause}. Check that path.") from error


@contextmanager
def one_line_errors() -> Iterator[None]:
    global exit_status
    try:
        with explained(), system_errors():
            yield
    except SystemExit as stop:
        exit_status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        # PyTorch has a type for it on a GPU, and only a message on a CPU.
        has_the_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not has_the_type and "DefaultCPUAllocator" not in str(error):
            raise
        sys.exit(
            "error: out of memory. Lower --slots or --micro-batch-tokens; both may change on "
            "--resume."
        )
