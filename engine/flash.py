"""Decode attention on CUDA through the FlashAttention kernel that PyTorch ships.

It reads each row only as far as that row goes, and splits a long row over the whole GPU. Masked
attention reads every row as far as the longest, and leaves most of the GPU idle when few rows are
left. PyTorch offers this only as an internal operator, so it is tried against the plain version
before it is used.
"""

from functools import partial

import torch
from torch import Tensor

from decode import Attention, KVCache
from machinery.compat import keep_keywords


def ragged_attention(kv_cache: KVCache, length: Tensor, span: int) -> Attention:
    # Each KV head of each slot is a sequence of its own, so the cache needs no other layout.
    kv_heads, dim = kv_cache.model.config.kv_heads, kv_cache.model.config.head_dim
    used = length.clamp(max=span).expand(-1, kv_heads).flatten().int()  # [rows × kv_heads]
    query_starts = torch.arange(len(used) + 1, device=used.device, dtype=torch.int32)
    key_starts = query_starts * kv_cache.context

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        inputs = (q.reshape(len(used), -1, dim), keys.view(-1, 1, dim), values.view(-1, 1, dim))
        # No dropout, not causal, no debug mask.
        options = (query_starts, key_starts, 1, span, 0.0, False, False)
        return torch.ops.aten._flash_attention_forward(*inputs, *options, seqused_k=used)[
            0
        ].reshape(q.shape)

    return attend


@torch.inference_mode()
def use_flash(kv_cache: KVCache) -> bool:
    """False, with nothing changed, if the kernel is missing, refuses this card, or is wrong."""
    c, rows = kv_cache.model.config, min(kv_cache.count, 3)
    generator, keys = (
        torch.Generator(kv_cache.model.device).manual_seed(0),
        kv_cache.cache[0, 0, :rows],
    )
    q = keys.new_empty(rows, c.heads, c.head_dim).normal_(generator=generator)
    cache = [torch.empty_like(keys).normal_(generator=generator) for _ in "kv"]
    length = torch.tensor([[2], [kv_cache.context], [kv_cache.context // 2 + 1]], device=q.device)[
        :rows
    ]
    try:
        fast = ragged_attention(kv_cache, length, kv_cache.context)(q, *cache)
    except (RuntimeError, AttributeError, TypeError):
        return False
    plain = kv_cache.masked_attention(length, kv_cache.context)(q, *cache)
    if agrees := bool(((fast - plain).norm(dim=(1, 2)) < 0.03 * plain.norm(dim=(1, 2))).all()):
        kv_cache.attention = partial(ragged_attention, kv_cache)
    return agrees


# Names from the first release.
keep_keywords(ragged_attention, use_flash, slots="kv_cache")
