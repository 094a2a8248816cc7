"""The flags that both trainers share. A trainer adds its own, and presets that change the defaults.

Each field is one command-line flag: `think_tokens` is `--think-tokens`.
"""

import math
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from sparring.system.errors import UserError

PRESET_NAMES = ("lab", "cpu", "gpu", "paper")
DECODINGS = ("guided", "free")
SCHEDULES = ("cosine", "linear", "constant")
DTYPES = ("auto", "bfloat16", "float16", "float32")
ENGINES = ("fast", "plain")


class BySize(int):
    """A preset's value for a small model, in whose place a large model gets `large`."""

    large = 0

    def __new__(cls, small: int, large: int = 0) -> "BySize":
        value = super().__new__(cls, small)
        value.large = large
        return value

    def __str__(self) -> str:
        return f"{int(self)}, or {self.large} from 3 billion parameters"


def flag(default: Any, help: str, group: str = "method", **rules: Any) -> Any:
    """A field with its help text, its group in --help, and its rules.

    The rules are `choices`; the bounds `least`, `above` and `most`; and `free`, if the flag may
    change on --resume.
    """
    metadata = {"help": help, "group": group, "least": 0, "most": 10**9} | rules
    return field(default=default, metadata=metadata)


def machine_flag(default: Any, help: str, **rules: Any) -> Any:
    """A flag that suits a run to the hardware, and does not change what it learns."""
    return flag(default, help, "machine", free=True, **rules)


def run_flag(default: Any, help: str, **rules: Any) -> Any:
    """A flag for what goes on around a run."""
    return flag(default, help, "run", free=True, **rules)


@dataclass
class Flags:
    """A run's settings. A value that breaks its flag's rules is refused at once."""

    trainer: ClassVar[str]

    preset: str = flag("gpu", "a set of defaults for the other flags", "run", choices=PRESET_NAMES)
    model: str = flag("Qwen/Qwen3-0.6B", "a hub id or a folder", "run")
    out: str = run_flag("", "the run's folder; if empty, a new one under runs/")
    resume: bool = run_flag(False, "go on from the checkpoint in --out")
    pilot: bool = run_flag(False, "check one step, and store nothing")
    init_from: str = flag("", "start from this run's adapters, or from this PEFT adapter", "run")
    steps: int = run_flag(200, "rounds of sampling and learning; 0 only evaluates")
    hours: float = run_flag(0.0, "choose --steps so that the whole run ends within these hours")
    tokens: int = run_flag(0, "choose --steps so that training samples this many", most=2**32)
    seed: int = flag(0, "decides the starting adapters and every sample", "run", most=2**32)
    eval_every: int = run_flag(0, "steps between evaluations; 0: only first and last")
    checkpoint_minutes: float = run_flag(15.0, "time between checkpoints")
    snapshot_every: int = run_flag(0, "steps between copies of the weights; 0 keeps none")
    tensorboard: bool = run_flag(False, "also write the metrics for TensorBoard")
    plugin: tuple[str, ...] = run_flag((), "a file that adds games or tasks; it may repeat")

    decoding: str = flag("guided", "free gives no help with format", "replies", choices=DECODINGS)
    think_tokens: int = flag(0, "budget for thought, if the model has a thinking mode", "replies")
    work_tokens: int = flag(0, "budget for the rationale: the work that is shown", "replies")
    answer_tokens: int = flag(32, "budget for the answer", "replies", least=1)
    temperature: float = flag(0.6, "of the sampler and of the loss alike", "replies", above=0)

    lora_rank: int = flag(16, "0 trains all weights", "update", most=4096)
    lora_alpha: float = flag(32.0, "the adapter is scaled by alpha / rank", "update", above=0)
    lr: float = flag(5e-5, "AdamW's peak learning rate", "update", above=0)
    schedule: str = flag("cosine", "how the learning rate decays", "update", choices=SCHEDULES)
    warmup: float = flag(0.05, "share of the steps over which the rate rises", "update", most=1)
    adam_beta1: float = flag(0.9, "AdamW's β₁", "update", most=0.999)
    weight_decay: float = flag(0.0, "AdamW's weight decay", "update")
    max_grad_norm: float = flag(1.0, "a longer gradient is scaled down to this", "update", above=0)
    updates: int = flag(1, "minibatches in a batch, with an optimiser step each", "update", least=1)
    clip: float = flag(0.2, "PPO's ε: the ratio earns nothing outside 1 ± ε", "update", above=0)
    clip_high: float = flag(0.0, "DAPO's upper ε, such as 0.28; 0 is the same as --clip", "update")
    ratio: str = flag("token", "GSPO has one for the reply", "update", choices=("token", "reply"))
    dual_clip: float = flag(1.4, "the largest ratio for a negative advantage", "update", above=1)
    kl: float = flag(0.0, "weight of the KL to the starting model", "update")
    reference_every: int = flag(0, "steps after which that model is renewed; 0: never", "update")
    uniform_kl: float = flag(0.0, "weight of the KL from uniform over the legal moves", "update")
    uniform_kl_decay: float = flag(1.0, "what is left of that weight at the end", "update", above=0)

    device: str = machine_flag("cuda", "cuda, cuda:N, mps or cpu")
    engine: str = machine_flag("fast", "plain runs sampler.py", choices=ENGINES)
    dtype: str = machine_flag("auto", "auto is the fastest that is native", choices=DTYPES)
    memory_gb: float = machine_flag(0.0, "use at most this many GiB; 0 for what is free")
    slots: int = machine_flag(0, "replies in flight at once; 0 plans it from memory")
    context_tokens: int = machine_flag(0, "room for a prompt and its reply; 0 for what is needed")
    micro_batch_tokens: int = machine_flag(0, "tokens in one forward pass; 0 plans it from memory")
    checkpointing: bool = machine_flag(True, "recompute layers going backward, if memory is short")
    graphs: bool = machine_flag(True, "replay the decode step as a CUDA graph")
    compile: bool = machine_flag(False, "fuse small CUDA kernels when sampling, with torch.compile")

    def __post_init__(self) -> None:
        for spec in fields(self):
            check(spec, getattr(self, spec.name))


AnyFlags = TypeVar("AnyFlags", bound=Flags)


def option(name: str) -> str:
    """A field's name as it is typed on the command line."""
    return "--" + name.replace("_", "-")


def check(spec: Field[Any], value: Any) -> None:
    """Refuse a value that breaks its flag's rules."""
    rules, needs = spec.metadata, None
    if "choices" in rules and value not in rules["choices"]:
        needs = "one of " + ", ".join(rules["choices"])
    elif spec.type in (int, float):
        if not -math.inf < value < math.inf:
            needs = "a finite number"
        elif value <= rules.get("above", -math.inf):
            needs = f"above {rules['above']}"
        elif value < rules["least"]:
            needs = f"at least {rules['least']}"
        elif value > rules["most"]:
            needs = f"at most {rules['most']:,}"
    if needs:
        raise UserError(f"{option(spec.name)} must be {needs}, not {str(value):.40}.")
