"""`--model` for the evaluation commands: a hub id, a model's folder, or a run's folder."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from flags import Flags
from gameplay.views import VIEWS
from reply import Policy
from training.command_line import Parser, add_flag
from training.start import ModelSpec, load_player
from training.stored import StoredRun, specs_for

WAYS = ("decoding", "think_tokens", "work_tokens", "answer_tokens", "temperature")
MACHINE = ("device", "dtype", "memory_gb", "slots", "context_tokens", "graphs", "compile")
MODEL = "a run's folder, a model's folder or a hub id"


def add_model_flags(parser: Parser, names: Sequence[str] = WAYS + MACHINE) -> None:
    for spec in fields(Flags):
        if spec.name in names:
            add_flag(parser, spec)


def given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def fingerprint(model: str) -> list[int]:
    """It changes when a run is trained further, so that old answers are not taken for new ones."""
    weights = sorted(Path(model).expanduser().glob("*/*/*.safetensors"))
    return [path.stat().st_mtime_ns for path in weights]


def specs_of(model: str, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """Each adapter of a run, on its base; or a plain model, under the name "policy"."""
    run = StoredRun.find(model)
    return run.specs(settings) if run else specs_for({"policy": model}, settings)


def model_parser(description: str | None) -> Parser:
    """For the commands that play games."""
    parser = Parser(description)
    parser.add_argument("--model", help=MODEL)
    parser.add_argument(
        "--context",
        choices=("state", "chat"),
        help="chat keeps a seat's earlier turns in its prompt",
    )
    parser.add_argument(
        "--view", choices=VIEWS, help="the wording of the prompts [a run's own, or else compact]"
    )
    add_model_flags(parser)
    return parser


def game_policy(args: argparse.Namespace, games: Sequence[str], replies: int) -> Policy:
    """A MARSHAL run plays the way that it was trained, unless flags say otherwise."""
    run = StoredRun.find(args.model)
    stored = run.flags if run else {}
    trained = {name: stored[name] for name in (*WAYS, "rules_version") if "games" in stored}
    name, spec = next(iter(specs_of(args.model, trained | given(args, WAYS + MACHINE)).items()))
    growing_chat = (args.context or stored.get("context")) == "chat"
    view = getattr(args, "view", None) or stored.get("view", "compact")
    return load_player(spec, games, growing_chat, replies, name, view)


# Names from the first release, from before there was a StoredRun.
starts_of = specs_of


def stored_flags(model: str) -> dict[str, Any]:
    run = StoredRun.find(model)
    return run.flags if run else {}


def adapter_names(stored: Mapping[str, Any]) -> tuple[str, ...]:
    return StoredRun(Path(), {"flags": stored}).adapters


def base_of(run: Path, adapter: str) -> str:
    return StoredRun.open(run).base_of(adapter)
