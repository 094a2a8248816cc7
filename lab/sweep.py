"""Run a trainer over several settings and seeds, on the cores or the GPUs at hand.

Flags that are not listed here go to the trainer. Run the same command again to go on after a stop.
evaluation.compare makes a table of the folder.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from hashlib import sha256
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import train_agon
import train_marshal
from evaluation.settings import deciding_flags
from lab.workers import Job, run_all, workers_for
from sparring.loading.weights import fingerprint_of
from sparring.run import plugins, reward_files
from sparring.run.command_line import Parser, at_least, parse, stands_for
from sparring.run.flags import Flags
from sparring.run.folder import refuse_busy
from sparring.run.history import changes_in, code_now
from sparring.run.origins import start_fingerprint
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import UserError, as_command, one_line_errors, writing_in
from sparring.system.flags import option

TRAINERS = {
    "marshal": (train_marshal, train_marshal.MarshalFlags),
    "agon": (train_agon, train_agon.AgonFlags),
}
Setting = tuple[str, ...]  # changes to the shared flags, each as name=value


@dataclass
class PlannedRun:
    """One setting with one seed."""

    folder: Path
    argv: list[str]
    flags: Flags
    code: str  # the fingerprints that the code and --init-from had when it was planned
    start: str | None

    @property
    def trainer(self) -> ModuleType:
        return TRAINERS[self.flags.trainer][0]

    def parsed(self) -> Flags:
        """Its flags, in a process that has still to run its plug-ins."""
        return parse(type(self.flags), self.argv)

    def is_finished(self) -> bool:
        run = StoredRun.find(self.folder)
        return bool(run and run.is_finished)

    def train(self, device: str) -> None:
        """Its process reads the code afresh, maybe hours after the first run's did."""
        plugins.load(self.flags.plugin)
        reward_files.load(getattr(self.flags, "reward", ()))
        if code_now(self.flags) != self.code:
            fix = "Undo the edit, and run the same command again"
            raise UserError(f"the code was edited while this run was waiting. {fix}.")
        if start_fingerprint(self.flags.init_from) != self.start:
            fix = "Start from a snapshot or a finished run, and choose another --out"
            raise UserError(f"{self.flags.init_from} changed while this run was waiting. {fix}.")
        self.trainer.main([*self.argv, "--device", device])

    def as_job(self) -> Job:
        return Job(self.folder.with_name(f"{self.folder.name}.log"), self.train)


def settings_of(grid: Sequence[str], ablate: Sequence[str]) -> list[Setting]:
    """Every combination of the grid's values; each as it is, and with each ablation in turn.

    >>> settings_of(["lr=1", "lr=2"], ["kl=0 lr=3"])
    [('lr=1',), ('lr=3', 'kl=0'), ('lr=2',)]
    """
    axes: dict[str, list[str]] = {}
    for change in dict.fromkeys(grid):
        axes.setdefault(flag_of(change), []).append(change)
    ablations = [[], *(re.split(r"\s+(?=[\w-]+=)", changes.strip()) for changes in ablate)]
    settings = []
    for point, ablation in product(product(*axes.values()), ablations):
        latest = {flag_of(change): change for change in (*point, *ablation)}
        settings.append(tuple(latest.values()))
    return list(dict.fromkeys(settings))


def flag_of(change: str) -> str:
    return change.partition("=")[0].replace("-", "_")


def as_flags(change: str, kind: type[Flags], shared: Sequence[str]) -> list[str]:
    name, _, value = change.partition("=")
    spec = next((f for f in fields(kind) if f.name == name.replace("-", "_")), None)
    if spec is None or not value or spec.name in ("seed", "out", "resume", "pilot", "plugin"):
        raise UserError(f"cannot vary {change!r}. Write a flag of the trainer as in lr=1e-3.")
    if (spec.name, value) == ("steps", "0"):  # the untrained model, whatever the others may spend
        return ["--steps=0", "--hours=0", "--tokens=0"]
    if spec.type is not bool:
        return [f"{option(spec.name)}={value}"]
    if value.lower() not in ("true", "false"):
        raise UserError(f"{name} is on or off. Write {name}=true or {name}=false.")
    if value.lower() == "true":
        return [option(spec.name)]
    has_no_form = spec.default or spec.metadata["group"] == "machine"
    if not has_no_form and option(spec.name) in shared:
        raise UserError(f"{option(spec.name)} is on in every run. Leave it out, to vary it.")
    return [option(f"no_{spec.name}")] if has_no_form else []


