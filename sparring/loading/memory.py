"""The memory plan: how large a KV cache, and how many tokens in a micro-batch, fit in what is free.

    weights + optimisers + CUDA graphs + slots + the cache + tokens × one token + logits  ≤  free

The cache stays allocated through the update, so room for the update is set aside first. The fast
engine's slots share a paged cache. In the plain one, each has a whole context.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace

import torch

from model import Config, Model
from sparring.fast.cpu import worth_speeding_up
from sparring.fast.decode import BLOCK, blocks_for, cache_bytes, cache_dtype
from sparring.fast.graphs import row_buckets, span_buckets
from sparring.fast.scoring import HEAD_CHUNK
from sparring.fast.speculation import slots_with_riders
from sparring.loading.flags import Flags
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.hardware import GIB

# Slots and tokens past which a larger batch buys little.
ENOUGH = {"cpu": (64, 2048), "mps": (64, 2048), "cuda": (256, 8192)}
USUAL_ROW = 512  # tokens; there is no use in more slots than the cache has such rows for
FEWEST_SLOTS = 4  # on a GPU; with fewer, a night's run would take days
HEADROOM = 0.92  # the allocator's fragments and library workspaces get the rest
# A micro-batch's tokens × the weights' bytes, below which a GPU waits for Python to launch kernels.
BUSY = 5e12
# bench.counts gives a layer's kernels. NVIDIA's CCCL allows 10 kB for each; that is not measured.
GRAPH_BYTES_A_LAYER = 35 * 10_000
DRAWS = 3  # ways to sample: in training, in evaluation and at start-up. Each graph is like a layer.
NCCL_BYTES = GIB // 2  # its buffers and its kernels, on each of several GPUs; not measured


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    weights: int
    training: int  # fp32 adapters, their gradients and Adam moments, the reference
    slot: int  # with a whole context in the cache
    token: int  # what one token of a micro-batch keeps alive at the backward pass's peak
    logits: int
    graphs: int = 0  # all the CUDA graphs of one bucket of rows
    cached: int = 0  # one token in the paged cache, if there is one
    opening: int = 0  # held only until ranks share out the optimiser, so in the update's room

    def total(self, slots: int, tokens: int) -> int:
        fixed = self.weights + self.training
        update = max(self.logits + tokens * self.token, self.opening)
        return fixed + self.all_graphs(slots) + slots * self.slot + update

    def all_graphs(self, slots: int) -> int:
        return self.graphs * len(row_buckets(slots_with_riders(slots, "cuda")))


SizesIf = Callable[[bool], Sizes]  # layers are recomputed, or not


@dataclass(frozen=True)
class Plan:
    slots: int
    tokens: int  # in a micro-batch
    cache_tokens: int = 0  # in the paged cache, if there is one
    recompute: bool = False


def has_flash(dtype: torch.dtype, device: torch.device) -> bool:
    """FlashAttention takes 16 bits, on Ampere or later. Some builds, such as Windows', lack it."""
    if dtype.itemsize != 2:
        return False
    if not torch.cuda.is_available():  # a plan for another machine, which is taken to have it
        return True
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def training_bytes(model: Model, learners: int, has_reference: bool) -> tuple[int, int]:
    """What a rank holds for these learners while they train, and when they have just been made."""
    size = model.dtype.itemsize
    tensors = [weight[part].numel() for weight, part in model.trained.values()]
    trained = owned = sum(tensors)
    live_gradients = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if not model.rank:
        live_gradients += 2 * model.config.vocab * model.config.hidden  # a chunk's, and their sum
        shares = Counter[int]()  # see sparring/run/shards.py
        for owner, numbers in zip(ranks.owners(tensors), tensors, strict=True):
            shares[owner] += numbers
        owned = max(shares.values())

    whole = trained * (4 + size * has_reference)  # the fp32 gradient, and the reference's copy
    share = 12 * owned  # in fp32: the weight itself, and Adam's two moments
    set_aside = (learners - 1) * size * (trained - owned)  # what a waiting rival has borrowed
    training = learners * (whole + share) + set_aside + size * live_gradients
    return training, learners * (whole + 4 * trained)


def measure(
    c: Config, dtype: torch.dtype, flags: Flags, learners: int, context: int, is_paged: bool = True
) -> Sizes:
    size = dtype.itemsize
    device = torch.device(flags.device)
    width = c.heads * c.head_dim
    model = Model(c, torch.device("meta"), dtype, flags.lora_rank)  # shapes, with no memory
    packed = 4 if is_paged and worth_speeding_up(model, device) else 0  # two 16-bit copies
    training, at_opening = training_bytes(model, learners, has_reference=flags.kl > 0)
    opening = max(at_opening - training, 0)
    if device.type == "cuda" and ranks.count() > 1:
        training += NCCL_BYTES

    # What a layer saves for its backward pass: norms and residuals, attention, and the MLP's three.
    residual = c.hidden * (4 if dtype == torch.float16 else size)  # see Model.forward
    layer = 4 * residual + size * (6 * width + 4 * c.mlp) + 8 * (c.hidden + width)
    token = c.layers * (residual if flags.checkpointing else layer) + 2 * layer
    logits = c.vocab * 4 * 5  # with the copies that log_softmax and its backward pass make
    if flags.engine == "plain":
        token += logits  # it makes them all at once

    cache = cache_bytes(c, cache_dtype(device, dtype))
    slot = (context + 16) * (cache + 16) + 18 * c.vocab  # with its stops, and a step's logits
    if not is_paged:  # a whole batch reads its prompts at once, under a mask
        slot += context * (layer + size * context)
    elif device.type == "cuda" and not has_flash(dtype, device):
        slot += context * cache // c.layers  # the fallback copies a layer's keys and values
    graphs = 0
    if is_paged and flags.graphs and device.type == "cuda":
        graphs = (len(span_buckets(context)) * c.layers + DRAWS) * GRAPH_BYTES_A_LAYER
    weights = (size + packed) * sum(weight.numel() for weight in model.parameters())
    cached = cache if is_paged else 0
    return Sizes(weights, training, slot, token, HEAD_CHUNK * logits, graphs, cached, opening)


