"""The parts of a model folder with random weights, for the lab, the benchmarks and the tests."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from model import Model
from sparring.loading.weights import read_config

MOVES = "check bet fold call raise red yellow green one two Jack Queen King"
WORDS = [*MOVES.split(), *"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "yes", "no"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]  # Qwen3's


def shape(hidden: int, mlp: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    """A config.json: Qwen3's, but for `others`."""
    return {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    } | others


def write_word_tokenizer(
    folder: Path, words: Sequence[str], template: str, word_pattern: str = "", synonym: Any = ()
) -> int:
    """A token for each byte, each of these words and each control. Returns how many that is.

    Text is cut into words before each space, or else by `word_pattern`.
    """
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    # A byte-level BPE has its own spelling for a space and for a line break.
    tokens += [word.replace(" ", "Ġ").replace("\n", "Ċ") for word in words]
    vocab = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
    backend = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    cut = (Regex(word_pattern), "isolated") if word_pattern else (" ", "merged_with_next")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(*cut), as_bytes])
    if synonym:  # the first is read as the second
        backend.normalizer = normalizers.Replace(*synonym)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROLS[:3])
    backend.add_tokens(CONTROLS[3:])
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    ).save_pretrained(folder)
    return backend.get_vocab_size()


def write_weights(
    folder: Path, config: Mapping[str, Any], dtype: torch.dtype, deviation: float = 0.02
) -> None:
    """Gaussian weights from a fixed seed: around 1 for the norms, and around 0 for the rest."""
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    shapes_only = Model(read_config(folder), torch.device("meta"), dtype)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, (weight, part) in shapes_only.blocks.items():
        mean = float("norm" in name)
        values = torch.empty(weight[part].shape).normal_(mean, deviation, generator=generator)
        tensors[name] = values.to(dtype)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
