"""How well does a model reason, alone and in teams?

Later models are compared with the first, problem by problem.

Transcripts are saved as they finish, and the same command goes on where it stopped.
"""

import argparse
import gc
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from evaluation import load
from evaluation.conversation import Conversation, converse, prompt_room
from evaluation.held_out import problems_to_test, task_for
from evaluation.play import printable
from evaluation.sampling import cost_table
from evaluation.scores import compare, table
from evaluation.store import Record, Store, with_code
from evaluation.tables import as_text
from evaluation.teams import TEAMS
from machinery import fingerprint, ranks
from machinery.compat import keep_keywords
from machinery.errors import UserError, one_line_errors
from problems import TASKS, Problem, Task
from reply import Policy
from rival import Method, withholding
from tasks.hub import BENCHMARKS
from training.command_line import PluginParser
from training.evals.cascade import for_evaluation
from training.start import ModelSpec, load_policies
from training.stored import ANSWERING, StoredRun, named_with_step, step_of
from verifier import Judge

WAY = ANSWERING
AT_ONCE = {"cpu": 32, "cuda": 512}  # conversations; an interruption loses at most these
Specs = Mapping[str, ModelSpec]  # by adapter


def speakers_of(
    model: str, specs: Specs, teams: Sequence[str], problems: Sequence[Problem]
) -> list[Policy]:
    """One policy, or a trained pair with the rival that validation chose to draft coming first."""
    contexts = []
    for spec in specs.values():
        texts = (f"{p.system_prompt}{p.request}{p.question}" for p in problems)
        longest = max(len(spec.chat.prompt((("user", text),), False)) for text in texts)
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
    model: str,
    specs: Specs,
    todo: Sequence[tuple[Record, Problem]],
    judge: Judge,
    seed: int,
    tasks: Mapping[str, Task] = {},
) -> Iterator[list[Record]]:
    """Each batch of finished records. A set in `tasks` may grade and withhold in its own way."""
    teams, problems = [*{item["team"] for item, _ in todo}], [*{problem for _, problem in todo}]
    speakers = speakers_of(model, specs, teams, problems)
    method = (run.method if (run := StoredRun.find(model)) else None) or Method()
    judges = {data: task.judge() for data, task in tasks.items() if task.grade}
    talks, items = [], {}
    for item, problem in todo:
        # A seed does not depend on the model, so all models meet the same luck.
        luck = f"{seed}/{item['team']}/{item['index']}/{problem.question}"
        luck += f"/{item['sample']}" if item.get("sample") else ""
        hide = withholding(method, tasks.get(item["data"]))
        talks.append(Conversation(item["team"], problem, luck, withhold=hide))
        items[id(talks[-1])] = item

    with ranks.progress(model, len(todo), " answers") as bar:
        for ended in converse(talks, speakers, AT_ONCE[speakers[0].sampler.model.device.type]):
            records = []
            for data in dict.fromkeys(items[id(talk)]["data"] for talk in ended):
                own = [talk for talk in ended if items[id(talk)]["data"] == data]
                scores = judges.get(data, judge)([c.problem for c in own], [c.answer for c in own])
                for talk, score in zip(own, scores, strict=True):
                    said = {"answer": talk.answer, "error": talk.error, "messages": talk.messages}
                    marks = {"correct": score == 1, "score": float(score)}
                    records.append(items[id(talk)] | marks | said)
            yield records
            bar.update(len(ended))


def ask(
    question: str, model: str, specs: Specs, team: str, seed: int, system_prompt: str = ""
) -> None:
    run = StoredRun.find(model)
    problem = run.as_problem(question) if run else Problem(question, "")
    problem = replace(problem, system_prompt=system_prompt or problem.system_prompt)
    hide = withholding(
        (run and run.method) or Method(), TASKS.get(run.flags.get("data", "")) if run else None
    )
    talk = Conversation(team, problem, str(seed), withhold=hide)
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
    parser = PluginParser(__doc__)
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
    parser.add_argument("--samples", type=int, default=1, help="of each problem, for pass@k [1]")
    parser.add_argument("--system-prompt", default="", help="[a run's own, or else the task's]")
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
    if args.samples < 1:
        raise UserError(f"--samples must be at least 1, not {args.samples}.")
    return args


def evaluate(args: argparse.Namespace) -> None:
    # All models reply in the same way: an Agon run's own, if there is one. A game's budgets say
    # nothing here.
    stored_runs = [run for run in map(StoredRun.find, args.model) if run]
    for run in stored_runs:
        run.require_plugins()
        run.warn_if_latent("in these teams")
    agon_runs = [run for run in stored_runs if run.method]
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
                own_specs = load.specs_of(model, way | machine)
                ask(args.question, model, own_specs, team, args.seed, args.system_prompt)
        return

    labels = [Path(name).stem if Path(name).is_file() else name for name in args.data]
    labels = labels if len(set(labels) - {"mean"}) == len(labels) else args.data
    names = dict(zip(labels, args.data, strict=True))
    sets = {x: problems_to_test(name, runs, args)[: args.limit] for x, name in names.items()}
    tasks = {label: task_for(name, runs, args, "test") for label, name in names.items()}
    usual = [problem for label in sets if not tasks[label].grade for problem in sets[label]]
    judge = Judge(usual, args.unsafe_code)
    if judge.sandbox and args.answer_tokens is None:
        way["answer_tokens"] = runs[0]["code_tokens"] if runs else 512
    # Refuses before any model runs.
    specs = {model: load.specs_of(model, way | machine) for model in args.model}
    settings = with_code(way | {"seed": args.seed}, args.plugin)
    for model in args.model:
        settings[f"weights or --dtype of {model}"] = load.fingerprint_of(specs[model])
    settings["system prompt"] = args.system_prompt or (
        runs[0].get("system_prompt", "") if runs else ""
    )
    checksum = fingerprint.of_value(settings)[:8]
    out = Path(args.out or f"runs/reasoning-{checksum}").expanduser()

    items: list[tuple[Record, Problem]] = []
    for model, team, data in product(args.model, teams, sets):
        for (index, problem), sample in product(enumerate(sets[data]), range(args.samples)):
            item = {"model": model, "team": team, "data": data, "index": index, "sample": sample}
            item |= {"question": problem.question, "gold": problem.answer}
            items.append((item | {"problem": fingerprint.of_value(problem.content)[:16]}, problem))
    with Store.open(out, settings) as store:
        # One that failed is tried again, as --context-tokens may have been raised.
        left = [
            (item, problem) for item, problem in items if item not in store or store[item]["error"]
        ]
        ranks.say(f"Transcripts are in {out}; {len(items) - len(left)} of {len(items)} are done.")
        for model in args.model:
            if todo := [(item, problem) for item, problem in left if item["model"] == model]:
                for records in answer(model, specs[model], todo, judge, args.seed, tasks):
                    store.add(records)
                gc.collect()  # the next model needs this one's memory
                torch.cuda.empty_cache()
    by_model = compare([store[item] for item, _ in items])
    for model, metrics in by_model.items():
        metrics |= step_of(model)
    named = {named_with_step(model): metrics for model, metrics in by_model.items()}
    ranks.say("\n" + table(named, teams, {data: len(problems) for data, problems in sets.items()}))
    if args.samples > 1:
        ranks.say("\n" + as_text(cost_table(by_model, teams, list(sets), args.samples)))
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
keep_keywords(speakers_of, answer, ask, starts="specs")

if __name__ == "__main__":
    main()
