"""The lab's experiment on games that a model was not trained on."""

import random

import pytest

from games import Kuhn, TicTacToe
from lab import held_out
from rollout import Episode, play
from sparring.game_tools.held_out import ConnectFour, Leduc
from sparring.game_tools.shared import WORDS, shared_view
from sparring.measures.blind import Uniform

pytestmark = pytest.mark.usefixtures("lenient_judge")


def test_shared_facts_mean_the_same_in_a_game_and_its_cousin():
    assert shared_view(TicTacToe((), tuple("ADBE"))) == " centre:E wins:C blocks:F"
    assert shared_view(ConnectFour((), tuple("CFCFCF"))) == " centre:D wins:C blocks:F"
    paired = Leduc(("King", "Jack", "Jack"), ("check", "check", "raise"))
    assert shared_view(paired) == " hand:good after:bet"
    assert shared_view(Kuhn(("Jack", "King"), ("bet",))) == " hand:good after:bet"
    for name in held_out.TESTS:
        [episode] = play([Episode.new(name, random.Random(0))], Uniform())
        facts = {fact for turn in episode.turns for fact in shared_view(turn.game).split()}
        assert facts <= set(WORDS)


def test_the_held_out_table_has_a_row_for_each_way_of_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setitem(held_out.TESTS, "leduc", ("random", ["raise", "call"]))
    flags = "--games kuhn --seeds 0 --steps 2 --test-games 4 --format csv"
    held_out.main(f"{flags} --out {tmp_path / 'runs'}".split())
    header, *rows = (line.split(",") for line in capsys.readouterr().out.splitlines()[-6:])
    assert header == ["trained on", "kuhn", "leduc (held out)", "forfeits"]
    assert [row[0] for row in rows] == [
        "state-blind",
        "untrained",
        "kuhn",
        "kuhn no turn credit",
        "kuhn one baseline",
    ]
