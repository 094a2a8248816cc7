"""A model loads as its makers meant, trains and exports; or it is refused by name."""

import json
import shutil
import string

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import train_agon
from bench.random_models import SHAPES, write_tokenizer
from evaluation import export
from sparring.loading.adapter_files import load_adapter, save_adapter
from sparring.loading.policies import load_policies
from sparring.loading.random_model import write_weights
from sparring.run.stored import StoredRun
from sparring.system.chat import Chat
from sparring.system.errors import UserError
from tests.configs import CONFIGS, LLAMA3, TEXT
from tests.kit import all_logits, edit_config, loaded, question, random_ids, scripted
from tests.trainers import arguments, refusal, train

DECODER = TEXT | {
    "num_hidden_layers": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "max_position_embeddings": 4096,
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 8,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
PHI = {k: x for k, x in DECODER.items() if k != "head_dim"} | {
    "rope_parameters": LONGROPE,
    "original_max_position_embeddings": 400,
}
LAYOUTS = {
    "qwen3": ("qwen3", DECODER | {"tie_word_embeddings": True}),
    "own head": ("qwen3", DECODER),
    "stale index": ("qwen2", DECODER),
    "shards": ("llama", DECODER | {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "gemma3": (
        "gemma3",
        {"text_config": DECODER, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    ),
    "state-space": (
        "falcon_h1",
        DECODER
        | {
            "mamba_d_ssm": 32,
            "mamba_n_heads": 2,
            "mamba_d_head": 16,
            "mamba_d_state": 4,
            "mamba_chunk_size": 16,
        },
    ),
    "longrope": ("phi3", PHI),
    **{name: (name, config) for name, config in CONFIGS.items()},
}


def build(folder, layout):
    family, sizes = LAYOUTS[layout]
    torch.manual_seed(0)
    maker = (
        transformers.AutoModelForImageTextToText
        if "vision_config" in sizes
        else transformers.AutoModelForCausalLM
    )
    model = maker.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(folder, max_shard_size="50KB" if layout == "shards" else "1GB")
    write_tokenizer(folder, 512)
    if layout == "own head":
        edit_config(folder, tie_word_embeddings=True)
    if layout == "stale index":
        (folder / "model.safetensors.index.json").write_text(
            '{"weight_map": {"x": "gone.safetensors"}}'
        )
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_our_logits_are_those_of_peft_and_of_the_export(layout, tmp_path):
    peft = pytest.importorskip("peft")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = build(tmp_path / "model", layout)
    run = tmp_path / "run"
    ids = random_ids(40)
    with torch.enable_grad():
        train(
            train_agon,
            model,
            run,
            "--steps 0 --noise 0.05 --eval-problems 1 --validation-problems 1 --work-tokens 1",
        )
    _, b = load_policies(StoredRun.open(run).specs({"device": "cpu", "dtype": "float32"}), 64, 1)
    b.sampler.model.use("b")
    export.main([str(run), "--adapter", "b", "--out", str(tmp_path / "merged")])
    ours = all_logits(b.sampler.model, ids)
    base = load(model)(torch.tensor([ids])).logits[0]
    for theirs in (
        peft.PeftModel.from_pretrained(load(model), run / "adapters/b"),
        load(tmp_path / "merged"),
    ):
        torch.testing.assert_close(ours, theirs(torch.tensor([ids])).logits[0], atol=3e-4, rtol=0)
    assert (ours - base).abs().max() > 0.01
    exported = Chat(tmp_path / "merged").prompt(question("a b").messages, False)
    assert exported == b.chat.prompt(question("a b").messages, False)


def edit_weights(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | change(tensors), folder / "model.safetensors", metadata={"format": "pt"})


def set_template(folder, ending="", content="{{ m.content }}"):
    turns = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + "<|im_end|>\n{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(turns + "<|im_start|>assistant\n" + ending)


Q = "model.layers.0.self_attn.q_proj.weight"
FAULTS = {
    "quantised": lambda folder: edit_weights(folder, lambda x: {Q: x[Q].to(torch.float8_e4m3fn)}),
    "q_proj.weight_scale": lambda folder: edit_weights(
        folder, lambda x: {Q + "_scale": torch.ones(1)}
    ),
    "another shape": lambda folder: edit_weights(folder, lambda x: {Q: x[Q][:1].clone()}),
    "layers.1": lambda folder: edit_config(folder, num_hidden_layers=1),
    "two places": lambda folder: edit_config(
        folder, rope_parameters={"rope_theta": 9}, rope_scaling=LLAMA3
    ),
    "partial_rotary_factor": lambda folder: edit_config(folder, partial_rotary_factor=0.5),
    "both a model and an adapter": lambda folder: save_adapter(loaded(folder), "a", folder),
    "drops the question": lambda folder: set_template(folder, content=""),
    "can only think": lambda folder: set_template(folder, "<think>\n"),
    "several tokens": lambda folder: set_template(folder, "<reasoning>"),
    "its embedding": lambda folder: write_weights(
        folder, SHAPES["tiny"] | {"vocab_size": 507}, torch.float32
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_would_be_another_model_or_prompt_is_refused_by_name(fault, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    FAULTS[fault](model)
    assert fault in refusal(train_agon, arguments(train_agon, model, tmp_path / "run"))


def test_a_reply_may_not_pass_longrope_s_switch_and_a_cache_must_agree_with_the_loss(
    tmp_path, monkeypatch
):
    argv = arguments(train_agon, build(tmp_path / "model", "longrope"), tmp_path / "run")
    assert "RoPE" in refusal(train_agon, [*argv, "--work-tokens", "200"])
    update = transformers.DynamicCache.update
    monkeypatch.setattr(
        transformers.DynamicCache,
        "update",
        lambda self, k, v, *rest, **named: update(self, k, -v, *rest, **named),
    )
    assert "other log-probs" in refusal(train_agon, argv)


@pytest.mark.parametrize(
    "option",
    [{"init_lora_weights": x} for x in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")]
    + [
        {"use_dora": True},
        {"use_rslora": True},
        {"rank_pattern": {"q": 2}},
        {"bias": "all"},
        {"lora_alpha": 0},
    ]
    + [
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2]]},
        {"peft_type": "IA3"},
        {"one_to_come": True},
    ],
    ids=str,
)
def test_an_adapter_that_is_no_plain_lora_is_refused_by_its_option(option, tiny, tmp_path):
    model = loaded(tiny)
    save_adapter(model, "a", tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | option))
    with pytest.raises(UserError, match=next(iter(option))):
        load_adapter(model, "a", tmp_path)


def test_a_turn_ends_where_the_template_ends_it_and_a_template_may_want_parts(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_config(model, eos_token_id=507)
    file = model / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "<|endoftext|>"}))
    set_template(model, content="{% for part in m.content %}{{ part.text }}{% endfor %}")
    policy = scripted(model, r"\boxed{3}<|im_end|>\boxed{4}" + " and so on" * 9, work=30)
    [turn] = policy.reply([question("Why?")])
    assert turn.answer == "3"
    assert not turn.cut_off
    assert "Why?" in policy.chat.decode(turn.prompt)


@pytest.mark.parametrize("marks", ["normalizer", "pre_tokenizer"])
def test_no_space_is_put_before_a_label_or_an_opener(marks, tmp_path):
    tokens = ["<unk>", "</s>", "▁", "\n", *string.printable[:94], "▁A"]
    backend = Tokenizer(
        models.BPE({token: n for n, token in enumerate(tokens)}, [("▁", "A")], unk_token="<unk>")
    )
    if marks == "normalizer":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    ).save_pretrained(tmp_path)
    chat = Chat(tmp_path)
    assert [tokens[id_] for id_ in (*chat.encode("M:"), chat.label("A"))] == ["M", ":", "▁A"]
    assert tokens[chat.prompt((("user", "x"),), False)[0]] == "▁"
