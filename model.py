"""The decoder of Qwen3, Qwen2 and Llama, with LoRA adapters.

    x = embed(tokens)
    in each layer:  x += attention(norm(x));  x += mlp(norm(x))
    logits = head(norm(x))
    a projection with LoRA:  y = W x + (alpha / rank) · B A x

Tokens are a flat list with their positions; there is no batch axis. The `attend` function that is
passed in decides who may look at whom, so training, prefill and decoding share every line here.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapters import ALL, Adapted, Block, recomputed
from prefixes import PrefixTree

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> the shape of q
# (x, W) -> x Wᵀ; engine/cpu.py has a faster one for CPUs.
Product = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Config:
    """A model's sizes, and the few ways in which the three families differ."""

    vocab: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    rope_theta: float
    norm_eps: float = 1e-6
    tied: bool = True  # the head is the embedding
    qk_norm: bool = False  # Qwen3
    qkv_bias: bool = False  # Qwen2
    llama3_rope: tuple[float, float, float, int] | None = None  # factor, low, high, context


class Linear(nn.Module):
    """Several projections of one input, such as q, k and v, stacked into one matrix product.

    Each has its own LoRA: their As are stacked too, and their Bs are the diagonal blocks of one B.
    """

    def __init__(
        self, inputs: int, outputs: dict[str, int], rank: int, scale: float, bias: bool = False
    ):
        super().__init__()
        self.outputs, self.rank, self.scale = outputs, rank, scale
        self.product: Product = F.linear
        width = sum(outputs.values())
        self.weight = nn.Parameter(torch.empty(width, inputs))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self.lora_a = nn.Parameter(torch.empty(rank * len(outputs), inputs))
        self.lora_b = nn.Parameter(torch.empty(width, rank * len(outputs)))

    def forward(self, x: Tensor) -> Tensor:
        # The adapter goes first: a recomputed layer can then stop short of its last large product.
        # Its scale is not add_'s alpha, which torch.compile gets wrong here.
        change = None
        if self.rank:
            low_rank = self.scale * F.linear(x, self.lora_a)  # [tokens, rank × projections]
            change = F.linear(low_rank, self.lora_b)
        y = self.product(x, self.weight)
        if change is not None:
            y = y.add_(change)
        return y if self.bias is None else y + self.bias

    def blocks(self) -> Iterator[tuple[str, Block]]:
        """Each projection's part of the stacked weights, under its name in a checkpoint."""
        start = 0
        for index, (name, width) in enumerate(self.outputs.items()):
            rows = slice(start, start + width)
            ranks = slice(index * self.rank, (index + 1) * self.rank)
            start += width
            yield f"{name}.weight", (self.weight, (rows,))
            if self.bias is not None:
                yield f"{name}.bias", (self.bias, (rows,))
            if self.rank:
                yield f"{name}.lora_A.weight", (self.lora_a, (ranks,))
                yield f"{name}.lora_B.weight", (self.lora_b, (rows, ranks))


def rope_frequencies(config: Config) -> Tensor:
    """[head_dim / 2] radians that each pair of channels turns from one position to the next."""
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    frequencies = 1 / config.rope_theta**exponents
    # Slow channels are slowed further, fast ones kept, those between blended.
    if config.llama3_rope:
        factor, low, high, context = config.llama3_rope
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    return frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: channels i and i + head_dim/2 turn together. `sin` has its first half negated."""
    halves_swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return torch.addcmul(x * cos, halves_swapped, sin)  # x·cos + halves_swapped·sin


def attend_in_rows(tree: PrefixTree, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention with no cache, for training. q, k and v are [nodes, heads, head_dim].

    Rows are right-padded, unmasked and have equal head counts: every fused kernel takes this case.
    """
    group = q.shape[1] // k.shape[1]  # query heads that share one KV head
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    q, k, v = (tree.to_rows(x).transpose(1, 2) for x in (q, k, v))  # [rows, heads, width, dim]
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return tree.to_nodes(attended.transpose(1, 2))


