"""The paper's table: train on small games, and test on those and on their held-out cousins.

It trains a specialist for each game, an ablation where that should matter, and the generalist.
Flags that are not listed here go to the trainer. Run the same command again to go on after a stop.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from evaluation.load import fingerprint_of
from evaluation.means import estimate
from evaluation.store import Store, with_code
from evaluation.tables import FORMATS, Rows
from lab import sweep
from lab.workers import Job, run_all, workers_for
from reply import Policy
from sparring.game_tools.catalog import ALL_GAMES
from sparring.measures.blind import Uniform
from sparring.measures.games import evaluate
from sparring.run.command_line import Parser, at_least, peek
from sparring.run.players import MACHINE, load_as_trained, play_flags_of
from sparring.run.stored import StoredRun, specs_of
from sparring.system import fingerprint, ranks
from sparring.system.errors import one_line_errors

# The paper's opponent in each game, and a fixed order of moves for the state-blind policy.
TESTS = {
    "tictactoe": ("mcts100", "ACBEIGHFD"),
    "kuhn": ("equilibrium", ["bet", "call"]),
    "mini_hanabi": ("self", "A"),
    "connect_four": ("mcts10", "DCEBFAG"),
    "leduc": ("cfr", ["raise", "call"]),
    "simple_hanabi": ("self", "A"),
}
COUSINS = {"tictactoe": "connect_four", "kuhn": "leduc", "mini_hanabi": "simple_hanabi"}
ABLATIONS = {
    "tictactoe": {"shared-baseline=true": "one baseline for both seats"},
    "kuhn": {"opponent=expert": "a fixed opponent"},
    "mini_hanabi": {"advantage=trajectory": "no turn credit", "baseline=index": "our baseline"},
}
AS_PUBLISHED = ["--advantage=turn", "--baseline=seat"]
LAB = "--preset lab --view shared --steps 100 --episodes 64 --eval-games 2 --eval-every 0"

Metrics = dict[str, float]


def settings_for(games: Sequence[str]) -> dict[str, sweep.Setting]:
    """By their rows in the table."""
    settings: dict[str, sweep.Setting] = {}
    for game in games:
        settings[game] = (f"games={game}",)
        for change, meaning in ABLATIONS[game].items():
            settings[f"{game} with {meaning}"] = (f"games={game}", change)
    if len(games) > 1:
        settings["generalist"] = (f"games={','.join(games)}",)
    return settings


def metrics_in(game: str, policy: Policy, games: int, seed: int) -> Metrics:
    metrics, _ = evaluate(policy, [game], games, seed, only=[TESTS[game][0]])
    return metrics


def blind_metrics(names: Sequence[str], games: int, seed: int, device: str) -> Metrics:
    metrics: Metrics = {}
    for name in names:
        metrics |= metrics_in(name, Uniform(TESTS[name][1]), games, seed)
        if ALL_GAMES[name].exact:  # there the best habit can be searched for
            metrics[f"{name}/exploitability"] = metrics[f"{name}/exploitability_blind_baseline"]
    return metrics


def model_metrics(
    model: str, run: Path, names: Sequence[str], games: int, seed: int, device: str
) -> Metrics:
    """The model plays as the run does. Each game's result is kept, in a folder beside the run."""
    stored = StoredRun.open(run).flags
    machine = {name: stored[name] for name in MACHINE if name != "context_tokens"}
    flags: dict[str, Any] = play_flags_of(str(run)) | machine | {"device": device}
    settings = with_code(play_flags_of(str(run)) | {"games": games, "seed": seed}, ())
    loading = {name: value for name, value in flags.items() if name not in ("context", "view")}
    settings["weights"] = fingerprint_of(specs_of(model, loading))
    folder = run.parent / "tests" / fingerprint.of_value([model, settings])[:8]

    policy = None
    metrics: Metrics = {}
    with Store.open(folder, settings) as store:
        for name in names:
            if {"game": name} not in store:
                policy = policy or load_as_trained(model, names, games, flags)
                store.add([{"game": name, "metrics": metrics_in(name, policy, games, seed)}])
            metrics |= store[{"game": name}]["metrics"]
    return metrics


def table_of(results: Mapping[str, Sequence[Metrics]], names: Sequence[str]) -> Rows:
    """`results` has the metrics of each row, for each seed."""
    headings, keys = [], []
    for name in names:
        is_poker = ALL_GAMES[name].exact
        keys.append(f"{name}/exploitability" if is_poker else f"{name}/{TESTS[name][0]}/return")
        heading = f"{name} exploitability" if is_poker else name
        headings.append(heading if name in COUSINS else f"{heading} (held out)")
    table = [["trained on", *headings, "forfeits"]]
    for row, seeds in results.items():
        # A seed that forfeited all of a game's plays has no return in it.
        cells = [estimate([metrics[key] for metrics in seeds if key in metrics]) for key in keys]
        forfeits = [x for metrics in seeds for key, x in metrics.items() if "forfeits" in key]
        table.append([row, *cells, f"{fmean(forfeits):.0%}"])
    return table


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="[0 1 2 3 4]")
    parser.add_argument("--games", nargs="+", choices=COUSINS, default=list(COUSINS), help="[all]")
    parser.add_argument("--test-games", type=at_least(4), default=200, help="in a cell [200]")
    parser.add_argument("--jobs", type=at_least(0), default=0, help="at once [one a core, or GPU]")
    parser.add_argument("--format", choices=list(FORMATS), default="text")
    with one_line_errors():
        args, flags = parser.parse_known_args(argv)
        games, seeds = list(dict.fromkeys(args.games)), list(dict.fromkeys(args.seeds))
        if not peek(flags, "--preset"):
            flags = LAB.split() + flags
        flags = [*AS_PUBLISHED, *flags, f"--out={args.out}", f"--jobs={args.jobs}"]
        settings = settings_for(games)
        each = [" ".join(setting) for setting in settings.values()]
        flags += ["--seeds", *map(str, seeds), "--grid", each[0], "--ablate", *each]
        sweep.main(["marshal", *flags])

        names = [*games, *(COUSINS[game] for game in games)]
        jobs, rows = [], []
        for seed in seeds:
            runs = {row: args.out / f"{sweep.name_of(x)}-seed{seed}" for row, x in settings.items()}
            first = StoredRun.open(runs[games[0]])
            works = {"state-blind": partial(blind_metrics)}
            works["untrained"] = partial(model_metrics, first.flags["model"], first.folder)
            works |= {row: partial(model_metrics, str(run), run) for row, run in runs.items()}
            for row, work in works.items():
                log = args.out / f"test-of-{row.replace(' ', '-')}-seed{seed}.log"
                jobs.append(Job(log, partial(work, names, args.test_games, seed)))
                rows.append(row)

        ranks.say(f"Testing each on {', '.join(names)}.")
        workers = workers_for(first.flags["device"], args.jobs, len(jobs))
        results: dict[str, list[Metrics]] = {row: [] for row in rows}
        for row, metrics in zip(rows, run_all(jobs, workers), strict=True):
            results[row].append(metrics)
        print(FORMATS[args.format](table_of(results, names)))


if __name__ == "__main__":
    main()
