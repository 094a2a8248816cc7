"""CUDA graphs: record the decode step's kernels once, then replay them with one launch.

A step is hundreds of small kernels, and launching them from Python takes longer than running them.
A graph freezes shapes and addresses but sees new values, so it stays right as long as everything
changes in place: weights (Model.use), requests and random numbers (PagedCache). The rows are
rounded up to buckets, with one graph for each, recorded when it is first needed. The draw is a
small graph of its own, so training and evaluation, which draw differently, share the large ones.

The Triton kernel reads the rows' lengths on the device. Only where the masked attention stands in
for it does the span have buckets too. The graphs last as long as the cache: see cache_memory.py.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from sampler import Sampling
from sparring.fast.cache_memory import BLOCK
from sparring.fast.decode import PagedCache, masked_attention
from sparring.system import ranks
from sparring.system.errors import first_line

Step = Callable[[int, int, Sampling], None]
Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]


def buckets(least: int, most: int) -> list[int]:
    """The sizes that get a graph.

    >>> buckets(4, 50)
    [4, 6, 8, 12, 16, 24, 32, 48, 50]
    """
    sizes = [(factor * least << power) // 2 for power in range(20) for factor in (2, 3)]
    return [size for size in sizes if size < most] + [most]


def row_buckets(slots: int) -> list[int]:
    return buckets(4, slots)


def span_buckets(context: int, is_masked: bool) -> list[int]:
    return buckets(2 * BLOCK, context) if is_masked else [context]


class CudaCapture:
    """Records graphs. A step leaves nothing behind, so they can all share one pool of memory."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()  # always this one, as each keeps a workspace for cuBLAS
        self.alive: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __call__(self, step: Callable[[], None]) -> Replay:
        if not self.alive:  # a pool ends with its last graph
            self.pool = torch.cuda.graph_pool_handle()
        self.stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        # A failed recording does not switch back to the default stream; this does.
        with torch.cuda.stream(self.stream):
            step()  # libraries set themselves up on their first call, which must not be recorded
            mode = "thread_local"  # NCCL's watchdog thread may call CUDA while we record
            with torch.cuda.graph(
                graph, pool=self.pool, stream=self.stream, capture_error_mode=mode
            ):
                step()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.alive.add(graph)
        return graph.replay


class GraphedStep:
    """The step, replayed. If a graph cannot be recorded or is wrong, it calls the plain step."""

    def __init__(self, kv_cache: PagedCache, capture: Capture):
        self.kv_cache, self.capture = kv_cache, capture
        # The forward passes by (rows, span), and the draws by (rows, sampling).
        self.graphs = kv_cache.memory.graphs
        self.rows = row_buckets(kv_cache.count)
        self.spans = span_buckets(kv_cache.context, kv_cache.kernel is masked_attention)
        self.enabled = True
        with torch.inference_mode(), kv_cache.memory.in_use():
            self.check()

    def __call__(self, rows: int, span: int, sampling: Sampling) -> None:
        more_rows, longer = self.rounded_up(rows, span)
        self.record_missing(more_rows, longer, sampling)
        if self.enabled:
            self.graphs[more_rows, longer]()
            self.graphs[more_rows, sampling]()
        else:
            self.kv_cache.step(rows, span, sampling)

    def rounded_up(self, rows: int, span: int) -> tuple[int, int]:
        return self.rows[bisect_left(self.rows, rows)], self.spans[bisect_left(self.spans, span)]

    def record_missing(self, rows: int, span: int, sampling: Sampling) -> None:
        if self.enabled and (rows, span) not in self.graphs:
            self.record((rows, span), partial(self.kv_cache.forward, rows, span))
        if self.enabled and (rows, sampling) not in self.graphs:
            self.record((rows, sampling), partial(self.kv_cache.sample, rows, sampling))

    def record(self, key: tuple[int, int | Sampling], work: Callable[[], None]) -> None:
        limit = self.kv_cache.limit.clone()
        # With no row live, the warm-up changes nothing that will be read.
        self.kv_cache.limit.zero_()
        try:
            self.graphs[key] = self.capture(work)
        except RuntimeError as error:
            self.give_up(f"recording failed ({first_line(error)})")
        self.kv_cache.limit.copy_(limit)

    def check(self) -> None:
        """One replay against the plain step, on other ids than the graph was recorded with."""
        kv_cache = self.kv_cache
        key = (*self.rounded_up(1, 2), Sampling())
        self.record_missing(*key)

        def outcome(step: Step) -> tuple[Tensor, Tensor]:
            blocks = kv_cache.range[: kv_cache.count, None] % kv_cache.memory.blocks
            kv_cache.tables[:], kv_cache.ids[:] = blocks, (blocks + 1) % kv_cache.model.vocab
            kv_cache.logprobs[:], kv_cache.uniforms[:] = 0, 0.5
            kv_cache.length[:], kv_cache.given[:], kv_cache.limit[:] = 1, 1, 2  # one token to write
            step(*key)
            ids_and_lengths = torch.cat([kv_cache.ids[:, 1:2], kv_cache.length], dim=1)
            return ids_and_lengths, kv_cache.logprobs[:, 1].clone()

        (ids, logprobs), (plain_ids, plain_logprobs) = outcome(self), outcome(kv_cache.step)
        if not torch.equal(ids, plain_ids) or not logprobs.allclose(plain_logprobs, atol=1e-3):
            self.give_up("a replay differs from the plain step")

    def give_up(self, reason: str) -> None:
        ranks.say(f"warning: CUDA graphs: {reason}. Going on more slowly, as with --no-graphs.")
        self.enabled = False
        self.graphs.clear()
