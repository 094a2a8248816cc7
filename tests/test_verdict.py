"""Whether one run or model is ahead of another: paired intervals, and the verdict in words."""

import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from evaluation import games
from evaluation.verdict import verdict
from sparring.measures.intervals import difference

pytestmark = pytest.mark.usefixtures("lenient_judge")


def test_the_paired_interval_is_the_published_one():
    """Fagerland, Lydersen and Laake (2014) work this table for Bonett and Price's interval."""
    pairs = [(1, 1)] + [(0, 1)] + [(1, 0)] * 7 + [(0, 0)] * 12
    found = difference("d", *zip(*pairs, strict=True))
    assert list(found.values()) == pytest.approx([-0.286, -0.508, -0.013], abs=1e-3)


def stored(name, marks, tokens=1000, budget=8):
    rows = [
        {"id": index, "correct": mark, "tokens": 9, "way": "cascade"}
        for index, mark in enumerate(marks)
    ]
    flags = {"method": name, "think_tokens": 0, "work_tokens": budget}
    return SimpleNamespace(
        outcomes=lambda: rows, folder=Path(name), flags=flags, metrics=[{"sampled_tokens": tokens}]
    )


@pytest.mark.parametrize("problems", [20, 300])
def test_equally_good_runs_get_a_winner_in_at_most_6_pairs_of_100(problems):
    rng = random.Random(0)
    winners = 0
    for _ in range(1000):
        chances = [rng.betavariate(0.7, 0.7) for _ in range(problems)]
        runs = [stored(name, [rng.random() < chance for chance in chances]) for name in "ab"]
        winners += verdict(*runs)[1]["verdict"] != "cannot tell"
    assert winners <= 60


def test_a_lead_counts_only_at_equal_tokens():
    worse = [False] * 30 + [True] * 10
    better = [True] * 40
    said, found = verdict(stored("grpo", worse), stored("agon", better))
    assert "agon is ahead of grpo: +0.750" in said
    assert "one seed" in said
    assert found["low"] > 0.5
    said, _ = verdict(stored("agon", better), stored("grpo", worse, tokens=5000))
    assert "grpo is behind agon" in said
    for more in ({"tokens": 2000}, {"budget": 16}):
        _, found = verdict(stored("grpo", worse), stored("agon", better, **more))
        assert found["verdict"] == "cannot tell"
    said, _ = verdict(stored("a", [0, 1] * 20), stored("b", [1, 1, 0, 0] * 9 + [1] * 4))
    assert re.search(r"about\s+[\d,]+\s+test\s+problems\s+would", said)


def test_a_model_is_no_different_from_itself_on_the_same_deals(tiny, tmp_path):
    twin = shutil.copytree(tiny, tmp_path / "twin")
    found = games.evaluate_models(
        f"--model {tiny} {twin} --games kuhn --episodes 20 --device cpu".split()
    )[str(twin)]
    assert found["kuhn/random/difference"] == 0
    assert 0 < found["kuhn/random/difference_high"] < found["kuhn/random/return_ci95"]


@pytest.mark.parametrize("count, is_ahead", [(4, False), (12, True)])
def test_a_few_equal_gains_leave_doubt(monkeypatch, count, is_ahead):
    monkeypatch.setattr(games, "is_forfeit", lambda _: False)
    monkeypatch.setattr(games, "return_of", float)
    found = games.paired("game", [-1] * count, [1] * count)
    assert found["game/difference"] == 2
    assert (found["game/difference_low"] > 0) == is_ahead
