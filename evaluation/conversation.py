"""Many teams at work at once: each round, every speaker whose turn it is replies in one batch."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from evaluation.teams import TEAMS, Speech, cascade
from forms import BOX, CODE
from machinery.compat import keep_attributes, keep_keywords
from problems import Problem
from reply import ChatRequest, Policy, Turn
from rival import withhold

# Tokens around a problem, and around each speech; generous, as the cache is cheap.
INSTRUCTIONS, FRAMING = 400, 100


@dataclass
class Conversation:
    team: str
    problem: Problem
    seed: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    answer: str | None = None
    error: str | None = None
    over: bool = False
    withhold: Callable[[Turn, Problem], str] = withhold  # for the cascade

    def __post_init__(self) -> None:
        team, _ = TEAMS[self.team]
        self.talk = cascade(self.problem, self.withhold) if team is cascade else team(self.problem)
        self.rng = random.Random(self.seed)
        self.cue = next(self.talk)

    def request(self) -> ChatRequest:
        problem = self.problem
        return ChatRequest(
            self.cue.messages,
            self.rng.getrandbits(32),
            problem.form,
            problem.letters,
            insist=self.cue.insist,
        )

    def hear(self, speech: Speech) -> None:
        turn = speech.turn
        said = {
            "role": self.cue.role,
            "thought": turn.thought,
            "text": speech.text,
            "answer": turn.answer,
        }
        self.messages.append(
            said | {"tokens": len(turn.samples), "prompt_tokens": len(turn.prompt)}
        )
        try:
            self.cue = self.talk.send(speech)
        except StopIteration as end:
            self.answer, self.over = end.value.turn.answer, True


def prompt_room(teams: Iterable[str], question_tokens: int, speech_tokens: int) -> int:
    return (
        question_tokens
        + INSTRUCTIONS
        + max(TEAMS[team][1] for team in teams) * (speech_tokens + FRAMING)
    )


def speech_of(turn: Turn, request: ChatRequest, policy: Policy) -> Speech:
    """Of a free reply that spent its thinking budget on rationale, the others hear only the end."""
    if not policy.guided:
        ids = policy.chat.plain.encode(turn.rationale, add_special_tokens=False).ids
        if len(ids) > (room := policy.work_tokens + policy.answer_tokens):
            turn = replace(turn, rationale=policy.chat.decode(ids[-room:]))
    if turn.answer is None or request.answer_in(turn.rationale) == turn.answer:
        return Speech(turn.rationale.strip(), turn)
    ending = {BOX: f"{turn.answer}}}", CODE: f"{turn.answer}```"}.get(
        request.form, f" {turn.answer}"
    )
    return Speech(f"{turn.rationale.strip()}\n{request.form.opener}{ending}".strip(), turn)


def converse(
    waiting: Iterable[Conversation], speakers: Sequence[Policy], at_once: int
) -> Iterator[list[Conversation]]:
    """After each batch, the conversations that it ended. New ones take their places."""
    waiting, live = iter(waiting), list[Conversation]()
    while live := live + list(islice(waiting, at_once - len(live))):
        for speaker in (0, 1):
            policy = speakers[speaker % len(speakers)]
            asked = [(c, c.request()) for c in live if c.cue.speaker == speaker]
            for conversation, request in asked:
                if len(policy.prompt(request)) + policy.reply_tokens > policy.sampler.context:
                    conversation.error, conversation.over = (
                        "the prompt does not fit the context",
                        True,
                    )
            asked = [
                (conversation, request) for conversation, request in asked if not conversation.over
            ]
            for (conversation, request), turn in zip(
                asked, policy.reply([request for _, request in asked]), strict=True
            ):
                conversation.hear(speech_of(turn, request, policy))
            yield [conversation for conversation in live if conversation.over]
            live = [conversation for conversation in live if not conversation.over]


# Names from the first release.
keep_keywords(speech_of, ask="request")
keep_attributes(Conversation, ask="request")
