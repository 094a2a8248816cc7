"""Two LoRA adapters in one batch, so that a challenge need not wait for other duels' drafts.

    y = W x + (alpha / rank) · [B₁ B₂] (gate ⊙ [A₁; A₂] x)

Each token's gate keeps its own adapter's half, and zeroes the other. The base weights, which are
nearly all of the cost, are read once for both.
"""

from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Linear, Model


class PairedLinear(nn.Module):
    def __init__(self, single: Linear):
        super().__init__()
        self.single = single
        self.lora_a = nn.Parameter(torch.cat([single.lora_a] * 2, dim=0), requires_grad=False)
        self.lora_b = nn.Parameter(torch.cat([single.lora_b] * 2, dim=1), requires_grad=False)
        self.gate = single.weight.new_ones(1, 2, 1)  # [tokens or 1, 2, 1]

    def forward(self, x: Tensor) -> Tensor:
        single = self.single
        low_rank = F.linear(x, self.lora_a).unflatten(1, (2, -1)) * self.gate
        change = F.linear(single.scale * low_rank.flatten(1), self.lora_b)
        y = single.product(x, single.weight).add_(change)
        return y if single.bias is None else y + single.bias


class PairedModel(Model):
    """For sampling only. It shares its base weights with the model that trains."""

    def __init__(self, model: Model):
        vars(self).update(vars(model))
        self._modules = dict(model._modules)
        self.linears: list[PairedLinear] = []
        self.layers = nn.ModuleList(copy(layer) for layer in model.layers)
        for layer in self.layers:
            layer._modules = dict(layer._modules)
            for name, single in list(layer.named_children()):
                if isinstance(single, Linear):
                    self.linears.append(PairedLinear(single))
                    setattr(layer, name, self.linears[-1])

    @torch.no_grad()
    def use_both(self, first: str, second: str) -> None:
        for half, name in enumerate((first, second)):
            self.use(name)
            for linear in self.linears:
                linear.lora_a.chunk(2, dim=0)[half].copy_(linear.single.lora_a)
                linear.lora_b.chunk(2, dim=1)[half].copy_(linear.single.lora_b)

    def route(self, is_second: Tensor) -> None:
        gate = torch.stack([~is_second, is_second], dim=1).to(self.dtype)
        for linear in self.linears:
            vars(linear)["gate"] = gate  # past nn.Module's own setter, which is slow
