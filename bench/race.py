"""Two sides take turns at the same work, so that a machine whose speed drifts slows both alike.

Each lives in a process of its own. Its peak memory is then its own, and neither can disturb the
other's CUDA graphs.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench.workload import hardware, now
from sparring.system.hardware import GIB, peak_memory

Figures = dict[str, Any]
Worker = Callable[[Any], Figures | None]  # does one round's work; its figures may replace `seconds`
Side = Callable[[argparse.Namespace, Path], AbstractContextManager[Worker]]

# Those of a side's own process.
STACK = ExitStack()
WORKERS: list[tuple[Worker, torch.device]] = []


def enter(side: Side, args: argparse.Namespace, folder: Path) -> None:
    WORKERS.append((STACK.enter_context(side(args, folder)), hardware(args)[0]))


def leave() -> None:
    STACK.close()


def run(work: object) -> Figures:
    [(worker, device)] = WORKERS
    start = now(device)
    figures = worker(work) or {}
    return {"seconds": now(device) - start, "peak_gib": peak_memory(device) / GIB} | figures


@contextmanager
def started(
    sides: Mapping[str, Side], args: argparse.Namespace, folder: Path
) -> Iterator[Callable[[Sequence[Any]], list[list[Figures]]]]:
    """Gives a function from each round's work to each side's figures in every round."""
    with ExitStack() as stack:
        processes = {}
        for name, side in sides.items():
            process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            stack.callback(process.submit, leave)
            process.submit(enter, side, args, folder).result()
            processes[name] = process

        def race(works: Sequence[Any]) -> list[list[Figures]]:
            results: dict[str, list[Figures]] = {name: [] for name in sides}
            for number, work in enumerate(works, start=1):
                for name, process in processes.items():
                    results[name].append(process.submit(run, work).result())
                times = (f"{name} {own[-1]['seconds']:.2f} s" for name, own in results.items())
                print(f"round {number}: {', '.join(times)}", flush=True)
            return list(results.values())

        yield race


def medians(rounds: Sequence[Figures], prefix: str = "") -> Figures:
    return {prefix + name: median(figures[name] for figures in rounds) for name in rounds[0]}


def ratios(tops: Sequence[Figures], bottoms: Sequence[Figures], of: str = "seconds") -> Figures:
    """The median of the rounds' ratios, and their range."""
    each = [top[of] / bottom[of] for top, bottom in zip(tops, bottoms, strict=True)]
    return {"ratio": median(each), "ratio_least": min(each), "ratio_most": max(each)}
