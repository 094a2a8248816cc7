"""One table of many runs: for each setting, the mean over its seeds with a 95% interval.

Each setting is also compared with a baseline, seed by seed. A sweep's folder stands for its runs.
"""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from statistics import fmean

from evaluation.settings import Setting, settings_of
from evaluation.tables import FORMATS
from sparring.measures.intervals import student_margin
from sparring.runs.command_line import PluginParser
from sparring.runs.stored import StoredRun
from sparring.system.errors import UserError, first_line, one_line_errors

HEADLINES = (
    r"eval/(\w+/(exploitability|nash_conv|(random|perfect|self)/return)"
    r"|(draft_)?pass@1|pass@1_\w+(drafts|samples|length))"
)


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
    values = {}
    for seed, run in setting.runs.items():
        for line in run.metrics:
            if line["step"] == run.flags["steps"] and line.get(metric) is not None:
                values[seed] = line[metric]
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


def tokens_spent(setting: Setting) -> str:
    """The tokens sampled in training, for one run."""
    logs = [run.metrics for run in setting.runs.values()]
    totals = [sum(line.get("sampled_tokens", 0) for line in log) for log in logs]
    return f"{fmean(totals):.0f}" if all(totals) else "-"


def rows_of(
    settings: Sequence[Setting], metrics: Sequence[str], baseline: Setting
) -> list[list[str]]:
    """The header, and then a row for each setting."""
    header = ["setting", "seeds"]
    for metric in metrics:
        header += [metric.removeprefix("eval/")] + ["less the baseline"] * (len(settings) > 1)
    rows = [[*header, "training tokens"]]
    for setting in settings:
        row = [setting.name, str(len(setting.runs))]
        for metric in metrics:
            own, base = final_values(setting, metric), final_values(baseline, metric)
            row.append(estimate(list(own.values())))
            if len(settings) > 1:
                paired = [own[seed] - base[seed] for seed in own if seed in base]
                row.append("baseline" if setting is baseline else estimate(paired, sign="+"))
        rows.append([*row, tokens_spent(setting)])
    return rows


def draw(settings: Sequence[Setting], metrics: Sequence[str], out: Path) -> None:
    """A panel for each metric: each setting's mean over seeds, in its 95% interval."""
    try:
        figures = import_module("matplotlib.figure")
    except ImportError as error:
        raise UserError("--plot needs matplotlib. Run `pip install matplotlib`.") from error
    figure = figures.Figure(figsize=(5 * len(metrics), 3.5), layout="constrained")
    for axes, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
    ):
        for setting in settings:
            by_step: dict[int, dict[int, float]] = {}
            for seed, run in setting.runs.items():
                for line in run.metrics:
                    if line.get(metric) is not None:
                        by_step.setdefault(line["step"], {})[seed] = line[metric]
            steps = sorted(by_step)
            samples = [list(by_step[step].values()) for step in steps]
            means = [fmean(values) for values in samples]
            margins = [student_margin(values) if len(values) > 1 else 0 for values in samples]
            label = setting.name.replace("$", r"\$")  # or it would be read as a formula
            [curve] = axes.plot(steps, means, marker=".", label=label)
            low = [mean - margin for mean, margin in zip(means, margins, strict=True)]
            high = [mean + margin for mean, margin in zip(means, margins, strict=True)]
            axes.fill_between(steps, low, high, color=curve.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel="step", title=metric.removeprefix("eval/"))
    figure.axes[0].legend(fontsize="small")
    try:
        figure.savefig(out)
    except OSError as error:
        raise UserError(
            f"cannot write {out} ({first_line(error)}). Choose another --plot."
        ) from error


def chosen_metrics(runs: Sequence[StoredRun], named: Sequence[str]) -> list[str]:
    logged = list(dict.fromkeys(key for run in runs for line in run.metrics for key in line))
    usual = [key for key in logged if re.fullmatch(HEADLINES, key)]
    if not named and not usual:
        raise UserError("these runs have no evaluation yet. Wait for one, or pass --metric.")
    metrics = [f"eval/{name}" if f"eval/{name}" in logged else name for name in named]
    if unknown := [metric for metric in metrics if metric not in logged]:
        raise UserError(f"these runs have no metric {unknown[0]!r}. Try {', '.join(usual)}.")
    return metrics or usual


def main(argv: Sequence[str] | None = None) -> None:
    parser = PluginParser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="runs' folders, or a sweep's")
    parser.add_argument("--metric", action="append", default=[], help="may repeat [the main ones]")
    parser.add_argument("--baseline", type=Path, help="a run of that setting [the first]")
    parser.add_argument("--format", choices=list(FORMATS), default="text")
    parser.add_argument(
        "--plot", type=Path, help="also draw the curves, in a new .svg or .pdf file"
    )
    with one_line_errors():
        args = parser.parse_args(argv)
        if args.plot and (args.plot.suffix not in (".svg", ".pdf") or args.plot.exists()):
            raise UserError(f"--plot must name a new .svg or .pdf file, not {args.plot}.")
        runs = runs_in([*filter(None, [args.baseline]), *args.runs])
        metrics = chosen_metrics(runs, args.metric)
        unfinished = [run for run in runs if not run.has_final_evaluation]
        if len(unfinished) == len(runs):
            raise UserError("none of these runs has finished. Wait, or use evaluation.report.")
        settings = settings_of([run for run in runs if run not in unfinished])
        if runs[0] in unfinished and args.baseline:
            raise UserError(f"{args.baseline} has not finished. Choose another --baseline.")
        if args.plot:
            draw(settings, metrics, args.plot)
        print(FORMATS[args.format](rows_of(settings, metrics, baseline=settings[0])))
        for run in unfinished:
            print(f"warning: {run.folder} has not finished, and is left out.", file=sys.stderr)


if __name__ == "__main__":
    main()
