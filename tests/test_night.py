"""The verdict on two runs, and the two commands for a night."""

import json
import random
import re
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import sparring
from evaluation import compare, games, report
from evaluation.verdict import training_tokens, verdict
from lab import night
from problems import Problem
from reply import Turn
from sparring.measures.intervals import difference
from tests.kit import lines
from tests.test_trainers import lenient_judge, refusal, train  # noqa: F401
from verifier import Judge

SMALL = "--preset cpu --dtype float32 --lora-rank 2 --answer-tokens 2 --lr 1e-2"
AGON = f"{SMALL} --problems 1 --group-size 4 --eval-problems 4 --validation-problems 2 --work-tokens 3"
MARSHAL = f"{SMALL} --games kuhn --episodes 8 --eval-games 2 --eval-every 0 --kl 0.1 --reference-every 2"


def test_the_paired_interval_is_the_published_one():
    """Fagerland, Lydersen and Laake (2014) work this table through for Bonett and Price's interval."""
    pairs = [(1, 1)] + [(0, 1)] + [(1, 0)] * 7 + [(0, 0)] * 12
    found = difference("d", *zip(*pairs, strict=True))
    assert list(found.values()) == pytest.approx([-0.286, -0.508, -0.013], abs=1e-3)


def stored(name, marks, tokens=1000, budget=8):
    rows = [{"id": index, "correct": mark, "tokens": 9, "way": "cascade"} for index, mark in enumerate(marks)]
    flags = {"method": name, "think_tokens": 0, "work_tokens": budget}
    return SimpleNamespace(outcomes=lambda: rows, folder=Path(name), flags=flags, metrics=[{"sampled_tokens": tokens}])


@pytest.mark.parametrize("problems", [20, 300])
def test_equally_good_runs_get_a_winner_in_at_most_6_pairs_of_100(problems):
    rng, winners = random.Random(0), 0
    for _ in range(1000):
        chances = [rng.betavariate(0.7, 0.7) for _ in range(problems)]
        runs = [stored(name, [rng.random() < chance for chance in chances]) for name in "ab"]
        winners += verdict(*runs)[1]["verdict"] != "cannot tell"
    assert winners <= 60


def test_a_lead_counts_only_at_equal_tokens():
    worse, better = [False] * 30 + [True] * 10, [True] * 40
    said, found = verdict(stored("grpo", worse), stored("agon", better))
    assert "agon is ahead of grpo: +0.750" in said and "one seed" in said and found["low"] > 0.5
    assert "grpo is behind agon" in verdict(stored("agon", better), stored("grpo", worse, tokens=5000))[0]
    for more in ({"tokens": 2000}, {"budget": 16}):
        assert verdict(stored("grpo", worse), stored("agon", better, **more))[1]["verdict"] == "cannot tell"
    assert re.search(
        r"about\s+[\d,]+\s+test\s+problems\s+would",
        verdict(stored("a", [0, 1] * 20), stored("b", [1, 1, 0, 0] * 9 + [1] * 4))[0],
    )


def test_agon_s_night_ends_with_a_verdict_and_a_report(tiny, tmp_path, pace, capsys):
    command = f"agon {AGON} --model {tiny} --data arithmetic --tiebreak 0.1 --hours 0.6 --out {tmp_path}".split()
    night.main(command)
    said, taken = capsys.readouterr().out.split("report.html\n")[-1], pace.taken
    agon, grpo = (sparring.load_run(tmp_path / name) for name in ("agon", "grpo"))
    assert "On 4 test problems" in said and max(map(len, said.splitlines())) <= 100
    assert training_tokens(grpo) == pytest.approx(training_tokens(agon), abs=20) and grpo.flags["method"] == "grpo"
    assert [set(row) for row in lines(tmp_path / "agon/outcomes/0.jsonl")] == [
        {"id", "answer", "correct", "tokens", "way"}
    ] * 4
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.index("On 4 test problems") < page.index("<th>health") < page.index("<svg")
    night.main(command)
    assert pace.taken == taken and capsys.readouterr().out.endswith(said)
    compare.main([str(grpo.folder), str(agon.folder), "--json"])
    found, last = json.loads(capsys.readouterr().out.splitlines()[-1]), "eval/pass@1_equal_tokens"
    assert found["low"] < found["difference"] == agon.metrics[-1][last] - grpo.metrics[-1][last] < found["high"]
    report.main([str(tmp_path), "--out", str(tmp_path / "folder.html")])


def test_marshal_s_night_scores_both_models_in_the_run_s_own_mode(tiny, tmp_path, pace, capsys, monkeypatch):
    monkeypatch.setattr(night, "HELD_OUT", {"connect_four": "random", "simple_hanabi": "self"})
    monkeypatch.setattr(night, "time", SimpleNamespace(monotonic=count(0, 1000).__next__))
    night.main(
        f"marshal {MARSHAL} --model {tiny} --data arithmetic --reasoning-tokens 2 --hours 0.4 --out {tmp_path}".split()
    )
    said = capsys.readouterr().out
    verdicts = re.findall(r"(?m)^(\S+), 4 (?:games|problems): (?:We cannot tell|the trained)", said)
    assert verdicts == ["connect_four/random", "simple_hanabi/self", "single", "debate"] and "which take about" in said
    assert json.loads((tmp_path / "questions/config.json").read_text())["evaluation"]["think_tokens"] == 0


def test_a_model_is_no_different_from_itself_on_the_same_deals(tiny, tmp_path):
    twin = shutil.copytree(tiny, tmp_path / "twin")
    found = games.evaluate_models(f"--model {tiny} {twin} --games kuhn --episodes 20 --device cpu".split())[str(twin)]
    assert (
        found["kuhn/random/return_ci95"] > found["kuhn/random/difference_high"] > 0 == found["kuhn/random/difference"]
    )


@pytest.mark.parametrize("count, is_ahead", [(4, False), (12, True)])
def test_a_few_equal_gains_leave_doubt(monkeypatch, count, is_ahead):
    monkeypatch.setattr(games, "is_forfeit", lambda _: False)
    monkeypatch.setattr(games, "return_of", float)
    found = games.paired("game", [-1] * count, [1] * count)
    assert found["game/difference"] == 2 and (found["game/difference_low"] > 0) == is_ahead


def test_a_grader_may_ask_for_the_whole_reply():
    problem, heard = Problem("Q", "7"), []
    judge = Judge([], grade=lambda problem, answer, reply: heard.append(reply) or 1)
    judge.of_turns(
        [problem] * 2, [Turn((), thought="secret", rationale=text, answer="7") for text in ("3 + 4", r"So \boxed{7}")]
    )
    assert heard == ["3 + 4\nThe result is \\boxed{7}", r"So \boxed{7}"]
