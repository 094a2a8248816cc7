"""The flags that both trainers share. The defaults are the gpu preset's; a trainer adds its own flags and presets."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from machinery.errors import UserError

Presets = Mapping[str, Mapping[str, object]]


def flag(default: Any, help: str, group: str = "method", kw_only: bool = False, **rules: Any) -> Any:
    """Rules: `choices`, the bounds `least`, `above` and `most`, and `free` if it may change on --resume."""
    return field(default=default, kw_only=kw_only, metadata={"help": help, "group": group, "least": 0} | rules)


@dataclass
class Flags:
    preset: str = flag("gpu", "a set of defaults for the other flags", "run", choices=("cpu", "gpu", "paper"))
    model: str = flag("Qwen/Qwen3-0.6B", "a hub id or a folder", "run")
    out: str = flag("", "the run's folder; if empty, a new one under runs/", "run", free=True)
    resume: bool = flag(False, "go on from the checkpoint in --out", "run", free=True)
    init_from: str = flag("", "start from the adapters of this run, or from this PEFT adapter", "run")
    steps: int = flag(200, "rounds of play, then learn; 0 only evaluates", "run", free=True)
    seed: int = flag(0, "decides the starting adapters, the deals and every sample", "run", most=2**32)
    eval_every: int = flag(0, "steps between evaluations; 0 for only the first and last", "run", free=True)
    checkpoint_minutes: float = flag(15.0, "time between checkpoints", "run", free=True)

    decoding: str = flag("guided", "free gives no help with the format", "replies", choices=("guided", "free"))
    think_tokens: int = flag(0, "budget for private thought, if the model has a thinking mode", "replies")
    work_tokens: int = flag(0, "budget for visible working", "replies")
    answer_tokens: int = flag(32, "budget for the answer", "replies", least=1)
    temperature: float = flag(0.6, "of the sampler and of the loss alike", "replies", above=0)

    lora_rank: int = flag(16, "0 trains all weights", "update")
    lora_alpha: float = flag(32.0, "the adapter is scaled by alpha / rank", "update", above=0)
    lr: float = flag(5e-5, "AdamW's peak learning rate", "update", above=0)
    schedule: str = flag("cosine", "how the rate decays", "update", choices=("cosine", "linear", "constant"))
    warmup: float = flag(0.05, "share of the steps over which the rate rises", "update", most=1)
    momentum: float = flag(0.9, "AdamW's beta 1; its lag makes self-play circle an equilibrium", "update", most=0.999)
    weight_decay: float = flag(0.0, "AdamW's weight decay", "update")
    max_grad_norm: float = flag(1.0, "a longer gradient is scaled down to this", "update", above=0)
    updates: int = flag(1, "optimiser steps that a batch is split into", "update", least=1)
    clip: float = flag(0.2, "the ratio earns nothing outside 1 ± this", "update", above=0)
    dual_clip: float = flag(1.4, "a negative advantage counts at most this many times", "update", above=1)
    kl: float = flag(0.0, "weight of the KL to the starting model", "update")
    uniform_kl: float = flag(0.0, "weight of the KL from uniform play over the legal moves", "update")

    device: str = flag("cuda", "cuda, cuda:N or cpu", "machine", free=True)
    dtype: str = flag("auto", "auto: bfloat16 if native", "machine", choices=("auto", "bfloat16", "float32"), free=True)
    memory_gb: float = flag(0.0, "use at most this many GiB; 0 for what is free", "machine", free=True)
    slots: int = flag(0, "replies written at once; 0 plans it from memory", "machine", free=True)
    context_tokens: int = flag(0, "room for a prompt and its reply; 0 for what the run needs", "machine", free=True)
    micro_batch_tokens: int = flag(0, "tokens in one forward pass; 0 plans it from memory", "machine", free=True)
    checkpointing: bool = flag(True, "recompute layers in the backward pass to save memory", "machine", free=True)
    graphs: bool = flag(True, "replay the decode step as a CUDA graph", "machine", free=True)
    compile: bool = flag(False, "fuse small CUDA kernels when sampling, with torch.compile", "machine", free=True)

    pilot: bool = flag(
        False, "try one step, store nothing, and exit with 3 if it is unhealthy", "run", free=True, kw_only=True
    )
    rules_version: int = flag(2, "1 is the first release's: see docs/runs.md", "run", least=1, most=2, kw_only=True)

    @staticmethod
    def adjustments(chosen: Mapping[str, Any]) -> Mapping[str, object]:
        """Changes to a preset that depend on the other flags."""
        return {}

    def __post_init__(self) -> None:
        for spec in fields(self):
            check(spec, getattr(self, spec.name))


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(spec: Field[Any], value: Any) -> None:
    rules, needs = spec.metadata, None
    if "choices" in rules and value not in rules["choices"]:
        needs = "one of " + ", ".join(rules["choices"])
    elif spec.type in (int, float):
        if not math.isfinite(value):
            needs = "a finite number"
        elif value <= rules.get("above", -math.inf):
            needs = f"above {rules['above']}"
        elif value < rules["least"]:
            needs = f"at least {rules['least']}"
        elif value > rules.get("most", math.inf):
            needs = f"at most {rules['most']}"
    if needs:
        raise UserError(f"{option(spec.name)} must be {needs}, not {value}.")
