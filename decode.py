"""Decoding on a static KV cache: prefill, and one step that adds a token to every live row.

The cache has a fixed number of *slots*, each room for one sequence. A slot with `length` ids has
keys and values for all but the last; the step reads that last id, and writes the next one after it.

The step is a function of fixed-shape tensors. It never reads a value back to Python, and its random
numbers are drawn beforehand, so CUDA can replay it as a graph and the CPU can simply call it.
Which sequence gets which slot is decided in sampler.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Model
from prefixes import pack

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, cached keys, cached values)


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn from the logits."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # these two are for evaluation: the loss knows nothing of them
    top_p: float = 1.0


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob: both [rows, 1].

    `logits` is [rows, vocab], and is overwritten. `uniform` is [rows, 1], with numbers in [0, 1).
    """
    p = logits.div_(sampling.temperature or 1.0).softmax(dim=1)
    if sampling.temperature == 0:
        tokens = p.argmax(dim=1, keepdim=True)
    elif sampling.top_k or sampling.top_p < 1:
        vocab = p.shape[1]
        best, ids = p.topk(min(sampling.top_k or vocab, vocab))  # [rows, k], likeliest first
        totals = best.cumsum(dim=1)
        in_nucleus = totals - best < sampling.top_p * totals[:, -1:]
        tokens = ids.gather(1, invert_cdf(best * in_nucleus, uniform))
    else:
        tokens = invert_cdf(p, uniform)
    return tokens, p.gather(1, tokens).log()


def invert_cdf(p: Tensor, uniform: Tensor) -> Tensor:
    """The first index whose running total reaches a point in (0, total]: never one with p = 0."""
    totals = p.cumsum(dim=1)
    return torch.searchsorted(totals, (1 - uniform) * totals[:, -1:]).clamp(max=p.shape[1] - 1)


def attend_to_cache(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """q [rows, new, heads, dim] over keys and values [rows, kv_heads, span, dim] -> the shape of q.

    The heads that share a KV head are folded into the query axis, so the cache is not copied.
    """
    rows, new, _, dim = q.shape
    kv_heads = keys.shape[1]
    grouped = q.reshape(rows, new, kv_heads, -1, dim).transpose(1, 2)
    folded = grouped.flatten(2, 3)  # [rows, kv_heads, new × group, dim]
    out = F.scaled_dot_product_attention(folded, keys, values, attn_mask=mask)
    return out.unflatten(2, (new, -1)).transpose(1, 2).reshape(q.shape)


class KVCache:
    """Keys and values for `count` sequences of `context` tokens, and how far each has got."""

    def __init__(self, model: Model, count: int, context: int):
        self.model, self.count, self.context = model, count, context
        c = model.config
        with torch.device(model.device):
            # Zeros, not empty memory: a NaN under the mask would still reach the output.
            shape = (c.layers, 2, count, c.kv_heads, context, c.head_dim)  # 2: keys and values
            self.cache = torch.zeros(shape, dtype=model.dtype)
            self.ids = torch.zeros(count, context + 1, dtype=torch.long)  # a spare for full rows
            self.logprobs = torch.zeros(count, context + 1)
            self.uniforms = torch.zeros(count, context + 1)  # each position's random number
            self.length = torch.ones(count, 1, dtype=torch.long)  # ids that the row has so far
            self.given = torch.ones(count, 1, dtype=torch.long)  # of those, the prompt's
            self.limit = torch.ones(count, 1, dtype=torch.long)  # live while length < limit
            self.stops = torch.zeros(count, model.vocab, dtype=torch.bool)
            self.banned = torch.zeros(count, model.vocab, dtype=torch.bool)
            self.range = torch.arange(max(count, context))
        # On CUDA, engine/flash.py puts a faster one in its place.
        self.attention: Callable[[Tensor, int], Attention] = self.masked_attention

    def mask(self, positions: Tensor, span: int) -> Tensor:
        """The causal mask for queries at [rows, new] positions: [rows, 1, new × group, span]."""
        group = self.model.config.heads // self.model.config.kv_heads
        queries = positions[:, None, :, None, None].expand(-1, -1, -1, group, -1)
        is_future = self.range[:span] > queries  # [rows, 1, new, group, span]
        mask = torch.zeros_like(is_future, dtype=self.model.dtype)
        return mask.masked_fill_(is_future, -torch.inf).flatten(2, 3)

    def masked_attention(self, length: Tensor, span: int) -> Attention:
        """For one new token in each row, which may look at the row's first `length` places."""
        mask = self.mask(length - 1, span)

        def attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attend_to_cache(q[:, None], keys[:, :, :span], values[:, :, :span], mask)[:, 0]

        return attention

    def prefill(
        self, slots: Sequence[int], sequences: Sequence[Sequence[int]], cached: Sequence[int]
    ) -> None:
        """Bring each slot's cache from the first `cached[i]` ids of its sequence to all of them."""
        tree = pack(sequences, self.model.device, cached)
        index = torch.tensor(slots, device=self.model.device)
        positions = tree.positions[tree.rows]  # [rows, new]
        span = max(map(len, sequences))
        mask = self.mask(positions, span)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.cache[layer]
            k, v = tree.with_latents(layer, k, v)
            keys[index[:, None], :, positions] = tree.to_rows(k)
            values[index[:, None], :, positions] = tree.to_rows(v)
            keys, values = keys[index, :, :span], values[index, :, :span]
            return tree.to_nodes(attend_to_cache(tree.to_rows(q), keys, values, mask))

        self.model(tree.tokens, tree.positions, attend)

    def step(self, rows: int, span: int, sampling: Sampling) -> None:
        """Advance the live ones of the first `rows` slots, none longer than `span`, by one token.

        A finished row goes through the motions, but writes only past the end of what it holds.
        """
        length, limit, ids = self.length[:rows], self.limit[:rows], self.ids[:rows]
        last = length - 1  # [rows, 1]
        index, positions = self.range[:rows], last[:, 0]
        attention = self.attention(length, span)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.cache[layer]
            keys[index, :, positions] = k
            values[index, :, positions] = v
            return attention(q, keys[:rows], values[:rows])

        # Read each row's last id, and draw the next.
        hidden = self.model(ids.gather(1, last)[:, 0], positions, attend)
        logits = self.model.logits(hidden).masked_fill_(self.banned[:rows], -torch.inf)
        tokens, logprobs = draw(logits, self.uniforms[:rows].gather(1, length), sampling)

        # A row that is still reading its prompt keeps the prompt's id in place of the drawn one.
        sampled = length >= self.given[:rows]
        ids.scatter_(1, length, torch.where(sampled, tokens, ids.gather(1, length)))
        self.logprobs[:rows].scatter_(1, length, logprobs)

        # Live rows grow by one. A stop token ends a row, by bringing its limit down to its length.
        length += length < limit
        stopped = sampled & self.stops[:rows].gather(1, tokens)
        limit.copy_(torch.where(stopped, length, limit))

    def copy_cache(self, source: int, target: int, tokens: int) -> None:
        self.cache[:, :, target, :, :tokens] = self.cache[:, :, source, :, :tokens]

    def move(self, source: int, target: int, tokens: int) -> None:
        """Carry a row of `tokens` ids to another slot, and leave the old one finished."""
        self.copy_cache(source, target, tokens)
        for state in (self.ids, self.logprobs, self.uniforms, self.length, self.given, self.limit):
            state[target] = state[source]
        self.stops[target], self.banned[target] = self.stops[source], self.banned[source]
        self.limit[source] = 0


Slots = KVCache  # a name from the first release
