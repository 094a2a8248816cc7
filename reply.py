"""A prompt goes in and a Turn comes out: the one record that training reads.

A guided reply has three parts, each with its own budget of tokens:

    <think> thought </think>   working   Move: bet        or        The result is \\boxed{42}

When a part runs out, the text that opens the next is written for the model, and a move is one token
picked from the legal ones. So every reply ends in an answer that can be scored, even from a tiny model
at step 0. Forced tokens carry no loss. A free reply, as in the papers, gets none of this help.
"""

import math
import random
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from decode import Sampling
from forms import BOX, FORMS, MOVE, Form
from machinery.chat import Chat, Messages
from prefixes import batches, pack
from sampler import Completion, Request, Scribe, Writer
from tasks.labels import named_label

OUT_OF_TIME = "\n\nMy time is up, so I will write out what I have.\n"


def reply_room(chat: Chat, *budgets: int) -> int:
    """The most tokens that a reply can take: its budgets, and what guidance adds."""
    ending = OUT_OF_TIME + chat.close_thought + chat.after_thought
    return sum(budgets) + len(chat.encode(ending)) + max(len(chat.encode("\n" + form.opener)) for form in FORMS)


@dataclass(frozen=True)
class Ask:
    messages: Messages
    seed: int
    form: Form = BOX
    labels: tuple[str, ...] = ()  # the legal moves, or the options' letters; with none, the answer is free text
    earlier: "Turn | None" = None  # the seat's previous turn in this game
    insist: bool = True  # if False, a reply with no answer is left without one
    aliases: tuple[tuple[str, str], ...] = ()  # other phrases for a label, each with that label

    def answer_in(self, text: str) -> str | None:
        if self.labels and self.form.lead:
            *before, last = re.split(self.form.lead, text, flags=re.IGNORECASE)
            return named_label(last, self.labels, dict(self.aliases)) if before else None
        found = self.form.find(text)
        return {label.lower(): label for label in self.labels}.get((found or "").lower()) if self.labels else found


class Sample(NamedTuple):
    """One token that the model chose."""

    position: int  # it was chosen after reading this many ids of the turn
    token: int
    logprob: float
    choices: tuple[int, ...] = ()  # what it was restricted to, if anything


@dataclass
class Turn:
    prompt: tuple[int, ...]
    reply: list[int] = field(default_factory=list)  # sampled and forced ids, never rebuilt from text
    samples: list[Sample] = field(default_factory=list)
    thought: str = ""
    working: str = ""
    answer: str | None = None
    well_formed: bool = True  # it has an answer, and no part was cut off
    correct: bool = False  # for a problem
    seat: int = 0  # for a game
    reward: float = 0.0
    advantage: float = 0.0
    weight: float = 0.0  # of each sample in the loss
    cut_off: tuple[str, ...] = ()  # the parts that ran out of budget: "thought", "working", "answer" or "reply"

    @property
    def format_score(self) -> float:
        """The papers' φ. Running out of budget is no fault of form: if it were, a guess would beat an honest try."""
        return float(self.well_formed or bool(self.cut_off))

    @property
    def context(self) -> tuple[int, ...]:
        """The ids that the model had read when it chose its last token."""
        return (*self.prompt, *self.reply)[: self.samples[-1].position]

    def transcript(self) -> dict[str, object]:
        names = ("thought", "working", "answer", "well_formed", "cut_off", "reward", "advantage")
        return {name: getattr(self, name) for name in names} | {"tokens": len(self.samples)}


