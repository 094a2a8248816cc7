"""Small random Qwen3.5 and Gemma 4 models, built and saved by transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import train_agon
import train_marshal
from bench.random_models import write_tokenizer
from bench.workload import complete
from reply import Policy
from sampler import Request, Sampling
from sparring.fast.scoring import SharingSampler
from sparring.loading import families as planning
from sparring.loading import memory
from sparring.loading.adapter_files import save_adapter
from sparring.loading.flags import Flags
from sparring.loading.other_model import OtherCache
from sparring.system.chat import Chat
from tests.kit import CPU, all_logits, edit_config, question, random_ids, scripted, token_logprobs, varied_turns
from tests.test_trainers import arguments, lenient_judge, refusal, train  # noqa: F401

TEXT = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "head_dim": 16}
TEXT |= {"num_key_value_heads": 1, "initializer_range": 0.1, "eos_token_id": 509}
QWEN = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}
GEMMA |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 2.0}
GEMMA |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
CONFIGS = {
    "qwen3_5": {
        "text_config": TEXT | QWEN,
        "vision_config": TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 32},
    },
    "gemma4": {
        "text_config": TEXT | GEMMA,
        "vision_config": TOWER | {"num_hidden_layers": 1, "position_embedding_size": 4},
    },
}


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    """Saved with a tower for images, as the real ones are."""
    folder = tmp_path_factory.mktemp(request.param)
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, **CONFIGS[request.param])
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    write_tokenizer(folder, 512)
    # transformers rebuilds a Qwen tokenizer from its merges, so the moves need some.
    spec = json.loads((folder / "tokenizer.json").read_text())
    words = ["Ġ" + word for word in ("check", "bet", "fold", "call", *"ABC")]
    spec["model"]["merges"] = sorted({(word[:end], word[end]) for word in words for end in range(1, len(word))})
    for index, token in enumerate(sorted({a + b for a, b in spec["model"]["merges"]} - {*spec["model"]["vocab"]})):
        spec["model"]["vocab"][token] = spec["model"]["vocab"].pop(f"Ġw{index}")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def policy_of(folder, device=CPU):
    model = planning.load_model(folder, device, torch.float32, rank=2, alpha=4)
    model.add_adapter("a", noise=0.05)
    sampler = SharingSampler(model, 5, 400, 4096)
    sampler.new_cache = OtherCache
    return Policy(sampler, Chat(folder), "a", Sampling(0.6), 9, 20, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sampler_and_loss_agree_and_recomputing_changes_no_gradient(folder, device):
    policy = policy_of(folder, torch.device(device))
    model, turns, gradients = policy.sampler.model, varied_turns(policy, 4), []
    for recompute in (False, True):
        logprobs = token_logprobs(model, turns, 0.6, recompute)[0]
        assert logprobs.tolist() == pytest.approx([s.logprob for turn in turns for s in turn.samples], abs=1e-3)
        gradients.append(torch.autograd.grad(logprobs.sum(), [weight for weight, _ in model.trained.values()]))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert all(gradient.any() for gradient in gradients[0])


def test_peft_loads_the_adapter_and_generate_agrees(folder, tmp_path):
    peft, sampler, ids = pytest.importorskip("peft"), policy_of(folder).sampler, random_ids(30)
    [ours, _] = complete(sampler, [Request(ids, 8), Request(ids * 2, 3)], "a", Sampling(0))
    save_adapter(sampler.model, "a", tmp_path)
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    torch.testing.assert_close(all_logits(sampler.model, ids), theirs(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)
    assert theirs.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, 30:].tolist() == ours.ids


def test_both_trainers_train_it_and_say_that_it_is_slower(folder, tiny, tmp_path, capsys):
    agon = train(train_agon, tiny, tmp_path / "agon", f"--rival-model {folder} --think-tokens 2 --checkpointing")
    marshal = train(train_marshal, folder, tmp_path / "marshal", "--games kuhn --kl 0.1")
    assert all(line["logprob_gap"] < 1e-4 for line in agon[1:3] + marshal[1:3])
    assert agon[2]["b/grad_norm"] > 0 and marshal[2]["kl"] > 0 and "slower" in capsys.readouterr().out
    assert "--lora-rank 16" in refusal(train_agon, arguments(train_agon, folder, tmp_path / "all", "--lora-rank 0"))


def test_a_model_s_own_code_is_never_run(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(model, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert "never run" in refusal(train_agon, arguments(train_agon, model, tmp_path / "run"))
    assert not (tmp_path / "ran").exists()


def test_gemma_s_way_of_thinking(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    for file in (model / "tokenizer.json", model / "chat_template.jinja"):
        file.write_text(file.read_text().replace("</think>", "<channel|>").replace("<think>", "<|channel>"))
    policy = scripted(model, "hm<channel|>", r"\boxed{7}<|im_end|>", think=9, work=20)
    [turn] = policy.reply([question("q")])
    assert policy.chat.decode([*turn.prompt, *turn.reply]).endswith("<|channel>thought\nhm<channel|>\\boxed{7}")
    assert (turn.thought, turn.answer, turn.well_formed) == ("hm", "7", True)


@pytest.mark.parametrize("name, billions", [("Qwen3.5-0.8B", 0.75), ("gemma-4-E2B-it", 5.1)])
def test_the_real_configs_can_be_planned(public_data, name, billions):
    folder = public_data / "models" / name
    config = planning.read_config(folder, Flags())
    assert config.layers == json.loads((folder / "config.json").read_text())["text_config"]["num_hidden_layers"]
    sizes = planning.sizes_for(folder, memory.measure(config, torch.bfloat16, Flags(), 2, 2048, False), torch.bfloat16)
    assert sizes.weights == pytest.approx(2e9 * billions, rel=0.02) and sizes.total(4, 2048) < 22 * 2**30
