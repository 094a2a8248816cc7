"""The rules of the first release, for `--rules-version 1`.

A run that began under them goes on under them.

They differ from today's in five ways, each of which was a fault:

    a reply that ran out of budget lost its reward for form, so a guess could beat an honest try
    a draft's answer was hidden only in one spelling, and only after words such as "is"
    a free reply's move was the first word after "Move:"
    a guided reply's move or option was sampled anew, even if the rationale had named one
    any model whose template mentions a thought was taken to have a thinking mode
"""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from engine.requests import Writer
from forms import BOX, CODE, OPEN_BOX, closing_brace
from machinery.compat import keep_keywords
from problems import Problem
from reply import ChatRequest, Policy, Turn
from rival import Method


class Version1Turn(Turn):
    @property
    def format_score(self) -> float:
        return float(self.well_formed)


class Version1Request(ChatRequest):
    def answer_in(self, text: str) -> str | None:
        found = self.form.find(text)
        if not self.labels:
            return found
        return {label.lower(): label for label in self.labels}.get((found or "").lower())


class Version1Policy(Policy):
    def reply(self, requests: Sequence[ChatRequest]) -> list[Turn]:
        turns = super().reply([Version1Request(**vars(request)) for request in requests])
        return [Version1Turn(**vars(turn)) for turn in turns]

    def write_guided(self, turn: Turn, request: ChatRequest) -> Writer:
        if not (request.labels and self.work_tokens):
            return (yield from super().write_guided(turn, request))
        rng = random.Random(request.seed)
        if self.think_tokens:
            yield from self.write_thought(turn, rng)
        yield from self.write_rationale(turn, replace(request, form=BOX), rng)  # as plain text
        turn.answer = request.answer_in(turn.rationale)
        if request.insist:
            turn.reply += self.chat.encode("\n" * bool(turn.rationale) + request.form.opener)
            choices = self.tokens_of(request.labels)
            [token] = yield from self.sample(turn, rng, budget=1, choices=choices)
            turn.answer = request.labels[choices.index(token)]


def withhold(draft: Turn, problem: Problem) -> str:
    text = draft.rationale
    if problem.form is CODE:
        return re.sub(r"```.*?(?:```|\Z)", "?", text, flags=re.DOTALL).strip()
    while box := OPEN_BOX.search(text):
        end = closing_brace(text[box.end() :])
        text = text[: box.start()] + "?" + ("" if end is None else text[box.end() + end + 1 :])
    lead = r"(?:^|[=:≈]|\b(?:is|be|are|get|gives|equals|to|[Oo]ption|[Cc]hoice)\b|\?\))"
    lead += r"(?:[\s$*]|\\[(\[]){0,8}"
    if problem.choices:
        lead += r"\(?"
    # Then it is a part of something else.
    goes_on = r"\w|[.,]\d|[ ]*(?:[-+*/^×÷]|\\times|\\cdot)[ ]*[\w(\\]"
    option = dict(zip(problem.letters, problem.choices, strict=True)).get(draft.answer or "")
    for answer in filter(None, (draft.answer, option)):
        text = re.sub(f"({lead}){re.escape(answer)}(?!{goes_on})", r"\1?", text, flags=re.MULTILINE)
    return text.strip()


def method_under(rules_version: int, method: Method) -> Method:
    return replace(method, withhold=withhold) if rules_version == 1 else method


keep_keywords(Version1Policy, ask="request", asks="requests")
