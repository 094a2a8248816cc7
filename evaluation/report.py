"""One self-contained HTML page about one run or several.

Runs that differ only in their seed share a band.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from evaluation.charts import Curve, bar_chart, line_chart
from evaluation.replays import Html, Line, replays, table, tag
from evaluation.settings import deciding_flags, pooled
from sparring.runs.command_line import PluginParser
from sparring.runs.stored import StoredRun
from sparring.system.errors import UserError, first_line, one_line_errors
from sparring.system.files import write_text
from sparring.system.flags import option

CURVES = (
    r"eval/\w+/(exploitability|nash_conv|perfect_moves|\w+/return|self/(welfare|intent_kept))"
    r"|(eval/(validation/)?)?(draft_)?(pass@1|score)|well_formed|\w+_tokens"
)
DUELS = r"rescued|spoiled|eval/validation/(error|chance)_overlap|\w+_groups"
HEALTH = r"(\w+/)?grad_norm|logprob_gap|seconds"
GAME_RESULTS = (
    r"eval/\w+/(exploitability|nash_conv|perfect_moves"
    r"|\w+/(return|forfeits|blind_baseline|welfare|equality|intent_kept))"
)
DUEL_RESULTS = (
    r"eval/(?!validation)((\w+/)?(pass@1|rescued|spoiled)|draft_pass@1|constant_answer"
    r"|pass@1_\w+(drafts|samples|length)|\w+_overlap|\w+_tokens)"
)
OUR_MARKS = {
    ".html": b"<title>sparring report</title>",
    ".svg": b'font-size="11" role="img"><title>',
}
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff }
body { max-width: 1440px; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd } p { color: #555; max-width: 50rem }
svg { max-width: 100%; vertical-align: top; margin: 0 .4rem .8rem 0 } .wide { overflow-x: auto }
table { border-collapse: collapse; margin: .5rem 0 1rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0 }
th, td { border-bottom: 1px solid #e8e8e8 }
pre { margin: 0; font-size: 13px; max-width: 36rem }
pre { white-space: pre-wrap; overflow-wrap: break-word }
summary { cursor: pointer; padding: .15rem 0 }
.answer { font-weight: 700 } .credit { white-space: nowrap }
.badge { padding: 0 .4rem; border-radius: 4px; background: #eee }
.up { background: #cfe8f7 } .down { background: #fbdcc4 }
"""


@dataclass
class Loaded:
    """A stored run with its metrics read once, as every chart goes through them."""

    folder: Path
    flags: dict[str, Any]
    metrics: Sequence[Line]
    config: Mapping[str, Any] = field(default_factory=dict)


Groups = Mapping[str, Sequence[Loaded]]


def load(folder: Path) -> Loaded:
    run = StoredRun.open(folder)
    return Loaded(run.folder, run.flags, run.metrics, run.config)


def grouped(runs: Sequence[Loaded]) -> Groups:
    """A group is named after its first folder, and the flags that set it apart if they are few."""
    stored = [StoredRun(run.folder, {**run.config, "flags": run.flags}) for run in runs]
    by_folder = {run.folder: run for run in runs}
    groups, usual = {}, deciding_flags(stored[0])
    for group in pooled(stored):
        members, flags = [by_folder[run.folder] for run in group], deciding_flags(group[0])
        differing = [
            f"{option(name)} {x}" for name, x in sorted(flags.items()) if usual.get(name) != x
        ]
        name = members[0].folder.resolve().name
        name = (
            f"{name.rstrip('0123456789-_') or name}, {len(members)} seeds"
            if len(members) > 1
            else name
        )
        name += f" ({' '.join(differing)})" if 0 < len(differing) <= 2 else ""
        groups[name if name not in groups else str(members[0].folder)] = members
    return groups


def curve(runs: Sequence[Loaded], key: str) -> Curve:
    values: dict[float, list[float]] = defaultdict(list)
    for line in (line for run in runs for line in run.metrics):
        if isinstance(line.get(key), int | float) and (key != "seconds" or "logprob_gap" in line):
            values[line["step"]].append(line[key])
    return values


def keys(groups: Groups, pattern: str) -> list[str]:
    names = dict.fromkeys(
        key for runs in groups.values() for run in runs for line in run.metrics for key in line
    )
    return [key for key in names if re.fullmatch(pattern, key)]


def plot(groups: Groups, key: str) -> Html:
    return Html(line_chart(key, {name: curve(runs, key) for name, runs in groups.items()}))


def plots(groups: Groups, pattern: str) -> list[Html]:
    """Those curves that have something to show: more than one step, and more than one value."""
    everything = [run for runs in groups.values() for run in runs]
    curves = {key: curve(everything, key) for key in keys(groups, pattern)}
    return [
        plot(groups, key)
        for key, c in curves.items()
        if len(c) > 1 and len(set(chain(*c.values()))) > 1
    ]


