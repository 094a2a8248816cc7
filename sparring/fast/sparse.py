"""Decode attention on a CPU, as two sparse products over the cache where it lies.

The plain version first copies each row's keys and values out of their blocks, padded to the longest
row. An embedding bag is a weighted sum of some rows of a table, with no copy, and both halves of
attention are such sums:

    a block's scores = Σ over channels of q[channel] · (that channel of the block's keys)
    the result       = Σ over places of softmax(scores)[place] · (the value at that place)

For the first, a CPU's cache keeps each channel of a block's keys in one piece: see CacheMemory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparring.fast.cache_memory import BLOCK, blocks_for
from sparring.fast.decode import Attention, PagedCache


def sparse_attention(kv_cache: PagedCache, length: Tensor, span: int) -> Attention:
    """As decode.masked_attention."""
    last_places = kv_cache.last_places(length)
    c, rows, width = kv_cache.model.config, len(length), blocks_for(span)
    is_future = torch.arange(width * BLOCK) >= length  # [rows, width × BLOCK]
    mask = torch.where(is_future, -torch.inf, 0.0)[:, None]

    # A query is one head of one row. A pair is a query with one of its row's blocks.
    is_pair = ~is_future[:, None, ::BLOCK].expand(-1, c.heads, -1)  # [rows, heads, width]
    row, head, in_row = is_pair.nonzero().T  # [pairs]
    query = row * c.heads + head
    cell = query * width + in_row  # in is_pair.flatten()
    block, kv_head = kv_cache.tables[row, in_row], head // (c.heads // c.kv_heads)

    # Each cell has a bag of channels, which is empty if it is no pair. A query has one of places.
    channels = (block * c.kv_heads + kv_head)[:, None] * c.head_dim + torch.arange(c.head_dim)
    places = (block[:, None] * BLOCK + torch.arange(BLOCK)) * c.kv_heads + kv_head[:, None]
    channel_bags = c.head_dim * F.pad(is_pair.flatten().cumsum(dim=0), (1, -1))
    place_bags = BLOCK * F.pad(is_pair.sum(dim=2).flatten().cumsum(dim=0), (1, -1))

    def attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys[last_places], values[last_places] = k.float(), v.float()
        queries = q.float().flatten(0, 1).index_select(0, query)  # [pairs, dim]
        by_channel = keys.permute(0, 2, 3, 1).view(-1, BLOCK)
        scores = sums(by_channel, channels, queries, channel_bags).view(rows, c.heads, -1)
        weights = torch.add(mask, scores, alpha=c.head_dim**-0.5).softmax(dim=2)
        weights = weights.view(-1, BLOCK).index_select(0, cell)  # [pairs, BLOCK]
        attended = sums(values.view(-1, c.head_dim), places, weights, place_bags)
        return attended.view(q.shape).to(q.dtype)

    return attention


def sums(table: Tensor, rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Σ weight · table[row] over each bag, which is a run of `rows` from one of the `starts`."""
    weights = weights.flatten()
    return F.embedding_bag(rows.flatten(), table, starts, mode="sum", per_sample_weights=weights)
