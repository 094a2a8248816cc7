"""All that needs a GPU, with no network, in under ten minutes. The most telling checks come first.

It runs the CUDA tests, a first evaluation with a step after it, and Qwen3-4B's peak of memory.
Each check's output is added to the log as it goes, so a stop loses nothing.
"""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import train_agon
from bench.lengths import CARD_GIB, ToLength, drawn_lengths
from bench.random_models import SHAPES, write_model
from reply import Policy
from sparring.loading.policies import load_policies
from sparring.system.errors import UserError, one_line_errors
from sparring.system.files import read_lines
from sparring.system.hardware import GIB

LOG, SECONDS = Path("runs/gpu-check.log"), 570
SAMPLER = "-m bench.sampler --model qwen3-0.6b --json"
STEP = "from bench.gpu_check import agon_step; agon_step"
START = "from bench.gpu_check import agon_start; agon_start"
LONG = "--work-tokens 3072"  # Qwen3-4B's budget, and so as many graphs as it records
FULL = "--problems 1"  # of the longest rows that there can be, which set the peak of memory
SHORT = "--problems 2 --work-tokens 128"
CHECKS = {  # each with its most seconds
    "CUDA tests": ("-m pytest -q -m cuda", 120),
    "an evaluation, then a step": (f"-c \"{START}('qwen3-0.6b', '{LONG}'.split())\"", 180),
    "our sampler, and the limit": (f"{SAMPLER} --peer none", 60),
    "Qwen3-4B in 24 GB": (f"-c \"{STEP}('qwen3-4b', '{FULL}'.split())\"", 300),
    "latent exchange": (f"-c \"{STEP}('qwen3-0.6b', '{SHORT} --exchange latent'.split())\"", 60),
    "our sampler, with --compile": (f"{SAMPLER} --peer none --compile", 90),
    "against transformers": (f"{SAMPLER} --prompts 64 --rounds 1", 90),
    "against TRL": ("-m bench.step --model qwen3-0.6b --rounds 1 --json", 90),
}


def agon_step(shape: str, extra: Sequence[str] = ()) -> None:
    """One step of the gpu preset. Random weights never stop, so every budget is used up."""
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), SHAPES[shape], torch.bfloat16)
        # All groups are flat, as no reply is right. A KL term sends them through the update anyway.
        flags = f"--data arithmetic --steps 1 --kl 0.01 --memory-gb {CARD_GIB}".split()
        with patch("train_agon.evaluate", return_value=({"skipped": 1}, [])):
            train_agon.main(["--model", str(model), "--out", f"{scratch}/run", *flags, *extra])
        _, step, _ = read_lines(Path(scratch, "run/metrics.jsonl"))
    figures = {name: step[name] for name in ("seconds", "logprob_gap")}
    figures["peak_gib"] = torch.cuda.max_memory_reserved() / GIB
    print(json.dumps(figures))


def agon_start(shape: str, extra: Sequence[str] = ()) -> None:
    """The gpu preset's whole first evaluation and first step, with replies of real lengths.

    Such replies end one by one, so the batch passes through the graphs of most sizes.
    """
    # On hard problems, replies are longer than those that we have.
    lengths = (2 * length for length in drawn_lengths(random.Random(0)))
    rivals: list[Policy] = []

    def load_to_length(*arguments: Any) -> list[Policy]:
        for policy in load_policies(*arguments):
            parts = {field.name: getattr(policy, field.name) for field in fields(policy)}
            rivals.append(ToLength(**parts, lengths=lengths))
        return rivals

    def first_only(*arguments: Any, evaluate: Any = train_agon.evaluate) -> Any:
        is_last = arguments[-1]
        return ({"skipped": 1}, []) if is_last else evaluate(*arguments)

    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), SHAPES[shape], torch.bfloat16)
        flags = f"--data arithmetic --steps 1 --kl 0.01 --memory-gb {CARD_GIB}".split()
        loading = patch("sparring.run.start.load_policies", load_to_length)
        with loading, patch("train_agon.evaluate", first_only):
            train_agon.main(["--model", str(model), "--out", f"{scratch}/run", *flags, *extra])
        evaluation, step, _ = read_lines(Path(scratch, "run/metrics.jsonl"))
    decode_step = vars(rivals[0].sampler)["step"]
    graphs = len(getattr(decode_step, "graphs", ()))
    seconds = {"evaluation_seconds": evaluation["seconds"], "step_seconds": step["seconds"]}
    print(json.dumps({"graphs": graphs, "logprob_gap": step["logprob_gap"], **seconds}))
    if rivals[0].sampler.model.device.type == "cuda" and not graphs:
        sys.exit("The CUDA graphs were given up.")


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


def run_checks(checks: Mapping[str, tuple[str, float]], seconds: float) -> bool:
    """True if all pass."""
    LOG.parent.mkdir(parents=True, exist_ok=True)
    deadline, verdicts = time.monotonic() + seconds, {}
    for name, (arguments, most) in checks.items():
        say(f"\n== {name}")
        start = time.monotonic()
        left = min(most, deadline - start)
        verdicts[name] = run(arguments, left) if left > 0 else "NO TIME"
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
