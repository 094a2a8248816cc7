"""A run's folder, and the clock that steps through it.

    config.json              the format's version, the trainer, its flags, library versions
    metrics.jsonl            one flat object for each step and each evaluation
    transcripts.jsonl        a few of each step's games or duels, as text
    checkpoint.safetensors   adapters, optimiser state, the step, and how long the two logs were
    adapters/NAME/           each adapter in PEFT's format (model/NAME/ when all weights train)

The checkpoint is replaced in one atomic rename. Resuming cuts the logs back to it, and every step
draws its random numbers from (seed, step) alone, so a resumed run is the same run.
"""

import json
import math
import os
import random
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import ranks
from errors import UserError, first_line
from weights import locate, read_json, save_adapter

if TYPE_CHECKING:
    from flags import Flags
    from grpo import Learner

FORMAT = 1
LOGS = ("metrics.jsonl", "transcripts.jsonl")
Metrics = Mapping[str, float]


def read_flags(folder: Path, trainer: str) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} holds no run. Check --out, or leave out --resume to start one.")
    config = read_json(folder / "config.json")
    if config.get("format", 0) > FORMAT:
        raise UserError(f"the run in {folder} has format {config['format']}, newer than {FORMAT}. Update sparring.")
    if config.get("trainer") != trainer:
        raise UserError(f"{folder} does not hold a run of train_{trainer}.py. Check --out.")
    return dict(config["flags"])


