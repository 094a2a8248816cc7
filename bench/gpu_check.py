"""All that needs a GPU, with no network, in under ten minutes. The most telling checks come first.

Each check's output is added to the log as it goes, so a stop loses nothing.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import train_agon
from bench.agon import CARD_GIB
from bench.random_models import SHAPES, write_model
from machinery.errors import UserError, one_line_errors
from machinery.hardware import GIB

CAP_GIB = CARD_GIB
LOG, SECONDS = Path("runs/gpu-check.log"), 570
SAMPLER = "-m bench.sampler --model qwen3-0.6b --json"
STEP = "from bench.gpu_check import agon_step; agon_step"
SHORT = "--problems 2 --work-tokens 128"
CHECKS = {  # each with its most seconds
    "CUDA tests": ("-m pytest -q -m cuda", 120),
    "our sampler, and the limit": (f"{SAMPLER} --peer none", 60),
    "Qwen3-4B in 24 GB": (f"-c \"{STEP}('qwen3-4b')\"", 200),
    "latent exchange": (f"-c \"{STEP}('qwen3-0.6b', '{SHORT} --exchange latent'.split())\"", 60),
    "our sampler, with --compile": (f"{SAMPLER} --peer none --compile", 90),
    "an Agon step": ("-m bench.agon --model qwen3-0.6b --rounds 1 --json", 150),
    "against transformers": (f"{SAMPLER} --prompts 64 --rounds 1", 90),
    "against TRL": ("-m bench.step --model qwen3-0.6b --rounds 1 --json", 90),
}


def agon_step(shape: str, extra: Sequence[str] = ()) -> None:
    """One step of the gpu preset.

    Random weights never stop early, so every reply uses its whole budget.
    """
    with tempfile.TemporaryDirectory() as scratch:
        model, out = (
            write_model(Path(scratch, "model"), SHAPES[shape], torch.bfloat16),
            Path(scratch, "run"),
        )
        # Random weights are never right, so all groups are flat. A KL term sends every turn through
        # the update.
        flags = f"--steps 1 --kl 0.01 --memory-gb {CAP_GIB}".split()
        # It would take longer than the step.
        with patch("train_agon.evaluate", return_value={"skipped": 1}):
            train_agon.main(
                ["--model", str(model), "--out", str(out), "--data", "arithmetic", *flags, *extra]
            )
        step = json.loads((out / "metrics.jsonl").read_text().splitlines()[1])
    peak = torch.cuda.max_memory_reserved() / GIB
    print(
        json.dumps(
            {"step_seconds": step["seconds"], "logprob_gap": step["logprob_gap"], "peak_gib": peak}
        )
    )


def say(text: str) -> None:
    print(text, flush=True)
    with LOG.open("a", encoding="utf-8") as log:
        print(text, file=log)


def run(arguments: str, seconds: float) -> str:
    """One check, in a process of its own so that it starts with an empty GPU."""
    command = [sys.executable, "-u", *shlex.split(arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as process:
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


def run_checks(checks: Mapping[str, tuple[str, float]], seconds: float) -> bool:
    """True if all pass."""
    LOG.parent.mkdir(parents=True, exist_ok=True)
    deadline, verdicts = time.monotonic() + seconds, {}
    for name, (arguments, most) in checks.items():
        say(f"\n== {name}")
        start = time.monotonic()
        verdicts[name] = (
            run(arguments, min(most, deadline - start)) if start < deadline else "NO TIME"
        )
        say(f"== {verdicts[name]} in {time.monotonic() - start:.0f} s")
    say("\n" + "\n".join(f"{name:30}{verdict}" for name, verdict in verdicts.items()))
    return set(verdicts.values()) == {"ok"}


def main() -> None:
    if not torch.cuda.is_available():
        raise UserError("PyTorch finds no CUDA GPU. Without one, run `make test`.")
    print(f"Writing in {LOG}")
    sys.exit(not run_checks(CHECKS, SECONDS))


if __name__ == "__main__":
    with one_line_errors():
        main()
