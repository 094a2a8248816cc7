"""torch.compile over the two halves of a layer, for sampling on CUDA.

A third of a decode step is norms, RoPE, adapter sums and the MLP's gate: many kernels that each do
very little. Compiling fuses them. All layers share the two compiled functions, so it takes seconds,
once.
"""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from machinery import ranks
from machinery.errors import first_line
from model import Layer, Model

HALVES = ("before_attention", "after_attention")


def when_sampling(fused: Callable[..., Any], plain: Callable[..., Any], *args: object) -> Any:
    return (fused if torch.is_inference_mode_enabled() else plain)(*args)


@torch.no_grad()
def fuse(model: Model) -> bool:
    """False, with a warning and nothing changed, if compiling fails or changes the result."""
    layers, tokens = cast(list[Layer], model.layers), torch.arange(5, device=model.device)

    # A copy with a random adapter: a new one is all zeros, and would hide any fault in its path.
    trial, generator = deepcopy(layers[0]), torch.Generator(model.device).manual_seed(0)
    for name, weight in trial.named_parameters():
        if "lora" in name:
            weight.normal_(std=0.1, generator=generator)
    group = model.config.heads // model.config.kv_heads
    inputs = (
        model.embedding[tokens],
        *model.angles(tokens),
        lambda q, k, v: q + (k + v).repeat(1, group, 1),
    )

    expected = trial(*inputs).float()
    for name in HALVES:
        plain = getattr(Layer, name)
        fused = torch.compile(plain, dynamic=True)
        for layer in (trial, *layers):
            setattr(layer, name, partial(when_sampling, fused, plain, layer))
    try:
        with torch.inference_mode():
            if (trial(*inputs) - expected).norm() < 0.05 * expected.norm():
                return True
        reason = "it changes the result"
    except Exception as error:  # a missing C compiler or Triton shows as many unrelated types
        reason = first_line(error)
    ranks.say(
        f"warning: torch.compile: {reason}. Going on without it, a little more slowly; "
        "--no-compile skips it."
    )
    for layer in layers:
        for name in HALVES:
            delattr(layer, name)
    return False


def fused_view(model: Model) -> Model:
    """A fused model on the same weights, so that the one that trains is untouched."""
    view = copy(model)
    layers = nn.ModuleList(copy(layer) for layer in model.layers)
    view._modules = {**model._modules, "layers": layers}
    return view if fuse(view) else model
