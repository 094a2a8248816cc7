"""A whole Agon step at real reply lengths, with a paged cache and with fixed slots.

Both sides have the cache that Qwen3-4B gets on a 24 GB card. The peer cuts it into slots of a whole
context each. The counts of decode steps hold for any model. The seconds are those of the --model.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

from bench import race, workload
from bench.lengths import ToLength, drawn_lengths, plan_for
from bench.race import Figures, Worker
from bench.workload import GROUP
from grpo import Learner, set_loss_weights
from problems import Problem
from reply import Turn
from rival import Duel, Method, play_duels, rounds_of
from sampler import Sampling
from sparring.system.chat import Chat
from sparring.system.errors import UserError, one_line_errors
from sparring.system.flags import Flags
from verifier import Judge

CONTEXT = 6808  # the gpu preset's for Qwen3-4B, if the longest prompt has 600 tokens


def as_letters(draft: Turn, problem: Problem) -> str:
    """A text of as many tokens as the draft, which random bytes would not give."""
    return "".join(chr(ord("a") + token % 26) for token in draft.reply)


@contextmanager
def stepper(paged: bool, args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    plan, chat = plan_for("qwen3-4b", Flags(), 2, CONTEXT, 300), Chat(folder)
    slots = plan.slots if paged else plan.cache_tokens // CONTEXT
    sampler = workload.our_sampler(args, folder, slots, CONTEXT, cache_tokens=plan.cache_tokens)
    learner, chat.end_ids = Learner(sampler, "policy", Flags()), frozenset()
    sampler.step = decode = Mock(wraps=sampler.step)

    def step(lengths: list[int]) -> Figures:
        both_rounds = iter(lengths + lengths[::-1])
        way = (Sampling(0.6), 0, 3072, 0, False)
        policy = ToLength(sampler, chat, "policy", *way, lengths=both_rounds)
        duels = [Duel(Problem(f"{seed // GROUP}" * 10, "0"), seed) for seed in range(len(lengths))]
        decode.reset_mock()
        start = workload.now(sampler.model.device)
        play_duels(policy, policy, Method(withhold=as_letters), Judge([]), duels)
        figures = {"sampling_seconds": workload.now(sampler.model.device) - start}
        for turns in rounds_of(duels):
            for index, turn in enumerate(turns):
                turn.advantage = (-1) ** index
            set_loss_weights(turns)
            learner.update(turns, 1)
        rows_in_steps = [call.args[0] for call in decode.call_args_list]
        return figures | {"decode_steps": len(rows_in_steps), "most_in_flight": max(rows_in_steps)}

    if args.device != "cpu":  # untimed: it records the graphs
        step(list(islice(drawn_lengths(random.Random(-1)), GROUP * args.problems)))
    yield step


def listed_lengths(file: Path, rng: random.Random) -> Iterator[int]:
    words = file.read_text("utf-8", "replace").split() if file.is_file() else []
    if len(words) < GROUP or not all(word.isdecimal() and int(word) for word in words):
        raise UserError(f"{file} must list the lengths of replies, {GROUP} to a problem.")
    while True:
        start = GROUP * rng.randrange(len(words) // GROUP)
        yield from map(int, words[start : start + GROUP])


def main(argv: Sequence[str] | None = None) -> None:
    parser = workload.parser(__doc__, cpu_model="tiny")
    parser.add_argument("--problems", type=workload.count, default=8, help="in a step [8]")
    parser.add_argument("--lengths", type=Path, help="a file of reply lengths, eight to a problem")
    args = parser.parse_args(argv)
    if args.without in ("engine", "paging"):
        parser.error(f"this counts the scheduler's steps. Leave out --without {args.without}")
    rng = random.Random(args.seed)
    lengths = listed_lengths(args.lengths, rng) if args.lengths else drawn_lengths(rng)
    works = [list(islice(lengths, GROUP * args.problems)) for _ in range(args.rounds)]
    sides: dict[str, race.Side] = {"ours": partial(stepper, True)}
    sides["fixed slots"] = partial(stepper, False)
    with workload.model_folder(args) as folder, race.started(sides, args, folder) as run:
        own, theirs = run(works)
    steps = {f"decode_steps_{k}": x for k, x in race.ratios(own, theirs, "decode_steps").items()}
    results = race.medians(own) | race.medians(theirs, "fixed/") | steps | race.ratios(theirs, own)
    workload.report(results, args.json)


if __name__ == "__main__":
    with one_line_errors():
        main()
