"""The presets. Each lists where it differs from the flags' own defaults, which are `gpu`."""

from itertools import chain
from textwrap import fill
from typing import Any

from sparring.game_tools.catalog import ALL_GAMES
from sparring.loading.lab_model import is_lab_model
from sparring.run.flags import PRESET_NAMES, Flags
from sparring.system.errors import UserError
from sparring.system.flags import option

Values = dict[str, Any]
LAB_EVALUATIONS = 10  # after the first

AGON: dict[str, Values] = {
    "lab": {
        "model": "lab",
        "device": "cpu",
        "dtype": "float32",
        "data": "lab-search",
        "steps": 40,
        "work_tokens": 7,
        "answer_tokens": 2,
        "temperature": 1.0,
        "lr": 4e-3,
        "slots": 128,
        "micro_batch_tokens": 16384,
        "checkpointing": False,
        "validation_problems": 300,
    },
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "data": "short-sums",
        "difficulty": 1,
        "steps": 14,
        "problems": 4,
        "work_tokens": 32,
        "answer_tokens": 6,
        "code_tokens": 48,
        "temperature": 0.7,
        "lr": 3e-4,
        "warmup": 0.05,
        "eval_every": 0,
        "checkpointing": False,
        "eval_problems": 150,
        "validation_problems": 40,
    },
    "gpu": {},
    "paper": {
        "data": "deepmath-hard",
        "steps": 375,
        "decoding": "free",
        "think_tokens": 7168,
        "work_tokens": 992,
        "code_tokens": 1024,
        "eval_every": 125,
    },
}

MARSHAL: dict[str, Values] = {
    "lab": {
        "model": "lab",
        "device": "cpu",
        "dtype": "float32",
        "view": "facts",
        "games": "tictactoe",
        "steps": 500,
        "episodes": 128,
        "temperature": 1.0,
        "lora_rank": 0,
        "lr": 2e-3,
        "work_tokens": 0,
        "kl": 0.0,
        "uniform_kl": 0.2,
        "uniform_kl_decay": 0.04,
        "micro_batch_tokens": 16384,
        "checkpointing": False,
        "eval_games": 500,
        "eval_opponents": "random,perfect",  # a tree search would take longer than the training
    },
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "games": "kuhn",
        "steps": 80,
        "episodes": 1024,
        "temperature": 1.0,
        "lr": 2e-4,
        "adam_beta1": 0.0,  # momentum lags, which makes self-play circle the equilibrium
        "view": "compact",
        "work_tokens": 0,
        "updates": 1,
        "kl": 0.0,
        "checkpointing": False,
        "eval_every": 20,
        "eval_games": 1000,
    },
    "gpu": {},
    "paper": {
        "model": "Qwen/Qwen3-4B",
        "steps": 200,
        "decoding": "free",
        "context": "chat",
        "baseline": "seat",
        "think_tokens": 4064,
        "work_tokens": 0,
        "loss_mean": "trajectory",
        "format_reward": 0.05,
        "brevity_bonus": 0.5,
        "lora_rank": 0,
        "lr": 1e-6,
        "weight_decay": 0.05,
        "updates": 48,
        "kl": 0.2,
        "uniform_kl": 0.0,
        "eval_every": 50,
    },
}

# Kuhn has 12 prompts, however many hands are dealt. In the other games most turns are new.
CPU_LONGER_GAMES = {"adam_beta1": 0.9, "eval_every": 0, "eval_games": 32}
CPU_HANABI = {"steps": 24, "episodes": 16, "lr": 3e-4, "uniform_kl": 0.1}
# With fewer updates or a smaller adapter, the model settles on a habit that ignores the board.
CPU_BOARDS: Values = {
    "steps": 100,
    "episodes": 48,
    "updates": 4,
    "lora_rank": 64,
    "lora_alpha": 64.0,
    "lr": 5e-4,
    "schedule": "linear",
    "uniform_kl": 0.25,
    "uniform_kl_decay": 0.04,
}

