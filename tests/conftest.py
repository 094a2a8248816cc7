import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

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
