"""A kernel is used only after it has given the plain code's result on this machine."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from model import Config, Model
from sampler import sample_tokens
from sparring.fast.cache_memory import BLOCK
from sparring.fast.decode import Attention, Draw, Kernel, PagedCache, masked_attention
from sparring.fast.draw import compiled_draw, draws_alike
from sparring.fast.graphs import CudaCapture, GraphedStep, Step
from sparring.fast.prefixes import PrefixTree, attend_in_rows, pack
from sparring.fast.sparse import sparse_attention
from sparring.fast.varlen import attend_varlen, has_flash
from sparring.system import ranks
from sparring.system.errors import first_line

TreeAttention = Callable[[PrefixTree, Tensor, Tensor, Tensor], Tensor]


def fastest_step(kv_cache: PagedCache, graphs: bool, compiles: bool) -> Step:
    model = kv_cache.model
    on_card = kv_cache.memory.on_card
    kv_cache.kernel = decode_kernel(model.config, model.device, model.dtype, on_card)
    kv_cache.draw = fastest_draw(model) if compiles else sample_tokens
    if graphs and model.device.type == "cuda":
        return GraphedStep(kv_cache, CudaCapture())
    return kv_cache.step


def fastest_draw(model: Model) -> Draw:
    draw = compiled_draw()
    if draws_alike(draw, model):
        return draw
    ranks.say_once("Drawing is slower, as the fast way differs from sampler.sample_tokens.")
    return sample_tokens


def triton_attention(kv_cache: PagedCache, length: Tensor, span: int) -> Attention:
    from sparring.fast.paged import paged_attention  # torch has Triton only for CUDA on Linux

    return paged_attention(kv_cache, length, span)


@cache
def decode_kernel(c: Config, device: torch.device, dtype: torch.dtype, on_card: bool) -> Kernel:
    """It needs no weights, so the memory plan can ask before they are loaded."""
    fast = triton_attention if on_card else sparse_attention
    heads_only = Model(replace(c, vocab=1, hidden=8, mlp=8, layers=1), device, dtype)
    kv_cache = PagedCache(heads_only, 3, 4 * BLOCK, on_card=on_card)
    if why := why_not(partial(decoded, kv_cache), fast, masked_attention):
        ranks.say_once(f"Decoding is slower, as its attention kernel does not work here: {why}.")
        return masked_attention
    return fast


@cache
def tree_attention(c: Config, device: torch.device, dtype: torch.dtype) -> TreeAttention:
    if not has_flash(dtype, device):
        return attend_in_rows
    if why := why_not(partial(attended, c, device, dtype), attend_varlen, attend_in_rows):
        ranks.say_once(f"The update is slower, as its attention kernel does not work here: {why}.")
        return attend_in_rows
    return attend_varlen


def why_not(trial: Callable[..., list[Tensor]], fast: object, plain: object) -> str:
    """Empty; or why not, if the kernel is missing, refuses this machine, or is wrong."""
    expected = trial(plain)
    try:
        found = trial(fast)
    except Exception as error:  # a missing Triton or C compiler shows as many unrelated types
        return first_line(error)
    for ours, theirs in zip(found, expected, strict=True):
        if not (ours.float() - theirs.float()).norm() < 0.03 * theirs.float().norm():
            return "it gives another result than the plain one"
    return ""


@torch.inference_mode()
def decoded(kv_cache: PagedCache, kernel: Kernel) -> list[Tensor]:
    """Three rows of unequal length, whose blocks are out of order and partly shared."""
    model, c = kv_cache.model, kv_cache.model.config
    generator = torch.Generator(model.device).manual_seed(0)
    q, k, v = random_heads(3, c, generator, model.device, model.dtype)
    length = torch.tensor([[2 * BLOCK + 1], [4 * BLOCK], [1]], device=model.device)
    kv_cache.tables.copy_(torch.tensor([[5, 2, 7, 0], [5, 2, 1, 6], [3, 0, 0, 0]]))
    with kv_cache.memory.in_use():
        kv_cache.memory.whole.normal_(generator=generator)
        [(keys, values)] = kv_cache.memory.layers
        rows = kernel(kv_cache, length, 4 * BLOCK)(q, k, v, keys, values)
        places = kv_cache.last_places(length)
        return [*rows, keys[places], values[places]]


@torch.inference_mode(False)
@torch.enable_grad()
def attended(
    c: Config, device: torch.device, dtype: torch.dtype, attend: TreeAttention
) -> list[Tensor]:
    """A small tree's attention, and its gradients."""
    stem = list(range(40))
    tree = pack([[*stem, 1, 2], [*stem[:9], *stem], stem[:20], [*stem, 3]], device)
    generator = torch.Generator(device).manual_seed(0)
    heads = [
        x.requires_grad_() for x in random_heads(len(tree.tokens), c, generator, device, dtype)
    ]
    result = attend(tree, *heads)
    return [result.detach(), *torch.autograd.grad(result, heads, heads[0].detach())]


def random_heads(
    tokens: int, c: Config, generator: torch.Generator, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """q, k and v, each [tokens, heads, dim]."""
    random = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    return [random(tokens, heads, c.head_dim) for heads in (c.heads, c.kv_heads, c.kv_heads)]
