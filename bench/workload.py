"""What the benchmarks share: flags, the model, the seeded prompts, and the clock."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, logging

from bench.random_models import SHAPES, write_model
from sampler import Completion, Request, Sampler, Sampling
from sparring.fast.agreement import complete
from sparring.fast.compiling import worth_compiling
from sparring.fast.decode import masked_attention
from sparring.fast.prefixes import attend_in_rows
from sparring.fast.scheduler import FastSampler
from sparring.fast.scoring import SharingSampler
from sparring.loading.adapter_files import load_adapter, save_adapter
from sparring.loading.flags import DTYPES
from sparring.loading.memory import ENOUGH
from sparring.loading.weights import load_model, locate
from sparring.run.command_line import Parser, at_least
from sparring.system.files import read_json
from sparring.system.hardware import pick_device, pick_dtype

GROUP, RANK, ALPHA = 8, 16, 32
count = at_least(1)
TRICKS = ("engine", "paging", "packing", "sparse", "trunk", "speculation")
Job = tuple[list[int], int]  # a prompt, and the length of its reply


def parser(description: str | None, cpu_model: str = "smollm2-135m") -> Parser:
    parser = Parser(description)
    cuda = torch.cuda.is_available()
    models = f"{', '.join(SHAPES)}, or a folder or hub id whose config gives the shape"
    parser.add_argument("--model", default="qwen3-0.6b" if cuda else cpu_model, help=models)
    parser.add_argument("--device", default="cuda" if cuda else "cpu")
    parser.add_argument("--dtype", default="auto", choices=DTYPES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=count, default=3, help="in each, every side runs once [3]")
    parser.add_argument("--without", choices=TRICKS, help="our side leaves out this trick")
    meaning = "on CUDA: as for a trainer"
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help=meaning
    )
    parser.add_argument("--json", action="store_true", help="end with one flat JSON object")
    return parser


def add_sizes(parser: Parser, **sizes: tuple[int, int, str]) -> None:
    """Flags whose defaults, for a CPU and for a GPU, keep a benchmark within five minutes."""
    for name, (on_cpu, on_gpu, meaning) in sizes.items():
        text = f"{meaning} [{on_cpu}; on a GPU {on_gpu}]"
        parser.add_argument(f"--{name}", type=at_least(16 if name == "longest" else 1), help=text)
    parser.set_defaults(sizes=sizes)


def parse(parser: Parser, argv: Any) -> argparse.Namespace:
    args = parser.parse_args(argv)
    for name, (on_cpu, on_gpu, _) in getattr(args, "sizes", {}).items():
        if getattr(args, name) is None:
            setattr(args, name, on_cpu if args.device == "cpu" else on_gpu)
    return args


def hardware(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    device = pick_device(args.device)
    return device, pick_dtype(args.dtype, device)


def machine(args: argparse.Namespace) -> str:
    device, dtype = hardware(args)
    threads = f"{torch.get_num_threads()} CPU threads"
    return f"{dtype}, {torch.cuda.get_device_name(device) if device.type == 'cuda' else threads}"


@contextmanager
def model_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Random weights and, in adapter/, a random LoRA: the same files for us and for the peer."""
    config = SHAPES.get(args.model) or read_json(locate(args.model, weights=False) / "config.json")
    print(f"{args.model} with random weights, {machine(args)}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(Path(scratch), config, torch.bfloat16)  # as checkpoints are stored
        model = load_model(folder, torch.device("cpu"), torch.bfloat16, RANK, ALPHA)
        model.add_adapter("policy", noise=0.01)
        save_adapter(model, "policy", folder / "adapter")
        del model
        yield folder


def our_sampler(args: Any, folder: Path, slots: int, context: int, **fast: Any) -> Any:
    """With the adapter "policy": the folder's, or else a new one, which takes as long."""
    model = load_model(folder, *hardware(args), RANK, ALPHA)
    model.add_adapter("policy")
    if (folder / "adapter").is_dir():
        load_adapter(model, "policy", folder / "adapter")
    _, tokens = ENOUGH[model.device.type]
    if args.without == "engine":
        return Sampler(model, slots, context, tokens)
    if args.without == "paging":
        return SharingSampler(model, slots, context, tokens)
    compiles = args.compile and model.device.type == "cuda" and worth_compiling(model.config)
    unpacked = patch("sparring.fast.stand_ins.pack_weights")
    with unpacked if args.without == "packing" else nullcontext():
        sampler = FastSampler(model, slots, context, tokens, compiles=compiles, **fast)
    sampler.speculates = args.without != "speculation"
    if args.without == "sparse":
        sampler.kv_cache.kernel = masked_attention
    if args.without == "trunk":
        sampler.attend_in_tree = attend_in_rows
    return sampler


def with_every_trick(side: Callable[..., Any], args: argparse.Namespace, folder: Path) -> Any:
    return side(argparse.Namespace(**vars(args) | {"without": None}), folder)


def generate(sampler: Sampler, work: Sequence[Job]) -> list[Completion]:
    requests = [Request(ids, length, seed=index) for index, (ids, length) in enumerate(work)]
    completions = complete(sampler, requests, "policy", Sampling())
    assert [len(completion.ids) for completion in completions] == [length for _, length in work]
    return completions


def peer_model(args: argparse.Namespace, folder: Path, trainable: bool = False) -> Any:
    """For sampling, the adapter is merged into the weights, which is transformers' fastest way."""
    logging.disable_progress_bar()
    device, dtype = hardware(args)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    if not (trainable and find_spec("peft")):
        return base.to(device)  # merged or not, random weights take the same time
    from peft import PeftModel

    return PeftModel.from_pretrained(base.to(device), folder / "adapter", is_trainable=True)


def longest_prompt(longest: int) -> int:
    return longest * 150 // 256


def jobs(count: int, group: int, seed: int, longest: int) -> list[Job]:
    """Prompts, each `group` times in a row, with replies of up to `longest` tokens.

    At 256, prompts have 50 to 150 tokens and replies 16 to 256. Other sizes are in proportion.
    """
    rng = random.Random(seed)
    most = longest_prompt(longest)
    lengths = [rng.randint(longest // 16, longest) for _ in range(count)]
    sizes = [rng.randint(most // 3, most) for _ in range(count)]
    prompts = [[rng.randrange(300, 500) for _ in range(size)] for size in sizes]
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
    lines = []
    for name, value in results.items():
        text = value if isinstance(value, str) else f"{value:.5g}"
        lines.append(f"{name:40}{text:>12}")
    if as_json:
        lines.append(json.dumps(results))
    print("\n".join(lines))
