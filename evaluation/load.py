"""`--model` for the evaluation commands: a model, or a run's folder, which plays the way that it was trained."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from flags import Flags, Parser, option
from reply import Policy
from run import read_flags
from start import Start
from weights import read_json

WAYS = ("decoding", "think_tokens", "work_tokens", "answer_tokens", "temperature")  # a run's own, unless given
MACHINE = ("device", "dtype", "memory_gb", "slots", "context_tokens")


def model_parser(description: str | None) -> Parser:
    parser = Parser(description=description, allow_abbrev=False)
    parser.add_argument("--model", help="a run's folder, a model's folder or a hub id")
    parser.add_argument("--context", choices=("state", "chat"), help="chat keeps a seat's earlier turns in its prompt")
    for spec in fields(Flags):
        if spec.name in WAYS + MACHINE:
            kind: Any = spec.type
            parser.add_argument(option(spec.name), type=kind, help=spec.metadata["help"])
    return parser


def run_flags(model: str | None) -> dict[str, Any]:
    """The flags of the run in this folder; empty if it is not a run's folder."""
    config = Path(model or "", "config.json")
    trainer = read_json(config).get("trainer") if model and config.is_file() else None
    return read_flags(config.parent, trainer) if trainer else {}


def game_policy(args: argparse.Namespace, names: Sequence[str], replies: int) -> Policy:
    stored = run_flags(args.model)
    # A model with no adapter gets the smallest one, which starts as zero.
    flags = {"model": args.model, "lora_rank": 1, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    if stored.get("lora_rank"):
        flags |= {name: stored[name] for name in ("model", "lora_rank", "lora_alpha")} | {"init_from": args.model}
    elif stored:
        flags["model"] = str(Path(args.model, "model", "policy" if "games" in stored else "a"))
    if "games" in stored:
        flags |= {name: stored[name] for name in WAYS}
    flags |= {name: value for name in WAYS + MACHINE if (value := getattr(args, name)) is not None}
    return Start(Flags(**flags)).game_policy(names, (args.context or stored.get("context")) == "chat", replies)
