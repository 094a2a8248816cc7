"""Two ways to make a model faster on x86. Neither changes what it computes, beyond rounding.

Frozen weights are packed once, in 16 bits, in the order that the matrix kernel reads them: oneDNN's
for bf16 on a CPU that has it, and otherwise FBGEMM's. A decode step is bound by reading the
weights, and in fp32 this halves them. Checkpoints are stored in bf16, whose values fp16 also holds;
weights that it would round are left alone. The price is two 16-bit copies, one for each direction
of the product, and in fp32 a little more rounding: SmolLM2's logits are 2e-4 from those in fp64,
where the plain product's are 1e-4.

In the update, the start that all rows share, such as a game's rules, attends once and not once a
row.
"""

from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Linear, Model, product
from sparring.fast.decode import attend_to_cache
from sparring.fast.prefixes import PrefixTree, attend_in_rows

# Past this, the causal kernel gains more by skipping the future than a mask gains by sharing.
LONG_ROW = 1024


def worth_speeding_up(model: Model) -> bool:
    """Tiny models gain nothing, and large ones need the memory."""
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    size = sum(weight.numel() for weight in model.parameters())
    return x86 and model.rank > 0 and 2e7 < size < 1e9


def fits_in_fp16(weight: Tensor) -> bool:
    rounding = (weight.half().float() - weight.float()).abs().max()
    return bool(rounding < 1e-7)  # about the smallest step that fp16 has


@cache
def has_bf16_kernel() -> bool:
    """Can oneDNN multiply in bf16 here, and add an adapter's change before it rounds?"""
    x = torch.ones(1, 2, dtype=torch.bfloat16)
    weight = torch.tensor([[256, 1]]).bfloat16()
    try:
        in_order = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        total = multiply(x, in_order, torch.ones(1, 1, dtype=torch.bfloat16))
    except (AttributeError, RuntimeError):
        return False
    return total.item() == 258  # bf16 has no 257, so with two roundings this is 256


def is_for_onednn(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and has_bf16_kernel()


def packed(weight: Tensor) -> Any:
    if is_for_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return torch.ops.quantized.linear_prepack_fp16(weight.float(), None)


def multiply(x: Tensor, weight: Any, change: Tensor | None = None) -> Tensor:
    """x·Wᵀ + change, rounded once. Naming an overload saves torch the search for it."""
    if not isinstance(weight, Tensor):  # FBGEMM's, which computes in fp32
        y = torch.ops.quantized.linear_dynamic_fp16.default(x.float(), weight)
        return (y if change is None else y.add_(change)).to(x.dtype)
    if change is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, change, weight, None, "add")


class Packed:
    """A stand-in for model.product, for one frozen weight."""

    def __init__(self, weight: Tensor):
        self.weight, self.forward = weight, packed(weight)

    @cached_property
    def backward(self) -> Any:
        return packed(self.weight.T.contiguous())

    def __call__(
        self, x: Tensor, weight: Tensor, low_rank: Tensor | None = None, b: Tensor | None = None
    ) -> Tensor:
        if weight is not self.weight:  # a fork's Linear has changed it
            return product(x, weight, low_rank, b)
        change = None if low_rank is None or b is None else F.linear(low_rank, b)
        if torch.is_grad_enabled():
            return Product.apply(x, self, change)
        return multiply(x, self.forward, change)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Packed, change: Tensor | None) -> Tensor:
        context.weight = weight
        return multiply(x, weight.forward, change)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        x_needs_one, _, change_needs_one = context.needs_input_grad
        of_x = multiply(gradient, context.weight.backward) if x_needs_one else None
        return of_x, None, gradient if change_needs_one else None


def attend_from_trunk(tree: PrefixTree, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As attend_in_rows, but the trunk, which all rows start with, attends only once."""
    width = tree.rows.shape[1]
    dtype = q.dtype
    group = q.shape[1] // k.shape[1]
    if width > LONG_ROW:
        return attend_in_rows(tree, q, k, v)
    trunk = min(int((tree.rows == torch.arange(width)).all(dim=0).sum()), width - 1)
    # On short rows the bf16 kernel's backward pass is the slower one.
    q, k, v = q.float(), k.float(), v.float()

    def attend(rows: Tensor, first: int) -> Tensor:
        """[rows, places] nodes -> [rows × (places − first), heads, dim]."""
        places = torch.arange(rows.shape[1])
        visible = places <= places[first:, None].repeat_interleave(group, dim=0)
        queries = F.embedding(rows[:, first:], q.flatten(1)).unflatten(2, q.shape[1:])
        keys, values = (F.embedding(rows, x.flatten(1)).unflatten(2, x.shape[1:]) for x in (k, v))
        attended = attend_to_cache(queries, keys.transpose(1, 2), values.transpose(1, 2), visible)
        return attended.flatten(0, 1)

    places = tree.places[trunk:]
    branches = attend(tree.rows, trunk).index_select(0, places - trunk * (places // width + 1))
    parts = [attend(tree.rows[:1, :trunk], 0), branches] if trunk else [branches]
    return torch.cat(parts).to(dtype)


def pack_weights(model: Model) -> None:
    owners: list[tuple[Any, Tensor]] = [(m, m.weight) for m in model.modules() if type(m) is Linear]
    # A CPU or a build of PyTorch without the kernel keeps the plain one.
    with suppress(AttributeError, RuntimeError):
        for owner, weight in [*owners, (model, model.head)]:
            if not weight.requires_grad and (is_for_onednn(weight) or fits_in_fp16(weight)):
                owner.product = Packed(weight)
