"""The KV cache and the update take turns in the same memory, as they never run at the same time.

A cache is allocated when sampling begins, and stays until something else needs the room: an update,
or another model's cache. Its CUDA graphs hold its address, so they go with it. They all go at once,
because from torch 2.12 dropping one frees a workspace that the others use (pytorch/pytorch#193402).
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from model import Config

BLOCK = 64  # tokens
CACHES: WeakSet["CacheMemory"] = WeakSet()  # those of all the models that are loaded


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def cache_dtype(on_card: bool, dtype: torch.dtype) -> torch.dtype:
    return dtype if on_card else torch.float32  # sparse.py has no other


def cache_bytes(c: Config, dtype: torch.dtype) -> int:
    """One token's keys and values."""
    return c.layers * 2 * c.kv_heads * c.head_dim * dtype.itemsize


class CacheMemory:
    """The keys and values of a paged cache, while it has its turn."""

    def __init__(
        self, c: Config, blocks: int, device: torch.device, dtype: torch.dtype, on_card: bool
    ):
        self.config, self.device, self.on_card = c, device, on_card
        self.dtype = cache_dtype(on_card, dtype)
        self.blocks = self.fewest_blocks = blocks
        self.whole = torch.empty(0)  # [layers, 2, blocks, BLOCK, kv_heads, dim]; 2: keys and values
        self.layers: list[tuple[Tensor, Tensor]] = []  # views of that; none while it is released
        self.graphs: dict[Hashable, Callable[[], None]] = {}
        self.is_in_use = False
        CACHES.add(self)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not self.layers:
            release_caches()
            self.allocate()
        self.is_in_use = True
        try:
            yield
        finally:
            self.is_in_use = False

    def allocate(self) -> None:
        """Zeros, not empty memory: a NaN under the mask would still reach the output."""
        c = self.config
        shape = (c.layers, 2, self.blocks, BLOCK, c.kv_heads, c.head_dim)
        if self.device.type == "cpu":  # NumPy's zeros cost nothing until they are written
            zero_bytes = np.zeros(math.prod(shape) * self.dtype.itemsize, dtype=np.uint8)
            self.whole = torch.from_numpy(zero_bytes).view(self.dtype).view(shape)
        else:
            torch.cuda.empty_cache()  # the update has left its room in pieces
            self.whole = torch.zeros(shape, dtype=self.dtype, device=self.device)
        for keys, values in self.whole:
            if not self.on_card:  # a block's keys lie channel by channel, as sparse.py reads them
                keys = keys.view(self.blocks, c.kv_heads, c.head_dim, BLOCK).permute(0, 3, 1, 2)
            self.layers.append((keys, values))

    def release(self) -> None:
        self.graphs.clear()
        if self.layers:
            self.whole, self.layers = torch.empty(0), []
            if self.device.type == "cuda":  # or one small tensor in it could hold on to all of it
                torch.cuda.empty_cache()


def release_caches() -> None:
    for cache in list(CACHES):
        if not cache.is_in_use:
            cache.release()


def shrink_caches(device: torch.device, room: float) -> None:
    """A further model's weights have left only this many bytes for whichever cache has its turn."""
    release_caches()
    for cache in list(CACHES):
        if cache.device == device and not cache.is_in_use:
            fitting = int(room / (BLOCK * cache_bytes(cache.config, cache.dtype)))
            cache.blocks = max(min(cache.blocks, fitting), cache.fewest_blocks)
