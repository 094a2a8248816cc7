"""What a fixed policy that ignores the state scores, exactly.

A model that does no better need not have read the state.
"""

from collections.abc import Callable
from functools import cache
from itertools import permutations
from statistics import fmean

from games import Game, MiniHanabi, TicTacToe


@cache
def blind_tictactoe(order: str = "ACBEIGHFD") -> float:
    """The exact return against random play of taking the first free cell of a fixed order.

    The default is the best order that a local search found.
    """

    def value(game: TicTacToe, seat: int) -> float:
        moves = game.moves()
        if moves and game.seat == seat:
            moves = (min(moves, key=order.index),)
        return (
            fmean(value(game.after(move), seat) for move in moves) if moves else game.scores()[seat]
        )

    return fmean(value(TicTacToe(), seat) for seat in (0, 1))


@cache
def blind_mini_hanabi() -> float:
    """The exact score when both seats always play their first card."""

    def score(game: Game) -> float:
        return score(game.after("A")) if game.moves() else game.scores()[0]

    return fmean(score(MiniHanabi(deal)) for deal in sorted(set(permutations(MiniHanabi.deck))))


BLIND: dict[tuple[str, str], Callable[[], float]] = {  # by game and opponent
    ("tictactoe", "random"): blind_tictactoe,
    ("mini_hanabi", "self"): blind_mini_hanabi,
}
