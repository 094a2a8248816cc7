"""Two single runs of Agon get a verdict. Any others get a table, with intervals over their seeds.

Each setting is compared with a baseline, seed by seed. A sweep's folder stands for its runs.
"""

import json
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from textwrap import wrap

from evaluation.charts import Curve, curve_of, figure, write_plot
from evaluation.settings import Setting, labels_of, settings_of
from evaluation.tables import FORMATS, as_text
from evaluation.verdict import training_tokens, verdict
from sparring.measures.intervals import student_margin
from sparring.run.command_line import PluginParser
from sparring.run.stored import StoredRun
from sparring.system.errors import UserError, one_line_errors, warn

EQUAL = "eval/pass@1_equal_tokens"
HEADLINES = r"eval/(\w+/(exploitability|nash_conv|(random|perfect|self)/return)|draft_pass@1)"


def runs_in(paths: Sequence[Path]) -> list[StoredRun]:
    """A run that is named twice counts once. A sweep's unchanged setting comes first."""
    folders: list[Path] = []
    for path in paths:
        inside = [] if StoredRun.find(path) else [p for p in path.glob("*") if StoredRun.find(p)]
        folders += sorted(inside, key=lambda p: (p.name.count("="), p.name)) or [path]
    distinct = {folder.resolve(): folder for folder in folders}
    return [StoredRun.open(folder) for folder in distinct.values()]


def final_values(setting: Setting, metric: str) -> dict[int, float]:
    """By seed, from each run's last step. A run that has not got there is left out."""
    keys = [metric]
    if metric == EQUAL:
        # An earlier release's run did not choose among the ways to spend equal tokens.
        keys = ["eval/pass@1", "eval/pass@1_twice_the_length", metric]
    values = {}
    for (seed, run), key in product(setting.runs.items(), keys):
        for line in run.metrics:
            if line["step"] == run.flags["steps"] and line.get(key) is not None:
                values[seed] = line[key]
    return values


def estimate(values: Sequence[float], sign: str = "") -> str:
    """
    >>> estimate([1, 2, 3]), estimate([0.5], sign="+"), estimate([])
    ('2.000 ± 2.484', '+0.500', '-')
    """
    if not values:
        return "-"
    margin = f" ± {student_margin(values):.3f}" if len(values) > 1 else ""
    return f"{fmean(values):{sign}.3f}{margin}"


def rows_of(settings: Sequence[Setting], metrics: Sequence[str]) -> list[list[str]]:
    """The header, and then a row for each setting. The first is the baseline."""
    header = ["setting", "seeds"]
    for metric in metrics:
        header.append(metric.removeprefix("eval/"))
        if len(settings) > 1:
            header.append("less the baseline")
    rows = [[*header, "training tokens"]]
    for setting in settings:
        row = [setting.name, str(len(setting.runs))]
        for metric in metrics:
            own, base = final_values(setting, metric), final_values(settings[0], metric)
            row.append(estimate(list(own.values())))
            if len(settings) > 1:
                paired = [own[seed] - base[seed] for seed in own if seed in base]
                row.append("baseline" if setting is settings[0] else estimate(paired, sign="+"))
        tokens = list(map(training_tokens, setting.runs.values()))
        rows.append([*row, f"{fmean(tokens):.0f}" if all(tokens) else "-"])
    return rows


def for_a_terminal(settings: Sequence[Setting], metrics: Sequence[str]) -> str:
    """A narrow table for each metric. A long name goes on in the lines below."""
    tables = []
    for metric in metrics:
        rows = []
        for name, *cells in rows_of(settings, [metric]):
            first, *rest = wrap(name, 28, break_on_hyphens=False)
            rows.append([first, *cells])
            for more in rest:
                rows.append([f"  {more}"] + [""] * len(cells))
        tables.append(as_text(rows))
    return "\n\n".join(tables)


def chosen_metrics(runs: Sequence[StoredRun], named: Sequence[str]) -> list[str]:
    lines = [line for run in runs for line in run.metrics]
    logged = list(dict.fromkeys(key for line in lines for key in line))
    usual = [key for key in logged if re.fullmatch(HEADLINES, key)]
    if "eval/pass@1" in logged:
        usual.insert(0, EQUAL)
    metrics = [f"eval/{name}" if f"eval/{name}" in logged else name for name in named]
    if unknown := [metric for metric in metrics if metric not in logged]:
        raise UserError(f"these runs have no metric {unknown[0]!r}. Try {', '.join(usual)}.")
    return metrics or usual


def curves_of(settings: Sequence[Setting], key: str) -> dict[str, Curve]:
    return dict(zip(labels_of(settings), (curve_of(x.logs, key) for x in settings), strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = PluginParser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="runs' folders, or a sweep's")
    parser.add_argument("--metric", action="append", default=[], help="may repeat [the main ones]")
    parser.add_argument("--baseline", type=Path, help="a run of that setting [the first]")
    parser.add_argument("--format", choices=list(FORMATS), default="text")
    parser.add_argument("--plot", type=Path, help="also draw the curves, in a .svg or .pdf file")
    parser.add_argument("--json", action="store_true", help="end with the verdict as a JSON object")
    with one_line_errors():
        args = parser.parse_args(argv)
        runs = runs_in([args.baseline, *args.runs] if args.baseline else args.runs)
        finished = [run for run in runs if run.has_final_evaluation]
        if not finished:
            raise UserError("none of these runs has finished. Wait, or use evaluation.report.")
        if args.baseline and runs[0] not in finished:
            raise UserError(f"{args.baseline} has not finished. Choose another --baseline.")
        metrics = chosen_metrics(finished, args.metric)
        if not metrics:
            raise UserError("these runs have none of the usual metrics. Pass --metric.")
        settings = settings_of(finished)
        is_pair = len(finished) == 2 and (len(settings) == 2 or args.json)
        said, found = verdict(*finished) if is_pair else ("", {})
        if args.json and not found:
            raise UserError(
                "--json needs two finished runs of Agon that store the same test problems."
            )
        if args.plot:
            write_plot(args.plot, figure({key: curves_of(settings, key) for key in metrics}))
        if args.format != "text":
            print(FORMATS[args.format](rows_of(settings, metrics)))
        else:
            print(said if said and not args.metric else for_a_terminal(settings, metrics))
        for run in runs:
            if run not in finished:
                warn(f"{run.folder} has not finished, and is left out.")
        if args.json:
            print(json.dumps(found))


if __name__ == "__main__":
    main()
