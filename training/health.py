"""Is this run worth its night? Checks on one step's replies, each with the flag that mends it.

`figures` are printed after a run's first step, and by --pilot. `alarms` are watched for as the run
goes on.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from flags import Flags
from machinery.hardware import GIB
from reply import Turn
from rival import Duel
from rollout import Episode
from tasks.guessing import commonest

MOST_CUT_OFF = 0.5  # of the replies, in any one part
MOST_FORFEITS = 0.5  # of the games
LEAST_SIGNAL = 0.25  # of the groups
MOST_CONSTANT = 0.15  # the constant answer's score, past what a random option would get
COLLAPSED = 0.9  # of the replies, giving one answer or no work

OVERFLOW = "the gradient is not finite, so updates are skipped. Lower --lr, or try --dtype float32."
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


@dataclass
class Checkup:
    """What the checks found in one step's turns."""

    turns: Sequence[Turn]
    figures: list[Figure] = field(default_factory=list)
    # Each warning, and whether this step gives cause for it.
    alarms: dict[str, bool] = field(default_factory=dict)

    def add(self, name: str, value: str, sick: bool = False, fix: str = "") -> None:
        self.figures.append(Figure(name, value, fix if sick else ""))


@dataclass(frozen=True)
class Costs:
    """What one step took."""

    tokens: int
    sampling_seconds: float
    update_seconds: float
    skipped: float  # the share of replies that had nothing to teach, and so took no time
    peak_bytes: int

    def figures(self, steps: int, evaluation_batches: float) -> list[Figure]:
        training_hours = steps * (self.sampling_seconds + self.update_seconds) / 3600
        evaluation_hours = evaluation_batches * self.sampling_seconds / 3600
        whole = f"about {training_hours + evaluation_hours:.2f} hours for {steps} steps"
        speed = f"{self.tokens / self.sampling_seconds:,.0f} tokens a second"
        update = f"{self.update_seconds:.1f} s"
        if self.skipped:
            update += f", skipping the {self.skipped:.0%} of replies that had nothing to teach"
        return [
            Figure("sampling", f"{self.sampling_seconds:.1f} s, at {speed}"),
            Figure("the update", update),
            Figure("peak memory", f"{self.peak_bytes / GIB:.1f} GiB"),
            Figure("the whole run", f"{whole}, of which evaluations take {evaluation_hours:.2f}"),
        ]


def overflowed(metrics: Mapping[str, float]) -> bool:
    return any(value for name, value in metrics.items() if name.endswith("nonfinite_updates"))


def shows_work(turn: Turn) -> bool:
    """A few words or signs beside the answer, which "The answer is \\boxed{0}" does not have."""
    text = re.sub(r"\\boxed\{.*|Move:.*|Answer:.*", "", f"{turn.thought}\n{turn.rationale}")
    return len(re.findall(r"\w+|[-+*/=]", text)) >= 5


def check_replies(checkup: Checkup, flags: Flags, answer_flag: str | None) -> None:
    """What both trainers check.

    `answer_flag` sets the budget of a written answer; a move has none.
    """
    turns = checkup.turns
    thinks = any(turn.thought for turn in turns)
    # Each part that the replies have, and the flag that gives it more room.
    budgets: dict[str, str | None]
    if flags.decoding == "free":
        budgets = {"reply": "--think-tokens" if thinks else "--work-tokens"}
    else:
        budgets = {
            "thought": "--think-tokens" if thinks else None,
            "rationale": "--work-tokens" if flags.work_tokens else None,
            "answer": answer_flag,
        }
    for part, flag in budgets.items():
        if flag:
            share = fmean(part in turn.cut_off for turn in turns)
            fix = f"raise {flag}" + (
                ", or turn thinking off with --think-tokens 0" if part == "thought" else ""
            )
            checkup.add(
                f"cut off in the {part}", f"{share:.0%} of replies", share > MOST_CUT_OFF, fix
            )

    has_room = thinks or flags.work_tokens > 0
    empty = fmean(not shows_work(turn) for turn in turns)
    warning = (
        "nearly every reply answers with no work. Start again with a lower --lr or a higher --kl."
    )
    checkup.alarms[warning] = has_room and empty >= COLLAPSED


