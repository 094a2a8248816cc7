"""Can a run be left alone?

Kill each trainer at random moments, and watch its memory over many steps.
"""

import json
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from bench.random_models import SHAPES, write_model
from machinery.errors import one_line_errors
from machinery.files import read_lines
from training.command_line import Parser
from training.run import Run

SMALL = {
    "train_marshal": "--games kuhn --episodes 2 --eval-games 2 --work-tokens 1",
    "train_agon": (
        "--problems 1 --group-size 2 --eval-problems 1 --validation-problems 1 --work-tokens 2"
    ),
}
# A random model is never right. Weight decay moves the weights anyway, and then the KL term has a
# gradient.
COMMON = (
    "--preset cpu --dtype float32 --answer-tokens 1 --lora-rank 2 --lr 1e-3 --kl 0.1 "
    "--weight-decay 1"
)


def train(trainer: str, argv: Sequence[str], started: Any = None) -> None:
    torch.set_num_threads(1)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        prepare = Run.prepare
        with patch.object(
            Run, "prepare", lambda *args: (started and started.send(True), prepare(*args))
        ):
            import_module(trainer).main(argv)


def outcome(folder: Path) -> object:
    """Everything that a run leaves, bit for bit, but for its timings."""
    metrics = [line | {"seconds": 0} for line in read_lines(folder / "metrics.jsonl")]
    files = [folder / "checkpoint.safetensors", *sorted(folder.glob("*/*/*.safetensors"))]
    tensors = [{name: x.numpy().tobytes() for name, x in load_file(file).items()} for file in files]
    return metrics, (folder / "transcripts.jsonl").read_bytes(), tensors


def kills(
    trainer: str, argv: Sequence[str], scratch: Path, count: int, seed: int
) -> dict[str, Any]:
    """A kill comes at a random time after the run has taken its folder.

    Every step saves, so many hit a save.
    """
    context, rng = get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(
        ["bench.random_models", "train_marshal", "train_agon", "torch._dynamo"]
    )

    def attempt(name: str, seconds: float | None) -> tuple[bool, float]:
        flags = [*argv, "--checkpoint-minutes", "0", "--resume", "--out", str(scratch / name)]
        heard, started = context.Pipe(duplex=False)
        (process := context.Process(target=train, args=(trainer, flags, started))).start()
        while process.is_alive() and not heard.poll(0.1):
            pass
        start = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL), (
            f"the trainer failed with {process.exitcode}"
        )
        return process.exitcode != 0, time.monotonic() - start

    _, whole = attempt("whole", None)
    killed, reached = 0, []
    for _ in range(count):
        killed += attempt("killed", rng.uniform(0, whole / count))[0]
        log = scratch / "killed/metrics.jsonl"
        reached.append(
            max((line["step"] for line in read_lines(log)), default=0) if log.exists() else 0
        )
    attempt("killed", None)
    return {
        "kills": killed,
        "at_steps": reached,
        "identical": outcome(scratch / "whole") == outcome(scratch / "killed"),
    }


def memory(trainer: str, argv: Sequence[str], out: Path, steps: int) -> dict[str, Any]:
    """The peak of resident memory after each tenth of the run."""
    peaks, log_step, unit = [], Run.log_step, 2**20 if sys.platform == "darwin" else 2**10

    def watch(run: Run, *args: Any, **kwargs: Any) -> None:
        log_step(run, *args, **kwargs)
        if run.step % max(1, steps // 10) == 0:
            peaks.append(round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit))

    with patch.object(Run, "log_step", watch):
        train(trainer, [*argv, "--steps", str(steps), "--out", str(out)])
    return {"peak_mib": peaks}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=1000, help="over which memory is watched")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), SHAPES["tiny"], torch.float32, deviation=0.1)
        for trainer, flags in SMALL.items():
            argv, folder = (
                ["--model", str(model), *f"{COMMON} {flags}".split()],
                Path(scratch, trainer),
            )
            results = kills(
                trainer,
                [*argv, "--steps", "80", "--eval-every", "20"],
                folder,
                args.kills,
                args.seed,
            )
            with get_context("spawn").Pool(1) as process:  # so that the peak is this trainer's own
                results |= process.apply(memory, (trainer, argv, folder / "long", args.steps))
            print(trainer, json.dumps(results), flush=True)


if __name__ == "__main__":
    with one_line_errors():
        main()