@dataclass(frozen=True)
class Policy:
    """One adapter, and the way it is to reply."""

    sampler: Scribe
    chat: Chat
    adapter: str
    sampling: Sampling
    think_tokens: int
    work_tokens: int
    answer_tokens: int
    guided: bool = True
    growing_chat: bool = False  # a seat reads its own earlier turns, thoughts included
    view: str = "compact"  # the wording of a game's prompts

    @property
    def moves_at_once(self) -> bool:
        """With nothing written before a move, the policy's move probabilities can be read off exactly."""
        return self.guided and self.think_tokens == self.work_tokens == 0

    @property
    def reply_tokens(self) -> int:
        return reply_room(self.chat, self.think_tokens, self.work_tokens, self.answer_tokens)

    def prompt(self, ask: Ask) -> tuple[int, ...]:
        think = self.think_tokens > 0
        if self.growing_chat and ask.earlier:
            ids = (*ask.earlier.prompt, *ask.earlier.reply, *self.chat.follow_up(ask.messages[-1][1], think))
            if len(ids) + self.reply_tokens <= self.sampler.context:
                return ids  # otherwise the chat starts again; the view alone is enough to play on
        return self.chat.prompt(ask.messages, think)

    def reply(self, asks: Sequence[Ask]) -> list[Turn]:
        if self.moves_at_once and all(ask.form is MOVE for ask in asks):
            return list(map(self.draw_move, asks, self.move_logprobs(asks)))
        turns = [Turn(self.prompt(ask)) for ask in asks]
        write = self.write_guided if self.guided else self.write_free
        self.sampler.generate(list(map(write, turns, asks)), self.adapter, self.sampling)
        return turns

    def write_guided(self, turn: Turn, ask: Ask) -> Writer:
        chat, rng = self.chat, random.Random(ask.seed)
        if self.think_tokens:
            close = chat.controls[chat.close_thought]
            ids = yield from self.sample(turn, rng, self.think_tokens, chat.end_ids | {close})
            turn.thought = chat.decode([id_ for id_ in ids if id_ != close])
            turn.well_formed = ids[-1] == close
            if ids[-1] != close and ids[-1] not in chat.end_ids:
                turn.cut_off += ("thought",)
            turn.reply += chat.encode((OUT_OF_TIME + chat.close_thought) * (ids[-1] != close) + chat.after_thought)
        if self.work_tokens:
            ids = yield from self.sample(turn, rng, self.work_tokens, chat.end_ids)
            turn.working = chat.decode(ids)
            if ids[-1] not in chat.end_ids:
                turn.well_formed = False
                turn.cut_off += ("working",)
            turn.answer = ask.answer_in(turn.working)
            # A label is picked even if the working named one, so that --uniform-kl has a token to act on.
            if not ask.insist or (turn.answer and not ask.labels):
                return
        turn.reply += chat.encode("\n" * bool(turn.working) + ask.form.opener)
        if ask.labels:
            choices = tuple(map(chat.label, ask.labels))
            ids = yield from self.sample(turn, rng, 1, choices=choices)
            turn.answer = ask.labels[choices.index(ids[0])]
            return
        ids, stops = [], chat.end_ids | chat.tokens_with(ask.form.closer)
        # A closer need not end the answer: a brace may close only an inner group, as in \frac{1}{2}.
        while not turn.answer and len(ids) < self.answer_tokens and chat.end_ids.isdisjoint(ids[-1:]):
            ids += yield from self.sample(turn, rng, self.answer_tokens - len(ids), stops)
            turn.answer = ask.answer_in(ask.form.opener + chat.decode(ids))
        turn.well_formed &= bool(turn.answer)
        if not turn.answer and ids[-1] not in chat.end_ids:
            turn.cut_off += ("answer",)

    def write_free(self, turn: Turn, ask: Ask) -> Writer:
        chat, budget = self.chat, self.think_tokens + self.work_tokens + self.answer_tokens
        ids = yield from self.sample(turn, random.Random(ask.seed), budget, chat.end_ids)
        ended = ids[-1] in chat.end_ids
        if not ended:
            turn.cut_off = ("reply",)
        if self.think_tokens:  # an answer inside an unfinished thought is no answer
            close = chat.controls[chat.close_thought]
            end = [*ids, close].index(close)
            turn.thought, ids = chat.decode(ids[:end]), ids[end + 1 :]
        turn.working = chat.decode(ids)
        turn.answer = ask.answer_in(turn.working)
        turn.well_formed = ended and bool(turn.answer)

    def sample(
        self,
        turn: Turn,
        rng: random.Random,
        budget: int,
        stops: frozenset[int] = frozenset(),
        choices: tuple[int, ...] = (),
    ) -> Generator[Request, Completion, list[int]]:
        """Let the model add to the turn, and record what it chose."""
        context = [*turn.prompt, *turn.reply]
        new = yield Request(context, budget, stops, choices, rng.getrandbits(32))
        for offset, (token, logprob) in enumerate(zip(new.ids, new.logprobs, strict=True)):
            turn.samples.append(Sample(len(context) + offset, token, logprob, choices))
        # Stopping is a choice, so an end token is trained. But nothing may follow one, so it is not read back.
        turn.reply += [id_ for id_ in new.ids if id_ not in self.chat.end_ids]
        return new.ids

    def move_logprobs(self, asks: Sequence[Ask]) -> list[list[float]]:
        """The log-probability of each legal move, for a policy that moves at once."""
        opener = self.chat.encode(MOVE.opener)
        return self.label_logprobs([(self.prompt(ask) + opener, ask.labels) for ask in asks])

    @torch.inference_mode()
    def label_logprobs(self, queries: Sequence[tuple[tuple[int, ...], tuple[str, ...]]]) -> list[list[float]]:
        """For each context and its labels, the log-probability that each label comes next. No cache is needed."""
        model = self.sampler.model
        model.use(self.adapter)
        distinct, labels, table = sorted(set(queries)), sorted({move for _, moves in queries for move in moves}), {}
        contexts = [context for context, _ in distinct]
        # With no backward pass there is room for more prompts, which then share one copy of the rules.
        for batch in batches(map(len, contexts), 4 * self.sampler.batch_tokens):
            tree = pack(contexts[batch], model.device)
            logits = model.logits(model.hidden(tree)[tree.rows[:, -1]])  # [prompts, vocab]
            # One read for the batch: on a GPU, a read for each prompt would take longer than the model.
            rows = logits[:, [self.chat.label(move) for move in labels]].cpu() / max(self.sampling.temperature, 1e-6)
            for (context, moves), row in zip(distinct[batch], rows, strict=True):
                table[context, moves] = row[list(map(labels.index, moves))].log_softmax(0).tolist()
        return [table[query] for query in queries]

    def draw_move(self, ask: Ask, logprobs: list[float]) -> Turn:
        prompt, choices = self.prompt(ask), tuple(map(self.chat.label, ask.labels))
        [index] = random.Random(ask.seed).choices(range(len(choices)), weights=[math.exp(x) for x in logprobs])
        opener = self.chat.encode(MOVE.opener)
        sample = Sample(len(prompt) + len(opener), choices[index], logprobs[index], choices)
        return Turn(prompt, [*opener, sample.token], [sample], answer=ask.labels[index])
