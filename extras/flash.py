"""Decode attention on CUDA through the FlashAttention kernel that PyTorch ships.

It reads each row only as far as that row goes, and splits a long row over the whole GPU. Masked
attention reads every row as far as the longest, and leaves most of the GPU idle when few rows are left.
PyTorch offers this only as an internal operator, so it is tried against the plain version before it is used.
"""

from functools import partial

import torch
from torch import Tensor

from decode import Attention, Slots


def ragged_attention(slots: Slots, length: Tensor, span: int) -> Attention:
    # Each KV head of each slot is a sequence of its own, so the cache needs no other layout.
    kv_heads, dim = slots.model.config.kv_heads, slots.model.config.head_dim
    used = length.clamp(max=span).expand(-1, kv_heads).flatten().int()  # [rows × kv_heads]
    query_starts = torch.arange(len(used) + 1, device=used.device, dtype=torch.int32)
    key_starts = query_starts * slots.context

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        inputs = (q.reshape(len(used), -1, dim), keys.view(-1, 1, dim), values.view(-1, 1, dim))
        options = (query_starts, key_starts, 1, span, 0.0, False, False)  # no dropout, not causal, no debug mask
        return torch.ops.aten._flash_attention_forward(*inputs, *options, seqused_k=used)[0].reshape(q.shape)

    return attend


@torch.inference_mode()
def use_flash(slots: Slots) -> bool:
    """False, with nothing changed, where the kernel is missing, refuses this dtype or card, or is wrong."""
    c, rows = slots.model.config, min(slots.count, 3)
    generator, keys = torch.Generator(slots.model.device).manual_seed(0), slots.cache[0, 0, :rows]
    q = keys.new_empty(rows, c.heads, c.head_dim).normal_(generator=generator)
    cache = [torch.empty_like(keys).normal_(generator=generator) for _ in "kv"]
    length = torch.tensor([[2], [slots.context], [slots.context // 2 + 1]], device=q.device)[:rows]
    try:
        fast = ragged_attention(slots, length, slots.context)(q, *cache)
    except (RuntimeError, AttributeError, TypeError):
        return False
    plain = slots.masked_attention(length, slots.context)(q, *cache)
    if agrees := bool(((fast - plain).norm(dim=(1, 2)) < 0.03 * plain.norm(dim=(1, 2))).all()):
        slots.attention = partial(ragged_attention, slots)
    return agrees
