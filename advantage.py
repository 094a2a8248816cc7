"""How much better than usual did a turn go? Pure functions from rewards to advantages.

GRPO, Agon   A_i = (R_i − mean(R)) / std(R) within a group of replies to one problem
MARSHAL      R_k = Σ_{j ≥ k} r_j over one seat's turns;  A_k = R_k − mean(R of that game and seat)
--baseline   then also subtracts the mean A of other games' turns in the same situation (ours)

Plain GRPO needs only `group_relative`. The rest is for games, where a *seat* is a player's place,
and a *trajectory* is one seat's turns in one game.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain
from statistics import fmean, pstdev
from typing import Any

Trajectories = Sequence[Sequence[float]]
FLAT = 1e-6  # rewards that differ by less than this differ by rounding alone


def group_relative(rewards: Sequence[float], divide: bool = True) -> list[float]:
    """GRPO's advantage. A group of equal rewards tells nothing, so it gives zeros, not 0 / 0.

    Dr. GRPO does not divide, as that gives most weight to the easiest and hardest problems.

    >>> group_relative([2.5, 0.5]), group_relative([0.35, 0.35, 0.35])
    ([1.0, -1.0], [0.0, 0.0, 0.0])
    """
    mean, deviation = fmean(rewards), pstdev(rewards)
    if deviation <= FLAT:
        return [0.0] * len(rewards)
    return [(reward - mean) / (deviation if divide else 1) for reward in rewards]


def returns_to_go(rewards: Sequence[float]) -> list[float]:
    """For each turn, the sum of its reward and all later ones.

    >>> returns_to_go([1, 0, 2])
    [3, 2, 2]
    """
    return list(accumulate(reversed(rewards)))[::-1]


def centred(rows: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """Each value less its baseline: the mean of all the values in rows with the same key."""
    pools: dict[Hashable, list[float]] = defaultdict(list)
    for key, row in zip(keys, rows, strict=True):
        pools[key] += row
    baselines = {key: fmean(pool) for key, pool in pools.items() if pool}
    result = []
    for key, row in zip(keys, rows, strict=True):
        result.append([value - baselines[key] for value in row])
    return result


def turn_level(rewards: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """MARSHAL's advantage: sum first, centre second.

    `rewards[i]` is one seat's trajectory, and `keys[i]` names its baseline, such as (game, seat). A
    turn is credited only with what came after it. Each seat has its own baseline, because the seats
    of a game expect different returns, and being dealt the better seat is no merit of a move.

    >>> turn_level([[1, 2], [1], [-4]], keys=[("hanabi", 0), ("hanabi", 0), ("hanabi", 1)])
    [[1.0, 0.0], [-1.0], [0.0]]
    """
    return centred([returns_to_go(row) for row in rewards], keys)


def trajectory_level(rewards: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """An ablation, like GRPO but undivided: every turn gets the return of its whole trajectory.

    >>> trajectory_level([[1, 2], [1]], keys=[0, 0])
    [[1.0, 1.0], [-1.0]]
    """
    totals = [[sum(row)] if row else [] for row in rewards]  # a seat may have had no turn
    advantages = []
    for centred_total, row in zip(centred(totals, keys), rewards, strict=True):
        advantages.append([centred_total[0] for _ in row])
    return advantages


def centre_then_sum(rewards: Trajectories, keys: Sequence[Hashable]) -> list[list[float]]:
    """An ablation, process GRPO: centre first, sum second.

    Each turn still to come is charged the mean reward, so a game's length itself counts.

    >>> centre_then_sum([[0, 3], [3]], keys=[0, 0])
    [[-1.0, 1.0], [1.0]]
    """
    return [returns_to_go(row) for row in centred(rewards, keys)]


ESTIMATORS = {
    "turn": turn_level,
    "trajectory": trajectory_level,
    "centre-then-sum": centre_then_sum,
}


def leave_one_out(
    values: Trajectories, situations: Sequence[Sequence[Sequence[Hashable]]]
) -> list[list[float]]:
    """Each value less the mean of other trajectories' values in the same situation.

    `situations[i][k]` describes turn k of trajectory i, from coarsely to finely, by what was fixed
    before its move. Its own trajectory is left out, so the baseline adds no bias. Few turns may
    share a fine situation, so each baseline leans on the coarser one before it:

        finer baseline = (sum of the others' values + coarser baseline) / (number of others + 1)

    For the 4 below, "all" gives (2 + 0) / 2 = 1, and "x" then gives (2 + 1) / 2 = 1.5.

    >>> leave_one_out([[4], [2], [0]], [[("all", "x")], [("all", "x")], [("all", "y")]])
    [[2.5], [-1.0], [-3.0]]
    """
    totals: dict[Hashable, float] = defaultdict(float)
    counts: Counter[Hashable] = Counter()
    for value, keys in zip(chain(*values), chain(*situations), strict=True):
        for key in keys:
            totals[key] += value
            counts[key] += 1

    def baseline_for(keys: Sequence[Hashable], own_turns: list[Any]) -> float:
        baseline = 0.0
        for level, key in enumerate(keys):
            own = [value for value, own_keys in own_turns if own_keys[level] == key]
            total, others = totals[key] - sum(own), counts[key] - len(own)
            if others and level == 0:
                baseline = total / others
            elif others:
                baseline = (total + baseline) / (others + 1)
        return baseline

    advantages = []
    for own_values, own_situations in zip(values, situations, strict=True):
        turns = list(zip(own_values, own_situations, strict=True))
        advantages.append([value - baseline_for(keys, turns) for value, keys in turns])
    return advantages
