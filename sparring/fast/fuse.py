"""Fewer kernels in a layer, for sampling. The model that trains is left as it is.

A third of a decode step is norms, RoPE, sums and the MLP's gate: many kernels that each do
very little. By default an adapter's scale is left to its matrix product, and q and k turn together.
On CUDA, --compile has torch fuse the two halves of a layer. All layers share the compiled
functions, so that takes seconds, once.
"""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Layer, Linear, Model, rotate
from sparring.fast.cpu import Packed, multiply
from sparring.system import ranks
from sparring.system.errors import first_line

HALVES = ("before_attention", "after_attention")


def when_sampling(fused: Callable[..., Any], plain: Callable[..., Any], *args: object) -> Any:
    if torch.is_inference_mode_enabled():
        return fused(*args)
    return plain(*args)


@torch.no_grad()
def fuse(model: Model) -> bool:
    """False, with a warning and nothing changed, if compiling fails or changes the result."""
    layers = cast(list[Layer], model.layers)
    tokens = torch.arange(5, device=model.device)

    # A copy with a random adapter: a new one is all zeros, and would hide any fault in its path.
    trial = deepcopy(layers[0])
    generator = torch.Generator(model.device).manual_seed(0)
    for name, weight in trial.named_parameters():
        if "lora" in name:
            weight.normal_(std=0.1, generator=generator)
    group = model.config.heads // model.config.kv_heads
    x = model.embedding[tokens]
    angles = model.angles(tokens)
    inputs = (x, *angles, lambda q, k, v: q + (k + v).repeat(1, group, 1))

    expected = trial(*inputs).float()
    for name in HALVES:
        plain = getattr(Layer, name)
        # On a GPU, older releases have a pattern that takes model.product's sum apart, and so
        # would round the adapter away.
        fused = torch.compile(plain, dynamic=True, options={"pattern_matcher": False})
        for layer in (trial, *layers):
            setattr(layer, name, partial(when_sampling, fused, plain, layer))
    try:
        with torch.inference_mode():
            if (trial(*inputs) - expected).norm() < 0.05 * expected.norm():
                return True
        reason = "it changes the result"
    except Exception as error:  # a missing C compiler or Triton shows as many unrelated types
        reason = first_line(error)
    ranks.say(f"warning: torch.compile: {reason}. Going on more slowly, as with --no-compile.")
    for layer in layers:
        for name in HALVES:
            delattr(layer, name)
    return False


def view_of(model: Model) -> Model:
    """Another model on the same weights."""
    view = copy(model)
    view._modules = {**model._modules, "layers": nn.ModuleList(map(copy, model.layers))}
    vars(view)["logits"] = lambda hidden: model.logits(hidden)  # whose vocabulary may yet change
    return view


def fused_view(model: Model) -> Model:
    view = view_of(model)
    return view if fuse(view) else lean_view(model)


def project(linear: Linear, x: Tensor) -> Tensor:
    """What `linear(x)` gives, with no kernel for the adapter's scale."""
    if not linear.rank:
        return F.linear(x, linear.weight, linear.bias)
    if isinstance(linear.product, Packed) and linear.product.adapter:  # as pack_adapter left it
        a, b = linear.product.adapter
        y = multiply(x, linear.product.forward, change=multiply(multiply(x, a), b))
    elif x.dtype == torch.float32:  # no rounding would lose the adapter, so it is added in place
        low_rank = F.linear(x, linear.lora_a)
        y = linear.product(x, linear.weight).addmm_(low_rank, linear.lora_b.T, alpha=linear.scale)
    else:
        low_rank = F.linear(x, linear.lora_a)
        change = x.new_empty(len(x), len(linear.weight))  # with beta=0, it is only written
        change.addmm_(low_rank, linear.lora_b.T, beta=0, alpha=linear.scale)
        y = linear.product(x, linear.weight, change)
    return y if linear.bias is None else y + linear.bias


def lean_layer(layer: Layer, x: Tensor, cos: Tensor, sin: Tensor, attend: Any) -> Tensor:
    c = layer.config
    qkv = project(layer.qkv, layer.attention_norm(x)).unflatten(1, (-1, c.head_dim))
    q, k, v = qkv.split([c.heads, c.kv_heads, c.kv_heads], dim=1)
    turned = rotate(torch.cat([layer.q_norm(q), layer.k_norm(k)], dim=1), cos, sin)
    q, k = turned.split([c.heads, c.kv_heads], dim=1)
    x = x + project(layer.out, attend(q, k, v).flatten(1))
    gate, up = project(layer.gate_up, layer.mlp_norm(x)).chunk(2, dim=1)
    return x + project(layer.down, F.silu(gate) * up)


def lean_view(model: Model) -> Model:
    """Not for fp16, whose residual stream is in fp32."""
    view = view_of(model)
    if model.dtype != torch.float16:
        for layer in cast(list[Layer], view.layers):
            vars(layer)["forward"] = partial(lean_layer, layer)
    return view
