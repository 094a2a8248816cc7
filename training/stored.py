"""A stored run: the one way that a trainer's folder is opened, by programs and by the commands."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from flags import Flags
from machinery import ranks
from machinery.errors import UserError
from machinery.files import read_lines
from problems import TASKS, Problem, Task
from reply import Policy
from rival import METHODS, Method, draft_room, duel, prompt, solve, withholding
from training import plugins
from training.adapter_files import is_adapter, read_lora_config
from training.checkpoint import read_progress
from training.evals.cascade import for_evaluation
from training.folder import read_run, whole_models
from training.start import ModelSpec, load_policies
from verifier import Judge

# How a model answers a question, unless it is a run that was trained to do so in its own way.
ANSWERING: dict[str, Any] = {
    "decoding": "guided",
    "think_tokens": 2048,
    "work_tokens": 512,
    "answer_tokens": 32,
    "temperature": 0.6,
}


def specs_for(bases: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """For each adapter, its base model. With none to load, the smallest changes nothing."""
    flags = {"lora_rank": 1, "device": "cuda" if torch.cuda.is_available() else "cpu", **settings}
    specs = {base: ModelSpec(Flags(model=base, **flags)) for base in dict.fromkeys(bases.values())}
    return {adapter: specs[base] for adapter, base in bases.items()}


def specs_of(model: str, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """Each adapter of a run, on its base; or a lone adapter or model, under the name "policy"."""
    if run := StoredRun.find(model):
        return run.specs(settings)
    folder = Path(model).expanduser()
    if is_adapter(folder):
        lora = read_lora_config(folder)
        settings = {**settings, "lora_rank": lora["r"], "lora_alpha": lora["lora_alpha"]}
        settings["init_from"], model = str(folder), lora["base_model_name_or_path"]
    return specs_for({"policy": model}, settings)


def step_of(model: str | None) -> dict[str, int]:
    """For a result's JSON: the step of a run that has not finished."""
    run = StoredRun.find(model) if model else None
    step = run.unfinished_step if run else None
    return {} if step is None else {"step": step}


def named_with_step(model: str) -> str:
    return "".join([model, *(f" (at step {step})" for step in step_of(model).values())])


