"""Attention over a prefix tree with no padding, through FlashAttention's kernel for ragged rows.

A row's queries are only its own nodes, which no earlier row has. They already lie in one piece. Its
keys and values are those of its whole path from the root:

    rows       7 8 9     7 8 5 6          queries    7 8 9     5 6
                                          keys       7 8 9     7 8 5 6

The kernel aligns its causal mask to the end of the keys, so 5 sees 7 8 5.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from sparring.fast.prefixes import PrefixTree


def has_flash(dtype: torch.dtype, device: torch.device) -> bool:
    """FlashAttention takes 16 bits, on Ampere or later. Some builds, such as Windows', lack it."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


@cache
def options() -> dict[str, Any]:
    """Causal, with heads that share a KV head. Older releases allow that without being told."""
    causal = {"window_size": (-1, 0)}
    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return {**causal, "enable_gqa": True} if must_be_told else causal


def attend_varlen(tree: PrefixTree, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As prefixes.attend_in_rows: each is [nodes, heads, dim]."""
    paths = tree.paths
    k, v = k.index_select(0, paths.nodes), v.index_select(0, paths.nodes)
    sizes = (paths.own_starts, paths.path_starts, paths.most_own, paths.longest)
    attended: Any = varlen_attn(q, k, v, *sizes, **options())
    return attended
