"""A stored run: the one way that a trainer's folder is opened, by programs and by the commands."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from sparring.loading.adapter_files import is_adapter, read_lora_config, step_of_weights
from sparring.loading.spec import ModelSpec
from sparring.run import plugins, upgrade
from sparring.run.checkpoint import read_done
from sparring.run.flags import Flags
from sparring.run.folder import SCREENING, is_evaluation, read_run, whole_models
from sparring.run.origins import specs_on
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.files import read_lines
from sparring.system.hardware import is_native

Rival = TypeVar("Rival")  # its policy, or its name
# How a model answers a question, unless it is a run that was trained to do so in its own way.
ANSWERING: dict[str, Any] = {
    "decoding": "guided",
    "think_tokens": 2048,
    "work_tokens": 512,
    "answer_tokens": 32,
    "temperature": 0.6,
}


def specs_for(bases: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """For each adapter, its base model. With none to load, the smallest changes nothing.

    `settings` are flags, and may add `trained_dtype`: a run's own precision. Another would round
    differently and so disagree with the run's log, so it is used unless `dtype` is given.
    """
    flags = {"lora_rank": 1, "device": "cuda" if torch.cuda.is_available() else "cpu", **settings}
    trained_dtype = flags.pop("trained_dtype", "auto")
    if unknown := flags.keys() - {spec.name for spec in fields(Flags)}:
        fix = "Pass only flags of the replies or the machine, such as work_tokens or device"
        raise UserError(f"{min(unknown)} cannot be set for a stored run. {fix}.")
    specs = specs_on(bases, Flags(**flags))
    if "dtype" not in flags and trained_dtype != "auto":
        dtype = getattr(torch, trained_dtype)
        for spec in specs.values():
            spec.dtype = dtype
        if not is_native(dtype, spec.device):
            ranks.say(f"The run trained in {trained_dtype}. If that is slow, pass --dtype auto.")
    return specs


def specs_of(model: str, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """Each adapter of a run, on its base; or a lone adapter or model, under the name "policy"."""
    if run := StoredRun.find(model):
        return run.specs(settings)
    folder = Path(model).expanduser()
    if is_adapter(folder):
        lora = read_lora_config(folder)
        settings = {**settings, "lora_rank": lora["r"], "lora_alpha": lora["lora_alpha"]}
        settings["init_from"] = str(folder)
        model = lora["base_model_name_or_path"]
    return specs_for({"policy": model}, settings)


def step_of(model: str | None) -> dict[str, int]:
    """For a result's JSON: the step of a run that has not finished."""
    run = StoredRun.find(model) if model else None
    step = run.unfinished_step if run else None
    return {} if step is None else {"step": step}


