"""A night's plan: the tokens that every method and seed gets, and the size of MARSHAL's tests.

It is made once, from the pace of a trial, and kept in plan.json. All that follows depends on it and
not on the clock. So a night that was stopped goes on to the same table, and a later night's seeds
can be pooled with the first's.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from textwrap import fill
from typing import Any, NoReturn

from evaluation.settings import without_seed
from lab.night_trial import Pace, pace_of
from lab.sweep import PlannedRun
from lab.workers import Job, Worker, run_all
from sparring.run.folder import FORMAT, LOCK, refuse_newer
from sparring.run.pilot import UNHEALTHY
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.files import read_json, write_json
from sparring.system.flags import option

FILE = "plan.json"
# Of the hours. A trial foretells the pace only roughly. Runs may go faster than their trial,
# since more groups are flat as a model learns, and the update skips those.
AIM = 0.95
TRIAL = 0.08  # of the hours
REPORT_SECONDS = 4
FEWEST_STEPS = 2


@dataclass(frozen=True)
class Plan:
    asked: dict[str, Any]  # all that decides the result, but for the seeds
    runs: int  # the number that the hours were shared among
    flags: dict[str, int]  # for every run: its --tokens, and for Agon its --screen
    games: int = 0  # of each held-out kind, for each model
    questions: int = 0

    def write(self, out: Path) -> None:
        write_json(out / FILE, {"format": FORMAT, **asdict(self)})


def read_plan(out: Path, asked: Mapping[str, Any]) -> Plan | None:
    """None for a new night. A folder's night goes on only as it was first asked for."""
    if not (out / FILE).is_file():
        leftovers = {out / LOCK, out / f"{FILE}.partial", *out.glob("screening-*")}
        if out.is_file() or set(out.glob("*")) - leftovers:
            raise UserError(f"{out} is not empty, and has no night's plan. Choose another --out.")
        return None
    stored = read_json(out / FILE)
    refuse_newer(stored.pop("format"), out)
    plan = Plan(**stored)
    for name, was in plan.asked.items():
        if asked.get(name, was) != was:
            what = "question" if name == "question" else option(name)
            held = f"begun with no {what}" if was is None else f"whose {what} is {was!r}"
            fix = "Repeat its command to go on with it, or choose another --out"
            raise UserError(f"{out} holds a night {held}. {fix}.")
    return plan


def stop(reason: str) -> NoReturn:
    """The night would be wasted, so it ends before any training."""
    ranks.say(fill(f"Stopping before training: {reason}.", 100, break_on_hyphens=False))
    sys.exit(UNHEALTHY)


def measured(works: Mapping[str, Any], workers: Sequence[Worker]) -> list[Any]:
    """What each of these returns, in a process such as the night's own jobs will have."""
    with TemporaryDirectory() as folder:
        jobs = [Job(Path(folder, f"{name}.log"), work) for name, work in works.items()]
        return run_all(jobs, workers, keeps_logs=False)


def training_order(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """The order that the plan counts on: seed by seed, and within each seed GRPO last.

    GRPO is the quickest, and with a quick run at the end, no worker is idle for long.
    """

    def place(run: PlannedRun) -> tuple[int, bool]:
        is_grpo = run.folder.name.startswith("grpo-")
        return run.flags.seed, is_grpo

    return sorted(runs, key=place)


def paces_of(runs: Sequence[PlannedRun], workers: Sequence[Worker], hours: float) -> list[Pace]:
    """Each run's pace, in their `training_order`. One seed's trial stands for all of a method's.

    Every worker is kept busy, as it will be in the night.
    """
    runs = training_order(runs)
    methods = [without_seed(run.folder) for run in runs]
    tried = runs[: max(len(set(methods)), len(workers))]
    seconds = TRIAL * 3600 * hours / waves(len(tried), len(workers))
    ranks.say("Timing a few steps of each method.")
    works = {f"trial of {run.folder.name}": partial(pace_of, run, seconds) for run in tried}
    found = list(zip(methods, measured(works, workers), strict=False))
    paces = []
    for method in methods:
        own = [pace for name, pace in found if name == method]
        paces.append(Pace(*map(fmean, zip(*own, strict=True))))
    return paces


def waves(jobs: int, workers: int) -> int:
    return math.ceil(jobs / workers)


def sweep_seconds(paces: Sequence[Pace], tokens: float, workers: int) -> float:
    """Each run goes to the worker that is free first."""
    free_at = [0.0] * workers
    for pace in paces:
        free_at[free_at.index(min(free_at))] += pace.seconds(tokens)
    return max(free_at)


def tokens_that_fit(
    paces: Sequence[Pace], workers: int, hours: float, started: float, test_seconds: float = 0.0
) -> int:
    """The most that every run can have. If that is hardly any, the night stops."""
    elsewhere = time.monotonic() - started + test_seconds + REPORT_SECONDS
    seconds = AIM * 3600 * hours - elsewhere
    fitting = round(FEWEST_STEPS * max(pace.step_tokens for pace in paces))
    least_seconds = sweep_seconds(paces, fitting, workers)
    if least_seconds > seconds:
        enough = 2 * (elsewhere + least_seconds) / 3600
        cause = f"in --hours {hours:g}, loading and evaluating leave no time to train"
        stop(f"{cause}. Give it --hours {enough:.2g} or more, or fewer --seeds")
    too_many = 2**32
    while too_many - fitting > 1:
        middle = (fitting + too_many) // 2
        if sweep_seconds(paces, middle, workers) <= seconds:
            fitting = middle
        else:
            too_many = middle
    steps = fitting / fmean(pace.step_tokens for pace in paces)
    ranks.say(f"The plan gives every run {fitting:,} tokens, for about {steps:.0f} steps.")
    return fitting
