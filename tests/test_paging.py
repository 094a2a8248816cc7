"""The paged cache: what it stores, what happens when it is full, and its attention kernels."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch

from bench.lengths import drawn_lengths, plan_for
from bench.workload import complete
from model import Model
from reply import Policy
from rollout import Episode, play
from sampler import Request, Sampling
from sparring.fast import flash
from sparring.fast.decode import BLOCK, PagedCache, blocks_for
from sparring.fast.graphs import GraphedStep, buckets
from sparring.fast.kernels import use_if_right
from sparring.fast.scheduler import FastSampler
from sparring.fast.sparse import sparse_attention
from sparring.loading.flags import Flags
from sparring.loading.weights import read_config
from tests.kit import CPU, all_logits, loaded, policy_for, random_ids
from tests.sampling import assert_true_to_the_model, flash_on_any_device, watched


def long_conversations(sampler, seed):
    """Coroutines whose prompts share whole blocks and parts of blocks, and which go back and on."""
    stem = random_ids(150, seed)
    log = {}

    def coroutine(index):
        rng = random.Random(f"{seed}/{index}")
        ids = stem[: rng.choice([0, 64, 100, 150])] + random_ids(
            rng.choice([1, 3, 40]), rng.randrange(2)
        )
        for part in range(rng.randint(1, 3)):
            budget = min(rng.choice([1, 30, 200]), 500 - len(ids))
            request = Request(ids, budget, frozenset({rng.randrange(500)}), (), rng.getrandbits(32))
            completion = yield request
            log[index, part] = request, completion
            ids = (ids + completion.ids)[: rng.choice([63, 70, 128, 400])] + random_ids(
                rng.choice([0, 2, 30]), part
            )

    sampler.run([coroutine(index) for index in range(10)], "a", Sampling(0.6))
    return [log[key] for key in sorted(log)]


@torch.no_grad()
def assert_drawn_by_its_own_numbers(model, request, completion):
    """Each token is the one that its position's random number picks, up to rounding."""
    assert_true_to_the_model(model, request, completion)
    chances = (
        all_logits(model, [*request.ids, *completion.ids[:-1]])[len(request.ids) - 1 :] / 0.6
    ).softmax(1)
    picked = range(len(completion.ids)), completion.ids
    above = chances.cumsum(1)[picked] - (1 - request.uniforms()[: len(completion.ids)])
    assert (above > -1e-5).all()
    assert (above < chances[picked] + 1e-5).all()


@pytest.mark.parametrize(
    "seed, burst, cache_tokens", [(0, 1, 500), (1, 16, 500), (2, 5, 800), (3, 16, 700)]
)
def test_a_full_cache_changes_no_token(tiny, seed, burst, cache_tokens):
    sampler = FastSampler(loaded(tiny), 6, 500, 300, cache_tokens=cache_tokens)
    sampler.burst = burst
    steps = watched(sampler)
    for request, completion in long_conversations(sampler, seed):
        assert_drawn_by_its_own_numbers(sampler.model, request, completion)
    assert max(used for _, used in steps) >= sampler.kv_cache.blocks - 3


def test_a_row_that_loses_its_blocks_is_computed_again(tiny, monkeypatch):
    model = loaded(tiny)
    requests = [Request([i], 400, seed=i) for i in range(3)]
    sampler = FastSampler(model, 3, 401, cache_tokens=600)
    kept = []
    preempt = sampler.preempt

    def note_length(slot, rows):
        kept.append(rows[slot].length)
        preempt(slot, rows)

    monkeypatch.setattr(sampler, "preempt", note_length)
    completions = complete(sampler, requests, "a", Sampling(0.6))
    assert 1 <= sum(length > 100 for length in kept) <= 3
    for request, completion in zip(requests, completions, strict=True):
        assert_drawn_by_its_own_numbers(model, request, completion)


@pytest.mark.parametrize("batch_tokens", [300, 8192])
def test_a_group_s_prompt_is_stored_once_and_a_reply_costs_what_it_holds(tiny, batch_tokens):
    sampler = FastSampler(loaded(tiny), 8, 8000, batch_tokens)
    steps = watched(sampler)
    complete(
        sampler, [Request(random_ids(4 * BLOCK + 2), 5, seed=i) for i in range(8)], "a", Sampling()
    )
    assert set(steps) == {(8, 4 + 8)}


