"""From an evaluation's records to accuracies, differences between models, and a table."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Any

from evaluation.sampling import by_samples, tokens_in
from evaluation.store import Record
from evaluation.tables import as_text
from sparring.measures.intervals import average, difference, share

Cells = Mapping[tuple[str, str], Sequence[Record]]  # one model's records, for each team and set


def first_samples(records: Sequence[Record]) -> list[Record]:
    """An interval needs independent cases, so it takes one sample of each problem."""
    return [record for record in records if not record.get("sample")]


def scores(cells: Cells, first: Cells | None) -> dict[str, float]:
    """Each team also gets the mean over its sets, as in MARSHAL's paper."""
    metrics: dict[str, float] = {}
    for (team, data), all_samples in cells.items():
        records = first_samples(all_samples)
        key = f"{team}/{data}"
        marks = [record["correct"] for record in records]
        metrics |= by_samples(key, all_samples)
        metrics[f"{key}/score"] = fmean(r.get("score") or r["correct"] for r in all_samples)
        metrics |= share(f"{key}/accuracy", marks)
        metrics[f"{key}/tokens"] = fmean(map(tokens_in, records))
        metrics[f"{key}/failed"] = sum(record["error"] is not None for record in records)
        if first:
            first_marks = [record["correct"] for record in first_samples(first[team, data])]
            metrics |= difference(f"{key}/difference", first_marks, marks)
    names = ["accuracy"]
    if first:
        names.append("difference")
    for name in names:
        for team in dict.fromkeys(team for team, _ in cells):
            parts = [f"{team}/{data}/{name}" for own, data in cells if own == team]
            metrics |= average(f"{team}/{name}", metrics, parts)
        metrics |= average(name, metrics, [f"{team}/{data}/{name}" for team, data in cells])
    return metrics


def compare(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """The scores of each model. All have answered the same problems, in the same order."""
    cells: dict[str, dict[tuple[str, str], list[Record]]] = {}
    for record in records:
        own = cells.setdefault(record["model"], {})
        own.setdefault((record["team"], record["data"]), []).append(record)
    first = cells[records[0]["model"]]
    return {model: scores(own, None if own is first else first) for model, own in cells.items()}


def percent(metrics: Mapping[str, float], key: str, sign: str = "") -> str:
    if key not in metrics:
        return ""
    value, low, high = (100 * metrics[key + end] for end in ("", "_low", "_high"))
    return f"{value:{sign}.1f} ({low:.1f} to {high:.1f})"


def table(by_model: Mapping[str, Any], teams: Sequence[str], sizes: Mapping[str, int]) -> str:
    header = ["team", "data", "n", "model", "% right", "tokens"]
    header.append("less model 1" if len(by_model) > 1 else "")
    rows = [header]
    sets = list(sizes)
    if len(sets) > 1:
        sets.append("mean")
    for team, data in product(teams, sets):
        key, size = (f"{team}/{data}", str(sizes[data])) if data in sizes else (team, "")
        for number, metrics in enumerate(by_model.values(), start=1):
            tokens = f"{metrics[key + '/tokens']:.0f}" if size else ""
            right = percent(metrics, f"{key}/accuracy")
            gain = percent(metrics, f"{key}/difference", "+")
            rows.append([team, data, size, str(number), right, tokens, gain])

    lines = [f"model {number}: {model}" for number, model in enumerate(by_model, start=1)]
    lines += ["", as_text(rows), ""]
    lines.append("Intervals are 95%. Tokens are those written for one problem, by all speakers.")
    flat = numbered(by_model.values())
    failed = sum(x for key, x in flat.items() if key.endswith("/failed"))
    if failed:
        fix = "Raise --context-tokens"
        lines.append(f"{failed:.0f} outgrew the context and count as wrong. {fix}.")
    return "\n".join(lines)


def numbered(models: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Several models' metrics as one flat object."""
    return {f"model{n}/{key}": x for n, own in enumerate(models, start=1) for key, x in own.items()}
