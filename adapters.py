"""Adapters: several policies on one set of weights.

A model holds one live set of weights, in the dtype that it computes in. An *adapter* is a named
fp32 copy of the weights that train: LoRA's A and B, or everything when the rank is 0. `use` copies
one in. So small updates are not rounded away, the base never changes, and CUDA graphs stay valid.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from prefixes import PrefixTree

# A parameter, and a part of it that files store under one name.
Block = tuple[Tensor, tuple[slice, ...]]
ALL = slice(None)
# Gradient checkpointing: keep a function's inputs, and run it again in the backward pass.
recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Adapted(nn.Module):
    """All that the rest of the code asks of a model: hidden states, logits, and named adapters."""

    def __init__(
        self, vocab: int, device: torch.device, dtype: torch.dtype, rank: int, alpha: float
    ):
        super().__init__()
        self.vocab = vocab  # lowered to the tokenizer's size when the head has spare rows
        self.device, self.dtype, self.rank, self.alpha = device, dtype, rank, alpha
        self.source, self.fingerprint = "", ""  # the hub id or folder that it came from
        self.revision: str | None = None
        self.trained: dict[str, Block] = {}  # under their names in a Hugging Face or PEFT file
        self.adapters: dict[str, dict[str, Tensor]] = {}

    def hidden(self, tree: PrefixTree, recompute: bool = False) -> Tensor:
        """[nodes, hidden], with no cache. `recompute` turns on gradient checkpointing."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocab] in fp32."""
        raise NotImplementedError

    def add_adapter(self, name: str, seed: int = 0, noise: float = 0.0) -> None:
        """An adapter that changes nothing yet; or a little, if B starts as `noise`."""
        generator = torch.Generator().manual_seed(seed)
        self.adapters[name] = {}
        for key, (weight, part) in self.trained.items():
            shape = weight[part].shape
            if "lora_A" in key:  # uniform, as in PEFT
                start = (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
            elif "lora_B" in key:
                start = noise * torch.randn(shape, generator=generator)
            else:  # all weights train, and start from the base's
                start = weight[part].detach()
            self.adapters[name][key] = start.to(self.device, torch.float32, copy=True)

    @torch.no_grad()
    def use(self, name: str) -> None:
        """Make this adapter the one that the model computes with."""
        for key, (weight, part) in self.trained.items():
            weight[part] = self.adapters[name][key]

    def collect_gradients(self, name: str) -> None:
        """Move what a backward pass left on the live weights to the adapter's fp32 gradient."""
        for key, (weight, part) in self.trained.items():
            total = self.adapters[name][key].grad
            if weight.grad is not None and total is not None:
                total += weight.grad[part]
        self.zero_grad()
