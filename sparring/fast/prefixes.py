"""Prefix sharing: sequences that start alike compute their common prefix once.

In a causal model a token's state depends only on the tokens before it. So a batch is a tree of
prefixes, and each node of the tree needs computing once: a game's rules, a group's question, and
replies for as long as they agree. The model's matrix products, nearly all of the cost, run on the
flat list of nodes. Only attention lays the nodes out as padded rows again.

>>> tree = pack([[7, 8, 9], [7, 8, 5], [7]])
>>> tree.tokens.tolist(), tree.positions.tolist()
([7, 8, 9, 5], [0, 1, 2, 2])
>>> tree.rows.tolist()
[[0, 1, 2], [0, 1, 3], [0, 0, 0]]
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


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


@dataclass
class PrefixTree:
    """A batch as a flat list of distinct nodes, with the way back to padded rows."""

    tokens: Tensor  # [nodes]
    positions: Tensor  # [nodes]
    rows: Tensor  # [rows, width] the node at each place; a short row repeats its last node
    places: Tensor  # [nodes] where in rows.flatten() each node first appears
    # The nodes that are latents, and their keys and values: [layers, 2, latents, kv_heads, dim].
    latents: tuple[Tensor, Tensor] | None = field(default=None, kw_only=True)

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
        keys, values = given[layer].to(k.device)
        return k.index_copy(0, nodes, keys), v.index_copy(0, nodes, values)


def pack(
    sequences: Sequence[Sequence[int]],
    device: torch.device | None = None,
    starts: Sequence[int] = (),
) -> PrefixTree:
    """The tree of these sequences, less the first `starts[i]` tokens of each, which are cached."""
    starts = starts or [0] * len(sequences)
    width = max(len(ids) - start for ids, start in zip(sequences, starts, strict=True))
    nodes: dict[tuple[Hashable, int], int] = {}  # (parent, token) -> node
    tokens: list[int] = []
    positions, places, rows = [], [], []
    for index, (ids, start) in enumerate(zip(sequences, starts, strict=True)):
        parent: Hashable = tuple(ids[:start])
        row: list[int] = []
        for position in range(start, len(ids)):
            node = nodes.setdefault((parent, ids[position]), len(tokens))
            if node == len(tokens):  # no earlier sequence has come this way
                tokens.append(ids[position])
                positions.append(position)
                places.append(index * width + len(row))
            row.append(node)
            parent = node
        padding = row[-1:] * (width - len(row))
        rows.append(row + padding)
    # NumPy reads a list several times as fast as torch does.
    arrays = (np.array(x, dtype=np.int64) for x in (tokens, positions, rows, places))
    tree = PrefixTree(*(torch.as_tensor(array, device=device) for array in arrays))

    latents = {node: token for node, token in enumerate(tokens) if isinstance(token, Latent)}
    if latents:
        given = torch.stack([latent.keys_and_values for latent in latents.values()], dim=2)
        tree.latents = torch.tensor(list(latents), device=device), given
        tree.tokens.clamp_(min=0)  # any token will do, as nothing that it computes is read
    return tree


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    """
    >>> common_prefix_length([1, 2, 3], [1, 2, 4, 5])
    2
    """
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))


def attend_in_rows(tree: PrefixTree, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[nodes, heads, dim]. Rows are right-padded and unmasked, which every fused kernel takes."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    q, k, v = (tree.to_rows(x).transpose(1, 2) for x in (q, k, v))  # [rows, heads, width, dim]
    return tree.to_nodes(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2))
