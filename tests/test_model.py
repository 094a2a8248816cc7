"""The decoder and its files, against transformers and peft."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from sampler import Request, Sampling
from sparring.fast.agreement import complete
from sparring.fast.prefixes import pack
from sparring.fast.scheduler import FastSampler
from sparring.fast.scoring import SharingSampler
from sparring.loading.adapter_files import load_adapter, save_adapter
from sparring.loading.weights import load_model, read_config
from sparring.system.errors import UserError
from tests.configs import LLAMA3
from tests.kit import CPU, all_logits, chat_of, edit_config, loaded, random_ids


def checkpoint(folder, family, shard="1GB", rope=None, **options):
    """Made and saved by transformers, with no norm or bias left at a neutral value."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2} | (
        {"head_dim": 16} if family == "qwen3" else {}
    )
    rope = {"rope_type": "default", "rope_theta": 777.0} | (rope or {})
    config = AutoConfig.for_model(
        family, **sizes, **heads, **options, rope_parameters=rope, eos_token_id=None
    )
    reference = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in reference.named_parameters():
        parameter.normal_(float("norm" in name), 0.15)
    reference.save_pretrained(folder, max_shard_size=shard)
    return reference


@torch.no_grad()
def assert_same_logits(model, reference, ids=None):
    ids = ids or random_ids(300)
    torch.testing.assert_close(
        all_logits(model, ids), reference(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0
    )


def assert_same_greedy(model, reference, prompts, ends=frozenset(), tokens=12):
    ours = complete(
        FastSampler(model, 2, 128), [Request(p, tokens, ends) for p in prompts], "a", Sampling(0)
    )
    for prompt, completion in zip(prompts, ours, strict=True):
        theirs = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=tokens)
        assert completion.ids == theirs[0, len(prompt) :].tolist()


@pytest.mark.parametrize("layout", ["rope_parameters", "rope_theta"])
@pytest.mark.parametrize(
    "family, rope", [("qwen3", None), ("qwen2", None), ("llama", None), ("llama", LLAMA3)]
)
def test_logits_and_greedy_output_match_transformers_in_both_config_layouts(
    tmp_path, family, rope, layout
):
    reference = checkpoint(tmp_path, family, rope=rope)
    if layout == "rope_theta":
        edit_config(tmp_path, drop=["rope_parameters"], rope_theta=777.0, rope_scaling=rope)
    model = loaded(tmp_path, noise=0)
    assert_same_logits(model, reference)
    assert_same_greedy(model, reference, [random_ids(n, n) for n in (1, 40, 7)])


@pytest.mark.hub
def test_real_smollm2_matches_transformers(smollm):
    reference = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    chat = chat_of(smollm)
    model = loaded(smollm, noise=0)
    prompts = [
        list(chat.prompt((("user", text),), False))
        for text in ("Name a river.", "What is 17 + 25, and why?")
    ]
    assert_same_logits(model, reference, prompts[1])
    plain = all_logits(model, prompts[1])
    assert_same_greedy(
        model, reference, prompts, chat.end_ids
    )  # its sampler packs the weights, on x86
    torch.testing.assert_close(all_logits(model, prompts[1]), plain, atol=1e-3, rtol=0)


@pytest.mark.parametrize("storage", ["tied with a head", "tied without", "untied", "sharded"])
def test_tied_untied_and_sharded_weights_give_transformers_logits(tmp_path, storage):
    shard = "50KB" if storage == "sharded" else "1GB"
    reference = checkpoint(tmp_path, "qwen3", shard, tie_word_embeddings=storage.startswith("tied"))
    if storage == "sharded":
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    else:
        tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
        assert ("lm_head.weight" in tensors) == (storage == "untied")
        if storage == "tied with a head":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
            save_file(tensors, tmp_path / "model.safetensors")
    assert_same_logits(loaded(tmp_path, noise=0), reference)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1}}, "dynamic"),
        ({"use_sliding_window": True}, "sliding"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"drop": ["rope_theta"]}, "rope_theta"),
        ({"drop": ["head_dim"]}, "head_dim"),
        ({"tie_word_embeddings": False}, "lack lm_head"),
        ({"intermediate_size": 96}, "cannot load"),
    ],
)
def test_what_would_change_the_logits_is_refused(tiny, tmp_path, changes, message):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        load_model(tmp_path, CPU, torch.float32)


def test_the_real_qwen3_configs_are_read(qwen3_files):
    small, large = (read_config(qwen3_files / f"Qwen3-{size}") for size in ("0.6B", "8B"))
    assert small.head_dim == 128
    assert small.hidden // small.heads == 64
    assert small.rope_theta == 1e6
    assert small.tied is True
    assert not large.tied


def test_peft_gives_our_logits_from_a_saved_adapter_and_we_give_its(tiny, tmp_path):
    peft = pytest.importorskip("peft")
    model = loaded(tiny)
    save_adapter(model, "b", tmp_path / "ours")
    reference = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "ours"
    )
    with pytest.raises(AssertionError):  # adapter a is still in use, and it differs
        assert_same_logits(model, reference)
    model.use("b")
    assert_same_logits(model, reference)

    reference.save_pretrained(tmp_path / "theirs")
    fresh = loaded(tiny, noise=0)
    load_adapter(fresh, "a", tmp_path / "theirs")
    fresh.use("a")
    assert_same_logits(fresh, reference)


def test_an_adapter_of_another_shape_is_refused(tiny, tmp_path):
    save_adapter(loaded(tiny, rank=2), "a", tmp_path)
    with pytest.raises(UserError, match="--lora-rank 2 --lora-alpha 4"):
        load_adapter(loaded(tiny), "a", tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"r": 4, "lora_alpha": 8}))
    with pytest.raises(UserError, match=f"--model {tiny}"):
        load_adapter(loaded(tiny), "a", tmp_path)


@torch.no_grad()
def test_sequences_that_share_starts_get_the_states_they_have_alone(tiny):
    model = loaded(tiny)
    stem = random_ids(9)
    sequences = [stem + [1, 2, 3], stem + [1, 5, 3], stem[:4], [7, *stem], stem + [1, 2, 3]]
    tree = pack(sequences)
    assert len(tree.tokens) == 12 + 2 + 0 + 10 + 0
    logits = model.logits(SharingSampler(model).hidden(tree))
    for row, ids in zip(tree.rows, sequences, strict=True):
        torch.testing.assert_close(
            logits[row[: len(ids)]], all_logits(model, ids), atol=1e-5, rtol=0
        )
