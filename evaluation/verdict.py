"""Is run B ahead of run A? They are paired problem by problem, and compared at equal tokens.

In training, both must have sampled about as many. At inference, a method that reads no draft gets
a cascade's budget: twice the length or two samples, whichever its validation problems chose.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from textwrap import fill
from typing import Any

from evaluation.tables import as_text
from sparring.measures.intervals import Z, difference
from sparring.run.stored import StoredRun

FAIR = 1.1  # the most that the run in front may have spent, as a multiple of what the other did
ONE_SEED = "This is one seed of each: the interval covers the test's luck, and not training's."


def standing(low: float, high: float) -> str:
    if low > 0:
        return "ahead"
    if high < 0:
        return "behind"
    return "cannot tell"


def sentence(b: str, a: str, found: Mapping[str, float], key: str, cases: int, unit: str) -> str:
    """`found` has B less A under `key`, with its interval over this many cases."""
    value, low, high = (found[key + end] for end in ("", "_low", "_high"))
    figures = f"{value:+.3f} (95% interval {low:+.3f} to {high:+.3f})"
    word = standing(low, high)
    if word == "ahead":
        return f"{b} is ahead of {a}: {figures}."
    if word == "behind":
        return f"{b} is behind {a}: {figures}."
    # To find a gap four times in five, it must be 2.8 standard errors wide.
    gap = max(abs(value), 0.01)
    error = (high - low) / (2 * Z)
    needed = f"about {math.ceil(cases * (2.8 * error / gap) ** 2):,} {unit} would show a gap of"
    return f"We cannot tell {b} from {a}: {figures}; {needed} {gap:.3f}."


def training_tokens(run: StoredRun) -> int:
    return sum(line.get("sampled_tokens", 0) for line in run.metrics)


def verdict(a: StoredRun, b: StoredRun) -> tuple[str, dict[str, Any]]:
    """In words and as numbers. Both are empty unless the runs have test problems in common."""
    first, second = ({row["id"]: row for row in run.outcomes()} for run in (a, b))
    shared = [name for name in first if name in second]
    if not shared:
        return "", {}
    sides = [[rows[name] for name in shared] for rows in (first, second)]
    marks = [[row["correct"] for row in rows] for rows in sides]
    found: dict[str, Any] = difference("difference", *marks)
    found |= {"low": found["difference_low"], "high": found["difference_high"]}

    names = [run.folder.resolve().name for run in (a, b)]
    if names[0] == names[1]:
        names = [str(a.folder), str(b.folder)]
    table = [["", "method", "answers by", "right", "tokens a problem", "training tokens"]]
    for name, run, rows in zip(names, (a, b), sides, strict=True):
        right, tokens = (fmean(row[key] for row in rows) for key in ("correct", "tokens"))
        inference_mode = rows[0]["way"].replace("_", " ")
        figures = [f"{right:.1%}", f"{tokens:.0f}", f"{training_tokens(run):,}"]
        table.append([name, run.flags["method"], inference_mode, *figures])
    said = sentence(names[1], names[0], found, "difference", len(shared), "test problems")
    found |= {"verdict": standing(found["low"], found["high"]), "problems": len(shared)}

    front, back = (b, a) if found["difference"] > 0 else (a, b)
    budgets = [run.flags["think_tokens"] + run.flags["work_tokens"] for run in (front, back)]
    # An untrained model is a fair baseline for any run.
    spent_more = training_tokens(front) > FAIR * (training_tokens(back) or math.inf)
    if found["verdict"] != "cannot tell" and (spent_more or budgets[0] > FAIR * budgets[1]):
        fix = f"Train the other with the same budgets and --tokens {training_tokens(front)}"
        said = f"We cannot tell at equal tokens: the run in front had more of them. {fix}."
        found["verdict"] = "cannot tell"
    text = fill(f"On {len(shared)} test problems: {said}", 100)
    return f"{as_text(table)}\n\n{text}\n{ONE_SEED}", found
