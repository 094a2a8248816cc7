"""The export of a run: merged weights, an adapter for serving, and the model card."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
import train_agon
import train_marshal
from evaluation import export
from sparring.loading.adapter_files import read_lora_config
from tests.kit import edit_config, random_ids
from tests.trainers import QUICK_KUHN, STEADY_KUHN, adapter_weights, contents, refusal, train


def assert_merged(base, run, name, out):
    peft = pytest.importorskip("peft")
    ids = torch.tensor([random_ids(40)])
    export.main([str(run), "--adapter", name, "--out", str(out)])
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = model(ids).logits
    expected = peft.PeftModel.from_pretrained(model, run / "adapters" / name)(ids).logits
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(out)(ids).logits, expected, atol=1e-3, rtol=0
    )
    assert (expected - before).abs().max() > 0.05
    assert AutoTokenizer.from_pretrained(out).chat_template


@pytest.mark.usefixtures("lenient_judge")
def test_a_merged_export_of_sharded_bf16_weights_gives_the_logits_of_base_plus_adapter(
    tiny, tmp_path
):
    base = shutil.copytree(tiny, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).save_pretrained(
        base, max_shard_size="100KB"
    )
    edit_config(base, is_llama_config=True)  # as SmolLM2's has
    train(train_agon, base, tmp_path / "run", "--lr 1e-2")
    assert_merged(base, tmp_path / "run", "b", tmp_path / "merged")
    error = refusal(export, [str(tmp_path / "run"), "--out", str(tmp_path / "new")])
    assert "--adapter a or --adapter b" in error
    error = refusal(export, [str(tmp_path / "run"), "--adapter", "a", "--out", str(base)])
    assert "not an empty folder" in error


@pytest.mark.usefixtures("lenient_judge")
def test_other_families_export_too(other_family, tmp_path):
    train(train_agon, other_family, tmp_path / "run", "--steps 0 --noise 0.05 --eval-problems 1")
    assert_merged(other_family, tmp_path / "run", "b", tmp_path / "merged")


def test_a_run_of_all_weights_exports_as_it_is(tiny, tmp_path):
    train(train_marshal, tiny, tmp_path / "run", "--games kuhn --lora-rank 0")
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "merged"), "--dtype", "bfloat16"])
    merged, trained = (
        AutoModelForCausalLM.from_pretrained(tmp_path / path)
        for path in ("merged", "run/model/policy")
    )
    torch.testing.assert_close(merged.state_dict(), trained.bfloat16().state_dict(), atol=0, rtol=0)


def test_exporting_an_unfinished_run_says_which_step_it_is(kuhn_run, tmp_path, capsys):
    run = shutil.copytree(kuhn_run, tmp_path / "run")
    edit_config(run, flags=sparring.load_run(run).flags | {"steps": 9})
    export.main([str(run), "--out", str(tmp_path / "merged")])
    assert "(at step 3)" in capsys.readouterr().out


def test_an_adapter_for_serving_has_the_names_of_the_base_s_files(kuhn_run, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    out = tmp_path / "out"
    stored = {
        k.replace("model.", "model.language_model.", 1): x
        for k, x in load_file(tiny / "model.safetensors").items()
    }
    save_file(stored, base / "model.safetensors")
    out.mkdir()
    adapter = kuhn_run / "adapters/policy"
    export.write_for_serving(
        export.lora_for(base, adapter_weights(adapter)), read_lora_config(adapter), {}, out
    )
    modules = {
        key.removeprefix("base_model.model.").partition(".lora_")[0] + ".weight"
        for key in adapter_weights(out)
    }
    assert len(modules) == 14
    assert modules <= set(stored)
    train(train_marshal, tiny, tmp_path / "again", f"{STEADY_KUHN} --steps 0 --init-from {out}")
    torch.testing.assert_close(
        adapter_weights(tmp_path / "again/adapters/policy"),
        adapter_weights(kuhn_run / "adapters/policy"),
    )


@pytest.mark.parametrize("rank", [0, 2])
def test_an_export_holds_the_model_and_its_card_and_nothing_else(tiny, tmp_path, rank):
    model = shutil.copytree(tiny, tmp_path / "model")
    run = tmp_path / "run"
    out = tmp_path / "out"
    for name in ("token.txt", "keys.json"):
        (model / name).write_text('"private"')
    last = train(train_marshal, model, run, f"{QUICK_KUHN} --lora-rank {rank} --snapshot-every 2")[
        -1
    ]
    export.main([str(run), "--out", str(out)])
    assert not any(
        b'"private"' in data for folder in (run, out) for data in contents(folder).values()
    )
    assert not any(str(tmp_path).encode() in data for data in contents(out).values())
    card = (out / "README.md").read_text(encoding="utf-8")
    assert all(
        text in card
        for text in (
            "MARSHAL",
            "kuhn",
            "--lr",
            f"{last['eval/kuhn/exploitability']:.3f}",
            "--dtype float32",
        )
    )


def test_a_stopped_export_leaves_nothing(tiny, tmp_path, monkeypatch):
    train(train_marshal, tiny, tmp_path / "run", f"{QUICK_KUHN} --steps 0")
    monkeypatch.setattr(export, "model_card", lambda *_: signal.raise_signal(signal.SIGTERM))
    (tmp_path / ".out.partial").mkdir()  # as a kill leaves it
    with pytest.raises(SystemExit):
        export.main([str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
