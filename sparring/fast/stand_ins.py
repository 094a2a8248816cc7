"""All that the fast engine puts into a model: faster products, and the compiled halves of a layer.

Each is an attribute of one module, so each can be taken out again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

import model as lesson
from model import Adapted, Linear, Model
from sparring.fast.compiling import HALVES, compile_layers
from sparring.fast.cpu import Packed, pack_weights
from sparring.fast.products import Joined, has_wide_product, wide_product


def put_in(model: Adapted, packs: bool, compiles: bool) -> None:
    """Call it after loading: later changes to packed weights are not seen."""
    for module in model.modules():
        for name in HALVES:
            vars(module).pop(name, None)
    if packs and isinstance(model, Model):
        pack_weights(model)
    if model.dtype.itemsize == 2:
        for linear in model.modules():
            if isinstance(linear, Linear) and can_be_joined(linear):
                linear.product = Joined(linear)
        if isinstance(model, Model) and has_wide_product(model.device, model.dtype):
            model.product = wide_product  # type: ignore[assignment]
    if compiles and isinstance(model, Model):
        compile_layers(model)


def can_be_joined(linear: Linear) -> bool:
    has_stand_in = isinstance(linear.product, Joined | Packed)
    return linear.rank > 0 and not linear.weight.requires_grad and not has_stand_in


def take_out(model: Adapted) -> dict[nn.Module, dict[str, Any]]:
    """Returns what each module had."""
    taken: dict[nn.Module, dict[str, Any]] = {}
    for module in model.modules():
        own = vars(module)
        taken[module] = {name: own.pop(name) for name in ("product", *HALVES) if name in own}
        if "product" in taken[module]:
            own["product"] = lesson.product
    return taken


@contextmanager
def as_written(model: Adapted) -> Iterator[None]:
    """Inside this, the model runs model.py and nothing else."""
    taken = take_out(model)
    try:
        yield
    finally:
        for module, attributes in taken.items():
            vars(module).update(attributes)
