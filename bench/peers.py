"""The samplers that ours is timed against. Each writes exactly the tokens that a job asks for."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench import workload
from bench.race import Worker
from bench.workload import Job, longest_prompt, timed

SAMPLING = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}


@dataclass
class EndAt:
    length: int

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.full((len(ids),), ids.shape[1] >= self.length, device=ids.device)


def generate(model: Any, cache: str, work: Sequence[Job], rows: int, longest: int) -> None:
    """transformers' generate. A batch runs until its longest reply ends."""
    options: dict[str, Any] = {"cache_implementation": cache, "disable_compile": True}
    if cache == "compiled":
        config = transformers.CompileConfig()
        config._compile_all_devices = True  # by itself it compiles only for a GPU
        options = {"cache_implementation": "static", "compile_config": config}
    for start in range(0, len(work), rows):
        prompts, lengths = zip(*work[start : start + rows], strict=True)
        # When compiling, every batch has one shape, so that it is compiled once.
        width = longest_prompt(longest) if cache == "compiled" else max(map(len, prompts))
        padded = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(padded, device=model.device)
        out = model.generate(
            input_ids=ids,
            attention_mask=(ids > 0).long(),
            max_new_tokens=longest if cache == "compiled" else max(lengths),
            stopping_criteria=[EndAt(width + max(lengths))],
            **SAMPLING,
            **options,
        )
        assert out.shape[1] == width + max(lengths)


def best_cache(model: Any, device: torch.device, rows: int, longest: int) -> str:
    """By a few decode steps of a full batch at its mean length. A static cache is read whole."""
    seconds = {}
    for cache, written in (("dynamic", longest // 2), ("static", longest)):
        marks: list[float] = []
        hook = model.get_output_embeddings().register_forward_hook(
            lambda *_, marks=marks: marks.append(workload.now(device))
        )
        prompt = [300] * (longest_prompt(longest) + written - 8)
        generate(model, cache, [(prompt, 8)] * rows, rows, 0)
        hook.remove()
        seconds[cache] = marks[-1] - marks[2]
    return min(seconds, key=seconds.__getitem__)


@contextmanager
def plain(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    model = workload.peer_model(args, folder)
    cache = best_cache(model, model.device, args.rows, args.longest)
    print(f"transformers takes its {cache} cache.", flush=True)
    yield partial(generate, model, cache, rows=args.rows, longest=args.longest)


@contextmanager
def compiled(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    model = workload.peer_model(args, folder)
    write = partial(generate, model, "compiled", rows=args.rows, longest=args.longest)
    warm_up = partial(write, [([300], 4)] * args.rows)
    seconds = sum(timed(warm_up, model.device) for _ in range(2))  # it compiles, then records
    print(f"transformers compiled in {seconds:.0f} s, which is not counted.", flush=True)
    yield write


@contextmanager
def continuous(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    """transformers' own continuous batching."""
    model, page = workload.peer_model(args, folder), 32
    sampling = transformers.GenerationConfig(**SAMPLING | {"eos_token_id": -1})
    names = {spec.name for spec in fields(transformers.ContinuousBatchingConfig)}
    size_name = "page_size" if "page_size" in names else "block_size"  # before transformers 5.18
    batching = transformers.ContinuousBatchingConfig(
        **{size_name: page},
        num_blocks=4 * args.rows * (2 + args.longest // page),
        max_batch_tokens=512,
        max_requests_per_batch=args.rows,
    )
    batcher = model.continuous_batching_context_manager
    with batcher(sampling, continuous_batching_config=batching) as manager:

        def write(work: Sequence[Job]) -> None:
            for prompt, length in work:
                manager.add_request(prompt, max_new_tokens=length)
            written = sum(len(manager.get_result().generated_tokens) for _ in work)
            assert written == sum(length for _, length in work)

        write([([300], 4)] * args.rows)
        yield write
