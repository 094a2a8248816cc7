"""A policy's whole poker strategy, read off one view at a time."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from games import Game, Kuhn
from reply import ChatRequest, Policy, Turn
from rollout import move_request
from sampler import Ids, Request
from sparring.game_tools.equilibrium import Strategy, decisions, in_proportion, kuhn_equilibrium
from sparring.game_tools.held_out import Leduc
from sparring.game_tools.multiplayer import Kuhn3
from sparring.measures.blind import Uniform
from sparring.system import ranks

POKERS = (Kuhn, Leduc, Kuhn3)  # small enough for an exact best response


def moves_at_once(policy: Policy) -> bool:
    """With nothing written before a move, one forward pass gives the exact chance of each."""
    return policy.guided and policy.think_tokens == policy.rationale_tokens == 0


def chances_after(
    policy: Policy, contexts: Sequence[Ids], requests: Sequence[ChatRequest]
) -> list[dict[str, float]]:
    """The chance of each of a request's moves, if it is the next token after its context."""
    pairs = zip(contexts, requests, strict=True)
    asked = [Request(ids, 1, choices=policy.chat.labels(r.labels)) for ids, r in pairs]
    policy.sampler.model.use(policy.adapter)
    rows = policy.sampler.choice_logprobs(asked, policy.sampling.temperature)
    found = zip(requests, rows, strict=True)
    return [dict(zip(r.labels, map(math.exp, row), strict=True)) for r, row in found]


def previous_decision(game: Game) -> tuple[str, str]:
    """The view that the seat to move last had, and the move that it made there."""
    for length in reversed(range(len(game.history))):
        earlier = replace(game, history=game.history[:length])
        if earlier.seat == game.seat:
            return earlier.view(), game.history[length]
    return "", ""


def samples_per_view(replies: int, views: int) -> int:
    """Noise looks like weakness, so the few views of Kuhn get many samples each.

    An equilibrium's exploitability comes out at 0.1 with 5 samples a view, and 0.025 with 85.
    """
    return max(4, replies // views, min(16 * replies // views, 128))


def move_chances(policy: Policy, requests: Sequence[ChatRequest]) -> list[tuple[Turn, Any]]:
    """A reply to each request, and each move's chance given what was written before the move."""
    turns = policy.reply(requests)
    if isinstance(policy, Uniform):
        evenly = [dict.fromkeys(policy.moves(request), 1) for request in requests]
        return list(zip(turns, evenly, strict=True))
    if not policy.guided:  # no one token is its move; forfeits are left out, and reported apart
        return [(turn, {turn.answer: 1.0} if turn.answer else {}) for turn in turns]
    chances = chances_after(policy, [turn.context for turn in turns], requests)
    return list(zip(turns, chances, strict=True))


def read_strategy(policy: Policy, kind: type[Game], replies: int, rng: random.Random) -> Strategy:
    """Exact for a policy that moves at once; otherwise a mean over `replies` replies or more."""
    views = decisions(kind)
    weights: dict[str, Counter[str]] = defaultdict(Counter)
    samples = 1 if moves_at_once(policy) else samples_per_view(replies, len(views))
    # A growing chat goes on from a turn that made the earlier move, so it is read level by level.
    made: dict[tuple[str, str | None], Turn] = {}

    def level_of(game: Game) -> int:
        return len(game.history) if policy.growing_chat else 0

    for _, level in groupby(views.values(), level_of):
        asked = [game for game in level for _ in range(samples)]
        requests = []
        for game in asked:
            earlier = made.get(previous_decision(game))
            requests.append(move_request(game, rng.getrandbits(32), earlier, policy.view))
        found = ranks.split_work(partial(move_chances, policy), requests)
        for game, request, (turn, chances) in zip(asked, requests, found, strict=True):
            weights[game.view()].update(chances)
            made[game.view(), turn.answer] = turn
            if policy.growing_chat and samples == 1:
                for move in request.labels:
                    [made[game.view(), move]] = policy.reply([replace(request, labels=(move,))])

    strategy = {}
    for view, game in views.items():
        shares = in_proportion([weights[view][move] for move in game.moves()])
        strategy[view] = dict(zip(game.moves(), shares, strict=True))
    return strategy


def kuhn_table(strategy: Strategy) -> str:
    """The strategy beside the range of the equilibria."""
    low, high = kuhn_equilibrium(0), kuhn_equilibrium(1 / 3)
    lines = [f"{'seat':6}{'card':7}{'after':13}{'move':6}{'learned':>8}   equilibrium"]
    by_card = sorted(decisions(Kuhn).values(), key=lambda g: g.deck.index(g.deal[g.seat]))
    for game in sorted(by_card, key=lambda game: (game.seat, game.history)):
        view, move = game.view(), game.moves()[1]
        ends = sorted({f"{equilibrium[view][move]:.2f}" for equilibrium in (low, high)})
        situation = f"{game.seat:<6}{game.deal[game.seat]:7}{', '.join(game.history) or '-':13}"
        lines.append(f"{situation}{move:6}{strategy[view][move]:8.2f}   {' to '.join(ends)}")
    return "\n".join(lines)
