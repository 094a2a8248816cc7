"""Baselines that know the position, against the exact gradient; and GRPO's variants, against TRL's."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_agon
import train_marshal
from advantage import ESTIMATORS, group_relative
from games import Kuhn, TicTacToe
from grpo import set_loss_weights
from lab import gradients, held_out
from reply import Turn
from rollout import Episode, play
from sampler import Sample
from sparring.game_tools.held_out import ConnectFour, Leduc
from sparring.game_tools.shared import WORDS, shared_view
from sparring.loading.adapter_files import save_adapter
from sparring.measures.blind import Uniform
from tests.kit import at, learner_for, move_logprobs, policy_for, question, random_ids, token_logprobs
from tests.test_trainers import lenient_judge, refusal, train  # noqa: F401
from train_marshal import MarshalFlags, assign_credit


def expected_gradient(flags, chances):
    """Exactly, over every batch of two hands from two of the deals."""
    endings = [
        (end, p / 2)
        for deal in (("Jack", "King"), ("Jack", "Queen"))
        for end, p in gradients.hands(chances, Kuhn(deal))
    ]
    exact, expected = np.zeros(12), np.zeros(12)
    for ending, p in endings:
        turns = [replace(x, advantage=ending.scores()[x.seat]) for x in gradients.replayed(ending).turns]
        exact += p * gradients.gradient(turns, chances)
        for other, q in endings:
            turns = assign_credit([gradients.replayed(ending), gradients.replayed(other)], MarshalFlags(**flags))
            expected += p * q * gradients.gradient(turns, chances) / 2
    return exact, expected


@pytest.mark.parametrize("baseline", ["index", "view", "deal"])
@pytest.mark.parametrize("advantage", ["turn", "trajectory"])
def test_a_baseline_that_leaves_its_own_game_out_adds_no_bias(advantage, baseline):
    chances = np.random.default_rng(0).uniform(0.1, 0.9, 12)
    exact, expected = expected_gradient({"advantage": advantage, "baseline": baseline}, chances)
    assert np.abs(exact).max() > 0.05 and expected == pytest.approx(exact, abs=1e-12)


def test_marshal_s_own_baseline_shrinks_the_gradient_of_a_small_batch():
    exact, expected = expected_gradient({"advantage": "trajectory"}, np.random.default_rng(0).uniform(0.1, 0.9, 12))
    assert expected == pytest.approx(exact / 2)


def test_the_more_a_baseline_knows_the_smaller_its_error():
    names = ["turn-level, by seat (MARSHAL)", "turn-level, by view", "turn-level, by deal"]
    seat, view, deal = ((x**2).sum() for x in gradients.errors(names, 128, 30, seed=0).values())
    assert seat > view > deal


def test_a_plug_in_s_estimator_may_see_the_turns(own_tables):
    ESTIMATORS["cards"] = lambda rewards, keys, turns: [[len(x.game.deal[x.seat]) for x in row] for row in turns]
    episode = gradients.replayed(Kuhn(("Jack", "Queen"), ("bet", "call")))
    assert [turn.advantage for turn in assign_credit([episode], MarshalFlags(advantage="cards"))] == [4, 5]


VARIANTS = [
    ({}, {"loss_type": "grpo"}),
    ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    (
        {"ratio": "reply", "clip": 0.02, "clip_high": 0.03},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02, "epsilon_high": 0.03},
    ),
]


@pytest.mark.parametrize("ours, theirs", VARIANTS, ids=["grpo", "dapo", "gspo"])
@pytest.mark.parametrize("divide", [True, False], ids=["divided", "dr-grpo"])
def test_each_variant_s_loss_and_gradient_are_trl_s(ours, theirs, divide, tiny, tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    policy, rng, rewards = policy_for(tiny), random.Random(0), [2.5, 0.5, 0.0, 3.5]
    save_adapter(policy.sampler.model, "a", tmp_path)
    peer = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), tmp_path, is_trainable=True)
    options = {
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "temperature": 0.6,
        "use_cpu": True,
        "bf16": False,
    }
    config = trl.GRPOConfig(
        str(tmp_path),
        **options,
        **theirs,
        gradient_checkpointing=False,
        report_to="none",
        scale_rewards="group" if divide else "none",
    )
    data, tokenizer = datasets.Dataset.from_list([{"prompt": "q"}] * 4), AutoTokenizer.from_pretrained(tiny)
    trainer = trl.GRPOTrainer(peer, lambda **_: rewards, config, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    turns = []
    for seed, advantage in enumerate(group_relative(rewards, divide)):
        ids = random_ids(3 + 2 * seed, seed)
        turns.append(
            Turn((5, 6), ids, [Sample(2 + at, token, 0.0) for at, token in enumerate(ids)], advantage=advantage)
        )
        now = token_logprobs(policy.sampler.model, turns[-1:], 0.6)[0].tolist()
        turns[-1].samples = [
            x._replace(logprob=p + rng.uniform(-0.3, 0.3)) for x, p in zip(turns[-1].samples, now, strict=True)
        ]
    set_loss_weights(turns, per_token=theirs["loss_type"] == "dapo")
    learner = learner_for(policy, dual_clip=100.0, **ours)
    found = learner.backward(turns)

    def rows(values):
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True)

    mask = rows([1] * len(turn.reply) for turn in turns)
    inputs = {
        "prompt_ids": torch.tensor([[5, 6]] * 4),
        "prompt_mask": torch.ones(4, 2, dtype=torch.long),
        "completion_mask": mask,
    }
    inputs |= {"completion_ids": rows(turn.reply for turn in turns), "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": rows([x.logprob for x in turn.samples] for turn in turns)}
    inputs |= {
        "advantages": (torch.tensor(rewards) - 1.625) / (torch.tensor(rewards).std(correction=0) if divide else 1)
    }
    loss = trainer.compute_loss(peer.train(), inputs)
    loss.backward()
    assert found["loss"] == pytest.approx(loss.item(), abs=1e-5) and 0 < found["clipped"] < found["samples"]
    expected = {
        name.replace(".default.", ".").removeprefix("base_model.model."): x.grad for name, x in peer.named_parameters()
    }
    for name, weight in policy.sampler.model.adapters["a"].items():
        torch.testing.assert_close(weight.grad, expected[name], atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("flag", ["--clip 0.1", "--clip-high 0.28", "--ratio reply"])
def test_a_clip_with_one_update_is_refused(flag):
    for trainer in (train_agon, train_marshal):
        assert "--updates" in refusal(trainer, f"--preset cpu {flag}".split())


def test_entropy_is_logged_for_each_rival_and_estimates_the_true_one(tiny, tmp_path):
    flags = "--updates 2 --ratio reply --no-divide-by-std --loss-mean token --steps 1"
    step = train(train_agon, tiny, tmp_path, flags)[1]
    assert step["entropy"] == pytest.approx((step["a/entropy"] + step["b/entropy"]) / 2)
    policy, moves = policy_for(tiny), ("A", "B", "C")
    [logprobs], turns = (
        move_logprobs(policy, [question("q", 0, moves)]),
        policy.reply([question("q", n, moves) for n in range(3000)]),
    )
    assert learner_for(policy).update(turns, at(1))["entropy"] == pytest.approx(
        -sum(math.exp(x) * x for x in logprobs), abs=0.04
    )


def test_shared_facts_mean_the_same_in_a_game_and_its_cousin():
    assert shared_view(TicTacToe((), tuple("ADBE"))) == " centre:E wins:C blocks:F"
    assert shared_view(ConnectFour((), tuple("CFCFCF"))) == " centre:D wins:C blocks:F"
    paired = Leduc(("King", "Jack", "Jack"), ("check", "check", "raise"))
    assert shared_view(Kuhn(("Jack", "King"), ("bet",))) == shared_view(paired) == " hand:good after:bet"
    for name in held_out.TESTS:
        [episode] = play([Episode.new(name, random.Random(0))], Uniform())
        assert {fact for turn in episode.turns for fact in shared_view(turn.game).split()} <= set(WORDS)


def test_the_held_out_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setitem(held_out.TESTS, "leduc", ("random", ["raise", "call"]))
    held_out.main(f"--games kuhn --seeds 0 --steps 2 --test-games 4 --format csv --out {tmp_path / 'runs'}".split())
    header, *rows = (line.split(",") for line in capsys.readouterr().out.splitlines()[-6:])
    assert header == ["trained on", "kuhn", "leduc (held out)", "forfeits"]
    assert [row[0] for row in rows] == ["state-blind", "untrained", "kuhn", "kuhn no turn credit", "kuhn one baseline"]
