"""Agon's duel: one rival drafts; the other reads the draft, less its answer, and tries to do better.

With c for correct, φ for well-formed, a the draft and b its challenge:

    drafter      2·c(a) + 0.5·φ(a)
    challenger   2·c(b) + 0.5·φ(b) + c(b)·(1 − c(a))      the last term is the conversion bonus

A problem's drafts are one group, and its challenges another.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from advantage import group_relative
from chat import Chat, Messages
from problems import Problem
from reply import Ask, Policy, Turn
from verifier import BOX, closing_brace, same_answer

TASK = "Solve the problem. Put the final answer in \\boxed{}."
HIDDEN = "?"


@dataclass
class Duel:
    problem: Problem
    draft: Turn
    shown: str  # what the challenger read
    challenge: Turn

    def right(self, turn: Turn) -> bool:
        return same_answer(self.problem.answer, turn.answer)

    def transcript(self) -> dict[str, object]:
        turns = {"draft": self.draft.transcript(), "shown": self.shown, "challenge": self.challenge.transcript()}
        return {"question": self.problem.question, "gold": self.problem.answer, **turns}


def withhold(working: str, answer: str | None) -> str:
    """The working with its boxes hidden, and the answer hidden wherever else it is given as a result.

    >>> withhold(r"3 + 4 = 7 and 7 - 0 = 7. So it is **7**: \\boxed{7}", "7")
    '3 + 4 = ? and 7 - 0 = ?. So it is **?**: ?'
    """
    while box := BOX.search(working):
        end = closing_brace(working[box.end() :])
        working = working[: box.start()] + HIDDEN + ("" if end is None else working[box.end() + end + 1 :])
    if answer:
        lead = r"(?:^|[=:≈]|\b(?:is|be|are|get|gives|equals|to)\b)(?:[\s$*]|\\[(\[]){0,8}"
        goes_on = r"\w|[.,]\d|[ ]*(?:[-+*/^×÷]|\\times|\\cdot)[ ]*[\w(\\]"  # then it is a part of something else
        working = re.sub(f"({lead}){re.escape(answer)}(?!{goes_on})", rf"\1{HIDDEN}", working, flags=re.MULTILINE)
    return working.strip()


def prompt(problem: Problem, draft: str | None = None) -> Messages:
    """The problem comes last in both roles, so that what a rival learns in one carries over to the other."""
    preface = "" if draft is None else f"A rival's draft, which may be wrong:\n{draft}\n\nThe problem:\n"
    return (("system", TASK), ("user", preface + problem.question))


def draft_room(work_tokens: int) -> int:
    """Tokenised again, a draft can come out a little longer than it was written."""
    return work_tokens + 8


def shorten(draft: str, problem: Problem, chat: Chat, room: int) -> str:
    """Keep as much of the draft's end, where it reaches its result, as adds `room` tokens to the prompt."""
    limit = len(chat.prompt(prompt(problem, ""), False)) + room
    while (excess := len(chat.prompt(prompt(problem, draft), False)) - limit) > 0:
        draft = draft[excess:]
    return draft


def duel(seeded: Sequence[tuple[Problem, int]], drafter: Policy, challenger: Policy, size: int) -> list[list[Duel]]:
    """For each problem and its seed, `size` drafts and one challenge to each. With size 1 this is the cascade."""
    problems = [problem for problem, _ in seeded for _ in range(size)]
    seeds = [2 * (seed * size + index) for _, seed in seeded for index in range(size)]
    drafts = drafter.reply([Ask(prompt(problem), seed) for problem, seed in zip(problems, seeds, strict=True)])
    room = draft_room(drafter.work_tokens)
    withheld = [withhold(draft.working, draft.answer) for draft in drafts]
    shown = [shorten(text, problem, challenger.chat, room) for text, problem in zip(withheld, problems, strict=True)]
    asks = [Ask(prompt(problem, text), seed + 1) for problem, text, seed in zip(problems, shown, seeds, strict=True)]
    duels = list(map(Duel, problems, drafts, shown, challenger.reply(asks)))
    return [duels[start : start + size] for start in range(0, len(duels), size)]


def reward(group: Sequence[Duel], drafter_penalty: bool = False) -> None:
    """Give each turn of one problem's duels its reward and its advantage."""
    for d in group:
        bonus = d.right(d.challenge) and not d.right(d.draft)
        d.draft.reward = 2 * d.right(d.draft) + 0.5 * d.draft.well_formed - (bonus and drafter_penalty)
        d.challenge.reward = 2 * d.right(d.challenge) + 0.5 * d.challenge.well_formed + bonus
    for turns in ([d.draft for d in group], [d.challenge for d in group]):
        for turn, advantage in zip(turns, group_relative([turn.reward for turn in turns]), strict=True):
            turn.advantage = advantage


def measure(duels: Sequence[Duel]) -> dict[str, float]:
    return {
        "pass@1": fmean(d.right(d.challenge) for d in duels),
        "draft_pass@1": fmean(d.right(d.draft) for d in duels),
        "empty_drafts": fmean(not re.search(r"\w", d.shown) for d in duels),
        "well_formed": fmean(turn.well_formed for d in duels for turn in (d.draft, d.challenge)),
        "draft_tokens": fmean(len(d.draft.samples) for d in duels),
        "challenge_tokens": fmean(len(d.challenge.samples) for d in duels),
    }
