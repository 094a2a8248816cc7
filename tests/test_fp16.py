"""Training in fp16: overflows in either pass, and the loss scale."""

import math
import shutil
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import train_marshal
from grpo import Learner
from sparring.system.errors import UserError
from tests.kit import at, learner_for, loaded, policy_for, question, random_ids, varied_turns
from tests.trainers import refusal, train

pytestmark = pytest.mark.usefixtures("lenient_judge")


def with_planted(tiny, folder, **scales):
    shutil.copytree(tiny, folder)
    weights = load_file(folder / "model.safetensors")
    planted = {
        name: x * math.prod(y for part, y in scales.items() if part in name)
        for name, x in weights.items()
    }
    save_file(planted, folder / "model.safetensors")
    return folder


def test_a_residual_stream_past_fp16_s_range_keeps_its_log_probs(tiny, tmp_path):
    folder = with_planted(
        tiny, tmp_path / "large", embed_tokens=1.35e5, down_proj=1.5e4, o_proj=1.5e4
    )
    half, full = (loaded(folder, dtype, noise=0) for dtype in (torch.float16, torch.float32))
    largest = []
    ids = torch.tensor([random_ids(30)])
    full.norm.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max()))
    torch.testing.assert_close(half.hidden(ids).float(), full.hidden(ids), atol=0.05, rtol=0)
    assert largest[0] > 65504


def test_a_model_whose_forward_pass_overflows_is_refused_and_never_trained(tiny, tmp_path):
    folder = with_planted(tiny, tmp_path / "huge", up_proj=1e3, gate_proj=1e3)
    flags = f"--preset cpu --model {folder} --dtype float16 --out {tmp_path / 'run'}"
    assert "--dtype float32" in refusal(train_marshal, flags.split())
    assert not (tmp_path / "run").exists()
    for budgets in ({"work": 2}, {"work": 0}):  # and one that overflows only later is stopped there
        with pytest.raises(UserError, match="overflows"):
            policy_for(folder, dtype=torch.float16, **budgets).reply(
                [question("q", moves=("A", "B"))]
            )


def test_a_backward_pass_that_overflows_is_repeated_at_a_lower_scale(tiny):
    policy = policy_for(tiny, work=3, dtype=torch.float16)
    exact = learner_for(policy_for(tiny, work=3))
    learner = learner_for(policy)
    turns = varied_turns(policy)
    learner.loss_scale = 2.0**30
    found = learner.update(turns, at(1))
    expected = exact.update(turns, at(1))
    assert found["nonfinite_updates"] == 0
    assert learner.loss_scale < 2.0**24
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)
    assert found["loss"] == pytest.approx(expected["loss"], abs=0.01)


def test_a_gradient_that_no_scale_mends_changes_neither_the_weights_nor_the_scale(tiny):
    policy = policy_for(tiny, work=3, dtype=torch.float16)
    learner = learner_for(policy)
    turns = varied_turns(policy, count=2)
    before = deepcopy(learner.model.adapters["a"])
    turns[0].advantage = math.nan
    assert learner.update(turns, at(1))["nonfinite_updates"] == 1
    assert learner.loss_scale == 2.0**14
    torch.testing.assert_close(learner.model.adapters["a"], before, rtol=0, atol=0)


def test_the_loss_scale_keeps_small_gradients(tiny):
    policy = policy_for(tiny, work=3, dtype=torch.float16)
    exact = learner_for(policy_for(tiny, work=3))
    learner = learner_for(policy)
    turns = varied_turns(policy)
    for turn in turns:
        turn.weight *= 1e-6  # with no scaling, these gradients would round to 0
    exact.backward(turns)
    errors = {}
    for scale in (1.0, 2.0**24):
        learner.loss_scale = scale
        learner.scaled_backward(turns, 1)
        errors[scale] = (learner.gradient - exact.gradient).norm() / exact.gradient.norm()
    assert errors[2.0**24] < 0.05
    assert errors[1.0] > 0.3


def test_a_stop_in_step_100_s_backward_pass_doubles_the_scale_once(tiny):
    policy = policy_for(tiny, work=3, dtype=torch.float16)
    learner = learner_for(policy)
    turns = varied_turns(policy)
    learner.loss_scale = 8.0
    with (
        patch.object(learner, "backward", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        learner.update(turns, at(100))
    assert learner.loss_scale == 8  # what the checkpoint would hold
    learner.update(turns, at(100))
    assert learner.loss_scale == 16


def test_an_fp16_run_that_has_overflowed_resumes_exactly(tiny, tmp_path, monkeypatch):
    def eager(learner, *arguments, start=Learner.__init__):
        start(learner, *arguments)
        learner.loss_scale = 2.0**22

    monkeypatch.setattr(Learner, "__init__", eager)
    flags = "--games kuhn --dtype float16 --schedule constant --warmup 0"
    whole = train(train_marshal, tiny, tmp_path / "whole", f"{flags} --steps 8")
    train(train_marshal, tiny, tmp_path / "parts", f"{flags} --steps 2")
    train_marshal.main(f"--resume --out {tmp_path / 'parts'} --steps 8".split())
    assert [line["nonfinite_updates"] for line in whole[1:9]] == [0] * 8
    ends = [load_file(tmp_path / name / "checkpoint.safetensors") for name in ("whole", "parts")]
    assert ends[0]["loss_scale/policy"] < 2.0**22
    torch.testing.assert_close(*ends, rtol=0, atol=0)
