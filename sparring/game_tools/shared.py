"""The lab's view for held-out games: facts that mean the same in a game and in its larger cousin.

The lab's model has no pretraining, so a word that it never met in training means nothing to it.
These facts stand in for what a pretrained model can see for itself, such as that a move would win.
"""

from collections import Counter

from games import Game, Hanabi, Kuhn, TicTacToe, as_words
from sparring.game_tools.held_out import Leduc
from sparring.game_tools.in_a_row import InARow, as_bits
from sparring.game_tools.opponents import playable_faces, playable_odds
from sparring.system.errors import UserError

PROPERTIES = ("wins", "blocks", "centre", "sure", "likely", "unlikely", "useless", "helps")
WORDS = [f"{name}:{move}" for name in PROPERTIES for move in [*"ABCDEFGHI", *Hanabi.HINTS]]
WORDS += ["hand:good", "hand:fair", "hand:poor", "after:nothing", "after:check", "after:bet"]
WORDS += ["lives:1", "lives:2", "lives:3", "deck:full", "deck:empty"]


def in_a_row(game: InARow) -> list[str]:
    (mine, theirs), moves = game.cells, list(game.lanes)
    facts = [f"centre:{moves[len(moves) // 2]}"]
    for move in game.moves():
        free = game.lanes[move] & ~(mine | theirs)
        for name, cells in (("wins", mine), ("blocks", theirs)):
            if game.has_line(cells | (free & -free)):
                facts.append(f"{name}:{move}")
    return facts


def poker(game: Kuhn | Leduc) -> list[str]:
    rounds = game.rounds if isinstance(game, Leduc) else [list(game.history)]
    card = game.deal[game.seat]
    shared = game.deal[2:3] if len(rounds) > 1 else ()
    others = (Counter(game.deck) - Counter([card, *shared])).elements()
    own, *rest = [(x in shared, game.deck.index(x)) for x in (card, *others)]
    beaten = sum(own > other for other in rest)
    better = sum(own < other for other in rest)
    lead = (beaten - better) / len(rest)
    if lead > 0.5:
        hand = "good"
    elif lead < -0.5:
        hand = "poor"
    else:
        hand = "fair"
    last_move = rounds[-1][-1] if rounds[-1] else "nothing"
    return [f"hand:{hand}", f"after:{last_move.replace('raise', 'bet')}"]


def hanabi(game: Hanabi) -> list[str]:
    table = game.table
    facts = [f"lives:{table.lives}", "deck:full" if table.deck else "deck:empty"]
    for name, odds in zip(game.PLAY, playable_odds(game), strict=False):
        if odds == 1:
            chance = "sure"
        elif odds == 0:
            chance = "useless"
        else:
            chance = "likely" if odds >= 0.5 else "unlikely"
        facts.append(f"{chance}:{name}")
    wanted = [card for card in table.hands[1 - game.seat] if card.face in playable_faces(game)]
    news: set[str] = set()
    for card in wanted:
        news.update(mark for mark in card.face if mark not in (card.colours, card.ranks))
    return facts + [f"helps:{hint}" for hint in game.moves() if game.HINTS.get(hint) in news]


def shared_view(game: Game) -> str:
    if isinstance(game, InARow | TicTacToe):
        return as_words(in_a_row(as_bits(game)))
    if isinstance(game, Kuhn | Leduc):
        return as_words(poker(game))
    if isinstance(game, Hanabi) and game.players == 2:
        return as_words(hanabi(game))
    raise UserError("--view shared has only the paper's six games. Use --view facts.")
