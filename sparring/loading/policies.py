"""From base models to policies: plan the memory, pick the engine, and load the adapters."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from model import Model
from reply import Policy
from sampler import Sampler
from sparring.fast.decode import cache_bytes
from sparring.fast.scheduler import FastSampler
from sparring.fast.scoring import SharingSampler
from sparring.loading import families, memory
from sparring.loading.adapter_files import load_adapter
from sparring.loading.other_model import OtherCache
from sparring.loading.rooms import game_room
from sparring.loading.spec import ModelSpec
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.hardware import GIB, dtype_name, free_memory

LONG_PROMPT = 2048  # tokens


def load_policies(
    adapters: Mapping[str, ModelSpec],
    context: int,
    replies: int,
    noise: float = 0,
    latents: int = 0,
) -> list[Policy]:
    """A policy for each named adapter, on its base. The second starts `noise` away from the first.

    A step has up to `replies` in flight, and keeps up to `latents` for latent exchange.
    """
    learners_on = Counter(adapters.values())
    first = next(iter(learners_on))
    flags, device = first.flags, first.device

    free = min(ranks.all_gather(free_memory(device, flags.memory_gb)))
    if latents:
        free -= room_for_latents(first, latents)

    sizes = sizes_of(adapters, context)
    own_replies = math.ceil(replies / ranks.count())
    plan = memory.plan(sizes, flags, free, context, own_replies, device.type)
    models = " and ".join(spec.flags.model for spec in learners_on)
    ranks.say(f"{models} on {device.type} in {dtype_name(first.dtype)}")
    ranks.say(memory.describe(sizes(plan.recompute), free, context, plan))

    samplers = {spec: engine_for(spec, plan, context) for spec in learners_on}
    policies = []
    for index, (name, spec) in enumerate(adapters.items()):
        model = samplers[spec].model
        model.add_adapter(name, flags.seed * len(adapters) + index, noise * index)
        if folder := spec.adapter_folder(name):
            # A rival that has no adapter of its own there starts near the other's, by its noise.
            load_adapter(model, name, folder, keep_noise=name not in spec.adapters)
        policies.append(spec.policy(samplers[spec], name))
    return policies


def sizes_of(adapters: Mapping[str, ModelSpec], context: int) -> memory.SizesIf:
    learners_on = Counter(adapters.values())

    def sizes(recompute: bool) -> memory.Sizes:
        return memory.together([s.sizes(n, context, recompute) for s, n in learners_on.items()])

    return sizes


def fits_in_memory(adapters: Mapping[str, ModelSpec]) -> bool:
    """Asked before the prompts are known, so it allows for a long one."""
    first = next(iter(adapters.values()))
    context = min(2 * first.reply_tokens + LONG_PROMPT, first.config.max_positions)
    free = free_memory(first.device, first.flags.memory_gb)
    sizes = sizes_of(adapters, context)
    try:
        memory.plan(sizes, first.flags, free, context, memory.FEWEST_SLOTS, first.device.type)
    except UserError:
        return False
    return True


def engine_for(spec: ModelSpec, plan: memory.Plan, context: int) -> Sampler:
    """Fetch and load the weights, and put a sampler around them."""
    flags = spec.flags
    model = spec.load()
    sizes = (plan.slots, context, plan.tokens)
    if flags.engine == "plain":
        sampler = Sampler(model, *sizes)
    elif isinstance(model, Model):
        sampler = FastSampler(model, *sizes, flags.graphs, flags.compile, plan.cache_tokens)
    else:
        sampler = SharingSampler(model, *sizes)
    if not isinstance(model, Model):
        ranks.say(f"{flags.model} runs through transformers' own classes, which is slower.")
        sampler.new_cache = OtherCache
        families.refuse_disagreement(sampler)
    sampler.recompute = plan.recompute
    return sampler


def room_for_latents(spec: ModelSpec, count: int) -> int:
    """Latents are kept in the host's memory. Returns the bytes that they take from the device's."""
    lacking = {
        f"Qwen3, Qwen2 or Llama, which {spec.flags.model} is not": not spec.native,
        "--engine fast": spec.flags.engine == "plain",
        "one GPU, as latents are too large to send to all": ranks.count() > 1,
    }
    for need, is_lacking in lacking.items():
        if is_lacking:
            raise UserError(f"latent exchange needs {need}. Change that, or use --exchange text.")
    size = count * cache_bytes(spec.config, spec.dtype)
    free = free_memory(torch.device("cpu"), 0)
    if size > memory.HEADROOM * free:
        cause = f"a step's latents take up to {size / GIB:.1f} of the host's {free / GIB:.1f} GiB"
        raise UserError(f"{cause}. Lower --work-tokens or --problems.")
    if size > GIB / 10:
        ranks.say(f"Latents take up to {size / GIB:.1f} GiB of the host's memory.")
    return size if spec.device.type == "cpu" else 0


def load_player(
    spec: ModelSpec, games: Sequence[str], growing_chat: bool, replies: int, name: str, view: str
) -> Policy:
    """A policy with room for these games."""
    tokens, turns = game_room(spec, games, view)
    context = spec.context(tokens, "a game's prompt", turns if growing_chat else 1)
    [policy] = load_policies({name: spec}, context, replies)
    return replace(policy, growing_chat=growing_chat, view=view)
