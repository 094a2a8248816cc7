"""A game of your own: Nim, with moves of several tokens and an opponent that plays perfectly.

python train_marshal.py --preset lab --plugin examples/nim.py --games nim --steps 60
"""

import random

from games import GAMES, Game, zero_sum

TAKES = {"take 1": 1, "take 2": 2, "take 3": 3}


def perfect(game: "Nim", rng: random.Random) -> str:
    """Leave a multiple of four, if that can be done."""
    winning = [move for move in game.moves() if (game.sticks - TAKES[move]) % 4 == 0]
    return rng.choice(winning or game.moves())


class Nim(Game):
    rules = "Nim: take turns to take 1, 2 or 3 sticks from the heap. Whoever takes the last wins."
    deck, cards_used = ("5", "6", "7", "8", "9"), 1  # chance deals the size of the heap
    opponents = {"perfect": perfect}

    @property
    def sticks(self) -> int:
        return int(self.deal[0]) - sum(TAKES[move] for move in self.history)

    def moves(self) -> tuple[str, ...]:
        return tuple(move for move, taken in TAKES.items() if taken <= self.sticks)

    def view(self) -> str:
        return f"Sticks: {self.sticks}"

    def scores(self) -> tuple[float, ...]:
        return (0, 0) if self.sticks else zero_sum(1 - self.seat, 1)


GAMES["nim"] = Nim
