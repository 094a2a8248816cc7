"""What Windows lacks (POSIX, UTF-8, replacing an open file) and what a Mac's GPU must have."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import train_agon
from problems import Problem
from sparring.system.errors import UserError
from sparring.system.files import read_json, write_json
from tests.trainers import train
from verifier import Judge

pytestmark = pytest.mark.usefixtures("lenient_judge")


ROOT = Path(__file__).parents[1]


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
def step_then_interrupt(*arguments):
    result = step(*arguments)
    if arguments[-1].step == 2:
        signal.raise_signal(signal.SIGINT)
    return result
train_marshal.train_step = step_then_interrupt
try:
    train_marshal.main("--preset lab --steps 3 --episodes 8 --eval-games 2 --out run".split())
except SystemExit:
    train_marshal.main("--resume --out run".split())
report.main(["run"])
reordered = verifier.same_answer("x^2 - 1", "-1 + x^2")
endless = verifier.same_answer("x", "x + 9^{9^{9^9}}")
print(reordered, endless, "β")
"""


def test_the_lab_trains_stops_resumes_and_reports_without_posix_or_utf8(tmp_path):
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "HF_HOME": str(tmp_path),
        "PYTHONIOENCODING": "ascii",
    }
    command = [sys.executable, "-X", "warn_default_encoding", "-c", WITHOUT_POSIX]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "Resuming after step 2" in done.stdout, done.stderr
    assert done.stdout.endswith("True False \\u03b2\n"), done.stderr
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
        Path(pytest.importorskip("torchgen").__file__).parent
        / "packaged/ATen/native/native_functions.yaml"
    ).read_text("utf-8")
    entries = {entry.partition("(")[0]: entry for entry in listed.split("\n- func: ")}
    used = set()
    dtypes = set()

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
            train_agon,
            tiny,
            tmp_path,
            f"--engine plain --dtype {dtype} --kl 0.1 --steps 1 --updates 2 --ratio reply",
        )
    # The CPU's own kernels stand where attention, which any device has, was called.
    ours = {name for name in used & entries.keys() if "for_cpu" not in name}
    assert len(ours) > 50
    assert torch.float64 not in dtypes
    assert not [name for name in ours if not is_served(name)]
