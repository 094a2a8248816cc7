"""Baselines that know the position, against the exact gradient of Kuhn poker."""

from dataclasses import replace

import numpy as np
import pytest

from advantage import ESTIMATORS
from games import Kuhn
from lab import gradients
from train_marshal import MarshalFlags, assign_credit

pytestmark = pytest.mark.usefixtures("lenient_judge")


def expected_gradient(flags, chances):
    """Exactly, over every batch of two hands from two of the deals."""
    endings = [
        (end, p / 2)
        for deal in (("Jack", "King"), ("Jack", "Queen"))
        for end, p in gradients.hands(chances, Kuhn(deal))
    ]
    exact = np.zeros(12)
    expected = np.zeros(12)
    for ending, p in endings:
        turns = [
            replace(x, advantage=ending.scores()[x.seat]) for x in gradients.replayed(ending).turns
        ]
        exact += p * gradients.gradient(turns, chances)
        for other, q in endings:
            turns = assign_credit(
                [gradients.replayed(ending), gradients.replayed(other)], MarshalFlags(**flags)
            )
            expected += p * q * gradients.gradient(turns, chances) / 2
    return exact, expected


@pytest.mark.parametrize("baseline", ["index", "view", "deal"])
@pytest.mark.parametrize("advantage", ["turn", "trajectory"])
def test_a_baseline_that_leaves_its_own_game_out_adds_no_bias(advantage, baseline):
    chances = np.random.default_rng(0).uniform(0.1, 0.9, 12)
    exact, expected = expected_gradient({"advantage": advantage, "baseline": baseline}, chances)
    assert np.abs(exact).max() > 0.05
    assert expected == pytest.approx(exact, abs=1e-12)


def test_marshal_s_own_baseline_shrinks_the_gradient_of_a_small_batch():
    exact, expected = expected_gradient(
        {"advantage": "trajectory", "baseline": "seat"},
        np.random.default_rng(0).uniform(0.1, 0.9, 12),
    )
    assert expected == pytest.approx(exact / 2)


def test_the_more_a_baseline_knows_the_smaller_its_error():
    names = ["turn-level, by seat (MARSHAL)", "turn-level, by view", "turn-level, by deal"]
    seat, view, deal = ((x**2).sum() for x in gradients.errors(names, 128, 30, seed=0).values())
    assert seat > view > deal


def test_a_plug_in_s_estimator_may_see_the_turns(own_tables):
    ESTIMATORS["cards"] = lambda rewards, keys, turns: [
        [len(x.game.deal[x.seat]) for x in row] for row in turns
    ]
    episode = gradients.replayed(Kuhn(("Jack", "Queen"), ("bet", "call")))
    credited = assign_credit([episode], MarshalFlags(advantage="cards"))
    assert [turn.advantage for turn in credited] == [4, 5]
