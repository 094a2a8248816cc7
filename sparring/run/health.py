"""Is this run worth its night? Checks on one step's replies, each with the flag that mends it.

`figures` are printed after a run's first step, and by --pilot. `alarms` are watched for as the run
goes on.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

from reply import Turn
from rival import Duel, rounds_of
from rollout import Episode
from sparring.data.guessing import commonest
from sparring.system.flags import Flags, option

MOST_CUT_OFF = 0.5  # of the replies, in any one part
MOST_FORFEITS = 0.5  # of the games
LEAST_SIGNAL = 0.25  # of the groups
MOST_CONSTANT = 0.15  # the constant answer's score, past what a random option would get
COLLAPSED = 0.9  # of the replies, giving one answer or no work

OVERFLOW = (
    "the gradient is not finite, so updates are skipped. "
    "Lower --lr, or try --dtype float32 if it fits."
)
NO_WORK = "nearly every reply answers with no work. Start again with a lower --lr or a higher --kl."
ONE_MOVE = "nearly every move in {game} is the same one. Start again with a higher --uniform-kl."
ONE_ANSWER = (
    "nearly every reply gives the same answer, whatever the problem. "
    "Start again with a lower --lr, a higher --kl, or --data whose answers vary."
)
FLAT_GROUPS = (
    "every group is flat, so nothing is learned. Raise --group-size or --temperature, "
    "or pick --data that the model gets right some of the time."
)
FLAT_SEATS = (
    "every turn of a seat has had the same return, so nothing is learned. Raise --episodes, "
    "--temperature or --uniform-kl; or, if all games are forfeited, use --decoding guided."
)
NO_ANSWERS = (
    "every reply is cut off or has no answer. "
    "Raise --think-tokens, --work-tokens or --answer-tokens."
)


@dataclass(frozen=True)
class Figure:
    """One line of a checkup."""

    name: str
    value: str
    fix: str = ""  # empty if the figure is healthy
    remedy: str = ""  # what pilot.py is to change


@dataclass
class Checkup:
    """What the checks found in one step's turns."""

    turns: Sequence[Turn]
    figures: list[Figure] = field(default_factory=list)
    # Each warning, and whether this step gives cause for it.
    alarms: dict[str, bool] = field(default_factory=dict)

    @property
    def is_healthy(self) -> bool:
        return not any(figure.fix for figure in self.figures)

    def add(
        self, name: str, value: str, sick: bool = False, fix: str = "", remedy: str = ""
    ) -> None:
        self.figures.append(Figure(name, value, fix, remedy) if sick else Figure(name, value))


def overflowed(metrics: Mapping[str, float]) -> bool:
    return any(value for name, value in metrics.items() if name.endswith("nonfinite_updates"))


def shows_work(turn: Turn) -> bool:
    """A few words or signs beside the answer, which "The answer is \\boxed{0}" does not have."""
    text = re.sub(r"\\boxed\{.*|Move:.*|Answer:.*", "", f"{turn.thought}\n{turn.rationale}")
    return len(re.findall(r"\w+|[-+*/=]", text)) >= 5


def check_replies(checkup: Checkup, flags: Flags, answer_budget: str | None) -> None:
    """What both trainers check. A move has no `answer_budget`."""
    turns = checkup.turns
    thinks = any(turn.thought for turn in turns)
    budgets = {}  # the flag for each part that the replies have
    if flags.decoding == "free":
        budgets["reply"] = "think_tokens" if thinks else "work_tokens"
    else:
        if thinks:
            budgets["thought"] = "think_tokens"
        if flags.work_tokens:
            budgets["rationale"] = "work_tokens"
        if answer_budget:
            budgets["answer"] = answer_budget
    for part, budget in budgets.items():
        share = fmean(part in turn.cut_off for turn in turns)
        is_meant = flags.preset == "lab"  # its budget is there to cut a search short
        sick = share > MOST_CUT_OFF and not is_meant
        fix = f"raise {option(budget)}"
        checkup.add(f"cut off in the {part}", f"{share:.0%} of replies", sick, fix, budget)

    if thinks or flags.work_tokens:
        checkup.alarms[NO_WORK] = fmean(not shows_work(turn) for turn in turns) >= COLLAPSED


