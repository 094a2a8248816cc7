"""--init-from: starting from another run's adapter, or from all of its weights."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import train_agon
import train_marshal
from evaluation import reasoning
from tests.trainers import STEADY_KUHN, adapter_weights, arguments, refusal, train

pytestmark = pytest.mark.usefixtures("lenient_judge")


def test_kl_starts_at_zero_from_a_trained_adapter(tiny, tmp_path):
    first = train(train_marshal, tiny, tmp_path / "first", "--lr 1e-2")
    second = train(
        train_marshal, tiny, tmp_path / "second", f"--kl 0.2 --init-from {tmp_path / 'first'}"
    )
    key = "eval/kuhn/exploitability"
    assert second[0][key] == first[-1][key]
    assert first[-1][key] != first[0][key]
    assert abs(second[1]["kl"]) < 1e-7
    assert second[2]["kl"] > 1e-5


def test_rivals_that_start_from_one_adapter_differ_by_the_noise(kuhn_run, tiny, tmp_path, capsys):
    train(train_agon, tiny, tmp_path / "pair", f"--steps 0 --noise 0.01 --init-from {kuhn_run}")
    start = adapter_weights(kuhn_run / "adapters/policy")
    a, b = (adapter_weights(tmp_path / f"pair/adapters/{name}") for name in "ab")
    torch.testing.assert_close(a, start)
    noise = torch.cat([(b[k] - a[k]).flatten() for k in a if "lora_B" in k])
    assert noise.std() == pytest.approx(0.01, rel=0.1)
    train(
        train_agon, tiny, tmp_path / "next", f"--steps 0 --noise 0.01 --init-from {tmp_path}/pair"
    )
    torch.testing.assert_close(adapter_weights(tmp_path / "next/adapters/b"), b)

    reasoning.main(f"--model {tmp_path}/pair/adapters/b --question Why?".split())
    assert "== solver" in capsys.readouterr().out
    error = refusal(
        train_agon, arguments(train_agon, tmp_path / "pair/adapters/b", tmp_path / "no")
    )
    assert "--init-from" in error


def test_a_lora_of_only_q_and_v_is_kept_and_the_other_modules_start_fresh(kuhn_run, tiny, tmp_path):
    source = shutil.copytree(kuhn_run / "adapters/policy", tmp_path / "qv")
    kept = {
        key: x.clone()
        for key, x in adapter_weights(source).items()
        if "q_proj" in key or "v_proj" in key
    }
    save_file(
        kept, source / "adapter_model.safetensors"
    )  # which the loaded tensors map, hence the clones
    train(train_marshal, tiny, tmp_path / "run", f"{STEADY_KUHN} --steps 0 --init-from {source}")
    for key, x in adapter_weights(tmp_path / "run/adapters/policy").items():
        if key in kept:
            assert torch.equal(x, kept[key])
        else:
            assert bool(x.any()) == ("lora_A" in key)


@pytest.mark.parametrize("rank", [2, 0])
def test_a_run_starts_where_one_that_trained_all_weights_ended(rank, tiny, tmp_path):
    first = train(train_marshal, tiny, tmp_path / "first", f"{STEADY_KUHN} --lora-rank 0")
    flags = f"{STEADY_KUHN} --lora-rank {rank} --init-from {tmp_path}/first --resume"
    train(train_marshal, tiny, tmp_path / "second", f"{flags} --steps 1")
    second = train(train_marshal, tiny, tmp_path / "second", flags)
    key = "eval/kuhn/exploitability"
    assert second[0][key] == pytest.approx(first[-1][key], abs=1e-5)
    assert first[-1][key] != pytest.approx(first[0][key], abs=1e-5)
    argv = arguments(train_marshal, "Qwen/Qwen3-4B", tmp_path / "third", flags)
    assert "would replace --model Qwen/Qwen3-4B" in refusal(train_marshal, argv)
    if rank == 0:  # the first command's --model still holds for a third run
        train(train_marshal, tiny, tmp_path / "third", f"--steps 0 --init-from {tmp_path}/second")
