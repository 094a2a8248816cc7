"""Installing and starting on other people's machines, and with other people's chat templates."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import torch

from problems import Problem
from sparring.loading.flags import Flags
from sparring.loading.rooms import solver_context
from sparring.loading.spec import ModelSpec
from sparring.system.chat import Chat
from sparring.system.errors import UserError
from sparring.system.hardware import pick_device
from tests.kit import edit_config

ROOT = Path(__file__).parents[1]


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_every_package_that_we_import_has_a_lower_bound():
    bounds = dict(re.findall(r"(?m)^([\w-]+)>=([\d.]+)$", (ROOT / "requirements.txt").read_text()))
    folders = [path.parent for path in ROOT.glob("*/__init__.py")]
    ours = {path.stem for path in [*ROOT.glob("*.py"), *folders]}
    imported = set()
    for folder in {ROOT, *folders} - {ROOT / "tests", ROOT / "bench"}:
        for node in (node for path in folder.glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.split(".")[0] for name in names}
    pinned_by_math_verify = {"sympy", "latex2sympy2_extended"}
    assert imported - ours - sys.stdlib_module_names - pinned_by_math_verify <= {n.replace("-", "_") for n in bounds}
    assert tuple(map(int, bounds["huggingface_hub"].split("."))) >= (1, 14)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    "machine, installs",
    [
        ("plain", ["torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu --retries 1"]),
        ("firewalled", ["torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu --retries 1", "torch==2.13.0"]),
        ("mirrored", ["torch==2.13.0"]),
        ("gpu", ["torch==2.13.0"]),
    ],
)
def test_make_takes_the_cpu_build_of_torch_where_there_is_no_gpu(tmp_path, machine, installs):
    for name in ("Makefile", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    pretend_python = f"""case "$*" in
        *"import torch"*) exit 1;;
        *"config list"*) [ {machine} = mirrored ] && echo "global.index-url='https://mirror.example'";;
        *install*) echo "$*" >> installs; case "{machine} $*" in firewalled*--index-url*) exit 1;; esac;;
    esac"""
    for name in ("python", "pip"):
        program(tmp_path / ".venv/bin" / name, pretend_python)
    for tool in ("grep", "touch", "test"):
        (tmp_path / ".venv/bin" / tool).symlink_to(shutil.which(tool))
    if machine == "gpu":
        program(tmp_path / ".venv/bin/nvidia-smi", "")
    command = [shutil.which("make"), ".venv/.installed", "PYTHON=python"]
    subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path / ".venv/bin")}, check=True, capture_output=True)
    asked = [line.removeprefix("-m pip install ") for line in (tmp_path / "installs").read_text().splitlines()]
    assert asked == [*installs, "-r requirements.txt"]


@pytest.mark.parametrize(
    "smi, cuda, message",
    [
        ("NVIDIA GeForce RTX 3090, 550.54.14, 8.6", "13.0", "RTX 3090.*needs driver 580, not 550.*whl/cu126"),
        ("NVIDIA GeForce RTX 5090, 575.51, 12.0", "13.0", "575, is too old. Update the driver to 580 or later. With"),
        ("NVIDIA GeForce RTX 5090, 580.65.06, 12.0", None, "CPU build.*torch==2.13.0.*whl/cu130"),
        ("NVIDIA GeForce RTX 4090, 580.65.06, 8.9", None, "CPU build.*pip install --force-reinstall torch"),
        ("Tesla T4, 470.82, 7.5", "12.6", "470, is too old"),
        ("NVIDIA L4, 580.65.06, 8.9", "13.0", "CUDA_VISIBLE_DEVICES is ''"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "version mismatch.*Reboot"),
        (None, "13.0", "no NVIDIA driver.*--preset cpu"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, smi, cuda, message):
    if smi:
        program(tmp_path / "nvidia-smi", f"echo '{smi}'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=message):
        pick_device("cuda")


@pytest.fixture
def pretend_gpu(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": "GTX 1080"}
    for name, answer in (answers | {"get_device_capability": (8, 9), "get_arch_list": ["sm_75", "sm_86"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize("kernel, used", [("6.8.0-45-generic", True), ("5.15.167.4-microsoft-standard-WSL2", False)])
def test_expandable_segments_are_not_used_on_wsl2(pretend_gpu, monkeypatch, kernel, used):
    monkeypatch.setattr("platform.release", lambda: kernel)
    pick_device("cuda")
    assert ("PYTORCH_CUDA_ALLOC_CONF" in os.environ) == used


@pytest.mark.parametrize("capability, fix", [((6, 1), "cu126"), ((12, 0), "cu130.*driver 580")])
def test_a_card_that_the_build_has_no_kernels_for_is_refused(pretend_gpu, monkeypatch, capability, fix):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.raises(UserError, match=f"no kernels for your GTX 1080.*{fix}"):
        pick_device("cuda")


TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
STRIPS_OLD_THOUGHTS = TURNS.replace("m.content", "m.content.split('</think>')[-1]")


def with_template(tiny, tmp_path, template):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("ending, thinks", [("", False), ("<think>\n", True)], ids=["instruct-2507", "thinking-2507"])
def test_a_template_that_only_strips_thoughts_has_no_thinking_mode(tiny, tmp_path, ending, thinks):
    folder = with_template(tiny, tmp_path, STRIPS_OLD_THOUGHTS + ending)
    flags = {"model": str(folder), "device": "cpu", "think_tokens": 9}
    assert ModelSpec(Flags(**flags)).thinks == thinks


@pytest.mark.parametrize("model", ["tiny", "tiny_qwen3"])
def test_a_base_model_has_no_thinking_mode_though_its_template_has(model, tmp_path, request):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    chat = Chat(folder)
    edit_config(folder, eos_token_id=chat.controls["<|endoftext|>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": chat.controls["<|endoftext|>"]}))
    assert chat.can_think and not Chat(folder).can_think


def test_a_prompt_does_not_hold_today_s_date(tiny, tmp_path):
    dated = '{% if strftime_now is defined %}Today Date: {{ strftime_now("%d %b %Y") }}{% endif %}' + TURNS
    text = Chat(with_template(tiny, tmp_path, dated)).render((("user", "q"),), think=False)
    assert "Today Date: 26 Jul 2024" in text and str(datetime.now().year) not in text


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["refuses", "drops"],
)
def test_without_a_system_role_the_rules_open_the_user_s_message(tiny, tmp_path, template):
    text = Chat(with_template(tiny, tmp_path, template)).render((("system", "Rules."), ("user", "Go.")), think=False)
    assert text.startswith("<|im_start|>user\nRules.\n\nGo.<|im_end|>")


def test_of_many_problems_only_the_longest_are_tokenised_and_all_fit(tiny_qwen3, monkeypatch):
    spec = ModelSpec(Flags(model=str(tiny_qwen3), device="cpu", work_tokens=10))
    dense = Problem("7" * 90, "1")  # fewer bytes than the others, and more tokens
    problems = [Problem(f"{index} " + "something " * 12, "1") for index in range(3000)] + [dense]
    context = solver_context(spec, problems)
    assert spec.chat.prompt.cache_info().misses < 600
    exact = solver_context(spec, [dense])
    assert exact <= context <= exact + 512
    spec.flags.context_tokens = exact - 1
    with pytest.raises(UserError, match="the problem '777"):
        solver_context(spec, problems)