@dataclass
class StoredRun:
    """A run's folder. Opening it reads only config.json, and weights are loaded when needed."""

    folder: Path
    config: dict[str, Any] = field(repr=False)
    only: str = ""  # one of its adapters, if it was opened by that adapter's folder

    @classmethod
    def find(cls, folder: str | Path) -> Self | None:
        """None if this is not a run's folder: it may be a model's, or a hub id."""
        folder = Path(folder).expanduser()
        config = read_run(folder)
        if config:
            return cls(folder, config)
        inside = folder.resolve()
        is_weights = inside.is_dir() and inside.parent.name in ("adapters", "model")
        config = read_run(inside.parent.parent) if is_weights else {}
        return cls(inside.parent.parent, config, only=inside.name) if config else None

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        if run := cls.find(folder):
            return run
        raise UserError(f"{folder} holds no run. Pass the folder that a trainer wrote.")

    @property
    def flags(self) -> dict[str, Any]:
        return self.config["flags"]

    @property
    def name(self) -> str:
        """For people: its folder, with the step if it has not finished."""
        step = self.unfinished_step
        return str(self.folder) if step is None else f"{self.folder} (at step {step})"

    @property
    def is_agon(self) -> bool:
        return self.config["trainer"] == "agon"

    @property
    def has_scores(self) -> bool:
        """Reward functions scored its replies, so none was right or wrong."""
        return bool(self.config.get("rewards"))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step and each evaluation, as the folder holds them now."""
        return list(read_lines(self.folder / "metrics.jsonl"))

    @property
    def step_metrics(self) -> list[dict[str, Any]]:
        return [line for line in self.metrics if not is_evaluation(line)]

    @property
    def final_metrics(self) -> list[dict[str, Any]]:
        """Those of its last step, and of that step's evaluation."""
        lines = [line for line in self.metrics if line["step"] == self.flags["steps"]]
        return list(map(upgrade.last_evaluation, lines))

    @property
    def has_final_evaluation(self) -> bool:
        return any(map(is_evaluation, self.final_metrics))

    @property
    def saved_steps(self) -> tuple[int, int] | None:
        """The last step that its checkpoint has trained, and has evaluated."""
        done = read_done(self.folder)
        return (done.trained, done.evaluated) if done else None

    @property
    def is_finished(self) -> bool:
        """Its last evaluation is logged, and the weights that it was of are saved."""
        return self.saved_steps == (self.flags["steps"], self.flags["steps"])

    def out_of_its_steps(self, step: int | None) -> str:
        """A run with --hours or --tokens knows its number of steps only at its end."""
        steps = self.flags["steps"]
        return f"{step} so far" if steps is None else f"{step} of {steps}"

    @property
    def unfinished_step(self) -> int | None:
        """The step that its weights are from, if that is not its last.

        A save that failed leaves them ahead of the checkpoint, so their own word comes first.
        """
        folders = [*self.folder.glob("adapters/*"), *whole_models(self.folder)]
        own = [step_of_weights(folder) for folder in folders if self.only in ("", folder.name)]
        saved = self.saved_steps
        step = self.config.get("snapshot", saved[0] if saved else None)
        step = max((x for x in own if x is not None), default=step)
        return None if step == self.flags["steps"] else step

    @property
    def screening_tokens(self) -> int:
        file = self.folder / SCREENING
        has_screened = self.flags.get("screen") and file.is_file()
        return sum(line["tokens"] for line in read_lines(file)) if has_screened else 0

    def own_tokens(self, last_step: int | None = None) -> int | None:
        """Sampled in its screening and its steps. None stands for a count that is unknown."""
        counts: list[int | None] = [] if last_step == 0 else [self.screening_tokens]
        for line in self.step_metrics:
            if last_step is None or line["step"] <= last_step:
                counts.append(line.get("sampled_tokens"))
        return None if None in counts else sum(filter(None, counts))

    def training_tokens(self, last_step: int | None = None) -> int | None:
        """Its own, and those of the runs that it began from."""
        own, inherited = self.own_tokens(last_step), self.config["inherited_tokens"]
        return None if own is None or inherited is None else own + inherited

    @property
    def transcripts(self) -> list[dict[str, Any]]:
        return list(read_lines(self.folder / "transcripts.jsonl"))

    def outcomes(self, step: int | None = None) -> list[dict[str, Any]]:
        """Of each test problem in the last evaluation or at this step, if its grader gave any."""
        step = self.flags["steps"] if step is None else step
        file = self.folder / f"outcomes/{step}.jsonl"
        is_stored = file.is_file() and step >= self.graded_since
        return list(read_lines(file)) if is_stored else []

    def tested_on(self, step: int | None = None) -> frozenset[str]:
        """The ids of that evaluation's test problems, if it has stored any."""
        return frozenset(outcome["id"] for outcome in self.outcomes(step))

    def is_comparable_with_last(self, step: int) -> bool:
        """Did this step's evaluation have the problems and the reward functions of the last?"""
        then, last = self.tested_on(step), self.tested_on()
        has_other_problems = then and last and then != last  # older runs kept no outcomes
        return step >= self.graded_since and not has_other_problems

    @property
    def graded_since(self) -> int:
        """Evaluations before this step were scored by other reward functions."""
        return self.config.get("graded_since", 0)

    @property
    def adapters(self) -> tuple[str, ...]:
        return (self.only,) if self.only else tuple(self.config["bases"])

    def require_plugins(self) -> None:
        plugins.require(self.config["plugins"], self.folder)

    def base_of(self, adapter: str) -> str:
        """The model under an adapter; or, if all weights were trained, the trained model itself."""
        if not self.flags["lora_rank"]:
            return str(self.folder / "model" / adapter)
        if self.flags.get("rival_model") and adapter == list(self.config["bases"])[-1]:
            return self.flags["rival_model"]
        return self.flags["model"]

    def specs(self, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
        """Each adapter on its base, ready for load_policies. `settings` are flags for sampling."""
        self.require_plugins()
        if self.unfinished_step is not None:
            ranks.say(f"{self.name} has not finished.")
        settings = {**settings, "trained_dtype": self.config["dtype"]}
        if self.flags["lora_rank"]:
            lora = {name: self.flags[name] for name in ("lora_rank", "lora_alpha")}
            settings = {**settings, **lora, "init_from": str(self.folder)}
        return specs_for({adapter: self.base_of(adapter) for adapter in self.adapters}, settings)

    def drafter_first(self, policies: list[Rival]) -> list[Rival]:
        """A pair in the order that validation last chose for the cascade."""
        if len(policies) == 1:
            return policies
        choices = [line["eval/b_drafts"] for line in self.metrics if "eval/b_drafts" in line]
        return policies[::-1] if choices and choices[-1] else policies

    def reply_flags(self) -> dict[str, Any]:
        """How it answers a question. A game's budgets say only whether it learned with thought."""
        if self.is_agon:
            return {name: self.flags[name] for name in ANSWERING}
        flags = dict(ANSWERING)
        if not self.flags["think_tokens"]:
            flags["think_tokens"] = 0
        return flags
