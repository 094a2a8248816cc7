"""Agon's duel: one rival drafts, and the other reads the draft, less its answer, and challenges it.

With c for correct, φ for good format, a for the draft and b for its challenge, the rewards are:

    drafter      2·c(a) + 0.5·φ(a)
    challenger   2·c(b) + 0.5·φ(b) + c(b)·(1 − c(a))       the last term is the conversion bonus

A problem's drafts are one GRPO group, and its challenges are another. Each of the paper's baselines
changes one part of this: see METHODS.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from advantage import group_relative
from engine.interleave import Script, interleave
from forms import CODE
from latent import hand_over
from machinery.chat import Chat, Messages
from machinery.errors import text_from
from problems import Problem, Task
from reply import ChatRequest, Policy, Turn
from tasks.mentions import without_boxes, without_code, without_mentions
from verifier import Judge

HIDDEN = "?"


def withhold(draft: Turn, problem: Problem) -> str:
    """What the challenger reads: the draft's rationale, with no answer in it to copy.

    >>> draft = Turn((), rationale=r"3 + 4 = 7, so she has 7 apples: \\boxed{7}", answer="7")
    >>> withhold(draft, Problem("How many apples?", "7"))
    '3 + 4 = ?, so she has ? apples: ?'
    """
    if problem.form is CODE:
        return without_code(draft.rationale, HIDDEN).strip()
    text, boxed = without_boxes(draft.rationale, HIDDEN)
    answers = [draft.answer or "", *boxed]
    if draft.answer in problem.letters:
        answers.append(problem.choices[problem.letters.index(draft.answer)])
    return without_mentions(answers, text, problem.question, HIDDEN).strip()


# The challenger's bonus, from how correct the draft and the challenge are.


def conversion(draft: float, challenge: float) -> float:
    return challenge * (1 - draft)


def margin(draft: float, challenge: float) -> float:
    return challenge - draft


def no_bonus(draft: float, challenge: float) -> float:
    return 0


@dataclass(frozen=True)
class Method:
    """Agon, or a baseline that differs from it in one of these ways."""

    bonus: Callable[[float, float], float] = no_bonus
    adapters: tuple[str, ...] = ("a", "b")  # with only one, it plays both roles
    reads: bool = True  # the challenger is shown its draft
    swaps: bool = True  # the rivals change roles at every step
    one_group: bool = False  # all 2N replies to a problem are compared with each other
    withhold: Callable[[Turn, Problem], str] = withhold
    exchange: str = "text"  # or "latent": see latent.py


METHODS = {
    "agon": Method(conversion),
    "grpo": Method(adapters=("policy",), reads=False, one_group=True),
    "self-refine": Method(adapters=("policy",)),
    "cooperative": Method(),
    "no-exchange": Method(conversion, reads=False),
    "margin": Method(margin),
    "fixed-roles": Method(conversion, swaps=False),
}


def withholding(method: Method, task: Task | None) -> Callable[[Turn, Problem], str]:
    """A task may know better than the method where its answers show."""
    if task and (own := task.withhold):
        return lambda draft, problem: text_from(own, problem, draft.rationale, draft.answer or "")
    return partial(text_from, method.withhold)


@dataclass
class Duel:
    """One draft, and the challenge to it."""

    problem: Problem
    draft: Turn
    shown: str | None  # what the challenger read
    challenge: Turn

    def transcript(self) -> dict[str, object]:
        return {
            "question": self.problem.question,
            "gold": self.problem.answer,
            "draft": self.draft.transcript() | {"correct": self.draft.correct},
            "shown": self.shown,
            "challenge": self.challenge.transcript() | {"correct": self.challenge.correct},
        }


def prompt(problem: Problem, draft: str | None = None) -> Messages:
    """Both roles end on the problem, so what a rival learns in one carries over to the other."""
    text = problem.question
    if draft is not None:
        text = f"A rival's draft, which may be wrong:\n{draft}\n\nThe problem:\n{text}"
    elif problem.drafter_note:
        text = f"{problem.drafter_note} {text}"
    return (("system", problem.instruction), ("user", text))


def draft_room(work_tokens: int) -> int:
    """Tokenised again, a draft can come out a little longer than it was written."""
    return work_tokens + 8


def shorten(draft: str, problem: Problem, chat: Chat, room: int) -> str:
    """Keep as much of the draft's end, where it reaches its result, as fits in `room` tokens."""
    limit = len(chat.prompt(prompt(problem, ""), False)) + room
    while (excess := len(chat.prompt(prompt(problem, draft), False)) - limit) > 0:
        draft = draft[excess:]
    return draft


def request_for(problem: Problem, seed: int, draft: str | None = None) -> ChatRequest:
    return ChatRequest(prompt(problem, draft), seed, problem.form, problem.letters)


def as_latents(request: ChatRequest, problem: Problem, drafter: Policy, draft: Turn) -> ChatRequest:
    """A challenger's request, with the drafter's keys and values in place of the draft's text."""
    with_draft = drafter.prompt(request)
    without = drafter.prompt(request_for(problem, 0, draft=""))
    return replace(request, ids=hand_over(drafter, draft, with_draft, without))


