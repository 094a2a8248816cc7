"""lab.night: the two commands that train, evaluate and give a verdict in one night."""

import json
import re
from itertools import count
from types import SimpleNamespace

import pytest

import sparring
from evaluation import compare, report
from evaluation.verdict import training_tokens
from lab import night
from tests.kit import lines

pytestmark = pytest.mark.usefixtures("lenient_judge")


SMALL = "--preset cpu --dtype float32 --lora-rank 2 --answer-tokens 2 --lr 1e-2"
AGON = (
    f"{SMALL} --problems 1 --group-size 4 --eval-problems 4 --validation-problems 2 --work-tokens 3"
)
MARSHAL = (
    f"{SMALL} --games kuhn --episodes 8 --eval-games 2 --eval-every 0 --kl 0.1 --reference-every 2"
)


def test_agon_s_night_ends_with_a_verdict_and_a_report(tiny, tmp_path, pace, capsys):
    flags = f"{AGON} --data arithmetic --tiebreak 0.1 --hours 0.6"
    command = f"agon {flags} --model {tiny} --out {tmp_path}".split()
    night.main(command)
    said = capsys.readouterr().out.split("report.html\n")[-1]
    taken = pace.taken
    agon, grpo = (sparring.load_run(tmp_path / name) for name in ("agon", "grpo"))
    assert "On 4 test problems" in said
    assert max(map(len, said.splitlines())) <= 100
    assert training_tokens(grpo) == pytest.approx(training_tokens(agon), abs=20)
    assert grpo.flags["method"] == "grpo"
    assert [set(row) for row in lines(tmp_path / "agon/outcomes/0.jsonl")] == [
        {"id", "answer", "correct", "tokens", "way"}
    ] * 4
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.index("On 4 test problems") < page.index("<th>health") < page.index("<svg")
    night.main(command)
    assert pace.taken == taken
    assert capsys.readouterr().out.endswith(said)
    compare.main([str(grpo.folder), str(agon.folder), "--json"])
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    last = "eval/pass@1_equal_tokens"
    assert found["difference"] == agon.metrics[-1][last] - grpo.metrics[-1][last]
    assert found["low"] < found["difference"] < found["high"]
    report.main([str(tmp_path), "--out", str(tmp_path / "folder.html")])


def test_marshal_s_night_scores_both_models_in_the_run_s_own_mode(
    tiny, tmp_path, pace, capsys, monkeypatch
):
    monkeypatch.setattr(night, "HELD_OUT", {"connect_four": "random", "simple_hanabi": "self"})
    monkeypatch.setattr(night, "time", SimpleNamespace(monotonic=count(0, 1000).__next__))
    flags = f"{MARSHAL} --data arithmetic --reasoning-tokens 2 --hours 0.4"
    night.main(f"marshal {flags} --model {tiny} --out {tmp_path}".split())
    said = capsys.readouterr().out
    verdicts = re.findall(r"(?m)^(\S+), 4 (?:games|problems): (?:We cannot tell|the trained)", said)
    assert verdicts == ["connect_four/random", "simple_hanabi/self", "single", "debate"]
    assert "which take about" in said
    config = json.loads((tmp_path / "questions/config.json").read_text())
    assert config["evaluation"]["think_tokens"] == 0
