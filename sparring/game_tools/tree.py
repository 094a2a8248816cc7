"""The whole tree of a game that says `exact = True`: every deal, and every move after it."""

from collections import Counter
from collections.abc import MutableSequence, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from games import Game

MOST_POSITIONS = 400_000  # Liar's dice with one die each has 294,876
MOST_DEALS = 20_000
MOST_DEPTH = 200  # in moves. A game that random play soon ends may still have an endless line
WITHOUT = "Or leave out `exact`"


class Fault(Exception):
    """What is wrong with a game, and what to do."""


class Node(NamedTuple):
    """A position in which a seat is to move. Where the game is over, a list of scores stands."""

    seat: int
    view: str
    children: dict[str, Any]  # by move


class Tree(NamedTuple):
    """A game, walked once, so that nothing needs to call its rules again."""

    roots: list[tuple[Any, float]]  # each deal's first position, and its chance
    decisions: dict[str, Game]  # every view that a seat can face, with one game that shows it


def is_exact(kind: type[Game]) -> bool:
    """A variant may be larger than its parent, or not zero-sum. So it must say this itself."""
    return bool(vars(kind).get("exact"))


class Fork(BaseException):
    """Chance is asked to pick among this many."""


class Picks:
    """It stands in for the generator in `Game.new`, and makes these picks in turn."""

    def __init__(self, picks: Sequence[int]):
        self.left = list(picks)

    def choice(self, options: Sequence[Any]) -> Any:
        if not self.left:
            raise Fork(len(options))
        return options[self.left.pop(0)]

    def randrange(self, *bounds: int) -> int:
        return self.choice(range(*bounds))

    def randint(self, low: int, high: int) -> int:
        return self.randrange(low, high + 1)

    def choices(self, options: Sequence[Any], *, k: int = 1) -> list[Any]:
        return [self.choice(options) for _ in range(k)]

    def sample(self, options: Sequence[Any], k: int) -> list[Any]:
        pool = list(options)
        return [pool.pop(self.randrange(len(pool))) for _ in range(k)]

    def shuffle(self, items: MutableSequence[Any]) -> None:
        items[:] = self.sample(items, len(items))

    def __getattr__(self, name: str) -> Any:
        known = "choice, choices, randint, randrange, sample and shuffle"
        raise Fault(f"new() calls rng.{name}, whose outcomes cannot be listed. Use {known}")


@cache
def deals(kind: type[Game]) -> dict[Game, float]:
    """Every way that the game can start, and its chance. `new` is run once for each."""
    chances: Counter[Game] = Counter()
    waiting: list[tuple[tuple[int, ...], Fraction]] = [((), Fraction(1))]
    while waiting:
        picks, chance = waiting.pop()
        try:
            chances[kind.new(Picks(picks))] += chance  # type: ignore[arg-type, assignment]
        except Fork as fork:
            [count] = fork.args
            if count / chance > MOST_DEALS:
                cause = f"chance has over {MOST_DEALS:,} ways to deal it, too many for `exact`"
                raise Fault(f"{cause}. Deal fewer cards. {WITHOUT}") from None
            waiting += [((*picks, pick), chance / count) for pick in reversed(range(count))]
    return {game: float(chance) for game, chance in chances.items()}


@cache
def tree_of(kind: type[Game]) -> Tree:
    """Level by level, since a level's size is known before it is made."""
    first: dict[Any, Any] = {}
    # Each position to be made, with where it is to hang.
    level: list[tuple[Game, dict[Any, Any], Any]] = [(game, first, game) for game in deals(kind)]
    decisions: dict[str, Game] = {}
    positions = len(level)
    while level:
        open_positions = []
        for game, siblings, key in level:
            if not (moves := game.moves()):
                siblings[key] = final_scores(game)
                continue
            positions += len(moves)
            if len(game.history) >= MOST_DEPTH:
                cause = f"it can last over {MOST_DEPTH} moves, too many for `exact`"
                raise Fault(f"{cause}. End it after fewer. {WITHOUT}")
            if positions > MOST_POSITIONS:
                cause = f"it has over {MOST_POSITIONS:,} positions, too many for `exact`"
                raise Fault(f"{cause}. Make it smaller. {WITHOUT}")
            node = siblings[key] = Node(game.seat, game.view(), dict.fromkeys(moves))
            refuse_unclear(game, decisions.get(node.view, game))
            decisions[node.view] = game
            open_positions.append((game, node.children))
        level = []
        for game, children in open_positions:
            level += [(game.after(move), children, move) for move in children]
    return Tree([(first[game], chance) for game, chance in deals(kind).items()], decisions)


def final_scores(game: Game) -> list[float]:
    scores = list(game.scores())
    if abs(sum(scores)) > 1e-9:
        cause = f"the moves {list(game.history)} end in the scores {scores}"
        raise Fault(f"{cause}, and `exact` needs a sum of 0. Make it zero-sum. {WITHOUT}")
    return scores


def refuse_unclear(game: Game, alike: Game) -> None:
    """A strategy is read once for each view, so the view must decide the whole prompt."""
    if game.free_text:
        raise Fault(f"free text has no list of moves, which `exact` needs. List them. {WITHOUT}")
    if game.moves() != alike.moves():
        cause = f"two positions have the view {game.view()!r:.80}, but other legal moves"
        raise Fault(f"{cause}. Have view() tell them apart. {WITHOUT}")


def decisions(kind: type[Game]) -> dict[str, Game]:
    return tree_of(kind).decisions
