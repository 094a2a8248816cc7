"""The paged cache: what it stores, what happens when it is full, and two adapters in one batch."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.agon import CONTEXT, drawn_groups, plans
from decode import BLOCK, KVCache, Sampling, blocks_for
from engine import flash
from engine.graphs import GraphedStep
from engine.kernels import use_if_right
from engine.sparse import sparse_attention
from model import Model
from problems import Problem
from reply import Policy
from rival import duel
from rollout import Episode, play
from sampler import Request, Sampler
from tests.kit import CPU, all_logits, loaded, policy_for, random_ids
from tests.test_graphs import Recording
from tests.test_sampler import assert_true_to_the_model
from training.weights import read_config
from verifier import Judge


def watched(sampler):
    """For each decode step from now on: its rows, and the blocks in use."""
    steps, step = [], sampler.step

    def counted(rows, span, sampling):
        tables = sampler.blocks.tables
        used = {block for table in tables for block in table}
        assert sorted([*used, *sampler.blocks.free]) == list(range(1, sampler.kv_cache.blocks))
        steps.append((rows, len(used)))
        step(rows, span, sampling)

    sampler.step = counted
    return steps


def long_conversations(sampler, seed, adapters="a"):
    """Writers whose prompts share whole blocks and parts of blocks, and which go back and on."""
    stem, log = random_ids(150, seed), {}

    def writer(index):
        rng = random.Random(f"{seed}/{index}")
        ids = stem[: rng.choice([0, 64, 100, 150])] + random_ids(rng.choice([1, 3, 40]), rng.randrange(2))
        for part in range(rng.randint(1, 3)):
            budget = min(rng.choice([1, 30, 200]), 500 - len(ids))
            request = Request(
                ids, budget, frozenset({rng.randrange(500)}), (), rng.getrandbits(32), rng.choice(adapters)
            )
            log[index, part] = request, (completion := (yield request))
            ids = (ids + completion.ids)[: rng.choice([63, 70, 128, 400])] + random_ids(rng.choice([0, 2, 30]), part)

    sampler.generate([writer(index) for index in range(10)], adapters[0], Sampling(0.6))
    return [log[key] for key in sorted(log)]


@torch.no_grad()
def assert_drawn_by_its_own_numbers(model, request, completion):
    """Each token is the one that its position's random number picks, up to rounding."""
    assert_true_to_the_model(model, request, completion)
    chances = (all_logits(model, [*request.ids, *completion.ids[:-1]])[len(request.ids) - 1 :] / 0.6).softmax(1)
    picked = range(len(completion.ids)), completion.ids
    above = chances.cumsum(1)[picked] - (1 - request.uniforms()[: len(completion.ids)])
    assert (above > -1e-5).all() and (above < chances[picked] + 1e-5).all()


@pytest.mark.parametrize("seed, burst, cache_tokens", [(0, 1, 500), (1, 16, 500), (2, 5, 800), (3, 16, 700)])
def test_a_full_cache_changes_no_token(tiny, seed, burst, cache_tokens):
    sampler = Sampler(loaded(tiny), 6, 500, 300, cache_tokens=cache_tokens)
    sampler.burst, steps = burst, watched(sampler)
    for request, completion in long_conversations(sampler, seed):
        assert_drawn_by_its_own_numbers(sampler.model, request, completion)
    assert max(used for _, used in steps) >= sampler.kv_cache.blocks - 3


def test_a_row_that_loses_its_blocks_is_computed_again(tiny, monkeypatch):
    model, requests = loaded(tiny), [Request([i], 400, seed=i) for i in range(3)]
    sampler, kept = Sampler(model, 3, 401, cache_tokens=600), []
    send_back = sampler.send_back
    monkeypatch.setattr(
        sampler, "send_back", lambda slot, rows: (kept.append(rows[slot].length), send_back(slot, rows))
    )
    completions = sampler.complete(requests, "a", Sampling(0.6))
    assert 1 <= sum(length > 100 for length in kept) <= 3
    for request, completion in zip(requests, completions, strict=True):
        assert_drawn_by_its_own_numbers(model, request, completion)


@pytest.mark.parametrize("batch_tokens", [300, 8192])
def test_a_group_s_prompt_is_stored_once_and_a_reply_costs_what_it_holds(tiny, batch_tokens):
    sampler = Sampler(loaded(tiny), 8, 8000, batch_tokens)
    steps = watched(sampler)
    sampler.complete([Request(random_ids(4 * BLOCK + 2), 5, seed=i) for i in range(8)], "a", Sampling())
    assert set(steps) == {(8, 4 + 8)}


@pytest.mark.parametrize("graphed", [False, True])
def test_two_adapters_write_in_one_batch(tiny, graphed):
    model = loaded(tiny)
    sampler = Sampler(model, 5, 500, cache_tokens=1200, pair=("a", "b"))
    if graphed:
        sampler.kv_cache.attention = sampler.kv_cache.masked_attention
        sampler.step, sampler.burst = GraphedStep(sampler.kv_cache, Recording), 8
    log = long_conversations(sampler, 4, adapters="ba")
    assert {request.adapter for request, _ in log} == {"a", "b"} and getattr(sampler.step, "enabled", True)
    for request, completion in log:
        model.use(request.adapter)
        assert_true_to_the_model(model, request, completion)


