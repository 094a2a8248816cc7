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
from functools import cached_property
from typing import Any, ClassVar, Self


@dataclass(frozen=True)
class Game(ABC):
    deal: tuple[str, ...] = ()
    history: tuple[str, ...] = ()

    rules: ClassVar[str]  # opens every prompt, so it is computed once for a whole batch
    deck: ClassVar[tuple[str, ...]] = ()
    cards_used: ClassVar[int] = 0
    cooperative: ClassVar[bool] = False
    reward_scale: ClassVar[float] = 1  # for training only; results are reported unscaled
    aliases: ClassVar[tuple[tuple[str, str], ...]] = ()  # phrases by which a free reply may also name a move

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


def zero_sum(winner: int, amount: int) -> tuple[int, int]:
    return (amount, -amount) if winner == 0 else (-amount, amount)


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
        return zero_sum(winner, 2 if self.history[-1] == "call" else 1)


class Leduc(Game):
    """Poker with a shared card and two rounds of betting."""

    rules = (
        "Leduc poker: ante 1, one card each from two Jacks < two Queens < two Kings. Two betting rounds, with a "
        "shared card shown between them. You may check or raise; facing a raise, fold, call or raise. A raise is "
        "2, then 4 in round two; at most two a round. A pair with the shared card wins, else the high card."
    )
    deck = ("Jack", "Jack", "Queen", "Queen", "King", "King")
    cards_used = 3  # one for each seat, then the shared one

    @cached_property
    def rounds(self) -> list[list[str]]:
        """The moves of each round. A third, empty round is the showdown."""
        rounds: list[list[str]] = [[]]
        for move in self.history:
            rounds[-1].append(move)
            if move == "call" or rounds[-1] == ["check", "check"]:
                rounds.append([])
        return rounds

    @property
    def seat(self) -> int:
        return len(self.rounds[-1]) % 2

    def moves(self) -> tuple[str, ...]:
        if len(self.rounds) == 3 or "fold" in self.history:
            return ()
        return (("check", "raise"), ("fold", "call", "raise"), ("fold", "call"))[self.rounds[-1].count("raise")]

    def view(self) -> str:
        stories = [
            ", ".join(f"{'you' if i % 2 == self.seat else 'they'} {move}" for i, move in enumerate(moves)) or "you open"
            for moves in self.rounds
        ]
        second = f" Shared card: {self.deal[2]}. Round two: {stories[1]}." if len(stories) > 1 else ""
        return f"Round one: {stories[0]}.{second} Your card: {self.deal[self.seat]}"

    def scores(self) -> tuple[float, float]:
        if self.moves():
            return (0, 0)
        chips = 1 + sum(size * moves.count("raise") for size, moves in zip((2, 4), self.rounds, strict=False))
        if "fold" in self.history:  # the last raise was never matched
            return zero_sum(self.seat, chips - 2 * len(self.rounds))
        first, second = ((card == self.deal[2], self.deck.index(card)) for card in self.deal[:2])
        return (0, 0) if first == second else zero_sum(int(second > first), chips)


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
        """Takes one integer, or a whole array of them."""
        found = 0
        for direction in (1, cls.height, cls.height + 1, cls.height + 2):
            starts = cells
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
            mine, theirs = theirs, mine | (free & -free)  # its lowest bit
        return mine, theirs

    def moves(self) -> tuple[str, ...]:
        mine, theirs = self.cells
        return () if self.has_line(theirs) else tuple(m for m, lane in self.lanes.items() if lane & ~(mine | theirs))

    def scores(self) -> tuple[float, float]:
        return zero_sum(1 - self.seat, 1) if self.has_line(self.cells[1]) else (0, 0)


