"""How well does a model play? Returns against fixed opponents, with 95% intervals, and exact measures where any exist.

Returns are over the games that were played out. Forfeits are counted apart, so that learning the
reply format is not mistaken for learning the game.
"""

import json
import random
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

from equilibrium import Strategy, decisions, exploitability
from evaluation.habits import BLIND
from evaluation.intervals import mean
from evaluation.load import game_policy, model_parser, stored_flags
from evaluation.poker import Uniform, read_strategy, samples_per_view
from games import GAMES, Kuhn, Leduc, TicTacToe
from machinery import ranks
from machinery.errors import UserError, one_line_errors
from opponents import Opponent, opponents_for, perfect_moves
from reply import Policy
from rollout import Episode, play

PAPER_TRAINING_GAMES = "tictactoe,kuhn,mini_hanabi"
HEADLINES = r"\w+/(\w+/(return|blind_baseline)|exploitability\w*|perfect_moves)"  # the metrics that a run prints


def game_names(listed: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in listed.split(",")))
    if unknown := [name for name in names if name not in GAMES]:
        raise UserError(f"there is no game {unknown[0]!r}. Choose from {', '.join(GAMES)}.")
    return names


def match(policy: Policy | Uniform, name: str, opponent: Opponent | None, games: int, seed: int) -> list[Episode]:
    """Half of the games in each seat; or, with no opponent, both seats of every game."""
    rng = random.Random(f"{seed}/evaluation/{name}")
    episodes = [Episode.new(name, rng, (index % 2,) if opponent else (0, 1)) for index in range(games)]
    return ranks.split_work(partial(play, player=policy, opponents={name: opponent} if opponent else {}), episodes)


def evaluate(
    policy: Policy | Uniform, names: Sequence[str], games: int, seed: int, only: Sequence[str] = ()
) -> tuple[dict[str, float], dict[str, Strategy]]:
    """The metrics, and the strategy in each poker. `only` names the opponents to keep. A seed fixes the deals."""
    metrics: dict[str, float] = {}
    strategies = {}
    for name in names:
        kind, played = GAMES[name], []
        if kind in (Kuhn, Leduc):
            strategies[name] = read_strategy(policy, kind, games, random.Random(f"{seed}/strategy"))
            metrics[f"{name}/exploitability"] = exploitability(kind, strategies[name])
            if not policy.moves_at_once:
                metrics[f"{name}/exploitability_is_estimate"] = 1
        opponents: Mapping[str, Opponent | None] = {"self": None} if kind.cooperative else opponents_for(name)
        for label in [label for label in opponents if not only or label in only]:
            key, episodes = f"{name}/{label}", match(policy, name, opponents[label], games, seed)
            played += episodes
            returns = [(e.model_seats, e.game.scores()[e.model_seats[0]]) for e in episodes if e.forfeited_by is None]
            metrics |= mean(f"{key}/return", [value for _, value in returns])
            for seat in (0, 1):
                metrics |= mean(f"{key}/seat{seat}/return", [value for seats, value in returns if seats == (seat,)])
            metrics[f"{key}/forfeits"] = 1 - len(returns) / games
            if (name, label) in BLIND:
                metrics[f"{key}/blind_baseline"] = BLIND[name, label]()
        moves = [(game, t.answer) for e in played for game, t in zip(e.positions, e.turns, strict=True) if t.answer]
        if perfect := [move in perfect_moves(game) for game, move in moves if isinstance(game, TicTacToe)]:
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


def table(metrics: Mapping[str, float], names: Sequence[str]) -> str:
    def cell(key: str) -> str:
        interval = f" ± {metrics[key + '_ci95']:.2f}" if key + "_ci95" in metrics else ""
        return f"{f'{metrics[key]:+.2f}{interval}' if key in metrics else '-':>15}"

    lines = [f"  {'game':15}{'opponent':13}{'return':>15}{'in seat 0':>15}{'in seat 1':>15}{'forfeits':>10}"]
    for name in names:
        for key in [k.removesuffix("/forfeits") for k in metrics if k.startswith(f"{name}/") and "forfeits" in k]:
            cells = "".join(cell(f"{key}/{part}return") for part in ("", "seat0/", "seat1/"))
            lines.append(f"  {name:15}{key.split('/')[1]:13}{cells}{metrics[key + '/forfeits']:10.1%}")
            if f"{key}/blind_baseline" in metrics:
                lines[-1] += f"   (ignoring the state: {metrics[key + '/blind_baseline']:+.2f})"
        if f"{name}/exploitability" in metrics:
            how = "an estimate from sampled replies" if f"{name}/exploitability_is_estimate" in metrics else "exact"
            lines.append(f"  {name:15}exploitability {metrics[name + '/exploitability']:.4f} ({how})")
        if f"{name}/perfect_moves" in metrics:
            lines.append(f"  {name:15}{metrics[name + '/perfect_moves']:.1%} of moves are ones that perfect play makes")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("Measure a model or a run on the games.")
    parser.add_argument("--policy", choices=("model", "uniform"), default="model", help="uniform needs no --model")
    parser.add_argument("--games", default=",".join(GAMES), help="a comma list [all]")
    parser.add_argument("--opponents", default="", help="a comma list, such as random,self [all]")
    parser.add_argument("--episodes", type=int, default=200, help="games against each opponent [200]")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one flat JSON object")
    with one_line_errors():
        args = parser.parse_args(argv)
        names, only = game_names(args.games), [name for name in args.opponents.split(",") if name]
        known = {label for name in names for label in (["self"] if GAMES[name].cooperative else opponents_for(name))}
        if (args.policy == "model") != bool(args.model):
            raise UserError("pass one of --model and --policy uniform.")
        if args.episodes < 2:
            raise UserError("--episodes must be at least 2, one game in each seat.")
        if unknown := set(only) - known:
            raise UserError(f"these games have no opponent {min(unknown)!r}. Choose from {', '.join(sorted(known))}.")
        policy = game_policy(args, names, args.episodes) if args.model else Uniform()
        metrics, _ = evaluate(policy, names, args.episodes, args.seed, only)

        own = stored_flags(args.model).get("games") if args.model else None
        trained, whose = game_names(own or PAPER_TRAINING_GAMES), "This run's" if own else "The paper's"
        for title, inside in ((f"{whose} training games", True), ("Held-out games", False)):
            if part := [name for name in names if (name in trained) == inside]:
                ranks.say(f"\n{title}, {args.episodes} games a row\n{table(metrics, part)}")
        if args.json:
            ranks.say(json.dumps(metrics))


if __name__ == "__main__":
    main()
