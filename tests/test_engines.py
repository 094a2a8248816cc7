"""The plain engine is the definition, and the fast one must give its results. And forks of the duel."""

import random
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path

import jinja2
import pytest
import torch

import evaluation.reasoning
import sparring
import train_agon
import train_marshal
from grpo import Learner, set_loss_weights
from problems import Problem
from reply import Policy
from rival import Duel, Method, play_duels, rounds_of
from rollout import Episode, play
from sampler import Sampler
from sparring.fast.scheduler import FastSampler
from sparring.loading.lab_model import PUZZLES_TEMPLATE
from sparring.run.command_line import parse
from sparring.run.presets import departures
from sparring.system.errors import UserError
from tests.kit import chat_of, learner_for, lines, policy_for
from tests.test_trainers import lenient_judge, train  # noqa: F401
from verifier import Judge

ROOT = Path(__file__).parents[1]


def one_step(policy, trainer, seed):
    """The turns of some games or duels, with advantages drawn at random."""
    rng = random.Random(seed)
    if trainer == "marshal":
        episodes = [Episode.new(rng.choice(["kuhn", "tictactoe", "hanabi3"]), rng) for _ in range(3)]
        turns = [turn for episode in play(episodes, policy) for turn in episode.turns]
    else:
        problems = [Problem("What is 3 + 4?", "7"), Problem("Which?\nA) x\nB) y", "B", ("x", "y"))]
        duels = [Duel(rng.choice(problems), rng.getrandbits(32)) for _ in range(5)]
        turns = list(chain(*rounds_of(play_duels(policy, policy, Method(), Judge([]), duels))))
    for turn in turns:
        turn.advantage = rng.uniform(-1, 1)
    set_loss_weights(turns)
    return turns


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize("trainer", ["marshal", "agon"])
def test_both_engines_give_the_same_tokens_log_probs_and_gradients(tiny, trainer, guided, seed):
    rng, results = random.Random(seed), []
    budgets = {"think": 3 * (seed % 2), "work": rng.randint(1, 6) * (seed > 0), "answer": rng.randint(1, 4)}
    for engine in (Sampler, FastSampler):
        policy = policy_for(tiny, guided=guided, **budgets)
        policy = replace(policy, sampler=engine(policy.sampler.model, rng.randint(1, 6), 1500))
        turns = one_step(policy, trainer, seed)
        flags = {"kl": 0.1, "uniform_kl": 0.1, "checkpointing": rng.random() < 0.5}
        learner = learner_for(policy, micro_batch_tokens=rng.choice([1, 4000]), **flags)
        for weight in learner.model.adapters[learner.reference].values():
            weight *= 0.5
        assert learner.backward(turns)["gap"] < 1e-4 * sum(len(turn.samples) for turn in turns)
        logprobs = torch.tensor([sample.logprob for turn in turns for sample in turn.samples])
        results.append(([turn.reply for turn in turns], logprobs, learner.gradient, policy.sampler.sampled))
    plain, fast = results
    assert (plain[0], plain[3]) == (fast[0], fast[3]) and fast[2].norm() > 1e-2
    torch.testing.assert_close(plain[1:3], fast[1:3], atol=1e-4, rtol=0)


