"""Our sampler against transformers' generate, with the same weights, dtype, threads and batch.

Reply lengths are seeded, and only tokens that were asked for count. Neither side knows the lengths
ahead, as in RL. generate gets whichever of its caches is faster in a short trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bench import workload
from bench.workload import ALPHA, CONTEXT, GROUP, RANK, ROWS, Job, jobs, timed
from decode import Sampling
from machinery.errors import one_line_errors
from model import Model
from sampler import Request, Sampler
from training.weights import load_adapter, load_model


def ours(sampler: Sampler, work: Sequence[Job]) -> None:
    requests = [Request(prompt, length, seed=index) for index, (prompt, length) in enumerate(work)]
    completions = sampler.complete(requests, "policy", Sampling())
    assert [len(completion.ids) for completion in completions] == [length for _, length in work]


@dataclass
class EndAt:
    length: int

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.full((len(ids),), ids.shape[1] >= self.length, device=ids.device)


def theirs(model: Any, cache: str, work: Sequence[Job]) -> None:
    for start in range(0, len(work), ROWS):  # a batch runs until its longest reply ends
        prompts, lengths = zip(*work[start : start + ROWS], strict=True)
        # Then every batch has one shape, so that it is compiled once.
        compiled = cache == "compiled"
        width = CONTEXT - 256 if compiled else max(map(len, prompts))
        ids = torch.tensor(
            [[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device
        )
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
        out = model.generate(
            input_ids=ids,
            attention_mask=(ids > 0).long(),
            max_new_tokens=256 if compiled else max(lengths),
            stopping_criteria=[EndAt(width + max(lengths))] if compiled else None,
            cache_implementation="static" if compiled else cache,
            disable_compile=not compiled,
            **options,
        )
        assert out.shape[1] == width + max(lengths)


def best_cache(model: Any, device: torch.device) -> str:
    """A few decode steps on a full batch, at the length that the workload reaches on average."""
    seconds = {}
    # A static cache is always read whole.
    for cache, length in (("dynamic", 150 + 128), ("static", CONTEXT)):
        marks: list[float] = []
        hook = model.get_output_embeddings().register_forward_hook(
            lambda *_, marks=marks: marks.append(workload.now(device))
        )
        theirs(model, cache, [([300] * (length - 12), 12)] * ROWS)
        hook.remove()
        seconds[cache] = marks[-1] - marks[3]
    return min(seconds, key=seconds.__getitem__)


def hardware_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s of a large product, and bytes/s of a long read: the best of five tries each."""
    n = 8192 if device.type == "cuda" else 2048
    square, long = torch.randn(n, n, device=device, dtype=dtype), torch.ones(2**27, device=device)
    product = min(timed(lambda: square @ square.T, device) for _ in range(5))
    return 2 * n**3 / product, long.nbytes / min(timed(long.sum, device) for _ in range(5))


def least_seconds(model: Model, work: Sequence[Job], flops: float, bandwidth: float) -> float:
    """If every step were full, and bound only by arithmetic or by reading memory."""
    c, size = model.config, model.dtype.itemsize
    body, head = sum(p.numel() for p in model.layers.parameters()), model.head.numel()
    prefilled, written = (
        sum(map(len, {tuple(prompt) for prompt, _ in work})),
        sum(length for _, length in work),
    )
    attended = sum(length * (len(prompt) + length / 2) for prompt, length in work)
    arithmetic = 2 * (body + head) * written + 4 * c.layers * c.heads * c.head_dim * attended
    reading = size * (
        (body + head) * written / ROWS + 2 * c.layers * c.kv_heads * c.head_dim * attended
    )
    return 2 * body * prefilled / flops + max(arithmetic / flops, reading / bandwidth)


def main(argv: Sequence[str] | None = None) -> None:
    parser = workload.parser(__doc__)
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument(
        "--scaling",
        action="store_true",
        help="compare with ten times the prompts, not with the peer",
    )
    parser.add_argument(
        "--compile-peer", action="store_true", help="on CUDA: a static cache, compiled and graphed"
    )
    parser.add_argument(
        "--compile", action="store_true", help="on CUDA: ours with the trainers' --compile"
    )
    args = parser.parse_args(argv)
    device, dtype = workload.hardware(args)
    with workload.model_folder(args) as folder:
        model = load_model(folder, device, dtype, RANK, ALPHA)
        load_adapter(model, "policy", folder / "adapter")
        workload.as_in_training(model)
        sampler, results = Sampler(model, ROWS, CONTEXT, fused=args.compile), {}
        # Graphs are recorded once in a whole training run, so a GPU first does the work untimed.
        ours(
            sampler,
            jobs(args.prompts, 1, args.seed) if device.type == "cuda" else [([300], 4)] * ROWS,
        )
        if args.scaling:
            for factor in (1, 10):
                work = jobs(factor * args.prompts, 1, args.seed)
                results[f"{factor}x/seconds"] = timed(partial(ours, sampler, work), device)
                results[f"{factor}x/tokens"] = sum(length for _, length in work)
                results[f"{factor}x/cache_bytes"] = sampler.kv_cache.cache.nbytes
            return workload.report(
                results | {"time_ratio": results["10x/seconds"] / results["1x/seconds"]}, args.json
            )

        # Ours runs first. After torch.compile has recorded graphs of its own, ours are not safe to
        # replay.
        works = {group: jobs(args.prompts, group, args.seed) for group in (1, GROUP)}
        our_seconds = {
            group: timed(partial(ours, sampler, work), device) for group, work in works.items()
        }
        peer, (flops, bandwidth) = (
            workload.peer_model(folder, device, dtype),
            hardware_rates(device, dtype),
        )
        cache = "compiled" if args.compile_peer else best_cache(peer, device)
        for _ in range(2 * args.compile_peer):  # untimed: it compiles, then records
            theirs(peer, cache, [([300], 8)] * ROWS)
        results |= {"gflops": flops / 1e9, "gb_per_second": bandwidth / 1e9}
        for prefix, (group, work) in zip(("", "groups/"), works.items(), strict=True):
            seconds, peer_seconds = (
                our_seconds[group],
                timed(partial(theirs, peer, cache, work), device),
            )
            print(
                f"groups of {group}: {seconds:.1f} s; transformers, {cache} cache: "
                f"{peer_seconds:.1f} s",
                flush=True,
            )
            tokens = sum(length for _, length in work)
            results[f"{prefix}tokens_per_second"] = tokens / seconds
            results[f"{prefix}transformers_tokens_per_second"] = tokens / peer_seconds
            results[f"{prefix}share_of_limit"] = (
                least_seconds(model, work, flops, bandwidth) / seconds
            )
            results[f"{prefix}ratio"] = peer_seconds / seconds
        workload.report({"transformers_cache": cache, **results}, args.json)


if __name__ == "__main__":
    with one_line_errors():
        main()
