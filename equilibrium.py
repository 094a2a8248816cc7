"""Exact answers for small pokers: the best response to a strategy, and an equilibrium.

    exploitability(σ) = (what the best response to σ wins in seat 0 + what it wins in seat 1) / 2

It is 0 at an equilibrium and nowhere else, so it shows progress where self-play's return cannot.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import permutations
from typing import Any

from games import Game, Kuhn

Strategy = Mapping[str, Mapping[str, float]]  # a seat's view -> move -> probability


def deals(kind: type[Game]) -> dict[Game, float]:
    """Every way that the game can start, and its chance."""
    counts = Counter(permutations(kind.deck, kind.cards_used))
    return {kind(deal): count / counts.total() for deal, count in counts.items()}


def decisions(kind: type[Game]) -> dict[str, Game]:
    """Every view that a seat can face, each with one game that shows it."""
    found: dict[str, Game] = {}
    games = list(deals(kind))
    while games := [game for game in games if game.moves()]:
        found |= {game.view(): game for game in games}
        games = [game.after(move) for game in games for move in game.moves()]
    return found


def best_response(games: Mapping[Game, float], seat: int, strategy: Strategy) -> float:
    """The most that `seat` can win. `games` share their moves so far, and map to how likely each is."""
    first = next(iter(games))
    if not first.moves():
        return sum(chance * game.scores()[seat] for game, chance in games.items())
    if first.seat != seat:
        return sum(
            best_response({g.after(move): p * strategy[g.view()][move] for g, p in games.items()}, seat, strategy)
            for move in first.moves()
        )
    alike: dict[str, dict[Game, float]] = defaultdict(dict)  # it must play one move in games that look the same
    for game, chance in games.items():
        alike[game.view()][game] = chance
    return sum(
        max(best_response({g.after(move): p for g, p in group.items()}, seat, strategy) for move in first.moves())
        for group in alike.values()
    )


def exploitability(kind: type[Game], strategy: Strategy) -> float:
    return sum(best_response(deals(kind), seat, strategy) for seat in (0, 1)) / 2


@cache
def kuhn_equilibrium(bluff: float = 1 / 6) -> Strategy:
    """Seat 0 may open with the Jack at any rate `bluff` from 0 to 1/3; the rest follows (Kuhn, 1950)."""
    chips_in = {  # how often to bet or call with the Jack, Queen and King
        (): (bluff, 0, 3 * bluff),
        ("check",): (1 / 3, 0, 1),
        ("bet",): (0, 1 / 3, 1),
        ("check", "bet"): (0, bluff + 1 / 3, 1),
    }
    strategy = {}
    for view, game in decisions(Kuhn).items():
        chance = chips_in[game.history][Kuhn.deck.index(game.deal[game.seat])]
        strategy[view] = dict(zip(game.moves(), (1 - chance, chance), strict=True))
    return strategy


def in_proportion(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


@cache
def cfr(kind: type[Game], iterations: int = 200) -> Strategy:
    """CFR+: at each view, play the moves in proportion to how much one regrets not having played them.

    The average of those strategies, with later ones counting more, approaches an equilibrium.
    """
    views = decisions(kind)
    regrets, totals = ({view: [0.0] * len(game.moves()) for view, game in views.items()} for _ in range(2))

    def unfold(game: Game) -> Any:  # once, so that the loop below never calls the rules
        if not game.moves():
            return game.scores()
        return game.seat, game.view(), [unfold(game.after(move)) for move in game.moves()]

    def value(node: Any, seat: int, own_reach: float, other_reach: float) -> float:
        if len(node) == 2:  # the scores at an ending
            return node[seat]
        mover, view, children = node
        branches = list(zip(current[view], children, strict=True))
        if mover != seat:
            return sum(p * value(child, seat, own_reach, other_reach * p) for p, child in branches)
        values = [value(child, seat, own_reach * p, other_reach) for p, child in branches]
        mean = sum(p * v for p, v in zip(current[view], values, strict=True))
        for index, (p, _) in enumerate(branches):
            regrets[view][index] += other_reach * (values[index] - mean)
            totals[view][index] += iteration * own_reach * p
        return mean

    roots = [(unfold(game), chance) for game, chance in deals(kind).items()]
    for iteration in range(1, iterations + 1):  # noqa: B007 (value reads it)
        for seat in (0, 1):
            regrets.update({view: [max(regret, 0) for regret in row] for view, row in regrets.items()})
            current = {view: in_proportion(row) for view, row in regrets.items()}
            for root, chance in roots:
                value(root, seat, 1, chance)
    return {view: dict(zip(game.moves(), in_proportion(totals[view]), strict=True)) for view, game in views.items()}
