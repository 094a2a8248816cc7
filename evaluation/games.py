"""Measure a model or a run on the games, and print the table. training/evals/games.py measures."""

import json
from collections.abc import Mapping, Sequence

from evaluation.load import game_policy, model_parser
from games import GAMES
from machinery import ranks
from machinery.errors import UserError, one_line_errors
from opponents import opponents_for
from training.evals.games import HEADLINES as HEADLINES
from training.evals.games import evaluate, game_names
from training.evals.games import match as match
from training.evals.poker import Uniform
from training.stored import StoredRun

PAPER_TRAINING_GAMES = "tictactoe,kuhn,mini_hanabi"


def table(metrics: Mapping[str, float], names: Sequence[str]) -> str:
    def cell(key: str) -> str:
        interval = f" ± {metrics[key + '_ci95']:.2f}" if key + "_ci95" in metrics else ""
        return f"{f'{metrics[key]:+.2f}{interval}' if key in metrics else '-':>15}"

    lines = [
        "  "
        f"{'game':15}{'opponent':13}{'return':>15}"
        f"{'in seat 0':>15}{'in seat 1':>15}{'forfeits':>10}"
    ]
    for name in names:
        for key in [
            k.removesuffix("/forfeits")
            for k in metrics
            if k.startswith(f"{name}/") and "forfeits" in k
        ]:
            cells = "".join(cell(f"{key}/{part}return") for part in ("", "seat0/", "seat1/"))
            lines.append(
                f"  {name:15}{key.split('/')[1]:13}{cells}{metrics[key + '/forfeits']:10.1%}"
            )
            if f"{key}/blind_baseline" in metrics:
                lines[-1] += f"   (ignoring the state: {metrics[key + '/blind_baseline']:+.2f})"
        if f"{name}/exploitability" in metrics:
            how = (
                "an estimate from sampled replies"
                if f"{name}/exploitability_is_estimate" in metrics
                else "exact"
            )
            lines.append(
                f"  {name:15}exploitability {metrics[name + '/exploitability']:.4f} ({how})"
            )
        if f"{name}/perfect_moves" in metrics:
            lines.append(
                f"  {name:15}{metrics[name + '/perfect_moves']:.1%} of moves are ones that "
                "perfect play makes"
            )
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("Measure a model or a run on the games.")
    parser.add_argument(
        "--policy", choices=("model", "uniform"), default="model", help="uniform needs no --model"
    )
    parser.add_argument("--games", default=",".join(GAMES), help="a comma list [all]")
    parser.add_argument("--opponents", default="", help="a comma list, such as random,self [all]")
    parser.add_argument(
        "--episodes", type=int, default=200, help="games against each opponent [200]"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one flat JSON object")
    with one_line_errors():
        args = parser.parse_args(argv)
        names, only = game_names(args.games), [name for name in args.opponents.split(",") if name]
        known = {
            label
            for name in names
            for label in (["self"] if GAMES[name].cooperative else opponents_for(name))
        }
        if (args.policy == "model") != bool(args.model):
            raise UserError("pass one of --model and --policy uniform.")
        if args.episodes < 2:
            raise UserError("--episodes must be at least 2, one game in each seat.")
        if unknown := set(only) - known:
            raise UserError(
                f"these games have no opponent {min(unknown)!r}. Choose from "
                f"{', '.join(sorted(known))}."
            )
        policy = game_policy(args, names, args.episodes) if args.model else Uniform()
        metrics, _ = evaluate(policy, names, args.episodes, args.seed, only)

        run = StoredRun.find(args.model) if args.model else None
        own = run.flags.get("games") if run else None
        trained, whose = (
            game_names(own or PAPER_TRAINING_GAMES),
            "This run's" if own else "The paper's",
        )
        for title, inside in ((f"{whose} training games", True), ("Held-out games", False)):
            if part := [name for name in names if (name in trained) == inside]:
                ranks.say(f"\n{title}, {args.episodes} games a row\n{table(metrics, part)}")
        if args.json:
            ranks.say(json.dumps(metrics))


if __name__ == "__main__":
    main()
