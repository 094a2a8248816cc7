"""The lab's view: one word for each fact, which the lab's tokenizer makes one token.

A word says both what is so and where, as `xA` does for "my mark is on cell A". So a tiny model need
not learn to read, and a prompt is a few tokens long. The facts are those of the compact view.
"""

from collections.abc import Callable
from typing import Any

from games import ConnectFour, Game, Kuhn, Leduc, MiniHanabi, SimpleHanabi, TicTacToe
from sparring.game_tools.multiplayer import Hanabi3, Kuhn3, PublicGoods
from sparring.system.errors import text_from


def tictactoe(game: TicTacToe) -> list[str]:
    """
    >>> tictactoe(TicTacToe((), ("E", "A", "C")))
    ['xA', 'oC', 'oE']
    """
    mine, theirs = sorted(game.history[game.seat :: 2]), sorted(game.history[1 - game.seat :: 2])
    return [f"x{cell}" for cell in mine] + [f"o{cell}" for cell in theirs]


def connect_four(game: ConnectFour) -> list[str]:
    facts = []
    for index, column in enumerate(game.history):
        mark = "x" if index % 2 == game.seat else "o"
        facts.append(f"{mark}{column}{game.history[: index + 1].count(column)}")
    return sorted(facts)


def kuhn(game: Kuhn | Kuhn3) -> list[str]:
    return [f"after:{','.join(game.history)}", f"hold:{game.deal[game.seat]}"]


def leduc(game: Leduc) -> list[str]:
    facts = [f"hold:{game.deal[game.seat]}", f"first:{','.join(game.rounds[0])}"]
    if len(game.rounds) > 1:
        facts += [f"shared:{game.deal[2]}", f"second:{','.join(game.rounds[1])}"]
    return facts


def hanabi(game: MiniHanabi | SimpleHanabi) -> list[str]:
    table = game.table
    deck = "last" if table.last_turns == 1 else len(table.deck)
    facts = [f"lives:{table.lives}", f"hints:{table.hints}", f"deck:{deck}"]
    facts += [f"pile:{colour}{top}" for colour, top in table.piles.items()]
    facts += [f"gone:{face}" for face in sorted(table.discards)]
    for name, card in zip(game.PLAY, table.hands[1 - game.seat], strict=False):
        facts.append(f"their{name}:{card.face}/{game.known(card)}")
    for name, card in zip(game.PLAY, table.hands[game.seat], strict=False):
        facts.append(f"my{name}:{game.known(card)}")
    return facts + [f"moved:{move}" for move in game.history[-1:]]


def hanabi3(game: Hanabi3) -> list[str]:
    table = game.table
    deck = len(table.deck) or f"last{table.last_turns}"
    facts = [f"lives:{table.lives}", f"hints:{table.hints}", f"deck:{deck}"]
    facts += [f"pile:{colour}{top}" for colour, top in table.piles.items()]
    facts += [f"gone:{face}" for face in sorted(table.discards)]
    for side, distance in game.SIDES.items():
        hand = table.hands[(game.seat + distance) % game.players]
        for name, card in zip(game.PLAY, hand, strict=False):
            facts.append(f"{side}{name}:{card.face}")
            if game.known(card) != "??":
                facts.append(f"{side}{name}/{game.known(card)}")
        facts.append(f"{side}:{game.last_move(side)}")
    for name, card in zip(game.PLAY, table.hands[game.seat], strict=False):
        facts.append(f"my{name}:{game.known(card)}")
    return facts


def public_goods(game: PublicGoods) -> list[str]:
    facts = []
    for number, moves in enumerate(game.public):
        for index, move in enumerate(moves):
            who = ("me", "left", "right")[(index - game.seat) % game.players]
            facts.append(f"{len(game.rounds) - 1 - number}ago:{who}:{move}")
    return [*facts, f"seat:{game.seat}", f"round:{len(game.rounds)}"]


# By exact class: a subclass may have changed the rules.
FACTS: dict[type[Game], Callable[[Any], list[str]]] = {
    TicTacToe: tictactoe,
    ConnectFour: connect_four,
    Kuhn: kuhn,
    Leduc: leduc,
    MiniHanabi: hanabi,
    SimpleHanabi: hanabi,
    Kuhn3: kuhn,
    Hanabi3: hanabi3,
    PublicGoods: public_goods,
}


def facts_view(game: Game) -> str:
    """A game with no facts here gets those of its own method `facts`, or else its view."""
    if type(game) not in FACTS:
        return text_from(getattr(game, "facts", game.view))
    return "".join(f" {fact}" for fact in FACTS[type(game)](game))
