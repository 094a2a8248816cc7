"""Prefix sharing: sequences that start alike compute their common prefix once.

In a causal model a token's state depends only on the tokens before it. So a batch is a tree of
prefixes, and each node of the tree needs computing once: a game's rules, a group's question, and
replies for as long as they agree. The model's matrix products, nearly all of the cost, run on the
flat list of nodes. Only attention lays the nodes out as rows again.

>>> tree = pack([[7, 8, 9], [7, 8, 5], [7]])
>>> tree.tokens.tolist(), tree.positions.tolist()
([7, 8, 9, 5], [0, 1, 2, 2])
>>> tree.rows.tolist()
[[0, 1, 2], [0, 1, 3], [0, 0, 0]]
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

STRIDE = 32  # ids that are compared at once


class Latent(int):
    """In place of a token: keys and values that another pass computed, for latent.py.

    Its id is negative, and no other latent has it. So wherever prefixes are compared by their ids,
    two different latents are never taken for one.
    """

    keys_and_values: Tensor  # [layers, 2, kv_heads, head_dim]
    unused_ids = count(-1, -1)

    def __new__(cls, keys_and_values: Tensor) -> Self:
        latent = super().__new__(cls, next(cls.unused_ids))
        latent.keys_and_values = keys_and_values.detach()
        return latent

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return Latent, (self.keys_and_values,)  # so a copy gets an id of its own


class Paths(NamedTuple):
    """The rows that have nodes of their own, with no padding, as varlen.py needs them."""

    nodes: Tensor  # each row's nodes from the root, one row after another
    own_starts: Tensor  # [rows + 1] where each row's own nodes start among all nodes
    path_starts: Tensor  # [rows + 1] where its path starts in `nodes`
    most_own: int
    longest: int


@dataclass
class PrefixTree:
    """A batch as a flat list of distinct nodes, with the way back to padded rows."""

    tokens: Tensor  # [nodes]
    positions: Tensor  # [nodes]
    rows: Tensor  # [rows, width] the node at each place; a short row repeats its last node
    places: Tensor  # [nodes] where in rows.flatten() each node first appears
    host_rows: np.ndarray  # `rows` again, where reading them makes no card wait
    lengths: np.ndarray  # [rows]
    shared: np.ndarray  # [rows] how many of its first nodes an earlier row has too
    # The nodes that are latents, and their keys and values: [layers, 2, latents, kv_heads, dim].
    latents: tuple[Tensor, Tensor] | None = None

    @cached_property
    def paths(self) -> Paths:
        has_own = self.shared < self.lengths
        lengths, own = self.lengths[has_own], (self.lengths - self.shared)[has_own]
        is_node = np.arange(self.host_rows.shape[1]) < lengths[:, None]
        on_device = partial(torch.as_tensor, device=self.rows.device)
        return Paths(
            nodes=on_device(self.host_rows[has_own][is_node]),
            own_starts=on_device(np.cumsum([0, *own], dtype=np.int32)),
            path_starts=on_device(np.cumsum([0, *lengths], dtype=np.int32)),
            most_own=int(own.max()),
            longest=int(lengths.max()),
        )

    def to_rows(self, x: Tensor) -> Tensor:
        """[nodes, heads, dim] -> [rows, width, heads, dim]"""
        # An embedding is a gather whose backward pass adds up a node's copies in a fixed order.
        return F.embedding(self.rows, x.flatten(1)).unflatten(2, x.shape[1:])

    def to_nodes(self, x: Tensor) -> Tensor:
        """[rows, width, heads, dim] -> [nodes, heads, dim]"""
        return x.flatten(0, 1).index_select(0, self.places)

    def with_latents(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, with each latent's own in place of what was computed."""
        if self.latents is None:
            return k, v
        nodes, given = self.latents
        keys, values = given[layer].to(k.device, k.dtype)
        return k.index_copy(0, nodes, keys), v.index_copy(0, nodes, values)


def pack(
    sequences: Sequence[Sequence[int]],
    device: torch.device | None = None,
    starts: Sequence[int] = (),
) -> PrefixTree:
    """The tree of these sequences, less the first `starts[i]` tokens of each, which are cached."""
    starts = starts or [0] * len(sequences)
    sources, shared = longest_shared(sequences, starts)
    lengths = np.array([len(ids) for ids in sequences]) - starts
    tokens: list[int] = []
    for ids, start, count_shared in zip(sequences, starts, shared, strict=True):
        tokens += ids[start + count_shared :]

    # A row's own nodes are numbered in turn. It copies the others from the row that it shares with.
    columns = np.arange(lengths.max())
    is_own = (np.array(shared)[:, None] <= columns) & (columns < lengths[:, None])  # [rows, width]
    own_rows, own_columns = is_own.nonzero()
    rows = np.zeros(is_own.shape, dtype=np.int64)
    rows[is_own] = np.arange(len(tokens))
    for row, (source, count_shared) in enumerate(zip(sources, shared, strict=True)):
        rows[row, :count_shared] = rows[source, :count_shared]
    last_nodes = rows[np.arange(len(rows)), lengths - 1]
    rows = np.where(columns < lengths[:, None], rows, last_nodes[:, None])

    # NumPy reads a list several times as fast as torch does.
    token_array = np.fromiter(tokens, np.int64, len(tokens))
    positions = np.array(starts)[own_rows] + own_columns
    places = own_rows * len(columns) + own_columns
    on_device = partial(torch.as_tensor, device=device)
    tree = PrefixTree(
        tokens=on_device(token_array.clip(min=0)),  # nothing that a latent computes is read
        positions=on_device(positions),
        rows=on_device(rows),
        places=on_device(places),
        host_rows=rows,
        lengths=lengths,
        shared=np.array(shared),
    )

    if latent_nodes := np.flatnonzero(token_array < 0).tolist():
        given = [cast(Latent, tokens[node]).keys_and_values for node in latent_nodes]
        tree.latents = torch.tensor(latent_nodes, device=device), torch.stack(given, dim=2)
    return tree


def longest_shared(
    sequences: Sequence[Sequence[int]], starts: Sequence[int]
) -> tuple[list[int], list[int]]:
    """For each sequence, the earlier one that it shares most with, and how many uncached tokens.

    In sorted order, that one is a neighbour. Two can share only if they have cached as much.
    """
    in_order: dict[int, list[tuple[tuple[int, ...], int]]] = {}  # for each start: (ids, its row)
    sources, shared = [], []
    for row, (ids, start) in enumerate(zip(sequences, starts, strict=True)):
        earlier, entry = in_order.setdefault(start, []), (tuple(ids), row)
        index = bisect(earlier, entry)
        source, most = row, start
        for neighbour, its_row in earlier[max(index - 1, 0) : index + 1]:
            if (length := common_prefix_length(entry[0], neighbour)) > most:
                source, most = its_row, length
        earlier.insert(index, entry)
        sources.append(source)
        shared.append(most - start)
    return sources, shared


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    """
    >>> common_prefix_length([1, 2, 3], [1, 2, 4, 5])
    2
    """
    # Python compares two slices far faster than it loops, so go by those until one differs.
    start, most = 0, min(len(a), len(b))
    while start < most and a[start : start + STRIDE] == b[start : start + STRIDE]:
        start += STRIDE
    for index in range(start, most):
        if a[index] != b[index]:
            return index
    return most


def attend_in_rows(tree: PrefixTree, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[nodes, heads, dim]. Rows are right-padded and unmasked, which every fused kernel takes."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    q, k, v = (tree.to_rows(x).transpose(1, 2) for x in (q, k, v))  # [rows, heads, width, dim]
    return tree.to_nodes(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2))
