"""Latent exchange, against transformers with a cache that is spliced by hand."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import evaluation.exchange
import evaluation.export
import sparring
import train_agon
from grpo import set_loss_weights
from problems import Problem
from rival import Duel, withhold
from sampler import Request, Sampling
from sparring.fast.agreement import complete
from sparring.fast.prefixes import Latent, pack
from sparring.fast.scheduler import FastSampler
from sparring.latent import chunks_of, hand_over, places_of
from sparring.loading.adapter_files import save_adapter
from sparring.measures.exchange import GIVEN, as_noise
from tests.kit import (
    duel,
    learner_for,
    loaded,
    policy_for,
    random_ids,
    scripted,
    stop_before_step,
    token_logprobs,
)
from tests.sampling import assert_true_to_the_model
from tests.trainers import refusal, train
from verifier import Judge

PROBLEM = Problem("How many?", "7")


def request_for(problem, seed, shown=None):
    return Duel(problem, seed).request(shown)


def random_latents(count, seed):
    return [
        Latent(x)
        for x in torch.randn(count, 2, 2, 2, 32, generator=torch.Generator().manual_seed(seed))
    ]


def test_two_different_latents_are_never_merged(tiny):
    stem = random_ids(70)
    prompts = [(*stem, *random_latents(70, seed), 5, 6) for seed in (0, 1)]
    assert len(pack(prompts + prompts).tokens) == 70 + 2 * 72
    sampler = FastSampler(loaded(tiny), 3, 200)
    requests = [Request(prompt, 4) for prompt in prompts * 3]
    completions = complete(sampler, requests, "a", Sampling(0.6))
    assert completions[0].logprobs != pytest.approx(completions[1].logprobs, abs=1e-2)
    for request, completion in zip(requests, completions, strict=True):
        assert_true_to_the_model(sampler.model, request, completion)


@pytest.mark.parametrize("model", ["tiny", "tiny_qwen3"])
@pytest.mark.parametrize("guided", [True, False])
def test_only_the_shown_rationale_becomes_latents(model, guided, request):
    thought = "It is secret.</think>"
    rationale = r"3 + 4 = 7, so \boxed{7}<|im_end|>"
    texts = (thought, rationale) if guided else (thought + rationale,)
    policy = scripted(request.getfixturevalue(model), *texts, think=40, work=40, guided=guided)
    [draft] = policy.reply([request_for(PROBLEM, 0)])
    prompt, bare = (
        policy.prompt(request_for(PROBLEM, 0, text)) for text in (withhold(draft, PROBLEM), "")
    )
    places = places_of(draft, prompt, bare, policy.chat)
    written = [*draft.prompt, *draft.reply]
    for ids in ([prompt[new] for new in places], [written[old] for old in places.values()]):
        assert policy.chat.decode(ids).replace(" ", "").replace(",", "") == "3+4=so"


def slow_logprobs(peer, draft, challenge, places):
    """One token at a time through transformers.

    At a latent, the drafter's key and value join the cache.
    """
    peer.set_adapter("a")
    with torch.no_grad():
        drafted = peer(
            torch.tensor([[*draft.prompt, *draft.reply]]), use_cache=True
        ).past_key_values
    peer.set_adapter("b")
    cache = DynamicCache()
    logits = {}
    for position, token in enumerate(challenge.context):
        if position not in places:
            out = peer(
                torch.tensor([[token]]),
                position_ids=torch.tensor([[position]]),
                past_key_values=cache,
            )
            logits[position + 1] = out.logits[0, 0]
            continue
        old = places[position]
        for index, layer in enumerate(drafted.layers):
            key = layer.keys[:, :, old : old + 1]
            value = layer.values[:, :, old : old + 1]
            turn = peer.base_model.model.model.rotary_emb(key, torch.tensor([[position - old]]))
            cache.update(apply_rotary_pos_emb(key, key, *turn)[1], value, index)
    return torch.stack(
        [(logits[s.position] / 0.6).log_softmax(0)[s.token] for s in challenge.samples]
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_log_probs_and_gradients_are_those_of_a_cache_spliced_by_hand(
    tiny, tmp_path, checkpointing
):
    peft = pytest.importorskip("peft")
    drafter = policy_for(tiny, work=30, answer=2)
    challenger = replace(drafter, adapter="b")
    model = drafter.sampler.model
    for name in "ab":
        save_adapter(model, name, tmp_path / name)
    peer = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "a", "a"
    )
    peer.load_adapter(tmp_path / "b", "b", is_trainable=True)

    [duels] = duel(drafter, challenger, Judge([]), 2, True, [(PROBLEM, 0)], hand_over=hand_over)
    turns = [d.challenge for d in duels]
    loss = 0
    set_loss_weights(turns)
    for d, advantage in zip(duels, (1, -1), strict=True):
        d.challenge.advantage = advantage
        text, bare = (
            drafter.prompt(request_for(PROBLEM, 0, shown)) for shown in (d.challenge.shown, "")
        )
        places = places_of(d.draft, text, bare, drafter.chat)
        assert len(places) > 5
        assert [at for at, token in enumerate(d.challenge.prompt) if token < 0] == list(places)
        logprobs = slow_logprobs(peer, d.draft, d.challenge, places)
        sampled = [s.logprob for s in d.challenge.samples]
        assert logprobs.tolist() == pytest.approx(sampled, abs=1e-4)
        loss -= advantage * d.challenge.weight * logprobs.sum()
    loss.backward()

    for weight in model.adapters[
        "a"
    ].values():  # the drafter learns first, which must change nothing
        weight += 0.1
    learner_for(challenger, checkpointing=checkpointing).backward(turns)
    expected = {
        name.replace(".b.", ".").removeprefix("base_model.model."): p.grad
        for name, p in peer.named_parameters()
    }
    for name, weight in model.adapters["b"].items():
        torch.testing.assert_close(weight.grad, expected[name], atol=2e-5, rtol=1e-3)


def test_a_latent_says_more_than_its_text(tiny):
    policy = policy_for(tiny, work=20)
    [[only]] = duel(policy, policy, Judge([]), 1, True, [(PROBLEM, 0)], hand_over=hand_over)
    as_text = replace(
        only.challenge, prompt=policy.prompt(request_for(PROBLEM, 0, only.challenge.shown))
    )
    latent, text = (
        token_logprobs(policy.sampler.model, [turn], 0.6)[0] for turn in (only.challenge, as_text)
    )
    assert (latent - text).abs().max() > 1e-2


def test_noise_has_the_latents_mean_and_variance(tiny):
    policy = policy_for(tiny, work=60)
    drafts = policy.reply([request_for(PROBLEM, seed) for seed in range(12)])
    true = [
        hand_over(policy, d, PROBLEM, request_for(PROBLEM, 0, d.rationale[:60])) for d in drafts
    ]
    real, noise = (
        torch.stack([t.keys_and_values for r in rs for t in r.ids if t < 0])
        for rs in (true, as_noise(true))
    )
    assert len(real) == len(noise)
    assert len(noise) > 150
    assert (real - noise).std() > 0.5 * real.std(dim=0).mean()
    assert ((noise.mean(0) - real.mean(0)) / real.std(0)).abs().max() < 0.35
    assert (noise.std(0) / real.std(0) - 1).abs().max() < 0.25
    assert [len(range(129)[chunk]) for chunk in chunks_of(129)] == [43, 43, 43]


def test_only_the_drafter_is_told_its_note(tiny):
    policy = policy_for(tiny, work=1)
    for reads in (True, False):
        [[only]] = duel(
            policy, policy, Judge([]), 1, reads, [(replace(PROBLEM, drafter_note="x=4"), 0)]
        )
        was_told = [
            "x=4" in policy.chat.decode(turn.prompt) for turn in (only.draft, only.challenge)
        ]
        assert was_told == [True, False]


LATENT = "--exchange latent --work-tokens 12 --kl 0.1 --lr 1e-2 --schedule constant --warmup 0"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    train(train_agon, tiny, folder, f"{LATENT} --steps 3")
    return folder


def test_a_run_agrees_with_its_sampler_and_resumes_to_the_same_weights(
    run, tiny, tmp_path, monkeypatch
):
    stored = sparring.load_run(run)
    assert max(line.get("logprob_gap", 0) for line in stored.metrics) < 1e-4
    assert "eval/pass@1_shuffled_drafts" in stored.metrics[-1]
    assert isinstance(stored.ask("2 + 2?", device="cpu"), str)

    with monkeypatch.context() as patch, pytest.raises((SystemExit, KeyboardInterrupt)):
        stop_before_step(patch, 3, KeyboardInterrupt)
        train(train_agon, tiny, tmp_path, f"{LATENT} --steps 3")
    train_agon.main(["--resume", "--out", str(tmp_path)])
    for name in ("adapters/a/adapter_model.safetensors", "adapters/b/adapter_model.safetensors"):
        torch.testing.assert_close(
            load_file(tmp_path / name), load_file(run / name), rtol=0, atol=0
        )


def test_the_controls_command_and_the_card_of_an_export(run, tmp_path, capsys):
    evaluation.exchange.main([str(run), "--device", "cpu", "--json"])
    metrics = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert {f"{given}/{name}" for given in GIVEN for name in ("pass@1", "tokens")} <= metrics.keys()
    assert metrics["nothing/tokens"] < metrics["cache/tokens"]
    evaluation.export.main([str(run), "--adapter", "a", "--out", str(tmp_path / "merged")])
    assert "exchanged keys and values" in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--rival-model other", "Leave out --rival-model"),
        ("--method grpo", "nobody reads a draft"),
        ("--engine plain --data arithmetic", "needs --engine fast"),
    ],
)
def test_what_cannot_exchange_latents_is_refused(tiny, flags, message):
    error = refusal(train_agon, f"--model {tiny} --device cpu --exchange latent {flags}".split())
    assert message in error