def has_collapsed(replies: Sequence[Turn]) -> bool:
    """Do nearly all give one answer, without that being the right one for nearly all?"""
    answers = [turn.answer for turn in replies if turn.answer]
    if not answers or fmean(turn.correct for turn in replies) >= COLLAPSED:
        return False
    _, share = commonest(answers)
    return share * len(answers) >= COLLAPSED * len(replies)


def check_duels(
    groups: Sequence[Sequence[Duel]], constant: tuple[str | None, float], flags: Flags
) -> Checkup:
    """`constant` is the training set's commonest answer, and its share."""
    duels = [duel for group in groups for duel in group]
    drafts, challenges = [d.draft for d in duels], [d.challenge for d in duels]
    checkup = Checkup(list(chain(*rounds_of(duels))))
    easier = "pick easier --data or a larger --model"

    answer, constant_share = constant
    chance = fmean(1 / len(d.problem.choices) if d.problem.choices else 0 for d in duels)
    guessable = constant_share > chance + MOST_CONSTANT
    accuracy = fmean(turn.correct for turn in checkup.turns)
    too_hard = accuracy == 0 or (accuracy <= constant_share and not guessable)
    by_role = [fmean(turn.correct for turn in replies) for replies in (drafts, challenges)]
    shown = f"{by_role[0]:.0%} of drafts, {by_role[1]:.0%} of challenges"
    checkup.add("accuracy", shown, too_hard, easier, "easier")
    if answer is not None:
        shown = f"{constant_share:.0%} for always answering {answer[:20]!r}"
        fix = "guessing pays: pick --data whose answers vary, or lower --answer-share"
        checkup.add("constant answer", shown, guessable, fix, "answer_share")

    is_code = any(duel.problem.tests for duel in duels)
    check_replies(checkup, flags, "code_tokens" if is_code else "answer_tokens")

    signals = [any(duel.draft.advantage for duel in group) for group in groups]
    signals += [any(duel.challenge.advantage for duel in group) for group in groups]
    fix = f"{'pick harder --data' if accuracy > 0.5 else easier}, or raise --group-size"
    shown, remedy = f"{fmean(signals):.0%}", "harder" if accuracy > 0.5 else "easier"
    checkup.add("groups with a signal", shown, fmean(signals) < LEAST_SIGNAL, fix, remedy)

    checkup.alarms[FLAT_GROUPS] = not any(signals)
    either_rival = has_collapsed(drafts) or has_collapsed(challenges)
    checkup.alarms[ONE_ANSWER] = len(groups) > 1 and either_rival
    return checkup


def check_games(episodes: Sequence[Episode], flags: Flags) -> Checkup:
    checkup = Checkup([turn for episode in episodes for turn in episode.turns])
    forfeits = fmean(episode.forfeited_by is not None for episode in episodes)
    fix = "use --decoding guided"
    if any(turn.game.free_text for turn in checkup.turns):
        fix = "have the game's read() take more, or pick a larger --model"
    checkup.add("forfeits", f"{forfeits:.0%} of games", forfeits > MOST_FORFEITS, fix, "decoding")
    check_replies(checkup, flags, answer_budget=None)

    by_game: dict[str, list[Turn]] = {}
    for episode in episodes:
        by_game.setdefault(episode.name, []).extend(episode.turns)
    signals = []  # a seat's turns in one game share a baseline, so they are a group
    for name, turns in by_game.items():
        for seat in {turn.seat for turn in turns}:
            signals.append(any(turn.advantage for turn in turns if turn.seat == seat))
        checkup.alarms[ONE_MOVE.format(game=name)] = len(turns) >= 20 and has_collapsed(turns)
    shown, fix = f"{fmean(signals):.0%}", "raise --episodes, --temperature or --uniform-kl"
    checkup.add("groups with a signal", shown, fmean(signals) < LEAST_SIGNAL, fix, "episodes")
    checkup.alarms[FLAT_SEATS] = not any(signals)
    return checkup


def table(figures: Sequence[Figure]) -> str:
    lines = []
    for figure in figures:
        lines.append(f"  {figure.name:26}{figure.value}")
        if figure.fix:
            lines.append(f"  {'':26}^ unhealthy: {figure.fix}")
    return "\n".join(lines)
