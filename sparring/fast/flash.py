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

from sparring.fast.decode import BLOCK, Attention, PagedCache, blocks_for

MOST_BLOCKS = 60_000  # in one launch: CUDA's limit on a grid's second axis is 65,535


def ragged_attention(kv_cache: PagedCache, length: Tensor, span: int) -> Attention:
    """`span` is the rows' mean length in whole blocks, or more."""
    c = kv_cache.model.config
    rows = len(length)
    device = length.device
    group = c.heads // c.kv_heads
    width = kv_cache.tables.shape[1]

    # All rows' blocks in one list, so that few of those that are launched are empty.
    listed = torch.arange(max(blocks_for(rows * span), rows), device=device)  # [blocks]
    counts = (length[:, 0] + BLOCK - 1) // BLOCK
    ends = counts.cumsum(dim=0)
    firsts = ends - counts  # [rows] where each one's blocks start in the list
    row_of = torch.searchsorted(ends, listed, right=True).clamp(max=rows - 1)
    in_row = listed - firsts[row_of]
    filled = (length[row_of, 0] - BLOCK * in_row).clamp(0, BLOCK).int()
    key_starts = F.pad(BLOCK * kv_cache.tables[row_of, in_row.clamp(max=width - 1)], (0, 1)).int()
    query_starts = group * torch.arange(len(listed) + 1, device=device, dtype=torch.int32)
    # The longest query and key sequences; no dropout, not causal, no debug mask.
    options = (query_starts, key_starts, group, BLOCK, 0.0, False, False)

    # The heads that share a KV head are a block's queries. These find a head's results again, as
    # [rows, kv_heads, group, width]. Past a row's end they repeat its first block, with no weight.
    is_own = kv_cache.range[:width] < counts[:, None]
    block = (firsts[:, None] + kv_cache.range[:width] * is_own).clamp(max=len(listed) - 1)
    query = group * block[:, None, None] + torch.arange(group, device=device)[:, None]
    kv_head = torch.arange(c.kv_heads, device=device)[:, None, None]
    in_totals = kv_head * group * len(listed) + query
    in_out = query * c.kv_heads + kv_head
    mask = torch.where(is_own, 0.0, -torch.inf)[:, None, None]
    bags = width * torch.arange(rows * c.heads, device=device)

    def attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = q.unflatten(1, (c.kv_heads, group)).transpose(1, 2).index_select(0, row_of)
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)  # [places, kv_heads, dim]
        out, log_totals, *_ = torch.ops.aten._flash_attention_forward(
            queries.flatten(0, 1), keys, values, *options, seqused_k=filled
        )
        weights = (log_totals.take(in_totals) + mask).softmax(dim=3).to(out.dtype).flatten()
        parts = (in_out.flatten(), out.flatten(0, 1), bags)
        return F.embedding_bag(*parts, mode="sum", per_sample_weights=weights).view(q.shape)

    return attention
