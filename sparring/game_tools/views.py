"""The full view: prompts from which someone who has never seen a game can play it.

Each has the whole rules, the position in words or as a drawing, and the legal moves with what each
does. It is built only from what `Game.view` also shows, so it tells a seat nothing that the compact
view hides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from games import Card, ConnectFour, Game, Hanabi, Kuhn, Leduc, MiniHanabi, SimpleHanabi, TicTacToe
from sparring.answers.forms import MOVE
from sparring.game_tools.facts import facts_view
from sparring.game_tools.shared import shared_view
from sparring.system.chat import Messages
from sparring.system.errors import text_from

VIEWS = ("full", "compact", "facts", "shared")
Moves = dict[str, str]  # each legal move, and what it does


@dataclass(frozen=True)
class Description:
    rules: str
    position: Callable[[Any], tuple[str, Moves]]


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}" + ("" if count == 1 else "s")


TICTACTOE = """\
You are playing Tic-Tac-Toe against one opponent. You are X, and the opponent is O. You take \
turns to mark a free cell of a 3 by 3 board. The first to have three marks in a row, a column or \
a diagonal wins. If the board fills up first, the game is a draw. The cells are named by letters:
A B C
D E F
G H I"""


def tictactoe(game: TicTacToe) -> tuple[str, Moves]:
    yours, theirs = sorted(game.history[game.seat :: 2]), sorted(game.history[1 - game.seat :: 2])
    marks = dict.fromkeys(yours, "X") | dict.fromkeys(theirs, "O")
    board = [" ".join(marks.get(cell, cell) for cell in row) for row in ("ABC", "DEF", "GHI")]
    lines = [
        "The board, where each free cell shows its letter:",
        *board,
        f"Your cells (X): {', '.join(yours) or 'none'}.",
        f"The opponent's cells (O): {', '.join(theirs) or 'none'}.",
    ]
    places = map(" ".join, product(("top", "middle", "bottom"), ("left", "centre", "right")))
    place_of = dict(zip("ABCDEFGHI", places, strict=True)) | {"E": "centre"}
    return "\n".join(lines), {cell: f"mark the {place_of[cell]} cell" for cell in game.moves()}


CONNECT_FOUR = """\
You are playing Connect Four against one opponent. Your discs are X, and the opponent's are O. \
The board stands upright, with 6 rows and 7 columns, named A to G from the left. You take turns \
to drop a disc into a column that is not full, and it falls to the lowest empty cell. The first \
to have four discs next to each other in a row, a column or a diagonal wins. If the board fills \
up first, the game is a draw."""


def connect_four(game: ConnectFour) -> tuple[str, Moves]:
    columns: dict[str, list[str]] = {name: [] for name in game.lanes}  # each from the bottom up
    for index, name in enumerate(game.history):
        columns[name].append("X" if index % 2 == game.seat else "O")
    lines = ["The board, where a dot is an empty cell and row 1 is the bottom:"]
    for row in reversed(range(game.height)):
        cells = [discs[row] if row < len(discs) else "." for discs in columns.values()]
        lines.append(f"{row + 1} {' '.join(cells)}")
    lines.append("  " + " ".join(columns))
    rows = {name: len(columns[name]) + 1 for name in game.moves()}
    moves = {name: f"your disc lands in row {row} of column {name}" for name, row in rows.items()}
    return "\n".join(lines), moves


KUHN = """\
You are playing one hand of Kuhn poker against one opponent, and you want to win as many chips as \
you can. The deck has three cards: Jack (lowest), Queen and King (highest). Each player puts 1 \
chip in the pot and is dealt one card, which the other cannot see. The first player may check, or \
bet 1 more chip. After a check, the second player may also check or bet. A player who faces a bet \
must fold, and lose the pot, or call by paying 1 chip. After two checks or a call, the cards are \
shown and the higher one wins the pot."""


def betting(moves: tuple[str, ...] | list[str], seat: int) -> str:
    """The moves of one round, as the player in `seat` would tell them."""
    phrases = ("you {}", "the opponent {}s")
    told = [phrases[index % 2 != seat].format(move) for index, move in enumerate(moves)]
    return ", then ".join(told) or "nobody has moved yet"