def together(models: Sequence[Sizes]) -> Sizes:
    """Each model keeps its weights and its cache; only one updates at a time."""
    sums = Sizes(*map(sum, zip(*map(astuple, models), strict=True)))
    if not all(model.cached for model in models):
        sums = replace(sums, cached=0)
    return replace(sums, token=max(m.token for m in models), logits=max(m.logits for m in models))


def plan(
    sizes: SizesIf, flags: Flags, free: float, context: int, replies: int, device: str
) -> Plan:
    """For a step of up to `replies` at once."""
    replies = flags.slots or replies
    needs = (flags, free, context, replies, device)
    with suppress(UserError):  # recomputing is a third of the update, so first try without
        planned = fitted(sizes(False), *needs)
        room = planned.cache_tokens or planned.slots * context // 2
        is_small = planned.tokens < min(BUSY / sizes(False).weights, ENOUGH[device][1])
        is_starved = is_small and device == "cuda" and not flags.micro_batch_tokens
        if room >= min(replies, 64) * context // 2 and not is_starved:  # 64 replies, half full
            return planned
    return replace(fitted(sizes(True), *needs), recompute=flags.checkpointing)


def fitted(
    sizes: Sizes, flags: Flags, free: float, context: int, replies: int, device: str
) -> Plan:
    room = HEADROOM * free
    enough_slots, enough_tokens = ENOUGH[device]
    least_tokens = max(flags.micro_batch_tokens, context)  # a turn is never split
    spare = room - sizes.total(1, least_tokens)
    # Slots buy more speed than tokens do, so tokens take a quarter of the spare room at most.
    affordable = min(enough_tokens, int(spare / 4 / sizes.token))
    tokens = flags.micro_batch_tokens or max(context, affordable)

    def cache_with(slots: int) -> int:
        """The tokens that the cache has room for, up to what the slots can use."""
        left = room - sizes.total(slots, max(tokens, context))
        whole = blocks_for(context) * BLOCK
        if not sizes.cached:
            return slots * whole if left >= 0 else 0
        return min(slots * (context + 16) + int(left // sizes.cached) - 3 * BLOCK, slots * whole)

    slots = flags.slots or min(enough_slots, replies)
    fewest = flags.slots or min(FEWEST_SLOTS if device == "cuda" else 1, slots)
    row = min(context, BLOCK if flags.slots else USUAL_ROW)
    while slots >= fewest and spare >= 0:
        if slots == 1 or cache_with(slots) >= max(slots * row, context):
            return Plan(slots, tokens, max(cache_with(slots), context) if sizes.cached else 0)
        slots -= 1
    raise UserError(refusal(sizes, flags, free, fewest, least_tokens))


def refusal(sizes: Sizes, flags: Flags, free: float, slots: int, tokens: int) -> str:
    room = HEADROOM * free
    fixes = []
    if flags.lora_rank == 0:
        fixes.append("--lora-rank 16")
        # However many they are, each holds the weights and both of their gradients.
        if flags.device.startswith("cuda") and 4 * sizes.weights < room:
            fixes.append("more GPUs under torchrun, which share out the optimiser")
    if sizes.total(0, 0) < room:  # the model fits, and its batches do not
        if flags.slots > 1:
            fixes.append("a lower --slots")
        if flags.micro_batch_tokens:
            fixes.append("a lower --micro-batch-tokens")
        if not flags.checkpointing:
            fixes.append("--checkpointing")
        if flags.engine == "plain" and flags.device != "mps":
            fixes.append("--engine fast")
        fitting = int((room - sizes.total(0, 0)) / (slots * sizes.slot / tokens + sizes.token))
        budgets = "--think-tokens, --work-tokens or --context-tokens"
        fixes.append(f"lower {budgets}, for a context of {fitting} at most")
    if flags.dtype == "float32":
        fixes.append("--dtype auto")
    fixes.append("a smaller --model")
    needed = f"{sizes.total(slots, tokens) / HEADROOM / GIB:.1f} GiB"
    return f"this run needs {needed} and {free / GIB:.1f} GiB is free. Use {'; or '.join(fixes)}."


def describe(sizes: Sizes, free: float, context: int, planned: Plan) -> str:
    slots, tokens, cache_tokens, _ = astuple(planned)
    cache = slots * sizes.slot + (cache_tokens - slots * (context + 16)) * sizes.cached
    shared = f" for {cache_tokens:,} tokens" if cache_tokens else ""
    update = sizes.logits + max(tokens, context) * sizes.token
    graphs = f"CUDA graphs {sizes.all_graphs(slots) / GIB:.1f}, " if sizes.graphs else ""
    return (
        f"Memory plan, of {free / GIB:.1f} GiB: weights {sizes.weights / GIB:.1f}, "
        f"optimiser {sizes.training / GIB:.1f}, "
        f"cache {cache / GIB:.1f}{shared} (--slots {slots} --context-tokens {context}), "
        f"{graphs}update {update / GIB:.1f} (--micro-batch-tokens {tokens})"
    )