class InRounds(Policy):
    def reply(self, requests):
        return super().reply(requests)


def ragged_policy(tiny, monkeypatch, **options):
    """One token in twenty ends a reply."""
    policy = policy_for(tiny, work=60, answer=1, temperature=2.0)
    monkeypatch.setattr(policy.chat, "end_ids", policy.chat.end_ids | set(range(400, 425)))
    return replace(policy, sampler=Sampler(policy.sampler.model, 12, 600, **options))


def test_a_challenge_waits_only_for_its_own_draft(tiny, monkeypatch):
    policy, results = ragged_policy(tiny, monkeypatch, pair=("a", "b")), []
    steps, seeded = watched(policy.sampler), [(Problem(f"Q{i}", "1"), i) for i in range(3)]
    for drafter in (policy, InRounds(**vars(policy))):
        steps.clear()
        groups = duel(drafter, replace(drafter, adapter="b"), Judge([]), 4, True, seeded)
        results.append((len(steps), [(d.draft.reply, d.challenge.reply) for group in groups for d in group]))
    (side_by_side, replies), (in_stages, same_replies) = results
    assert replies == same_replies and side_by_side < in_stages


def test_a_game_waits_only_for_its_own_moves(tiny, monkeypatch):
    policy, results = ragged_policy(tiny, monkeypatch), []
    steps = watched(policy.sampler)
    for player in (policy, InRounds(**vars(policy))):
        steps.clear()
        rng = random.Random(0)
        episodes = play([Episode.new("tictactoe", rng) for _ in range(12)], player)
        results.append((len(steps), [[(turn.reply, turn.reward) for turn in e.turns] for e in episodes]))
    (side_by_side, turns), (in_rounds, same_turns) = results
    assert turns == same_turns and side_by_side < 0.75 * in_rounds


def test_qwen3_4b_has_a_whole_batch_in_flight_on_a_24_gb_card():
    plan, fixed_slots = plans()
    assert plan.slots >= 64 >= 2 * fixed_slots and plan.cache_tokens > fixed_slots * CONTEXT * 0.9
    for seed in range(20):  # even if no draft, each after a prompt of 150 tokens, gave back its blocks
        lengths = [length for group in drawn_groups(8, random.Random(seed)) for length in group]
        assert sum(blocks_for(150 + length) for length in lengths) * BLOCK < plan.cache_tokens


def flash_on_any_device(q, k, v, query_starts, key_starts, most_q, most_k, *_, seqused_k):
    """What FlashAttention's documentation says that its kernel does, one sequence at a time."""
    out, log_totals = torch.zeros_like(q), torch.full((q.shape[1], len(q)), torch.inf)
    for index, used in enumerate(seqused_k.tolist()):
        own, seen = slice(*query_starts[index : index + 2]), slice(key_starts[index], key_starts[index] + used)
        assert used <= most_k and own.stop - own.start <= most_q
        if used:
            scores = torch.einsum("qhd,khd->hqk", q[own], k[seen]) / q.shape[2] ** 0.5
            out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), v[seen])
            log_totals[:, own] = scores.logsumexp(dim=2)
    return out, log_totals


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize(
    "fast, most", [(sparse_attention, 0), (flash.ragged_attention, 99), (flash.ragged_attention, 9)]
)
def test_a_fast_attention_equals_the_plain_one(tiny, monkeypatch, fast, most, kv_heads):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_any_device)
    monkeypatch.setattr(flash, "MOST_SEQUENCES", most)
    cache = KVCache(Model(replace(read_config(tiny), kv_heads=kv_heads), CPU, torch.float32), 5, 250)
    assert use_if_right(fast, cache) and cache.attention.func is fast
    torch.manual_seed(0)
    cache.tables.random_(cache.blocks)
    inputs, length = (9 * torch.randn(5, 4, 32), *cache.cache[0].normal_()), torch.tensor([[1], [64], [65], [200], [7]])
    torch.testing.assert_close(
        *(f(length, 200)(*inputs) for f in (cache.attention, cache.masked_attention)), atol=1e-4, rtol=0
    )


def test_a_wrong_or_missing_kernel_is_left_out(tiny):
    cache = KVCache(loaded(tiny), 3, 250)
    tables = cache.tables.clone()
    assert not flash.use_flash(cache)
    assert not use_if_right(lambda own, length, span: partial(sparse_attention, own)(length.clamp(max=64), span), cache)
    assert cache.attention == cache.masked_attention and torch.equal(cache.tables, tables)


@torch.inference_mode()
def test_a_cache_can_still_be_driven_by_hand(tiny):
    model, ids = loaded(tiny), random_ids(100)
    cache = KVCache(model, 3, 128)
    cache.prefill([0], [ids[:-1]], [0])
    cache.copy_cache(0, 2, 99)
    cache.ids[2, :100], cache.length[2], cache.given[2], cache.limit[2] = torch.tensor(ids), 100, 100, 101
    cache.move(2, 0, 100)
    cache.step(1, 100, Sampling(0))
    assert [cache.ids[0, 100].item()] == Sampler(model, 1, 128).complete([Request(ids, 1)], "a", Sampling(0))[0].ids
