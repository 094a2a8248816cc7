"""Games: their rules, and what each seat may see.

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
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self


@dataclass(frozen=True)
class Game(ABC):
    """A position. A new game needs `rules`, and the three abstract methods at the end."""

    deal: tuple[str, ...] = ()
    history: tuple[str, ...] = ()

    rules: ClassVar[str]  # opens every prompt, so it is computed once for a whole batch
    players: ClassVar[int] = 2
    deck: ClassVar[tuple[str, ...]] = ()
    cards_used: ClassVar[int] = 0
    cooperative: ClassVar[bool] = False
    reward_scale: ClassVar[float] = 1  # for training only; results are reported unscaled
    # Phrases by which a free reply may also name a move.
    aliases: ClassVar[tuple[tuple[str, str], ...]] = ()
    # Fixed players of its own, by name: (game, rng) -> move. Ours are in sparring/game_tools/.
    opponents: ClassVar[Mapping[str, Callable[[Any, random.Random], str]]] = {}

    @classmethod
    def new(cls, rng: random.Random) -> Self:
        """The start of a game, with its cards dealt."""
        return cls(tuple(rng.sample(cls.deck, cls.cards_used)))

    def after(self, move: str) -> Self:
        return type(self)(self.deal, (*self.history, move))

    @property
    def seat(self) -> int:
        """Whose move it is."""
        return len(self.history) % self.players

    @property
    def free_text(self) -> bool:
        """If True, this move is any line of text that `read` takes, and `moves` are examples."""
        return False

    def read(self, text: str) -> str | None:
        """The move that a line of free text makes, or None if it forfeits."""
        return text

    @abstractmethod
    def moves(self) -> tuple[str, ...]:
        """The legal moves. There are none once the game is over."""

    @abstractmethod
    def view(self) -> str:
        """Everything that the seat to move knows, and nothing else."""

    @abstractmethod
    def scores(self) -> tuple[float, ...]:
        """What each seat has won so far."""


def zero_sum(winner: int, amount: int) -> tuple[int, int]:
    """The scores when seat `winner` takes `amount` from the other."""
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
        "Leduc poker: ante 1, one card each from two Jacks < two Queens < two Kings. Two betting "
        "rounds, with a shared card shown between them. You may check or raise; facing a raise, "
        "fold, call or raise. A raise is 2, then 4 in round two; at most two a round. A pair with "
        "the shared card wins, else the high card."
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
        raises = self.rounds[-1].count("raise")
        if raises == 0:
            return ("check", "raise")
        return ("fold", "call", "raise") if raises == 1 else ("fold", "call")

    def view(self) -> str:
        def story(moves: list[str]) -> str:
            speakers = ("you", "they") if self.seat == 0 else ("they", "you")
            told = [f"{speakers[index % 2]} {move}" for index, move in enumerate(moves)]
            return ", ".join(told) or "you open"

        text = f"Round one: {story(self.rounds[0])}."
        if len(self.rounds) > 1:
            text += f" Shared card: {self.deal[2]}. Round two: {story(self.rounds[1])}."
        return f"{text} Your card: {self.deal[self.seat]}"

    def scores(self) -> tuple[float, float]:
        if self.moves():
            return (0, 0)
        chips = 1  # the ante
        for raise_size, moves in zip((2, 4), self.rounds, strict=False):
            chips += raise_size * moves.count("raise")
        if "fold" in self.history:
            unmatched_raise = 2 if len(self.rounds) == 1 else 4
            return zero_sum(self.seat, chips - unmatched_raise)

        def strength(card: str) -> tuple[bool, int]:
            """A pair with the shared card comes first, and then the rank."""
            return card == self.deal[2], self.deck.index(card)

        first, second = strength(self.deal[0]), strength(self.deal[1])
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


class TicTacToe(InARow):
    """Three in a row. Each cell is a lane of its own."""

    rules = (
        "Tic-Tac-Toe. Players take turns to claim a free cell; three in a row, column or diagonal "
        "wins. The cells are:\nA B C\nD E F\nG H I"
    )
    reward_scale = 2
    height, line = 3, 3
    lanes = {
        name: 1 << (row + 4 * column)
        for row, names in enumerate(("ABC", "DEF", "GHI"))
        for column, name in enumerate(names)
    }

    def view(self) -> str:
        yours = " ".join(sorted(self.history[self.seat :: 2]))
        theirs = " ".join(sorted(self.history[1 - self.seat :: 2]))
        return f"Yours: {yours or 'none'}. Theirs: {theirs or 'none'}"


class ConnectFour(InARow):
    """Four in a row. Each column is a lane, which fills from the bottom."""

    rules = (
        "Connect Four. Players take turns to drop a disc into a column, A to G, that is not full; "
        "four in a row, column or diagonal wins. Your discs are x, and theirs are o."
    )
    height, line = 6, 4
    lanes = {name: 0b111111 << 7 * column for column, name in enumerate("ABCDEFG")}

    def view(self) -> str:
        mine, theirs = self.cells
        lines = [list(self.lanes)]
        for row in reversed(range(self.height)):
            cells = [1 << (row + 7 * column) for column in range(7)]
            lines.append(["x" if cell & mine else "o" if cell & theirs else "." for cell in cells])
        return "\n".join(" " + " ".join(line) for line in lines)


@dataclass
class Card:
    """A Hanabi card, and what its holder can tell from hints."""

    face: str  # a colour and a rank, such as R1
    colours: str  # the colours that it could still be
    ranks: str = "12"  # and the ranks

    def hear(self, mark: str) -> None:
        """A hint names a colour or a rank. A card that does not have it learns that too."""
        if mark.isdigit():
            self.ranks = mark if mark in self.face else self.ranks.replace(mark, "")
        else:
            self.colours = mark if mark in self.face else self.colours.replace(mark, "")


@dataclass
class Table:
    """Everything in a game of Hanabi, hidden or not."""

    hands: list[list[Card]]
    deck: list[Card]
    piles: dict[str, int]  # the top rank in each colour
    hints: int
    lives: int = 3
    discards: tuple[str, ...] = ()
    last_turns: int = 2  # counts down once the deck is empty

    def take(self, seat: int, place: int) -> str:
        """Take a card out of a hand, and draw a new last one. Returns the card's face."""
        card = self.hands[seat].pop(place)
        if self.deck:
            self.hands[seat].append(self.deck.pop(0))
        return card.face

    def play(self, face: str, most_hints: int) -> None:
        colour, rank = face[0], int(face[1])
        if rank != self.piles[colour] + 1:
            self.discards += (face,)
            self.lives -= 1
            return
        self.piles[colour] = rank
        if rank == 2:  # a finished pile wins back a hint
            self.hints = min(self.hints + 1, most_hints)


