"""Fixed players to measure against, and the exact best response to a poker strategy.

    exploitability(σ) = (what the best response to σ wins in seat 0 + what it wins in seat 1) / 2

It is 0 at an equilibrium and nowhere else, so it shows progress where self-play's return cannot.
"""

import random
from collections import defaultdict
from collections.abc import Mapping
from itertools import permutations

from games import Game, Kuhn

Strategy = Mapping[str, Mapping[str, float]]  # a seat's view -> move -> probability


def random_move(game: Game, rng: random.Random) -> str:
    return rng.choice(game.moves())


def deals(kind: type[Game]) -> list[Game]:
    """Every way that the game can start, all equally likely."""
    return [kind(deal) for deal in permutations(kind.deck, kind.cards_used)]


def decisions(kind: type[Game]) -> dict[str, Game]:
    """Every view that a seat can face, each with one game that shows it."""
    found: dict[str, Game] = {}
    games = deals(kind)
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
    starts = deals(kind)
    return sum(best_response(dict.fromkeys(starts, 1 / len(starts)), seat, strategy) for seat in (0, 1)) / 2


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
