"""Measure models or runs on the games, side by side. All meet the same deals."""

import json
from collections.abc import Mapping, Sequence

from evaluation.load import game_policy, games_of, given, model_parser
from games import GAMES
from reply import Policy
from sparring.measures.games import checked_games, evaluate, game_names, opponent_names
from sparring.measures.poker import Uniform
from sparring.runs.players import MACHINE, as_opponent, is_stored, label_of, load_as_trained
from sparring.runs.stored import step_of
from sparring.system import ranks
from sparring.system.errors import UserError, one_line_errors

PAPER_TRAINING_GAMES = "tictactoe,kuhn,mini_hanabi"
PAPER_GAMES = f"{PAPER_TRAINING_GAMES},connect_four,leduc,simple_hanabi"


def table(metrics: Mapping[str, float], names: Sequence[str]) -> str:
    def cell(key: str) -> str:
        interval = f" ± {metrics[key + '_ci95']:.2f}" if key + "_ci95" in metrics else ""
        return f"{metrics[key]:+.2f}{interval}" if key in metrics else "-"

    seats = range(max(GAMES[name].players for name in names))
    played = [key.split("/")[:2] for key in metrics if key.endswith("/forfeits")]
    game_width = 2 + max(13, *(len(name) for name in names))
    opponent_width = 2 + max(11, *(len(label) for _, label in played))

    def row(game: str, opponent: str, returns: Sequence[str], forfeits: str) -> str:
        cells = "".join(f"{text:>15}" for text in returns)
        return f"  {game:{game_width}}{opponent:{opponent_width}}{cells}{forfeits:>10}"

    lines = [row("game", "opponent", ["return", *(f"in seat {n}" for n in seats)], "forfeits")]
    for name in names:
        for label in (label for game, label in played if game == name):
            key = f"{name}/{label}"
            returns = [cell(f"{key}/return"), *(cell(f"{key}/seat{n}/return") for n in seats)]
            lines.append(row(name, label, returns, f"{metrics[key + '/forfeits']:.1%}"))
            if f"{key}/blind_baseline" in metrics:
                lines[-1] += f"   (ignoring the state: {metrics[key + '/blind_baseline']:+.2f})"
        start = f"  {name:{game_width}}"
        for measure in ("exploitability", "nash_conv"):
            if (key := f"{name}/{measure}") in metrics:
                is_estimate = f"{key}_is_estimate" in metrics
                how = "an estimate from sampled replies" if is_estimate else "exact"
                lines.append(f"{start}{measure} {metrics[key]:.4f} ({how})")
        for measure in ("welfare", "equality", "intent_kept"):
            if (key := f"{name}/self/{measure}") in metrics:
                lines.append(f"{start}{measure} {metrics[key]:.2f} in self-play")
        if f"{name}/perfect_moves" in metrics:
            share = metrics[name + "/perfect_moves"]
            lines.append(f"{start}{share:.1%} of moves are ones that perfect play makes")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser("Measure a model or a run on the games.")
    parser.add_argument(
        "--policy", choices=("model", "uniform"), default="model", help="uniform needs no --model"
    )
    parser.add_argument("--games", help="a comma list [the paper's six, or a plug-in run's own]")
    parser.add_argument("--opponents", default="", help="a comma list of names or runs [all names]")
    parser.add_argument(
        "--episodes", type=int, default=200, help="games against each opponent [200]"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one flat JSON object")
    with one_line_errors():
        args = parser.parse_args(argv)
        if (args.policy == "model") != bool(args.model):
            raise UserError("pass one of --model and --policy uniform.")
        if args.episodes < 2:
            raise UserError("--episodes must be at least 2, one game in each seat.")
        own = games_of(args.model)
        trained = game_names(own or PAPER_TRAINING_GAMES)
        usual = PAPER_GAMES if set(trained) <= set(PAPER_GAMES.split(",")) else own
        names = checked_games(args.games or usual)
        listed = [opponent for opponent in args.opponents.split(",") if opponent]
        stored = list(dict.fromkeys(filter(is_stored, listed)))
        only = opponent_names(",".join(x for x in listed if x not in stored), names)
        if len(set(map(label_of, stored))) < len(stored):
            raise UserError("two of these opponents have one name. Use evaluation.crossplay.")

        policy = game_policy(args, names, args.episodes) if args.model else Uniform()
        loaded, guests = [policy] if isinstance(policy, Policy) else [], {}
        for source in stored:
            loaded.append(
                load_as_trained(source, names, args.episodes, given(args, MACHINE), loaded)
            )
            guests[label_of(source)] = as_opponent(loaded[-1])
        metrics, _ = evaluate(policy, names, args.episodes, args.seed, only, guests)

        whose = "This run's" if own else "The paper's"
        for title, inside in ((f"{whose} training games", True), ("Held-out games", False)):
            if part := [name for name in names if (name in trained) == inside]:
                ranks.say(f"\n{title}, {args.episodes} games a row\n{table(metrics, part)}")
        if args.json:
            ranks.say(json.dumps(metrics | step_of(args.model)))


if __name__ == "__main__":
    main()
