"""Decode attention on a CPU, as two sparse products over the cache where it lies.

The plain version first copies each row's keys and values out of their blocks, padded to the longest
row. Here each query head lists the places that it may see. A sampled product gives its scores at
just those, and an embedding bag sums the values there, so nothing is copied or padded.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparring.fast.decode import Attention, PagedCache


def sparse_attention(kv_cache: PagedCache, length: Tensor, span: int) -> Attention:
    c, rows = kv_cache.model.config, len(length)
    positions = kv_cache.range[:span].expand(rows, -1)
    places = kv_cache.places(kv_cache.range[:rows], positions)[positions < length]  # [all tokens]

    # A query is one head of one row, and a column is one KV head at one place.
    kv_head_of = torch.arange(c.heads) // (c.heads // c.kv_heads)
    columns = (places * c.kv_heads + kv_head_of[:, None]).flatten()  # [heads × all tokens]
    counts = length[:, 0].clamp(max=span).repeat(c.heads)  # [heads × rows]
    starts = F.pad(counts.cumsum(dim=0), (1, 0))
    query_of = torch.repeat_interleave(counts)
    with warnings.catch_warnings(action="ignore"):  # that this layout is in beta
        shape = (len(counts), int(columns.max()) + 1)
        zeros = torch.zeros(len(columns))
        visible = torch.sparse_csr_tensor(starts, columns, zeros, shape, check_invariants=False)

    def attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = q.float().transpose(0, 1).flatten(0, 1) * c.head_dim**-0.5  # [heads × rows, dim]
        keys, values = keys.flatten(0, 1)[: shape[1]], values.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(visible, queries, keys.T, beta=0).values()
        largest = torch.segment_reduce(scores, "max", offsets=starts, unsafe=True)
        weights = scores.sub_(largest.index_select(0, query_of)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=starts, unsafe=True)
        sums = F.embedding_bag(columns, values, starts[:-1], mode="sum", per_sample_weights=weights)
        return (sums / totals[:, None]).unflatten(0, (c.heads, rows)).transpose(0, 1).to(q.dtype)

    return attention
