"""Is this run worth its night? Checks on one step's replies.

A *checkup* is a list of figures, which a run prints after its first step, and so does --pilot. An
unhealthy figure says why it matters and what to change. *Alarms* are watched for at every step.
A report judges a stored run by its last steps, with the same limits.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import Any

from problems import Problem
from reply import ReplyFlags, Turn
from rival import Duel, rounds_of
from rollout import Episode
from sparring.data.guessing import commonest, constant_answer
from sparring.data.tasks import takes_difficulty
from sparring.loading.flags import LoadingFlags
from sparring.loading.lab_model import is_lab_model
from sparring.measures.duels import logged_by
from sparring.system.flags import option
from sparring.system.hardware import MOST_LOGPROB_GAP

MOST_CUT_OFF = 0.5  # of the replies, in any one part
MOST_FORFEITS = 0.5  # of the games
MOST_ACCURACY = 0.95
LEAST_SIGNAL = 0.25  # of the groups
MOST_CONSTANT = 0.15  # the constant answer's score, past what a random option would get
COLLAPSED = 0.9  # of the replies, giving one answer or no work
MOST_OVERFLOWS = 0.25  # of the steps
LEAST_ENTROPY = 0.01
FEWEST_TOKENS = 128  # that are advised for a part that is cut off
BY_DIFFICULTY = ("gsm8k", "deepmath-easy", "deepmath-medium", "deepmath-hard")

OVERFLOW = (
    "the gradient is not finite, so updates are skipped. "
    "Lower --lr, or try --dtype float32 if it fits."
)
DISAGREEMENT = (
    "the sampler and the loss disagree, so the run samples from one model and trains another. "
    "Check your edits to them, or try --engine plain."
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
FLAT_SCORES = (
    "all replies to a prompt get the same score, or None, so nothing is learned. Raise "
    "--group-size or --temperature, or have the reward give credit for part of the task."
)
FLAT_SEATS = (
    "every turn of a seat has had the same return, so nothing is learned. Raise --episodes, "
    "--temperature or --uniform-kl; or, if all games are forfeited, use --decoding guided."
)
NO_ANSWERS = (
    "every reply is cut off or has no answer. "
    "Raise --think-tokens, --work-tokens or --answer-tokens."
)

Values = Mapping[str, Any]  # of flags, by name
Remedy = Callable[[Values], Values]  # from a run's flags, to the one that should change, if any
Groups = Sequence[Sequence[Duel]]
Alarms = dict[str, bool]  # each warning, and whether this step gives cause for it


@dataclass(frozen=True)
class Figure:
    """One line of a checkup."""

    name: str
    value: str
    fix: str = ""  # why it is unhealthy, and what to do; empty if it is healthy
    remedy: Remedy | None = None

    def unhealthy(self, fix: str, remedy: Remedy | None = None) -> "Figure":
        return replace(self, fix=fix, remedy=remedy)


def table(figures: Sequence[Figure]) -> str:
    lines, indent = [], " " * 28
    for figure in figures:
        lines.append(f"  {figure.name:25} {figure.value}")
        if figure.fix:
            lines.append(f"{indent}^ unhealthy: {figure.fix}")
    return "\n".join(lines)


# The remedies.


def doubled(name: str, least: int = 0, most: float = math.inf) -> Remedy:
    return lambda now: {name: min(max(2 * now[name], least), most)}


def easier(now: Values) -> Values:
    """Only our own sets are known to have an easier one. A user's data is never exchanged."""
    if takes_difficulty(now["data"]) and now["difficulty"] > 1:
        return {"difficulty": now["difficulty"] // 2}
    if now["data"] in BY_DIFFICULTY[1:]:
        return {"data": BY_DIFFICULTY[BY_DIFFICULTY.index(now["data"]) - 1]}
    return {}


def harder(now: Values) -> Values:
    if takes_difficulty(now["data"]) and now["difficulty"] < 30:
        return {"difficulty": min(2 * now["difficulty"], 30)}
    if now["data"] in BY_DIFFICULTY[:-1]:
        return {"data": BY_DIFFICULTY[BY_DIFFICULTY.index(now["data"]) + 1]}
    return {}


def more_varied_answers(now: Values) -> Values:
    return {"answer_share": min(now["answer_share"] / 2, 0.1)}


def more_varied_games(now: Values) -> Values:
    return {"temperature": 1.0} if now["temperature"] < 0.5 else doubled("episodes", 0, 10**5)(now)


# The checkups. Each has the causes before their effects.


def duels_checkup(groups: Groups, training: Sequence[Problem], flags: LoadingFlags) -> list[Figure]:
    duels = list(chain(*groups))
    turns = list(chain(*rounds_of(duels)))
    is_code = any(duel.problem.tests for duel in duels)
    figures = cut_off_figures(turns, flags, "code_tokens" if is_code else "answer_tokens")

    answer, constant_share = constant_answer(training)
    chance = fmean(1 / len(d.problem.choices) if d.problem.choices else 0 for d in duels)
    is_guessable = constant_share > chance + MOST_CONSTANT
    if answer is not None:
        value = f"{constant_share:.0%} for always answering {answer[:20]!r}"
        constant = Figure("constant answer", value)
        if is_guessable:
            fix = "guessing pays, so pick --data whose answers vary, or lower --answer-share"
            constant = constant.unhealthy(fix, more_varied_answers)
        figures.append(constant)

    right = fmean(turn.correct for turn in turns)
    drafts = fmean(duel.draft.correct for duel in duels)
    challenges = fmean(duel.challenge.correct for duel in duels)
    accuracy = Figure("accuracy", f"{drafts:.0%} of drafts, {challenges:.0%} of challenges")
    if right == 0 or (right <= constant_share and not is_guessable):
        accuracy = too_hard(accuracy, "it does no better than a guess")
    elif right >= MOST_ACCURACY:
        accuracy = too_easy(accuracy, "there is little left to learn")

    with_signal = fmean(duel_signals(groups))
    signal = Figure("groups with a signal", f"{with_signal:.0%}")
    if with_signal < LEAST_SIGNAL:
        why = "equal rewards give no gradient"
        if right < 0.2:
            signal = too_hard(signal, why)
        elif right > 0.8:
            signal = too_easy(signal, why)
        else:  # some problems are always solved, and the others never
            fix = f"{why}, so raise --group-size or --temperature"
            signal = signal.unhealthy(fix, doubled("group_size", most=256))
    return [*figures, accuracy, signal]


def scores_checkup(groups: Groups, flags: LoadingFlags) -> list[Figure]:
    """Scores may be on any scale, so all that can be judged is whether they differ."""
    turns = list(chain(*rounds_of(list(chain(*groups)))))
    spreads = []
    for name, scores in logged_by(turns).items():
        if name.count("/") == 1:  # and not a metric that the function logged
            spread = f"{fmean(scores):.3g} on average, from {min(scores):.3g} to {max(scores):.3g}"
            spreads.append(Figure(name, spread))
    if unscored := fmean(not turn.is_scored for turn in turns):
        spreads.append(Figure("no function applies to", f"{unscored:.0%} of replies"))

    cut_off = cut_off_figures(turns, flags)
    with_signal = fmean(duel_signals(groups))
    signal = Figure("groups with a signal", f"{with_signal:.0%}")
    if with_signal >= LEAST_SIGNAL or unscored == 1:  # a reply that was cut off is still scored
        cut_off = [Figure(figure.name, figure.value) for figure in cut_off]
    if with_signal < LEAST_SIGNAL:
        check = "see that the function scores a good reply above a bad one"
        other = "have it give credit for part of the task, or raise --temperature"
        signal = signal.unhealthy(f"equal scores give no gradient, so {check}; then {other}")
    return [*cut_off, *spreads, signal]


def games_checkup(episodes: Sequence[Episode], flags: LoadingFlags) -> list[Figure]:
    turns = [turn for episode in episodes for turn in episode.turns]
    forfeited = fmean(episode.forfeited_by is not None for episode in episodes)
    forfeits = Figure("forfeits", f"{forfeited:.0%} of games")
    if forfeited > MOST_FORFEITS:
        why = "a forfeit says nothing about the game"
        if flags.decoding == "free":
            fix = f"{why}, so use --decoding guided"
            forfeits = forfeits.unhealthy(fix, lambda _: {"decoding": "guided"})
        else:  # only free text can forfeit a guided game
            fix = f"{why}, so have the game's read() take more, or pick a larger --model"
            forfeits = forfeits.unhealthy(fix)

    with_signal = fmean(seat_signals(episodes))
    signal = Figure("groups with a signal", f"{with_signal:.0%}")
    if with_signal < LEAST_SIGNAL:
        fix = "equal returns give no gradient, so raise --episodes, --temperature or --uniform-kl"
        signal = signal.unhealthy(fix, more_varied_games)
    return [forfeits, *cut_off_figures(turns, flags), signal]


def numbers_checkup(metrics: Mapping[str, float], dtype: str) -> list[Figure]:
    """Of both trainers. The gradient is shown only if something is wrong with it."""
    limit = MOST_LOGPROB_GAP[dtype]
    gap = Figure("logprob_gap", f"{metrics['logprob_gap']:.3g}, of at most {limit} in {dtype}")
    if disagrees(metrics, dtype):
        why = "the sampler and the loss disagree"
        gap = gap.unhealthy(f"{why}, so check your edits to them, or try --engine plain")
    if not overflowed(metrics):
        return [gap]
    gradient, why = Figure("the gradient", "not finite"), "the update is skipped"
    if dtype == "float32":
        return [gap, gradient.unhealthy(f"{why}, so check the rewards, or try another --model")]
    fix = f"{why}, so use --dtype float32 if it fits"
    return [gap, gradient.unhealthy(fix, lambda _: {"dtype": "float32"})]


def cut_off_figures(
    turns: Sequence[Turn], flags: LoadingFlags, answer_flag: str = ""
) -> list[Figure]:
    """One for each part that the replies have. A move has no flag for its answer's length."""
    thinks = any(turn.thought for turn in turns)
    flag_of = {}
    if flags.decoding == "free":
        flag_of["reply"] = "think_tokens" if thinks else "work_tokens"
    else:
        if thinks:
            flag_of["thought"] = "think_tokens"
        if flags.work_tokens:
            flag_of["rationale"] = "work_tokens"
        if answer_flag:
            flag_of["answer"] = answer_flag

    figures = []
    for part, name in flag_of.items():
        share = fmean(part in turn.cut_off for turn in turns)
        figure = Figure(f"cut off in the {part}", f"{share:.0%} of replies")
        if share > most_cut_off(flags.model):
            fix = f"most replies cannot finish, so raise {option(name)}"
            figure = figure.unhealthy(fix, doubled(name, least=FEWEST_TOKENS))
        figures.append(figure)
    return figures


def most_cut_off(model: str) -> float:
    """The lab's budget is there to cut a search short, so any share of its replies may reach it."""
    return 1 if is_lab_model(model) else MOST_CUT_OFF


def too_hard(figure: Figure, why: str) -> Figure:
    return figure.unhealthy(f"{why}, so pick easier --data or a larger --model", easier)


def too_easy(figure: Figure, why: str) -> Figure:
    return figure.unhealthy(f"{why}, so pick harder --data or a smaller --model", harder)


def late_faults(steps: Sequence[Values], model: str, dtype: str) -> list[str]:
    """What is wrong with a stored run, by each metric's mean over these lines of its log."""
    ranges = (
        ("well_formed", 1 - most_cut_off(model), 1, "most replies are cut off or have no answer"),
        (r"flat_\w+_groups", 0, 1 - LEAST_SIGNAL, "most groups are flat, and teach nothing"),
        (r"\w+/forfeits", 0, MOST_FORFEITS, "most games are forfeited"),
        ("entropy", LEAST_ENTROPY, math.inf, "the entropy has collapsed"),
        (r"(\w+/)?nonfinite_updates", 0, MOST_OVERFLOWS, "updates overflow, and are skipped"),
        ("logprob_gap", 0, MOST_LOGPROB_GAP[dtype], "the sampler and the loss disagree"),
    )
    faults = []
    for pattern, low, high, fault in ranges:
        values = [x or 0 for line in steps for key, x in line.items() if re.fullmatch(pattern, key)]
        if values and not low <= fmean(values) <= high:
            faults.append(fault)
    return faults


# The alarms.


def duel_alarms(groups: Groups, metrics: Mapping[str, float], flags: ReplyFlags) -> Alarms:
    duels = list(chain(*groups))
    alarms = reply_alarms(list(chain(*rounds_of(duels))), metrics, flags)
    alarms[FLAT_GROUPS] = not any(duel_signals(groups))
    drafts, challenges = [d.draft for d in duels], [d.challenge for d in duels]
    alarms[ONE_ANSWER] = len(groups) > 1 and (has_collapsed(drafts) or has_collapsed(challenges))
    return alarms


def score_alarms(groups: Groups, metrics: Mapping[str, float]) -> Alarms:
    """What a good reply looks like is the reward functions' business, and it may be short."""
    replies = Counter(duel.challenge.answer for duel in chain(*groups))
    is_one_reply = max(replies.values()) >= COLLAPSED * replies.total()
    return {
        OVERFLOW: overflowed(metrics),
        FLAT_SCORES: not any(duel_signals(groups)),
        ONE_ANSWER: len(groups) > 1 and is_one_reply,
    }


def game_alarms(
    episodes: Sequence[Episode], metrics: Mapping[str, float], flags: ReplyFlags
) -> Alarms:
    alarms = reply_alarms([turn for episode in episodes for turn in episode.turns], metrics, flags)
    for name, turns in turns_by_game(episodes).items():
        alarms[ONE_MOVE.format(game=name)] = len(turns) >= 20 and has_collapsed(turns)
    alarms[FLAT_SEATS] = not any(seat_signals(episodes))
    return alarms


def reply_alarms(turns: Sequence[Turn], metrics: Mapping[str, float], flags: ReplyFlags) -> Alarms:
    alarms = {OVERFLOW: overflowed(metrics), NO_ANSWERS: metrics["well_formed"] == 0}
    if flags.work_tokens or any(turn.thought for turn in turns):
        alarms[NO_WORK] = fmean(not shows_work(turn) for turn in turns) >= COLLAPSED
    return alarms


def disagrees(metrics: Mapping[str, float], dtype: str) -> bool:
    return metrics["logprob_gap"] > MOST_LOGPROB_GAP[dtype]


def overflowed(metrics: Mapping[str, float]) -> bool:
    return any(value for name, value in metrics.items() if name.endswith("nonfinite_updates"))


def shows_work(turn: Turn) -> bool:
    """A few words or signs beside the answer, which "The answer is \\boxed{0}" does not have."""
    text = re.sub(r"\\boxed\{.*|Move:.*|Answer:.*", "", f"{turn.thought}\n{turn.rationale}")
    return len(re.findall(r"\w+|[-+*/=]", text)) >= 5


def has_collapsed(replies: Sequence[Turn]) -> bool:
    """Do nearly all give one answer, without that being the right one for nearly all?"""
    answers = [turn.answer for turn in replies if turn.answer]
    if not answers or fmean(turn.correct for turn in replies) >= COLLAPSED:
        return False
    _, share = commonest(answers)
    return share * len(answers) >= COLLAPSED * len(replies)


def duel_signals(groups: Groups) -> list[bool]:
    """For each group of drafts or of challenges, whether its rewards differ."""
    of_drafts = [any(duel.draft.advantage for duel in group) for group in groups]
    of_challenges = [any(duel.challenge.advantage for duel in group) for group in groups]
    return of_drafts + of_challenges


def seat_signals(episodes: Sequence[Episode]) -> list[bool]:
    """A seat's turns in one game share a baseline, so they are a group."""
    signals = []
    for turns in turns_by_game(episodes).values():
        for seat in {turn.seat for turn in turns}:
            signals.append(any(turn.advantage for turn in turns if turn.seat == seat))
    return signals


def turns_by_game(episodes: Sequence[Episode]) -> dict[str, list[Turn]]:
    by_game: dict[str, list[Turn]] = {}
    for episode in episodes:
        by_game.setdefault(episode.name, []).extend(episode.turns)
    return by_game
