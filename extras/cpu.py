"""Faster fp32 products on x86: frozen weights are laid out once in the order that oneDNN reads them.

PyTorch's default library lays a weight out anew for every product, which is most of the cost when a
decode step has few rows. The price is two more copies of the weights, one for each direction.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from model import Linear, Model


def worth_packing(model: Model, device: torch.device) -> bool:
    """Tiny models gain nothing, and large ones need the memory."""
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    frozen_fp32 = model.rank > 0 and model.dtype == torch.float32
    return device.type == "cpu" and x86 and frozen_fp32 and 2e7 < sum(p.numel() for p in model.parameters()) < 5e8


def product(x: Tensor, packed: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


class FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, packed_transpose: Tensor) -> Tensor:
        ctx.packed_transpose = packed_transpose
        return product(x, packed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient, ctx.packed_transpose), None, None


def multiply(packed: Tensor, packed_transpose: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return FrozenProduct.apply(x, packed, packed_transpose) if x.requires_grad else product(x, packed)


def pack_weights(model: Model) -> None:
    """Call it after loading: later changes to the frozen weights are not seen."""
    pack = torch.ops.mkldnn._reorder_linear_weight  # (weight, the number of rows to expect)
    owners: list[Linear | Model] = [model, *(module for module in model.modules() if isinstance(module, Linear))]
    for owner in owners:
        weight = owner.head if isinstance(owner, Model) else owner.weight
        owner.product = partial(multiply, pack(weight, 32), pack(weight.T.contiguous(), 512))