def grade(judge: Judge, problems: Sequence[Problem], turns: Sequence[Turn]) -> None:
    verdicts = judge(problems, [turn.answer for turn in turns])
    for turn, correct in zip(turns, verdicts, strict=True):
        turn.correct = correct


def solve(
    policy: Policy, judge: Judge, jobs: Sequence[tuple[Problem, int, str | None]]
) -> list[Turn]:
    """A graded reply for each job: a problem, a seed, and the draft to read if there is one."""
    turns = policy.reply([request_for(*job) for job in jobs])
    grade(judge, [problem for problem, _, _ in jobs], turns)
    return turns


def duel(
    drafter: Policy,
    challenger: Policy,
    judge: Judge,
    size: int,
    reads: bool,
    seeded: Sequence[tuple[Problem, int]],
    withhold: Callable[[Turn, Problem], str] = withhold,
    exchange: str = "text",
) -> list[list[Duel]]:
    """A group of `size` duels for each problem and its seed. With size 1, this is the cascade."""
    room = draft_room(drafter.work_tokens)

    def one_duel(problem: Problem, seed: int) -> Script[Duel]:
        """Each `yield` asks a rival for a reply. All the duels go on side by side."""
        draft = yield drafter, request_for(problem, 2 * seed)
        problem = problem.without_note
        shown = shorten(withhold(draft, problem), problem, challenger.chat, room) if reads else None
        request = request_for(problem, 2 * seed + 1, shown)
        if exchange == "latent":
            request = as_latents(request, problem, drafter, draft)
        challenge = yield challenger, request
        return Duel(problem, draft, shown, challenge)

    scripts = [one_duel(p, seed * size + index) for p, seed in seeded for index in range(size)]
    duels = interleave(scripts)
    turns = [d.draft for d in duels] + [d.challenge for d in duels]
    grade(judge, 2 * [d.problem for d in duels], turns)
    return [duels[start : start + size] for start in range(0, len(duels), size)]


def reward(
    group: Sequence[Duel], method: Method, tiebreak: float = 0.0, drafter_penalty: bool = False
) -> None:
    """Give each turn of one problem's duels its reward, and its advantage within its group."""
    drafts = [d.draft for d in group]
    challenges = [d.challenge for d in group]
    for turn in drafts + challenges:
        turn.reward = 2 * turn.correct + 0.5 * turn.format_score

    for own_draft, challenge in zip(drafts, challenges, strict=True):
        draft = own_draft if method.reads else drafts[0]  # unread, one draft serves the whole group
        bonus = method.bonus(draft.correct, challenge.correct)
        is_shorter = len(challenge.samples) < len(draft.samples)
        wins_tie = draft.solved and challenge.solved and is_shorter
        challenge.reward += bonus + tiebreak * wins_tie
        if drafter_penalty:
            draft.reward -= bonus

    groups = [drafts + challenges] if method.one_group else [drafts, challenges]
    for turns in groups:
        advantages = group_relative([turn.reward for turn in turns])
        for turn, advantage in zip(turns, advantages, strict=True):
            turn.advantage = advantage


# What is logged about duels. docs/runs.md explains each figure.


def outcomes(duels: Sequence[Duel]) -> dict[str, list[bool]]:
    """For each rate, the cases that it is taken over."""
    return {
        "pass@1": [d.challenge.solved for d in duels],
        "draft_pass@1": [d.draft.solved for d in duels],
        "rescued": [d.challenge.solved for d in duels if not d.draft.solved],
        "spoiled": [not d.challenge.solved for d in duels if d.draft.solved],
    }


def measure(duels: Sequence[Duel]) -> dict[str, float]:
    cases: dict[str, Sequence[float]] = {
        **outcomes(duels),
        "score": [d.challenge.correct for d in duels],
        "draft_score": [d.draft.correct for d in duels],
        "empty_drafts": [not re.search(r"\w", d.shown) for d in duels if d.shown is not None],
        "well_formed": [turn.well_formed for d in duels for turn in (d.draft, d.challenge)],
        "draft_tokens": [len(d.draft.samples) for d in duels],
        "challenge_tokens": [len(d.challenge.samples) for d in duels],
    }
    return {name: fmean(values) for name, values in cases.items() if values}


def measure_groups(groups: Sequence[Sequence[Duel]]) -> dict[str, float]:
    duels = [d for group in groups for d in group]
    return {
        "draft_reward": fmean(d.draft.reward for d in duels),
        "challenge_reward": fmean(d.challenge.reward for d in duels),
        "flat_draft_groups": fmean(not any(d.draft.advantage for d in g) for g in groups),
        "flat_challenge_groups": fmean(not any(d.challenge.advantage for d in g) for g in groups),
        # The bonus can only tell challenges apart where some drafts are right and some are wrong.
        "mixed_groups": fmean(len({d.draft.correct for d in g}) > 1 for g in groups),
    }