def kuhn(game: Kuhn) -> tuple[str, Moves]:
    lines = [
        f"You are the {('first', 'second')[game.seat]} player. Your card is the "
        f"{game.deal[game.seat]}.",
        f"So far: {betting(game.history, game.seat)}.",
        f"The pot holds {2 + game.history.count('bet')} chips.",
    ]
    meanings = {
        "check": "pay nothing",
        "bet": "put 1 more chip in the pot",
        "fold": "give up the pot",
        "call": "pay 1 chip, and show the cards",
    }
    return "\n".join(lines), {move: meanings[move] for move in game.moves()}


LEDUC = """\
You are playing one hand of Leduc poker against one opponent, and you want to win as many chips \
as you can. The deck has six cards: two Jacks (lowest), two Queens and two Kings (highest). Each \
player puts 1 chip in the pot and is dealt one card, which the other cannot see. There are two \
rounds of betting, and the first player opens both. Between them, one shared card is turned face \
up. A player may check or raise. A player who faces a raise must fold, and lose the pot, or call, \
or raise again. A raise is 2 chips in round one and 4 in round two, and a round allows two \
raises. A round ends after two checks or a call. After round two, a player whose card has the \
rank of the shared card wins the pot. If neither has, the higher card wins, and equal cards split \
the pot."""


def leduc(game: Leduc) -> tuple[str, Moves]:
    paid = [1, 1]  # by each seat
    for size, moves in zip((2, 4), game.rounds, strict=False):
        for index, move in enumerate(moves):
            paid[index % 2] = max(paid) + (size if move == "raise" else 0)
    lines = [
        f"You are the {('first', 'second')[game.seat]} player. Your card is a "
        f"{game.deal[game.seat]}.",
        f"Round one: {betting(game.rounds[0], game.seat)}.",
    ]
    if len(game.rounds) > 1:
        lines.append(f"The shared card is a {game.deal[2]}.")
        lines.append(f"Round two: {betting(game.rounds[1], game.seat)}.")
    else:
        lines.append("The shared card is not yet turned up.")
    own, other = counted(paid[game.seat], "chip"), paid[1 - game.seat]
    lines.append(f"You have put {own} in the pot, and the opponent {other}.")
    owed, size = max(paid) - paid[game.seat], 2 * len(game.rounds)
    meanings = {
        "check": "pay nothing",
        "fold": "give up the pot",
        "call": f"pay {owed} chips to match the opponent",
        "raise": f"pay {owed + size} chips, to be {size} ahead of the opponent",
    }
    return "\n".join(lines), {move: meanings[move] for move in game.moves()}


COLOURS = {"R": "red", "Y": "yellow", "G": "green"}


def hanabi_rules(kind: type[Hanabi]) -> str:
    *others, last = (COLOURS[colour] for colour in kind.colours)
    return f"""\
You are playing Hanabi with a partner. You are a team, and share one score. The cards are \
{", ".join(others)} and {last}, and each colour has three 1s and one 2. You each hold {kind.hand} \
cards. You see your partner's cards but not your own, and your partner sees only yours. The aim \
is to build a pile of each colour: first a 1, then its 2. Each card on a pile scores a point. You \
take turns, and on your turn you do one of three things.
- Play one of your cards. If it is the next card that its colour's pile needs, it goes on the \
pile. If not, it is discarded and the team loses one of its 3 lives. Losing the last life ends \
the game with a score of 0.
- Discard one of your cards, which wins back a hint token. You cannot do this while the team has \
all {kind.hints}.
- Spend a hint token to name a colour or a number that your partner holds. Your partner learns \
which of their cards have it, and so also which do not.
After you play or discard, your later cards move up a letter and you draw a new last card, if the \
deck has one. Finishing a pile wins back a hint token. The game ends when all piles are finished, \
or once the deck is empty and you have each had one more turn."""


def card_name(face: str) -> str:
    return f"{COLOURS[face[0]]} {face[1]}"


def knowledge(card: Card) -> str:
    """What hints have told the card's holder."""
    colours = " or ".join(COLOURS[colour] for colour in card.colours)
    return f"{colours}, number {' or '.join(card.ranks)}"