class Hanabi(Game):
    """Cooperative: a seat sees the other's cards but not its own, and points come move by move."""

    cooperative = True
    colours: ClassVar[str]
    hand: ClassVar[int]  # cards in each
    hints: ClassVar[int]  # at the start, and at most

    # A move is one token, so playing the first card is A, and discarding it is P.
    PLAY, DISCARD = "ABCDE", "PQRST"
    HINTS: ClassVar = {"red": "R", "yellow": "Y", "green": "G", "one": "1", "two": "2"}
    aliases = (
        *zip([f"discard {card}" for card in PLAY], DISCARD, strict=True),
        ("hint 1", "one"),
        ("hint 2", "two"),
    )

    def __init_subclass__(cls) -> None:
        """The deck and the rules follow from a variant's colours, hand and hints."""
        cls.deck = tuple(colour + rank for colour in cls.colours for rank in "1112")
        cls.cards_used = len(cls.deck)
        if cls.players > 2:  # multiplayer.py has its own words for that
            return
        plays, discards = " ".join(cls.PLAY[: cls.hand]), " ".join(cls.DISCARD[: cls.hand])
        hints = ", ".join(hint for hint, mark in cls.HINTS.items() if mark in cls.colours + "12")
        cls.rules = (
            f"Hanabi, a team game. Each colour ({' '.join(cls.colours)}) has three 1s and one 2. "
            "You see your partner's cards, not your own. Build each colour's pile, 1 then 2, for a "
            "point a card. A wrong card costs a life, and losing the last scores 0. Once the deck "
            "is empty, you each move once more.\n"
            f"Play a card: {plays}. Discard one: {discards}, in that order. Either draws a new "
            "last card. Spend a hint to point out all your partner's cards of a kind they hold: "
            f"{hints}. A discard or a finished pile wins back a hint; no discards at {cls.hints} "
            "hints."
        )

    @cached_property
    def table(self) -> Table:
        """The deal, with every move so far made on it."""
        cards, size = [Card(face, self.colours) for face in self.deal], self.hand
        hands = [cards[seat * size : (seat + 1) * size] for seat in range(self.players)]
        deck, piles = cards[self.players * size :], dict.fromkeys(self.colours, 0)
        table = Table(hands, deck, piles, self.hints, last_turns=self.players)
        for index, move in enumerate(self.history):
            seat = index % self.players
            if not table.deck:
                table.last_turns -= 1
            if move in self.HINTS:
                table.hints -= 1
                for card in table.hands[self.hearer(seat, move)]:
                    card.hear(self.HINTS[move])
            elif move in self.PLAY:
                table.play(table.take(seat, self.PLAY.index(move)), self.hints)
            else:
                table.discards += (table.take(seat, self.DISCARD.index(move)),)
                table.hints += 1
        return table

    def moves(self) -> tuple[str, ...]:
        table = self.table
        if table.lives == 0 or table.last_turns == 0 or min(table.piles.values()) == 2:
            return ()
        held = len(table.hands[self.seat])
        moves = list(self.PLAY[:held])
        if table.hints < self.hints:
            moves += self.DISCARD[:held]
        if table.hints > 0:  # a hint must point out at least one card
            faces = ["".join(card.face for card in hand) for hand in table.hands]
            for hint, mark in self.HINTS.items():
                if mark in faces[self.hearer(self.seat, hint)]:
                    moves.append(hint)
        return tuple(moves)

    def hearer(self, seat: int, hint: str) -> int:
        """Whom a hint from this seat is for."""
        return 1 - seat

    def known(self, card: Card) -> str:
        """What its holder knows of a card, with ? where hints have told nothing."""
        colour = "?" if card.colours == self.colours else card.colours
        rank = "?" if card.ranks == "12" else card.ranks
        return colour + rank

    def view(self) -> str:
        table = self.table
        mine, theirs = table.hands[self.seat], table.hands[1 - self.seat]
        deck = "0, last move" if table.last_turns == 1 else len(table.deck)
        piles = " ".join(f"{colour}{top}" for colour, top in table.piles.items())
        gone = " ".join(sorted(table.discards)) or "none"
        partner_holds = " ".join(card.face for card in theirs)
        partner_knows = " ".join(self.known(card) for card in theirs)
        partner_moved = f", moved {self.history[-1]}" if self.history else ""
        own = [f"{name} {self.known(card)}" for name, card in zip(self.PLAY, mine, strict=False)]
        return (
            f"Lives {table.lives}, hints {table.hints}, deck {deck}. "
            f"Piles: {piles}. Gone: {gone}.\n"
            f"Partner holds {partner_holds}, knows {partner_knows}{partner_moved}.\n"
            f"You hold {', '.join(own)}"
        )

    def scores(self) -> tuple[float, ...]:
        score = sum(self.table.piles.values()) if self.table.lives else 0
        return (score,) * self.players


class MiniHanabi(Hanabi):
    """The one that MARSHAL trains on."""

    colours, hand, hints = "RY", 3, 3


class SimpleHanabi(Hanabi):
    """A larger one, held out from training."""

    colours, hand, hints = "RYG", 5, 8


# multiplayer.py adds three games for three.
GAMES: dict[str, type[Game]] = {
    "tictactoe": TicTacToe,
    "kuhn": Kuhn,
    "mini_hanabi": MiniHanabi,
    "connect_four": ConnectFour,
    "leduc": Leduc,
    "simple_hanabi": SimpleHanabi,
}
