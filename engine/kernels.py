"""A faster attention is used only after it has given the plain one's result on this machine."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from decode import BLOCK, Attention, KVCache


@torch.inference_mode()
def use_if_right(fast: Callable[[KVCache, Tensor, int], Attention], kv_cache: KVCache) -> bool:
    """False, with nothing changed, if the kernel is missing, refuses this machine, or is wrong."""
    model, c = kv_cache.model, kv_cache.model.config
    rows, span = min(kv_cache.count, 3), min(kv_cache.context, 4 * BLOCK)
    generator = torch.Generator(model.device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=model.device, dtype=dtype)

    # Rows of unequal length, whose blocks are out of order and partly shared.
    q = 2 * random(rows, c.heads, c.head_dim, dtype=model.dtype)
    keys, values = random(2, 8 * BLOCK, c.kv_heads, c.head_dim, dtype=kv_cache.cache.dtype)
    length = torch.tensor([[span // 2 + 1], [span], [1]], device=model.device)[:rows]
    tables = kv_cache.tables.clone()
    kv_cache.tables.random_(8, generator=generator)
    try:
        plain = kv_cache.masked_attention(length, span)(q, keys, values).float()
        errors = (fast(kv_cache, length, span)(q, keys, values) - plain).norm(dim=(1, 2))
    except (RuntimeError, AttributeError, TypeError):
        return False
    finally:
        kv_cache.tables.copy_(tables)
    agrees = bool((errors < 0.03 * plain.norm(dim=(1, 2))).all())
    if agrees:
        kv_cache.attention = partial(fast, kv_cache)
    return agrees
