"""A policy's whole poker strategy, read off one view at a time."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from equilibrium import Strategy, decisions, in_proportion, kuhn_equilibrium
from games import Game, Kuhn
from machinery import ranks
from reply import Ask, Policy, Turn
from rollout import ask_for_move


class Uniform:
    """Plays every legal move equally often, with no model."""

    moves_at_once, growing_chat = True, False

    def reply(self, asks: Sequence[Ask]) -> list[Turn]:
        return [Turn((), answer=random.Random(ask.seed).choice(ask.labels)) for ask in asks]

    def move_logprobs(self, asks: Sequence[Ask]) -> list[list[float]]:
        return [[-math.log(len(ask.labels))] * len(ask.labels) for ask in asks]


def previous_decision(game: Game) -> tuple[str, str]:
    """The view that the seat to move last had, and the move that it made there."""
    for length in reversed(range(len(game.history))):
        if (earlier := replace(game, history=game.history[:length])).seat == game.seat:
            return earlier.view(), game.history[length]
    return "", ""


def read_strategy(policy: Policy | Uniform, kind: type[Game], replies: int, rng: random.Random) -> Strategy:
    """Exact for a policy that moves at once; otherwise counted from about `replies` replies, and 4 a view at least."""
    views, strategy = decisions(kind), {}
    made: dict[tuple[str, str | None], Turn] = {}  # a growing chat goes on from a turn that made the earlier move
    for _, level in groupby(views.values(), key=lambda game: len(game.history) if policy.growing_chat else 0):
        asks = {game.view(): ask_for_move(game, 0, made.get(previous_decision(game))) for game in level}
        if policy.moves_at_once:
            weights = [[math.exp(x) for x in row] for row in policy.move_logprobs(list(asks.values()))]
            tries = [(view, replace(ask, labels=(move,))) for view, ask in asks.items() for move in ask.labels]
            tries = tries if policy.growing_chat else []
        else:
            count = max(4, replies // len(views))
            tries = [(view, replace(ask, seed=rng.getrandbits(32))) for view, ask in asks.items() for _ in range(count)]
        turns = ranks.split_work(policy.reply, [ask for _, ask in tries])
        outcomes = [(view, turn.answer) for (view, _), turn in zip(tries, turns, strict=True)]
        made |= dict(zip(outcomes, turns, strict=True))
        if not policy.moves_at_once:  # forfeits are left out, and reported apart
            counts = Counter(outcomes)
            weights = [[counts[view, move] for move in ask.labels] for view, ask in asks.items()]
        for (view, ask), row in zip(asks.items(), weights, strict=True):
            strategy[view] = dict(zip(ask.labels, in_proportion(row), strict=True))
    return strategy


def kuhn_table(strategy: Strategy) -> str:
    """The strategy beside the range of the equilibria."""
    low, high = kuhn_equilibrium(0), kuhn_equilibrium(1 / 3)
    lines = [f"{'seat':6}{'card':7}{'after':13}{'move':6}{'learned':>8}   equilibrium"]
    for game in sorted(decisions(Kuhn).values(), key=lambda g: (g.seat, g.history, g.deck.index(g.deal[g.seat]))):
        view, move = game.view(), game.moves()[1]
        ends = sorted({f"{equilibrium[view][move]:.2f}" for equilibrium in (low, high)})
        situation = f"{game.seat:<6}{game.deal[game.seat]:7}{', '.join(game.history) or '-':13}"
        lines.append(f"{situation}{move:6}{strategy[view][move]:8.2f}   {' to '.join(ends)}")
    return "\n".join(lines)