@dataclass
class StoredRun:
    """A run's folder. Opening it reads only config.json, and weights are loaded when needed."""

    folder: Path
    config: dict[str, Any] = field(repr=False)
    only: str = ""  # one of its adapters, if it was opened by that adapter's folder
    _policies: list[Policy] = field(default_factory=list, repr=False, compare=False)
    _settings: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def find(cls, folder: str | Path) -> "StoredRun | None":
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
    def open(cls, folder: str | Path) -> "StoredRun":
        if run := cls.find(folder):
            return run
        raise UserError(f"{folder} holds no run. Pass the folder that a trainer wrote.")

    @property
    def flags(self) -> dict[str, Any]:
        return self.config["flags"]

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step and each evaluation, as the folder holds them now."""
        return list(read_lines(self.folder / "metrics.jsonl"))

    @property
    def has_final_evaluation(self) -> bool:
        last = [line for line in self.metrics if line["step"] == self.flags["steps"]]
        return any(key.startswith("eval/") for line in last for key in line)

    @property
    def saved_steps(self) -> tuple[int, int] | None:
        """The last step that its checkpoint has trained, and has evaluated."""
        progress = read_progress(self.folder)
        return (progress.trained, progress.evaluated) if progress else None

    @property
    def unfinished_step(self) -> int | None:
        """The step that its weights are from, if that is not its last."""
        step = self.config.get("snapshot", (self.saved_steps or [None])[0])
        return None if step == self.flags["steps"] else step

    @property
    def transcripts(self) -> list[dict[str, Any]]:
        return list(read_lines(self.folder / "transcripts.jsonl"))

    @property
    def method(self) -> Method | None:
        """None for a run of MARSHAL."""
        if "method" not in self.flags:
            return None
        if self.flags["method"] not in METHODS:
            self.require_plugins()
            raise UserError(
                f"{self.folder} has --method {self.flags['method']}, which is not defined here. "
                "Pass the file that adds it to --plugin."
            )
        return replace(METHODS[self.flags["method"]], exchange=self.flags.get("exchange", "text"))

    @property
    def adapters(self) -> tuple[str, ...]:
        if self.only:
            return (self.only,)
        if "method" not in self.flags:
            return ("policy",)
        if self.flags["method"] in METHODS:
            return METHODS[self.flags["method"]].adapters
        weights = [*self.folder.glob("adapters/*"), *whole_models(self.folder)]
        return tuple(sorted(folder.name for folder in weights))

    def require_plugins(self) -> None:
        plugins.require(self.config.get("plugins", ()), self.folder)

    def base_of(self, adapter: str) -> str:
        """The model under an adapter; or, if all weights were trained, the trained model itself."""
        if not self.flags["lora_rank"]:
            return str(self.folder / "model" / adapter)
        if adapter == "b" and self.flags["rival_model"]:
            return self.flags["rival_model"]
        return self.flags["model"]

    def specs(self, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
        """Each adapter on its base, ready for load_policies. `settings` are flags for sampling."""
        self.require_plugins()
        if self.unfinished_step is not None:
            ranks.say(f"{named_with_step(str(self.folder))} has not finished.")
        if self.flags["lora_rank"]:
            lora = {name: self.flags[name] for name in ("lora_rank", "lora_alpha")}
            settings = {**settings, **lora, "init_from": str(self.folder)}
        return specs_for({adapter: self.base_of(adapter) for adapter in self.adapters}, settings)

    def warn_if_latent(self, where: str) -> None:
        if self.flags.get("exchange") == "latent":
            print(
                f"warning: the rivals of {self.folder} learned to exchange latents, and {where} "
                "they can exchange only text. evaluation.exchange measures both.",
                file=sys.stderr,
            )

    def drafter_first(self, policies: list[Policy]) -> list[Policy]:
        """A pair in the order that validation last chose for the cascade."""
        if len(policies) == 1:
            return policies
        choices = [line["eval/b_drafts"] for line in self.metrics if "eval/b_drafts" in line]
        return policies[::-1] if choices and choices[-1] else policies

    def ask(self, question: str, seed: int = 0, **settings: Any) -> str:
        """The reply of the run's policy, or of its cascade's challenger, without the thought.

        `settings` are flags, such as work_tokens=64 or device="cpu". The model stays loaded.
        """
        problem, judge = self.as_problem(question), Judge([])
        policies = self._loaded_for(problem, settings)
        if self.method and self.method.reads and not self.only:
            hide = withholding(self.method, TASKS.get(self.flags["data"]))
            rivals, seeded = (policies[0], policies[-1]), [(problem, seed)]
            [[only]] = duel(*rivals, judge, 1, True, seeded, hide, self.method.exchange)
            turn = only.challenge
        else:
            [turn] = solve(policies[-1], judge, [(problem, seed, None)])
        chat = policies[-1].chat
        text = chat.decode(turn.reply)
        if policies[-1].think_tokens:
            _, _, text = text.partition(chat.close_thought)
        return text.strip()

    def as_problem(self, question: str) -> Problem:
        """A question, asked the way that the run's own problems were."""
        self.require_plugins()
        task = TASKS.get(self.flags.get("data", ""), Task(list))
        system_prompt = self.flags.get("system_prompt") or task.system_prompt
        return Problem(question, "", system_prompt=system_prompt, request=task.request)

    def _loaded_for(self, problem: Problem, settings: dict[str, Any]) -> list[Policy]:
        """The policies, loaded again only for other settings or a question that does not fit."""
        usual = {name: self.flags[name] for name in ANSWERING} if self.method else ANSWERING

        def prompt_tokens(reader: Policy | ModelSpec) -> int:
            draft = draft_room((usual | settings)["work_tokens"])
            return len(reader.chat.prompt(prompt(problem, ""), False)) + draft + 16

        fits = all(prompt_tokens(p) + p.reply_tokens <= p.sampler.context for p in self._policies)
        if not (self._policies and fits and settings == self._settings):
            self._policies = []  # their memory is needed
            specs = self.specs(usual | settings)
            # Room for two such prompts, so that the next question is likely to fit too.
            context = max(s.context(prompt_tokens(s), "the question", 2) for s in specs.values())
            policies = [for_evaluation(policy) for policy in load_policies(specs, context, 1)]
            self._policies, self._settings = self.drafter_first(policies), settings
        return self._policies