class Layer(nn.Module):
    """Attention, then a gated MLP. It is cut at the attention, which the caller supplies."""

    def __init__(self, c: Config, rank: int, scale: float):
        super().__init__()
        self.config = c
        linear = partial(Linear, rank=rank, scale=scale)
        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.qkv = linear(c.hidden, qkv, bias=c.qkv_bias)
        self.out = linear(q, {"self_attn.o_proj": c.hidden})
        self.gate_up = linear(c.hidden, {"mlp.gate_proj": c.mlp, "mlp.up_proj": c.mlp})
        self.down = linear(c.mlp, {"mlp.down_proj": c.hidden})
        self.attention_norm = nn.RMSNorm(c.hidden, c.norm_eps)
        self.mlp_norm = nn.RMSNorm(c.hidden, c.norm_eps)
        self.q_norm = nn.RMSNorm(c.head_dim, c.norm_eps) if c.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(c.head_dim, c.norm_eps) if c.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.before_attention(x, cos, sin)
        attended = attend(q, k, v).flatten(1)  # [tokens, heads × head_dim]
        return self.after_attention(x, attended)

    def before_attention(
        self, x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        c = self.config
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (-1, c.head_dim))
        q, k, v = qkv.split([c.heads, c.kv_heads, c.kv_heads], dim=1)  # [tokens, heads, head_dim]
        return rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin), v

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)  # [tokens, hidden]
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=1)  # [tokens, mlp]
        return x + self.down(F.silu(gate) * up)

    def blocks(self) -> Iterator[tuple[str, Block]]:
        for linear in (self.qkv, self.out, self.gate_up, self.down):
            yield from linear.blocks()
        norms = {
            "input_layernorm": self.attention_norm,
            "post_attention_layernorm": self.mlp_norm,
            "self_attn.q_norm": self.q_norm,
            "self_attn.k_norm": self.k_norm,
        }
        for name, norm in norms.items():
            if isinstance(norm, nn.RMSNorm):
                yield f"{name}.weight", (norm.weight, (ALL,))


class Model(Adapted):
    """The whole decoder. It is built with all weights zero, and training/weights.py fills them."""

    def __init__(
        self, c: Config, device: torch.device, dtype: torch.dtype, rank: int = 0, alpha: float = 0
    ):
        super().__init__(c.vocab, device, dtype, rank, alpha)
        self.config = c
        with torch.device("meta"):  # shapes only, so that no fp32 copy is ever allocated
            self.embedding = nn.Parameter(torch.empty(c.vocab, c.hidden))
            self.untied_head = None if c.tied else nn.Parameter(torch.empty(c.vocab, c.hidden))
            layers = [Layer(c, rank, alpha / max(rank, 1)) for _ in range(c.layers)]
            self.layers = nn.ModuleList(layers)
            self.norm = nn.RMSNorm(c.hidden, c.norm_eps)
        self.to(dtype).to_empty(device=device).requires_grad_(False)
        for parameter in self.parameters():
            parameter.zero_()
        self.product: Product = F.linear
        self.attend_in_tree = attend_in_rows  # engine/cpu.py has a faster one for CPUs
        self.frequencies = rope_frequencies(c).to(device)

        # Every weight under the name that it has in a Hugging Face or PEFT file.
        self.blocks: dict[str, Block] = {}
        for index, layer in enumerate(layers):
            for name, block in layer.blocks():
                self.blocks[f"model.layers.{index}.{name}"] = block
        self.blocks["model.embed_tokens.weight"] = (self.embedding, (ALL,))
        self.blocks["model.norm.weight"] = (self.norm.weight, (ALL,))
        if not c.tied:
            self.blocks["lm_head.weight"] = (self.head, (ALL,))
        for name, (weight, part) in self.blocks.items():
            if rank == 0 or "lora_" in name:
                self.trained[name] = (weight.requires_grad_(True), part)

    @property
    def head(self) -> Tensor:
        return self.embedding if self.untied_head is None else self.untied_head

    def route(self, is_second: Tensor) -> None:
        """A model has one live adapter. That of engine/pairs.py has two, and is told here which."""

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens] -> RoPE's cos and sin, each [tokens, 1, head_dim]"""
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, recompute: bool = False
    ) -> Tensor:
        """[tokens] ids and positions -> [tokens, hidden]"""
        x = F.embedding(tokens, self.embedding)
        cos, sin = self.angles(positions)
        for index, layer in enumerate(self.layers):
            inputs = (x, cos, sin, partial(attend, index))
            x = recomputed(layer, *inputs) if recompute else layer(*inputs)
        return self.norm(x)

    def hidden(self, tree: PrefixTree, recompute: bool = False) -> Tensor:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.attend_in_tree(tree, q, *tree.with_latents(layer, k, v))

        return self(tree.tokens, tree.positions, attend, recompute)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.product(hidden, self.head)
        if self.vocab < self.config.vocab:  # the head has spare rows that are no token
            logits = logits[:, : self.vocab]
        return logits.float()
