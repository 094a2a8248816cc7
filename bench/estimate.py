"""How long would an Agon step of Qwen3-4B take on a 24 GB card, with and without speculation?

This is an estimate, and no GPU has checked it. The real scheduler, with the card's memory plan,
serves a model that computes nothing: it writes out real replies. Each of its passes is then priced:

    seconds = max(bytes read / BANDWIDTH, arithmetic / FLOPS) + kernels · KERNEL

Every row and every rider reads all of its keys and values. A burst or a lone pass also waits for
Python. The file must have eight replies to each problem in a row, as JSON lines with a "reply".
Four are the drafts and four the challenges, so groups are half as large as a trainer's.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor

from bench import workload
from bench.counts import kernels_in_a_step, small_model
from bench.lengths import BETWEEN, LOG_MEAN, WITHIN, drawn_lengths, plan_for, shape_config
from bench.workload import GROUP
from sampler import Request, Sampling
from sparring.fast.decode import cache_bytes, weights_in
from sparring.fast.graphs import GraphedStep
from sparring.fast.scheduler import FastSampler
from sparring.fast.speculation import costs_of
from sparring.loading.flags import Flags
from sparring.loading.weights import locate
from sparring.run.command_line import Parser, at_least
from sparring.system.chat import Chat
from sparring.system.errors import UserError, one_line_errors
from sparring.system.files import read_lines

BANDWIDTH, FLOPS = 600e9, 80e12  # a second, which an RTX 4090 should sustain
KERNEL = 3e-6  # seconds, for each kernel of a graph
PYTHON, PYTHON_A_GUESSING_ROW = 0.5e-3, 30e-6  # seconds, for each look at the rows
DUELS, BUDGET, QUESTION, CONTEXT = 64, 3072, 150, 6808  # the gpu preset's, for Qwen3-4B
END = 0  # the token that ends a reply
Ids = list[int]


class Scripted(Request):
    """Its "random numbers" are the tokens to write, so that any row or rider can look them up."""

    script: Ids

    def uniforms(self) -> Tensor:
        return torch.tensor(self.script + [END] * (self.max_tokens - len(self.script))).float()


def scripted(prompt: Ids, reply: Ids) -> Scripted:
    request = Scripted(prompt, BUDGET, frozenset({END}))
    request.script = reply
    return request


def replies_in(file: Path) -> list[str]:
    texts = [line.get("reply") for line in read_lines(file)]
    if len(texts) < 8 * DUELS or not all(isinstance(text, str) and text for text in texts):
        raise UserError(f'{file} needs {8 * DUELS} lines or more, each with a "reply". Add some.')
    return list(map(str, texts))


def duels_from(texts: Sequence[str], chat: Chat, mean: int, seed: int) -> list[list[Request]]:
    """The drafts and the challenges. To be long enough, a reply goes on with later problems'."""
    replies = [[token + 1 for token in chat.encode(text)] for text in texts]  # none is END
    rng, groups = random.Random(seed), 2 * DUELS // GROUP
    lengths = drawn_lengths(rng)
    stretch = mean / math.exp(LOG_MEAN + (BETWEEN**2 + WITHIN**2) / 2)
    firsts = list(range(0, len(replies) - GROUP + 1, GROUP))
    rng.shuffle(firsts)

    drafts: list[Request] = []
    challenges: list[Request] = []
    for group in range(groups):
        question = [rng.randrange(1000, 100_000) % chat.vocab + 1 for _ in range(QUESTION)]
        own = []
        for member in range(GROUP):
            text = chain(*(replies[first + member] for first in firsts[group::groups]))
            own.append(list(islice(text, min(round(stretch * next(lengths)), BUDGET))))
        for draft, challenge in zip(own[: GROUP // 2], own[GROUP // 2 :], strict=True):
            drafts.append(scripted(question, draft))
            challenges.append(scripted(draft + question, challenge))
    return [drafts, challenges]


def priced(requests: Sequence[Request], vocab: int, speculates: bool) -> dict[str, float]:
    """The passes for these requests, their rows, and their seconds."""
    c, counts = shape_config("qwen3-4b"), defaultdict[str, float](float)
    weights = weights_in(c)
    first_layer = kernels_in_a_step(1)
    kernels = first_layer + (c.layers - 1) * (kernels_in_a_step(2) - first_layer)
    plan = plan_for("qwen3-4b", Flags(), 2, CONTEXT, 300)
    model = small_model(1, vocab + 1)
    model.add_adapter("policy")
    sampler = FastSampler(model, plan.slots, CONTEXT, plan.tokens, cache_tokens=plan.cache_tokens)
    sampler.burst, sampler.speculates = 16, speculates
    sampler.costs = costs_of(c, torch.device("cuda"), torch.bfloat16)
    cache = sampler.kv_cache
    graphs, ends = GraphedStep(cache, lambda step: step), cache.ends

    def step(rows: int, span: int, _: Sampling) -> None:
        length, limit, ids = cache.length[:rows], cache.limit[:rows], cache.ids[:rows]
        read = 2 * weights + int(length.sum()) * cache_bytes(c, torch.bfloat16)
        arithmetic = 2 * weights * graphs.rounded_up(rows, span)[0]
        counts["passes"] += 1
        counts["rows"] += rows
        counts["seconds"] += max(read / BANDWIDTH, arithmetic / FLOPS) + kernels * KERNEL
        is_drawn = length >= cache.given[:rows]
        drawn = cache.uniforms[:rows].gather(1, length).long()
        ids.scatter_(1, length, torch.where(is_drawn, drawn, ids.gather(1, length)))
        length += length < limit
        limit.copy_(torch.where(is_drawn & (drawn == END), length, limit))

    def prefill(_: object, prompts: Sequence[Ids], cached: Sequence[int]) -> None:
        tokens = sum(map(len, prompts)) - sum(cached)
        counts["seconds"] += max(2 * weights / BANDWIDTH, 2 * weights * tokens / FLOPS)

    def look(rows: int, tokens: int) -> object:
        is_guessing = speculates and sampler.speculator.room_beside(rows)
        counts["seconds"] += PYTHON + (PYTHON_A_GUESSING_ROW * rows if is_guessing else 0)
        return ends(rows, tokens)

    sampler.step = step
    vars(cache).update(prefill=prefill, ends=look)
    completions = workload.complete(sampler, requests, "policy", Sampling())
    counts["tokens"] = sum(len(completion.ids) for completion in completions)
    # The update is a forward pass and a backward one, and each layer is recomputed in between.
    contexts = sum(len(request.ids) for request in requests) + counts["tokens"]
    counts["update_seconds"] = 3 * 2 * weights * contexts / FLOPS
    return counts


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a hub id or a folder")
    parser.add_argument("--mean", type=at_least(1), default=950, help="tokens in a reply [950]")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    texts = replies_in(args.replies)
    chat = Chat(locate(args.tokenizer, weights=False))
    rounds = duels_from(texts, chat, args.mean, args.seed)
    results = {}
    for prefix, speculates in (("without/", False), ("", True)):
        drafts, challenges = (priced(own, chat.vocab, speculates) for own in rounds)
        counts = {name: drafts[name] + challenges[name] for name in drafts}
        results[f"{prefix}passes"] = counts["passes"]
        results[f"{prefix}rows_in_a_pass"] = counts["rows"] / counts["passes"]
        results[f"{prefix}sampling_seconds"] = counts["seconds"]
    results |= {name: counts[name] for name in ("tokens", "update_seconds")}
    workload.report(results, as_json=False)


if __name__ == "__main__":
    with one_line_errors():
        main()