# A poker's equilibrium is mixed, so it wants large batches and little momentum. In Kuhn, a
# reference that follows the policy lets the pull towards uniform go almost to nothing.
LAB: dict[str, Values] = {
    "kuhn": {
        "steps": 1300,
        "episodes": 256,
        "baseline": "deal",
        "updates": 1,
        "lr": 4e-4,
        "schedule": "linear",
        "adam_beta1": 0.0,
        "kl": 0.25,
        "reference_every": 100,
        "uniform_kl": 0.05,
        "uniform_kl_decay": 0.1,
    },
    "leduc": {
        "steps": 500,
        "episodes": 512,
        "updates": 1,
        "lr": 1e-3,
        "adam_beta1": 0.5,
        "uniform_kl": 0.4,
        "uniform_kl_decay": 0.4,
    },
    # A hint is worth a fraction of a point, so a strong pull towards uniform would drown it.
    "mini_hanabi": {
        "steps": 500,
        "episodes": 192,
        "lr": 1.5e-3,
        "schedule": "constant",
        "uniform_kl": 0.05,
        "uniform_kl_decay": 0.5,
    },
}
LAB["kuhn3"] = LAB["kuhn"] | {
    "steps": 1000,
    "episodes": 512,
    "baseline": "seat",
    "kl": 0.2,
    "reference_every": 70,
    "uniform_kl": 0.1,
    "uniform_kl_decay": 0.05,
}
LAB["hanabi3"] = LAB["mini_hanabi"] | {"steps": 280}
LAB["public_goods"] = {"steps": 100, "episodes": 64, "eval_opponents": ""}


def preset_for(trainer: str, name: str, games: str | None = None, steps: int = 0) -> Values:
    """MARSHAL's two small presets change with the games, and the lab's with the --steps given."""
    if name not in PRESET_NAMES:
        raise UserError(f"--preset must be one of {', '.join(PRESET_NAMES)}, not {name}.")
    preset = AGON[name] if trainer == "agon" else marshal_preset(name, games)
    if name == "lab":  # its evaluations are quick, so there are enough of them for a curve
        return preset | {"eval_every": max((steps or preset["steps"]) // LAB_EVALUATIONS, 2)}
    return preset


def marshal_preset(name: str, games: str | None) -> Values:
    preset = MARSHAL[name]
    listed = (games or preset.get("games", "")).split(",")
    names = list(dict.fromkeys(game.strip() for game in listed))  # as the trainer reads them
    games = ",".join(names)
    if name in ("lab", "cpu") and "hanabi" not in games:  # only Hanabi is known to need another
        preset = preset | {"baseline": "seat"}
    if name == "lab":
        own = chain(*(ALL_GAMES[game].opponents for game in names if game in ALL_GAMES))
        opponents = ",".join([preset["eval_opponents"], *own])
        return preset | {"eval_opponents": opponents} | LAB.get(games, {})
    if name != "cpu" or games == "kuhn":
        return preset
    if all("hanabi" in game for game in names):
        return preset | CPU_LONGER_GAMES | CPU_HANABI
    shared = {"episodes": max(CPU_BOARDS["episodes"] // len(names), 2)}  # a step stays as large
    return preset | CPU_LONGER_GAMES | CPU_BOARDS | shared


# The flags that decide the method, as each paper has them. Sizes and budgets are not among them.
AS_PUBLISHED: dict[str, Values] = {
    "agon": {"method": "agon", "exchange": "text", "drafter_penalty": False, "decoding": "free"},
    "marshal": {
        "advantage": "turn",
        "baseline": "seat",
        "shared_baseline": False,
        "opponent": "self",
        "uniform_kl": 0,
        **{
            name: MARSHAL["paper"][name]
            for name in ("decoding", "context", "loss_mean", "kl", "format_reward", "brevity_bonus")
        },
    },
}


def departures(flags: Flags) -> str:
    """Where a run differs from the paper's method, and which of the code it leaves idle."""
    own = {name: getattr(flags, name) for name in AS_PUBLISHED[flags.trainer]}
    papers = {name: x for name, x in AS_PUBLISHED[flags.trainer].items() if own[name] != x}
    listed = ", ".join(f"{option(name)} {own[name]} (paper: {x})" for name, x in papers.items())
    lines = [f"Unlike the paper: {listed}."] if listed else []
    if flags.updates == 1:
        lines.append("With --updates 1 the ratio is 1, so the clips do nothing.")
    if is_lab_model(flags.model):
        lines.append(
            "The lab's model is not shown rules or instructions, so their wording has no effect."
        )
    return "\n".join(fill(line, 100, break_on_hyphens=False) for line in lines)
