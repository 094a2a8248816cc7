"""Run a trainer over several settings and seeds, on the cores or the GPUs at hand.

Flags that are not listed here go to the trainer. Run the same command again to go on after a stop.
evaluation.compare makes a table of the folder.
"""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from hashlib import sha256
from itertools import product
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

import train_agon
import train_marshal
from evaluation.settings import deciding_flags
from sparring.loading.flags import Flags
from sparring.loading.weights import fingerprint_of
from sparring.run.command_line import Parser, at_least, parse
from sparring.run.folder import refuse_busy
from sparring.run.history import changes_in, code_now
from sparring.run.start import fitted_to_model
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import UserError, as_command, one_line_errors, stop_signals, writing_in
from sparring.system.flags import option

TRAINERS = {
    "marshal": (train_marshal, train_marshal.MarshalFlags),
    "agon": (train_agon, train_agon.AgonFlags),
}
Setting = tuple[str, ...]  # changes to the shared flags, each as name=value


@dataclass
class Job:
    """One run of the sweep."""

    folder: Path
    argv: list[str]
    flags: Flags

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def is_finished(self) -> bool:
        run = StoredRun.find(self.folder)
        return bool(run and run.is_finished)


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


def refuse_other_run(run: StoredRun, wanted: Flags) -> None:
    """A stored run stands in for a new one only if the new one would be the same."""
    stored = deciding_flags(run)
    values = asdict(fitted_to_model(wanted))
    if values["model"] == "lab" and Path(run.flags["model"]).name.startswith("lab-"):
        values["model"] = run.flags["model"]
    other = [f"{option(name)} {was}" for name, was in stored.items() if values[name] != was]
    other += changes_in(run.config)
    if run.config["history"][-1]["code"] != code_now(wanted.plugin):
        other.append("other code")
    for base in run.config.get("bases", {}).values():
        folder = Path(base["model"])
        if folder.is_dir() and fingerprint_of(folder) != base["fingerprint"]:
            other.append(f"other weights in {folder}")
    if other:
        raise UserError(f"{run.folder} was trained with {other[0]}. Choose another --out.")


def plan(
    trainer: str, shared: list[str], settings: Sequence[Setting], seeds: Sequence[int], out: Path
) -> list[Job]:
    """Every run's flags are checked before the first run starts. Seed 0 of all comes first."""
    _, kind = TRAINERS[trainer]
    jobs = []
    for seed, setting in product(dict.fromkeys(seeds), settings):
        folder = out / f"{name_of(setting)}-seed{seed}"
        argv = shared + [word for change in setting for word in as_flags(change, kind, shared)]
        argv += ["--seed", str(seed), "--out", str(folder)]
        if run := StoredRun.find(folder):
            refuse_busy(folder, patience=30)  # the runs of a sweep that was killed are saving
            refuse_other_run(run, parse(kind, [*argv, "--out", ""]))
            argv += ["--resume"]
        jobs.append(Job(folder, argv, parse(kind, argv)))
    if any(job.flags.pilot for job in jobs):
        raise UserError("a pilot stores nothing to compare. Leave out --pilot.")
    return jobs


def workers_for(device: str, count: int, jobs: int) -> list[tuple[str, int]]:
    """A device and a number of threads for each run that goes on at once."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = gpus if device == "cuda" and gpus else [device]
    count = min(count or (cores if device == "cpu" else len(devices)), jobs)
    return [(devices[index % len(devices)], max(1, cores // count)) for index in range(count)]


def stop_when_told(told: Connection) -> None:
    """The sweep closes its end of the pipe to stop a run, and so does its death. The run saves."""
    with suppress(EOFError, OSError):
        told.recv()
    signal.raise_signal(signal.SIGTERM)


def train(trainer: str, job: Job, device: str, threads: int, told: Connection) -> None:
    """What a run's own process does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until it trains; the sweep stops it by itself
    threading.Thread(target=stop_when_told, args=[told], daemon=True).start()
    with open(job.log, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    torch.set_num_threads(min(threads, torch.get_num_threads()))  # which OMP_NUM_THREADS may lower
    module, _ = TRAINERS[trainer]
    module.main([*job.argv, "--device", device])


def launch(trainer: str, job: Job, device: str, threads: int) -> tuple[BaseProcess, Any]:
    """Importing torch takes as long as a lab run, so runs are forked from a server that has it."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    # None of ours: the server looks in the current folder first, which may have a model.py too.
    if can_fork:
        context.set_forkserver_preload(["torch._dynamo", "transformers.models.auto.modeling_auto"])
    told, tell = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(trainer, job, device, threads, told))
    process.start()
    return process, tell


def run_all(trainer: str, jobs: list[Job], workers: list[tuple[str, int]]) -> list[Job]:
    """Returns the jobs that failed. One that fails does not stop the others."""
    waiting, failed = list(jobs), []
    running: dict[int, tuple[Job, BaseProcess, Any]] = {}  # by worker
    fatal = [n for n in stop_signals() if signal.getsignal(n) is signal.SIG_DFL]
    for number in fatal:  # they are to act like Ctrl-C, so that the runs are stopped too
        signal.signal(number, signal.default_int_handler)
    try:
        with ranks.progress("sweep", len(jobs), " runs") as bar:
            while waiting or running:
                for worker, (device, threads) in enumerate(workers):
                    if waiting and worker not in running:
                        job = waiting.pop(0)
                        running[worker] = job, *launch(trainer, job, device, threads)
                time.sleep(0.2)
                for worker, (job, process, _) in list(running.items()):
                    if process.exitcode is not None:
                        del running[worker]
                        ending = "done"
                        if process.exitcode:
                            failed.append(job)
                            ending = f"failed: see {job.log}"
                        done = len(jobs) - len(waiting) - len(running)
                        ranks.say(f"{done}/{len(jobs)}  {job.folder.name} {ending}")
                        bar.update()
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        for *_, tell in running.values():
            tell.close()
        for _, process, _ in running.values():
            process.join()
    return failed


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
        jobs = plan(args.trainer, shared, settings_of(args.grid, args.ablate), args.seeds, args.out)
        left = [job for job in jobs if not job.is_finished()]
        ranks.say(f"{len(jobs)} runs in {args.out}, of which {len(jobs) - len(left)} are done.")
        if left:
            with writing_in(args.out, "Choose another --out"):
                args.out.mkdir(parents=True, exist_ok=True)
            workers = workers_for(left[0].flags.device, args.jobs, len(left))
            if failed := run_all(args.trainer, left, workers):
                last_words = failed[0].log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
                raise UserError(f"{len(failed)} runs failed. The first said: {last_words}")
        ranks.say(f"For the table: python -m evaluation.compare {as_command(args.out)}")


if __name__ == "__main__":
    main()
