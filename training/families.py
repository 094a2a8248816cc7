"""Loading a model of another family, and checking that it runs here as it does in transformers."""

import re
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from engine.families import OtherModel
from flags import Flags
from machinery.errors import UserError, first_line
from model import Config
from prefixes import pack
from training import memory
from training.adapter_files import module_of
from training.weights import refuse_leftovers, stored_shapes

NOT_TEXT = (
    "vision|visual|audio|multi_modal|mtp"  # other towers, and heads that draft further tokens
)


def skeleton(folder: Path) -> Any:
    """The model's shapes, with no memory behind them."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def rope_switch(text: dict[str, Any]) -> int:
    """Past this length LongRoPE turns every position anew, which a cache cannot follow."""
    rope = text.get("rope_parameters") or {}
    if rope.get("rope_type") != "longrope":
        return sys.maxsize
    return (text | rope)["original_max_position_embeddings"]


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
    positions = min(text.get("max_position_embeddings") or 2**15, rope_switch(text))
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


def targets_in(whole: Any, folder: Path, trained_before: Collection[str]) -> list[str]:
    """The projections in the text decoder's layers that can be exported, and that peft accepts."""
    stored = {module_of(name): shape for name, shape in stored_shapes(folder).items()}
    inside, targets = set(whole.get_decoder().layers.modules()), []
    for name, module in whole.named_modules():
        if module in inside and type(module) is nn.Linear:
            # A state-space layer's fused kernel reads this weight, and never calls its module.
            owner = type(whole.get_submodule(name.rpartition(".")[0])).__name__
            is_bypassed = name.endswith("out_proj") and ("Mamba" in owner or "Mixer" in owner)
            is_stored = stored.get(module_of(name)) == list(module.weight.shape)
            if (is_stored and not is_bypassed) or module_of(name) in trained_before:
                targets.append(name)
    if not targets:
        raise UserError(
            f"transformers renames the weights in {folder}, so an adapter could not be exported. "
            "Pick another --model."
        )
    return targets


def load_model(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    rank: int,
    alpha: float,
    trained_before: Collection[str] = (),
) -> OtherModel:
    stored_shapes(folder)  # which refuses quantised weights
    options = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
    try:
        whole, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, **options
        )
    except Exception as error:
        raise UserError(
            f"cannot load the model in {folder} ({first_line(error)}). Download it again."
        ) from error
    unused = {key for key in report["unexpected_keys"] if not re.search(NOT_TEXT, key)}
    refuse_leftovers(folder, set(report["missing_keys"]), unused)
    model = OtherModel(whole.to(device), rank, alpha, targets_in(whole, folder, trained_before))
    tree = pack([range(10, 18)], device)
    with torch.no_grad():  # a family may do more to its logits than we know of
        ours = model.logits(model.hidden(tree))
        theirs = whole(input_ids=tree.tokens[None]).logits[0].float()
    if (ours - theirs).norm() > (1e-3 if dtype == torch.float32 else 0.03) * theirs.norm():
        raise UserError(
            f"the model in {folder} scales its logits in a way that is not supported. Pick "
            "another --model."
        )
    return model
