"""How well does a model reason, alone and in teams?

Later models are compared with the first, problem by problem.

Transcripts are saved as they finish, and the same command goes on where it stopped.
"""

import argparse
import gc
import json
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from evaluation import load
from evaluation.conversation import Conversation, converse, prompt_room
from evaluation.play import printable
from evaluation.scores import compare, table
from evaluation.store import Record, Store
from evaluation.teams import TEAMS
from machinery import ranks
from machinery.compat import keep_keywords
from machinery.errors import UserError, one_line_errors
from problems import Problem, find_task
from reply import Policy
from tasks.columns import plain
from tasks.hub import BENCHMARKS, SETS
from training.command_line import Parser
from training.evals.cascade import for_evaluation
from training.start import ModelSpec, load_policies
from training.stored import ANSWERING, StoredRun
from verifier import Judge

WAY = ANSWERING
AT_ONCE = {"cpu": 32, "cuda": 512}  # conversations; an interruption loses at most these
Specs = Mapping[str, ModelSpec]  # by adapter


def held_out(
    name: str, runs: Sequence[Mapping[str, Any]], args: argparse.Namespace
) -> list[Problem]:
    """A set's test problems, in a fixed random order.

    What a run was trained on is never among them.
    """
    own = [
        run
        for run in runs
        if plain(run["data"]) in (plain(name), plain(str(Path(name).expanduser().resolve())))
    ]
    for_training = plain(name) in [
        "arithmetic",
        *(plain(known) for known in SETS if known not in BENCHMARKS),
    ]
    difficulty = own[0]["difficulty"] if own else args.difficulty
    part = partial(find_task, name, difficulty, args.question_column, args.answer_column)
    task = part("train" if for_training else "test")
    problems = task.all_problems
    if for_training or (own and problems == part("train").all_problems):
        return task.split(0, min((run["eval_problems"] for run in own), default=300)).test
    return random.Random(0).sample(problems, len(problems))


def speakers_of(
    model: str, specs: Specs, teams: Sequence[str], problems: Sequence[Problem]
) -> list[Policy]:
    """One policy, or a trained pair with the rival that validation chose to draft coming first."""
    contexts = []
    for spec in specs.values():
        longest = max(
            len(spec.chat.prompt((("user", problem.question),), False)) for problem in problems
        )
        needed = prompt_room(teams, longest, sum(spec.budgets[1:])) + spec.reply_tokens
        contexts.append(min(spec.flags.context_tokens or needed, spec.config.max_positions))
        spec.context(0, "a prompt")
        for letter in (
            max(problem.letters for problem in problems) if spec.flags.decoding == "guided" else ()
        ):
            spec.chat.label(letter)
    replies = min(AT_ONCE[spec.device.type], len(teams) * len(problems))
    speakers = list(map(for_evaluation, load_policies(specs, max(contexts), replies)))
    run = StoredRun.find(model)
    return run.drafter_first(speakers) if run else speakers


def answer(
    model: str, specs: Specs, todo: Sequence[tuple[Record, Problem]], judge: Judge, seed: int
) -> Iterator[list[Record]]:
    teams, problems = [*{item["team"] for item, _ in todo}], [*{problem for _, problem in todo}]
    speakers = speakers_of(model, specs, teams, problems)
    # A seed does not depend on the model, so all models meet the same luck.
    talks = [
        Conversation(item["team"], p, f"{seed}/{item['team']}/{item['index']}/{p.question}")
        for item, p in todo
    ]
    items = {id(talk): item for talk, (item, _) in zip(talks, todo, strict=True)}
    with ranks.progress(model, len(todo), " answers") as bar:
        for ended in converse(talks, speakers, AT_ONCE[speakers[0].sampler.model.device.type]):
            verdicts = judge([c.problem for c in ended], [c.answer for c in ended])
            yield [
                items[id(c)]
                | {"answer": c.answer, "correct": correct, "error": c.error, "messages": c.messages}
                for c, correct in zip(ended, verdicts, strict=True)
            ]
            bar.update(len(ended))


def ask(question: str, model: str, specs: Specs, team: str, seed: int) -> None:
    talk = Conversation(team, Problem(question, ""), str(seed))
    list(converse([talk], speakers_of(model, specs, [team], [talk.problem]), 1))
    if talk.error:
        raise UserError(f"{talk.error}. Shorten the question, or raise --context-tokens.")
    for message in talk.messages:
        print(printable(f"\n== {message['role']}\n{message['text']}"))
    print(printable(f"\nThe answer: {talk.answer}" if talk.answer else "\nNo answer was given."))


