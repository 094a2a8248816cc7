"""Seeded work for a sampler, and the check of its results against a model with no cache."""

import math
import random

import torch

from sampler import Request, Sampling
from tests.kit import all_logits, random_ids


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
