"""Exact answers for small pokers: the best response to a strategy, and an equilibrium.

    NashConv(σ)       = the sum, over the seats, of what the best response to σ wins there
    exploitability(σ) = NashConv(σ) / seats

The pokers are zero-sum, so this is what the seats could gain, each by changing its own play. It is
0 at an equilibrium and nowhere else, so it shows progress where self-play's return cannot.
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
    """The most that `seat` can win while the other seats follow `strategy`.

    `games` have the same moves so far and differ in their deals. Each maps to how likely it is.
    """
    first = next(iter(games))
    if not first.moves():
        return sum(chance * game.scores()[seat] for game, chance in games.items())

    def value_after(move: str, reached: Mapping[Game, float]) -> float:
        later = {game.after(move): chance for game, chance in reached.items()}
        return best_response(later, seat, strategy)

    total = 0.0
    if first.seat != seat:
        for move in first.moves():
            reached = {game: chance * strategy[game.view()][move] for game, chance in games.items()}
            total += value_after(move, reached)
        return total

    # The seat must make the same move in games that look the same to it: an information set.
    information_sets: dict[str, dict[Game, float]] = defaultdict(dict)
    for game, chance in games.items():
        information_sets[game.view()][game] = chance
    for information_set in information_sets.values():
        total += max(value_after(move, information_set) for move in first.moves())
    return total


def nash_conv(kind: type[Game], strategy: Strategy) -> float:
    return sum(best_response(deals(kind), seat, strategy) for seat in range(kind.players))


def exploitability(kind: type[Game], strategy: Strategy) -> float:
    return nash_conv(kind, strategy) / kind.players


@cache
def kuhn_equilibrium(bluff: float = 1 / 6) -> Strategy:
    """Seat 0 may bet the Jack at any rate from 0 to 1/3, and the rest follows (Kuhn, 1950)."""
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
    """Weights as probabilities. If all are 0, they are equal."""
    total = sum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


@cache
def cfr(kind: type[Game], iterations: int = 200) -> Strategy:
    """CFR+: at each view, play each move in proportion to the regret of not having played it.

    The average of those strategies, with later ones counting more, approaches an equilibrium.
    That is proved for two players. For Kuhn with three it is found to hold too.
    """
    views = decisions(kind)
    regrets = {view: [0.0] * len(game.moves()) for view, game in views.items()}
    totals = {view: [0.0] * len(game.moves()) for view, game in views.items()}  # for the average
    current: dict[str, list[float]] = {}

    def unfold(game: Game) -> Any:
        """The game's tree as nested tuples, so that the loop below never calls the rules."""
        if not game.moves():
            return list(game.scores())
        return game.seat, game.view(), [unfold(game.after(move)) for move in game.moves()]

    def value(node: Any, seat: int, reach: float, other_reach: float, weight: int) -> float:
        """What `seat` expects from here, adding to its regrets on the way.

        A reach is the chance that a side's own choices lead here. The deal counts as the other's.
        """
        if isinstance(node, list):  # the scores at an ending
            return node[seat]
        mover, view, children = node
        branches = list(zip(current[view], children, strict=True))
        if mover == seat:
            values = [value(child, seat, reach * p, other_reach, weight) for p, child in branches]
        else:
            values = [value(child, seat, reach, other_reach * p, weight) for p, child in branches]
        mean = sum(p * v for p, v in zip(current[view], values, strict=True))
        if mover != seat:
            return mean
        for index, p in enumerate(current[view]):
            regrets[view][index] += other_reach * (values[index] - mean)
            totals[view][index] += weight * reach * p
        return mean

    roots = [(unfold(game), chance) for game, chance in deals(kind).items()]
    for iteration in range(1, iterations + 1):
        for seat in range(kind.players):
            for view in views:
                regrets[view] = [max(regret, 0) for regret in regrets[view]]  # the "+" in CFR+
                current[view] = in_proportion(regrets[view])
            for root, chance in roots:
                value(root, seat, 1, chance, weight=iteration)

    average = {}
    for view, game in views.items():
        average[view] = dict(zip(game.moves(), in_proportion(totals[view]), strict=True))
    return average
