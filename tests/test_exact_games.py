"""What `exact = True` gives a game, and which games are refused."""

import random
from collections import Counter
from itertools import permutations

import pytest

import sparring
import train_marshal
from games import GAMES, Game, Kuhn, zero_sum
from rollout import move_request
from sparring.game_tools.equilibrium import exploitability
from sparring.game_tools.held_out import ConnectFour
from sparring.game_tools.tree import deals, decisions, is_exact
from sparring.game_tools.trial import check_game
from sparring.measures.blind import blind_nash_conv, blind_return
from sparring.measures.strategy import read_strategy
from tests.kit import policy_for
from tests.trainers import arguments, refusal, train


class Pennies(Game):
    """The second seat does not see the first one's move."""

    rules = "The first player wins if the coins match."
    exact = True

    def moves(self):
        return ("show heads", "show tails", "show") if len(self.history) < 2 else ()

    def view(self):
        return f"You are player {self.seat}."

    def scores(self):
        return (0, 0) if self.moves() else zero_sum(len(set(self.history)) - 1, 1)


def variant(parent=Pennies, **changes):
    return type("Variant", (parent,), {"exact": True, **changes})


def test_a_best_response_knows_only_what_its_view_shows():
    habit = {"show heads": 0.5, "show tails": 0.3, "show": 0.2}
    # The first seat matches half of the time, for 0. The second avoids a match 80% of the time.
    assert exploitability(Pennies, dict.fromkeys(decisions(Pennies), habit)) == pytest.approx(0.3)


def test_every_deal_is_found_with_its_chance():
    def new(cls, rng):
        dice, cards = rng.randint(1, 2) + rng.randrange(1, 3), ["a", "b"]
        rng.shuffle(cards)
        return cls((str(dice), cards[0] if dice == 3 else ""))

    chances = {game.deal: p for game, p in deals(variant(new=classmethod(new))).items()}
    assert chances == dict.fromkeys([("2", ""), ("3", "a"), ("3", "b"), ("4", "")], 0.25)
    assert [game.deal for game in deals(Kuhn)] == list(permutations(Kuhn.deck, 2))


def test_the_state_blind_baseline_of_kuhn_is_to_bet_and_call():
    # Against random play, that wins 1/2 in the first seat and 1/4 in the second. Its best response
    # folds the Jack for −1, and plays the others to a showdown for 0 and +2.
    assert blind_return(Kuhn) == pytest.approx(0.375)
    assert blind_nash_conv(Kuhn) / 2 == pytest.approx(1 / 3)


def test_moves_of_several_tokens_are_read_as_often_as_they_are_played(tiny):
    policy = policy_for(tiny, temperature=2.0)
    read = read_strategy(policy, Pennies, 1, random.Random(0))[Pennies().view()]
    turns = policy.reply([move_request(Pennies(), seed) for seed in range(600)])
    played = {move: count / 600 for move, count in Counter(x.answer for x in turns).items()}
    assert sum(read.values()) == pytest.approx(1)
    assert read == pytest.approx(played, abs=0.06)
    assert max(read.values()) > 0.45


def test_a_run_reports_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(GAMES, "pennies", Pennies)
    flags = "--games pennies --eval-games 2 --episodes 3 --steps 1"
    last = train(train_marshal, tiny, tmp_path / "run", flags)[-1]
    assert last["eval/pennies/exploitability"] > 0
    assert last["eval/pennies/exploitability_blind_baseline"] == pytest.approx(0, abs=1e-9)
    assert last["eval/pennies/random/blind_baseline"] == pytest.approx(0, abs=1e-9)
    monkeypatch.setattr("sparring.loading.rooms.MOST_SAMPLED_VIEWS", 1)
    argv = arguments(train_marshal, tiny, tmp_path / "other", f"{flags} --work-tokens 2")
    assert "has 2 views" in refusal(train_marshal, argv)


@pytest.mark.parametrize(
    "kind, words",
    [
        (variant(ConnectFour), "over 400,000 positions"),
        (variant(deck=tuple(map(str, range(52))), cards_used=4), "over 20,000 ways"),
        (variant(moves=lambda game: () if "B" in game.history else ("A", "B")), "over 200 moves"),
        (variant(scores=lambda game: (1, 1)), "needs a sum of 0"),
        (variant(new=classmethod(lambda cls, rng: cls((str(rng.random()),)))), "rng.random"),
        (variant(Kuhn, view=lambda game: "Your move."), "but other legal moves"),
        (variant(free_text=True), "free text has no list"),
    ],
)
def test_a_game_that_cannot_be_solved_is_refused(kind, words):
    with pytest.raises(sparring.UserError, match=words):
        check_game("mine", kind)


def test_a_variant_is_not_exact_unless_it_says_so():
    assert is_exact(Kuhn)
    assert not is_exact(type("Variant", (Kuhn,), {}))
