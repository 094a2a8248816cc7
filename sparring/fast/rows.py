"""Requests on their way into the decode step's tensors, and completions on their way out.

Each copy to or from a card makes the host wait, so all the rows of a pass travel together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sampler import Completion, Coroutine, Request
from sparring.fast.decode import PagedCache
from sparring.fast.speculation import Text


@dataclass
class Row:
    """One reply in the batch, with the request that it is now on."""

    coroutine: Coroutine[Any]
    request: Request
    length: int = 0  # the host's copy of PagedCache.length; 0 until the request is loaded
    earlier: Completion = field(default_factory=lambda: Completion([], []))  # before a preemption
    text: Text | None = None  # once it is loaded, if it is long enough to guess for

    def __post_init__(self) -> None:
        self.prompt = [*self.request.ids, *self.earlier.ids]
        self.limit = len(self.request.ids) + self.request.max_tokens


def upload_requests(kv_cache: PagedCache, rows: Mapping[int, Row]) -> None:
    """Each of these rows goes into its slot."""
    device, width = kv_cache.model.device, max(row.limit for row in rows.values())
    ids = np.zeros((len(rows), width), dtype=np.int64)
    uniforms = np.zeros((len(rows), width), dtype=np.float32)
    numbers, stops = [], []
    for index, (slot, row) in enumerate(rows.items()):
        unread = row.length - 1  # the ids before this one are in the cache, and no step reads them
        ids[index, unread : len(row.prompt)] = row.prompt[unread:]
        if not row.request.choices:  # a choice is drawn on the host
            uniforms[index, len(row.request.ids) : row.limit] = row.request.uniforms().numpy()
        numbers.append((slot, row.length, len(row.prompt), row.limit))
        stops.append(as_mask(row.request.stop_ids, kv_cache.model.vocab, device))

    slots, length, given, limit = torch.tensor(numbers, device=device).T
    kv_cache.ids[slots, :width] = torch.from_numpy(ids).to(device)
    kv_cache.uniforms[slots, :width] = torch.from_numpy(uniforms).to(device)
    kv_cache.length[slots, 0], kv_cache.given[slots, 0] = length, given
    kv_cache.limit[slots, 0] = limit
    kv_cache.stops[slots] = torch.stack(stops)


def read_completions(kv_cache: PagedCache, rows: Mapping[int, Row]) -> dict[int, Completion]:
    """All that each of these rows has written for its request so far, by its slot."""
    slots = torch.tensor(list(rows), device=kv_cache.model.device)
    width = max(row.length for row in rows.values())
    ids = kv_cache.ids[slots, :width].cpu().numpy()
    logprobs = kv_cache.logprobs[slots, :width].cpu().numpy()
    completions = {}
    for index, (slot, row) in enumerate(rows.items()):
        new = slice(len(row.prompt), row.length)
        all_ids = row.earlier.ids + ids[index, new].tolist()
        all_logprobs = row.earlier.logprobs + logprobs[index, new].tolist()
        completions[slot] = Completion(all_ids, all_logprobs)
    return completions


@lru_cache(maxsize=64)
def as_mask(ids: frozenset[int], vocab: int, device: torch.device) -> Tensor:
    """[vocab] True at these ids."""
    mask = torch.zeros(vocab, dtype=torch.bool)
    mask[torch.tensor(list(ids), dtype=torch.long)] = True
    return mask.to(device)
