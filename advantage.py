"""How much better than usual did a turn go? Pure functions from rewards to advantages.

MARSHAL   R_k = Σ_{j ≥ k} r_j over one seat's own turns;  A_k = R_k − mean(R of that game and seat)
Agon      A_i = (R_i − mean(R)) / std(R) within a group of replies to one problem
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from statistics import fmean, pstdev

Trajectories = Sequence[Sequence[float]]
FLAT = 1e-6  # rewards that differ by less than this differ by rounding alone


def returns_to_go(rewards: Sequence[float]) -> list[float]:
    """
    >>> returns_to_go([1, 0, 2])
    [3, 2, 2]
    """
    return list(accumulate(reversed(rewards)))[::-1]


def centred(rows: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """Each value less the mean of all the values in rows with the same key."""
    pools: dict[Hashable, list[float]] = defaultdict(list)
    for key, row in zip(keys, rows, strict=True):
        pools[key] += row
    baselines = {key: fmean(pool) for key, pool in pools.items() if pool}
    return [[value - baselines[key] for value in row] for key, row in zip(keys, rows, strict=True)]


def turn_level(rewards: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """Sum first, centre second. `rewards[i]` is one seat's trajectory, and `keys[i]` its (game, seat).

    A turn is credited only with what came after it. Each seat has its own baseline, because the seats
    of a game expect different returns, and being dealt the better seat is no merit of a move.

    >>> turn_level([[1, 2], [1], [-4]], keys=[("hanabi", 0), ("hanabi", 0), ("hanabi", 1)])
    [[1.0, 0.0], [-1.0], [0.0]]
    """
    return centred([returns_to_go(row) for row in rewards], keys)


def trajectory_level(rewards: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """An ablation, plain GRPO: every turn gets the whole trajectory's return, even what came before it.

    >>> trajectory_level([[1, 2], [1]], keys=[0, 0])
    [[1.0, 1.0], [-1.0]]
    """
    totals = centred([[sum(row)] if row else [] for row in rewards], keys)
    return [total * len(row) for total, row in zip(totals, rewards, strict=True)]


def centre_then_sum(rewards: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """An ablation, process GRPO: each turn still to come is charged the mean reward, so length itself counts.

    >>> centre_then_sum([[0, 3], [3]], keys=[0, 0])
    [[-1.0, 1.0], [1.0]]
    """
    return [returns_to_go(row) for row in centred(rewards, keys)]


ESTIMATORS = {"turn": turn_level, "trajectory": trajectory_level, "centre-then-sum": centre_then_sum}


def group_relative(rewards: Sequence[float]) -> list[float]:
    """A flat group says nothing about which reply was better, so it gives zeros and not noise / noise.

    >>> group_relative([2.5, 0.5]), group_relative([0.35, 0.35, 0.35])
    ([1.0, -1.0], [0.0, 0.0, 0.0])
    """
    mean, deviation = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / deviation if deviation > FLAT else 0.0 for reward in rewards]
