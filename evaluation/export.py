"""Write a trained run as one plain model folder, for transformers, vLLM or any agent framework.

W ← W + (alpha / rank) · B A, file by file, so that the model is never whole in memory.
"""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from machinery.errors import UserError, first_line, one_line_errors
from machinery.files import read_json, write_json
from training.command_line import PluginParser
from training.data import seen_by
from training.folder import refuse_used
from training.seen import write_seen
from training.stored import StoredRun
from training.weights import PEFT_PREFIX, copy_small_files, locate, weight_files

DTYPE_KEYS = {"dtype", "torch_dtype"}  # transformers 5, transformers 4


def merge(base: str, adapter: Path | None, out: Path, dtype: torch.dtype) -> None:
    lora, scale = {}, 0.0
    if adapter:
        config = read_json(adapter / "adapter_config.json")
        lora, scale = (
            load_file(adapter / "adapter_model.safetensors"),
            config["lora_alpha"] / config["r"],
        )
    folder, index, size = locate(base), {}, 0
    for file in weight_files(folder):
        tensors = load_file(folder / file)
        for name, weight in tensors.items():
            # Some families store under language_model. what transformers loads one level up.
            for loaded_as in (name, name.replace("language_model.", "")):
                module = PEFT_PREFIX + loaded_as.removesuffix(".weight")
                if f"{module}.lora_A.weight" in lora:
                    a, b = lora.pop(f"{module}.lora_A.weight"), lora.pop(f"{module}.lora_B.weight")
                    weight = weight.float() + scale * b @ a
            tensors[name] = weight.to(dtype) if weight.is_floating_point() else weight
            index[name], size = Path(file).name, size + tensors[name].nbytes
        save_file(tensors, out / Path(file).name, metadata={"format": "pt"})
    if lora:
        raise UserError(
            f"{base} has no weight for the adapter's {min(lora)}. Restore the model that it was "
            "trained on."
        )
    copy_small_files(base, out)
    if set(index.values()) != {"model.safetensors"}:
        write_json(
            out / "model.safetensors.index.json",
            {"metadata": {"total_size": size}, "weight_map": index},
        )
    config = read_json(out / "config.json")
    for part in (config, *config.values()):  # a model of several parts has a config for each
        if isinstance(part, dict) and part.keys() & {"model_type", *DTYPE_KEYS}:
            part.update(
                dict.fromkeys(
                    part.keys() & DTYPE_KEYS or ["dtype"], str(dtype).removeprefix("torch.")
                )
            )
    write_json(out / "config.json", config)


def rename_for_serving(base: str, adapter: Path, out: Path) -> None:
    """The adapter alone, with each weight named as in the base model's own files.

    vLLM looks for those names, and passes over any other in silence. For Qwen3.5 they differ from
    the names that transformers gives its text model, which a run's own adapters have.
    """
    folder, stored_as = locate(base), {}
    for file in weight_files(folder):
        with safe_open(folder / file, "pt") as stored:
            for module in (name.removesuffix(".weight") for name in stored.keys()):  # noqa: SIM118
                stored_as[module] = stored_as[module.replace("language_model.", "")] = module
    tensors, modules = {}, set()
    for key, tensor in load_file(adapter / "adapter_model.safetensors").items():
        module, mark, matrix = key.removeprefix(PEFT_PREFIX).partition(".lora_")
        if module not in stored_as:
            raise UserError(f"{base} has no {module}. Restore the model that it was trained on.")
        modules.add(stored_as[module])
        tensors[PEFT_PREFIX + stored_as[module] + mark + matrix] = tensor
    save_file(tensors, out / "adapter_model.safetensors", metadata={"format": "pt"})
    config = read_json(adapter / "adapter_config.json")
    write_json(out / "adapter_config.json", config | {"target_modules": sorted(modules)})


def warn_if_behind(run: StoredRun) -> None:
    """A run writes its adapters only with a checkpoint."""
    logged, saved = max((line["step"] for line in run.metrics), default=0), run.saved_steps
    if saved and saved[0] < run.flags["steps"]:
        print(
            f"warning: {run.folder} has not finished. It has logged step {logged} of "
            f"{run.flags['steps']}, and these weights are its checkpoint's, of step {saved[0]}.",
            file=sys.stderr,
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = PluginParser(__doc__)
    parser.add_argument("run", type=Path, help="a run's folder")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--adapter", help="a or b, for a pair of rivals")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 rounds small changes away",
    )
    parser.add_argument("--lora", action="store_true", help="only the adapter, named for vLLM")
    with one_line_errors():
        args = parser.parse_args(argv)
        run = StoredRun.open(args.run)
        names = run.adapters
        name = args.adapter or (names[0] if len(names) == 1 else None)
        if name not in names:
            raise UserError(
                f"pass {' or '.join(f'--adapter {name}' for name in names)}, to say which to "
                "export."
            )
        refuse_used(args.out, resumable=False)
        adapter = run.folder / "adapters" / name if run.flags["lora_rank"] else None
        if args.lora and not adapter:
            raise UserError("this run trained all weights, and has no adapter. Leave out --lora.")
        warn_if_behind(run)
        run.warn_if_latent("in another library")
        try:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            # So that --out is whole or absent.
            with tempfile.TemporaryDirectory(dir=args.out.parent) as scratch:
                (partial := Path(scratch, "model")).mkdir()
                if args.lora and adapter:
                    rename_for_serving(run.base_of(name), adapter, partial)
                else:
                    merge(run.base_of(name), adapter, partial, getattr(torch, args.dtype))
                write_seen(partial, seen_by(str(run.folder)))
                if args.out.exists():
                    args.out.rmdir()
                shutil.move(partial, args.out)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(
                f"cannot export ({first_line(error)}). Check the run's files and the room on disk."
            ) from error
        print(f"The {'adapter' if args.lora else 'merged model'} is in {args.out}")


if __name__ == "__main__":
    main()
