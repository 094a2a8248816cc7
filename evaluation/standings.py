"""Settings of Agon side by side, on the same test problems and below the untrained model.

Two settings also get a verdict, if the comparison is fair: both had the same start and about the
same tokens, all of their seeds finished, and the one in front has learned something.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import fmean

from evaluation.settings import Setting, first_weights_of, folder_names, origin_of
from evaluation.tables import with_notes
from evaluation.verdict import Answer, Exam, Side, cases_in_common, verdict
from sparring.run.stored import StoredRun
from sparring.run.tokens import inherited_tokens, own_tokens, screening_tokens, training_tokens

FAIR = 1.1  # the most that the setting in front may have spent, as a multiple of the other's


def scores_of(run: StoredRun, step: int | None = None) -> dict[str, float]:
    return {row["id"]: row["correct"] for row in run.outcomes(step)}


def side_of(setting: Setting, name: str) -> Side:
    return Side(name, [scores_of(run) for run in setting.finished])


def start_of(setting: Setting) -> Side:
    """Its weights before the first step."""
    name = "the start" if setting.finished[0].flags["init_from"] else "untrained"
    return Side(name, [scores_of(run, step=0) for run in setting.finished], is_trained=False)


def starts_of(
    settings: Sequence[Setting], sides: Sequence[Side], exam: Exam
) -> list[tuple[Setting, Side]]:
    """Each distinct start, and a setting that tested it. GRPO is first, as it tries every way."""
    pairs = zip(settings, sides, strict=True)
    starts: dict[Hashable, tuple[Setting, Side]] = {}
    for setting, side in sorted(pairs, key=lambda x: x[0].finished[0].flags["method"] != "grpo"):
        if covers(start_of(setting), exam):
            starts.setdefault(first_weights_of(setting.finished[0]), (setting, side))
    if len(starts) == 1:
        return [(setting, start_of(setting)) for setting, _ in starts.values()]
    return [
        (setting, replace(start_of(setting), name=f"{side.name} at step 0"))
        for setting, side in starts.values()
    ]


def mean_count(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else round(fmean(count or 0 for count in counts))


def as_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def reply_budgets(setting: Setting) -> tuple[int, int, int]:
    """The most tokens of a reply's reasoning: alone, with an answer, and with a program."""
    flags = setting.finished[0].flags
    reasoning = flags["think_tokens"] + flags["work_tokens"]
    return reasoning, reasoning + flags["answer_tokens"], reasoning + flags["code_tokens"]


def unequal_tokens(front: Setting, back: Setting) -> str:
    """Why the lead may be the tokens' doing; or nothing.

    A start or a screening that both had is left out, or it would hide a gap in their training.
    """
    runs = front.finished + back.finished
    starts = {(origin_of(run), inherited_tokens(run)) for run in runs}
    count = own_tokens if len(starts) == 1 else training_tokens
    more, fewer = (mean_count(list(map(count, x.finished))) for x in (front, back))
    if fewer == 0:  # an untrained model is a fair baseline for any run
        return ""
    if more is None or fewer is None:
        return "It is not known how many tokens trained both. Start both from the same weights."
    shared_screening = min(map(screening_tokens, runs))
    more, fewer = more - shared_screening, fewer - shared_screening
    if more > FAIR * fewer:
        inherited = "" if len(starts) == 1 else ", with those that it inherited"
        cause = f"The one in front had {more:,} training tokens{inherited}, against {fewer:,}"
        return f"{cause}. Train both from one start, and set --tokens so that they are equal."
    budgets = zip(reply_budgets(front), reply_budgets(back), strict=True)
    if any(longer > FAIR * shorter for longer, shorter in budgets):
        return "The one in front had longer replies. Give both the same budgets for a reply."
    return ""


def covers(side: Side, exam: Exam) -> bool:
    return all(case in scores for scores in side.seeds for case in exam.cases)


def doubts_about(settings: Sequence[Setting], sides: Sequence[Side], exam: Exam) -> list[str]:
    doubts = []
    for setting, side in zip(settings, sides, strict=True):
        doubts += [f"In {side.name}, {fault}." for fault in setting.faults]
    most = max(len(scores) for side in sides for scores in side.seeds)
    if len(exam.cases) < most:
        cause = f"Their tests differ, and have {len(exam.cases)} of {most} problems in common"
        doubts.append(f"{cause}. Give both the same --test-data and --eval-problems.")

    scores = [exam.score(side).value for side in sides]
    front, back = settings[::-1] if scores[1] > scores[0] else settings
    if doubt := unequal_tokens(front, back):
        doubts.append(doubt)
    elif first_weights_of(front.finished[0]) != first_weights_of(back.finished[0]):
        cause = "They began from different weights, and their seeds do not cover that luck"
        doubts.append(f"{cause}. Train both from one start.")
    for setting, side in zip(settings, sides, strict=True):  # each answered in its own way
        start = start_of(setting)
        if covers(start, exam) and all(exam.gap(start, other).low <= 0 for other in sides):
            had = f"the {exam.score(start).value:.1%} that {side.name} had before training"
            way = f"when it answered by {ways_of(setting, step=0)}"
            doubts.append(f"Neither did clearly better than {had}, {way}.")
            break
    return doubts


def ways_of(setting: Setting, step: int | None = None) -> str:
    ways = dict.fromkeys(run.outcomes(step)[0]["way"] for run in setting.finished)
    named = " or ".join(way.replace("_", " ") for way in ways)
    return f"{named}, as each seed chose" if len(ways) > 1 else named


def standings(settings: Sequence[Setting], headline: bool = False) -> Answer | None:
    """None unless all have stored test problems in common. The first setting is the baseline.

    Of many differences, some would look clear by chance. So more than two settings get a verdict
    only if the first two were named beforehand as the `headline`.
    """
    sides = list(map(side_of, settings, folder_names(settings)))
    exam = Exam(cases_in_common(sides))
    if not exam.cases:
        return None
    starts = starts_of(settings, sides, exam)

    def row(side: Side, runs: Sequence[StoredRun], step: int | None) -> list[str]:
        gap = exam.shown(exam.gap(sides[0], side), sign="+") if side is not sides[0] else ""
        trained = mean_count([training_tokens(run, step) for run in runs])
        answered = fmean(outcome["tokens"] for run in runs for outcome in run.outcomes(step))
        score = exam.shown(exam.score(side))
        return [side.name, str(len(runs)), score, gap, as_count(trained), f"{answered:.0f}"]

    table = [["", "seeds", "% right", f"less {sides[0].name}", "training tokens", "answer tokens"]]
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
        words.append(said)
    else:
        covered = "the luck of the test, and with several seeds that of training"
        words.append(f"These are on {len(exam.cases)} test problems. A 95% interval has {covered}.")
        words.append("For a verdict, name the runs of only two settings, the baseline's first.")
    ways = [f"{start.name} by {ways_of(x, step=0)}" for x, start in starts]
    ways += [f"{side.name} by {ways_of(x)}" for x, side in zip(settings, sides, strict=True)]
    words.append(f"The test was answered in these ways: {'; '.join(ways)}.")
    return Answer(words, with_notes(table, notes), figures)
