"""Models and adapters on disk, in the formats of transformers and PEFT.

Only JSON and safetensors are read, so a model's folder cannot run code.
"""

import shutil
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from adapters import Adapted
from machinery.errors import UserError, first_line
from machinery.files import read_json, write_json
from model import Config, Model

FAMILIES = ("qwen3", "qwen2", "llama")  # those of model.py; engine/families.py has the rest
PEFT_PREFIX = "base_model.model."


def locate(model: str, weights: bool = True) -> Path:
    """The folder of a model given by path or hub id.

    Without `weights`, only its small files are fetched.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
        if weights:
            patterns.append("model*.safetensors")
        try:
            with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
                folder = Path(snapshot_download(model, allow_patterns=patterns))
        except Exception as error:  # the hub's client raises many unrelated types
            raise UserError(
                f"model {model!r} is not a folder, and the Hugging Face hub did not give it "
                f"({first_line(error)}). Check the name, your connection and `hf auth login`, or "
                "pass a folder to --model."
            ) from error
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise UserError(f"{model} is an adapter. Pass it to --init-from, and its base to --model.")
    if not (folder / "config.json").is_file():
        raise UserError(f"{model} has no config.json. Pass a model's folder or hub id to --model.")
    if "trainer" in read_json(folder / "config.json"):
        raise UserError(f"{model} is a run. Pass it to --init-from, and its base to --model.")
    return folder


def copy_small_files(model: str, target: Path) -> None:
    """A model's config, tokenizer and chat template."""
    for file in locate(model, weights=False).iterdir():
        if file.suffix in (".json", ".txt", ".jinja", ".model") and ".index" not in file.name:
            shutil.copyfile(file, target / file.name)


def weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    return (
        sorted(set(read_json(index)["weight_map"].values()))
        if index.is_file()
        else ["model.safetensors"]
    )


def read_config(folder: Path) -> Config:
    """Anything that would change the logits and that model.py lacks is refused, never ignored."""
    raw = read_json(folder / "config.json")
    family = raw.get("model_type")
    # Transformers 5, transformers 4.
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    unsupported = {
        f"the architecture {family!r}": family not in FAMILIES,
        f"RoPE scaling of type {scaling!r}": scaling not in ("default", "llama3"),
        "sliding-window attention": raw.get("use_sliding_window"),
        "biases on all projections": raw.get("attention_bias") or raw.get("mlp_bias"),
        f"the activation {raw.get('hidden_act')!r}": raw.get("hidden_act", "silu") != "silu",
        "quantised weights": raw.get("quantization_config"),
    }
    for feature, present in unsupported.items():
        if present:
            raise UserError(
                f"the model has {feature}, which is not supported. Use a plain Qwen3, Qwen2 or "
                "Llama."
            )
    try:
        llama3 = (
            "factor",
            "low_freq_factor",
            "high_freq_factor",
            "original_max_position_embeddings",
        )
        # Qwen3's is not hidden / heads.
        head_dim = raw["head_dim"] if family == "qwen3" else raw.get("head_dim")
        return Config(
            vocab=raw["vocab_size"],
            hidden=raw["hidden_size"],
            mlp=raw["intermediate_size"],
            layers=raw["num_hidden_layers"],
            heads=raw["num_attention_heads"],
            kv_heads=raw.get("num_key_value_heads") or raw["num_attention_heads"],
            head_dim=head_dim or raw["hidden_size"] // raw["num_attention_heads"],
            max_positions=raw["max_position_embeddings"],
            rope_theta=rope.get("rope_theta") or raw["rope_theta"],
            norm_eps=raw["rms_norm_eps"],
            tied=raw.get("tie_word_embeddings", False),
            qk_norm=family == "qwen3",
            qkv_bias=family == "qwen2",
            llama3_rope=tuple(rope[key] for key in llama3) if scaling == "llama3" else None,
        )
    except KeyError as error:
        raise UserError(
            f"{folder / 'config.json'} has no {error}. Add it: a guess would change the model."
        ) from error


