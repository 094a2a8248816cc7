"""How well does a policy play? Returns against fixed opponents, and exact measures where any exist.

Returns are over the games that were played out. Forfeits are counted apart, so that learning the
reply format is not mistaken for learning the game.
"""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

from equilibrium import Strategy, decisions, exploitability
from games import GAMES, Kuhn, Leduc, TicTacToe
from machinery import ranks
from machinery.errors import UserError
from opponents import Opponent, opponents_for, perfect_moves
from reply import Policy
from rollout import Episode, play
from training.evals.blind import BLIND
from training.evals.intervals import mean
from training.evals.poker import Uniform, read_strategy, samples_per_view

# The metrics that a run prints.
HEADLINES = r"\w+/(\w+/(return|blind_baseline)|exploitability\w*|perfect_moves)"


def game_names(listed: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in listed.split(",")))
    if unknown := [name for name in names if name not in GAMES]:
        raise UserError(f"there is no game {unknown[0]!r}. Choose from {', '.join(GAMES)}.")
    return names


def opponent_names(listed: str) -> list[str]:
    """Each game is evaluated against those of them that it has."""
    names = [name.strip() for name in listed.split(",") if name.strip()]
    known = dict.fromkeys(["self", *(name for game in GAMES for name in opponents_for(game))])
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"there is no opponent {unknown[0]!r}. Choose from {', '.join(known)}.")
    return names


def match(
    policy: Policy | Uniform, name: str, opponent: Opponent | None, games: int, seed: int
) -> list[Episode]:
    """Half of the games in each seat; or, with no opponent, both seats of every game."""
    rng = random.Random(f"{seed}/evaluation/{name}")
    episodes = [
        Episode.new(name, rng, (index % 2,) if opponent else (0, 1)) for index in range(games)
    ]
    return ranks.split_work(
        partial(play, player=policy, opponents={name: opponent} if opponent else {}), episodes
    )


def returns_of(key: str, episodes: Sequence[Episode]) -> dict[str, float]:
    """The model's mean return, over all games and in each seat, and its share of forfeits."""
    finished = [episode for episode in episodes if episode.forfeited_by is None]
    metrics = mean(f"{key}/return", [e.game.scores()[e.model_seats[0]] for e in finished])
    for seat in (0, 1):
        in_seat = [e.game.scores()[seat] for e in finished if e.model_seats == (seat,)]
        metrics |= mean(f"{key}/seat{seat}/return", in_seat)
    return metrics | {f"{key}/forfeits": 1 - len(finished) / len(episodes)}


def perfect_or_not(episodes: Sequence[Episode]) -> list[bool]:
    """For each of the model's moves in Tic-Tac-Toe, whether perfect play also makes it."""
    return [
        turn.answer in perfect_moves(game)
        for episode in episodes
        for game, turn in zip(episode.positions, episode.turns, strict=True)
        if turn.answer and isinstance(game, TicTacToe)
    ]


def evaluate(
    policy: Policy | Uniform, names: Sequence[str], games: int, seed: int, only: Sequence[str] = ()
) -> tuple[dict[str, float], dict[str, Strategy]]:
    """The metrics, and the strategy in each poker. `only` names the opponents to keep."""
    metrics: dict[str, float] = {}
    strategies = {}
    for name in names:
        kind, played = GAMES[name], []
        if kind in (Kuhn, Leduc):
            strategies[name] = read_strategy(policy, kind, games, random.Random(f"{seed}/strategy"))
            metrics[f"{name}/exploitability"] = exploitability(kind, strategies[name])
            if not policy.moves_at_once:
                metrics[f"{name}/exploitability_is_estimate"] = 1
        opponents: Mapping[str, Opponent | None] = (
            {"self": None} if kind.cooperative else opponents_for(name)
        )
        for label, opponent in opponents.items():
            if only and label not in only:
                continue
            episodes = match(policy, name, opponent, games, seed)
            played += episodes
            metrics |= returns_of(f"{name}/{label}", episodes)
            if (name, label) in BLIND:
                metrics[f"{name}/{label}/blind_baseline"] = BLIND[name, label]()
        if perfect := perfect_or_not(played):
            metrics[f"{name}/perfect_moves"] = fmean(perfect)
    return metrics, strategies


def evaluation_games(policy: Policy, name: str, games: int) -> float:
    """About how many games of self-play take as many replies as one evaluation of this game."""
    kind = GAMES[name]
    played = games if kind.cooperative else games * len(opponents_for(name)) / 2
    if kind in (Kuhn, Leduc) and not policy.moves_at_once:
        views, turns_in_a_hand = len(decisions(kind)), 2.3 if kind is Kuhn else 4.5
        played += views * samples_per_view(games, views) / turns_in_a_hand
    return played