def refuse_used_folder(folder: Path) -> None:
    if not folder.exists():
        return
    if (folder / "metrics.jsonl").exists():
        raise UserError(f"{folder} already holds a run. Add --resume to go on with it, or choose another --out.")
    if not folder.is_dir() or any(folder.iterdir()):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another --out.")


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Run:
    def __init__(self, trainer: str, flags: "Flags", learners: Sequence["Learner"]):
        self.flags, self.learners, self.folder = flags, learners, Path(flags.out)
        self.checkpoint = self.folder / "checkpoint.safetensors"
        self.step, self.first_step = 0, 0  # the last step done; the first to do, where step 0 only evaluates
        self.started = self.saved = self.lap = time.monotonic()
        self.step_seconds: list[float] = []
        self.eval_seconds = 0.0
        log_sizes = self.load() if flags.resume and self.checkpoint.exists() else dict.fromkeys(LOGS, 0)
        if self.step > flags.steps:
            raise UserError(f"the run has already done {self.step} steps. Raise --steps.")
        ranks.gather(None)  # no rank is still looking at the folder when rank 0 starts to write in it
        if ranks.rank() == 0:
            versions = {name: version(name) for name in ("torch", "transformers")}
            config = {"format": FORMAT, "trainer": trainer, "flags": asdict(flags), "versions": versions}
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / "config.partial").write_text(json.dumps(config, indent=2) + "\n")
                (self.folder / "config.partial").replace(self.folder / "config.json")
                for name, size in log_sizes.items():
                    with open(self.folder / name, "ab") as log:
                        log.truncate(min(size, log.tell()))
            except OSError as error:
                raise UserError(f"cannot write in {self.folder} ({error.strerror}). Choose another --out.") from error
        ranks.say(f"{'Resuming after step ' + str(self.step) if self.first_step else 'Writing'} in {self.folder}")

    def steps(self) -> Iterator[int]:
        """The steps still to do. Step 0 comes first, for the evaluation before any training."""
        try:
            with ranks.progress("run", self.flags.steps, " steps", initial=self.step) as bar:
                for step in range(self.first_step, self.flags.steps + 1):
                    self.step, self.lap = step, time.monotonic()
                    yield step
                    bar.update(self.step > 0)
                    due = time.monotonic() - self.saved >= 60 * self.flags.checkpoint_minutes
                    if ranks.rank() == 0 and (due or self.step in (0, self.flags.steps)):
                        self.save()
        except GeneratorExit:  # the loop's body was interrupted, or failed
            ranks.say(f"Stopped in step {self.step}. To go on from the last checkpoint: --resume --out {self.folder}")
            raise

    def rng(self) -> random.Random:
        return random.Random(f"{self.flags.seed}/{self.step}")

    def evaluation_due(self) -> bool:
        every = self.flags.eval_every
        return self.step in (0, self.flags.steps) or (every > 0 and self.step % every == 0)

    def log_step(self, metrics: Metrics, transcripts: Sequence[Mapping[str, object]], shown: Sequence[str]) -> None:
        self.step_seconds = [*self.step_seconds[-19:], self.time_lap()]
        self.append("metrics.jsonl", [finite(metrics) | {"seconds": round(self.step_seconds[-1], 3)}])
        self.append("transcripts.jsonl", transcripts)
        steps, every = self.flags.steps, self.flags.eval_every or self.flags.steps
        evaluations = (steps - 1) // every - (self.step - 1) // every + 1
        left = (steps - self.step) * sum(self.step_seconds) / len(self.step_seconds) + evaluations * self.eval_seconds
        whole = time.monotonic() - self.started + left
        figures = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
        ranks.say(f"step {self.step}/{steps}  {figures}  | about {clock(left)} left of {clock(whole)}")

    def log_evaluation(self, metrics: Metrics, shown: Sequence[str]) -> None:
        self.eval_seconds = self.time_lap()
        line = {f"eval/{name}": value for name, value in metrics.items()} | {"seconds": round(self.eval_seconds, 3)}
        self.append("metrics.jsonl", [finite(line)])
        figures = "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if metrics[name] or "forfeits" not in name)
        ranks.say(f"evaluation at step {self.step}  {figures}")

    def time_lap(self) -> float:
        before, self.lap = self.lap, time.monotonic()
        return self.lap - before

    def append(self, name: str, lines: Sequence[Mapping[str, object]]) -> None:
        if ranks.rank() == 0:
            with open(self.folder / name, "a", encoding="utf-8") as log:
                log.writelines(json.dumps({"step": self.step, **line}, ensure_ascii=False) + "\n" for line in lines)

    def summarise(self, select: Callable[[Iterable[str]], list[str]] = list) -> None:
        """The first evaluation beside the last."""
        if ranks.rank() != 0:
            return
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        evaluations = [line for line in lines if any(name.startswith("eval/") for name in line)]
        ranks.say(f"\n{'':40}{'before':>9}{'after':>9}")
        for name in select(evaluations[-1]):
            if name.startswith("eval/"):
                values = (evaluations[0].get(name), evaluations[-1][name])
                ranks.say(f"{name[5:]:40}" + "".join(f"{'-' if v is None else f'{v:.3f}':>9}" for v in values))
        ranks.say(f"\nTook {clock(time.monotonic() - self.started)}. The run is in {self.folder}")

    def save(self) -> None:
        model = self.learners[0].model
        tensors = {f"weights/{name}/{key}": w for name, adapter in model.adapters.items() for key, w in adapter.items()}
        for learner in self.learners:
            for key, weight in model.adapters[learner.adapter].items():
                for moment, tensor in learner.optimizer.state.get(weight, {}).items():
                    tensors[f"{moment}/{learner.adapter}/{key}"] = tensor
        state = {"format": FORMAT, "step": self.step} | {name: (self.folder / name).stat().st_size for name in LOGS}
        partial = self.checkpoint.with_suffix(".partial")
        try:
            for learner in self.learners:  # first, so that a finished checkpoint never has older adapters
                folder = self.folder / ("adapters" if model.rank else "model") / learner.adapter
                save_adapter(model, learner.adapter, folder, self.flags.model)
                if not model.rank:
                    for file in locate(self.flags.model, weights=False).iterdir():
                        if file.suffix in (".json", ".txt", ".jinja", ".model") and ".index" not in file.name:
                            shutil.copyfile(file, folder / file.name)
            save_file(tensors, partial, metadata={"state": json.dumps(state)})
            for path in (partial, *(self.folder / name for name in LOGS)):
                with open(path, "ab") as written:
                    os.fsync(written.fileno())
            partial.replace(self.checkpoint)
        except (OSError, SafetensorError) as error:
            partial.unlink(missing_ok=True)
            raise UserError(f"cannot save in {self.folder} ({first_line(error)}). Make room, then --resume.") from error
        self.saved = time.monotonic()

    def load(self) -> dict[str, int]:
        """Restore the adapters and optimisers. Returns how many bytes of each log belong to them."""
        model = self.learners[0].model
        try:
            with safe_open(self.checkpoint, "pt") as stored:
                state, names = json.loads(stored.metadata()["state"]), set(stored.keys())
                for name, adapter in model.adapters.items():
                    for key, weight in adapter.items():
                        weight.copy_(stored.get_tensor(f"weights/{name}/{key}"))
                for learner in self.learners:
                    for key, weight in model.adapters[learner.adapter].items():
                        for moment in ("step", "exp_avg", "exp_avg_sq"):
                            if (name := f"{moment}/{learner.adapter}/{key}") in names:
                                learner.optimizer.state[weight][moment] = stored.get_tensor(name).to(
                                    model.device, copy=True
                                )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.checkpoint} is damaged ({first_line(error)}). "
                f"Restore it, or start a new run with --init-from {self.folder}."
            ) from error
        self.step, self.first_step = state["step"], state["step"] + 1
        return {name: state[name] for name in LOGS}


def finite(metrics: Metrics) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
