"""How MARSHAL's two small presets change with the games that are played."""

from collections.abc import Mapping

from games import GAMES

# Kuhn has 12 prompts, however many hands are dealt. In the other games most turns are new.
CPU_LONGER_GAMES = {"episodes": 16, "adam_beta1": 0.9, "eval_every": 0, "eval_games": 32}
CPU_BOARDS = {"steps": 120, "lr": 4e-4, "uniform_kl": 0.03}
CPU_HANABI = {"steps": 24, "lr": 3e-4, "uniform_kl": 0.1}

# A poker's equilibrium is mixed, so it wants large batches and little momentum. In Kuhn, a
# reference that follows the policy lets the pull towards uniform go almost to nothing.
LAB: dict[str, dict[str, object]] = {
    "kuhn": {
        "steps": 1300,
        "episodes": 512,
        "updates": 1,
        "lr": 5e-4,
        "adam_beta1": 0.0,
        "kl": 0.25,
        "reference_every": 100,
        "uniform_kl": 0.05,
        "uniform_kl_decay": 0.1,
        "eval_every": 260,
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
        "advantage": "trajectory",  # docs/lab.md compares it with MARSHAL's own
        "lr": 1.5e-3,
        "schedule": "constant",
        "uniform_kl": 0.05,
        "uniform_kl_decay": 0.5,
        "eval_every": 100,
    },
}
LAB["kuhn3"] = LAB["kuhn"] | {
    "steps": 1000,
    "lr": 4e-4,
    "schedule": "linear",
    "kl": 0.2,
    "reference_every": 70,
    "uniform_kl": 0.1,
    "uniform_kl_decay": 0.05,
    "eval_every": 250,
}
LAB["hanabi3"] = LAB["mini_hanabi"] | {"steps": 280, "eval_every": 140}
LAB["public_goods"] = {"steps": 100, "episodes": 64, "eval_every": 25, "eval_opponents": ""}


def settings_for(preset: str, games: str) -> Mapping[str, object]:
    if preset == "lab":
        own = [
            label for name in games.split(",") if name in GAMES for label in GAMES[name].opponents
        ]
        opponents = {"eval_opponents": ",".join(["random", "perfect", *own])} if own else {}
        return opponents | LAB.get(games, {})
    if preset == "cpu" and games != "kuhn":
        return CPU_LONGER_GAMES | (CPU_HANABI if "hanabi" in games else CPU_BOARDS)
    return {}
