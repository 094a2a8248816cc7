"""From an evaluation's records to accuracies, differences and a table."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from evaluation.intervals import average, difference, share
from evaluation.store import Record


def scores(cells: Mapping[tuple[str, str], Sequence[Sequence[Record]]]) -> dict[str, float]:
    """`cells[team, data][model]` are the records. Each team also gets the mean over its sets, as in MARSHAL's paper."""
    metrics: dict[str, float] = {}
    for (team, data), models in cells.items():
        marks = [[record["correct"] for record in records] for records in models]
        for name, records, marked in zip(("first_", "")[-len(models) :], models, marks, strict=True):
            metrics |= share(f"{team}/{data}/{name}accuracy", marked)
            metrics[f"{team}/{data}/{name}tokens"] = fmean(sum(m["tokens"] for m in r["messages"]) for r in records)
            metrics[f"{team}/{data}/{name}failed"] = sum(record["error"] is not None for record in records)
        metrics |= difference(f"{team}/{data}/difference", *marks) if len(models) == 2 else {}
    for name in ("first_accuracy", "accuracy", "difference") if len(models) == 2 else ("accuracy",):
        for team in dict.fromkeys(team for team, _ in cells):
            metrics |= average(f"{team}/{name}", metrics, [f"{t}/{data}/{name}" for t, data in cells if t == team])
        metrics |= average(name, metrics, [f"{team}/{data}/{name}" for team, data in cells])
    return metrics


def table(metrics: Mapping[str, float], teams: Sequence[str], sizes: Mapping[str, int], models: Sequence[str]) -> str:
    def percent(key: str, sign: str = "") -> str:
        value, low, high = (100 * metrics[key + end] for end in ("", "_low", "_high"))
        return f"{f'{value:{sign}.1f} ({low:.1f} to {high:.1f})':>24}"

    names, width = ("first_", "")[-len(models) :], max(4, *map(len, sizes)) + 2
    lines = [f"model {number}: {model}" for number, model in enumerate(models, start=1)]
    header = "".join(f"{f'model {n + 1}, % right':>24}{'tokens':>8}" for n in range(len(models)))
    lines += ["", f"{'team':9}{'data':{width}}{'n':>5}{header}" + f"{'2 less 1':>24}" * (len(models) == 2)]
    for team in teams:
        for data in [*sizes, *["mean"] * (len(sizes) > 1)]:
            key = f"{team}/{data}/" if data in sizes else f"{team}/"
            line = f"{team:9}{data:{width}}{sizes.get(data, ''):>5}"
            for name in names:
                tokens = metrics.get(f"{key}{name}tokens")
                line += percent(f"{key}{name}accuracy") + (" " * 8 if tokens is None else f"{tokens:8.0f}")
            lines.append(line + (percent(f"{key}difference", "+") if len(models) == 2 else ""))
    lines.append("\nIntervals are 95%. Tokens are those written for one problem, by all speakers.")
    if failed := sum(value for key, value in metrics.items() if key.endswith("failed")):
        lines.append(f"{failed:.0f} conversations outgrew the context and count as wrong. Raise --context-tokens.")
    return "\n".join(lines)