def partner_s_move(game: Hanabi) -> str:
    if not game.history:
        return "You move first."
    move = game.history[-1]
    if move in game.HINTS:
        return f'Your partner has just given you the hint "{move}".'
    if move in game.PLAY:
        return f"Your partner has just played what was their card {move}."
    card = game.PLAY[game.DISCARD.index(move)]
    return f"Your partner has just discarded what was their card {card}."


def hanabi(game: Hanabi) -> tuple[str, Moves]:
    table = game.table
    mine = dict(zip(game.PLAY, table.hands[game.seat], strict=False))
    theirs = dict(zip(game.PLAY, table.hands[1 - game.seat], strict=False))
    needs = ("is empty and needs a 1", "has its 1 and needs the 2", "is finished")
    lines = [
        f"Lives: {table.lives}. Hint tokens: {table.hints} of {game.hints}. Cards in the deck: "
        f"{len(table.deck)}.",
        *(f"The {COLOURS[colour]} pile {needs[top]}." for colour, top in table.piles.items()),
        f"Discarded: {', '.join(map(card_name, sorted(table.discards))) or 'nothing'}.",
        "Your partner's cards:",
        *(
            f"- {name} is a {card_name(c.face)}. Your partner knows it is {knowledge(c)}."
            for name, c in theirs.items()
        ),
        "Your cards, as far as hints have told you:",
        *(f"- {name} is {knowledge(card)}." for name, card in mine.items()),
        partner_s_move(game),
    ]
    if not table.deck:
        which = "the last turn of the game" if table.last_turns == 1 else "your last turn"
        lines.append(f"This is {which}.")

    meanings = {name: f"play your card {name}" for name in mine}
    meanings |= {
        move: f"discard your card {name}" for move, name in zip(game.DISCARD, mine, strict=False)
    }
    for hint, mark in game.HINTS.items():
        touched = ", ".join(name for name, card in theirs.items() if mark in card.face)
        kind = f"{mark}s" if mark.isdigit() else hint
        meanings[hint] = f"hint to your partner which of their cards are {kind} ({touched})"
    return "\n".join(lines), {move: meanings[move] for move in game.moves()}


# By exact class: a subclass may have changed the rules.
DESCRIPTIONS: dict[type[Game], Description] = {
    TicTacToe: Description(TICTACTOE, tictactoe),
    ConnectFour: Description(CONNECT_FOUR, connect_four),
    Kuhn: Description(KUHN, kuhn),
    Leduc: Description(LEDUC, leduc),
    MiniHanabi: Description(hanabi_rules(MiniHanabi), hanabi),
    SimpleHanabi: Description(hanabi_rules(SimpleHanabi), hanabi),
}


def full_rules(game: Game) -> str:
    return DESCRIPTIONS[type(game)].rules if type(game) in DESCRIPTIONS else game.rules


def full_view(game: Game) -> str:
    """The position and the legal moves. A game with no description here gets its own view."""
    if type(game) not in DESCRIPTIONS:
        title = "Examples of a move" if game.free_text else "Legal moves"
        separator = "\n" if any("," in move for move in game.moves()) else ", "
        return f"{game.view()}\n\n{title}: {separator.join(game.moves())}"
    position, moves = DESCRIPTIONS[type(game)].position(game)
    listed = [f"{move}: {meaning}" for move, meaning in moves.items()]
    return "\n".join([position, "", "Legal moves:", *listed])


def wording(game: Game, view: str) -> Messages:
    """The rules and the position, in one of VIEWS."""
    if view == "full":
        legal = "one of the legal moves, exactly as it is listed"
        wanted = "your move, on one line" if game.free_text else legal
        request = f'Reason briefly. Then end your reply with "Move:" and {wanted}.'
        rules, position = f"{full_rules(game)}\n\n{request}", full_view(game)
    elif view in ("facts", "shared"):
        rules, position = game.rules, facts_view(game) if view == "facts" else shared_view(game)
    else:
        rules, position = f"{game.rules}\n{MOVE.request}", text_from(game.view)
    return ("system", rules), ("user", position)
