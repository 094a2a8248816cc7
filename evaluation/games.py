"""How well does a policy play? Returns against a fixed opponent, and exploitability in poker."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import ranks
from games import GAMES, Game, Kuhn
from opponents import Strategy, decisions, exploitability, kuhn_equilibrium, random_move
from reply import Policy
from rollout import Episode, ask_for_move, play


def read_strategy(policy: Policy, kind: type[Game], games: int, rng: random.Random) -> Strategy:
    """Exact for a policy that moves at once; otherwise counted from about `games` replies in all."""
    views = decisions(kind)
    if policy.moves_at_once:
        logprobs = policy.move_logprobs([ask_for_move(game) for game in views.values()])
        weights = [[math.exp(x) for x in row] for row in logprobs]
    else:
        tries = max(1, games // len(views))
        asks = [ask_for_move(game, rng.getrandbits(32)) for game in views.values() for _ in range(tries)]
        turns = ranks.split_work(policy.reply, asks)
        counts = Counter((ask.messages, turn.answer) for ask, turn in zip(asks, turns, strict=True))
        # Forfeits are reported apart. The tiny count makes a view with nothing but forfeits uniform.
        weights = [[counts[ask.messages, move] + 1e-9 for move in ask.moves] for ask in asks[::tries]]
    return {
        view: {move: weight / sum(row) for move, weight in zip(game.moves(), row, strict=True)}
        for (view, game), row in zip(views.items(), weights, strict=True)
    }


def evaluate(policy: Policy, names: Sequence[str], games: int, seed: int) -> tuple[dict[str, float], Strategy]:
    """The metrics, and the policy's Kuhn strategy if that is among the games. Every call has the same deals."""
    metrics: dict[str, float] = {}
    strategy: Strategy = {}
    for name in names:
        rng = random.Random(f"{seed}/evaluation/{name}")
        if GAMES[name] is Kuhn:
            strategy = read_strategy(policy, Kuhn, games, rng)
            metrics[f"{name}/exploitability"] = exploitability(Kuhn, strategy)
            if not policy.moves_at_once:
                metrics[f"{name}/exploitability_is_estimate"] = 1
        episodes = [Episode.new(name, rng, model_seats=(index % 2,)) for index in range(games)]
        episodes = ranks.split_work(partial(play, policy=policy, opponent=random_move), episodes)
        finished = [episode for episode in episodes if episode.forfeited_by is None]
        if finished:
            metrics[f"{name}/return_vs_random"] = fmean(e.game.scores()[e.model_seats[0]] for e in finished)
        metrics[f"{name}/forfeits"] = 1 - len(finished) / games
    return metrics, strategy


def kuhn_table(strategy: Strategy) -> str:
    """The strategy beside the range of the equilibria."""
    low, high = kuhn_equilibrium(0), kuhn_equilibrium(1 / 3)
    lines = [f"{'seat':6}{'card':7}{'after':13}{'move':6}{'learned':>8}   equilibrium"]
    order = sorted(decisions(Kuhn).items(), key=lambda item: (item[1].seat, len(item[1].history), item[1].history))
    for view, game in order:
        move = game.moves()[1]
        ends = sorted({f"{equilibrium[view][move]:.2f}" for equilibrium in (low, high)})
        situation = f"{game.seat:<6}{game.deal[game.seat]:7}{', '.join(game.history) or '-':13}"
        lines.append(f"{situation}{move:6}{strategy[view][move]:8.2f}   {' to '.join(ends)}")
    return "\n".join(lines)
