"""Can a run be left alone? Kill each trainer at random moments, and watch its memory."""

import io
import json
import random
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
from sparring.run.command_line import Parser
from sparring.run.run import Run
from sparring.system.errors import one_line_errors
from sparring.system.files import read_lines
from sparring.system.hardware import peak_memory

AGON = "--problems 1 --group-size 2 --eval-problems 1 --validation-problems 1 --work-tokens 2"
SMALL = {"train_marshal": "--games kuhn --episodes 2 --eval-games 2 --work-tokens 1"}
SMALL["train_agon"] = AGON
# A random model is never right. Weight decay moves it anyway, and then the KL term has a gradient.
COMMON = "--preset cpu --answer-tokens 1 --lora-rank 2 --lr 1e-3 --kl 0.1 --weight-decay 1"


def train(trainer: str, argv: Sequence[str], started: Any = None) -> None:
    def prepare(run: Run, original: Any = Run.prepare) -> None:
        if started:
            started.send(True)
        original(run)

    torch.set_num_threads(1)
    with redirect_stdout(io.StringIO()), patch.object(Run, "prepare", prepare):
        import_module(trainer).main([*argv, "--dtype", "float32"])


def outcome(folder: Path) -> object:
    """Everything that a run leaves, bit for bit, but for its timings."""
    metrics = [line | {"seconds": 0} for line in read_lines(folder / "metrics.jsonl")]
    files = [folder / "checkpoint.safetensors", *sorted(folder.glob("*/*/*.safetensors"))]
    tensors = [{name: x.numpy().tobytes() for name, x in load_file(file).items()} for file in files]
    return metrics, (folder / "transcripts.jsonl").read_bytes(), tensors


def kills(trainer: str, argv: list[str], scratch: Path, count: int, seed: int) -> dict[str, Any]:
    """A kill comes at a random time after the run has its folder. Every step saves."""
    context, rng = get_context("spawn"), random.Random(seed)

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
        assert process.exitcode != 1, "the trainer failed"
        return process.exitcode != 0, time.monotonic() - start

    _, whole = attempt("whole", None)
    killed, reached = 0, []
    for _ in range(count):
        killed += attempt("killed", rng.uniform(0, whole / count))[0]
        log = scratch / "killed/metrics.jsonl"
        reached.append(max([0, *(x["step"] for x in read_lines(log))]) if log.exists() else 0)
    attempt("killed", None)
    is_same = outcome(scratch / "whole") == outcome(scratch / "killed")
    return {"kills": killed, "at_steps": reached, "identical": is_same}


def memory(trainer: str, argv: Sequence[str], out: Path, steps: int) -> dict[str, Any]:
    """The peak of resident memory after each tenth of the run."""
    peaks, log_step = [], Run.log_step

    def watch(run: Run, *args: Any, **kwargs: Any) -> None:
        log_step(run, *args, **kwargs)
        if run.step % max(1, steps // 10) == 0:
            peaks.append(peak_memory(torch.device("cpu")) // 2**20)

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
            argv = ["--model", str(model), *f"{COMMON} {flags}".split()]
            folder, short = Path(scratch, trainer), [*argv, "--steps", "80", "--eval-every", "20"]
            results = kills(trainer, short, folder, args.kills, args.seed)
            with get_context("spawn").Pool(1) as process:  # so that the peak is this trainer's own
                results |= process.apply(memory, (trainer, argv, folder / "long", args.steps))
            print(trainer, json.dumps(results), flush=True)


if __name__ == "__main__":
    with one_line_errors():
        main()