def listed(values: Sequence[str]) -> list[str]:
    """Lists may be given with spaces or with commas."""
    parts = (
        part for value in values for part in ([value] if Path(value).exists() else value.split(","))
    )
    return list(dict.fromkeys(filter(None, parts)))


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--model", required=True, help=f"one or more of: {load.MODEL}", **many)
    parser.add_argument(
        "--team",
        help=f"any of {', '.join(TEAMS)} [cascade for a trained pair, else single]",
        **many,
    )
    parser.add_argument(
        "--data",
        help="sets by name, hub ids or files; paper for MARSHAL's seven benchmarks",
        **many,
    )
    parser.add_argument(
        "--question", help="your own, in place of --data: prints the whole conversation"
    )
    parser.add_argument("--limit", type=int, help="a fixed random sample of each set [all]")
    parser.add_argument(
        "--out", help="a folder for the transcripts [under runs/, named after the settings]"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with one flat JSON object")
    parser.add_argument(
        "--difficulty", type=int, default=1, choices=range(1, 31), metavar="N", help="of arithmetic"
    )
    parser.add_argument("--question-column", default="")
    parser.add_argument("--answer-column", default="")
    parser.add_argument(
        "--unsafe-code",
        action="store_true",
        help="run the model's programs even without bubblewrap",
    )
    load.add_model_flags(parser)
    args = parser.parse_args(argv)
    args.model, args.team = list(map(os.path.expanduser, listed(args.model))), listed(args.team)
    args.data = listed(
        [name for data in listed(args.data) for name in (BENCHMARKS if data == "paper" else [data])]
    )
    if unknown := set(args.team) - set(TEAMS):
        raise UserError(f"there is no team {min(unknown)!r}. Choose from {', '.join(TEAMS)}.")
    if not args.model:
        raise UserError(f"--model is empty. Pass {load.MODEL}.")
    if bool(args.data) == bool(args.question):
        raise UserError("pass one of --data and --question.")
    if args.limit is not None and args.limit < 1:
        raise UserError(f"--limit must be at least 1, not {args.limit}.")
    return args


def evaluate(args: argparse.Namespace) -> None:
    # All models reply in the same way: an Agon run's own, if there is one. A game's budgets say
    # nothing here.
    agon_runs = [run for run in map(StoredRun.find, args.model) if run and run.method]
    runs = [run.flags for run in agon_runs]
    way = WAY | {name: run[name] for run in runs[:1] for name in WAY} | load.given(args, load.WAYS)
    pair = any(len(run.adapters) == 2 for run in agon_runs)
    teams, machine = args.team or ["cascade" if pair else "single"], load.given(args, load.MACHINE)
    if way["work_tokens"] == 0 and teams != ["single"]:
        raise UserError(
            "with --work-tokens 0 speakers have nothing to say to each other. Give it at least 1."
        )
    if args.question:
        for model in args.model:
            for team in teams:
                ask(args.question, model, load.specs_of(model, way | machine), team, args.seed)
        return

    labels = [Path(name).stem if Path(name).is_file() else name for name in args.data]
    labels = labels if len(set(labels) - {"mean"}) == len(labels) else args.data
    sets = {
        label: held_out(name, runs, args)[: args.limit]
        for label, name in zip(labels, args.data, strict=True)
    }
    judge = Judge([problem for problems in sets.values() for problem in problems], args.unsafe_code)
    if judge.sandbox and args.answer_tokens is None:
        way["answer_tokens"] = runs[0]["code_tokens"] if runs else 512
    # Refuses before any model runs.
    specs = {model: load.specs_of(model, way | machine) for model in args.model}
    settings = (
        way
        | {"seed": args.seed}
        | {f"weights of {model}": load.fingerprint(model) for model in args.model}
    )
    out = Path(
        args.out or f"runs/reasoning-{sha256(json.dumps(settings).encode()).hexdigest()[:8]}"
    ).expanduser()

    items: list[tuple[Record, Problem]] = [
        (
            {
                "model": model,
                "team": team,
                "data": data,
                "index": index,
                "question": p.question,
                "gold": p.answer,
            },
            p,
        )
        for model in args.model
        for team in teams
        for data, problems in sets.items()
        for index, p in enumerate(problems)
    ]
    with Store.open(out, settings) as store:
        # One that failed is tried again, as --context-tokens may have been raised.
        left = [
            (item, problem) for item, problem in items if item not in store or store[item]["error"]
        ]
        ranks.say(f"Transcripts are in {out}; {len(items) - len(left)} of {len(items)} are done.")
        for model in args.model:
            if todo := [(item, problem) for item, problem in left if item["model"] == model]:
                for records in answer(model, specs[model], todo, judge, args.seed):
                    store.add(records)
                gc.collect()  # the next model needs this one's memory
                torch.cuda.empty_cache()
    by_model = compare([store[item] for item, _ in items])
    ranks.say(
        "\n" + table(by_model, teams, {data: len(problems) for data, problems in sets.items()})
    )
    if args.json:
        numbered = enumerate(by_model.values(), start=1)
        everyone = {
            f"model{number}/{key}": value
            for number, metrics in numbered
            for key, value in metrics.items()
        }
        ranks.say(json.dumps(by_model[args.model[-1]] | everyone))


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        evaluate(arguments(argv))


# Names from the first release.
Starts = Specs
keep_keywords(speakers_of, answer, ask, starts="specs")

if __name__ == "__main__":
    main()
