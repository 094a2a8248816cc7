"""Faster fp32 products on x86: frozen weights are packed once, in 16 bits, in the order that FBGEMM reads them.

A decode step is bound by reading the weights, and this halves them. Checkpoints are stored in bf16,
whose values fp16 also holds; weights that it would round are left alone. The arithmetic stays fp32.
The price is two half-size copies, one for each direction of the product, and a little more rounding:
SmolLM2's logits are 2e-4 from those in fp64, where the plain product's are 1e-4.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from model import Linear, Model


def worth_packing(model: Model, device: torch.device) -> bool:
    """Tiny models gain nothing, and large ones need the memory."""
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    frozen_fp32 = model.rank > 0 and model.dtype == torch.float32
    return device.type == "cpu" and x86 and frozen_fp32 and 2e7 < sum(p.numel() for p in model.parameters()) < 1e9


class Packed:
    def __init__(self, weight: Tensor):
        self.weight, self.forward = weight, torch.ops.quantized.linear_prepack_fp16(weight, None)

    @cached_property
    def backward(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self.weight.T.contiguous(), None)

    def __call__(self, x: Tensor, _weight: Tensor) -> Tensor:
        return Product.apply(x, self) if x.requires_grad else torch.ops.quantized.linear_dynamic_fp16(x, self.forward)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, packed: Packed) -> Tensor:
        context.packed = packed
        return torch.ops.quantized.linear_dynamic_fp16(x, packed.forward)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.quantized.linear_dynamic_fp16(gradient, context.packed.backward), None


def pack_weights(model: Model) -> None:
    """Call it after loading: later changes to the frozen weights are not seen."""
    owners: list[tuple[Model | Linear, Tensor]] = [(m, m.weight) for m in model.modules() if isinstance(m, Linear)]
    with suppress(AttributeError, RuntimeError):  # a build of PyTorch without FBGEMM keeps the plain product
        for owner, weight in [*owners, (model, model.head)]:
            if (weight.half().float() - weight).abs().max() < 1e-7:  # fp16's smallest step is 6e-8
                owner.product = Packed(weight)
