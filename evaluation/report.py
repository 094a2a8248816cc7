"""One HTML page about runs or a sweep: the verdict, each run's health, and curves."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from evaluation.charts import Curve, as_bytes, figure, write_over_own
from evaluation.means import AT_EQUAL_TOKENS, chosen_metrics, curves_of, rows_of
from evaluation.replays import Html, replays, table, tag
from evaluation.settings import Setting, runs_in, settings_of
from evaluation.standings import standings
from evaluation.verdict import Answer
from sparring.run import upgrade
from sparring.run.command_line import PluginParser
from sparring.run.health import late_faults
from sparring.run.stored import StoredRun
from sparring.system.errors import UserError, one_line_errors
from sparring.system.hardware import MOST_LOGPROB_GAP

CURVES = r"eval/\w+/(exploitability|nash_conv|perfect_moves|\w+/return|self/(welfare|intent_kept))"
CURVES += r"|(eval/(validation/)?)?(draft_)?(pass@1|score)|eval/(pass@1|score)_equal_tokens"
CURVES += r"|rewards/[^/]+"
DUELS = r"rescued|spoiled|improved|worsened|eval/validation/(error|chance)_overlap|\w+_groups"
HEALTH = r"entropy|well_formed|\w+_tokens|(\w+/)?grad_norm|logprob_gap|seconds"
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
.verdict { color: #1c1c1c; font-size: 18px }
summary { cursor: pointer; padding: .15rem 0 }
.answer { font-weight: 700 } .credit { white-space: nowrap }
.badge { padding: 0 .4rem; border-radius: 4px; background: #eee }
.up { background: #cfe8f7 } .down { background: #fbdcc4 }
"""


def keys(settings: Sequence[Setting], pattern: str) -> list[str]:
    logs = (log for setting in settings for log in setting.logs)
    lines = (line for log in logs for line in log)
    return [key for key in dict.fromkeys(chain(*lines)) if re.fullmatch(pattern, key)]


def health_of(run: StoredRun) -> str:
    if not (steps := run.step_metrics):
        return "not trained"
    dtypes = [upgrade.likely_dtype(entry["dtype"]) for entry in run.config["history"]]
    coarsest = max(dtypes, key=MOST_LOGPROB_GAP.__getitem__)
    steps = steps[-10:]
    if run.has_scores:  # a reply that was cut off is scored like any other
        steps = [{key: x for key, x in line.items() if key != "well_formed"} for line in steps]
    return "; ".join(late_faults(steps, run.flags["model"], coarsest)) or "healthy"


def chart(title: str, curves: Mapping[str, Curve]) -> Html:
    svg = as_bytes(figure({title: curves})).decode()
    return Html(svg[svg.index("<svg") :])


def plots(settings: Sequence[Setting], pattern: str) -> Iterator[Html]:
    """Those that have more than one step and value, and that repeat no other."""
    drawn = []
    for key in sorted(
        keys(settings, pattern), key=lambda key: key not in AT_EQUAL_TOKENS
    ):  # the verdict's first
        curves = curves_of(settings, key)
        values = [{step: x for step, (x, _, _) in curve.items()} for curve in curves.values()]
        varies = len({x for own in values for x in own.values()}) > 1 and max(map(len, values)) > 1
        if varies and values not in drawn:
            drawn.append(values)
            yield chart(key, curves)


def answer_for(settings: Sequence[Setting]) -> Answer | None:
    """That of evaluation.compare; or none, while no run has finished."""
    settings = [setting for setting in settings if setting.finished]
    if not settings:
        return None
    answer = standings(settings) if len(settings) > 1 else None
    finished = [run for setting in settings for run in setting.finished]
    return answer or Answer([], rows_of(settings, chosen_metrics(finished, ())), {})


def opening(runs: Sequence[StoredRun], answer: Answer | None) -> Iterator[Html]:
    if answer:
        header, *rows = answer.table
        yield from (tag("p", words, css="verdict") for words in answer.words[:1])
        yield table(header, rows)
        yield from (tag("p", words) for words in answer.words[1:])
    overview = []
    for run in runs:
        flags = run.flags
        reached = max([0, *(line["step"] for line in run.metrics)])
        task = flags.get("games") or f"{flags['method']} on {Path(flags['data']).name}"
        steps = run.out_of_its_steps(reached)
        overview.append((run.folder, health_of(run), Path(flags["model"]).name, task, steps))
    yield table(("run", "health", "model", "trained on", "steps"), overview)


def page(runs: Sequence[StoredRun], answer: Answer | None) -> str:
    settings, played = settings_of(runs), []
    for setting in settings:
        if shown := replays(next(iter(setting.runs.values())).transcripts):
            played += [tag("h3", setting.name), *shown]
    about_curves = "A band is a 95% interval."
    if keys(settings, "|".join(AT_EQUAL_TOKENS)):
        about_curves += " Verdicts go by equal_tokens. GRPO's other results are of one reply."
    sections = {
        "Verdict and health": ("", opening(runs, answer)),
        "Learning curves": (about_curves, plots(settings, CURVES)),
        "Returns by seat": (
            "Seats expect different returns, so each has a baseline.",
            plots(settings, r"\w+/seat\d+/return"),
        ),
        "Duels": (
            "Rescued: a wrong draft, put right. Spoiled: the reverse.",
            plots(settings, DUELS),
        ),
        "Replays": ("A turn with a positive advantage is made likelier.", iter(played)),
        "Training": ("", plots(settings, HEALTH)),
    }
    body = [tag("h1", "sparring report")]
    for title, (note, parts) in sections.items():
        if shown := list(parts):
            body += [tag("h2", title), tag("p", note), *shown]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; style-src '
        f"'unsafe-inline'\"><title>sparring report</title><style>{STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>{tag("body", *body)}</html>\n'


def write_report(out: Path, runs: Sequence[StoredRun], answer: Answer | None) -> None:
    write_over_own(out, page(runs, answer).encode(errors="replace"), "sparring report")


def main(argv: Sequence[str] | None = None) -> None:
    parser = PluginParser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="runs' folders, or a sweep's")
    parser.add_argument("--out", type=Path, default=Path("report.html"), help="[report.html]")
    with one_line_errors():
        args = parser.parse_args(argv)
        if args.out.suffix != ".html":
            raise UserError(f"--out must end in .html, not be {args.out}.")
        runs = runs_in(args.runs)
        write_report(args.out, runs, answer_for(settings_of(runs)))
        print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
