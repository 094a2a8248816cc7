"""Boards as bits, on which a tree search can test thousands of positions for a line at once."""

from functools import cached_property
from typing import Any, ClassVar

from games import Game, TicTacToe, zero_sum


class InARow(Game):
    """A move fills the first free cell of a lane, and a straight line of one player's cells wins.

    A set of cells is an integer. Cell (row, column) is bit `row + column × (height + 1)`; the spare
    bit on top of each column keeps a line from running on into the next.
    """

    height: ClassVar[int]
    line: ClassVar[int]
    lanes: ClassVar[dict[str, int]]  # move -> the cells that it can fill

    @classmethod
    def has_line(cls, cells: Any) -> Any:
        """Do these cells hold a line? Takes one integer, or a NumPy array of them."""
        found = 0
        # The step in bits to the next cell in a column, one diagonal, a row and the other diagonal.
        for direction in (1, cls.height, cls.height + 1, cls.height + 2):
            starts = cells  # narrowed to those from which a whole line follows
            for distance in range(1, cls.line):
                starts = starts & (cells >> distance * direction)
            found = found | starts
        return found != 0

    @cached_property
    def cells(self) -> tuple[int, int]:
        """Those of the seat to move, and those of the other."""
        mine = theirs = 0
        for move in self.history:
            free = self.lanes[move] & ~(mine | theirs)
            lowest = free & -free
            mine, theirs = theirs, mine | lowest  # and it is the other seat's move
        return mine, theirs

    @cached_property
    def is_won(self) -> bool:
        _, theirs = self.cells  # only the seat that has just moved can have won
        return self.has_line(theirs)

    def moves(self) -> tuple[str, ...]:
        if self.is_won:
            return ()
        mine, theirs = self.cells
        return tuple(move for move, lane in self.lanes.items() if lane & ~(mine | theirs))

    def scores(self) -> tuple[float, float]:
        return zero_sum(1 - self.seat, 1) if self.is_won else (0, 0)


class TicTacToeBits(InARow):
    """Each cell is a lane of its own."""

    height, line = 3, 3
    lanes = {
        name: 1 << (row + 4 * column)
        for row, names in enumerate(TicTacToe.ROWS)
        for column, name in enumerate(names)
    }

    def view(self) -> str:
        return TicTacToe(self.deal, self.history).view()


def as_bits(game: InARow | TicTacToe) -> InARow:
    return game if isinstance(game, InARow) else TicTacToeBits(game.deal, game.history)
