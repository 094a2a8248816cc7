"""The Python interface, the names that have been released, and the layers."""

import ast
import json
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import sparring
import train_marshal
from engine.fuse import fused_view
from flags import Flags
from problems import find_task
from reply import Policy, Turn
from sampler import Sampler
from tests.kit import chat_of, loaded, question, scripted
from tests.test_sampler import assert_true_to_the_model, conversations
from tests.test_trainers import train

ROOT = Path(__file__).parents[1]
TINY = {"preset": "cpu", "dtype": "float32", "steps": 1, "lora_rank": 2, "answer_tokens": 2}
AGON = TINY | {"problems": 1, "group_size": 2, "eval_problems": 2, "validation_problems": 2, "work_tokens": 4}


def test_old_names_do_what_the_new_ones_do(tiny):
    assert import_module("machinery.run") is import_module("training.run")
    turn = Turn((), working="a")
    turn.working += "b"
    assert (turn.rationale, replace(turn, working="c").rationale, turn.transcript()["working"]) == ("ab", "c", "ab")
    assert scripted(tiny, "7}").reply(asks=[question("q")])[0].answer == "7"
    assert train_marshal.MarshalFlags(momentum=0.5).adam_beta1 == Flags(adam_beta1=0.5).momentum == 0.5


@pytest.mark.parametrize("flag", ["--momentum", "--adam-beta1"])
def test_a_renamed_flag_is_stored_under_its_first_name(tiny, tmp_path, flag):
    train(train_marshal, tiny, tmp_path, f"--games kuhn --steps 0 {flag} 0.5")
    assert json.loads((tmp_path / "config.json").read_text())["flags"]["momentum"] == 0.5
    train_marshal.main(["--resume", "--out", str(tmp_path), "--adam-beta1", "0.5"])


def test_train_returns_the_stored_run_which_answers_through_its_cascade(tiny, tmp_path, monkeypatch, capsys):
    run, heard = sparring.train("agon", model=tiny, out=tmp_path, **AGON), []
    assert run == sparring.load_run(tmp_path) and run.config["flags"]["difficulty"] == 1  # the preset's
    assert [line["step"] for line in run.metrics] == [0, 1, 1]

    def spy(self, request, write=Policy.write):
        heard.append((self.adapter, request.messages[-1][1], (yield from write(self, request))))
        return heard[-1][2]

    monkeypatch.setattr(Policy, "write", spy)
    capsys.readouterr()
    said = run.ask("What is 2 + 2?", device="cpu")
    (drafter, question, _), (challenger, challenge, turn) = heard
    assert drafter + challenger == ("ba" if run.metrics[-1]["eval/b_drafts"] else "ab")
    assert question == "What is 2 + 2?" and "draft" in challenge and said == chat_of(tiny).decode(turn.reply).strip()
    assert run.ask("What is 2 + 2?", device="cpu") == said and capsys.readouterr().out.count("Memory plan") == 1
    assert "\\boxed{" in run.ask("A much longer question. " * 40, device="cpu")


def test_a_marshal_run_answers_too_and_keeps_its_thought_to_itself(tiny, tmp_path):
    run = sparring.train("marshal", model=tiny, out=tmp_path, episodes=2, eval_games=2, **TINY)
    said = run.ask("Why?", think_tokens=3, work_tokens=3, answer_tokens=2, device="cpu")
    assert "\\boxed{" in said and "</think>" not in said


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


def test_a_task_has_its_problems_its_instruction_and_its_judge():
    task = find_task("arithmetic")
    split = task.split(validation=5, test=10)
    problem = split.test[0]
    assert len(split.training) == 2985 and problem not in split.training and "\\boxed" in problem.instruction
    assert task.judge()([problem] * 2, [problem.answer, "0"]) == [True, False]


def test_compiling_for_the_sampler_leaves_the_model_that_trains_alone(tiny, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda plain, **_: lambda *args: calls.append(1) or plain(*args))
    model = loaded(tiny)
    sampler = Sampler(model, 3, 200)
    sampler.kv_cache.model = fused_view(model)
    calls.clear()
    for adapter in "ab":
        for request, completion in conversations(sampler, 0, adapter):
            assert_true_to_the_model(model, request, completion)
    assert calls and not any("before_attention" in vars(layer) for layer in model.layers)


def test_the_layers_cover_every_file_and_no_function_imports_one_of_ours():
    folders = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests"]
    ours = {path.stem for path in [*ROOT.glob("*.py"), *folders]}
    layers = re.search(r"\nlayers =\n(.*?)\n\n", (ROOT / ".ci/layers.ini").read_text(), re.DOTALL)[1]
    assert set(re.findall(r"\w+", layers)) == ours
    for path in [*ROOT.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]:
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom) and node not in tree.body:
                module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                assert module.split(".")[0] not in ours, path
