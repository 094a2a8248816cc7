"""The memory plan: how large a KV cache, and how many tokens in a micro-batch, fit in what is free.

    weights + optimisers + CUDA graphs + slots + the cache + tokens × one token + logits  ≤  free

The cache stays allocated through the update, so room for the update is set aside first. `plan`
gives every slot a whole context, as other model families need. In `paged_plan` they share a cache.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import torch

from decode import BLOCK, blocks_for, cache_dtype
from engine.cpu import worth_speeding_up
from engine.graphs import row_buckets, span_buckets
from engine.logprobs import HEAD_CHUNK
from flags import Flags
from machinery.errors import UserError
from machinery.hardware import GIB
from model import Config, Model

# Slots and tokens past which a larger batch buys little.
ENOUGH = {"cpu": (64, 2048), "cuda": (256, 8192)}
USUAL_ROW = 512  # tokens; there is no use in more slots than the cache has such rows for
HEADROOM = 0.92  # the allocator's fragments and library workspaces get the rest
# About 35 kernels, at the 10 kB a kernel that NVIDIA's CCCL allows; not measured.
GRAPH_BYTES_A_LAYER = 35 * 10_000


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    weights: int
    training: int  # fp32 adapters, their gradients and Adam moments, the reference
    slot: int
    token: int  # what one token of a micro-batch keeps alive at the backward pass's peak
    logits: int
    graphs: int = 0  # the CUDA graphs of one batch size
    cached: int = 0  # one token in the paged cache; `slot` has a context's worth of these
    pair: int = 0  # engine/pairs.py holds both rivals' adapters for sampling

    def all_graphs(self, slots: int) -> int:
        return self.graphs * len(row_buckets(slots))

    def total(self, slots: int, tokens: int) -> int:
        fixed = self.weights + self.pair + self.training + self.logits
        return fixed + self.all_graphs(slots) + slots * self.slot + tokens * self.token


@dataclass(frozen=True)
class Plan:
    slots: int
    tokens: int  # in a micro-batch
    cache_tokens: int


def cache_bytes(c: Config, dtype: torch.dtype) -> int:
    """One token's keys and values."""
    return c.layers * 2 * c.kv_heads * c.head_dim * dtype.itemsize


def measure(c: Config, dtype: torch.dtype, flags: Flags, learners: int, context: int) -> Sizes:
    size = dtype.itemsize
    # Shapes with no memory behind them.
    model = Model(c, torch.device("meta"), dtype, flags.lora_rank)
    packed = 4 if worth_speeding_up(model, torch.device(flags.device)) else 0  # two 16-bit copies
    trained = sum(weight[part].numel() for weight, part in model.trained.values())
    working_gradients = sum(p.numel() for p in model.parameters() if p.requires_grad)
    # One a chunk, and their running sum.
    head_gradient = 0 if flags.lora_rank else 2 * c.vocab * c.hidden

    # What one layer saves for its backward pass: norms and residuals, attention, the MLP's gate, up
    # and product.
    layer = size * (4 * c.hidden + 6 * c.heads * c.head_dim + 4 * c.mlp) + 8 * (
        c.hidden + c.heads * c.head_dim
    )
    kept = c.layers * (size * c.hidden if flags.checkpointing else layer)
    cache = cache_bytes(c, cache_dtype(torch.device(flags.device), dtype))
    graphed = flags.graphs and flags.device != "cpu"
    # Training and evaluation sample in different ways.
    graphs = 2 * len(span_buckets(context)) if graphed else 0
    return Sizes(
        graphs=graphs * c.layers * GRAPH_BYTES_A_LAYER,
        weights=(size + packed) * sum(p.numel() for p in model.parameters()),
        training=learners * trained * (16 + size * bool(flags.kl))
        + size * (working_gradients + head_gradient),
        # cache; stops and bans; a step's logits.
        slot=(context + 16) * (cache + 16) + 2 * c.vocab + 16 * c.vocab,
        cached=cache,
        pair=2 * size * working_gradients if learners == 2 and flags.lora_rank else 0,
        token=kept + 2 * layer,
        # The logits, and the copies that log_softmax and its backward pass make.
        logits=HEAD_CHUNK * c.vocab * 4 * 5,
    )


def together(models: Sequence[Sizes]) -> Sizes:
    """Each model keeps its weights and its cache; only one updates at a time."""
    sums = Sizes(*map(sum, zip(*map(astuple, models), strict=True)))
    return replace(sums, token=max(m.token for m in models), logits=max(m.logits for m in models))


