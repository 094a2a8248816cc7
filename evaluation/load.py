"""`--model` for the evaluation commands: a hub id, a model's folder, or a run's folder."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from flags import Flags
from gameplay.views import VIEWS
from machinery import fingerprint
from reply import Policy
from training import weights
from training.command_line import Parser, PluginParser, add_flag
from training.players import MACHINE as MACHINE
from training.players import WAYS as WAYS
from training.players import load_as_trained
from training.start import ModelSpec, adapter_folder
from training.stored import StoredRun
from training.stored import specs_of as specs_of

MODEL = "a run's folder, a model's folder or a hub id"


def add_model_flags(parser: Parser, names: Sequence[str] = WAYS + MACHINE) -> None:
    for spec in fields(Flags):
        if spec.name in names:
            add_flag(parser, spec)


def given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def fingerprint_of(specs: Mapping[str, ModelSpec]) -> str:
    """Of all the weights that these specs would load, and of how they would compute."""
    parts = []
    for name, spec in specs.items():
        source = spec.flags.init_from
        adapter = adapter_folder(Path(source), name).glob("adapter_*") if source else ()
        base = spec.revision or weights.fingerprint_of(spec.folder)
        parts.append([name, base, fingerprint.of_files(adapter), spec.dtype, spec.device.type])
    return fingerprint.of_value(parts)


def games_of(model: str | None) -> str:
    """Those that a run was trained on, as a comma list. Empty for any other model."""
    run = StoredRun.find(model) if model else None
    if not run:
        return ""
    run.require_plugins()
    return run.flags.get("games", "")


def model_parser(description: str | None) -> Parser:
    """For the commands that play games."""
    parser = PluginParser(description)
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
    settings = given(args, (*WAYS, *MACHINE, "context", "view"))
    return load_as_trained(args.model, games, replies, settings)


# Names from the first release, from before there was a StoredRun.
starts_of = specs_of


def stored_flags(model: str) -> dict[str, Any]:
    run = StoredRun.find(model)
    return run.flags if run else {}


def adapter_names(stored: Mapping[str, Any]) -> tuple[str, ...]:
    return StoredRun(Path(), {"flags": stored}).adapters


def base_of(run: Path, adapter: str) -> str:
    return StoredRun.open(run).base_of(adapter)
