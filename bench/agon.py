"""A whole Agon step at real reply lengths, against the same code with fixed slots and two stages.

Both sides have the same memory: by default the cache that Qwen3-4B gets on a 24 GB card. The peer
cuts it into slots of a whole context each, and starts no challenge until every draft has ended.
The counts of decode steps hold for any model. The seconds are those of the --model at hand.
"""

import argparse
import math
import random
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import Mock

import torch

from bench import race, workload
from bench.race import Figures, Worker
from bench.random_models import SHAPES
from bench.workload import GROUP
from decode import Sampling
from flags import Flags
from grpo import Learner, set_loss_weights
from machinery.chat import Chat
from machinery.errors import UserError, one_line_errors
from machinery.files import write_json
from machinery.hardware import GIB
from problems import Problem
from reply import ChatRequest, Policy, Turn
from rival import duel
from sampler import Completion, Request, Sampler
from training import memory
from training.weights import read_config
from verifier import Judge

CARD_GIB = 22.5  # what a 24 GB card leaves after the driver and a desktop
BUDGET, CONTEXT = 1024, 2712  # the gpu preset's, if the longest prompt has 600 tokens
# The logarithm of a reply's length: its mean, and its deviations between and within problems. They
# are those of 800 real replies to 100 maths problems, in Qwen3's tokens.
LOG_MEAN, BETWEEN, WITHIN = 5.87, 0.34, 0.15
Groups = list[list[int]]  # for each problem, the lengths of its replies


@dataclass(frozen=True)
class ToLength(Policy):
    """Random weights never stop, so each reply is given its length."""

    lengths: Sequence[int] = ()  # by seed

    def write(self, request: ChatRequest) -> Generator[Request, Completion, Turn]:
        budget = self.lengths[request.seed]
        return Policy.write(replace(self, work_tokens=budget), request)


def as_letters(draft: Turn, problem: Problem) -> str:
    """A text of as many tokens as the draft, which random bytes would not give."""
    return "".join(chr(ord("a") + token % 26) for token in draft.reply)


def plans() -> tuple[memory.Plan, int]:
    """For Qwen3-4B on the card: the paged plan, and the fixed slots that its cache would make."""
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, "config.json"), SHAPES["qwen3-4b"])
        sizes = memory.measure(read_config(Path(scratch)), torch.bfloat16, Flags(), 2, CONTEXT)
    needs = (sizes, Flags(), CARD_GIB * GIB, CONTEXT, 300, "cuda")
    return memory.paged_plan(*needs), memory.plan(*needs)[0]


@contextmanager
def stepper(args: argparse.Namespace, folder: Path, paged: bool) -> Iterator[Worker]:
    model, chat, (plan, fixed_slots) = workload.our_model(args, folder), Chat(folder), plans()
    chat.end_ids = frozenset()
    _, tokens = memory.ENOUGH[model.device.type]
    if paged:
        room = plan.cache_tokens
        sampler = Sampler(model, plan.slots, CONTEXT, tokens, cache_tokens=room, pair=("a", "b"))
    else:
        sampler = Sampler(model, fixed_slots, CONTEXT, tokens)
    flags, learners = Flags(micro_batch_tokens=tokens), []
    for seed, name in enumerate("ab"):
        model.add_adapter(name, seed, noise=0.01)
        learners.append(Learner(model, name, flags))

    rows_in_steps, plain_step = [], sampler.step

    def counted_step(rows: int, span: int, sampling: Sampling) -> None:
        rows_in_steps.append(rows)
        plain_step(rows, span, sampling)

    sampler.step = counted_step
    sent_back = Mock(wraps=sampler.send_back)
    vars(sampler)["send_back"] = sent_back

    def step(groups: Groups) -> Figures:
        # A challenge is as long as another of its problem's replies.
        lengths = [n for group in groups for i in range(GROUP) for n in (group[i], group[i - 1])]
        rivals = [
            ToLength(sampler, chat, name, Sampling(0.6), 0, BUDGET, 0, False, lengths=lengths)
            for name in "ab"
        ]
        seeded = [(Problem(f"{index}" * 10, "0"), index) for index in range(len(groups))]
        rows_in_steps.clear()
        sent_back.reset_mock()
        start = workload.now(model.device)
        played = duel(rivals[0], rivals[1], Judge([]), GROUP, True, seeded, as_letters)
        sampling_seconds = workload.now(model.device) - start
        drafts = [d.draft for group in played for d in group]
        challenges = [d.challenge for group in played for d in group]
        assert sum(len(turn.samples) for turn in drafts + challenges) == sum(lengths)
        for learner, turns in zip(learners, (drafts, challenges), strict=True):
            for index, turn in enumerate(turns):
                turn.advantage = (-1) ** index
            set_loss_weights(turns)
            learner.update(turns, 1)
        return {
            "sampling_seconds": sampling_seconds,
            "decode_steps": len(rows_in_steps),
            "most_in_flight": max(rows_in_steps),
            "waits_for_room": sent_back.call_count,
            "nearly_empty_steps": sum(rows <= len(drafts) / 8 for rows in rows_in_steps),
        }

    if model.device.type == "cuda":  # untimed: it records the graphs
        step(drawn_groups(args.problems, random.Random(-1)))
    yield step


def ours(args: argparse.Namespace, folder: Path) -> AbstractContextManager[Worker]:
    return stepper(args, folder, paged=True)


def fixed(args: argparse.Namespace, folder: Path) -> AbstractContextManager[Worker]:
    return stepper(args, folder, paged=False)


def drawn_groups(count: int, rng: random.Random) -> Groups:
    means = [rng.gauss(LOG_MEAN, BETWEEN) for _ in range(count)]
    lengths = [[math.exp(rng.gauss(mean, WITHIN)) for _ in range(GROUP)] for mean in means]
    return [[min(round(length), BUDGET) for length in group] for group in lengths]


def listed_groups(file: Path, count: int, rng: random.Random) -> Groups:
    words = file.read_text(errors="replace").split() if file.is_file() else []
    if len(words) < GROUP * count or not all(word.isdecimal() and int(word) for word in words):
        raise UserError(f"{file} must list {GROUP * count} or more lengths, {GROUP} to a problem.")
    lengths = [min(int(word), BUDGET) for word in words]
    starts = rng.sample(range(0, len(lengths) - GROUP + 1, GROUP), count)
    return [lengths[start : start + GROUP] for start in starts]


def main(argv: Sequence[str] | None = None) -> None:
    parser = workload.parser(__doc__, cpu_model="tiny")
    parser.add_argument("--problems", type=workload.count, default=8, help="in a step [8]")
    parser.add_argument("--lengths", type=Path, help="a file of reply lengths, eight to a problem")
    args = parser.parse_args(argv)
    rng = random.Random(args.seed)
    works = []
    for _ in range(args.rounds):
        listed = args.lengths and listed_groups(args.lengths, args.problems, rng)
        works.append(listed or drawn_groups(args.problems, rng))
    sides: dict[str, race.Side] = {"ours": ours, "fixed slots": fixed}
    with workload.model_folder(args) as folder, race.started(sides, args, folder) as run:
        own, theirs = run(works)
    steps = {f"decode_steps_{k}": x for k, x in race.ratios(own, theirs, "decode_steps").items()}
    results = race.medians(own) | race.medians(theirs, "fixed/") | steps | race.ratios(theirs, own)
    workload.report(results, args.json)


if __name__ == "__main__":
    with one_line_errors():
        main()
