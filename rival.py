"""Agon's duel: one rival drafts; the other reads the draft, less its answer, and tries to do better.

With c for correct, φ for good form (Turn.format_score), a the draft and b its challenge:

    drafter      2·c(a) + 0.5·φ(a)
    challenger   2·c(b) + 0.5·φ(b) + c(b)·(1 − c(a))      the last term is the conversion bonus

A problem's drafts are one group, and its challenges another. Each baseline changes a part of this.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from advantage import group_relative
from forms import CODE, OPEN_BOX, closing_brace
from machinery.chat import Chat, Messages
from problems import Problem
from reply import Ask, Policy, Turn
from tasks.mentions import mentions
from verifier import Judge

HIDDEN = "?"


def withhold(draft: Turn, problem: Problem) -> str:
    """What the challenger reads: the draft's working, with its answer hidden, so that it cannot simply be copied.

    >>> withhold(Turn((), working=r"3 + 4 = 7, so she has 7 apples: \\boxed{7}", answer="7"), Problem("", ""))
    '3 + 4 = ?, so she has ? apples: ?'
    """
    text = draft.working
    if problem.form is CODE:
        return re.sub(r"```.*?(?:```|\Z)", HIDDEN, text, flags=re.DOTALL).strip()

    answers = {draft.answer or ""}
    if draft.answer in problem.letters:
        answers.add(problem.choices[problem.letters.index(draft.answer)])
    while box := OPEN_BOX.search(text):
        rest = text[box.end() :]
        end = closing_brace(rest)
        if end is None:  # the draft was cut off inside the box
            end = len(rest)
        answers.add(rest[:end])
        text = text[: box.start()] + HIDDEN + rest[end + 1 :]
    for start, end in reversed(mentions(answers, text, problem.question)):
        text = text[:start] + HIDDEN + text[end:]
    return text.strip()


@dataclass(frozen=True)
class Method:
    bonus: Callable[[bool, bool], float] = lambda draft, challenge: 0  # from which of the two are correct
    adapters: tuple[str, ...] = ("a", "b")
    reads: bool = True  # the challenger is shown its draft; if not, the group's first draft is the one to beat
    swaps: bool = True
    one_group: bool = False  # of all 2N replies
    withhold: Callable[[Turn, Problem], str] = withhold


def conversion(draft: bool, challenge: bool) -> float:
    return challenge * (1 - draft)


METHODS = {
    "agon": Method(conversion),
    "grpo": Method(adapters=("policy",), reads=False, one_group=True),
    "self-refine": Method(adapters=("policy",)),
    "cooperative": Method(),
    "no-exchange": Method(conversion, reads=False),
    "margin": Method(lambda draft, challenge: challenge - draft),
    "fixed-roles": Method(conversion, swaps=False),
}


@dataclass
class Duel:
    problem: Problem
    draft: Turn
    shown: str | None  # what the challenger read
    challenge: Turn

    def transcript(self) -> dict[str, object]:
        draft, challenge = (turn.transcript() | {"correct": turn.correct} for turn in (self.draft, self.challenge))
        asked = {"question": self.problem.question, "gold": self.problem.answer}
        return asked | {"draft": draft, "shown": self.shown, "challenge": challenge}


def prompt(problem: Problem, draft: str | None = None) -> Messages:
    """The problem comes last in both roles, so that what a rival learns in one carries over to the other."""
    preface = "" if draft is None else f"A rival's draft, which may be wrong:\n{draft}\n\nThe problem:\n"
    return (("system", f"Solve the problem. {problem.form.request}"), ("user", preface + problem.question))


def draft_room(work_tokens: int) -> int:
    """Tokenised again, a draft can come out a little longer than it was written."""
    return work_tokens + 8


def shorten(draft: str, problem: Problem, chat: Chat, room: int) -> str:
    """Keep as much of the draft's end, where it reaches its result, as adds `room` tokens to the prompt."""
    limit = len(chat.prompt(prompt(problem, ""), False)) + room
    while (excess := len(chat.prompt(prompt(problem, draft), False)) - limit) > 0:
        draft = draft[excess:]
    return draft


