"""When `--dtype auto` changes its mind: fp32 does not fit, or fp16 overflows.

fp16 has three more bits than bf16, and learns better for them (arXiv 2510.26788). But it ends at
65,504, which some checkpoints pass. Then the model goes on in bf16, which takes the same memory.
What trains is kept in fp32, so nothing is lost, and the work that overflowed is simply done again.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch

from model import Adapted
from sampler import Ids, Sampler
from sparring.fast import stand_ins
from sparring.fast.cache_memory import release_caches
from sparring.fast.scoring import SharingSampler
from sparring.loading.spec import ModelSpec
from sparring.system import ranks
from sparring.system.errors import Overflow
from sparring.system.hardware import dtype_name, is_native, pick_dtype

GOING_ON = "The model overflows in float16, so it goes on in bfloat16."


def make_equal(specs: Sequence[ModelSpec]) -> None:
    """A run has one precision. So beside a rival of another family, ours takes bf16 too."""
    if len({spec.dtype for spec in specs}) > 1:
        for spec in specs:
            spec.dtype = torch.bfloat16


def halve(specs: Sequence[ModelSpec]) -> bool:
    """fp32 does not fit. False if 16 bits may not be taken in its place, or would be emulated."""
    first = specs[0]
    dtype = torch.bfloat16
    if first.device.type == "cuda":
        dtype = pick_dtype("auto", first.device, all(spec.native for spec in specs))
    is_open = first.flags.dtype == "auto" and first.dtype == torch.float32
    if not is_open or not is_native(dtype, first.device):
        return False
    ranks.say(f"float32 does not fit here, so {dtype_name(dtype)} is used.")
    for spec in specs:
        spec.dtype = dtype
    return True


@torch.no_grad()
def refuse_overflow(model: Adapted, prompt: Ids) -> None:
    """A first look, before any long work. The sampler and the update go on watching for it."""
    if model.dtype == torch.float16:
        hidden = model.hidden(torch.tensor([prompt], device=model.device))[0]
        if not model.logits(hidden).isfinite().all():
            raise Overflow(model.dtype)


def start_in_bf16(specs: Sequence[ModelSpec]) -> bool:
    """After an overflow at start-up. False if the model may not, or is not in fp16."""
    if not may_take_bf16(specs[0]) or specs[0].dtype != torch.float16:
        return False
    ranks.say(GOING_ON)
    for spec in specs:
        spec.dtype = torch.bfloat16
    return True


def allow_bf16(samplers: Mapping[ModelSpec, Sampler]) -> None:
    """From now on, an overflow in any of these models takes them all to bf16."""
    # Other families keep some of their numbers in fp32, in ways of their own.
    if all(may_take_bf16(spec) and spec.native for spec in samplers):
        for sampler in samplers.values():
            sampler.switch_to_bf16 = partial(go_on_in_bf16, list(samplers.values()))


@torch.inference_mode(False)  # the sampler calls it, and the weights outlast the sampling
def go_on_in_bf16(samplers: Collection[Sampler]) -> bool:
    first = next(iter(samplers)).model
    if first.dtype != torch.float16:
        return False
    ranks.say(GOING_ON)
    release_caches()
    for sampler in samplers:
        stand_ins.take_out(sampler.model)
        # Checkpoints are in bf16, and fp16 has held their values to within 3e-8.
        sampler.model.to(torch.bfloat16)
        sampler.model.dtype = torch.bfloat16
        if isinstance(sampler, SharingSampler):
            sampler.retune()
    return True


def may_take_bf16(spec: ModelSpec) -> bool:
    return spec.flags.dtype == "auto" and can_compute_bf16(spec.device)


def can_compute_bf16(device: torch.device) -> bool:
    """A CPU that lacks it emulates it, and no more slowly than it does fp16."""
    return device.type != "cuda" or is_native(torch.bfloat16, device)
