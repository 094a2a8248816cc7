"""Fixed players to measure a model against, or to train it against in place of self-play.

An opponent is given all the games in which it is to move, each with its own random numbers.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from equilibrium import Strategy, cfr, kuhn_equilibrium
from games import GAMES, Game, Hanabi, Leduc, TicTacToe

Opponent = Callable[[Sequence[Any], Sequence[random.Random]], list[str]]


def uniformly(moves: Callable[[Any], Sequence[str]]) -> Opponent:
    return lambda games, rngs: [rng.choice(moves(game)) for game, rng in zip(games, rngs, strict=True)]


def following(strategy: Callable[[], Strategy]) -> Opponent:
    """The strategy is computed when it is first needed, and must cache itself."""

    def move(game: Game, rng: random.Random) -> str:
        chances = strategy()[game.view()]
        return rng.choices(game.moves(), [chances[legal] for legal in game.moves()])[0]

    return lambda games, rngs: list(map(move, games, rngs))


def mcts(games: Sequence[Any], rngs: Sequence[random.Random], simulations: int) -> list[str]:
    from extras.mcts import search

    return search(games, [rng.getrandbits(63) for rng in rngs], simulations)


SOLVED: dict[tuple[int, int], float] = {}


def minimax(game: TicTacToe) -> float:
    """What the seat to move gets if both play perfectly."""
    if game.cells not in SOLVED:
        values = [-minimax(game.after(move)) for move in game.moves()]
        SOLVED[game.cells] = max(values, default=game.scores()[game.seat])
    return SOLVED[game.cells]


def perfect_moves(game: TicTacToe) -> list[str]:
    return [move for move in game.moves() if -minimax(game.after(move)) == minimax(game)]


def careful_moves(game: Hanabi) -> list[str]:
    """A Hanabi partner that plays its likeliest card if hints back it, else hints at a playable one."""
    t, legal = game.table, game.moves()
    wanted = {f"{colour}{top + 1}" for colour, top in t.piles.items()}
    unseen = [card.face for card in t.deck + t.hands[game.seat]]  # it can count these, though not place them
    odds = [
        fmean(face in wanted for face in unseen if face[0] in card.colours and face[1] in card.ranks)
        for card in t.hands[game.seat]
    ]
    play = [game.PLAY[odds.index(max(odds))]]
    playable = [card for card in t.hands[1 - game.seat] if card.face in wanted]
    news = [mark for card in playable for mark in reversed(card.face) if mark not in (card.colours, card.ranks)]
    hints = [move for mark in news for move in legal if game.HINTS.get(move) == mark]
    if max(odds) == 1 or (t.lives > 1 and (not hints or not t.deck)):
        return play
    return hints[:1] or [move for move in legal if move not in game.PLAY][:1] or play


# Beside random play, from weakest to strongest.
EXPERTS: dict[str, dict[str, Opponent]] = {
    "tictactoe": {f"mcts{n}": partial(mcts, simulations=n) for n in (100, 1000)}
    | {"perfect": uniformly(perfect_moves)},
    "connect_four": {f"mcts{n}": partial(mcts, simulations=n) for n in (10, 100)},
    "kuhn": {"equilibrium": following(kuhn_equilibrium)},
    "leduc": {"cfr": following(partial(cfr, Leduc))},
    "mini_hanabi": {"careful": uniformly(careful_moves)},
    "simple_hanabi": {"careful": uniformly(careful_moves)},
}


def opponents_for(name: str) -> dict[str, Opponent]:
    return {"random": uniformly(GAMES[name].moves)} | EXPERTS.get(name, {})


def find_opponent(name: str, opponent: str) -> Opponent | None:
    """By its name in the table; `expert` for the strongest; `mctsN` for any N. None if the game has no such thing."""
    known = opponents_for(name)
    if "mcts100" in known and opponent.startswith("mcts") and opponent[4:].isdecimal() and int(opponent[4:]):
        return partial(mcts, simulations=int(opponent[4:]))
    return list(known.values())[-1] if opponent == "expert" else known.get(opponent)
