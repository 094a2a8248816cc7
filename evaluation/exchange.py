"""What does an Agon run's challenger gain from a draft's cache, beside five controls?

It is tested on the run's own test problems. Several seeds of one setting are pooled.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from evaluation import load
from evaluation.means import estimate
from evaluation.settings import runs_in, settings_of
from evaluation.tables import FORMATS
from sparring.latent import AT_ONCE
from sparring.loading.policies import load_policies
from sparring.loading.rooms import solver_context
from sparring.measures.cascade import for_evaluation
from sparring.measures.exchange import GIVEN, controls
from sparring.run.command_line import PluginParser, at_least
from sparring.run.data import split_of, task_of
from sparring.run.players import MACHINE
from sparring.run.stored import StoredRun
from sparring.system.errors import UserError, one_line_errors
from sparring.system.hardware import free_up
from train_agon import AgonFlags
from verifier import Judge

MEASURES = {"pass@1": "pass@1", "copies": "repeats a wrong draft", "tokens": "tokens sampled"}


def refuse_unsuited(run: StoredRun) -> None:
    run.require_plugins()
    if not run.method or run.only or run.flags["work_tokens"] == 0:
        raise UserError(f"{run.folder} has no drafts here. Pass a whole run of train_agon.py.")
    if run.flags["rival_model"] not in ("", run.flags["model"]):
        cause = f"the rivals of {run.folder} have different bases"
        raise UserError(
            f"{cause}, so neither can read the other's cache. Use evaluation.reasoning."
        )


def measure(run: StoredRun, args: argparse.Namespace) -> dict[str, float]:
    flags = replace(AgonFlags(**run.flags), out=str(run.folder), resume=True)
    task = task_of(flags, flags.data)
    problems = split_of(flags, task, quiet=True)[0].test[: args.limit]
    if len(problems) < 2 or run.method is None:
        raise UserError("another problem's cache takes at least 2 problems. Raise --limit.")
    judge = Judge([*task.all_problems, *problems], args.unsafe_code, task.grade)
    reply_flags = run.reply_flags()
    if any(problem.tests for problem in problems):
        reply_flags["answer_tokens"] = flags.code_tokens
    specs = run.specs(reply_flags | load.given(args, MACHINE))
    context = max(solver_context(spec, problems) for spec in specs.values())
    at_once = min(AT_ONCE, len(problems))
    # Twice as many latents, as the noise is made while the true ones are still there.
    policies = load_policies(specs, context, at_once, latents=2 * at_once * flags.work_tokens)
    rivals = run.drafter_first([for_evaluation(policy) for policy in policies])
    method = run.method_on(task)
    return controls(rivals[0], rivals[-1], method, judge, problems, args.seed + flags.seed)


def rows_of(results: Sequence[Mapping[str, float]]) -> list[list[str]]:
    """The interval is over the runs; or, with only one, over its problems."""

    def cell(key: str) -> str:
        values = [metrics[key] for metrics in results if key in metrics]
        margin = results[0].get(f"{key}_ci95") if len(results) == 1 else None
        if margin is None:
            return estimate(values)
        return f"{estimate(values)} ± {margin:.3f}"

    rows = [["the challenger is given", *MEASURES.values()]]
    rows += [[given, *(cell(f"{given}/{name}") for name in MEASURES)] for given in GIVEN]
    return [*rows, ["(the draft alone)", cell("draft_pass@1"), "-", "-"]]


def main(argv: Sequence[str] | None = None) -> None:
    parser = PluginParser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="runs' folders, or a sweep's")
    parser.add_argument("--limit", type=at_least(2), help="problems to test on [all]")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--format", choices=list(FORMATS), default="text")
    parser.add_argument("--json", action="store_true", help="end with the last table as JSON")
    parser.add_argument("--unsafe-code", action="store_true", help="even without bubblewrap")
    load.add_model_flags(parser, MACHINE)
    with one_line_errors():
        args = parser.parse_args(argv)
        runs, tables = runs_in(args.runs), []
        for run in runs:
            refuse_unsuited(run)
        for setting in settings_of(runs):
            results = []
            for run in setting.runs.values():
                results.append(measure(run, args))
                free_up()
            title = f"{setting.name} (seeds: {len(results)})"
            tables.append(f"\n{title}\n{FORMATS[args.format](rows_of(results))}")
        print(*tables, sep="\n")
        if args.json:
            keys = [key for key in results[0] if len(results) == 1 or "_ci95" not in key]
            print(json.dumps({key: fmean(r[key] for r in results if key in r) for key in keys}))


if __name__ == "__main__":
    main()