class TicTacToe(InARow):
    rules = (
        "Tic-Tac-Toe. Players take turns to claim a free cell; three in a row, column or diagonal wins. "
        "The cells are:\nA B C\nD E F\nG H I"
    )
    reward_scale = 2
    height, line = 3, 3
    lanes = {name: 1 << (index // 3 + index % 3 * 4) for index, name in enumerate("ABCDEFGHI")}

    def view(self) -> str:
        yours, theirs = (" ".join(sorted(self.history[seat::2])) or "none" for seat in (self.seat, 1 - self.seat))
        return f"Yours: {yours}. Theirs: {theirs}"


class ConnectFour(InARow):
    rules = (
        "Connect Four. Players take turns to drop a disc into a column, A to G, that is not full; four in a row, "
        "column or diagonal wins. Your discs are x, and theirs are o."
    )
    height, line = 6, 4
    lanes = {name: 0b111111 << 7 * column for column, name in enumerate("ABCDEFG")}

    def view(self) -> str:
        mine, theirs = self.cells
        marks = ["x" if mine >> bit & 1 else "o" if theirs >> bit & 1 else "." for bit in range(49)]
        return "\n".join(" " + " ".join(row) for row in [self.lanes, *(marks[row::7] for row in range(5, -1, -1))])


@dataclass
class Card:
    face: str  # a colour and a rank, such as R1
    colours: str  # what its holder can tell from hints: the colours and ranks still possible
    ranks: str = "12"


@dataclass
class Table:
    hands: list[list[Card]]
    deck: list[Card]
    piles: dict[str, int]
    hints: int
    lives: int = 3
    discards: tuple[str, ...] = ()
    last_turns: int = 2  # counts down once the deck is empty


class Hanabi(Game):
    """Cooperative: each seat sees the other's cards but not its own, and points come move by move."""

    cooperative = True
    colours: ClassVar[str]
    hand: ClassVar[int]
    hints: ClassVar[int]
    PLAY, DISCARD = "ABCDE", "PQRST"
    HINTS: ClassVar[dict[str, str]] = {"red": "R", "yellow": "Y", "green": "G", "one": "1", "two": "2"}
    aliases = (
        *zip(map("discard {}".format, PLAY), DISCARD, strict=True),
        ("hint 1", "one"),
        ("hint 2", "two"),
    )

    def __init_subclass__(cls) -> None:
        cls.deck = tuple(colour + rank for colour in cls.colours for rank in "1112")
        cls.cards_used = len(cls.deck)
        hints = ", ".join(hint for hint, mark in cls.HINTS.items() if mark in cls.colours + "12")
        cls.rules = (
            f"Hanabi, a team game. Each colour ({' '.join(cls.colours)}) has three 1s and one 2. You see your "
            "partner's cards, not your own. Build each colour's pile, 1 then 2, for a point a card. A wrong card "
            "costs a life, and losing the last scores 0. Once the deck is empty, you each move once more.\n"
            f"Play a card: {' '.join(cls.PLAY[: cls.hand])}. Discard one: {' '.join(cls.DISCARD[: cls.hand])}, in "
            f"that order. Either draws a new last card. Spend a hint to point out all your partner's cards of a kind "
            f"they hold: {hints}. A discard or a finished pile wins back a hint; no discards at {cls.hints} hints."
        )

    @cached_property
    def table(self) -> Table:
        cards, size = [Card(face, self.colours) for face in self.deal], self.hand
        t = Table([cards[:size], cards[size : 2 * size]], cards[2 * size :], dict.fromkeys(self.colours, 0), self.hints)
        for index, move in enumerate(self.history):
            mine, theirs = t.hands[index % 2], t.hands[1 - index % 2]
            t.last_turns -= not t.deck
            if mark := self.HINTS.get(move):
                t.hints -= 1
                for card in theirs:  # a card that is not pointed out learns something too
                    field = "ranks" if mark.isdigit() else "colours"
                    setattr(card, field, mark if mark in card.face else getattr(card, field).replace(mark, ""))
                continue
            face = mine.pop((self.PLAY if move in self.PLAY else self.DISCARD).index(move)).face
            if move in self.PLAY and int(face[1]) == t.piles[face[0]] + 1:
                t.piles[face[0]] += 1
                t.hints = min(t.hints + (face[1] == "2"), self.hints)
            else:
                t.discards += (face,)
                t.lives -= move in self.PLAY
                t.hints += move in self.DISCARD
            if t.deck:
                mine.append(t.deck.pop(0))
        return t

    def moves(self) -> tuple[str, ...]:
        t = self.table
        if not t.lives or not t.last_turns or min(t.piles.values()) == 2:
            return ()
        held, faces = len(t.hands[self.seat]), "".join(card.face for card in t.hands[1 - self.seat])
        discards = self.DISCARD[:held] if t.hints < self.hints else ""
        return (*self.PLAY[:held], *discards, *(hint for hint, mark in self.HINTS.items() if t.hints and mark in faces))

    def known(self, card: Card) -> str:
        return ("?" if card.colours == self.colours else card.colours) + ("?" if card.ranks == "12" else card.ranks)

    def view(self) -> str:
        t = self.table
        mine, theirs = t.hands[self.seat], t.hands[1 - self.seat]
        deck = len(t.deck) or ("0, last move" if t.last_turns == 1 else 0)
        return (
            f"Lives {t.lives}, hints {t.hints}, deck {deck}. "
            f"Piles: {' '.join(f'{colour}{top}' for colour, top in t.piles.items())}. "
            f"Gone: {' '.join(sorted(t.discards)) or 'none'}.\n"
            f"Partner holds {' '.join(card.face for card in theirs)}, knows {' '.join(map(self.known, theirs))}"
            f"{f', moved {self.history[-1]}' if self.history else ''}.\n"
            f"You hold {', '.join(f'{name} {self.known(card)}' for name, card in zip(self.PLAY, mine, strict=False))}"
        )

    def scores(self) -> tuple[float, float]:
        score = sum(self.table.piles.values()) if self.table.lives else 0
        return (score, score)


class MiniHanabi(Hanabi):
    colours, hand, hints = "RY", 3, 3


class SimpleHanabi(Hanabi):
    colours, hand, hints = "RYG", 5, 8


GAMES: dict[str, type[Game]] = {
    "tictactoe": TicTacToe,
    "kuhn": Kuhn,
    "mini_hanabi": MiniHanabi,
    "connect_four": ConnectFour,
    "leduc": Leduc,
    "simple_hanabi": SimpleHanabi,
}
