"""Rules against OpenSpiel, and prompts that hold what a seat knows and nothing more."""

import random
from dataclasses import replace
from itertools import permutations

import pytest

from games import GAMES, Hanabi, Kuhn, MiniHanabi, TicTacToe
from rollout import move_request
from sparring.game_tools.equilibrium import decisions
from sparring.game_tools.held_out import ConnectFour, Leduc, SimpleHanabi
from sparring.game_tools.opponents import careful_moves
from tests.kit import chat_of, prompt_room

ACTIONS = {
    Kuhn: {"check": 0, "fold": 0, "bet": 1, "call": 1},
    Leduc: {"fold": 0, "check": 1, "call": 1, "raise": 2},
    TicTacToe: {cell: index for index, cell in enumerate("ABCDEFGHI")},
    ConnectFour: {column: index for index, column in enumerate("ABCDEFG")},
    MiniHanabi: {move: index for index, move in enumerate([*"PQRABC", "red", "yellow", "one", "two"])},
    SimpleHanabi: {move: index for index, move in enumerate([*"PQRSTABCDE", "red", "yellow", "green", "one", "two"])},
}
SPIEL = {
    Kuhn: "kuhn_poker",
    Leduc: "leduc_poker",
    TicTacToe: "tic_tac_toe",
    ConnectFour: "connect_four",
    MiniHanabi: "hanabi(players=2,colors=2,ranks=2,hand_size=3,max_information_tokens=3,max_life_tokens=3)",
    SimpleHanabi: "hanabi(players=2,colors=3,ranks=2,hand_size=5,max_information_tokens=8,max_life_tokens=3)",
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
    assert state.is_terminal() or game.seat == state.current_player()
    return cards


def walk(game, state, cards, seen):
    """Compare every position from this one on. Yields each, with OpenSpiel's state."""
    cards = compare(game, state, cards)
    yield game, state
    for move in game.moves():
        child = state.child(ACTIONS[type(game)][move])
        if (key := (str(child), cards)) not in seen:
            seen.add(key)
            yield from walk(game.after(move), child, cards, seen)


def every_position(kind):
    for cards in permutations(range(len(kind.deck)), kind.cards_used):
        yield from walk(kind(tuple(kind.deck[card] for card in cards)), spiel(kind).new_initial_state(), cards, set())


@pytest.mark.parametrize("kind, positions, endings", [(Kuhn, 54, 30), (TicTacToe, 5478, 958), (Leduc, 10200, 5880)])
def test_every_position_matches_openspiel(kind, positions, endings):
    games = [game for game, _ in every_position(kind)]
    assert (len(games), sum(not game.moves() for game in games)) == (positions, endings)


@pytest.mark.parametrize("kind", [ConnectFour, MiniHanabi, SimpleHanabi])
def test_2000_seeded_games_match_openspiel(kind):
    rng, reference, outcomes = random.Random(0), spiel(kind), set()
    for index in range(2000):
        game, state = kind.new(rng), reference.new_initial_state()
        cards = compare(game, state, [2 * "RYG".index(colour) + int(rank) - 1 for colour, rank in game.deal])
        while game.moves():
            if isinstance(game, Hanabi):  # what hints have told each card is OpenSpiel's too
                known = [line.split("|")[-1] for line in str(state).splitlines() if "||" in line]
                assert known == [card.colours + card.ranks for hand in game.table.hands for card in hand]
            skilled = isinstance(game, Hanabi) and index % 2  # random play seldom finishes a pile
            move = rng.choice(careful_moves(game) if skilled else game.moves())
            game = game.after(move)
            state.apply_action(ACTIONS[kind][move])
            cards = compare(game, state, cards)
        outcomes.add(game.scores()[0])
    # Both Hanabis leave two cards in the deck, so at most four cards are ever played.
    assert outcomes == ({-1, 0, 1} if kind is ConnectFour else {0, 1, 2, 3, 4})


@pytest.mark.parametrize("kind, views", [(Kuhn, 12), (Leduc, 288)])
def test_poker_prompts_tell_apart_exactly_what_a_seat_can(kind, views):
    assert len(decisions(kind)) == views
    pairs = set()
    for deal in permutations(kind.deck, kind.cards_used):
        for game in (replace(game, deal=deal) for game in {replace(g, deal=()) for g in decisions(kind).values()}):
            shared = deal[2] if kind is Leduc and len(game.rounds) > 1 else None
            pairs.add((move_request(game), (game.history, deal[game.seat], shared)))
    assert len(pairs) == len({ask for ask, _ in pairs}) == len({known for _, known in pairs}) == views


def random_positions(kind, rng, games):
    for game in (kind.new(rng) for _ in range(games)):
        while game.moves():
            yield game
            game = game.after(rng.choice(game.moves()))


def hanabi_unseen(game):
    """Where in the deal the mover's own cards and the deck are, and which of its cards each hint pointed out."""
    hands = [list(range(game.hand)), list(range(game.hand, 2 * game.hand))]
    deck, pointed = list(range(2 * game.hand, len(game.deal))), []
    for index, move in enumerate(game.history):
        if move in game.HINTS:
            pointed.append([game.HINTS[move] in game.deal[card] for card in hands[1 - index % 2]])
        else:
            hands[index % 2].pop((game.PLAY + game.DISCARD).index(move) % 5)
            hands[index % 2] += [deck.pop(0)] if deck else []
    return hands[game.seat] + deck, pointed


@pytest.mark.parametrize("kind", [MiniHanabi, SimpleHanabi])
def test_a_hanabi_prompt_does_not_change_with_what_its_seat_cannot_see(kind):
    rng, changed = random.Random(0), 0
    for game in random_positions(kind, rng, 300):
        (unseen, pointed), deal = hanabi_unseen(game), list(game.deal)
        for place, source in zip(unseen, rng.sample(unseen, len(unseen)), strict=True):
            deal[place] = game.deal[source]
        other = replace(game, deal=tuple(deal))
        if other != game and hanabi_unseen(other)[1] == pointed:  # the same hints would have looked the same
            changed += 1
            assert move_request(other) == move_request(game)
    assert changed > 500


def test_views_as_a_person_would_write_them():
    hanabi = MiniHanabi(("R1", "Y2", "R1", "Y1", "R2", "Y1", "R1", "Y1"), ("one", "A", "C", "yellow"))
    assert hanabi.view().splitlines() == [
        "Lives 3, hints 1, deck 0, last move. Piles: R1 Y1. Gone: none.",
        "Partner holds R2 Y1 R1, knows ?2 ?1 ??, moved yellow.",
        "You hold A R?, B Y?, C Y?",
    ]
    assert ConnectFour((), tuple("DDE")).view().splitlines()[-2:] == [" . . . x . . .", " . . . o o . ."]
    assert TicTacToe((), tuple("EAC")).view() == "Yours: A. Theirs: C E"
    leduc = Leduc(("King", "Jack", "Queen"), ("raise", "call", "check"))
    assert leduc.view() == "Round one: they raise, you call. Shared card: Queen. Round two: they check. Your card: Jack"


@pytest.mark.parametrize("model", ["tiny", "tiny_qwen3", pytest.param("smollm", marks=pytest.mark.hub)])
@pytest.mark.parametrize("name", GAMES)
def test_moves_are_single_tokens_and_prompts_fit_their_room(model, name, request):
    chat = chat_of(request.getfixturevalue(model))
    room, _ = prompt_room([name], chat)
    positions = random_positions(GAMES[name], random.Random(1), 50)
    assert max(len(chat.prompt(move_request(game).messages, False)) for game in positions) <= room
