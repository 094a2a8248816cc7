"""All that needs a GPU, with no network: CUDA tests, benchmarks, and Qwen3-4B in 24 GB."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch

import train_agon
from bench.random_models import SHAPES, write_model
from machinery.errors import UserError, one_line_errors
from machinery.hardware import GIB

CAP_GIB = 22.5  # what a 24 GB card leaves after the driver and a desktop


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


def main() -> None:
    if not torch.cuda.is_available():
        raise UserError("PyTorch finds no CUDA GPU. Without one, run `make test`.")
    checks = {
        "CUDA tests": ["-m", "pytest", "-q", "-m", "cuda"],
        "sampler": ["-m", "bench.sampler", "--model", "qwen3-0.6b"],
        "step": ["-m", "bench.step", "--model", "qwen3-0.6b"],
        "Qwen3-4B in 24 GB": ["-c", "from bench.gpu_check import agon_step; agon_step('qwen3-4b')"],
    }
    verdicts = {}
    # One process each, so that each starts with an empty GPU.
    for name, arguments in checks.items():
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        failed = subprocess.run([sys.executable, *arguments], check=False).returncode
        verdicts[f"{name:20}{'FAILED' if failed else 'ok':8}{time.monotonic() - start:4.0f} s"] = (
            failed
        )
    print("", *verdicts, sep="\n")
    sys.exit(any(verdicts.values()))


if __name__ == "__main__":
    with one_line_errors():
        main()
