"""Model folders with random weights, so that benchmarks and tests need no hub.

Speed depends only on shape.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from machinery.errors import one_line_errors
from machinery.files import read_json
from model import Model
from training.command_line import Parser
from training.folder import refuse_used
from training.weights import copy_small_files, read_config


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


SHAPES = {
    "tiny": shape(64, 128, 2, 4, vocab_size=512, num_key_value_heads=2, head_dim=32),
    "smollm2-135m": shape(
        576, 1536, 30, 9, model_type="llama", vocab_size=49152, num_key_value_heads=3, head_dim=64
    ),
    "qwen3-0.6b": shape(1024, 3072, 28, 16),
    "qwen3-4b": shape(2560, 9728, 36, 32),
    "qwen3-8b": shape(4096, 12288, 36, 32, tie_word_embeddings=False),
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
MOVES = "check bet fold call raise red yellow green one two Jack Queen King"
WORDS = [*MOVES.split(), *"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "yes", "no"]


def write_tokenizer(folder: Path, size: int) -> None:
    """Bytes, a token for each move, Qwen3's control tokens, and numbered words up to `size`."""
    # Ġ is a space.
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["Ġ" + word for word in WORDS]
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    tokens += [f"Ġw{index}" for index in range(size - len(tokens) - len(controls))]
    backend = Tokenizer(
        models.BPE({token: id_ for id_, token in enumerate(tokens)}, [], ignore_merges=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(" ", "merged_with_next"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(controls[:3])
    backend.add_tokens(controls[3:])
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def write_weights(
    folder: Path, config: Mapping[str, Any], dtype: torch.dtype, deviation: float = 0.02
) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, (weight, part) in Model(
        read_config(folder), torch.device("meta"), dtype
    ).blocks.items():
        values = torch.empty(weight[part].shape).normal_(
            float("norm" in name), deviation, generator=generator
        )
        tensors[name] = values.to(dtype)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_model(
    folder: Path, config: Mapping[str, Any], dtype: torch.dtype, deviation: float = 0.02
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, config["vocab_size"])
    end = config["vocab_size"] - 3  # <|im_end|>
    write_weights(
        folder,
        {**config, "eos_token_id": end, "bos_token_id": None, "transformers_version": "5.0.0"},
        dtype,
        deviation,
    )
    return folder


def main() -> None:
    parser = Parser("Write a model with random weights, to try or time training with no download.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=list(SHAPES), default="tiny")
    parser.add_argument(
        "--tokenizer", help="a model whose tokenizer to take [one of bytes and the games' moves]"
    )
    args = parser.parse_args()
    refuse_used(args.out, resumable=False)
    config = SHAPES[args.shape]
    if not args.tokenizer:
        write_model(args.out, config, torch.bfloat16)
        return
    args.out.mkdir(parents=True, exist_ok=True)
    copy_small_files(args.tokenizer, args.out)
    write_weights(
        args.out,
        config | {"vocab_size": read_json(args.out / "config.json")["vocab_size"]},
        torch.bfloat16,
    )


if __name__ == "__main__":
    with one_line_errors():
        main()