def seats(groups: Groups) -> Iterator[Html]:
    for name, runs in groups.items():
        for game in dict.fromkeys(
            key.split("/")[0] for key in keys({name: runs}, r"\w+/seat\d+/return")
        ):
            returns = keys({name: runs}, rf"{game}/seat\d+/return")
            numbers = sorted(int(key.split("/")[1].removeprefix("seat")) for key in returns)
            means = {f"seat {seat}": curve(runs, f"{game}/seat{seat}/return") for seat in numbers}
            yield Html(line_chart(f"{game}: {name}", means))
            late = [
                line
                for run in runs
                for line in [x for x in run.metrics if f"{game}/forfeits" in x][-10:]
            ]
            shares = {
                f"seat {seat}": {
                    float(key.partition("=")[2]): fmean(line.get(key, 0) for line in late)
                    for key in keys({name: runs}, rf"{game}/seat{seat}/return=.*")
                }
                for seat in numbers
            }
            yield Html(bar_chart(f"{game}: share of games in the last 10 steps", "return", shares))


def results(groups: Groups, pattern: str) -> Iterator[Html]:
    def cell(run: Loaded, key: str, index: int) -> str:
        lines = [
            line
            for line in run.metrics
            if line.get(key) is not None and (line["step"] > 0) == bool(index)
        ]
        if not lines:
            return "-"
        line = lines[index]
        if index and line["step"] != run.flags["steps"]:
            return f"{line[key]:.3f} at step {line['step']}"
        if f"{key}_low" in line:
            return f"{line[key]:.3f} ({line[key + '_low']:.2f} to {line[key + '_high']:.2f})"
        return f"{line[key]:.3f}" + (
            f" ± {line[key + '_ci95']:.2f}" if f"{key}_ci95" in line else ""
        )

    for name, runs in groups.items():
        header = [
            "",
            *(f"seed {run.flags['seed']}, {when}" for run in runs for when in ("before", "after")),
        ]
        if names := keys({name: runs}, pattern):
            yield tag("h3", name)
            yield table(
                header,
                [[key[5:], *(cell(run, key, i) for run in runs for i in (0, -1))] for key in names],
            )


def page(groups: Groups) -> str:
    runs = [run for members in groups.values() for run in members]
    overview = [
        (
            run.folder,
            run.flags["model"],
            run.flags.get("games") or f"{run.flags['method']} on {run.flags['data']}",
        )
        + (
            run.flags["seed"],
            f"{run.metrics[-1]['step'] if run.metrics else 0} of {run.flags['steps']}",
        )
        for run in runs
    ]
    played = [
        (name, replays(StoredRun.open(members[0].folder).transcripts))
        for name, members in groups.items()
    ]
    sections = {
        "Learning curves": (
            "A line is the mean over seeds, and its band runs from the lowest seed to the highest. "
            "Names that start with eval/ are measured apart from training.",
            plots(groups, CURVES),
        ),
        "Returns by seat": (
            "The seats expect different returns, which is why each has its own baseline.",
            [*seats(groups)],
        ),
        "Results by game": (
            "The first evaluation and the last, with 95% intervals.",
            [*results(groups, GAME_RESULTS)],
        ),
        "Drafts and challenges": (
            "Rescued: the share of wrong drafts whose challenge was right. Spoiled: of right "
            "drafts whose challenge was wrong. Overlap: of the problems that either rival gets "
            "wrong alone, the share that both do.",
            [*plots(groups, DUELS), *results(groups, DUEL_RESULTS)],
        ),
        "Replays": (
            "A turn with a positive advantage is made likelier, and one with a negative "
            "advantage less likely. In a game it is, by default, the return from here less the "
            "mean for that seat. In a duel it compares the reward with its group's.",
            [part for name, shown in played if shown for part in (tag("h3", name), *shown)],
        ),
        "Health": ("See docs/runs.md for what a sick run looks like.", plots(groups, HEALTH)),
    }
    body = [
        tag("h1", "sparring report"),
        table(("run", "model", "trained on", "seed", "steps"), overview),
    ]
    for title, (note, parts) in sections.items():
        body += [tag("h2", title), tag("p", note), *parts] if any(parts) else []
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; style-src '
        f"'unsafe-inline'\"><title>sparring report</title><style>{STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>{tag("body", *body)}</html>\n'


def main(argv: Sequence[str] | None = None) -> None:
    parser = PluginParser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="folders that a trainer wrote")
    parser.add_argument("--out", type=Path, help="[report.html, or plot.svg]")
    parser.add_argument("--plot", metavar="METRIC", help="draw only this curve, as an SVG file")
    with one_line_errors():
        args = parser.parse_args(argv)
        suffix = ".svg" if args.plot else ".html"
        out = args.out or Path("plot" if args.plot else "report").with_suffix(suffix)
        if out.suffix != suffix:  # which also keeps a slip from overwriting a run's own files
            raise UserError(f"--out must end in {suffix}, not be {out}.")
        groups = grouped([load(folder) for folder in dict.fromkeys(args.runs)])
        if not (text := plot(groups, args.plot) if args.plot else page(groups)):
            raise UserError(
                f"these runs have no metric {args.plot!r}. Try one of "
                f"{', '.join(keys(groups, CURVES))}."
            )
        try:
            if out.exists() and OUR_MARKS[suffix] not in out.read_bytes():
                raise UserError(
                    f"{out} exists, and is not one of these reports. Choose another --out."
                )
            out.parent.mkdir(parents=True, exist_ok=True)
            write_text(out, text)
        except OSError as error:
            raise UserError(
                f"cannot write {out} ({first_line(error)}). Choose another --out."
            ) from error
        print(f"Wrote {out}")


if __name__ == "__main__":
    main()
