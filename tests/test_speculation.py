"""With guesses riding along, the fast engine must still give the plain one's tokens."""

import random
from collections import Counter
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from sampler import Request, Sampler, Sampling
from sparring.fast import scheduler
from sparring.fast.agreement import complete
from sparring.fast.graphs import GraphedStep
from sparring.fast.ngrams import NGrams
from sparring.fast.prefixes import Latent
from sparring.fast.scheduler import FastSampler
from sparring.fast.speculation import Costs, Speculator, costs_of
from tests.kit import calls_to, loaded, policy_for, random_ids
from tests.sampling import assert_true_to_the_model, one_step, reading_its_own_lengths, watched


def guess_well(patch, texts, seed):
    """A random model's text cannot be guessed. So guess from these, and now and then wrongly."""
    rng = random.Random(seed)
    follower = {tuple(ids[:end]): ids[end] for ids in texts for end in range(1, len(ids))}

    def guesses(self, ids):
        ids, chance = tuple(ids), 1.0
        while True:
            token = follower.get(ids, 0) if rng.random() < 0.85 else rng.randrange(500)
            ids, chance = (*ids, token), 0.99 * chance
            yield token, chance

    patch.setattr(NGrams, "guesses", guesses)


def ends_in_guessed_runs(patch):
    """Counts the rows that a rider's token has ended, by a stop or by their budget."""
    ends = Counter()
    keep = Speculator.keep_what_agrees

    def counted(self, texts, riders, rows):
        keep(self, texts, riders, rows)
        lengths, limits, _ = self.kv_cache.ends(rows, 1)
        for slot, text in texts.items():
            if len(text.ids) + 1 < lengths[slot] == limits[slot]:
                ends["budget" if limits[slot] == text.limit else "stop"] += 1

    patch.setattr(Speculator, "keep_what_agrees", counted)
    return ends


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize("trainer", ["marshal", "agon"])
def test_both_trainers_get_the_plain_engine_s_turns(tiny, monkeypatch, trainer, guided, seed):
    rng = random.Random(seed)
    policy = policy_for(tiny, think=12 * (seed % 2), work=rng.randint(15, 30), guided=guided)
    monkeypatch.setattr(policy.chat, "end_ids", policy.chat.end_ids | set(range(400, 410)))
    monkeypatch.setattr("verifier.Judge.__call__", lambda self, _, answers: [0] * len(answers))
    monkeypatch.setattr(scheduler, "SHORT", 1)
    model = policy.sampler.model
    plain = one_step(replace(policy, sampler=Sampler(model, 6, 1500)), trainer, seed)

    guess_well(monkeypatch, [(*turn.context, turn.samples[-1].token) for turn in plain], seed)
    ends = ends_in_guessed_runs(monkeypatch)
    sampler = FastSampler(model, rng.randint(1, 6), 1500, cache_tokens=1500)
    sampler.burst = rng.choice([1, 16])
    fast = one_step(replace(policy, sampler=sampler), trainer, seed)
    assert ends
    assert [turn.reply for turn in fast] == [turn.reply for turn in plain]
    logprobs = [[x.logprob for turn in turns for x in turn.samples] for turns in (fast, plain)]
    torch.testing.assert_close(*logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_stops_budgets_and_preemptions_change_no_token(tiny, monkeypatch, seed):
    rng, model = random.Random(seed), loaded(tiny)
    sampling = [Sampling(0.6), Sampling(1.0, top_k=20, top_p=0.9), Sampling(0)][seed % 3]
    stops = frozenset(rng.sample(range(500), 12))
    requests = []
    for index in range(20):
        ids = random_ids(rng.choice([1, 63, 70]), index // 2) + random_ids(1, index)
        budget = rng.choice([5, 40, 150, 250 - len(ids)])  # the last fills the context
        requests.append(Request(ids, budget, stops if index % 2 else frozenset(), (), index))
    plain = complete(Sampler(model, 12, 250), requests, "a", sampling)

    guess_well(monkeypatch, [r.ids + c.ids for r, c in zip(requests, plain, strict=True)], seed)
    ends = ends_in_guessed_runs(monkeypatch)
    monkeypatch.setattr(scheduler, "LOOKAHEAD", 16)  # so that more come in than can finish
    sampler = FastSampler(model, 5, 250, cache_tokens=400)
    if seed % 2:  # as on a GPU
        sampler.kv_cache.kernel = reading_its_own_lengths
        sampler.step, sampler.burst = GraphedStep(sampler.kv_cache, lambda step: step), 16
        sampler.costs = Costs(arithmetic=0, token=0, full=5)  # so bursts and guesses take turns
    preempted = calls_to(monkeypatch, sampler, "preempt")
    watched(sampler)
    fast = complete(sampler, requests, "a", sampling)
    assert preempted
    assert ends["stop"]
    assert ends["budget"]
    assert [c.ids for c in fast] == [c.ids for c in plain]
    torch.testing.assert_close(
        [c.logprobs for c in fast], [c.logprobs for c in plain], atol=1e-4, rtol=0
    )


def test_a_reply_that_repeats_takes_fewer_passes_even_in_a_lone_slot(tiny):
    """The second request is given the first's random numbers, so it writes the same."""
    request = Request(random_ids(20), 100)
    passes = []
    for speculates in (False, True):
        sampler = FastSampler(loaded(tiny), 1, 200, speculates=speculates)
        steps = watched(sampler)
        first, second = complete(sampler, [request] * 2, "a", Sampling(0.6))
        assert first.ids == second.ids
        assert_true_to_the_model(sampler.model, request, second)
        passes.append(len(steps))
    assert passes[0] >= 200
    assert passes[1] < passes[0] - 70


@pytest.mark.parametrize("rows, budget", [(32, 40), (2, 32)])
def test_a_full_batch_and_short_replies_are_left_alone(tiny, monkeypatch, rows, budget):
    guessed = calls_to(monkeypatch, NGrams, "read_prompt")
    requests = [Request([index] * 9, budget) for index in range(rows)]
    complete(FastSampler(loaded(tiny), 64, 100), requests, "a", Sampling(0))
    assert not guessed


def test_guesses_that_keep_failing_cost_neither_rows_nor_bursts(tiny, monkeypatch):
    sampler = FastSampler(loaded(tiny), 4, 400)
    sampler.burst = 16
    steps, looks = watched(sampler), calls_to(monkeypatch, sampler, "decode")
    complete(sampler, [Request([1], 300, seed=i) for i in range(4)], "a", Sampling(5.0))
    assert sampler.speculator.ngrams.tried.total() > 500
    assert sum(rows - 4 for rows, _ in steps) < 10
    assert len(looks) < 300 / 16 + 5


def test_while_guesses_pay_no_burst_skips_the_next_one(tiny, monkeypatch):
    """Only every fourth token has a guess. After a gap, a burst would pass over four of them."""
    request, sampler = Request([1], 200), FastSampler(loaded(tiny), 1, 300)
    [plain] = complete(Sampler(sampler.model, 1, 300), [request], "a", Sampling())

    def guesses(self, ids):
        if len(ids) % 4 == 1:
            yield plain.ids[len(ids) - 1], 0.99

    monkeypatch.setattr(NGrams, "guesses", guesses)
    sampler.burst = 16
    steps = watched(sampler)
    complete(sampler, [request], "a", Sampling())
    assert len(steps) == 150


@pytest.mark.parametrize("pass_seconds, guesses", [(0.005, False), (0.012, True)])
def test_a_card_guesses_only_if_its_passes_are_slow(tiny, monkeypatch, pass_seconds, guesses):
    sampler = FastSampler(loaded(tiny), 1, 200)
    sampler.burst = 16
    sampler.costs = costs_of(sampler.model.config, torch.device("cuda"), torch.float16)
    steps = watched(sampler)
    clock = SimpleNamespace(perf_counter=lambda: pass_seconds * len(steps))
    monkeypatch.setattr(scheduler, "time", clock)
    complete(sampler, [Request(random_ids(20), 100)] * 2, "a", Sampling(0.6))
    assert any(rows > 1 for rows, _ in steps) == guesses


def test_a_long_row_is_too_dear_for_a_doubtful_guess(tiny, monkeypatch):
    """A rider reads all of its row's keys and values, which can outweigh the weights."""
    monkeypatch.setattr(NGrams, "guesses", lambda self, ids: iter([(7, 0.5)]))
    most_rows = []
    for length in (5, 1500):
        sampler = FastSampler(loaded(tiny), 1, 1600)
        steps = watched(sampler)
        complete(sampler, [Request(random_ids(length), 40)], "a", Sampling())
        most_rows.append(max(rows for rows, _ in steps))
    assert most_rows == [2, 1]


def test_a_guess_has_the_chance_that_its_kind_has_earned():
    ngrams = NGrams()
    ngrams.read_prompt([5, 1, 2, 6, 1, 3])
    assert next(ngrams.guesses([9, 1])) == (3, 0.25)  # what followed 1 last
    assert next(ngrams.guesses([5, 1]))[0] == 2  # the longer n-gram wins
    assert not list(ngrams.guesses([9]))
    ngrams.read_reply([7, 2, 6], start=2)  # right, from the 1-gram that 6 had followed once
    assert next(ngrams.guesses([9, 5])) == (1, 1.5 / 3)
    chances = [chance for _, chance in islice(ngrams.guesses([9, 5]), 3)]
    assert chances == sorted(chances, reverse=True)


def test_a_latent_is_never_guessed():
    ngrams = NGrams()
    ngrams.read_prompt([1, Latent(torch.zeros(1)), 2])
    assert not list(ngrams.guesses([1]))