def check_duels(
    groups: Sequence[Sequence[Duel]], constant: tuple[str | None, float], flags: Flags
) -> Checkup:
    """`constant` is the training set's commonest answer, and its share."""
    duels = [duel for group in groups for duel in group]
    checkup = Checkup([turn for duel in duels for turn in (duel.draft, duel.challenge)])
    answer, constant_share = constant
    easier = "pick easier --data or a larger --model"

    accuracy = fmean(turn.correct for turn in checkup.turns)
    drafts, challenges = (
        fmean(d.draft.correct for d in duels),
        fmean(d.challenge.correct for d in duels),
    )
    chance = fmean(1 / len(duel.problem.choices) if duel.problem.choices else 0 for duel in duels)
    guessable = constant_share > chance + MOST_CONSTANT
    too_hard = accuracy == 0 or (accuracy <= constant_share and not guessable)
    checkup.add(
        "accuracy", f"{drafts:.0%} of drafts, {challenges:.0%} of challenges", too_hard, easier
    )
    if answer is not None:
        fix = (
            "guessing pays here: pick --data whose answers vary, or drop rows that have this answer"
        )
        checkup.add(
            "constant answer",
            f"{constant_share:.0%} for always answering {answer[:20]!r}",
            guessable,
            fix,
        )

    is_code = any(duel.problem.tests for duel in duels)
    check_replies(checkup, flags, "--code-tokens" if is_code else "--answer-tokens")

    signals = [any(duel.draft.advantage for duel in group) for group in groups]
    signals += [any(duel.challenge.advantage for duel in group) for group in groups]
    fix = f"{'pick harder --data' if accuracy > 0.5 else easier}, or raise --group-size"
    checkup.add("groups with a signal", f"{fmean(signals):.0%}", fmean(signals) < LEAST_SIGNAL, fix)

    flat = (
        "every group is flat, so nothing is learned. Raise --group-size or --temperature, or "
        "pick --data that the model gets right some of the time."
    )
    checkup.alarms[flat] = not any(signals)
    one_answer = (
        "nearly every reply gives the same answer, whatever the problem. Start again with a "
        "lower --lr, a higher --kl, or --data whose answers vary."
    )
    checkup.alarms[one_answer] = False
    # Either rival may do it.
    for replies in ([duel.draft for duel in duels], [duel.challenge for duel in duels]):
        if len(groups) > 1 and (given := [turn.answer for turn in replies if turn.answer]):
            share = commonest(given)[1] * len(given) / len(replies)
            checkup.alarms[one_answer] |= (
                share >= COLLAPSED and fmean(t.correct for t in replies) < COLLAPSED
            )
    return checkup


def check_games(episodes: Sequence[Episode], flags: Flags) -> Checkup:
    checkup = Checkup([turn for episode in episodes for turn in episode.turns])
    forfeits = fmean(episode.forfeited_by is not None for episode in episodes)
    checkup.add(
        "forfeits", f"{forfeits:.0%} of games", forfeits > MOST_FORFEITS, "use --decoding guided"
    )
    check_replies(checkup, flags, answer_flag=None)

    groups: dict[tuple[str, int], list[Turn]] = {}  # the turns that share a baseline
    moves: dict[str, list[str]] = {}
    for episode in episodes:
        for turn in episode.turns:
            groups.setdefault((episode.name, turn.seat), []).append(turn)
            moves.setdefault(episode.name, []).extend([turn.answer] if turn.answer else [])
    signal = fmean(any(turn.advantage for turn in group) for group in groups.values())
    fix = "raise --episodes, --temperature or --uniform-kl"
    checkup.add(
        "groups with a signal", f"{signal:.0%}, by game and seat", signal < LEAST_SIGNAL, fix
    )

    flat = (
        "every turn of a seat has had the same return, so nothing is learned. Raise --episodes, "
        "--temperature or --uniform-kl; or, if all games are forfeited, use --decoding guided."
    )
    checkup.alarms[flat] = signal == 0
    for name, made in moves.items():
        one_move = (
            f"nearly every move in {name} is the same one. Start again with a higher --uniform-kl."
        )
        checkup.alarms[one_move] = len(made) >= 20 and commonest(made)[1] >= COLLAPSED
    return checkup


def table(figures: Sequence[Figure]) -> str:
    lines = []
    for figure in figures:
        lines.append(f"  {figure.name:26}{figure.value}")
        if figure.fix:
            lines.append(f"  {'':26}^ unhealthy: {figure.fix}")
    return "\n".join(lines)
