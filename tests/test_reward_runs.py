"""A run with reward functions, through every command that takes a run."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean

import pytest

import sparring
import train_agon
from evaluation import compare, export, reasoning, report
from evaluation.verdict import ScoredExam, Side
from lab import sweep
from problems import TASKS, DataFlags, Problem, Task
from rival import prompt
from sparring.data.tasks import find_task
from sparring.run import reward_files
from sparring.run.data import Past, seen_by, split_data, task_of
from sparring.run.seen import unseen
from tests.kit import lines
from tests.trainers import arguments, last_json, refusal, resume, saved_step, train, untimed

REWARDS = """
from pathlib import Path

Path(__file__).with_name("was_run").touch()

def digits(completions, digit, **others):
    return [7 * x[0]["content"].count(d) - 20 for x, d in zip(completions, digit)]

def odd(completion_ids, number, **others):
    return [None if n % 3 == 0 else sum(i % 2 for i in x) for x, n in zip(completion_ids, number)]

def flat(completions):
    return [1] * len(completions)

def fragile(completions, digit, trainer_state):
    assert trainer_state.global_step < 1 or Path(__file__).with_name("is_mended").exists()
    return digits(completions, digit)
"""
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "rewards.py").write_text(REWARDS)
    with open(folder / "prompts.jsonl", "w") as file:
        for n in range(30):
            chat = [SYSTEM, {"role": "user", "content": f"Say {n}."}]
            file.write(json.dumps({"prompt": chat, "digit": str(n % 3), "number": n}) + "\n")
    return folder


def named(folder, *functions):
    return " ".join(f"--reward {folder}/rewards.py:{function}" for function in functions)


def task(folder, *functions):
    return f"--data {folder}/prompts.jsonl {named(folder, *functions)} --eval-problems 6"


@pytest.fixture(scope="module")
def run(folder, tiny):
    train(train_agon, tiny, folder / "run", task(folder, "digits", "odd"))
    return folder / "run"


def test_each_function_is_logged_and_no_reply_is_called_right(run):
    first, step, _, last = lines(run / "metrics.jsonl")
    assert step["rewards/digits"] < -1
    assert step["a/grad_norm"] > 0
    assert not [key for key in (*first, *step, *last) if "pass@" in key or "constant" in key]
    for line in lines(run / "transcripts.jsonl"):
        turn = line["challenge"]
        assert turn["correct"] == turn["rewards/digits"] + turn.get("rewards/odd", 0)
        assert line["shown"]
        assert line["draft"]["working"].strip().endswith(line["shown"])
    scores = [line["score"] for line in lines(run / "outcomes/2.jsonl")]
    assert last["eval/score_equal_tokens"] == pytest.approx(fmean(scores))
    assert last["eval/score_low"] < last["eval/score"] < last["eval/score_high"]


def test_opening_a_run_never_runs_its_file(run, folder, tmp_path, capsys):
    (folder / "was_run").unlink(missing_ok=True)
    (folder / "rewards.py").write_text(REWARDS + "# another text, which no process has run\n")
    opened = sparring.load_run(run)
    assert "boxed" not in opened.ask("Say 4.")
    report.main([str(run), "--out", str(tmp_path / "report.html")])
    compare.main([str(run)])
    export.main([str(run), "--adapter", "a", "--out", str(tmp_path / "model")])
    capsys.readouterr()
    reasoning.main(["--model", str(run), "--question", "Say 4."])
    assert "== what the challenger read" in capsys.readouterr().out
    asked = named(folder, "digits", "odd")
    assert asked in refusal(train_agon, ["--resume", "--out", str(run)])
    assert asked in refusal(reasoning, ["--model", str(run), "--data", f"{folder}/prompts.jsonl"])
    assert not (folder / "was_run").exists()

    card = (tmp_path / "model/README.md").read_text()
    assert "digits, odd" in card
    assert "Be brief." in card
    assert "| score |" in card
    assert str(folder) not in card
    assert "boxed" not in card


def test_the_evaluation_command_gives_the_mean_score_of_unseen_prompts(
    run, folder, tiny, tmp_path, capsys
):
    flags = f"--model {tiny} {run} --data {folder}/prompts.jsonl {named(folder, 'odd')} --json"
    reasoning.main(f"{flags} --team single cascade moa --samples 2 --out {tmp_path}".split())
    figures, records = last_json(capsys), lines(tmp_path / "transcripts.jsonl")
    own = [x["score"] for x in records if (x["model"], x["team"]) == (str(run), "cascade")]
    assert len(own) == 2 * 6
    assert figures["cascade/prompts/unscored"] == own.count(None) > 0
    assert figures["cascade/prompts/score"] == pytest.approx(fmean(x for x in own if x is not None))
    assert figures["cascade/prompts/difference_low"] < figures["cascade/prompts/difference_high"]
    assert "Use single" in refusal(reasoning, f"{flags} --team debate".split())
    other = f"{flags} {named(folder, 'flat')} --out {tmp_path}"
    assert "other --reward" in refusal(reasoning, other.split())


def test_a_later_fault_stops_the_run_and_loses_nothing(folder, tiny, tmp_path):
    whole = train(train_agon, tiny, tmp_path / "whole", task(folder, "digits"))
    out = tmp_path / "run"
    said = refusal(train_agon, arguments(train_agon, tiny, out, task(folder, "fragile")))
    assert "the reward function fragile raised AssertionError" in said
    assert saved_step(out) == 1
    moved = shutil.copytree(folder, tmp_path / "moved", ignore=shutil.ignore_patterns("run"))
    (moved / "is_mended").touch()
    resume(train_agon, out, *named(moved, "fragile").split())
    text = (out / "metrics.jsonl").read_text().replace("fragile", "digits")
    assert untimed(map(json.loads, text.splitlines())) == untimed(whole)


def test_the_pilot_judges_by_the_spread_of_the_scores(folder, tiny, tmp_path, capsys):
    def pilot(*functions):
        flags = f"{task(folder, *functions)} --pilot --problems 4"
        train_agon.main(arguments(train_agon, tiny, tmp_path / "run", flags))

    pilot("digits", "odd")
    assert "This looks healthy" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="3"):
        pilot("flat")
    said = capsys.readouterr().out
    assert "1 on average, from 1 to 1" in said
    assert "equal scores give no gradient" in said
    assert "accuracy" not in said
    assert "larger --model" not in said


def test_screening_keeps_the_prompts_whose_scores_differ(folder, tiny, tmp_path):
    train(train_agon, tiny, tmp_path / "run", f"{task(folder, 'odd')} --screen 12 --steps 4")
    asked = {line["question"] for line in lines(tmp_path / "run/transcripts.jsonl")}
    assert all(int(question[4:-1]) % 3 for question in asked)
    train(train_agon, tiny, tmp_path / "other", f"{task(folder, 'digits')} --screen 4 --steps 0")
    assert len(list(tmp_path.glob("screening-*.jsonl"))) == 2


def test_a_sweep_gets_a_verdict_on_the_mean_score_unless_the_function_changed(
    folder, tiny, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sweep, "run_all", lambda jobs, _: [job.work("cpu") for job in jobs])
    shared = arguments(train_agon, tiny, tmp_path / "sweep", f"{task(folder, 'odd')} --steps 1")
    for _ in range(2):
        sweep.main(["agon", *shared, "--seeds", "0", "1", "--ablate", "method=grpo"])
    assert "of which 4 are done" in capsys.readouterr().out
    compare.main([str(tmp_path / "sweep"), "--json"])
    *table, last = capsys.readouterr().out.splitlines()
    assert "mean score" in table[0]

    def mean_of(name):
        runs = [sparring.load_run(path) for path in tmp_path.glob(f"sweep/{name}-seed?")]
        return fmean(run.metrics[-1]["eval/score_equal_tokens"] for run in runs)

    assert json.loads(last)["difference"] == pytest.approx(mean_of("method=grpo") - mean_of("base"))
    compare.main([str(tmp_path / "sweep"), "--format", "csv"])
    assert f"{mean_of('base'):.3f}" in capsys.readouterr().out

    (tmp_path / "rewards.py").write_text(REWARDS.replace("i % 2", "i % 2 + 9"))
    edited = f"--data {folder}/prompts.jsonl {named(tmp_path, 'odd')} --eval-problems 6 --steps 1"
    train(train_agon, tiny, tmp_path / "edited", edited)
    compare.main([str(tmp_path / "sweep/base-seed0"), str(tmp_path / "edited"), "--json"])
    assert "Other code graded them" in last_json(capsys)["words"]


def test_a_verdict_on_scores_does_not_depend_on_their_scale():
    def gap(scale, shift):
        def side(*seeds):
            return Side("", [{n: scale * x + shift for n, x in enumerate(own)} for own in seeds])

        a, b = side([0, 1, 3, 2], [1, 1, 2, 2]), side([2, 1, 5, 4], [2, 3, 4, 3])
        return [x / scale for x in ScoredExam(range(4)).gap(a, b)]

    assert gap(1, 0)[0] == 1.5
    assert gap(0.001, 0) == pytest.approx(gap(1, 0))
    assert gap(50, -300) == pytest.approx(gap(1, 0))


@pytest.mark.usefixtures("own_tables")
def test_python_passes_the_functions_themselves_and_a_task_may_withhold(tiny, tmp_path):
    def lengths(completions, answer):
        return [len(text) + int(gold) for text, gold in zip(completions, answer, strict=True)]

    problems = [Problem(f"Say {n}.", str(n)) for n in range(9)]
    TASKS["mine"] = Task(lambda: problems, withhold=lambda problem, text, _: text[:2])
    sizes = {"problems": 1, "group_size": 2, "eval_problems": 2, "validation_problems": 2}
    flags = sizes | {"preset": "cpu", "model": tiny, "data": "mine", "out": tmp_path / "run"}
    sparring.train("agon", reward=lengths, steps=1, **flags)
    run = sparring.train("agon", reward=[lengths], steps=2, resume=True, **flags)
    assert run.step_metrics[1]["rewards/lengths"] > 0
    assert all(line["shown"] == line["draft"]["working"][:2] for line in run.transcripts)
    assert not run.config["instruction"]


@pytest.mark.parametrize("flag", ["--tiebreak 1", "--answer-share 0.5", "--answer-column digit"])
def test_a_flag_that_needs_a_gold_answer_is_refused(flag, folder, tiny, tmp_path):
    argv = arguments(train_agon, tiny, tmp_path / "run", f"{task(folder, 'odd')} {flag}")
    assert flag.split()[0] in refusal(train_agon, argv)


def test_prompts_with_no_reward_are_told_of_it(folder, tiny, tmp_path):
    assert "--reward" in refusal(train_agon, arguments(train_agon, tiny, tmp_path, task(folder)))


def test_a_mended_function_s_scores_are_never_set_beside_the_old_one_s(
    folder, tiny, tmp_path, capsys
):
    out = tmp_path / "run"
    refusal(train_agon, arguments(train_agon, tiny, out, task(folder, "fragile")))
    assert sparring.load_run(out).outcomes(0)
    mended = REWARDS.replace("- 20", "+ 100").replace("global_step < 1", "max_steps")
    (tmp_path / "rewards.py").write_text(mended)
    for _ in range(2):  # a later resume still knows
        capsys.readouterr()
        resume(train_agon, out, *named(tmp_path, "fragile").split())
        assert re.search(r"^score +- +1\d\d\.", capsys.readouterr().out, re.MULTILINE)
    assert sparring.load_run(out).outcomes()
    assert not sparring.load_run(out).outcomes(0)
    assert (out / "outcomes/0.jsonl").is_file()


def test_chats_that_differ_only_in_a_replaced_system_message_are_one_prompt(folder, tmp_path):
    with open(tmp_path / "chats.jsonl", "w") as file:
        for n, system in product(range(20), ("Be brief.", "Be kind.", "Be odd.")):
            chat = [{"role": "system", "content": system}, {"role": "user", "content": f"Say {n}."}]
            file.write(json.dumps({"prompt": chat}) + "\n")
    flags = DataFlags(data=str(tmp_path / "chats.jsonl"), eval_problems=10, validation_problems=1)
    flags.reward = reward_files.load(f"{folder}/rewards.py:flat")
    replaced = split_data(replace(flags, system_prompt="Hi."), Past(set()))
    trained = {prompt(problem) for problem in replaced.split.training}
    assert len(replaced.split.test) == 10
    assert trained.isdisjoint(map(prompt, replaced.split.test))
    # With their own system messages again, the trained questions are still known.
    as_written = unseen(task_of(flags, flags.data).all_problems, replaced.seen, "chats")
    assert {x.question for x in as_written} == {x.question for x in replaced.split.test}


def test_questions_with_options_stay_seen_when_a_function_scores_them(folder, tiny, tmp_path):
    file = tmp_path / "options.jsonl"
    rows = [{"question": f"Is {n}?", "choices": ["x", "y", "z"], "answer": "A"} for n in range(30)]
    file.write_text("\n".join(map(json.dumps, rows)))
    train(train_agon, tiny, tmp_path / "run", f"--data {file} --eval-problems 3 --steps 1")
    prompts = find_task(str(file), rewards={"flat": len}).all_problems
    assert len(unseen(prompts, seen_by(str(tmp_path / "run")), "options")) == 3


def test_grpo_s_test_reply_is_no_longer_than_agon_s(folder, tiny, tmp_path):
    *_, last = train(train_agon, tiny, tmp_path, f"{task(folder, 'odd')} --method grpo --steps 1")
    assert "eval/score_two_samples" in last
    assert "eval/score_twice_the_length" not in last


def test_scores_that_apply_to_only_some_replies_give_no_verdict(run, tmp_path, capsys):
    for name, unscored in (("all", 0), ("some", 3)):
        shutil.copytree(run, tmp_path / name)
        rows = sparring.load_run(run).outcomes()
        rows = [row | {"score": None} if n < unscored else row for n, row in enumerate(rows)]
        (tmp_path / name / "outcomes/2.jsonl").write_text(
            "".join(f"{json.dumps(x)}\n" for x in rows)
        )
    config = json.loads((run / "config.json").read_text())
    config["flags"]["lr"] *= 2
    (tmp_path / "some/config.json").write_text(json.dumps(config))
    compare.main([str(tmp_path / "all"), str(tmp_path / "some"), "--json"])
    assert "depended on the reply" in last_json(capsys)["words"]


def test_a_run_can_be_asked_a_chat(run):
    ask = partial(sparring.load_run(run).ask, device="cpu")
    user = {"role": "user", "content": "Say 3."}
    own, other = ask([[SYSTEM, user], [SYSTEM | {"content": "Count to ten in French."}, user]])
    assert own == ask("Say 3.") == ask([SYSTEM, user]) != other


@pytest.mark.parametrize("edited", ["scoring/__init__.py", "scoring/sums.py", "scoring/scale.py"])
def test_an_edit_to_a_package_that_a_function_imports_makes_another_grader(edited, tmp_path):
    (tmp_path / "scoring").mkdir()
    (tmp_path / "scoring/__init__.py").write_text("")
    (tmp_path / "scoring/sums.py").write_text("from . import scale\n")
    (tmp_path / "scoring/scale.py").write_text("")
    (tmp_path / "late.py").write_text("def score(completions):\n    from scoring import sums\n")
    before = reward_files.fingerprints(reward_files.load(f"{tmp_path}/late.py:score"))
    with open(tmp_path / edited, "a") as file:
        file.write("WEIGHT = 5\n")
    assert reward_files.fingerprints(reward_files.load(f"{tmp_path}/late.py:score")) != before


def test_a_file_that_ours_would_hide_from_a_function_is_named(tmp_path):
    (tmp_path / "verifier.py").write_text("score = len\n")
    (tmp_path / "rewards.py").write_text("from verifier import score\n")
    with pytest.raises(sparring.UserError, match=r"verifier\.py has the name of one of sparring's"):
        reward_files.load(f"{tmp_path}/rewards.py:score")


def test_our_own_files_are_no_part_of_a_function_beside_them(tmp_path, monkeypatch):
    monkeypatch.setattr("sparring.system.fingerprint.ROOT", tmp_path)
    for name in ("verifier.py", "mine.py"):
        (tmp_path / name).write_text("")
    (tmp_path / "rewards.py").write_text("import verifier, mine\n")
    assert reward_files.imported_beside(tmp_path / "rewards.py") == [tmp_path / "mine.py"]
