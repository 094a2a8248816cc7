"""Credit for turns, and each ablation, against values worked on paper."""

import random
from dataclasses import replace

import pytest

import train_marshal
from advantage import group_relative, turn_level
from games import GAMES, Kuhn, MiniHanabi, TicTacToe
from rollout import Episode, play
from sparring.game_tools.catalog import FURTHER_GAMES
from sparring.run.logs import measure_games
from tests.kit import lines, policy_for, scripted, token_logprobs
from tests.trainers import train
from train_marshal import MarshalFlags, assign_credit


def episodes_of(folder, name, games, replies, **options):
    episodes = [Episode(name, game, random.Random(0)) for game in games]
    return play(episodes, scripted(folder, *replies, **options))


def said(*moves):
    return [f"Move: {move}<|im_end|>" for move in moves]


def test_kuhn_credit_worked_on_paper(tiny):
    # Hand 1: Jack checks, King bets, Jack folds (-1, +1).  Hand 2: King bets, Queen calls (+2, -2).
    games = [Kuhn(("Jack", "King")), Kuhn(("King", "Queen"))]
    episodes = episodes_of(
        tiny, "kuhn", games, said("check", "bet", "fold", "bet", "call"), guided=False, answer=20
    )
    turns = assign_credit(episodes, MarshalFlags(baseline="seat"))
    # Seat 0's returns are -1, -1, 2, with mean 0. Seat 1's are 1, -2, with mean -0.5.
    assert [(t.seat, t.answer, t.reward, t.advantage) for t in turns] == [
        (0, "check", 0, -1),
        (0, "fold", -1, -1),
        (1, "bet", 1, 1.5),
        (0, "bet", 2, 2),
        (1, "call", -2, -1.5),
    ]
    assert sum(turn.weight * len(turn.samples) for turn in turns) == pytest.approx(1)


def test_an_illegal_free_move_forfeits_and_tictactoe_pays_double(tiny):
    [lost] = episodes_of(tiny, "tictactoe", [TicTacToe()], said("A", "A"), guided=False, answer=20)
    [won] = episodes_of(tiny, "tictactoe", [TicTacToe()], said(*"ADBEC"), guided=False, answer=20)
    assign_credit([lost, won], MarshalFlags())
    assert lost.forfeited_by == 1
    assert [turn.reward for turn in lost.turns] == [0, -10]
    assert [turn.reward for turn in won.turns] == [0, 0, 0, -2, 2]


def hanabi_game(folder):
    """Seat 0 plays R1 (+1), seat 1 plays R2 (+1), seat 0 hints, seat 1 plays Y1 (+1).

    The deck was empty.
    """
    game = MiniHanabi(("R1", "R1", "Y2", "R2", "Y1", "Y1", "R1", "Y1"))
    return episodes_of(
        folder, "mini_hanabi", [game], said("A", "A", "one", "A"), guided=False, answer=20
    )


@pytest.mark.parametrize(
    "flags, advantages",
    [
        # Rewards: seat 0 has 2, 1; seat 1 has 1, 1, and nothing for the move before its first.
        ({}, [1, 0.5, -1, -0.5]),  # returns 3, 1 and 2, 1
        ({"shared_baseline": True}, [1.25, 0.25, -0.75, -0.75]),
        ({"advantage": "trajectory", "shared_baseline": True}, [0.5, -0.5, 0.5, -0.5]),
        ({"advantage": "centre-then-sum"}, [0, 0, -0.5, 0]),
    ],
)
def test_hanabi_credit_worked_on_paper(tiny, flags, advantages):
    [episode] = hanabi_game(tiny)
    assign_credit([episode], MarshalFlags(baseline="seat", **flags))
    assert [turn.reward for turn in episode.turns] == [2, 1, 1, 1]
    assert [turn.advantage for turn in episode.turns] == advantages


def test_the_paper_s_bonuses_worked_on_paper(tiny):
    replies = ["9" * 1021 + said("bet")[0], *said("raise")]
    [episode] = episodes_of(
        tiny, "kuhn", [Kuhn(("King", "Jack"))], replies, guided=False, answer=2000
    )
    assign_credit([episode], MarshalFlags(format_reward=0.05, brevity_bonus=0.5))
    assert len(episode.turns[0].samples) == 1028
    expected = [0.05 + 0.5 * (1 - 1017 / 2037), -10]
    assert [turn.reward for turn in episode.turns] == pytest.approx(expected)


