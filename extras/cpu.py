"""Faster fp32 decoding on x86: frozen weights are laid out once in the order that oneDNN reads them.

PyTorch's default library lays a weight out anew for every product, which is much of the cost when a
decode step has few rows. The price is a second copy of the weights.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Linear, Model


def worth_packing(model: Model, device: torch.device) -> bool:
    """Tiny models gain nothing, and large ones need the memory."""
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    frozen_fp32 = model.rank > 0 and model.dtype == torch.float32
    return device.type == "cpu" and x86 and frozen_fp32 and 2e7 < sum(p.numel() for p in model.parameters()) < 1e9


def product(packed: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if not torch.is_inference_mode_enabled():  # only sampling gains, and this product has no backward pass
        return F.linear(x, weight)
    return torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def pack_weights(model: Model) -> None:
    """Call it after loading: later changes to the frozen weights are not seen."""
    pack = torch.ops.mkldnn._reorder_linear_weight  # (weight, the number of rows to expect)
    model.product = partial(product, pack(model.head, 32))
    for linear in model.modules():
        if isinstance(linear, Linear):
            linear.product = partial(product, pack(linear.weight, 32))
