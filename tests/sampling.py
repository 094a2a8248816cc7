"""Seeded work for a sampler, and the check of its results against a model with no cache."""

import math
import random
from itertools import chain

import torch

from grpo import set_loss_weights
from problems import Problem
from rival import Duel, Method, play_duels, rounds_of
from rollout import Episode, play
from sampler import Request, Sampling
from tests.kit import all_logits, random_ids
from verifier import Judge


@torch.no_grad()
def assert_true_to_the_model(model, request, completion, temperature=0.6, tolerance=1e-4):
    logits = (
        all_logits(model, [*request.ids, *completion.ids[:-1]])[len(request.ids) - 1 :]
        / temperature
    )
    if request.choices:
        assert set(completion.ids) <= set(request.choices)
        logits[:, sorted(set(range(model.vocab)) - set(request.choices))] = -math.inf
    expected = logits.log_softmax(1)[range(len(completion.ids)), completion.ids].cpu()
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=tolerance, rtol=0)
    assert not request.stop_ids & set(completion.ids[:-1])
    if len(completion.ids) != request.max_tokens:
        assert completion.ids[-1] in request.stop_ids
    assert len(completion.ids) <= request.max_tokens


def conversations(sampler, seed, adapter="a", count=14):
    """Ragged coroutines with shared starts, stops, restrictions and follow-ups.

    Returns each request with the completion that it was sent.
    """
    stem = random_ids(40, seed)
    log = {}

    def coroutine(index):
        rng = random.Random(f"{seed}/{index}")
        ids = stem[: rng.choice([0, 10, 40])] + random_ids(rng.choice([1, 3, 30]), rng.randrange(3))
        for part in range(rng.randint(1, 3)):
            stops = frozenset(rng.sample(range(500), 40))
            choices = rng.choice([(), (), (5, 6, 7)])
            request = Request(
                ids, 1 if choices else rng.randint(1, 20), stops, choices, rng.getrandbits(32)
            )
            completion = yield request
            log[index, part] = request, completion
            ids = (
                ids
                + completion.ids[: rng.choice([-1, 99])]
                + random_ids(rng.choice([0, 2, 30]), part)
            )

    sampler.run([coroutine(index) for index in range(count)], adapter, Sampling(0.6))
    return [log[key] for key in sorted(log)]


def watched(sampler):
    """For each decode step from now on: its rows, and the blocks in use."""
    steps = []
    step = sampler.step

    def counted(rows, span, sampling):
        tables = sampler.blocks.tables
        used = {block for table in tables for block in table}
        assert sorted([*used, *sampler.blocks.free]) == list(range(1, sampler.kv_cache.blocks))
        steps.append((rows, len(used)))
        step(rows, span, sampling)

    sampler.step = counted
    return steps


def flash_on_any_device(q, k, v, query_starts, key_starts, most_q, most_k, *_, seqused_k):
    """What FlashAttention's documentation says that its kernel does, one sequence at a time."""
    out = torch.zeros_like(q)
    log_totals = torch.full((q.shape[1], len(q)), torch.inf)
    for index, used in enumerate(seqused_k.tolist()):
        own = slice(*query_starts[index : index + 2])
        seen = slice(key_starts[index], key_starts[index] + used)
        assert used <= most_k
        assert own.stop - own.start <= most_q
        if used:
            scores = torch.einsum("qhd,khd->hqk", q[own], k[seen]) / q.shape[2] ** 0.5
            out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), v[seen])
            log_totals[:, own] = scores.logsumexp(dim=2)
    return out, log_totals


def one_step(policy, trainer, seed):
    """The turns of some games or duels, with advantages drawn at random."""
    rng = random.Random(seed)
    if trainer == "marshal":
        episodes = [
            Episode.new(rng.choice(["kuhn", "tictactoe", "hanabi3"]), rng) for _ in range(3)
        ]
        turns = [turn for episode in play(episodes, policy) for turn in episode.turns]
    else:
        problems = [Problem("What is 3 + 4?", "7"), Problem("Which?\nA) x\nB) y", "B", ("x", "y"))]
        duels = [Duel(rng.choice(problems), rng.getrandbits(32)) for _ in range(5)]
        turns = list(chain(*rounds_of(play_duels(policy, policy, Method(), Judge([]), duels))))
    for turn in turns:
        turn.advantage = rng.uniform(-1, 1)
    set_loss_weights(turns)
    return turns