@pytest.mark.parametrize(
    "mean, kuhn_shares",
    [
        ("turn", [1 / 6] * 3),
        ("trajectory", [1 / 8, 1 / 4, 1 / 8]),
        ("token", [7 / 46, 9 / 46, 7 / 46]),
    ],
)
def test_how_the_loss_is_averaged_with_an_equal_share_for_each_game(tiny, mean, kuhn_shares):
    replies = [*said("check"), "99" + said("bet")[0], *said("fold")]
    [kuhn] = episodes_of(tiny, "kuhn", [Kuhn(("King", "Jack"))], replies, guided=False, answer=20)
    [hanabi] = hanabi_game(tiny)
    assign_credit([kuhn, hanabi], MarshalFlags(loss_mean=mean))
    assert [turn.weight * len(turn.samples) for turn in kuhn.turns] == pytest.approx(kuhn_shares)
    assert sum(turn.weight * len(turn.samples) for turn in hanabi.turns) == pytest.approx(0.5)


def test_each_seat_s_returns_are_logged_as_a_distribution(tiny):
    games = [Kuhn(("Jack", "King")), Kuhn(("King", "Queen"))]
    episodes = episodes_of(
        tiny, "kuhn", games, said("bet", "fold", "bet", "call"), guided=False, answer=20
    )
    logged = {
        key: value
        for key, value in measure_games(episodes, episodes[0].turns).items()
        if "seat1" in key
    }
    assert logged == {
        f"kuhn/seat1/return{end}": x
        for end, x in {"": -1.5, "_std": 0.5, "=-2": 0.5, "=-1": 0.5}.items()
    }


def test_a_growing_chat_keeps_a_seat_s_own_thoughts_and_never_the_other_s(tiny_qwen3):
    script = ["my plan</think>", " check", "their plan</think>", " bet", "so</think>", " fold"]
    policy = replace(scripted(tiny_qwen3, *script, think=9), growing_chat=True)
    policy.sampler.max_model_len = 999
    [episode] = play([Episode("kuhn", Kuhn(("Jack", "King")), random.Random(0))], policy)
    first, _, third = episode.turns
    assert third.prompt[: len(first.prompt) + len(first.reply)] == (*first.prompt, *first.reply)
    assert policy.chat.tokenizer.decode(third.prompt).endswith(
        "<think>\nmy plan</think>\n\nMove: check<|im_end|>\n"
        "<|im_start|>user\nYou check, they bet. Your card: Jack<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n"
    )
    assert "their plan" not in policy.chat.decode(third.prompt)


def test_a_growing_chat_trains_on_what_it_read_and_starts_again_when_full(tiny_qwen3):
    policy = replace(policy_for(tiny_qwen3, think=3), growing_chat=True)
    [unlimited] = play([Episode.new("tictactoe", random.Random(0))], policy)
    policy.sampler.max_model_len = len(unlimited.trajectory(0)[2].prompt)
    [episode] = play([Episode.new("tictactoe", random.Random(0))], policy)
    first, second, third, *_ = (len(turn.prompt) for turn in episode.trajectory(0))
    assert second > first + 30
    assert third < second
    sampled = [sample.logprob for turn in episode.turns for sample in turn.samples]
    in_loss = token_logprobs(policy.sampler.model, episode.turns, 0.6)
    assert in_loss[0].tolist() == pytest.approx(sampled, abs=1e-4)


def test_training_on_all_games_against_their_experts(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("train_marshal.evaluate", lambda *_: ({"unused": 0}, {}))
    metrics = train(
        train_marshal,
        tiny,
        tmp_path,
        f"--games {','.join([*GAMES, *FURTHER_GAMES])} --opponent expert --episodes 2 --steps 1",
    )
    assert metrics[1]["grad_norm"] > 0
    assert metrics[1]["tictactoe/seat0/return"] <= 0
    transcripts = lines(tmp_path / "transcripts.jsonl")
    seats = [{turn["seat"] for turn in line["turns"]} for line in transcripts]
    assert seats == [{1}] * 9 + [{0}] * 6 + [{2}] * 3


def test_the_paper_preset_runs(tiny, tmp_path):
    flags = "--preset paper --device cpu --games kuhn,mini_hanabi --lora-rank 0"
    flags += " --think-tokens 4 --answer-tokens 2"
    metrics = train(train_marshal, tiny, tmp_path, flags)
    assert metrics[1]["kuhn/forfeits"] == 1
    assert metrics[-1]["eval/mini_hanabi/self/forfeits"] == 1
    assert "eval/mini_hanabi/self/return" not in metrics[-1]


def test_flat_groups_and_seats_with_one_turn_or_none():
    assert group_relative([0.35] * 8) == [0] * 8
    assert group_relative([0.3, 0.1 + 0.2]) == [0, 0]
    assert group_relative([2.5, 0.5, 0.5, 0.5]) == pytest.approx([3**0.5] + [-(3**-0.5)] * 3)
    assert turn_level([[3.0], []], keys=[("kuhn", 0), ("kuhn", 1)]) == [[0], []]
    assert turn_level([[1], [3], [10]], keys=[("a", 0), ("a", 0), ("b", 0)]) == [[-1], [1], [0]]
