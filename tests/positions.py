"""Positions of the games, and OpenSpiel's states that match them."""

from itertools import permutations

import pytest

from games import Kuhn, MiniHanabi, TicTacToe
from sparring.game_tools.held_out import ConnectFour, Leduc, SimpleHanabi
from sparring.game_tools.multiplayer import Hanabi3, Kuhn3

HINTS_FOR_THREE = [
    f"{side}-{kind}"
    for kinds in (("red", "yellow", "green"), ("one", "two"))
    for side in ("left", "right")
    for kind in kinds
]
ACTIONS = {
    Kuhn: {"check": 0, "fold": 0, "bet": 1, "call": 1},
    Kuhn3: {"check": 0, "fold": 0, "bet": 1, "call": 1},
    Leduc: {"fold": 0, "check": 1, "call": 1, "raise": 2},
    TicTacToe: {cell: index for index, cell in enumerate("ABCDEFGHI")},
    ConnectFour: {column: index for index, column in enumerate("ABCDEFG")},
    MiniHanabi: {
        move: index for index, move in enumerate([*"PQRABC", "red", "yellow", "one", "two"])
    },
    SimpleHanabi: {
        move: index
        for index, move in enumerate([*"PQRSTABCDE", "red", "yellow", "green", "one", "two"])
    },
    Hanabi3: {move: index for index, move in enumerate([*"PQRABC", *HINTS_FOR_THREE])},
}
HANABI = (
    "hanabi(players={players},colors={colors},ranks=2,hand_size={hand},"
    "max_information_tokens={hints},max_life_tokens=3)"
)
SPIEL = {
    Kuhn: "kuhn_poker",
    Kuhn3: "kuhn_poker(players=3)",
    Leduc: "leduc_poker",
    TicTacToe: "tic_tac_toe",
    ConnectFour: "connect_four",
    MiniHanabi: HANABI.format(players=2, colors=2, hand=3, hints=3),
    SimpleHanabi: HANABI.format(players=2, colors=3, hand=5, hints=8),
    Hanabi3: HANABI.format(players=3, colors=3, hand=3, hints=3),
}


def spiel(kind):
    return pytest.importorskip("pyspiel").load_game(SPIEL[kind])


def compare(game, state, cards):
    """Deal what OpenSpiel asks for, then check one position. Returns the cards that are left."""
    while state.is_chance_node():
        state.apply_action(cards[0])
        cards = cards[1:]
    assert sorted(ACTIONS[type(game)][move] for move in game.moves()) == state.legal_actions()
    assert list(game.scores()) == state.returns()
    if not state.is_terminal():
        assert game.seat == state.current_player()
    return cards


def walk(game, state, cards, seen):
    """Compare every position from this one on. Yields each, with OpenSpiel's state."""
    cards = compare(game, state, cards)
    yield game, state
    for move in game.moves():
        child = state.child(ACTIONS[type(game)][move])
        key = (str(child), cards)
        if key not in seen:
            seen.add(key)
            yield from walk(game.after(move), child, cards, seen)


def every_position(kind):
    for cards in permutations(range(len(kind.deck)), kind.cards_used):
        yield from walk(
            kind(tuple(kind.deck[card] for card in cards)),
            spiel(kind).new_initial_state(),
            cards,
            set(),
        )


def random_positions(kind, rng, games):
    for game in (kind.new(rng) for _ in range(games)):
        while game.moves():
            yield game
            game = game.after(rng.choice(game.moves()))


def hanabi_unseen(game):
    """Where in the deal the mover's own cards and the deck are.

    Also gives which of the mover's cards each hint pointed out.
    """
    hands = [list(range(game.hand)), list(range(game.hand, 2 * game.hand))]
    deck = list(range(2 * game.hand, len(game.deal)))
    pointed = []
    for index, move in enumerate(game.history):
        if move in game.HINTS:
            pointed.append([game.HINTS[move] in game.deal[card] for card in hands[1 - index % 2]])
        else:
            hands[index % 2].pop((game.PLAY + game.DISCARD).index(move) % 5)
            hands[index % 2] += [deck.pop(0)] if deck else []
    return hands[game.seat] + deck, pointed