def solve(policy: Policy, judge: Judge, jobs: Sequence[tuple[Problem, int, str | None]]) -> list[Turn]:
    """A judged reply to each problem, from its seed, after reading its draft if it has one."""
    turns = policy.reply([Ask(prompt(p, draft), seed, p.form, p.letters) for p, seed, draft in jobs])
    for turn, correct in zip(turns, judge([job[0] for job in jobs], [t.answer for t in turns]), strict=True):
        turn.correct = correct
    return turns


def duel(
    drafter: Policy,
    challenger: Policy,
    judge: Judge,
    size: int,
    reads: bool,
    seeded: Sequence[tuple[Problem, int]],
    withhold: Callable[[Turn, Problem], str] = withhold,
) -> list[list[Duel]]:
    """For each problem and its seed, `size` drafts and one challenge to each. With size 1 this is the cascade."""
    jobs = [(problem, 2 * (seed * size + index)) for problem, seed in seeded for index in range(size)]
    problems, room = [problem for problem, _ in jobs], draft_room(drafter.work_tokens)
    drafts = solve(drafter, judge, [(problem, seed, None) for problem, seed in jobs])
    shown = [
        shorten(withhold(draft, problem), problem, challenger.chat, room) if reads else None
        for draft, problem in zip(drafts, problems, strict=True)
    ]
    challenges = solve(challenger, judge, [(p, seed + 1, text) for (p, seed), text in zip(jobs, shown, strict=True)])
    duels = list(map(Duel, problems, drafts, shown, challenges))
    return [duels[start : start + size] for start in range(0, len(duels), size)]


def reward(group: Sequence[Duel], method: Method, tiebreak: float = 0.0, drafter_penalty: bool = False) -> None:
    """Give each turn of one problem's duels its reward and its advantage."""
    drafts, challenges = [d.draft for d in group], [d.challenge for d in group]
    for turn in drafts + challenges:
        turn.reward = 2 * turn.correct + 0.5 * turn.format_score
    for d in group:
        a, b = d.draft if method.reads else drafts[0], d.challenge
        bonus = method.bonus(a.correct, b.correct)
        b.reward += bonus + tiebreak * (a.correct and b.correct and len(b.samples) < len(a.samples))
        a.reward -= bonus * drafter_penalty
    for turns in [drafts + challenges] if method.one_group else [drafts, challenges]:
        for turn, advantage in zip(turns, group_relative([turn.reward for turn in turns]), strict=True):
            turn.advantage = advantage


def outcomes(duels: Sequence[Duel]) -> dict[str, list[bool]]:
    """For each rate, the cases that it is taken over."""
    return {
        "pass@1": [d.challenge.correct for d in duels],
        "draft_pass@1": [d.draft.correct for d in duels],
        "rescued": [d.challenge.correct for d in duels if not d.draft.correct],
        "spoiled": [not d.challenge.correct for d in duels if d.draft.correct],
    }


def measure(duels: Sequence[Duel]) -> dict[str, float]:
    cases: dict[str, Sequence[float]] = {
        **outcomes(duels),
        "empty_drafts": [not re.search(r"\w", d.shown) for d in duels if d.shown is not None],
        "well_formed": [turn.well_formed for d in duels for turn in (d.draft, d.challenge)],
        "draft_tokens": [len(d.draft.samples) for d in duels],
        "challenge_tokens": [len(d.challenge.samples) for d in duels],
    }
    return {name: fmean(values) for name, values in cases.items() if values}


def measure_groups(groups: Sequence[Sequence[Duel]]) -> dict[str, float]:
    return {
        "draft_reward": fmean(d.draft.reward for group in groups for d in group),
        "challenge_reward": fmean(d.challenge.reward for group in groups for d in group),
        "flat_draft_groups": fmean(not any(d.draft.advantage for d in group) for group in groups),
        "flat_challenge_groups": fmean(not any(d.challenge.advantage for d in group) for group in groups),
        # The bonus can only tell challenges apart where some drafts are right and some are wrong.
        "mixed_groups": fmean(len({d.draft.correct for d in group}) == 2 for group in groups),
    }
