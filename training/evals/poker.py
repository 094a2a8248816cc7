"""A policy's whole poker strategy, read off one view at a time."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from equilibrium import Strategy, decisions, in_proportion, kuhn_equilibrium
from games import Game, Kuhn, Leduc
from machinery import ranks
from machinery.compat import keep_keywords
from machinery.errors import UserError
from multiplayer import Kuhn3
from reply import ChatRequest, Policy, Turn
from rollout import move_request, view_of

POKERS = (Kuhn, Leduc, Kuhn3)  # small enough for an exact best response


class Uniform:
    """Plays every legal move equally often, with no model."""

    moves_at_once, growing_chat = True, False

    def reply(self, requests: Sequence[ChatRequest]) -> list[Turn]:
        if not all(request.labels for request in requests):
            raise UserError("free text has no uniform play. Pass --model in place of --policy.")
        return [Turn((), answer=random.Random(r.seed).choice(r.labels)) for r in requests]

    def move_logprobs(self, requests: Sequence[ChatRequest]) -> list[list[float]]:
        return [[-math.log(len(request.labels))] * len(request.labels) for request in requests]


def previous_decision(game: Game) -> tuple[str, str]:
    """The view that the seat to move last had, and the move that it made there."""
    for length in reversed(range(len(game.history))):
        if (earlier := replace(game, history=game.history[:length])).seat == game.seat:
            return earlier.view(), game.history[length]
    return "", ""


def samples_per_view(replies: int, views: int) -> int:
    """Noise looks like weakness, so the few views of Kuhn get many samples each.

    An equilibrium's exploitability comes out at 0.1 with 5 samples a view, and 0.025 with 85.
    """
    return max(4, replies // views, min(16 * replies // views, 128))


def move_chances(
    policy: Policy | Uniform, requests: Sequence[ChatRequest]
) -> list[tuple[Turn, dict[str, float]]]:
    """A reply to each request, and each move's chance given what was written before the move."""
    turns = policy.reply(requests)
    if isinstance(policy, Policy) and policy.guided:
        rows = policy.next_token_logprobs(
            [
                (turn.context, policy.tokens_of(request.labels))
                for turn, request in zip(turns, requests, strict=True)
            ]
        )
        chances = [
            dict(zip(request.labels, map(math.exp, row), strict=True))
            for request, row in zip(requests, rows, strict=True)
        ]
    # A free reply has no one token that is its move. Forfeits are left out, and reported apart.
    else:
        chances = [{turn.answer: 1.0} if turn.answer else {} for turn in turns]
    return list(zip(turns, chances, strict=True))


def read_strategy(
    policy: Policy | Uniform, kind: type[Game], replies: int, rng: random.Random
) -> Strategy:
    """Exact for a policy that moves at once; otherwise a mean over `replies` replies or more."""
    views = decisions(kind)
    weights: dict[str, Counter[str]] = defaultdict(Counter)
    # A growing chat goes on from a turn that made the earlier move.
    made: dict[tuple[str, str | None], Turn] = {}
    for _, level in groupby(
        views.values(), key=lambda game: len(game.history) if policy.growing_chat else 0
    ):
        requests = {
            g.view(): move_request(g, 0, made.get(previous_decision(g)), view_of(policy))
            for g in level
        }
        if policy.moves_at_once:
            for (view, request), row in zip(
                requests.items(), policy.move_logprobs(list(requests.values())), strict=True
            ):
                weights[view].update(dict(zip(request.labels, map(math.exp, row), strict=True)))
                for move in request.labels if policy.growing_chat else ():
                    [made[view, move]] = policy.reply([replace(request, labels=(move,))])
            continue
        sampled = [view for view in requests for _ in range(samples_per_view(replies, len(views)))]
        tries = [replace(requests[view], seed=rng.getrandbits(32)) for view in sampled]
        for view, (turn, chances) in zip(
            sampled, ranks.split_work(partial(move_chances, policy), tries), strict=True
        ):
            weights[view].update(chances)
            made[view, turn.answer] = turn

    strategy = {}
    for view, game in views.items():
        shares = in_proportion([weights[view][move] for move in game.moves()])
        strategy[view] = dict(zip(game.moves(), shares, strict=True))
    return strategy


def kuhn_table(strategy: Strategy) -> str:
    """The strategy beside the range of the equilibria."""
    low, high = kuhn_equilibrium(0), kuhn_equilibrium(1 / 3)
    lines = [f"{'seat':6}{'card':7}{'after':13}{'move':6}{'learned':>8}   equilibrium"]
    for game in sorted(
        decisions(Kuhn).values(), key=lambda g: (g.seat, g.history, g.deck.index(g.deal[g.seat]))
    ):
        view, move = game.view(), game.moves()[1]
        ends = sorted({f"{equilibrium[view][move]:.2f}" for equilibrium in (low, high)})
        situation = f"{game.seat:<6}{game.deal[game.seat]:7}{', '.join(game.history) or '-':13}"
        lines.append(f"{situation}{move:6}{strategy[view][move]:8.2f}   {' to '.join(ends)}")
    return "\n".join(lines)


# Names from the first release.
keep_keywords(Uniform, asks="requests")
