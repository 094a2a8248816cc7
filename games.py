"""Two-seat games: their rules, and what each seat may see.

A game is an immutable value: the deal, which is all that chance has to say, and the moves so far.
A move's reward is the change in `scores()`. Hidden information is whatever `view()` leaves out.

>>> game = Kuhn(deal=("King", "Jack")).after("bet")
>>> game.seat, game.view(), game.moves()
(1, 'They bet. Your card: Jack', ('fold', 'call'))
>>> game.after("call").scores()
(2, -2)
"""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self


@dataclass(frozen=True)
class Game(ABC):
    deal: tuple[str, ...] = ()
    history: tuple[str, ...] = ()

    rules: ClassVar[str]  # opens every prompt, so it is computed once for a whole batch
    deck: ClassVar[tuple[str, ...]] = ()
    cards_used: ClassVar[int] = 0
    reward_scale: ClassVar[float] = 1  # for training only; results are reported unscaled

    @classmethod
    def new(cls, rng: random.Random) -> Self:
        return cls(tuple(rng.sample(cls.deck, cls.cards_used)))

    def after(self, move: str) -> Self:
        return type(self)(self.deal, (*self.history, move))

    @property
    def seat(self) -> int:
        """Whose move it is."""
        return len(self.history) % 2

    @abstractmethod
    def moves(self) -> tuple[str, ...]:
        """The legal moves, each a word or letter that is one token. None once the game is over."""

    @abstractmethod
    def view(self) -> str:
        """Everything that the seat to move knows, and nothing else."""

    @abstractmethod
    def scores(self) -> tuple[float, float]:
        """What each seat has won so far."""


class Kuhn(Game):
    """The smallest poker in which a good player has to bluff, and only some of the time."""

    rules = (
        "Kuhn poker: ante 1, one card each from Jack < Queen < King. "
        "You may check or bet 1; facing a bet, fold or call. High card wins."
    )
    deck = ("Jack", "Queen", "King")
    cards_used = 2

    def moves(self) -> tuple[str, ...]:
        if self.history in ((), ("check",)):
            return ("check", "bet")
        return ("fold", "call") if self.history[-1] == "bet" else ()

    def view(self) -> str:
        story = {
            (): "You open",
            ("check",): "They check",
            ("bet",): "They bet",
            ("check", "bet"): "You check, they bet",
        }[self.history]
        return f"{story}. Your card: {self.deal[self.seat]}"

    def scores(self) -> tuple[float, float]:
        if self.moves():
            return (0, 0)
        if self.history[-1] == "fold":
            winner = self.seat  # the seat that would have moved next
        else:
            winner = int(self.deck.index(self.deal[1]) > self.deck.index(self.deal[0]))
        chips = 2 if self.history[-1] == "call" else 1
        return (chips, -chips) if winner == 0 else (-chips, chips)


class TicTacToe(Game):
    rules = (
        "Tic-Tac-Toe. Players take turns to claim a free cell; three in a row, column or diagonal wins. "
        "The cells are:\nA B C\nD E F\nG H I"
    )
    reward_scale = 2
    cells = "ABCDEFGHI"
    lines = tuple(map(frozenset, ("ABC", "DEF", "GHI", "ADG", "BEH", "CFI", "AEI", "CEG")))

    def last_move_won(self) -> bool:
        cells = set(self.history[::-2])
        return any(line <= cells for line in self.lines)

    def moves(self) -> tuple[str, ...]:
        return () if self.last_move_won() else tuple(cell for cell in self.cells if cell not in self.history)

    def view(self) -> str:
        yours, theirs = (" ".join(sorted(self.history[seat::2])) or "none" for seat in (self.seat, 1 - self.seat))
        return f"Yours: {yours}. Theirs: {theirs}. Free: {' '.join(self.moves())}."

    def scores(self) -> tuple[float, float]:
        if not self.last_move_won():
            return (0, 0)
        return (1, -1) if self.seat == 1 else (-1, 1)


GAMES: dict[str, type[Game]] = {
    "tictactoe": TicTacToe,
    "kuhn": Kuhn,
}
