"""What both benchmarks share: flags, the model, the seeded prompts, and the clock."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.random_models import SHAPES, write_model
from engine.cpu import speed_up, worth_speeding_up
from machinery.files import read_json
from machinery.hardware import pick_device, pick_dtype
from model import Model
from training.command_line import Parser
from training.weights import load_model, locate, save_adapter

ROWS, GROUP, RANK, ALPHA = 32, 8, 16, 32
CONTEXT = 150 + 256
Job = tuple[list[int], int]  # a prompt, and the length of its reply


def parser(description: str | None) -> Parser:
    parser = Parser(description)
    cuda = torch.cuda.is_available()
    models = f"{', '.join(SHAPES)}, or a folder or hub id whose config gives the shape"
    parser.add_argument("--model", default="qwen3-0.6b" if cuda else "smollm2-135m", help=models)
    parser.add_argument("--device", default="cuda" if cuda else "cpu")
    parser.add_argument("--dtype", default="auto", choices=("auto", "bfloat16", "float32"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one flat JSON object")
    return parser


def hardware(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    device = pick_device(args.device)
    return device, pick_dtype(args.dtype, device)


@contextmanager
def model_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Random weights and, in adapter/, a random LoRA: the same files for us and for the peer."""
    config = SHAPES.get(args.model) or read_json(locate(args.model, weights=False) / "config.json")
    device, dtype = hardware(args)
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{args.model} with random weights, {dtype}, {name}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        # As real checkpoints are stored.
        folder = write_model(Path(scratch), config, torch.bfloat16)
        model = load_model(folder, torch.device("cpu"), dtype, RANK, ALPHA)
        model.add_adapter("policy", noise=0.01)
        save_adapter(model, "policy", folder / "adapter")
        del model
        yield folder


def as_in_training(model: Model) -> None:
    """Give our model the CPU speed-ups that a trainer gives it."""
    if worth_speeding_up(model, model.device):
        speed_up(model)


def peer_model(
    folder: Path, device: torch.device, dtype: torch.dtype, trainable: bool = False
) -> Any:
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").to(
        device
    )
    if not find_spec("peft"):
        print("peft is not installed, so transformers runs without the adapter, which favours it.")
        return base
    from peft import PeftModel

    # Training keeps the adapter in fp32, as we do. Sampling is faster with it in the base's dtype.
    return PeftModel.from_pretrained(
        base, folder / "adapter", is_trainable=trainable, autocast_adapter_dtype=trainable
    )


def jobs(count: int, group: int, seed: int) -> list[Job]:
    """Prompts of 50 to 150 tokens, each `group` times in a row, with replies of 16 to 256."""
    rng = random.Random(seed)
    lengths = [rng.randint(16, 256) for _ in range(count)]
    prompts = [[rng.randrange(300, 500) for _ in range(rng.randint(50, 150))] for _ in range(count)]
    return [(prompts[index // group], length) for index, length in enumerate(lengths)]


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object], device: torch.device) -> float:
    start = now(device)
    work()
    return now(device) - start


def report(results: Mapping[str, float | str], as_json: bool) -> None:
    lines = [f"{k:36}{v if isinstance(v, str) else f'{v:.5g}':>12}" for k, v in results.items()]
    print("\n".join([*lines, json.dumps(results)] if as_json else lines))
