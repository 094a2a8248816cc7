"""What the memory plan needs to know of a model from another family: see engine/families.py."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from flags import Flags
from machinery.errors import UserError, first_line
from model import Config
from training import memory


def skeleton(folder: Path) -> Any:
    """The model's shapes, with no memory behind them."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def read_config(folder: Path, flags: Flags) -> Config:
    """The sizes that the memory plan needs."""
    try:
        whole = skeleton(folder)
        layers, text = whole.get_decoder().layers, whole.config.get_text_config().to_dict()
        hidden, heads = text["hidden_size"], text["num_attention_heads"]
    except Exception as error:  # transformers raises many unrelated types
        raise UserError(
            f"{flags.model} is not a decoder that this transformers can build "
            f"({first_line(error)}), and a model's own code is never run. Update transformers, or "
            "pick another --model."
        ) from error
    if not flags.lora_rank or getattr(whole.config, "quantization_config", None):
        raise UserError(
            f"{flags.model} can only train a LoRA on plain weights. Use --lora-rank 16, and no "
            "quantisation."
        )
    widest = max(m.out_features for m in layers.modules() if isinstance(m, nn.Linear))
    kv_heads, head_dim = (
        text.get("num_key_value_heads") or heads,
        text.get("head_dim") or hidden // heads,
    )
    positions = text.get("max_position_embeddings") or 2**15
    return Config(
        text["vocab_size"],
        hidden,
        widest,
        len(layers),
        heads,
        kv_heads,
        head_dim,
        positions,
        rope_theta=0,
    )


def measure(
    folder: Path, c: Config, dtype: torch.dtype, flags: Flags, learners: int, context: int
) -> memory.Sizes:
    """The real weights.

    For the rest, a plain decoder of the same width, doubled for what we cannot see.
    """
    plain = memory.measure(c, dtype, flags, learners, context)
    # A whole batch reads its prompts at once.
    prefill = context * dtype.itemsize * (3 * c.mlp + 4 * c.hidden)
    sizes = replace(
        plain,
        weights=dtype.itemsize * skeleton(folder).num_parameters(),
        slot=2 * (plain.slot + prefill),
    )
    return replace(sizes, token=2 * plain.token, logits=2 * plain.logits, graphs=0)
