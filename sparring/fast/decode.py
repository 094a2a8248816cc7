"""Decoding on a paged KV cache: prefill, and one step that adds a token to every live row.

The cache is one long array, cut into *blocks*. Each sequence has a *slot*, with a table of its
blocks, so the key for its position p is at this *place*, and the value likewise:

    keys[table[p // BLOCK], p % BLOCK]

A slot with `length` ids has keys and values for all but the last; the step reads that last id, and
writes the next one after it.

The step is a function of fixed-shape tensors. It never reads a value back to Python, and its random
numbers are drawn beforehand, so CUDA can replay it as a graph and the CPU can simply call it.
blocks.py fills in the tables, and scheduler.py decides which sequence gets which slot.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Config, Model
from sampler import Sampling, sample_tokens
from sparring.fast.cache_memory import BLOCK, CacheMemory, blocks_for, cache_dtype
from sparring.fast.prefixes import pack

# It stores each row's new key and value, and then attends: (q, k, v, cached keys, cached values).
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Kernel = Callable[["PagedCache", Tensor, int], Attention]  # see masked_attention
Draw = Callable[[Tensor, Tensor, Sampling], tuple[Tensor, Tensor]]  # see sample_tokens


def attend_to_cache(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """q [rows, new, heads, dim] over keys and values [rows, kv_heads, span, dim] -> the shape of q.

    The heads that share a KV head are folded into the query axis, so the cache is not copied.
    """
    rows, new, _, dim = q.shape
    kv_heads = keys.shape[1]
    grouped = q.reshape(rows, new, kv_heads, -1, dim).transpose(1, 2)
    folded = grouped.flatten(2, 3)  # [rows, kv_heads, new × group, dim]
    out = F.scaled_dot_product_attention(folded, keys, values, attn_mask=mask)
    return out.unflatten(2, (new, -1)).transpose(1, 2).reshape(q.shape)


def masked_attention(kv_cache: "PagedCache", length: Tensor, span: int) -> Attention:
    """For one new token in each of the first rows, whose [rows, 1] lengths are at most `span`.

    It copies each row's keys and values out of their blocks. paged.py and sparse.py need not.
    """
    places = kv_cache.last_places(length)
    mask = kv_cache.mask(length - 1, span)
    read = kv_cache.reader(kv_cache.range[: len(length)], span)

    def attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys[places], values[places] = k.to(keys.dtype), v.to(keys.dtype)
        return attend_to_cache(q[:, None], read(keys), read(values), mask)[:, 0]

    return attention


def weights_in(c: Config) -> int:
    """Those that a decode step reads: of its projections and its head."""
    attention = 2 * (c.heads + c.kv_heads) * c.head_dim
    return c.hidden * (c.vocab + c.layers * (attention + 3 * c.mlp))


class PagedCache:
    """Keys and values for `count` sequences of up to `context` tokens, and how far each has got.

    Prefill and decode only inside `memory.in_use()`.
    """

    def __init__(
        self, model: Model, count: int, context: int, blocks: int = 0, on_card: bool = False
    ):
        self.model, self.count, self.context = model, count, context
        c, width = model.config, blocks_for(context)
        blocks = blocks or count * width
        self.memory = CacheMemory(c, blocks, model.device, model.dtype, on_card)
        with torch.device(model.device):
            self.tables = torch.zeros(count, width, dtype=torch.long)
            self.ids = torch.zeros(count, context + 1, dtype=torch.long)  # a spare for full rows
            self.logprobs = torch.zeros(count, context + 1)
            self.uniforms = torch.zeros(count, context + 1)  # each position's random number
            self.length = torch.ones(count, 1, dtype=torch.long)  # ids that the row has so far
            self.given = torch.ones(count, 1, dtype=torch.long)  # of those, the prompt's
            self.limit = torch.ones(count, 1, dtype=torch.long)  # live while length < limit
            self.stops = torch.zeros(count, model.vocab, dtype=torch.bool)
            self.hidden = torch.zeros(count, c.hidden, dtype=model.dtype)  # at its last live step
            self.range = torch.arange(max(count, context))
        # kernels.py may put faster ones in their place.
        self.kernel: Kernel = masked_attention
        self.draw: Draw = sample_tokens

    def follow_dtype(self) -> None:
        """The model may have changed its precision. What is cached, and every graph, is dropped."""
        self.memory.release()
        self.memory.dtype = cache_dtype(self.memory.on_card, self.model.dtype)
        self.hidden = torch.zeros_like(self.hidden, dtype=self.model.dtype)

    def places(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Where [rows] slots keep their [rows, n] positions: the blocks, and where in them."""
        return self.tables[slots].gather(1, positions // BLOCK), positions % BLOCK

    def last_places(self, length: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the last id of each of the first rows. Both are [rows]."""
        blocks, in_block = self.places(self.range[: len(length)], length - 1)
        return blocks[:, 0], in_block[:, 0]

    def reader(self, slots: Tensor, span: int) -> Callable[[Tensor], Tensor]:
        """A function from a layer's keys or values to these slots': [rows, kv_heads, span, dim]."""
        blocks = self.tables[slots, : blocks_for(span)]  # [rows, width]

        def read(cached: Tensor) -> Tensor:
            rows = cached.index_select(0, blocks.flatten()).view(len(slots), -1, *cached.shape[2:])
            return rows[:, :span].transpose(1, 2).to(self.model.dtype)

        return read

    def mask(self, positions: Tensor, span: int) -> Tensor:
        """The causal mask for queries at [rows, new] positions: [rows, 1, new × group, span]."""
        group = self.model.config.heads // self.model.config.kv_heads
        queries = positions[:, None, :, None, None].expand(-1, -1, -1, group, -1)
        is_future = self.range[:span] > queries  # [rows, 1, new, group, span]
        mask = torch.zeros_like(is_future, dtype=self.model.dtype)
        return mask.masked_fill_(is_future, -torch.inf).flatten(2, 3)

    def prefill(
        self, slots: Sequence[int], sequences: Sequence[Sequence[int]], cached: Sequence[int]
    ) -> None:
        """Bring each slot's cache from the first `cached[i]` ids of its sequence to all of them."""
        tree = pack(sequences, self.model.device, cached)
        index = torch.tensor(slots, device=self.model.device)
        positions = tree.positions[tree.rows]  # [rows, new]
        span = max(map(len, sequences))
        mask = self.mask(positions, span)
        read = self.reader(index, span)
        places = self.places(index, positions)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.memory.layers[layer]
            k, v = tree.with_latents(layer, k, v)
            keys[places] = tree.to_rows(k).to(keys.dtype)
            values[places] = tree.to_rows(v).to(keys.dtype)
            return tree.to_nodes(attend_to_cache(tree.to_rows(q), read(keys), read(values), mask))

        self.model(tree.tokens, tree.positions, attend)

    def step(self, rows: int, span: int, sampling: Sampling) -> None:
        """Advance the live ones of the first `rows` slots, none longer than `span`, by one token.

        A finished row goes through the motions, but writes only past the end of what it holds.
        """
        self.forward(rows, span)
        self.sample(rows, sampling)

    def forward(self, rows: int, span: int) -> None:
        """Read each row's last id, and keep the live rows' hidden states."""
        length, limit, ids = self.length[:rows], self.limit[:rows], self.ids[:rows]
        last = length - 1  # [rows, 1]
        attention = self.kernel(self, length, span)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attention(q, k, v, *self.memory.layers[layer])

        hidden = self.model(ids.gather(1, last)[:, 0], last[:, 0], attend)
        self.hidden[:rows] = torch.where(length < limit, hidden, self.hidden[:rows])

    def sample(self, rows: int, sampling: Sampling) -> None:
        """Draw each row's next id from its hidden state."""
        length, limit, ids = self.length[:rows], self.limit[:rows], self.ids[:rows]
        uniforms = self.uniforms[:rows].gather(1, length)
        is_live = length < limit
        tokens, logprobs = self.draw(self.model.logits(self.hidden[:rows]), uniforms, sampling)

        # A row that is still reading its prompt keeps the prompt's id in place of the drawn one.
        sampled = length >= self.given[:rows]
        ids.scatter_(1, length, torch.where(sampled, tokens, ids.gather(1, length)))
        self.logprobs[:rows].scatter_(1, length, logprobs)

        # Live rows grow by one. A stop token ends a row, by bringing its limit down to its length.
        length += is_live
        stopped = sampled & self.stops[:rows].gather(1, tokens)
        limit.copy_(torch.where(stopped, length, limit))

    def ends(self, rows: int, tokens: int) -> tuple[list[int], list[int], list[list[int]]]:
        """The first rows' lengths, limits and last `tokens` ids, in one read from the device."""
        length, limit = self.length[:rows], self.limit[:rows]
        positions = (length + torch.arange(-tokens, 0, device=length.device)).clamp(min=0)
        state = torch.cat([length, limit, self.ids[:rows].gather(1, positions)], dim=1).tolist()
        return [row[0] for row in state], [row[1] for row in state], [row[2:] for row in state]

    def copy_block(self, source: int, target: int) -> None:
        self.memory.whole[:, :, target] = self.memory.whole[:, :, source]

    def move(self, source: int, target: int) -> None:
        """Carry a row to another slot. Its blocks stay put, and blocks.py moves its table."""
        by_position = (self.ids, self.logprobs, self.uniforms)
        for state in (*by_position, self.length, self.given, self.limit, self.stops):
            state[target] = state[source]

    def park(self, slot: int | slice) -> None:
        """An idle slot may still pad a CUDA graph's batch, and should then cost next to nothing."""
        self.length[slot], self.limit[slot], self.ids[slot, 0] = 1, 0, 0
