"""All that needs a GPU, with no network. The most telling checks come first.

It runs the CUDA tests, three whole steps at the gpu preset's sizes, and a decode pass against its
limit. Each check's output is added to the log as it goes, so a stop loses nothing.
"""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sparring.system.errors import UserError, one_line_errors

LOG = Path("runs/gpu-check.log")
STEP, PASS = "-m bench.whole_step", "-m bench.decode_pass --model"
CHECKS = {  # each with its most seconds, which leave room for a cold compiler and a slow card
    "CUDA tests": ("-m pytest -q -m cuda", 600),
    "a step of Agon, Qwen3-0.6B": (f"{STEP} agon-0.6b", 600),
    "a step of MARSHAL, Qwen3-0.6B": (f"{STEP} marshal-0.6b", 600),
    "a step of Agon, Qwen3-4B": (f"{STEP} agon-4b", 1200),
    "a decode pass, Qwen3-0.6B": (f"{PASS} qwen3-0.6b", 300),
    "a decode pass, Qwen3-4B": (f"{PASS} qwen3-4b", 300),
    "latent exchange": (f"{STEP} agon-0.6b --steps 1 --problems 2 --exchange latent", 300),
}


def say(text: str) -> None:
    print(text, flush=True)
    with LOG.open("a", encoding="utf-8") as log:
        print(text, file=log)


def run(arguments: str, seconds: float) -> str:
    """One check, in a process of its own so that it starts with an empty GPU."""
    command = [sys.executable, "-u", *shlex.split(arguments)]
    piped: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, process_group=0, **piped) as process:
        stop = partial(os.killpg, process.pid, signal.SIGKILL)
        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout or ():
                say(line.rstrip())
        except KeyboardInterrupt:
            stop()
            raise
        finally:
            timer.cancel()
    return {0: "ok", -signal.SIGKILL: "TOO SLOW"}.get(process.returncode, "FAILED")


def run_checks(checks: Mapping[str, tuple[str, float]]) -> bool:
    """True if all pass."""
    LOG.parent.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    for name, (arguments, most_seconds) in checks.items():
        say(f"\n== {name}: python {arguments}")
        start = time.monotonic()
        verdicts[name] = run(arguments, most_seconds)
        say(f"== {verdicts[name]} in {time.monotonic() - start:.0f} s")
    say("\n" + "\n".join(f"{name:32}{verdict}" for name, verdict in verdicts.items()))
    return set(verdicts.values()) == {"ok"}


def main() -> None:
    if not torch.cuda.is_available():
        raise UserError("PyTorch finds no CUDA GPU. Without one, run `make test`.")
    print(f"Writing in {LOG}")
    sys.exit(not run_checks(CHECKS))


if __name__ == "__main__":
    with one_line_errors():
        main()
