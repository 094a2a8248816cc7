"""The flags that both trainers share, beside those of the loss and the optimiser in grpo.py.

A trainer adds its own, and its presets change the defaults.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from grpo import GRPOFlags
from sparring.system.flags import check, flag

PRESET_NAMES = ("lab", "cpu", "gpu", "paper")
DECODINGS = ("guided", "free")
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


def machine_flag(default: Any, help: str, **rules: Any) -> Any:
    """A flag that suits a run to the hardware, and does not change what it learns."""
    return flag(default, help, "machine", may_change=True, **rules)


def run_flag(default: Any, help: str, **rules: Any) -> Any:
    """A flag for what goes on around a run."""
    return flag(default, help, "run", may_change=True, **rules)


@dataclass
class Flags(GRPOFlags):
    """A run's settings. A value that breaks its flag's rules is refused at once."""

    trainer: ClassVar[str]

    preset: str = flag("gpu", "a set of defaults for the other flags", "run", choices=PRESET_NAMES)
    model: str = flag("Qwen/Qwen3-0.6B", "a hub id or a folder", "run")
    out: str = run_flag("", "the run's folder; if empty, a new one under runs/")
    resume: bool = run_flag(False, "go on from the checkpoint in --out")
    pilot: bool = run_flag(False, "check one step, and store nothing")
    init_from: str = flag("", "start from this run's adapters, or from this PEFT adapter", "run")
    steps: int = run_flag(200, "rounds of sampling and learning; 0 only evaluates")
    hours: float = run_flag(0.0, "in place of --steps: the whole run ends within these hours")
    tokens: int = run_flag(0, "in place of --steps: training samples this many", most=2**32)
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

    device: str = machine_flag("cuda", "cuda, cuda:N, mps or cpu")
    engine: str = machine_flag("fast", "plain runs sampler.py", choices=ENGINES)
    dtype: str = machine_flag("auto", "auto: float16 on a card, float32 on a CPU", choices=DTYPES)
    memory_gb: float = machine_flag(0.0, "use at most this many GiB; 0 for what is free")
    slots: int = machine_flag(0, "replies in flight at once; 0 plans it from memory")
    context_tokens: int = machine_flag(0, "room for a prompt and its reply; 0 for what is needed")
    micro_batch_tokens: int = machine_flag(0, "tokens in one forward pass; 0 plans it from memory")
    checkpointing: bool = machine_flag(True, "recompute layers going backward, if memory is short")
    graphs: bool = machine_flag(True, "replay the decode step as a CUDA graph")
    compile: bool = machine_flag(True, "on CUDA, fuse small kernels with torch.compile")

    def __post_init__(self) -> None:
        for spec in fields(self):
            check(spec, getattr(self, spec.name))


AnyFlags = TypeVar("AnyFlags", bound=Flags)
