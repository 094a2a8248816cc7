"""Monte Carlo tree search for in-a-row games, on many positions at once.

One simulation walks down from the root by UCT, mean value + c·√(ln parent's visits / visits), adds
a node, values it by random playouts, and credits every node on the way. Each array has a row for
each position, so a thousand games take the same few NumPy calls as one, and an evaluation does not
wait for its opponent.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from games import TicTacToe
from sparring.game_tools.in_a_row import InARow, as_bits

EXPLORATION, PLAYOUTS = 2.0, 10
Ints = NDArray[np.int64]


def roll(dice: Ints) -> NDArray[np.float64]:
    """Numbers in [0, 1). Each row has its own generator, so no game depends on its neighbours."""
    dice *= 6364136223846793005
    dice += 1442695040888963407
    return ((dice >> 33) & 0x7FFFFFFF) / 2**31


def pick(allowed: NDArray[np.bool_], dice: Ints) -> Ints:
    """[rows, moves] -> [rows], one of the allowed moves at random."""
    counts = allowed.cumsum(axis=1, dtype=np.int8)
    return (counts > (roll(dice) * counts[:, -1]).astype(np.int8)[:, None]).argmax(axis=1)


def play_out(
    kind: type[InARow], lanes: Ints, mine: Ints, theirs: Ints, dice: Ints
) -> NDArray[np.float64]:
    """The result of random play, for the seat that has just moved."""
    results = np.zeros(len(mine))
    rows = np.arange(len(mine))
    sign, board = 1, np.bitwise_or.reduce(lanes)
    while True:
        won = kind.has_line(theirs)
        results[rows[won]] = sign
        going = ~won & ((mine | theirs) != board)
        if not going.any():
            return results
        rows, mine, theirs, dice = rows[going], mine[going], theirs[going], dice[going]
        empty = ~(mine | theirs)
        free = lanes[pick(lanes & empty[:, None] != 0, dice)] & empty
        mine, theirs = theirs, mine | (free & -free)
        sign = -sign


def search(
    positions: Sequence[InARow | TicTacToe], seeds: Sequence[int], simulations: int
) -> list[str]:
    """The most visited move in each of these positions of one game."""
    games = list(map(as_bits, positions))
    kind, count = type(games[0]), len(games)
    lanes, dice = np.array(list(kind.lanes.values())), np.array(seeds)
    generators = map(np.random.default_rng, seeds)
    playout_dice = np.concatenate([rng.integers(2**63, size=PLAYOUTS) for rng in generators])
    # Node 0 is the root, and simulation n adds node n. Values are for the seat that makes the move.
    children, visits = np.zeros((2, count, simulations + 1, len(lanes)), dtype=np.int32)
    values = np.zeros(visits.shape, dtype=np.float32)
    roots = np.array([game.cells for game in games]).T

    for simulation in range(1, simulations + 1):
        mine, theirs = roots.copy()
        depth = np.zeros(count, dtype=np.int64)
        rows = np.arange(count)
        nodes = np.zeros(count, dtype=np.int32)
        path = []
        while len(rows):
            empty = ~(mine | theirs)[rows]
            tried = visits[rows, nodes]
            local_dice = dice[rows]
            legal = lanes & empty[:, None] != 0
            n = np.maximum(tried, 1)
            bonus = EXPLORATION * np.sqrt(np.log(tried.sum(axis=1, keepdims=True) + 1) / n)
            score = np.where(tried == 0, np.inf, values[rows, nodes] / n + bonus)
            score = np.where(legal, score, -np.inf)
            moves = pick(score == score.max(axis=1, keepdims=True), local_dice)
            free = lanes[moves] & empty
            mine[rows], theirs[rows] = theirs[rows], mine[rows] | (free & -free)
            dice[rows] = local_dice
            depth[rows] += 1
            path.append((rows, nodes, moves))
            below = children[rows, nodes, moves]
            children[rows, nodes, moves] = np.where(below == 0, simulation, below)
            lane_has_more = free & (free - 1) != 0
            has_room = (legal.sum(axis=1) > 1) | lane_has_more
            going = (below != 0) & ~kind.has_line(theirs[rows]) & has_room
            rows, nodes = rows[going], below[going]

        roll(playout_dice)
        # scrambled, or each playout would repeat the last one's rolls.
        streams = playout_dice ^ (playout_dice >> 29)
        result = play_out(kind, lanes, mine.repeat(PLAYOUTS), theirs.repeat(PLAYOUTS), streams)
        result = result.reshape(count, PLAYOUTS).mean(axis=1)
        for level, (rows, nodes, moves) in enumerate(path, start=1):
            visits[rows, nodes, moves] += 1
            is_other_seat = (depth[rows] - level) % 2
            values[rows, nodes, moves] += np.where(is_other_seat, -result[rows], result[rows])

    tie_break = values[:, 0] / np.maximum(visits[:, 0], 1) / 3  # less than half a visit
    return [list(kind.lanes)[move] for move in (visits[:, 0] + tie_break).argmax(axis=1)]
