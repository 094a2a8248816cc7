"""`--model` for the evaluation commands: a hub id, a model's folder, or a run's folder."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from flags import Flags
from gameplay.views import VIEWS
from machinery.command_line import Parser, add_flag
from machinery.folder import read_run
from machinery.start import Start, load_player
from reply import Policy
from rival import METHODS

WAYS = ("decoding", "think_tokens", "work_tokens", "answer_tokens", "temperature")
MACHINE = ("device", "dtype", "memory_gb", "slots", "context_tokens", "graphs", "compile")
MODEL = "a run's folder, a model's folder or a hub id"


def add_model_flags(parser: Parser, names: Sequence[str] = WAYS + MACHINE) -> None:
    for spec in fields(Flags):
        if spec.name in names:
            add_flag(parser, spec)


def given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def stored_flags(model: str) -> dict[str, Any]:
    """Empty if `model` is not a run's folder."""
    return read_run(Path(model).expanduser()).get("flags", {})


def adapter_names(stored: Mapping[str, Any]) -> tuple[str, ...]:
    return METHODS[stored["method"]].adapters if "method" in stored else ("policy",)


def base_of(run: Path, adapter: str) -> str:
    """The model under one of a run's adapters; if all its weights were trained, the trained model itself."""
    stored = stored_flags(str(run))
    if not stored["lora_rank"]:
        return str(run / "model" / adapter)
    return (adapter == "b" and stored["rival_model"]) or stored["model"]


def fingerprint(model: str) -> list[int]:
    """It changes when a run is trained further, so that saved answers are not taken for the new weights'."""
    return [path.stat().st_mtime_ns for path in sorted(Path(model).expanduser().glob("*/*/*.safetensors"))]


def starts_of(model: str, settings: Mapping[str, Any]) -> dict[str, Start]:
    """Each adapter of a run, on its base. A model with no adapter gets the smallest one, which starts as zero."""
    stored, folder = stored_flags(model), Path(model).expanduser()
    flags = {"lora_rank": 1, "device": "cuda" if torch.cuda.is_available() else "cpu", **settings}
    if stored.get("lora_rank"):
        flags |= {"lora_rank": stored["lora_rank"], "lora_alpha": stored["lora_alpha"], "init_from": str(folder)}
    bases = {name: base_of(folder, name) if stored else model for name in adapter_names(stored)}
    starts = {base: Start(Flags(model=base, **flags)) for base in dict.fromkeys(bases.values())}
    return {name: starts[base] for name, base in bases.items()}


def model_parser(description: str | None) -> Parser:
    """For the commands that play games."""
    parser = Parser(description)
    parser.add_argument("--model", help=MODEL)
    parser.add_argument("--context", choices=("state", "chat"), help="chat keeps a seat's earlier turns in its prompt")
    parser.add_argument("--view", choices=VIEWS, help="the wording of the prompts [a run's own, or else compact]")
    add_model_flags(parser)
    return parser


def game_policy(args: argparse.Namespace, games: Sequence[str], replies: int) -> Policy:
    """A MARSHAL run plays the way that it was trained, unless flags say otherwise."""
    stored = stored_flags(args.model)
    trained = {name: stored[name] for name in (*WAYS, "rules_version") if "games" in stored}
    name, start = next(iter(starts_of(args.model, trained | given(args, WAYS + MACHINE)).items()))
    growing_chat = (args.context or stored.get("context")) == "chat"
    view = getattr(args, "view", None) or stored.get("view", "compact")
    return load_player(start, games, growing_chat, replies, name, view)
