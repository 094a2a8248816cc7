"""Snapshots of a run: evaluated, played against, and set against each other in cross-play."""

import pytest

import train_marshal
from evaluation import crossplay, games, play
from tests.kit import lines
from tests.trainers import STEADY_KUHN, last_json, refusal, train, untimed

pytestmark = pytest.mark.usefixtures("lenient_judge")


def test_a_snapshot_is_the_run_as_it_then_was(kuhn_run, capsys):
    assert sorted(path.name for path in (kuhn_run / "snapshots").iterdir()) == ["0", "2"]
    logged = {
        line["step"]: line.get("eval/kuhn/exploitability")
        for line in lines(kuhn_run / "metrics.jsonl")
    }
    players = f"--model {kuhn_run}/snapshots/2 --opponents random,self"
    games.main(f"{players} --games kuhn --episodes 2 --json".split())
    found = last_json(capsys)
    assert found["kuhn/exploitability"] == pytest.approx(logged[2], abs=1e-5)
    assert logged[2] != pytest.approx(logged[3], abs=1e-5)
    assert found["kuhn/self/seat0/return"] == -found["kuhn/self/seat1/return"]
    error = refusal(train_marshal, f"--resume --out {kuhn_run}/snapshots/0".split())
    assert "is a snapshot" in error


def test_a_cell_of_the_cross_play_table_is_that_match(kuhn_run, capsys):
    crossplay.main(f"{kuhn_run} --episodes 40 --json".split())
    table = last_json(capsys)
    assert {key.split("/")[0] for key in table} == {"kuhn_0", "kuhn_2", "kuhn"}
    players = f"--model {kuhn_run} --opponents {kuhn_run}/snapshots/0"
    games.main(f"{players} --games kuhn --episodes 40 --json".split())
    assert last_json(capsys)["kuhn/kuhn_0/return"] == table["kuhn/kuhn_0/return"]
    assert len({table[f"kuhn/{column}/return"] for column in ("kuhn_0", "kuhn_2", "kuhn")}) > 1


def test_a_cycle_is_named_once_and_only_if_it_is_clear():
    wins = [("rock", "scissors"), ("scissors", "paper"), ("paper", "rock")]
    names = ("rock", "paper", "scissors")
    results = {(name, name): (0, 0.1) for name in names}
    for winner, loser in wins:
        results[winner, loser] = (1, 0.1)
        results[loser, winner] = (-1, 0.1)
    assert crossplay.cycles(results) == [("rock", "scissors", "paper")]
    assert crossplay.cycles({pair: (value, 2) for pair, (value, _) in results.items()}) == []


@pytest.mark.parametrize("rank", [2, 0], ids=["on the same base", "on its own"])
def test_training_against_a_snapshot_resumes_to_the_same_run(rank, kuhn_run, tiny, tmp_path):
    flags = f"{STEADY_KUHN} --lora-rank {rank} --opponent {kuhn_run}/snapshots/2"
    whole = train(train_marshal, tiny, tmp_path / "whole", flags)
    train(train_marshal, tiny, tmp_path / "parts", f"{flags} --steps 1")
    train_marshal.main(f"--resume --steps 2 --out {tmp_path}/parts".split())
    assert untimed(lines(tmp_path / "parts/metrics.jsonl"))[-2:] == untimed(whole)[-2:]
    assert all(
        len({t["seat"] for t in game["turns"]}) == 1
        for game in lines(tmp_path / "whole/transcripts.jsonl")
    )


def test_play_opens_the_run_s_own_game(kuhn_run, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda prompt: "check" if "check" in prompt else "fold")
    play.main(["--model", str(kuhn_run)])
    assert "The model's card" in capsys.readouterr().out