def plan(
    sizes: Sizes, flags: Flags, free: float, context: int, replies: int, device: str
) -> tuple[int, int]:
    """Slots and micro-batch tokens, for a step that writes up to `replies` replies at once."""
    room = HEADROOM * free
    # A turn is never split.
    least_slots, least_tokens = flags.slots or 1, max(flags.micro_batch_tokens, context)
    if sizes.total(least_slots, least_tokens) > room:
        raise UserError(refusal(sizes, flags, free, least_slots, least_tokens))
    # Slots buy more speed than tokens do, so tokens take a quarter of the spare room at most.
    enough_slots, enough_tokens = ENOUGH[device]
    spare = room - sizes.total(least_slots, least_tokens)
    tokens = flags.micro_batch_tokens or max(
        context, min(enough_tokens, int(spare / 4 / sizes.token))
    )
    slots = min(enough_slots, replies)
    while slots > 1 and sizes.total(slots, max(tokens, context)) > room:
        slots -= 1
    return flags.slots or slots, tokens


def paged_plan(
    sizes: Sizes, flags: Flags, free: float, context: int, replies: int, device: str
) -> Plan:
    """The update gets what `plan` gives it. The cache gets the rest, up to what it can use."""
    _, tokens = plan(sizes, replace(flags, slots=1), free, context, replies, device)

    def cache_with(slots: int) -> int:
        left = HEADROOM * free - sizes.total(slots, max(tokens, context))
        fitting = slots * (context + 16) + int(left // sizes.cached) - 3 * BLOCK  # spare blocks
        return min(fitting, slots * blocks_for(context) * BLOCK)

    slots = flags.slots or min(ENOUGH[device][0], replies)
    usual_row = min(context, USUAL_ROW)
    while not flags.slots and slots > 1 and cache_with(slots) < max(slots * usual_row, context):
        slots -= 1
    if slots > 1 and cache_with(slots) < max(slots * BLOCK, context):
        raise UserError(refusal(sizes, flags, free, slots, max(tokens, context)))
    return Plan(slots, tokens, max(cache_with(slots), context))


def has_enough_cache(planned: Plan, context: int, replies: int) -> bool:
    """For a usual batch of 64 replies, each of which fills half of its context."""
    return planned.cache_tokens >= min(replies, 64) * context / 2


def refusal(sizes: Sizes, flags: Flags, free: float, slots: int, tokens: int) -> str:
    room, fixes = HEADROOM * free, []
    if flags.lora_rank == 0:
        fixes.append("--lora-rank 16")
    if sizes.total(0, 0) < room:  # the model fits, and its batches do not
        fixes += ["a lower --slots"] * (slots > 1)
        fixes += ["a lower --micro-batch-tokens"] * bool(flags.micro_batch_tokens)
        fixes += ["--checkpointing"] * (not flags.checkpointing)
        fitting = int((room - sizes.total(0, 0)) / (sizes.slot / tokens + sizes.token))
        fixes.append(
            f"lower --think-tokens, --work-tokens or --context-tokens, for a context of {fitting} "
            "at most"
        )
    fixes += ["--dtype bfloat16"] * (flags.dtype == "float32") + ["a smaller --model"]
    needed = sizes.total(slots, tokens) / HEADROOM
    return (
        f"this run needs {needed / GIB:.1f} GiB and {free / GIB:.1f} GiB is free. Use "
        + "; or ".join(fixes)
        + "."
    )


def describe(
    sizes: Sizes, free: float, slots: int, context: int, tokens: int, cache_tokens: int = 0
) -> str:
    cache, shared = slots * sizes.slot, ""
    if cache_tokens:
        cache += (cache_tokens - slots * (context + 16)) * sizes.cached
        shared = f" for {cache_tokens:,} tokens"
    update = sizes.logits + max(tokens, context) * sizes.token
    graphs = f"CUDA graphs {sizes.all_graphs(slots) / GIB:.1f}, " if sizes.graphs else ""
    return (
        f"Memory plan, of {free / GIB:.1f} GiB: weights {(sizes.weights + sizes.pair) / GIB:.1f}, "
        f"optimiser {sizes.training / GIB:.1f}, "
        f"cache {cache / GIB:.1f}{shared} (--slots {slots} --context-tokens {context}), "
        f"{graphs}update {update / GIB:.1f} (--micro-batch-tokens {tokens})"
    )
