"""The lab's model and view, sweeps, and the table of many runs."""

import csv
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import sparring
import train_marshal
from evaluation import compare
from evaluation.tables import as_latex, as_markdown
from games import GAMES
from lab import sweep, warm_start
from problems import Problem, Split
from reply import Turn
from rival import METHODS, withhold
from rollout import move_request
from sparring.data.puzzles import PUZZLES, WORK_TOKENS, shifted
from sparring.loading.lab_model import games_model, puzzles_model
from sparring.loading.weights import load_model
from sparring.measures.cascade import evaluate
from sparring.measures.intervals import student_margin
from sparring.system.chat import Chat
from tests.kit import CPU, at, edit_config, learner_for, lines, policy_for, question, scripted
from tests.test_games import random_positions
from tests.test_trainers import contents, refusal
from verifier import Judge


@pytest.fixture(scope="module", autouse=True)
def lab(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        patch.setattr(constants, "HF_HOME", str(home))
        patch.setenv("HF_HOME", str(home))
        yield home / games_model("lab")


def test_the_lab_model_is_an_ordinary_folder_that_is_kept(lab):
    before = (lab / "model.safetensors").stat().st_mtime_ns
    assert games_model("lab") == str(lab) and (lab / "model.safetensors").stat().st_mtime_ns == before
    model = AutoModelForCausalLM.from_pretrained(lab)
    assert model.config.model_type == "qwen3" and 100_000 < model.num_parameters() < 200_000


@pytest.mark.parametrize("name", GAMES)
def test_the_facts_are_those_of_the_compact_view_at_one_token_each(name, lab):
    chat, games = Chat(lab), list(random_positions(GAMES[name], random.Random(5), 100))
    pairs = {(game.view(), game.facts()) for game in games}
    assert len(pairs) == len(dict(pairs)) == len({facts for _, facts in pairs})
    exact = [
        len(chat.prompt(move_request(g, view="facts").messages, False)) == 1 + len(g.facts().split()) for g in games
    ]
    assert sum(exact) > 0.98 * len(games)


def test_the_lab_learns_tictactoe_in_seconds(tmp_path):
    run = sparring.train("marshal", preset="lab", steps=60, episodes=64, uniform_kl=0.1, eval_games=400, out=tmp_path)
    before, after = (run.metrics[index]["eval/tictactoe/random/return"] for index in (0, -1))
    assert abs(before) < 0.2 and after > 0.35


def test_the_puzzles_answers_are_right_and_cannot_be_guessed():
    for name, puzzle in PUZZLES.items():
        problems = puzzle.problems()
        assert max(Counter(p.answer for p in problems).values()) < 0.12 * len(problems)
        for problem in problems if name in ("chain", "digit") else ():
            assert str(sum(map(int, problem.question.split("+"))))[-1] == problem.answer
    places = Counter()
    for problem in PUZZLES["search"].problems():
        start, goal, *shifts = problem.question.split()
        [place] = [i for i, shift in enumerate(shifts) if shifted(start[-1], int(shift)) == goal[-1]]
        assert shifts[place] == f"+{problem.answer}"
        places[place] += 1
    assert len(places) == 8 and max(places.values()) < 0.15 * places.total()


@pytest.mark.parametrize("name, helps", [("search", True), ("chain", True), ("digit", False)])
def test_a_teacher_gains_from_the_true_draft_only_where_it_should(name, helps):
    puzzle, rng = PUZZLES[name], random.Random(0)
    problems = puzzle.problems()
    written = [warm_start.taught(puzzle, problem, "", rng)[:WORK_TOKENS] for problem in problems]
    turns = [Turn((), rationale=" ".join(words), answer=warm_start.answer_of(words)) for words in written]
    drafts = [withhold(turn, problem).split() for turn, problem in zip(turns, problems, strict=True)]

    def accuracy(shift):
        replies = [puzzle.teacher(p.question.split(), drafts[i - shift], rng) for i, p in enumerate(problems)]
        return fmean(warm_start.answer_of(r[:WORK_TOKENS]) == p.answer for r, p in zip(replies, problems, strict=True))

    assert (accuracy(0) > accuracy(1) + 0.025) == helps


def test_the_puzzles_model_comes_trained_and_returns_if_the_cache_is_emptied(tmp_path):
    flags = {"preset": "lab", "data": "lab-digit", "problems": 2, "eval_problems": 60, "validation_problems": 4}
    run = sparring.train("agon", out=tmp_path, steps=0, **flags)
    assert run.metrics[0]["eval/pass@1"] > 0.5  # a guess gets 0.1
    shutil.rmtree(puzzles_model("lab"))
    assert sparring.train("agon", out=tmp_path, resume=True, steps=1).is_finished


def test_the_warm_start_teaches_the_replies_that_guided_decoding_records(tmp_path, monkeypatch):
    monkeypatch.setattr(warm_start, "STEPS", 120)
    monkeypatch.setattr(warm_start, "BATCH", 8)
    monkeypatch.setattr(warm_start, "LR", 1e-2)
    flags = {"preset": "lab", "steps": 1, "problems": 2, "eval_problems": 40, "validation_problems": 4}
    warm_start.main(["--out", str(tmp_path / "model")])
    run = sparring.train("agon", model=tmp_path / "model", out=tmp_path / "run", **flags)
    assert run.metrics[1]["logprob_gap"] < 1e-4
    assert fmean((duel["draft"]["answer"] or "").isdigit() for duel in run.transcripts) > 0.6  # random weights: none

    chat, rng = Chat(Path(run.flags["model"])), random.Random(0)
    model = load_model(Path(run.flags["model"]), CPU, torch.float32)
    for puzzle in PUZZLES.values():
        problem = puzzle.new(rng)
        [turn] = warm_start.demonstrations(model, chat, puzzle, [problem], rng)
        rationale, _, answer = chat.decode(turn.reply).partition("\nThe result is \\boxed{")
        assert chat.decode([id_ for id_ in turn.prompt if id_ >= 0]).endswith(f" {problem.question} reply:")
        assert len(turn.reply) == len(rationale.split()) + 3 and answer == warm_start.answer_of(rationale.split()) + "}"


def test_a_method_that_reads_no_draft_is_given_the_cascade_s_tokens(tiny):
    right, wrong, cut_off = r"\boxed{7}<|im_end|>", r"\boxed{0}<|im_end|>", ["x" * 12, "0}"]
    long_and_right = "x" * 12 + right
    # In order: validation's two samples; the test's first and second; twice the length for each.
    texts = [right, right, *cut_off, wrong, right, right, long_and_right, long_and_right, wrong]
    policy, problem = scripted(tiny, *texts, work=12), Problem("What is 3 + 4?", "7")
    found, rows = evaluate(
        policy, policy, METHODS["grpo"], Judge([]), Split([problem], [problem], [problem] * 2), 0, False, True
    )
    assert (found["pass@1_equal_tokens"], rows[0]["way"]) == (0.5, "two_samples")  # as validation chose
    assert (found["draft_pass@1"], found["pass@1_two_samples"], found["pass@1_twice_the_length"]) == (0, 0.5, 1)


def test_the_uniform_kl_decays_over_the_run(tiny):
    policy = policy_for(tiny)
    learner = learner_for(policy, uniform_kl=0.2, uniform_kl_decay=0.01, lr=1e-12)
    [turn] = policy.reply([question("q", moves=("A", "B"))])
    turn.weight = 1
    halfway, last = (learner.update([turn], at(step, 4))["loss"] for step in (2, 4))
    assert halfway == pytest.approx(10 * last, rel=1e-3) and learner.uniform_kl == pytest.approx(0.002)


QUICK = "marshal --baseline seat --preset lab --games kuhn --episodes 8 --eval-games 2 --jobs 2"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    sweep.main(f"{QUICK} --steps 2 --seeds 0 1 --ablate shared-baseline=true --out {out}".split())
    return out


def test_a_sweep_runs_every_setting_and_seed_once(swept, monkeypatch, capsys):
    flags = [sparring.load_run(path).config["flags"] for path in swept.iterdir() if path.is_dir()]
    assert sorted((f["shared_baseline"], f["seed"]) for f in flags) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    before = contents(swept)
    monkeypatch.setattr(sweep, "launch", None)
    sweep.main(f"{QUICK} --steps 2 --seeds 0 1 --ablate shared-baseline=true --out {swept}".split())
    assert contents(swept) == before and "4 are done" in capsys.readouterr().out


def test_a_stopped_sweep_saves_its_runs(tmp_path):
    argv, log = f"{QUICK} --seeds 0 --out {tmp_path}".split(), tmp_path / "base-seed0/metrics.jsonl"
    root = Path(sparring.__file__).parents[1]
    with subprocess.Popen([sys.executable, "-m", "lab.sweep", *argv, "--steps", "99999"], cwd=root) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
    reached, _ = sparring.load_run(log.parent).saved_steps
    train_marshal.main(["--resume", "--out", str(log.parent), "--steps", str(reached + 1)])
    assert reached >= 2 and [line["step"] for line in lines(log)] == [*range(reached + 2), reached + 1]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--grid lr=1e-3 lr=-1", "--lr must be above 0"),
        ("--grid speed=9", "cannot vary 'speed=9'"),
        ("--ablate shared-baseline=maybe", "true or"),
        ("--shared-baseline --ablate shared-baseline=false", "on in every run"),
        ("--seed 3", "Use --seeds"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(flags, message, tmp_path):
    assert message in refusal(sweep, f"{QUICK} --out {tmp_path / 'out'} {flags}".split())
    assert not (tmp_path / "out").exists()


def test_gpus_and_cores_are_shared_out(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    assert sweep.workers_for("cuda", 0, jobs=9) == [("cuda:0", 4), ("cuda:1", 4)]
    assert sweep.workers_for("cpu", 0, jobs=2) == [("cpu", 4)] * 2 and len(sweep.workers_for("cpu", 0, jobs=9)) == 8


@pytest.fixture
def scored(swept, tmp_path):
    """The sweep, with final scores of 1 and 3 for its base, and 2 and 6 for its ablation."""
    out = shutil.copytree(swept, tmp_path / "copy")
    for folder, score in zip(sorted(path for path in out.iterdir() if path.is_dir()), (1, 3, 2, 6), strict=True):
        log = [{"step": 1, "sampled_tokens": 30}, {"step": 2, "sampled_tokens": 20}, {"step": 2, "eval/pass@1": score}]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log))
    return out


def table_of(capsys, *argv):
    capsys.readouterr()
    compare.main([*map(str, argv), "--format", "csv"])
    return list(csv.reader(capsys.readouterr().out.splitlines()))[1:]


def test_means_intervals_and_paired_differences_worked_on_paper(scored, capsys):
    # With two seeds, the margin is 12.706 times half of the gap between them.
    assert table_of(capsys, scored) == [
        ["base", "2", "2.000", "12.706", "", "", "50"],
        ["shared-baseline", "2", "4.000", "25.412", "+2.000", "12.706", "50"],
    ]
    assert table_of(capsys, scored, "--baseline", scored / "shared-baseline=true-seed1")[1][4] == "-2.000"
    assert student_margin([0, 2] * 15) == pytest.approx(2.045 / 29**0.5, abs=1e-3)  # t's table, for 29 degrees


def test_a_repeated_seed_other_code_and_an_unfinished_run_are_not_pooled(scored, capsys):
    first, second = scored / "base-seed0", scored / "base-seed1"
    again = shutil.copytree(first, scored / "again")
    assert [row[1] for row in table_of(capsys, first, second, again, first)] == ["2", "1"]
    edit_config(second, history=[{"first_step": 1, "steps": 2, "code": "another"}])
    assert [row[:2] for row in table_of(capsys, first, second)] == [["base", "1"], ["(other code)", "1"]]
    (second / "metrics.jsonl").write_text('{"step": 1}\n')
    assert len(table_of(capsys, first, second)) == 1


def test_names_stay_text_in_each_format():
    rows = [["setting", "x"], ["--data a_b|50%.csv", "1 ± 2"]]
    assert r"-{}-data a\_b\textbar{}50\%.csv & 1 $\pm$ 2 \\" in as_latex(rows) and r"a_b\|50%" in as_markdown(rows)


@pytest.mark.parametrize("suffix, start", [(".svg", b"<?xml"), (".pdf", b"%PDF")])
def test_a_plot_is_drawn_and_never_overwrites(swept, tmp_path, suffix, start):
    pytest.importorskip("matplotlib")
    argv = [str(swept), "--plot", str(tmp_path / f"plot{suffix}")]
    compare.main(argv)
    assert (tmp_path / f"plot{suffix}").read_bytes().startswith(start)
    (tmp_path / f"plot{suffix}").write_text("mine")
    assert "Choose another name" in refusal(compare, argv)
