"""Many teams at work at once: each round, every speaker whose turn it is replies in one batch."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from evaluation.teams import TEAMS, Speech
from forms import BOX, CODE
from problems import Problem
from reply import Ask, Policy, Turn

INSTRUCTIONS, FRAMING = 400, 100  # tokens around a problem, and around each speech; generous, as the cache is cheap


@dataclass
class Conversation:
    team: str
    problem: Problem
    seed: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    answer: str | None = None
    error: str | None = None
    over: bool = False

    def __post_init__(self) -> None:
        self.rng, self.talk = random.Random(self.seed), TEAMS[self.team][0](self.problem)
        self.cue = next(self.talk)

    def ask(self) -> Ask:
        problem = self.problem
        return Ask(self.cue.messages, self.rng.getrandbits(32), problem.form, problem.letters, insist=self.cue.insist)

    def hear(self, speech: Speech) -> None:
        turn = speech.turn
        said = {"role": self.cue.role, "thought": turn.thought, "text": speech.text, "answer": turn.answer}
        self.messages.append(said | {"tokens": len(turn.samples), "prompt_tokens": len(turn.prompt)})
        try:
            self.cue = self.talk.send(speech)
        except StopIteration as end:
            self.answer, self.over = end.value.turn.answer, True


def prompt_room(teams: Iterable[str], question_tokens: int, speech_tokens: int) -> int:
    return question_tokens + INSTRUCTIONS + max(TEAMS[team][1] for team in teams) * (speech_tokens + FRAMING)


def speech_of(turn: Turn, ask: Ask, policy: Policy) -> Speech:
    """Of a free reply that spent its thinking budget on working, the others hear only the end."""
    if not policy.guided:
        ids = policy.chat.plain.encode(turn.working, add_special_tokens=False).ids
        if len(ids) > (room := policy.work_tokens + policy.answer_tokens):
            turn = replace(turn, working=policy.chat.decode(ids[-room:]))
    if turn.answer is None or ask.answer_in(turn.working) == turn.answer:
        return Speech(turn.working.strip(), turn)
    ending = {BOX: f"{turn.answer}}}", CODE: f"{turn.answer}```"}.get(ask.form, f" {turn.answer}")
    return Speech(f"{turn.working.strip()}\n{ask.form.opener}{ending}".strip(), turn)


def converse(waiting: Iterable[Conversation], speakers: Sequence[Policy], at_once: int) -> Iterator[list[Conversation]]:
    """After each batch, the conversations that it ended. New ones take their places."""
    waiting, live = iter(waiting), list[Conversation]()
    while live := live + list(islice(waiting, at_once - len(live))):
        for speaker in (0, 1):
            policy = speakers[speaker % len(speakers)]
            asked = [(c, c.ask()) for c in live if c.cue.speaker == speaker]
            for conversation, ask in asked:
                if len(policy.prompt(ask)) + policy.reply_tokens > policy.sampler.context:
                    conversation.error, conversation.over = "the prompt does not fit the context", True
            asked = [(conversation, ask) for conversation, ask in asked if not conversation.over]
            for (conversation, ask), turn in zip(asked, policy.reply([ask for _, ask in asked]), strict=True):
                conversation.hear(speech_of(turn, ask, policy))
            yield [conversation for conversation in live if conversation.over]
            live = [conversation for conversation in live if not conversation.over]
