"""Paging: which blocks of the KV cache belong to which sequence (vLLM's PagedAttention).

A sequence takes a block at a time as it grows, so it costs only the tokens that it holds. A full
block is never written again, so sequences with the same prefix can all point to one copy of it:

    slot 0    [3] [5] [1]         3 and 5 hold a prompt that both have,
    slot 1    [3] [5] [4] [2]     and the rest is each one's own

A block is free again when no table names it. Block 0 is nobody's: it pads the tables, and takes
what idle slots write.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from sparring.fast.cache_memory import BLOCK, blocks_for
from sparring.fast.decode import PagedCache


class BlockTables:
    """The host's record of PagedCache.tables, and of the blocks that are free."""

    def __init__(self, kv_cache: PagedCache):
        self.kv_cache = kv_cache
        self.tables: list[list[int]] = [[] for _ in range(kv_cache.count)]
        self.users = [0] * kv_cache.memory.blocks  # how many tables name each block
        self.free = list(reversed(range(1, kv_cache.memory.blocks)))
        self.padded = np.zeros(kv_cache.tables.shape, dtype=np.int64)

    def assign(self, slot: int, table: list[int]) -> None:
        for block in table:
            self.users[block] += 1
        for block in self.tables[slot]:
            self.users[block] -= 1
            if self.users[block] == 0:
                self.free.append(block)
        self.tables[slot] = table
        self.padded[slot, : len(table)] = table
        self.padded[slot, len(table) :] = 0

    def held_only_by(self, slots: Iterable[int]) -> int:
        """How many blocks would be free again without these slots."""
        named = Counter(block for slot in slots for block in self.tables[slot])
        return sum(self.users[block] == times for block, times in named.items())

    def allocate(self, slot: int, tokens: int) -> bool:
        """Give a slot room for this many tokens. False, with nothing changed, if there is none."""
        missing = blocks_for(tokens) - len(self.tables[slot])
        if missing > len(self.free):
            return False
        if missing > 0:
            self.assign(slot, self.tables[slot] + [self.free.pop() for _ in range(missing)])
        return True

    def fork(self, source: int, slot: int, tokens: int) -> int:
        """Start a slot with the first `tokens` of another, or of itself. Returns how many it got.

        Full blocks are shared. A last, part-filled one is copied, as the slot will write into it.
        """
        full, rest = divmod(tokens, BLOCK)
        table = self.tables[source][:full]
        if rest:
            last = self.tables[source][full]
            if source == slot and self.users[last] == 1:
                table.append(last)
            elif self.free:
                table.append(self.free.pop())
                self.kv_cache.copy_block(last, table[-1])
            else:
                tokens -= rest
        self.assign(slot, table)
        return tokens

    def merge_equal(self, prompts: Mapping[int, Sequence[int]]) -> None:
        """Slots that were prefilled together keep one copy of each full block that they share."""
        block_of: dict[tuple[int, ...], int] = {}  # by the block before it, and its own ids
        for slot, prompt in prompts.items():
            table = list(self.tables[slot])
            for index in range(len(prompt) // BLOCK):
                before = table[index - 1] if index else 0
                own_ids = prompt[index * BLOCK : (index + 1) * BLOCK]
                table[index] = block_of.setdefault((before, *own_ids), table[index])
            self.assign(slot, table)

    def upload(self) -> None:
        self.kv_cache.tables.copy_(torch.from_numpy(self.padded))
