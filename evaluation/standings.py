"""Settings of Agon side by side, on the same test problems and below the untrained model.

Two settings also get a verdict, if the comparison is fair (conditions.py), all of their seeds
finished, and the one in front has learned something.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from evaluation.conditions import FAIR, mean_count, unfairness
from evaluation.settings import Setting
from evaluation.tables import with_notes
from evaluation.verdict import Answer, Exam, ScoredExam, Side, cases_in_common, verdict
from sparring.run.stored import StoredRun


def scores_of(run: StoredRun, step: int | None = None) -> dict[str, float]:
    """Without the problems to which no reward function applied."""
    name = "score" if run.has_scores else "correct"
    return {row["id"]: row[name] for row in run.outcomes(step) if row[name] is not None}


def exam_of(settings: Sequence[Setting]) -> Exam:
    """The problems that all were scored on. A score and a verdict of right or wrong share none."""
    cases = cases_in_common([side_of(setting) for setting in settings])
    have_scores = [setting.finished[0].has_scores for setting in settings]
    if not all(have_scores):
        return Exam([] if any(have_scores) else cases)
    # The starts must have them too, or it could not be told whether anything was learned.
    with_starts = cases_in_common([*map(side_of, settings), *map(start_of, settings)])
    return ScoredExam(with_starts or cases)


def side_of(setting: Setting) -> Side:
    return Side(setting.name, [scores_of(run) for run in setting.finished])


def start_of(setting: Setting) -> Side:
    """Its weights before the first step."""
    name = "the start" if setting.finished[0].flags["init_from"] else "untrained"
    return Side(name, [scores_of(run, step=0) for run in setting.finished], is_trained=False)


def starts_of(
    settings: Sequence[Setting], sides: Sequence[Side], exam: Exam
) -> list[tuple[Setting, Side]]:
    """Each setting's own start, unless they all scored alike there."""
    starts = []
    for setting, side in zip(settings, sides, strict=True):
        if covers(start_of(setting), exam):
            starts.append((setting, replace(start_of(setting), name=f"{side.name} at step 0")))
    scores = {tuple(exam.by_case(start)) for _, start in starts}
    if len(scores) == 1 and len(starts) == len(settings):
        return [(settings[0], start_of(settings[0]))]
    return starts


def as_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def covers(side: Side, exam: Exam) -> bool:
    return all(case in scores for scores in side.seeds for case in exam.cases)


def doubts_about(settings: Sequence[Setting], sides: Sequence[Side], exam: Exam) -> list[str]:
    doubts = []
    for setting, side in zip(settings, sides, strict=True):
        doubts += [f"In {side.name}, {fault}." for fault in setting.faults]
    scores = [exam.score(side).value for side in sides]
    front, back = settings[::-1] if scores[1] > scores[0] else settings
    if doubt := unfairness(front.finished, back.finished):
        doubts.append(doubt)
    elif any(len(seed) > FAIR * len(exam.cases) for side in sides for seed in side.seeds):
        cause = "Whether a reward function applied depended on the reply"
        doubts.append(f"{cause}, so too few prompts are left to compare. Have it score each reply.")
    for setting, side in zip(settings, sides, strict=True):  # each answered in its own way
        start = start_of(setting)
        if covers(start, exam) and all(exam.gap(start, other).low <= 0 for other in sides):
            value = f"{exam.score(start).value:{'.1%' if exam.is_pass_or_fail else '.3f'}}"
            had = f"the {value} that {side.name} had before training"
            way = f"when it answered by {ways_of(setting, step=0)}"
            doubts.append(f"Neither did clearly better than {had}, {way}.")
            break
    return doubts


def head_start(settings: Sequence[Setting], sides: Sequence[Side], exam: Exam) -> str:
    """A gap that was there before the first step is not training's doing."""
    starts = list(map(start_of, settings))
    if not all(covers(start, exam) for start in starts):
        return ""
    gap = exam.gap(*starts)
    if gap.low <= 0 <= gap.high:
        return ""
    figure = f"{sides[1].name} less {sides[0].name} was already {exam.shown(gap, sign='+')}"
    return f"Before any training, {figure}{' points' if exam.is_pass_or_fail else ''}."


def ways_of(setting: Setting, step: int | None = None) -> str:
    ways = dict.fromkeys(run.outcomes(step)[0]["way"] for run in setting.finished)
    named = " or ".join(way.replace("_", " ") for way in ways)
    return f"{named}, as each seed chose" if len(ways) > 1 else named


def standings(settings: Sequence[Setting], headline: bool = False) -> Answer | None:
    """None unless all have stored test problems in common. The first setting is the baseline.

    Of many differences, some would look clear by chance. So more than two settings get a verdict
    only if the first two were named beforehand as the `headline`.
    """
    sides, exam = list(map(side_of, settings)), exam_of(settings)
    if not exam.cases:
        return None
    starts = starts_of(settings, sides, exam)

    def row(side: Side, runs: Sequence[StoredRun], step: int | None) -> list[str]:
        gap = exam.shown(exam.gap(sides[0], side), sign="+") if side is not sides[0] else ""
        trained = mean_count([run.training_tokens(step) for run in runs])
        answered = fmean(outcome["tokens"] for run in runs for outcome in run.outcomes(step))
        score = exam.shown(exam.score(side))
        return [side.name, str(len(runs)), score, gap, as_count(trained), f"{answered:.0f}"]

    result = "% right" if exam.is_pass_or_fail else "mean score"
    table = [["", "seeds", result, f"less {sides[0].name}", "training tokens", "answer tokens"]]
    notes: list[list[str]] = []
    for setting, start in starts:
        table.append(row(start, setting.finished, step=0))
        notes.append([])
    for setting, side in zip(settings, sides, strict=True):
        table.append(row(side, setting.finished, step=None))
        notes.append(setting.notes)
        if len(side.seeds[0]) > len(exam.cases):
            notes[-1].append(f"on {len(exam.cases)} of its {len(side.seeds[0])} test problems")

    words = []
    figures: dict[str, object] = {}
    if len(settings) == 2 or headline:
        doubts = doubts_about(settings[:2], sides[:2], exam)
        said, figures = verdict(sides[0], sides[1], exam, doubts)
        words.append(f"{said} {head_start(settings[:2], sides[:2], exam)}".strip())
    else:
        covered = "the luck of the test, and with several seeds that of training"
        words.append(f"These are on {len(exam.cases)} test problems. A 95% interval has {covered}.")
        words.append("For a verdict, name the runs of only two settings, the baseline's first.")
    ways = [f"{start.name} by {ways_of(x, step=0)}" for x, start in starts]
    ways += [f"{side.name} by {ways_of(x)}" for x, side in zip(settings, sides, strict=True)]
    words.append(f"The test was answered in these ways: {'; '.join(ways)}.")
    return Answer(words, with_notes(table, notes), figures)
