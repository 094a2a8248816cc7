"""Rules against OpenSpiel, exploitability against known values, and credit against values worked on paper."""

import random
from dataclasses import replace

import pytest

from advantage import group_relative, turn_level
from evaluation.games import evaluate, read_strategy
from games import GAMES, Game, Kuhn, TicTacToe
from opponents import deals, decisions, exploitability, kuhn_equilibrium
from rollout import Episode, ask_for_move, play
from tests.kit import policy_for, scripted
from train_marshal import MarshalFlags, assign_credit

KUHN_ACTIONS = {"check": 0, "fold": 0, "bet": 1, "call": 1}


def spiel_state(game):
    state = pytest.importorskip("pyspiel").load_game("kuhn_poker").new_initial_state()
    for action in [*map(Kuhn.deck.index, game.deal), *map(KUHN_ACTIONS.get, game.history)]:
        state.apply_action(action)
    return state


def walk(game, state, action, seen):
    """Compare every position below this one. Yields the endings."""
    assert [action(move) for move in game.moves()] == state.legal_actions()
    assert list(game.scores()) == state.returns()
    if state.is_terminal():
        yield game
    else:
        assert game.seat == state.current_player()
    for move in game.moves():
        child = state.child(action(move))
        if str(child) not in seen:
            seen.add(str(child))
            yield from walk(game.after(move), child, action, seen)


def test_all_30_kuhn_endings_match_openspiel():
    assert sum(1 for game in deals(Kuhn) for _ in walk(game, spiel_state(game), KUHN_ACTIONS.get, set())) == 30


def test_all_tictactoe_positions_match_openspiel():
    state, seen = pytest.importorskip("pyspiel").load_game("tic_tac_toe").new_initial_state(), set()
    assert len(list(walk(TicTacToe(), state, TicTacToe.cells.index, seen))) == 958
    assert len(seen) + 1 == 5478


def test_a_kuhn_prompt_shows_the_seat_s_own_card_and_not_the_other():
    assert len(decisions(Kuhn)) == 12
    for game in decisions(Kuhn).values():
        for other in (replace(deal, history=game.history) for deal in deals(Kuhn)):
            assert (ask_for_move(other) == ask_for_move(game)) == (other.deal[game.seat] == game.deal[game.seat])


def test_known_exploitabilities():
    uniform = {view: dict.fromkeys(game.moves(), 0.5) for view, game in decisions(Kuhn).items()}
    assert exploitability(Kuhn, uniform) == pytest.approx(0.4583, abs=1e-4)
    for bluff in (0, 0.1, 1 / 3):
        assert exploitability(Kuhn, kuhn_equilibrium(bluff)) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_exploitability_of_random_strategies_matches_openspiel(seed):
    pyspiel, rng, ours, theirs = pytest.importorskip("pyspiel"), random.Random(seed), {}, {}
    for view, game in decisions(Kuhn).items():
        p = rng.random()
        ours[view] = dict(zip(game.moves(), (p, 1 - p), strict=True))
        theirs[spiel_state(game).information_state_string()] = [(0, p), (1, 1 - p)]
    assert exploitability(Kuhn, ours) == pytest.approx(pyspiel.exploitability(pyspiel.load_game("kuhn_poker"), theirs))


def episodes_of(folder, name, games, replies, **options):
    episodes = [Episode(name, game, random.Random(0)) for game in games]
    return play(episodes, scripted(folder, *replies, **options))


def said(*moves):
    return [f"Move: {move}<|im_end|>" for move in moves]


def test_kuhn_credit_worked_on_paper(tiny):
    # Hand 1: Jack checks, King bets, Jack folds (-1, +1).  Hand 2: King bets, Queen calls (+2, -2).
    games = [Kuhn(("Jack", "King")), Kuhn(("King", "Queen"))]
    episodes = episodes_of(tiny, "kuhn", games, said("check", "bet", "bet", "call", "fold"), guided=False, answer=20)
    turns = assign_credit(episodes, MarshalFlags())
    # Seat 0's returns are -1, -1, 2, with mean 0. Seat 1's are 1, -2, with mean -0.5.
    assert [(t.seat, t.answer, t.reward, t.advantage) for t in turns] == [
        (0, "check", 0, -1),
        (0, "fold", -1, -1),
        (1, "bet", 1, 1.5),
        (0, "bet", 2, 2),
        (1, "call", -2, -1.5),
    ]
    assert sum(turn.weight * len(turn.samples) for turn in turns) == pytest.approx(1)


def test_an_illegal_free_move_forfeits_and_tictactoe_pays_double(tiny):
    [lost] = episodes_of(tiny, "tictactoe", [TicTacToe()], said("A", "A"), guided=False, answer=20)
    [won] = episodes_of(tiny, "tictactoe", [TicTacToe()], said(*"ADBEC"), guided=False, answer=20)
    assign_credit([lost, won], MarshalFlags())
    assert lost.forfeited_by == 1 and [turn.reward for turn in lost.turns] == [0, -10]
    assert [turn.reward for turn in won.turns] == [0, 0, 0, -2, 2]


class Pot(Game):
    """Each of four moves adds to a shared score: a game with rewards along the way."""

    rules = "Add to the pot."

    def moves(self):
        return ("A", "B") if len(self.history) < 4 else ()

    def view(self):
        return " ".join(self.history)

    def scores(self):
        return (self.history.count("A"),) * 2


def test_rewards_along_the_way_go_to_each_seat_s_latest_turn(tiny):
    [episode] = episodes_of(tiny, "pot", [Pot()], said(*"AABA"), guided=False, answer=20)
    assign_credit([episode], MarshalFlags())
    assert [turn.reward for turn in episode.turns] == [2, 1, 1, 1]  # seat 1 gets nothing for the move before its first
    assert [turn.advantage for turn in episode.turns] == [1, 0.5, -1, -0.5]


def test_flat_groups_and_seats_with_one_turn_or_none():
    assert group_relative([0.35] * 8) == [0] * 8
    assert group_relative([0.3, 0.1 + 0.2]) == [0, 0]
    assert group_relative([2.5, 0.5, 0.5, 0.5]) == pytest.approx([3**0.5] + [-(3**-0.5)] * 3)
    assert turn_level([[3.0], []], keys=[("kuhn", 0), ("kuhn", 1)]) == [[0], []]
    assert turn_level([[1], [3], [10]], keys=[("a", 0), ("a", 0), ("b", 0)]) == [[-1], [1], [0]]


def test_a_counted_strategy_approaches_the_exact_one_and_is_marked(tiny):
    policy = policy_for(tiny, temperature=2.0)
    exact = read_strategy(policy, Kuhn, 0, random.Random(0))
    assert "kuhn/exploitability_is_estimate" not in evaluate(policy, list(GAMES)[:2], 4, 0)[0]
    assert evaluate(replace(policy, think_tokens=1), ["kuhn"], 2, 0)[0]["kuhn/exploitability_is_estimate"] == 1

    class Counted:
        moves_at_once, reply = False, policy.reply

    counted = read_strategy(Counted, Kuhn, 12_000, random.Random(0))
    assert all(counted[view] == pytest.approx(exact[view], abs=0.05) for view in exact)
