import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import train_agon
import train_marshal
from bench.random_models import SHAPES, write_model
from sparring.loading.random_model import write_weights
from sparring.loading.weights import locate
from sparring.run import plugins
from sparring.system.errors import UserError

SHARED = Path(__file__).parents[2] / "shared/data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer random Qwen3 with a byte tokenizer. Its weights are large enough for context to matter."""
    return write_model(tmp_path_factory.mktemp("tiny"), SHAPES["tiny"], torch.float32, deviation=0.1)


@pytest.fixture(scope="session")
def public_data():
    if not SHARED.is_dir():
        pytest.skip("needs the public data sets and Qwen3's tokenizer in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def qwen3_files(public_data):
    return public_data / "models"


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory, qwen3_files):
    """A small random Qwen3 with the real tokenizer, chat template and generation config."""
    config = SHAPES["tiny"] | {"vocab_size": 151936, "hidden_size": 16, "eos_token_id": 151645}
    folder = tmp_path_factory.mktemp("qwen3")
    write_weights(folder, config, torch.float32, deviation=0.1)
    for name in ("tokenizer_config.json", "vocab.json", "merges.txt", "generation_config.json"):
        shutil.copyfile(qwen3_files / "Qwen3-0.6B" / name, folder / name)
    return folder


@pytest.fixture(scope="session")
def smollm():
    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture
def own_tables():
    """What a plug-in adds is gone again after the test."""
    with ExitStack() as stack:
        for table in (*plugins.TABLES.values(), plugins.LOADED):
            stack.enter_context(patch.dict(table))
        yield


@pytest.fixture
def pace(monkeypatch):
    """A clock on which only steps and evaluations take time: `pace.step(number)` seconds for a step."""
    clock = SimpleNamespace(now=0.0, step=lambda number: 60, taken=0)

    def timed(original, seconds):
        def call(*args):
            clock.now += seconds(*args)
            return original(*args)

        return call

    def step_seconds(*arguments):
        clock.taken += 1
        warming_up = 100 if clock.taken == 1 else 0
        return clock.step(arguments[-1].step) + warming_up

    def cascade_seconds(*arguments):
        is_last = arguments[-1]
        return 105 if is_last else 30

    for trainer in (train_agon, train_marshal):
        monkeypatch.setattr(trainer, "train_step", timed(trainer.train_step, step_seconds))
    monkeypatch.setattr(train_agon, "evaluate", timed(train_agon.evaluate, cascade_seconds))
    monkeypatch.setattr(train_marshal, "evaluate", timed(train_marshal.evaluate, lambda *_: 30))
    for module in ("sparring.run.run", "sparring.run.budget", "sparring.run.meter", "grpo"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now, process_time=float))
    return clock
