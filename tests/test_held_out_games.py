"""The lab's experiment on games that a model was not trained on."""

import random

import pytest

import sparring
from games import Kuhn, TicTacToe
from lab import held_out, sweep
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
    for module in (held_out, sweep):
        monkeypatch.setattr(module, "run_all", lambda jobs, _: [job.work("cpu") for job in jobs])
    flags = f"--games kuhn --seeds 0 --steps 2 --test-games 4 --format csv --out {tmp_path}/runs"
    flags += " --advantage trajectory"
    held_out.main(flags.split())
    table = capsys.readouterr().out.splitlines()[-5:]
    header, *rows = (line.split(",") for line in table)
    assert header[1:] == ["kuhn exploitability", "leduc exploitability (held out)", "forfeits"]
    names = ["state-blind", "untrained", "kuhn", "kuhn with a fixed opponent"]
    assert [row[0] for row in rows] == names
    assert rows[0][1] == "0.333"  # always to bet and call loses a third of a chip
    for row, folder in zip(rows[2:], ["games=kuhn", "games=kuhn_opponent=expert"], strict=True):
        run = sparring.load_run(tmp_path / f"runs/{folder}-seed0")
        assert row[1] == f"{run.metrics[-1]['eval/kuhn/exploitability']:.3f}"
        assert run.flags["advantage"] == "trajectory"  # a typed flag beats the paper's

    monkeypatch.setattr(held_out, "load_as_trained", None)  # the second time, no model plays
    held_out.main(flags.split())
    assert capsys.readouterr().out.splitlines()[-5:] == table


def test_each_ablation_is_run_on_the_game_where_it_should_matter():
    settings = set(held_out.settings_for(list(held_out.COUSINS)).values())
    assert settings >= {
        ("games=tictactoe", "shared-baseline=true"),
        ("games=mini_hanabi", "advantage=trajectory"),
        ("games=kuhn", "opponent=expert"),
        ("games=tictactoe,kuhn,mini_hanabi",),
    }