def name_of(setting: Setting) -> str:
    """A folder name that no other setting has."""
    text = "_".join(setting) or "base"
    safe = re.sub(r"[^\w=.,+-]", "-", text)[:100]
    return safe if safe == text else f"{safe}-{sha256(text.encode()).hexdigest()[:6]}"


def values_of(flags: Flags) -> dict[str, Any]:
    """With those that depend on the model's size worked out."""
    if isinstance(flags, train_agon.AgonFlags):
        flags = train_agon.fitted_to_model(flags)
    return asdict(flags)


def refuse_other_run(run: StoredRun, wanted: Flags) -> None:
    """A stored run stands in for a new one only if the new one would be the same."""
    stored = deciding_flags(run)
    values = values_of(wanted)
    if stands_for(wanted.model, run.flags["model"]):
        values["model"] = run.flags["model"]
    other = [f"{option(name)} {was}" for name, was in stored.items() if values[name] != was]
    other += changes_in(run.config)
    starts = run.config["start"], start_fingerprint(wanted.init_from)
    if all(starts) and starts[0] != starts[1]:
        other.append(f"other weights in {wanted.init_from}")
    for base in run.config["bases"].values():
        folder = Path(base["model"])
        if folder.is_dir() and base["fingerprint"] not in (None, fingerprint_of(folder)):
            other.append(f"other weights in {folder}")
    if other:
        raise UserError(f"{run.folder} was trained with {other[0]}. Choose another --out.")
    if run.config["history"][-1]["code"] != code_now(wanted):
        fix = "Go back to the code that its config.json records, or choose another --out"
        raise UserError(f"{run.folder} was trained with other code. {fix}.")


def planned_runs(
    kind: type[Flags], settings: Mapping[str, list[str]], seeds: Sequence[int], out: Path
) -> list[PlannedRun]:
    """`settings` has the flags of each, by its name. All are checked before the first run starts.

    The first seed of every setting comes first.
    """
    runs = []
    fingerprints = {}  # of each setting's code and start
    for seed, name in product(dict.fromkeys(seeds), settings):
        folder = out / f"{name}-seed{seed}"
        argv = [*settings[name], "--seed", str(seed), "--out", str(folder)]
        if stored := StoredRun.find(folder):
            refuse_busy(folder, patience=30)  # the runs of a sweep that was killed are saving
            refuse_other_run(stored, parse(kind, [*argv, "--out", ""]))
            argv += ["--resume"]
        flags = parse(kind, argv)
        if name not in fingerprints:
            fingerprints[name] = code_now(flags), start_fingerprint(flags.init_from)
        runs.append(PlannedRun(folder, argv, flags, *fingerprints[name]))
    if any(run.flags.pilot for run in runs):
        raise UserError("a pilot stores nothing to compare. Leave out --pilot.")
    return runs


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("trainer", choices=list(TRAINERS))
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs and logs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="[0 1 2]")
    for name, meaning in (
        ("--grid", "every combination of these, as in lr=1e-3 lr=3e-3 kl=0 kl=0.1"),
        ("--ablate", "and each of these changes on its own, as in kl=0 'method=grpo lr=1e-4'"),
    ):
        parser.add_argument(
            name, nargs="+", action="extend", default=[], metavar="FLAG=VALUE", help=meaning
        )
    parser.add_argument(
        "--jobs", type=at_least(0), default=0, help="runs at once [one a core, or a GPU]"
    )
    with one_line_errors():
        args, shared = parser.parse_known_args(argv)
        if any(re.fullmatch(r"--seed(=.*)?", word) for word in shared):
            raise UserError("a sweep sets each run's --seed. Use --seeds.")
        _, kind = TRAINERS[args.trainer]
        settings = {}
        for setting in settings_of(args.grid, args.ablate):
            changes = [word for change in setting for word in as_flags(change, kind, shared)]
            settings[name_of(setting)] = shared + changes
        runs = planned_runs(kind, settings, args.seeds, args.out)
        left = [run for run in runs if not run.is_finished()]
        ranks.say(f"{len(runs)} runs in {args.out}, of which {len(runs) - len(left)} are done.")
        if left:
            with writing_in(args.out, "Choose another --out"):
                args.out.mkdir(parents=True, exist_ok=True)
            workers = workers_for(left[0].flags.device, args.jobs, len(left))
            run_all([run.as_job() for run in left], workers)
        command = f"python -m evaluation.compare {as_command(args.out)}"
        ranks.say(f"To compare the evaluations that the runs made as they trained: {command}")


if __name__ == "__main__":
    main()
