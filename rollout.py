"""Many games played in step: each round, every seat that is to move replies in one batch.

A prompt holds the rules and what the seat knows, never the other seat's thoughts. A move's reward is
the change in the game's scores; each seat's part of it goes to that seat's latest turn.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from forms import MOVE
from gameplay.views import REQUEST, full_rules, full_view
from games import GAMES, Game
from opponents import Opponent
from reply import Ask, Turn


class Player(Protocol):
    def reply(self, asks: Sequence[Ask]) -> list[Turn]: ...


@dataclass
class Episode:
    name: str
    game: Game  # as it stands
    rng: random.Random
    model_seats: tuple[int, ...] = (0, 1)  # any other seat is the opponent's
    turns: list[Turn] = field(default_factory=list)
    positions: list[Game] = field(default_factory=list)  # where each turn was taken
    forfeited_by: int | None = None
    view: str = "compact"  # the wording of its prompts

    @classmethod
    def new(cls, name: str, rng: random.Random, model_seats: tuple[int, ...] = (0, 1)) -> "Episode":
        return cls(name, GAMES[name].new(rng), random.Random(rng.getrandbits(64)), model_seats)

    @property
    def over(self) -> bool:
        return self.forfeited_by is not None or not self.game.moves()

    def trajectory(self, seat: int) -> list[Turn]:
        return [turn for turn in self.turns if turn.seat == seat]

    def ask(self) -> Ask:
        earlier = self.trajectory(self.game.seat)
        return ask_for_move(self.game, self.rng.getrandbits(32), earlier[-1] if earlier else None, self.view)

    def move(self, move: str) -> None:
        before, self.game = self.game.scores(), self.game.after(move)
        for seat, score in enumerate(self.game.scores()):
            for latest in self.trajectory(seat)[-1:]:
                latest.reward += self.game.reward_scale * (score - before[seat])

    def transcript(self) -> dict[str, object]:
        turns = [
            {"seat": t.seat, "prompt": ask_for_move(game, view=self.view).messages[-1][1]} | t.transcript()
            for t, game in zip(self.turns, self.positions, strict=True)
        ]
        return {"game": self.name, "moves": self.game.history, "scores": self.game.scores(), "turns": turns}


def view_of(player: object) -> str:
    return getattr(player, "view", "compact")


def ask_for_move(game: Game, seed: int = 0, earlier: Turn | None = None, view: str = "compact") -> Ask:
    """The full view is written for a model that can read. The compact one costs a small model far less time."""
    if view == "full":
        rules, position = f"{full_rules(game)}\n\n{REQUEST}", full_view(game)
    else:
        rules, position = f"{game.rules}\n{MOVE.request}", game.view()
    return Ask((("system", rules), ("user", position)), seed, MOVE, game.moves(), earlier, aliases=game.aliases)


def play(episodes: Sequence[Episode], player: Player, opponents: Mapping[str, Opponent] = {}) -> list[Episode]:
    """Play every episode to its end. A reply that names no legal move forfeits, and ends its game."""
    for episode in episodes:
        episode.view = view_of(player)
    while live := [episode for episode in episodes if not episode.over]:
        if waiting := [episode for episode in live if episode.game.seat not in episode.model_seats]:
            name = waiting[0].name
            waiting = [episode for episode in waiting if episode.name == name]
            moves = opponents[name]([e.game for e in waiting], [e.rng for e in waiting])
            for episode, move in zip(waiting, moves, strict=True):
                episode.move(move)
            continue
        for episode, turn in zip(live, player.reply([episode.ask() for episode in live]), strict=True):
            turn.seat = episode.game.seat
            episode.turns.append(turn)
            episode.positions.append(episode.game)
            if turn.answer is None:
                episode.forfeited_by = turn.seat
            else:
                episode.move(turn.answer)
    return list(episodes)
