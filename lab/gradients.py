"""How far is each estimator from the exact policy gradient? In Kuhn poker that can be computed.

The policy is a table with one logit for each view, here a random one. The exact gradient is

    Σ over every way to play a hand of  its chance · Σ over its turns of  return · ∂ log π(move)

An estimate takes a batch of hands, with advantages in place of the returns.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluation.charts import Curve, figure, write_plot
from evaluation.tables import as_text
from games import Game, Kuhn
from reply import Turn
from rollout import Episode
from sampler import Sample
from sparring.game_tools.tree import deals, decisions
from sparring.run.command_line import Parser
from sparring.system.errors import one_line_errors
from train_marshal import MarshalFlags, assign_credit

ESTIMATES: dict[str, dict[str, Any]] = {
    "one return a game, one baseline": {"advantage": "trajectory", "shared_baseline": True},
    "one return a game, by seat": {"advantage": "trajectory"},
    "turn-level, one baseline": {"shared_baseline": True},
    "turn-level, by seat (MARSHAL)": {},
    **{f"turn-level, by {name}": {"baseline": name} for name in ("index", "view", "deal")},
    "centre, then sum": {"advantage": "centre-then-sum"},
}
VIEWS = list(decisions(Kuhn))
Vector = NDArray[np.float64]  # [views]


def hands(chances: Vector, game: Game) -> Iterator[tuple[Game, float]]:
    """Every ending from here, with its chance. `chances` are those of each view's second move."""
    if not game.moves():
        yield game, 1.0
    for index, move in enumerate(game.moves()):
        p = chances[VIEWS.index(game.view())]
        for ending, chance in hands(chances, game.after(move)):
            yield ending, chance * (p if index else 1 - p)


def replayed(ending: Game) -> Episode:
    episode = Episode("kuhn", Kuhn(ending.deal), random.Random(0))
    for move in ending.history:
        view = VIEWS.index(episode.game.view())
        episode.take(Turn((view,), samples=[Sample(1, 0, 0.0)], answer=move))
    return episode


def gradient(turns: Iterable[Turn], chances: Vector) -> Vector:
    total = np.zeros(len(VIEWS))
    for turn in turns:
        [view] = turn.prompt
        p = chances[view]
        is_second_move = turn.answer == turn.game.moves()[1]
        slope = 1 - p if is_second_move else -p  # ∂ log π(move) / ∂ logit
        total[view] += turn.advantage * slope
    return total


def errors(names: Iterable[str], size: int, batches: int, seed: int) -> dict[str, Vector]:
    """For each estimator, [batches, views]: its estimate from `size` hands, less the exact one."""
    rng = random.Random(seed)
    exact = np.zeros(len(VIEWS))
    chances = np.array([rng.uniform(0.1, 0.9) for _ in VIEWS])
    endings = {end: p * q for deal, p in deals(Kuhn).items() for end, q in hands(chances, deal)}
    for ending, chance in endings.items():
        turns = [replace(x, advantage=ending.scores()[x.seat]) for x in replayed(ending).turns]
        exact += chance * gradient(turns, chances)

    flags_of = {name: replace(MarshalFlags(baseline="seat"), **ESTIMATES[name]) for name in names}
    found: dict[str, list[Vector]] = {name: [] for name in names}
    for _ in range(batches):
        episodes = list(map(replayed, rng.choices(list(endings), list(endings.values()), k=size)))
        for name, flags in flags_of.items():
            turns = assign_credit(episodes, flags)
            found[name].append(gradient(turns, chances) / size - exact)
    return {name: np.array(rows) / np.linalg.norm(exact) for name, rows in found.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("gradients.svg"), help="[gradients.svg]")
    with one_line_errors():
        out = parser.parse_args(argv).out
        sizes = (8, 32, 128)
        curves: dict[str, Curve] = {name: {} for name in ESTIMATES}
        for size in sizes:  # times the hands, so that an unbiased estimator's curve levels off
            seeds = [errors(ESTIMATES, size, 2560 // size, seed) for seed in range(5)]
            for name, curve in curves.items():
                mean = fmean(size * (own[name] ** 2).sum(axis=1).mean() for own in seeds)
                curve[size] = (mean, mean, mean)
        print(as_text([[name, *(f"{x[0]:.1f}" for x in c.values())] for name, c in curves.items()]))
        write_plot(out, figure({"relative squared error × hands": curves}, x_label="hands"))


if __name__ == "__main__":
    main()