@pytest.mark.parametrize("trainer, flags", [(train_agon, "--work-tokens 3"), (train_marshal, "--work-tokens 2")])
def test_a_plain_step_stays_in_the_lesson_and_the_engine_may_change(trainer, flags, tiny, tmp_path, monkeypatch):
    visited, step = set(), trainer.train_step

    def traced(*arguments):
        sys.setprofile(lambda frame, *_: visited.add(Path(frame.f_code.co_filename)))
        try:
            return step(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(trainer, "train_step", traced)
    log_name = "duels_log" if trainer is train_agon else "games_log"
    make_log = getattr(trainer, log_name)

    def untraced(*arguments):
        sys.setprofile(None)
        return make_log(*arguments)

    monkeypatch.setattr(trainer, log_name, untraced)
    train(trainer, tiny, tmp_path, f"{flags} --engine plain --steps 1")
    outside = {path.relative_to(ROOT / "sparring").as_posix() for path in visited if ROOT / "sparring" in path.parents}
    allowed = {"system/chat.py", "system/ranks.py", "system/errors.py", "run/signals.py"}
    assert ROOT / "sampler.py" in visited and {x for x in outside if not x.startswith("answers/")} <= allowed
    monkeypatch.undo()
    trainer.main(["--resume", "--out", str(tmp_path), "--engine", "fast", "--steps", "2"])
    assert lines(tmp_path / "metrics.jsonl")[-2]["logprob_gap"] < 1e-4


FORK = """
from rival import METHODS, Method, challenge, conversion, draft

def three_rounds(drafter, challenger, duels, method):
    draft(drafter, duels)
    challenge(challenger, duels, method)
    challenge(drafter, duels, method)

METHODS["rebuttal"] = Method(conversion, protocol=three_rounds)
"""


def test_a_duel_of_three_rounds_is_trained_counted_and_evaluated(tiny, tmp_path, monkeypatch, own_tables, capsys):
    (plugin := tmp_path / "fork.py").write_text(FORK)
    written, taught = [], {}

    def only_the_third_is_right(duels, judge):
        for duel in duels:
            duel.turns[-1].correct = len(duel.turns) == 3

    def spy(policy, request, write=Policy.generate):
        written.append((yield from write(policy, request)))
        return written[-1]

    monkeypatch.setattr("rival.grade", only_the_third_is_right)
    monkeypatch.setattr(Policy, "generate", spy)
    monkeypatch.setattr(
        Learner,
        "update",
        lambda x, turns, step, update=Learner.update: update(x, taught.setdefault(x.adapter, turns), step),
    )
    sizes = "--problems 1 --group-size 2 --eval-problems 2 --validation-problems 2 --work-tokens 3 --steps 1"
    first, step, last = train(train_agon, tiny, tmp_path / "run", f"--plugin {plugin} --method rebuttal {sizes}")
    tokens = [len(turn.samples) for turn in written]
    assert step["sampled_tokens"] == sum(tokens[6:12]) and (len(taught["a"]), len(taught["b"])) == (4, 2)
    assert first["eval/draft_tokens"] + first["eval/challenge_tokens"] == sum(tokens[:6]) / 2
    assert (step["pass@1"], step["draft_pass@1"], first["eval/pass@1"], last["eval/pass@1"]) == (1, 0, 1, 1)
    [line, _] = lines(tmp_path / "run/transcripts.jsonl")
    assert [line["draft"]["correct"], line["between"][0]["correct"], line["challenge"]["correct"]] == [0, 0, 1]
    assert line["challenge"]["reward"] == 2 + 0.5 * taught["a"][2].format_score + 1

    written.clear()
    run = sparring.load_run(tmp_path / "run", plugin)
    assert run.ask("Why?", device="cpu") == chat_of(tiny).decode(written[2].reply).strip()
    flags = f"--plugin {plugin} --model {run.folder} --data arithmetic --limit 1 --out {tmp_path / 'e'} --device cpu"
    evaluation.reasoning.main(flags.split())
    [record] = lines(tmp_path / "e/transcripts.jsonl")
    assert len(record["messages"]) == 3 and record["answer"] == written[-1].answer


def test_three_adapters_are_refused():
    with pytest.raises(UserError, match="one or two adapters"):
        Method(adapters=("a", "b", "c"))


@pytest.mark.parametrize(
    "labels", [("A draft:\n", "The problem:\n"), ("Their try: ", "Question: "), ("Look\n", "Task\n")]
)
def test_the_lab_s_template_goes_by_layout_and_not_by_wording(labels):
    messages = [
        {"role": "system", "content": "Answer."},
        {"role": "user", "content": "{}3 ?\n\n{}from:K +2".format(*labels)},
    ]
    assert jinja2.Template(PUZZLES_TEMPLATE).render(messages=messages) == "S draft: 3 ? problem: from:K +2 reply:"


def test_a_run_says_where_it_departs_from_the_paper():
    assert not departures(parse(train_marshal.MarshalFlags, ["--preset", "paper"]))
    said = departures(parse(train_marshal.MarshalFlags, ["--advantage", "trajectory", "--updates", "1"]))
    assert "--advantage trajectory (paper: turn)" in said and "clips do nothing" in said
