"""fp16, a system without POSIX's modules and signals, and the operations that a Mac's GPU must have."""

import math
import os
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import train_agon
import train_marshal
from grpo import Learner
from problems import Problem
from sparring.system.errors import UserError
from sparring.system.files import read_json, write_json
from tests.kit import at, learner_for, loaded, policy_for, question, random_ids, varied_turns
from tests.test_trainers import lenient_judge, refusal, train  # noqa: F401
from verifier import Judge

ROOT = Path(__file__).parents[1]


def with_planted(tiny, folder, **scales):
    shutil.copytree(tiny, folder)
    weights = load_file(folder / "model.safetensors")
    planted = {name: x * math.prod(y for part, y in scales.items() if part in name) for name, x in weights.items()}
    save_file(planted, folder / "model.safetensors")
    return folder


def test_a_residual_stream_past_fp16_s_range_keeps_its_log_probs(tiny, tmp_path):
    folder = with_planted(tiny, tmp_path / "large", embed_tokens=1.35e5, down_proj=1.5e4, o_proj=1.5e4)
    half, full = (loaded(folder, dtype, noise=0) for dtype in (torch.float16, torch.float32))
    largest, ids = [], torch.tensor([random_ids(30)])
    full.norm.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max()))
    torch.testing.assert_close(half.hidden(ids).float(), full.hidden(ids), atol=0.05, rtol=0)
    assert largest[0] > 65504


def test_a_model_whose_forward_pass_overflows_is_refused_and_never_trained(tiny, tmp_path):
    folder = with_planted(tiny, tmp_path / "huge", up_proj=1e3, gate_proj=1e3)
    flags = f"--preset cpu --model {folder} --dtype float16 --out {tmp_path / 'run'}"
    assert "--dtype float32" in refusal(train_marshal, flags.split()) and not (tmp_path / "run").exists()
    for budgets in ({"work": 2}, {"work": 0}):  # and one that overflows only later is stopped there
        with pytest.raises(UserError, match="overflows"):
            policy_for(folder, dtype=torch.float16, **budgets).reply([question("q", moves=("A", "B"))])


def test_a_backward_pass_that_overflows_is_repeated_at_a_lower_scale(tiny):
    policy, exact = policy_for(tiny, work=3, dtype=torch.float16), learner_for(policy_for(tiny, work=3))
    learner, turns = learner_for(policy), varied_turns(policy)
    learner.loss_scale = 2.0**30
    found, expected = learner.update(turns, at(1)), exact.update(turns, at(1))
    assert found["nonfinite_updates"] == 0
    assert learner.loss_scale < 2.0**24
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)
    assert found["loss"] == pytest.approx(expected["loss"], abs=0.01)


def test_a_gradient_that_no_scale_mends_changes_neither_the_weights_nor_the_scale(tiny):
    policy = policy_for(tiny, work=3, dtype=torch.float16)
    learner, turns = learner_for(policy), varied_turns(policy, count=2)
    before, turns[0].advantage = deepcopy(learner.model.adapters["a"]), math.nan
    assert learner.update(turns, at(1))["nonfinite_updates"] == 1
    assert learner.loss_scale == 2.0**14
    torch.testing.assert_close(learner.model.adapters["a"], before, rtol=0, atol=0)


def test_the_loss_scale_keeps_small_gradients(tiny):
    policy, exact = policy_for(tiny, work=3, dtype=torch.float16), learner_for(policy_for(tiny, work=3))
    learner, turns = learner_for(policy), varied_turns(policy)
    for turn in turns:
        turn.weight *= 1e-6  # with no scaling, these gradients would round to 0
    exact.backward(turns)
    errors = {}
    for learner.loss_scale in (1.0, 2.0**24):
        learner.scaled_backward(turns, 1)
        errors[learner.loss_scale] = (learner.gradient - exact.gradient).norm() / exact.gradient.norm()
    assert errors[2.0**24] < 0.05 < 0.3 < errors[1.0]


def test_a_stop_in_step_100_s_backward_pass_doubles_the_scale_once(tiny):
    policy = policy_for(tiny, work=3, dtype=torch.float16)
    learner, turns = learner_for(policy), varied_turns(policy)
    learner.loss_scale = 8.0
    with patch.object(learner, "backward", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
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


WITHOUT_POSIX = """
import multiprocessing, os, signal, sys
import torch._dynamo, transformers.models.auto.tokenization_auto  # they ask which system this is
sys.modules.update(resource=None, fcntl=None)
for name in ("SIGHUP", "SIGPIPE", "SIGKILL", "ITIMER_PROF", "setitimer"):
    delattr(signal, name)
for name in ("setsid", "sysconf", "killpg", "fork"):
    delattr(os, name)
import train_agon, train_marshal, lab.sweep, lab.night, verifier
from evaluation import report

step = train_marshal.train_step
train_marshal.train_step = lambda *x: (step(*x), x[-1].step == 2 and signal.raise_signal(signal.SIGINT))[0]
try:
    train_marshal.main("--preset lab --steps 3 --episodes 8 --eval-games 2 --out run".split())
except SystemExit:
    train_marshal.main("--resume --out run".split())
report.main(["run"])
print(verifier.same_answer("x^2 - 1", "-1 + x^2"), verifier.same_answer("x", "x + 9^{9^{9^9}}"), "β")
"""


def test_the_lab_trains_stops_resumes_and_reports_without_posix_or_utf8(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HOME": str(tmp_path), "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-X", "warn_default_encoding", "-c", WITHOUT_POSIX]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "Resuming after step 2" in done.stdout and done.stdout.endswith("True False \\u03b2\n"), done.stderr
    assert not re.search(rf"{re.escape(str(ROOT))}.(?!\.venv).*EncodingWarning", done.stderr)


def test_code_problems_say_that_they_need_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="needs Linux"):
        Judge([Problem("Echo.", "", tests=(("1", "1"),))], unsafe_code=True)


def test_a_file_that_a_reader_holds_open_is_replaced_once_it_lets_go(tmp_path, monkeypatch):
    refusals = [PermissionError()] * 2

    def busy(source, target, replace=os.replace):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", busy)
    write_json(tmp_path / "config.json", {"a": 1})
    assert read_json(tmp_path / "config.json") == {"a": 1}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_torch_lists_every_operation_of_the_plain_engine_for_mps(dtype, tiny, tmp_path):
    listed = (
        Path(pytest.importorskip("torchgen").__file__).parent / "packaged/ATen/native/native_functions.yaml"
    ).read_text("utf-8")
    entries = {entry.partition("(")[0]: entry for entry in listed.split("\n- func: ")}
    used, dtypes = set(), set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            used.add(op.name().removeprefix("aten::"))
            dtypes.update(x.dtype for x in args if isinstance(x, torch.Tensor))
            return op(*args, **kwargs or {})

    def is_served(name):
        if delegate := re.search(r"structured_delegate: (\S+)", entries[name]):
            return is_served(delegate[1])
        return bool(re.search("MPS|Composite", entries[name])) or "dispatch:" not in entries[name]

    with Spy():
        train(
            train_agon, tiny, tmp_path, f"--engine plain --dtype {dtype} --kl 0.1 --steps 1 --updates 2 --ratio reply"
        )
    # The CPU's own kernels stand where attention, which any device has, was called.
    ours = {name for name in used & entries.keys() if "for_cpu" not in name}
    assert len(ours) > 50 and torch.float64 not in dtypes and not [name for name in ours if not is_served(name)]
