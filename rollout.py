"""Many games played in step: each round, every seat that is to move replies in one batch.

A prompt holds the rules and what the seat knows, never the other seat's thoughts. A move's reward is
the change in the game's scores; each seat's part of it goes to that seat's latest turn.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from games import GAMES, Game
from reply import MOVE, Ask, Policy, Turn

Opponent = Callable[[Game, random.Random], str]


@dataclass
class Episode:
    name: str
    game: Game  # as it stands
    rng: random.Random
    model_seats: tuple[int, ...] = (0, 1)  # any other seat is the opponent's
    turns: list[Turn] = field(default_factory=list)
    views: list[str] = field(default_factory=list)  # what each turn was shown
    forfeited_by: int | None = None

    @classmethod
    def new(cls, name: str, rng: random.Random, model_seats: tuple[int, ...] = (0, 1)) -> "Episode":
        return cls(name, GAMES[name].new(rng), random.Random(rng.getrandbits(64)), model_seats)

    @property
    def over(self) -> bool:
        return self.forfeited_by is not None or not self.game.moves()

    def trajectory(self, seat: int) -> list[Turn]:
        return [turn for turn in self.turns if turn.seat == seat]

    def move(self, move: str) -> None:
        before, self.game = self.game.scores(), self.game.after(move)
        for seat, score in enumerate(self.game.scores()):
            for latest in self.trajectory(seat)[-1:]:
                latest.reward += self.game.reward_scale * (score - before[seat])

    def transcript(self) -> dict[str, object]:
        turns = [
            {"seat": t.seat, "prompt": view} | t.transcript() for t, view in zip(self.turns, self.views, strict=True)
        ]
        return {"game": self.name, "moves": self.game.history, "scores": self.game.scores(), "turns": turns}


def ask_for_move(game: Game, seed: int = 0) -> Ask:
    rules = f'{game.rules}\nEnd with "{MOVE}" and your move.'
    return Ask((("system", rules), ("user", game.view())), seed, game.moves())


def play(episodes: Sequence[Episode], policy: Policy, opponent: Opponent | None = None) -> list[Episode]:
    """Play every episode to its end. A reply that names no legal move forfeits, and ends its game."""
    while True:
        for episode in episodes:
            while opponent and not episode.over and episode.game.seat not in episode.model_seats:
                episode.move(opponent(episode.game, episode.rng))
        live = [episode for episode in episodes if not episode.over]
        if not live:
            return list(episodes)
        turns = policy.reply([ask_for_move(episode.game, episode.rng.getrandbits(32)) for episode in live])
        for episode, turn in zip(live, turns, strict=True):
            turn.seat = episode.game.seat
            episode.turns.append(turn)
            episode.views.append(episode.game.view())
            if turn.answer is None:
                episode.forfeited_by = turn.seat
            else:
                episode.move(turn.answer)


def example_asks(name: str, games: int = 200) -> list[Ask]:
    """What random play comes across: enough to check the move labels and to size the context."""
    rng, asks = random.Random(0), set()
    for _ in range(games):
        game = GAMES[name].new(rng)
        while game.moves():
            asks.add(ask_for_move(game))
            game = game.after(rng.choice(game.moves()))
    return list(asks)
