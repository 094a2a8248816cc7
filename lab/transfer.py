"""MARSHAL's tests of one model: games that it never trained on, and questions alone and in debate.

Every model meets the same deals and questions. Each test is an evaluation's folder, which is named
after the weights, the settings and the code, so that it goes on after a stop and is never stale.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from evaluation import load, reasoning
from evaluation.held_out import problems_to_test
from evaluation.store import Store, with_code
from sparring.game_tools.opponents import opponents_for
from sparring.measures.games import is_forfeit, match, return_of
from sparring.run.command_line import as_words
from sparring.run.players import MACHINE, REPLY_FLAGS, load_as_trained
from sparring.run.stored import ANSWERING, specs_of
from sparring.system import fingerprint
from sparring.system.hardware import free_up

TEAMS = ("single", "debate")
SEED = 0  # of the deals
MOST_GAMES = 1000  # of each kind, as in the paper
# For each test, the score in each case. It lacks a forfeit, or a talk that outgrew its context.
Results = dict[str, dict[Any, float]]


class Cost(NamedTuple):
    """A test of n cases takes `fixed_seconds + n * seconds_per_case`."""

    fixed_seconds: float
    seconds_per_case: float

    def seconds(self, cases: int) -> float:
        return self.fixed_seconds + cases * self.seconds_per_case if cases else 0.0


@dataclass(frozen=True)
class Transfer:
    flags: Mapping[str, Any]  # the trainer's, by which every model plays
    opponents: Mapping[str, str]  # in each held-out game
    data: str  # the questions
    reasoning_tokens: int
    home: Path  # of the evaluations' folders

    def machine(self, device: str) -> dict[str, Any]:
        """A context that was set for moves would be too short for a debate."""
        settings = {name: self.flags[name] for name in MACHINE if name != "context_tokens"}
        return settings | {"device": device}

    def play(self, model: str, games: int, device: str) -> Results:
        replying = {name: self.flags[name] for name in REPLY_FLAGS}
        shown = {name: self.flags[name] for name in ("context", "view")}
        settings = with_code(replying | shown | {"games": games}, self.flags["plugin"])
        settings["weights"] = load.fingerprint_of(specs_of(model, replying | self.machine(device)))
        folder = self.home / f"games-{fingerprint.of_value(settings)[:8]}"
        policy, results = None, {}
        with Store.open(folder, settings) as store:
            for name, label in self.opponents.items():
                items = [{"game": f"{name}/{label}", "index": index} for index in range(games)]
                if not all(item in store for item in items):
                    flags = replying | shown | self.machine(device)
                    policy = policy or load_as_trained(model, list(self.opponents), games, flags)
                    episodes = match(policy, name, opponents_for(name).get(label), games, SEED)
                    returns = [None if is_forfeit(x) else return_of(x) for x in episodes]
                    store.add([x | {"return": y} for x, y in zip(items, returns, strict=True)])
                played = [store[item] for item in items if store[item]["return"] is not None]
                results[name] = {record["index"]: record["return"] for record in played}
        return results

    def arguments(self, model: str, device: str) -> argparse.Namespace:
        """A move's budgets say only whether the model learned with thought."""
        budgets = ANSWERING | {"work_tokens": self.reasoning_tokens}
        if not self.flags["think_tokens"]:
            budgets["think_tokens"] = 0
        del budgets["answer_tokens"]  # which depends on whether the answer is code
        flags = budgets | self.machine(device) | {"plugin": self.flags["plugin"]}
        asked = ["--model", model, "--data", self.data, "--team", *TEAMS]
        return reasoning.arguments([*asked, *as_words(flags)])

    def most_questions(self, model: str) -> int:
        return len(problems_to_test(self.data, [], self.arguments(model, self.flags["device"])))

    def answer(self, model: str, questions: int, device: str) -> Results:
        args = self.arguments(model, device)
        args.limit = questions
        results: Results = {team: {} for team in TEAMS}
        for record in reasoning.answered(args, self.home):
            if not record["error"]:
                results[record["team"]][record["problem"]] = record["correct"]
        return results

    def results(self, model: str, games: int, questions: int, device: str) -> Results:
        results = self.play(model, games, device)
        free_up()
        return results | self.answer(model, questions, device) if questions else results

    def costs(self, model: str, questions: int, seconds: float, device: str) -> list[Cost | None]:
        """Of the games, and of up to this many questions. None if no debate fits the context."""
        start_seconds = time.process_time()
        debates: dict[Any, float] = {}  # those that were played out

        def play(games: int) -> None:
            with TemporaryDirectory() as home:
                replace(self, home=Path(home)).play(model, games, device)

        def answer(count: int) -> None:
            with TemporaryDirectory() as home:
                results = replace(self, home=Path(home)).answer(model, count, device)
            debates.update(results["debate"])

        of_games = cost_of(play, MOST_GAMES, seconds / 3 if questions else seconds)
        of_games = of_games._replace(fixed_seconds=of_games.fixed_seconds + start_seconds)
        if not questions:
            return [of_games, Cost(0, 0)]
        of_questions = cost_of(answer, questions, 2 * seconds / 3)
        return [of_games, of_questions if debates else None]


def cost_of(test: Callable[[int], None], most: int, seconds: float) -> Cost:
    """Cases go faster in a larger batch, so it times ever larger ones while there is time.

    The cost is the line through the last two timings, as each includes loading the model.
    """
    end = time.monotonic() + seconds

    def timed(cases: int) -> float:
        free_up()
        start = time.monotonic()
        test(cases)
        return time.monotonic() - start

    fewer, earlier = 1, timed(1)
    cases = min(4, most)
    latest = timed(cases)
    while cases < most and time.monotonic() + 3 * latest < end:
        fewer, earlier = cases, latest
        cases = min(3 * cases, most)
        latest = timed(cases)
    slope, mean = (latest - earlier) / max(cases - fewer, 1), latest / cases
    per_case = min(max(slope, mean / 2), mean)  # warming up, or a busy moment, can tilt the line
    return Cost(latest - cases * per_case, per_case)
