"""A speed-up is used only after it has given the plain code's result on this machine."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sparring.fast.decode import BLOCK, Attention, PagedCache, keys_and_values
from sparring.fast.flash import ragged_attention
from sparring.fast.fuse import fused_view, lean_view
from sparring.fast.graphs import GraphedStep, Step, cuda_capture
from sparring.fast.sparse import sparse_attention
from sparring.system import ranks
from sparring.system.errors import first_line


def fastest_step(kv_cache: PagedCache, graphs: bool, fused: bool) -> Step:
    on_gpu = kv_cache.model.device.type == "cuda"
    kernel = ragged_attention if on_gpu else sparse_attention
    if why := use_if_right(kernel, kv_cache):
        ranks.say(f"Decoding is slower, as its fast attention kernel does not work here: {why}.")
    kv_cache.model = fused_view(kv_cache.model) if on_gpu and fused else lean_view(kv_cache.model)
    return GraphedStep(kv_cache, cuda_capture()) if on_gpu and graphs else kv_cache.step


@torch.inference_mode()
def use_if_right(fast: Callable[[PagedCache, Tensor, int], Attention], kv_cache: PagedCache) -> str:
    """Empty; or why not, if the kernel is missing, refuses this machine, or is wrong."""
    model, c = kv_cache.model, kv_cache.model.config
    rows, span = min(kv_cache.count, 3), min(kv_cache.context, 4 * BLOCK)
    generator = torch.Generator(model.device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=model.device, dtype=dtype)

    # Rows of unequal length, whose blocks are out of order and partly shared.
    q = 2 * random(rows, c.heads, c.head_dim, dtype=model.dtype)
    memory = random(2, 8, BLOCK, c.kv_heads, c.head_dim, dtype=kv_cache.cache.dtype)
    keys, values = keys_and_values(memory)
    length = torch.tensor([[span // 2 + 1], [span], [1]], device=model.device)[:rows]
    tables = kv_cache.tables.clone()
    kv_cache.tables.random_(8, generator=generator)
    try:
        plain = kv_cache.masked_attention(length, span)(q, keys, values).float()
        errors = (fast(kv_cache, length, span)(q, keys, values) - plain).norm(dim=(1, 2))
    except (RuntimeError, AttributeError, TypeError) as error:
        return first_line(error)
    finally:
        kv_cache.tables.copy_(tables)
    if not (errors < 0.03 * plain.norm(dim=(1, 2))).all():
        return "it gives another result than the plain one"
    kv_cache.attention = partial(fast, kv_cache)
    kv_cache.is_ragged = fast is ragged_attention
    return ""
