"""sparring.train, sparring.load_run and Run.ask, called from Python."""

import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import sparring
import train_marshal
from reply import Policy
from tests.kit import calls_to, chat_of
from tests.trainers import arguments, preset_of

ROOT = Path(__file__).parents[1]
TINY = {"preset": "cpu", "dtype": "float32", "steps": 1, "lora_rank": 2, "answer_tokens": 2}
AGON = TINY | {
    "problems": 1,
    "group_size": 2,
    "eval_problems": 2,
    "validation_problems": 2,
    "work_tokens": 4,
}


def test_a_question_is_shown_on_a_console_that_lacks_its_signs(tiny, tmp_path, monkeypatch):
    (tmp_path / "p.json").write_text(
        json.dumps([{"question": f"√{n * n}?", "answer": n} for n in range(9)])
    )
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    sparring.train(
        "agon", model=tiny, data=tmp_path / "p.json", out=tmp_path / "run", **AGON | {"steps": 0}
    )
    assert rb"user   \u221a" in sys.stdout.buffer.getvalue()


def test_train_returns_the_stored_run_which_answers_through_its_cascade(
    tiny, tmp_path, monkeypatch, capsys
):
    run = sparring.train("agon", model=tiny, out=tmp_path, **AGON)
    heard = []
    assert run == sparring.load_run(tmp_path)
    assert run.config["flags"]["difficulty"] == 1  # the preset's
    assert [line["step"] for line in run.metrics] == [0, 1, 1]

    def spy(self, request, write=Policy.generate):
        heard.append((self.adapter, request.messages[-1][1], (yield from write(self, request))))
        return heard[-1][2]

    monkeypatch.setattr(Policy, "generate", spy)
    capsys.readouterr()
    said = run.ask("What is 2 + 2?", device="cpu")
    (drafter, question, _), (challenger, challenge, turn) = heard
    assert drafter + challenger == ("ba" if run.metrics[-1]["eval/b_drafts"] else "ab")
    assert question == "What is 2 + 2?"
    assert "draft" in challenge
    assert said == chat_of(tiny).decode(turn.reply).strip()
    assert run.ask("What is 2 + 2?", device="cpu") == said
    assert capsys.readouterr().out.count("Memory plan") == 1
    assert "\\boxed{" in run.ask("A much longer question. " * 40, device="cpu")


def test_a_marshal_run_answers_too_and_keeps_its_thought_to_itself(tiny, tmp_path):
    run = sparring.train("marshal", model=tiny, out=tmp_path, episodes=2, eval_games=2, **TINY)
    said = run.ask("Why?", think_tokens=3, work_tokens=3, answer_tokens=2, device="cpu")
    assert "\\boxed{" in said
    assert "</think>" not in said


def test_mistakes_in_a_call_are_user_errors(tmp_path):
    calls = {
        "holds no run": lambda: sparring.load_run(tmp_path),
        "no trainer": lambda: sparring.train("ppo"),
        "no flag --top-p": lambda: sparring.train("agon", top_p=0.9),
        "--preset must be one of": lambda: sparring.train("agon", preset="fast"),
    }
    for message, call in calls.items():
        with pytest.raises(sparring.UserError, match=message):
            call()


def test_a_list_of_questions_is_one_batch_and_may_be_answered_greedily(tiny, tmp_path, monkeypatch):
    run = sparring.train("agon", model=tiny, out=tmp_path, **AGON)
    questions = ["What is 2 + 2?", "And 3 + 3?", "Why?"]
    singly = [run.ask(question, greedy=True, device="cpu") for question in questions]
    calls = calls_to(monkeypatch, Policy, "reply")
    assert run.ask(questions, seed=5, greedy=True, device="cpu") == singly
    assert run.ask(questions, device="cpu") != singly
    assert [len(requests) for _, requests in calls] == [3] * 4
    assert run.ask([]) == []
    with pytest.raises(sparring.UserError, match="work_token cannot be set"):
        run.ask("Why?", work_token=3)


def test_a_file_that_hides_one_of_ours_is_named(tmp_path):
    (tmp_path / "model.py").write_text("")
    code = "import sparring; print(sparring.UserError.__name__); sparring.load_run('x')"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout == "UserError\n"
    assert f"{tmp_path / 'model.py'} hides" in done.stderr


def test_train_with_resume_starts_a_run_that_is_not_there_yet(tiny, tmp_path):
    flags = preset_of(train_marshal, *arguments(train_marshal, tiny, tmp_path / "run"))
    for _ in range(2):
        assert train_marshal.train(replace(flags, resume=True)).is_finished
