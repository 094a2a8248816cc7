"""Rollouts: many games played side by side. Every seat that is to move replies in one batch.

A prompt holds the rules and what the seat knows, and never another seat's thoughts. A move's
reward is the change in the game's scores. Each seat's part of it goes to that seat's latest turn.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from engine.interleave import Script, interleave
from forms import FREE_TEXT, MOVE
from gameplay.facts import facts_view
from gameplay.trial import MOST_MOVES
from gameplay.views import full_request, full_rules, full_view
from games import GAMES, Game
from machinery.compat import keep_attributes, keep_keywords
from machinery.errors import UserError, text_from
from opponents import Opponent
from reply import ChatRequest, Policy, Turn

EVERY_SEAT = (-1,)  # however many the game has


class Player(Protocol):
    """Anything that replies to requests. In training it is a reply.Policy."""

    def reply(self, requests: Sequence[ChatRequest]) -> list[Turn]: ...


def move_request(
    game: Game, seed: int = 0, earlier: Turn | None = None, view: str = "compact"
) -> ChatRequest:
    """The prompt for the seat to move. The smaller the model, the shorter its view should be."""
    if view == "full":
        rules, position = f"{full_rules(game)}\n\n{full_request(game)}", full_view(game)
    elif view == "facts":
        rules, position = game.rules, facts_view(game)
    else:
        rules, position = f"{game.rules}\n{MOVE.request}", text_from(game.view)
    messages = (("system", rules), ("user", position))
    if game.free_text:
        return ChatRequest(messages, seed, FREE_TEXT, (), earlier)
    return ChatRequest(messages, seed, MOVE, tuple(game.moves()), earlier, aliases=game.aliases)


@dataclass
class Episode:
    """One game as it is played, with the turns that the model has taken in it."""

    name: str
    game: Game  # as it stands
    rng: random.Random
    model_seats: tuple[int, ...] = EVERY_SEAT  # any other seat is a fixed opponent's
    turns: list[Turn] = field(default_factory=list)
    positions: list[Game] = field(default_factory=list)  # where each turn was taken
    forfeited_by: int | None = None
    view: str = "compact"  # the wording of its prompts
    movers: list[int] = field(default_factory=list)  # the seat that made each move

    def __post_init__(self) -> None:
        if self.model_seats == EVERY_SEAT:
            self.model_seats = tuple(range(self.game.players))

    @classmethod
    def new(
        cls, name: str, rng: random.Random, model_seats: tuple[int, ...] = EVERY_SEAT
    ) -> "Episode":
        game = GAMES[name].new(rng)
        own_rng = random.Random(rng.getrandbits(64))  # so that no game depends on its neighbours
        return cls(name, game, own_rng, model_seats)

    @property
    def over(self) -> bool:
        return self.forfeited_by is not None or not self.game.moves()

    def trajectory(self, seat: int) -> list[Turn]:
        """One seat's turns, in order."""
        return [turn for turn in self.turns if turn.seat == seat]

    def request(self) -> ChatRequest:
        own_turns = self.trajectory(self.game.seat)
        earlier = own_turns[-1] if own_turns else None
        return move_request(self.game, self.rng.getrandbits(32), earlier, self.view)

    def self_play(self, player: Player) -> Script[None]:
        while not self.over:
            self.take((yield player, self.request()))

    def take(self, turn: Turn) -> None:
        """Play the model's reply. One that names no legal move forfeits, which ends the game."""
        turn.seat = self.game.seat
        self.turns.append(turn)
        self.positions.append(self.game)
        if self.game.free_text and turn.answer is not None:
            turn.answer = self.game.read(turn.answer)
        if turn.answer is None:
            self.forfeited_by = turn.seat
        else:
            self.move(turn.answer)

    def move(self, move: str) -> None:
        """Make a move, and give each seat's change in score to that seat's latest turn."""
        if len(self.movers) == MOST_MOVES:
            raise UserError(f"the game {self.name} does not end in {MOST_MOVES} moves. Limit it.")
        before = self.game.scores()
        self.movers.append(self.game.seat)
        self.game = self.game.after(move)
        for seat, score in enumerate(self.game.scores()):
            if score != before[seat] and (own_turns := self.trajectory(seat)):
                own_turns[-1].reward += self.game.reward_scale * (score - before[seat])

    def transcript(self) -> dict[str, object]:
        turns = []
        for turn, position in zip(self.turns, self.positions, strict=True):
            _, prompt = move_request(position, view=self.view).messages[-1]
            turns.append({"seat": turn.seat, "prompt": prompt} | turn.transcript())
        moves, scores = self.game.history, list(map(float, self.game.scores()))
        movers = {"movers": self.movers} if self.game.players > 2 else {}
        return {"game": self.name, "moves": moves, "scores": scores, "turns": turns, **movers}


def view_of(player: object) -> str:
    """The wording that a player reads."""
    return getattr(player, "view", "compact")


def play(
    episodes: Sequence[Episode], player: Player, opponents: Mapping[str, Opponent] = {}
) -> list[Episode]:
    """Play every episode to its end. In self-play there are no opponents."""
    for episode in episodes:
        episode.view = view_of(player)
    if not opponents and isinstance(player, Policy) and player.interleaves:
        interleave([e.self_play(player) for e in episodes if not e.over])  # none waits for another
    while live := [episode for episode in episodes if not episode.over]:
        opponent_to_move = [e for e in live if e.game.seat not in e.model_seats]
        if opponent_to_move:  # they go first, so that the model's batch holds every live game
            move_opponents(opponent_to_move, opponents)
            continue
        turns = player.reply([episode.request() for episode in live])
        for episode, turn in zip(live, turns, strict=True):
            episode.take(turn)
    return list(episodes)


def move_opponents(episodes: Sequence[Episode], opponents: Mapping[str, Opponent]) -> None:
    """Each game's opponent makes its moves in one call."""
    for name in dict.fromkeys(episode.name for episode in episodes):
        own = [episode for episode in episodes if episode.name == name]
        moves = opponents[name]([e.game for e in own], [e.rng for e in own])
        for episode, move in zip(own, moves, strict=True):
            episode.move(move)


# Names from the first release.
ask_for_move = move_request
keep_attributes(Episode, ask="request")
keep_keywords(Player, asks="requests")
