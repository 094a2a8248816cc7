"""One night, one answer. Run the same command again to go on after a stop.

    agon      Does a rival beat plain GRPO on these problems, at equal tokens?
    marshal   Does self-play make the model better at held-out games, alone, and in a debate?

Flags that are not listed here go to the trainer.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import train_agon
import train_marshal
from evaluation import compare, games, reasoning, report
from evaluation.verdict import ONE_SEED, sentence, training_tokens
from sparring.data.tasks import find_task
from sparring.loading.flags import Flags
from sparring.run.command_line import Parser, as_words, at_least, given_flags, resolve
from sparring.run.stored import StoredRun
from sparring.system.errors import UserError, one_line_errors
from sparring.system.files import read_json, write_json
from sparring.system.hardware import free_up

AGON_ONLY = ("rival_model", "tiebreak", "drafter_penalty", "exchange")
HELD_OUT = {"connect_four": "mcts10", "leduc": "cfr", "simple_hanabi": "self"}


def trained(trainer: Any, kind: type[Flags], given: dict[str, Any], out: Path) -> StoredRun:
    flags = resolve(kind, given | {"resume": True, "out": out})
    run = StoredRun.find(out)
    if not run or not run.is_finished:
        trainer.train(flags)
        free_up()
    return StoredRun.open(out)


def agon(args: argparse.Namespace, flags: list[str]) -> None:
    """GRPO reads no drafts, so the same tokens take it a little less time."""
    kind = train_agon.AgonFlags
    if args.data:
        flags = [*flags, "--data", args.data]
    given = given_flags(kind, flags)
    rival = trained(train_agon, kind, given | {"hours": 0.53 * args.hours}, args.out / "agon")
    alone = {name: value for name, value in given.items() if name not in AGON_ONLY}
    alone |= {"method": "grpo", "tokens": training_tokens(rival)}
    runs = [str(trained(train_agon, kind, alone, args.out / "grpo").folder), str(rival.folder)]
    report.main([*runs, "--out", str(args.out / "report.html")])
    compare.main(runs)


def as_large_as_fits(evaluate: Callable[[int], Any], most: int, end: float, kept: Path) -> Any:
    """Evaluate on more and more cases, while the next size should be done by `end`."""
    size = read_json(kept)["size"] if kept.exists() else min(4, most)
    while not kept.exists():
        start = time.monotonic()
        results = evaluate(size)
        fitting = int(size * (end - time.monotonic()) / (time.monotonic() - start))
        if size == most or fitting < 1.5 * size:
            write_json(kept, {"size": size, "results": results})
        size = min(fitting, most)
    return read_json(kept)


def marshal(args: argparse.Namespace, flags: list[str]) -> None:
    """Three fifths of the hours train. The rest goes to the games, and then to the questions."""
    given = given_flags(train_marshal.MarshalFlags, flags)
    data = args.data or "gsm8k"
    problems = len(find_task(data, split="test").all_problems)  # so that a bad one is refused now
    given["hours"] = 0.6 * args.hours
    run = trained(train_marshal, train_marshal.MarshalFlags, given, args.out / "marshal")
    start, base = time.monotonic(), run.flags["model"]
    shared = ["--model", base, str(run.folder)]
    shared += as_words({name: run.flags[name] for name in ("device", "memory_gb")})
    shared += as_words({"plugin": tuple(given.get("plugin", ()))})

    def play(size: int) -> Any:
        names = ["--games", ",".join(HELD_OUT), "--opponents", ",".join(HELD_OUT.values())]
        return games.evaluate_models([*shared, *names, "--episodes", str(size)])[str(run.folder)]

    def answer(size: int) -> Any:
        asked = ["--data", data, "--team", "single", "debate", "--limit", str(size)]
        asked += ["--work-tokens", str(args.reasoning_tokens), "--out", str(args.out / "questions")]
        return reasoning.evaluate(reasoning.arguments([*shared, *asked]))[str(run.folder)]

    games_end = start + 540 * args.hours
    questions_end = start + 1440 * args.hours
    played = as_large_as_fits(play, 1000, games_end, args.out / "games.json")
    answered = as_large_as_fits(answer, problems, questions_end, args.out / "teams.json")
    report.main([str(run.folder), "--out", str(args.out / "report.html")])
    tests = [(played, f"{name}/{opponent}", "games") for name, opponent in HELD_OUT.items()]
    tests += [(answered, team, "problems") for team in ("single", "debate")]
    for kept, key, unit in tests:
        results, size = kept["results"], kept["size"]
        difference = f"{key}/difference"
        said = "Too many games were forfeited to tell."
        if difference in results:
            said = sentence("the trained model", "its base", results, difference, size, unit)
        print(fill(f"{key}, {size} {unit}: {said}", 100, subsequent_indent="  "))
    print(ONE_SEED)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("question", choices=("agon", "marshal"))
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--data", help="Agon's problems; for MARSHAL, the test's [gsm8k]")
    parser.add_argument("--hours", type=float, required=True, help="for all of it")
    parser.add_argument("--out", type=Path, help="[runs/night-agon, or runs/night-marshal]")
    meaning = "the rationale's budget in MARSHAL's test [512]"
    parser.add_argument("--reasoning-tokens", type=at_least(1), default=512, help=meaning)
    with one_line_errors():
        args, flags = parser.parse_known_args(argv)
        if not 0 < args.hours < math.inf or "--pilot" in flags:
            raise UserError("a night needs --hours above 0, and no --pilot.")
        args.out = args.out or Path(f"runs/night-{args.question}")
        night = agon if args.question == "agon" else marshal
        night(args, ["--model", args.model, *flags])


if __name__ == "__main__":
    main()