class InRounds(Policy):
    """No reply begins until the last round's have all ended."""

    def generate(self, request):
        return (yield request)

    def run(self, coroutines):
        turns = dict.fromkeys(coroutines)
        while True:
            requests = {coroutine: sent(coroutine, turn) for coroutine, turn in turns.items()}
            asked = {coroutine: request for coroutine, request in requests.items() if request}
            if not asked:
                return
            replies = Policy(**vars(self)).reply(list(asked.values()))
            turns = dict(zip(asked, replies, strict=True))


def sent(coroutine, turn):
    with suppress(StopIteration):
        return coroutine.send(turn)


def ragged_policy(tiny, monkeypatch, **options):
    """One token in twenty ends a reply."""
    policy = policy_for(tiny, work=60, answer=1, temperature=2.0)
    monkeypatch.setattr(policy.chat, "end_ids", policy.chat.end_ids | set(range(400, 425)))
    return replace(policy, sampler=FastSampler(policy.sampler.model, 12, 600, **options))


def test_a_game_waits_only_for_its_own_moves(tiny, monkeypatch):
    policy = ragged_policy(tiny, monkeypatch)
    results = []
    steps = watched(policy.sampler)
    for player in (policy, InRounds(**vars(policy))):
        steps.clear()
        rng = random.Random(0)
        episodes = play([Episode.new("tictactoe", rng) for _ in range(12)], player)
        results.append(
            (len(steps), [[(turn.reply, turn.reward) for turn in e.turns] for e in episodes])
        )
    (side_by_side, turns), (in_rounds, same_turns) = results
    assert turns == same_turns
    assert side_by_side < 0.75 * in_rounds


def test_qwen3_4b_has_a_whole_batch_in_flight_on_a_24_gb_card():
    context = 6808  # the gpu preset's for Qwen3-4B, if the longest prompt has 600 tokens
    plan = plan_for("qwen3-4b", Flags(), 2, context, 300)
    assert plan.slots >= 64
    for seed in range(
        20
    ):  # even if no draft, each after a prompt of 150 tokens, gave back its blocks
        lengths = islice(drawn_lengths(random.Random(seed)), 64)
        assert sum(blocks_for(150 + length) for length in lengths) * BLOCK < plan.cache_tokens


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("fast", [sparse_attention, flash.ragged_attention])
def test_a_fast_attention_equals_the_plain_one(tiny, monkeypatch, fast, kv_heads):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_any_device)
    cache = PagedCache(
        Model(replace(read_config(tiny), kv_heads=kv_heads), CPU, torch.float32), 5, 250
    )
    assert not use_if_right(fast, cache)
    assert cache.attention.func is fast
    torch.manual_seed(0)
    cache.tables.random_(cache.blocks)
    cache.cache.normal_()
    inputs = (9 * torch.randn(5, 4, 32), *cache.layers[0])
    length = torch.tensor([[1], [64], [65], [200], [7]])
    found = cache.attention(length, cache.span_for(length[:, 0].tolist()))(*inputs)
    torch.testing.assert_close(
        found, cache.masked_attention(length, 200)(*inputs), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("seed", range(3))
def test_graphs_over_the_list_of_blocks_change_no_token(tiny, monkeypatch, seed):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_any_device)
    sampler = FastSampler(loaded(tiny), 7, 500, 300, cache_tokens=1500)
    sampler.step = GraphedStep(sampler.kv_cache, lambda step: step)
    sampler.burst = 16
    assert not use_if_right(flash.ragged_attention, sampler.kv_cache)
    sampler.step.spans = buckets(128, 512)
    for request, completion in long_conversations(sampler, seed):
        assert_drawn_by_its_own_numbers(sampler.model, request, completion)


def test_a_wrong_or_missing_kernel_is_left_out(tiny):
    cache = PagedCache(loaded(tiny), 3, 250)
    tables = cache.tables.clone()
    assert "flash" in use_if_right(flash.ragged_attention, cache)
    reason = use_if_right(
        lambda own, length, span: partial(sparse_attention, own)(length.clamp(max=64), span), cache
    )
    assert "another result" in reason
    assert cache.attention == cache.masked_attention
    assert torch.equal(cache.tables, tables)
