"""How much better than usual did a turn go? Pure functions from rewards to advantages.

MARSHAL   R_k = Σ_{j ≥ k} r_j over one seat's own turns;  A_k = R_k − mean(R of that game and seat)
Agon      A_i = (R_i − mean(R)) / std(R) within a group of replies to one problem
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from statistics import fmean, pstdev

FLAT = 1e-6  # rewards that differ by less than this differ by rounding alone


def returns_to_go(rewards: Sequence[float]) -> list[float]:
    """
    >>> returns_to_go([1, 0, 2])
    [3, 2, 2]
    """
    return list(accumulate(reversed(rewards)))[::-1]


def turn_level(rewards: Sequence[Sequence[float]], keys: Sequence[Hashable]) -> list[list[float]]:
    """Sum first, centre second. `rewards[i]` is one seat's trajectory, and `keys[i]` its (game, seat).

    A turn is credited only with what came after it. Each seat has its own baseline, because the seats
    of a game expect different returns, and being dealt the better seat is no merit of a move.

    >>> turn_level([[1, 2], [1], [-4]], keys=[("hanabi", 0), ("hanabi", 0), ("hanabi", 1)])
    [[1.0, 0.0], [-1.0], [0.0]]
    """
    returns = [returns_to_go(trajectory) for trajectory in rewards]
    pools: dict[Hashable, list[float]] = defaultdict(list)
    for key, trajectory in zip(keys, returns, strict=True):
        pools[key] += trajectory
    baselines = {key: fmean(pool) for key, pool in pools.items() if pool}
    return [[value - baselines[key] for value in trajectory] for key, trajectory in zip(keys, returns, strict=True)]


def group_relative(rewards: Sequence[float]) -> list[float]:
    """A flat group says nothing about which reply was better, so it gives zeros and not noise / noise.

    >>> group_relative([2.5, 0.5]), group_relative([0.35, 0.35, 0.35])
    ([1.0, -1.0], [0.0, 0.0, 0.0])
    """
    mean, deviation = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / deviation if deviation > FLAT else 0.0 for reward in rewards]
