"""Our sampler against a peer, with the same shape, precision, threads, rows and lengths.

Reply lengths are seeded, and only tokens that were asked for count. Neither side knows the lengths
ahead, as in RL. The work is timed with every prompt distinct, and again in groups of eight.
With --data, real weights answer real questions instead: see questions.py.
"""

import argparse
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch

from bench import llama_cpp, peers, questions, race, workload
from bench.race import Figures, Side, Worker
from bench.workload import GROUP, Job, jobs, timed
from model import Config
from sparring.fast.decode import weights_in
from sparring.loading.weights import read_config
from sparring.system.errors import UserError, one_line_errors


@contextmanager
def our_side(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    context = 2 * args.longest
    cache_tokens = args.rows * context
    sampler = workload.our_sampler(args, folder, args.rows, context, cache_tokens=cache_tokens)

    def write(work: Sequence[Job]) -> None:
        workload.generate(sampler, work)

    # A run compiles only once, and a step reuses its graphs, so a GPU first does such work untimed.
    on_gpu = args.device != "cpu"
    write(jobs(args.prompts, 1, -1, args.longest) if on_gpu else [([300], 4)] * args.rows)
    yield write


PEERS: dict[str, Side] = {
    "transformers": peers.plain,
    "compiled": peers.compiled,
    "continuous": peers.continuous,
    "llama.cpp": llama_cpp.server,
    "whole": partial(workload.with_every_trick, our_side),  # to race against --without
}


def hardware_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s of a large product, and bytes/s of a long read: the best of five tries each."""
    n = 8192 if device.type == "cuda" else 2048
    square = torch.randn(n, n, device=device, dtype=dtype)
    long = torch.ones(2**27, device=device)
    product = min(timed(lambda: square @ square.T, device) for _ in range(5))
    return 2 * n**3 / product, long.nbytes / min(timed(long.sum, device) for _ in range(5))


def least_seconds(
    c: Config, work: Sequence[Job], flops: float, bandwidth: float, rows: int
) -> float:
    """If every step were full, and bound only by arithmetic or by reading 16-bit numbers."""
    weights = weights_in(c)
    body = weights - c.vocab * c.hidden
    prefilled = sum(map(len, {tuple(prompt) for prompt, _ in work}))
    written = sum(length for _, length in work)
    attended = sum(length * (len(prompt) + length / 2) for prompt, length in work)
    arithmetic = 2 * weights * written + 4 * c.layers * c.heads * c.head_dim * attended
    reading = 2 * (weights * written / rows + 2 * c.layers * c.kv_heads * c.head_dim * attended)
    return 2 * body * prefilled / flops + max(arithmetic / flops, reading / bandwidth)


def against_peer(args: argparse.Namespace, folder: Path) -> Figures:
    rates = hardware_rates(*workload.hardware(args))
    results = {"gflops": rates[0] / 1e9, "gb_per_second": rates[1] / 1e9}
    sides: dict[str, Side] = {"ours": our_side}
    if args.peer != "none":
        sides[args.peer] = PEERS[args.peer]
    seeds = range(args.seed, args.seed + args.rounds)
    with race.started(sides, args, folder) as run:
        for prefix, group in (("", 1), ("groups/", GROUP)):
            print(f"Groups of {group}")
            # No prompt comes twice, or a peer that keeps its cache would skip the prefill.
            works = [jobs(args.prompts, group, GROUP * s + group, args.longest) for s in seeds]
            own, *others = run(works)
            for work, *figures in zip(works, own, *others, strict=True):
                least = least_seconds(read_config(folder), work, *rates, args.rows)
                for each in figures:
                    each["speed"] = sum(length for _, length in work) / each["seconds"]
                    each["share"] = least / each["seconds"]
            results[f"{prefix}tokens_per_second"] = median(each["speed"] for each in own)
            results[f"{prefix}share_of_limit"] = median(each["share"] for each in own)
            for theirs in others:
                speed = median(each["speed"] for each in theirs)
                results[f"{prefix}{args.peer}_tokens_per_second"] = speed
                results |= {prefix + name: x for name, x in race.ratios(theirs, own).items()}
    return results


def refuse_missing(peer: str) -> None:
    if peer == "lookup":
        raise UserError("--peer lookup guesses from real text. Add --data.")
    if peer == "llama.cpp" and not (shutil.which("llama-server") and find_spec("gguf")):
        fix = "Run `conda install -c conda-forge llama.cpp` and `pip install gguf`"
        raise UserError(f"--peer llama.cpp needs llama-server on the PATH, and gguf. {fix}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = workload.parser(__doc__)
    parser.add_argument("--peer", choices=[*PEERS, "lookup", "none"], default="transformers")
    meaning = "questions for --model's own weights; then --prompts is --rows, and --longest 320"
    parser.add_argument("--data", help=meaning)
    for column in ("question", "answer"):
        parser.add_argument(f"--{column}-column", default="", help="of --data, as for a trainer")
    workload.add_sizes(
        parser,
        prompts=(32, 128, "in a round"),
        rows=(16, 64, "replies in flight"),
        longest=(64, 256, "tokens in the longest reply"),
    )
    args = workload.parse(parser, argv)
    if args.data:
        parser.set_defaults(prompts=args.rows, longest=320)
        workload.report(questions.against_peer(workload.parse(parser, argv)), args.json)
        return
    refuse_missing(args.peer)
    with workload.model_folder(args) as folder:
        workload.report(against_peer(args, folder), args.json)


if __name__ == "__main__":
    with one_line_errors():
        main()
