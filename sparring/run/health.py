"""Is this run worth its night? Checks on one step's replies.

A *checkup* is a list of figures, which a run prints after its first step, and so does --pilot. An
unhealthy figure says why it matters and what to change. *Alarms* are watched for at every step.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Any

from problems import Problem
from reply import Turn
from rival import Duel, rounds_of
from rollout import Episode
from sparring.data.guessing import commonest, constant_answer
from sparring.system.flags import option
from sparring.system.hardware import MOST_LOGPROB_GAP

MOST_CUT_OFF = 0.5  # of the replies, in any one part
MOST_FORFEITS = 0.5  # of the games
MOST_ACCURACY = 0.95
LEAST_SIGNAL = 0.25  # of the groups
MOST_CONSTANT = 0.15  # the constant answer's score, past what a random option would get
COLLAPSED = 0.9  # of the replies, giving one answer or no work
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
FLAT_SEATS = (
    "every turn of a seat has had the same return, so nothing is learned. Raise --episodes, "
    "--temperature or --uniform-kl; or, if all games are forfeited, use --decoding guided."
)
NO_ANSWERS = (
    "every reply is cut off or has no answer. "
    "Raise --think-tokens, --work-tokens or --answer-tokens."
)

Groups = Sequence[Sequence[Duel]]
Alarms = dict[str, bool]  # each warning, and whether this step gives cause for it


@dataclass(frozen=True)
class Figure:
    """One line of a checkup."""

    name: str
    value: str
    fix: str = ""  # why it is unhealthy, and what to do; empty if it is healthy
    change: Mapping[str, Any] = field(default_factory=dict)  # if one flag will do, its new value

    def unhealthy(self, fix: str, **change: Any) -> "Figure":
        return replace(self, fix=fix, change=change)


def table(figures: Sequence[Figure]) -> str:
    lines, indent = [], " " * 28
    for figure in figures:
        lines.append(f"  {figure.name:26}{figure.value}")
        if figure.fix:
            lines.append(f"{indent}^ unhealthy: {figure.fix}")
    return "\n".join(lines)


# The checkups. Each has the causes before their effects.


def duels_checkup(
    groups: Groups, metrics: Mapping[str, float], training: Sequence[Problem], flags: Any
) -> list[Figure]:
    duels = list(chain(*groups))
    turns = list(chain(*rounds_of(duels)))
    is_code = any(duel.problem.tests for duel in duels)
    figures = gradient_figures(metrics, flags)
    figures += cut_off_figures(turns, flags, "code_tokens" if is_code else "answer_tokens")

    answer, constant_share = constant_answer(training)
    chance = fmean(1 / len(d.problem.choices) if d.problem.choices else 0 for d in duels)
    is_guessable = constant_share > chance + MOST_CONSTANT
    if answer is not None:
        value = f"{constant_share:.0%} for always answering {answer[:20]!r}"
        constant = Figure("constant answer", value)
        if is_guessable:
            fix = "guessing pays, so pick --data whose answers vary, or lower --answer-share"
            constant = constant.unhealthy(fix, answer_share=min(flags.answer_share / 2, 0.1))
        figures.append(constant)

    right = fmean(turn.correct for turn in turns)
    drafts = fmean(duel.draft.correct for duel in duels)
    challenges = fmean(duel.challenge.correct for duel in duels)
    accuracy = Figure("accuracy", f"{drafts:.0%} of drafts, {challenges:.0%} of challenges")
    if right == 0 or (right <= constant_share and not is_guessable):
        accuracy = too_hard(accuracy, "it does no better than a guess", flags)
    elif right >= MOST_ACCURACY:
        accuracy = too_easy(accuracy, "there is little left to learn", flags)

    with_signal = fmean(duel_signals(groups))
    signal = Figure("groups with a signal", f"{with_signal:.0%}")
    if with_signal < LEAST_SIGNAL:
        why = "equal rewards give no gradient"
        if right < 0.2:
            signal = too_hard(signal, why, flags)
        elif right > 0.8:
            signal = too_easy(signal, why, flags)
        else:  # some problems are always solved, and the others never
            fix = f"{why}, so raise --group-size or --temperature"
            signal = signal.unhealthy(fix, group_size=min(2 * flags.group_size, 256))
    return [*figures, accuracy, signal]


def games_checkup(
    episodes: Sequence[Episode], metrics: Mapping[str, float], flags: Any
) -> list[Figure]:
    turns = [turn for episode in episodes for turn in episode.turns]
    forfeited = fmean(episode.forfeited_by is not None for episode in episodes)
    forfeits = Figure("forfeits", f"{forfeited:.0%} of games")
    if forfeited > MOST_FORFEITS:
        why = "a forfeit says nothing about the game"
        if flags.decoding == "free":
            forfeits = forfeits.unhealthy(f"{why}, so use --decoding guided", decoding="guided")
        else:  # only free text can forfeit a guided game
            fix = f"{why}, so have the game's read() take more, or pick a larger --model"
            forfeits = forfeits.unhealthy(fix)

    with_signal = fmean(seat_signals(episodes))
    signal = Figure("groups with a signal", f"{with_signal:.0%}")
    if with_signal < LEAST_SIGNAL:
        fix = "equal returns give no gradient, so raise --episodes, --temperature or --uniform-kl"
        if flags.temperature < 0.5:
            signal = signal.unhealthy(fix, temperature=1.0)
        else:
            signal = signal.unhealthy(fix, episodes=min(2 * flags.episodes, 10**5))
    return [*gradient_figures(metrics, flags), forfeits, *cut_off_figures(turns, flags), signal]


def gap_figure(metrics: Mapping[str, float], dtype: str) -> Figure:
    gap, limit = metrics["logprob_gap"], MOST_LOGPROB_GAP[dtype]
    figure = Figure("logprob_gap", f"{gap:.3g}, of at most {limit} in {dtype}")
    if disagrees(metrics, dtype):
        why = "the sampler and the loss disagree"
        return figure.unhealthy(f"{why}, so check your edits to them, or try --engine plain")
    return figure


def gradient_figures(metrics: Mapping[str, float], flags: Any) -> list[Figure]:
    """It is shown only if something is wrong."""
    if not overflowed(metrics):
        return []
    figure, why = Figure("the gradient", "not finite"), "the update is skipped"
    if flags.dtype == "float32":
        return [figure.unhealthy(f"{why}, so check the rewards, or try another --model")]
    return [figure.unhealthy(f"{why}, so use --dtype float32 if it fits", dtype="float32")]


def cut_off_figures(turns: Sequence[Turn], flags: Any, answer_flag: str = "") -> list[Figure]:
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
        is_meant = flags.preset == "lab"  # its budget is there to cut a search short
        if share > MOST_CUT_OFF and not is_meant:
            fix = f"most replies cannot finish, so raise {option(name)}"
            figure = figure.unhealthy(fix, **{name: max(2 * getattr(flags, name), FEWEST_TOKENS)})
        figures.append(figure)
    return figures


def too_hard(figure: Figure, why: str, flags: Any) -> Figure:
    """Only our own sets are known to have an easier one. A user's data is never exchanged."""
    fix = f"{why}, so pick easier --data or a larger --model"
    if flags.data == "arithmetic" and flags.difficulty > 1:
        return figure.unhealthy(fix, difficulty=flags.difficulty // 2)
    if flags.data in BY_DIFFICULTY[1:]:
        return figure.unhealthy(fix, data=BY_DIFFICULTY[BY_DIFFICULTY.index(flags.data) - 1])
    return figure.unhealthy(fix)


def too_easy(figure: Figure, why: str, flags: Any) -> Figure:
    fix = f"{why}, so pick harder --data or a smaller --model"
    if flags.data == "arithmetic" and flags.difficulty < 30:
        return figure.unhealthy(fix, difficulty=min(2 * flags.difficulty, 30))
    if flags.data in BY_DIFFICULTY[:-1]:
        return figure.unhealthy(fix, data=BY_DIFFICULTY[BY_DIFFICULTY.index(flags.data) + 1])
    return figure.unhealthy(fix)


# The alarms.


def duel_alarms(groups: Groups, metrics: Mapping[str, float], flags: Any) -> Alarms:
    duels = list(chain(*groups))
    alarms = reply_alarms(list(chain(*rounds_of(duels))), metrics, flags)
    alarms[FLAT_GROUPS] = not any(duel_signals(groups))
    drafts, challenges = [d.draft for d in duels], [d.challenge for d in duels]
    alarms[ONE_ANSWER] = len(groups) > 1 and (has_collapsed(drafts) or has_collapsed(challenges))
    return alarms


def game_alarms(episodes: Sequence[Episode], metrics: Mapping[str, float], flags: Any) -> Alarms:
    alarms = reply_alarms([turn for episode in episodes for turn in episode.turns], metrics, flags)
    for name, turns in turns_by_game(episodes).items():
        alarms[ONE_MOVE.format(game=name)] = len(turns) >= 20 and has_collapsed(turns)
    alarms[FLAT_SEATS] = not any(seat_signals(episodes))
    return alarms


def reply_alarms(turns: Sequence[Turn], metrics: Mapping[str, float], flags: Any) -> Alarms:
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