@torch.no_grad()
def load_model(
    folder: Path, device: torch.device, dtype: torch.dtype, rank: int = 0, alpha: float = 0
) -> Model:
    model = Model(read_config(folder), device, dtype, rank, alpha)
    model.source = str(folder)
    missing = {name for name in model.blocks if "lora_" not in name}
    for file in weight_files(folder):
        try:
            with safe_open(folder / file, "pt") as stored:
                # A tied model may store its head too; it is not read.
                for name in missing & set(stored.keys()):
                    weight, part = model.blocks[name]
                    weight[part] = stored.get_tensor(name)
                    missing.remove(name)
        except (OSError, SafetensorError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(
                f"cannot load {folder / file} ({first_line(error)}). Download it again."
            ) from error
    if missing:
        raise UserError(f"the weights in {folder} lack {min(missing)}. Download the model again.")
    return model


def save_adapter(model: Adapted, name: str, folder: Path) -> None:
    """PEFT's format; or, when all weights train, a model in transformers' format."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: tensor.detach().cpu() for key, tensor in model.adapters[name].items()}
    if model.rank:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.source,
            "r": model.rank,
            "lora_alpha": model.alpha,
            "target_modules": sorted({key.partition(".lora_")[0] for key in tensors}),
        }
        write_json(folder / "adapter_config.json", config)
        tensors = {PEFT_PREFIX + key: tensor for key, tensor in tensors.items()}
    file = folder / ("adapter_model.safetensors" if model.rank else "model.safetensors")
    save_file(tensors, file.with_suffix(".partial"), metadata={"format": "pt"})
    file.with_suffix(".partial").replace(file)


def load_adapter(model: Adapted, name: str, folder: Path, keep_noise: bool = False) -> None:
    """Read a PEFT adapter of the model's rank and alpha. It may leave out some projections.

    With `keep_noise`, what the adapter `name` holds in its B matrices is added to what is read.
    """
    if not (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{folder} holds no LoRA adapter. Pass a run's folder, or a folder under its adapters/."
        )
    config = read_json(folder / "adapter_config.json")
    if (config["r"], config["lora_alpha"]) != (model.rank, model.alpha):
        raise UserError(
            f"the adapter in {folder} needs --lora-rank {config['r']} --lora-alpha "
            f"{config['lora_alpha']}."
        )
    try:
        stored = load_file(folder / "adapter_model.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot load the adapter in {folder} ({first_line(error)}). Copy it again."
        ) from error
    if name not in model.adapters:
        model.add_adapter(name)
    fresh = model.adapters[name]
    # A family that also sees images stores its decoder under language_model., or does not.
    own_keys = {key.replace("language_model.", ""): key for key in fresh}
    adapter: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        short_key = key.removeprefix(PEFT_PREFIX).replace("language_model.", "")
        adapter[own_keys.get(short_key, key)] = tensor.to(model.device, torch.float32)
    fits = all(key in fresh and fresh[key].shape == x.shape for key, x in adapter.items())
    is_paired = all(key.replace("lora_A", "lora_B") in adapter for key in adapter)
    is_plain = not any(config.get(option) for option in ("use_rslora", "alpha_pattern"))
    if not (adapter and fits and is_paired and is_plain and covers_every_layer(adapter, fresh)):
        raise UserError(
            f"the adapter in {folder} is not a plain LoRA on the projections of this model. "
            f"It was made for --model {config.get('base_model_name_or_path')}."
        )
    for key, tensor in adapter.items():
        fresh[key] = fresh[key] + tensor if keep_noise and "lora_B" in key else tensor


def covers_every_layer(adapter: Iterable[str], own: Iterable[str]) -> bool:
    """One that does not was most likely made for a shallower model."""

    def layers(keys: Iterable[str]) -> set[str]:
        return {key.partition("layers.")[2].partition(".")[0] for key in keys}

    return layers(adapter) == layers(own)
