"""Decode attention on CUDA through the FlashAttention kernel that PyTorch ships.

The kernel takes a batch of sequences, each as a start and a length in one flat array. So each block
of each row is given as a sequence of its own, and is read where it lies, only as far as it is
filled. The kernel also returns log Σ exp(score), by which a row's blocks are then weighed:

    attention = Σ over blocks of softmax(log Σ exp(score) of each block) · that block's attention

This also spreads a long row over the whole GPU. PyTorch offers the kernel only as an internal
operator, so it is tried against the plain version before it is used.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from decode import BLOCK, Attention, KVCache, blocks_for
from engine.kernels import use_if_right
from machinery.compat import keep_keywords

MOST_SEQUENCES = 65_535  # in one launch: CUDA's limit on a grid's second axis


def ragged_attention(kv_cache: KVCache, length: Tensor, span: int) -> Attention:
    c, rows, width = kv_cache.model.config, len(length), blocks_for(span)
    group = c.heads // c.kv_heads
    filled = (length - BLOCK * kv_cache.range[:width]).clamp(0, BLOCK).int()  # [rows, width]
    starts = (BLOCK * kv_cache.tables[:rows, :width]).int()
    rows_at_once = MOST_SEQUENCES // width

    def part(first: int) -> Attention:
        used = filled[first : first + rows_at_once]
        is_empty = (used == 0)[None, :, :, None]
        key_starts = F.pad(starts[first : first + rows_at_once].flatten(), (0, 1))
        query_starts = group * torch.arange(used.numel() + 1, device=used.device, dtype=torch.int32)
        # The longest query and key sequences; no dropout, not causal, no debug mask.
        options = (query_starts, key_starts, group, BLOCK, 0.0, False, False)

        def attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # The heads that share a KV head are a block's queries: [rows, width, group, kv, dim].
            q = q[first : first + rows_at_once]
            grouped = q.unflatten(1, (c.kv_heads, group)).transpose(1, 2)
            queries = grouped[:, None].expand(-1, width, -1, -1, -1)
            out, log_totals, *_ = torch.ops.aten._flash_attention_forward(
                queries.flatten(0, 2).contiguous(), keys, values, *options, seqused_k=used.flatten()
            )
            log_totals = log_totals.view(c.kv_heads, -1, width, group)
            weights = log_totals.masked_fill(is_empty, -torch.inf).softmax(dim=2)
            weighted = out.view(queries.shape) * weights.permute(1, 2, 3, 0)[..., None].to(
                out.dtype
            )
            return weighted.sum(dim=1).transpose(1, 2).reshape(q.shape)

        return attention

    parts = [part(first) for first in range(0, rows, rows_at_once)]
    if len(parts) == 1:
        return parts[0]
    return lambda q, keys, values: torch.cat([each(q, keys, values) for each in parts])


def use_flash(kv_cache: KVCache) -> bool:
    return use_if_right(ragged_attention, kv_cache)


# Names from the first release.
keep_keywords(ragged_attention, use_flash, slots="kv_cache")
