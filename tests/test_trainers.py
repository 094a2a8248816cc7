"""Both trainers from the command line: real steps, and bad input."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_agon
import train_marshal
from bench.random_models import SHAPES, write_model
from grpo import Learner
from tests.kit import chat_of, lines, trained_turns
from tests.trainers import arguments, both, refusal, train

pytestmark = pytest.mark.usefixtures("lenient_judge")


@both
def test_real_steps_with_a_tokenizer_and_a_template_like_qwen3_s(
    trainer, tiny_qwen3, tmp_path, capsys
):
    more = "--games kuhn,mini_hanabi" if trainer is train_marshal else ""
    metrics = train(
        trainer,
        tiny_qwen3,
        tmp_path,
        f"--think-tokens 2 --kl 0.1 --updates 2 --checkpointing {more}",
    )
    assert [line["step"] for line in metrics] == [0, 1, 2, 2]
    key = "eval/pass@1" if trainer is train_agon else "eval/kuhn/exploitability"
    assert key in metrics[0]
    assert key in metrics[-1]
    assert all(line["logprob_gap"] < 1e-4 for line in metrics[1:3])
    assert all(math.isfinite(value) for line in metrics for value in line.values())
    for name in ("a", "b") if trainer is train_agon else ("policy",):
        adapter = load_file(tmp_path / "adapters" / name / "adapter_model.safetensors")
        assert all(weight.any() for weight in adapter.values())
    assert json.loads((tmp_path / "config.json").read_text())["format"] == 1
    printed = capsys.readouterr().out
    assert "left of" in printed
    first_row = printed.split("before    after\n")[1].split()[0]
    assert first_row.startswith("pass@1" if trainer is train_agon else "kuhn/")
    assert ("equilibrium" in printed) == (trainer is train_marshal)


@both
def test_free_decoding_with_nothing_well_formed_stays_finite(trainer, tiny, tmp_path, monkeypatch):
    monkeypatch.undo()  # the real judge
    metrics = train(trainer, tiny, tmp_path, "--decoding free --think-tokens 3 --answer-tokens 2")
    assert metrics[1]["well_formed"] == 0
    assert all(math.isfinite(value) for line in metrics for value in line.values())


# For each update: the adapter, its turns that read no draft, and those that read one.
@pytest.mark.parametrize(
    "method, expected",
    [
        ("agon", "a60 b06 a06 b60"),
        ("cooperative", "a60 b06 a06 b60"),
        ("margin", "a60 b06 a06 b60"),
        ("fixed-roles", "a60 b06 a60 b06"),
        ("no-exchange", "a60 b60 a60 b60"),
        ("self-refine", "policy66 policy66"),
        ("grpo", "policy120 policy120"),
    ],
)
def test_each_method_has_2n_replies_and_each_adapter_learns_from_its_own(
    tiny, tmp_path, monkeypatch, method, expected
):
    calls = []
    update = Learner.update

    def spy(self, turns, step):
        metrics = update(self, turns, step)
        read = ["rival's draft" in chat_of(tiny).decode(t.prompt) for t in turns]
        calls.append(f"{self.adapter}{read.count(False)}{read.count(True)}")
        assert metrics["logprob_gap"] < 1e-4  # so they were sampled by this adapter
        assert metrics["grad_norm"] > 1e-4
        return metrics

    monkeypatch.setattr(Learner, "update", spy)
    last = train(train_agon, tiny, tmp_path, f"--noise 0.05 --method {method}")[-1]
    assert calls == expected.split()
    assert last["eval/pass@1_low"] < last["eval/pass@1"] < last["eval/pass@1_high"]
    assert ("eval/b_then_a/pass@1" in last) == (
        method in ("agon", "cooperative", "margin", "no-exchange")
    )


def test_two_base_models_with_different_tokenizers_train_and_resume(tiny, tmp_path):
    shape = SHAPES["tiny"] | {"model_type": "llama", "vocab_size": 700, "hidden_size": 32}
    other = write_model(tmp_path / "other", shape, torch.float32, deviation=0.1)
    out = tmp_path / "run"
    train(train_agon, tiny, out, f"--rival-model {other} --kl 0.1")
    train_agon.main(["--resume", "--out", str(out), "--steps", "3"])
    steps = [line for line in lines(out / "metrics.jsonl") if "logprob_gap" in line]
    assert len(steps) == 3
    for step in steps:
        assert step["logprob_gap"] < 1e-4
        assert step["a/grad_norm"] > 1e-4
        assert step["b/grad_norm"] > 1e-4
    bases = [
        json.loads((out / f"adapters/{name}/adapter_config.json").read_text()) for name in "ab"
    ]
    assert [config["base_model_name_or_path"] for config in bases] == [str(tiny), str(other)]


@pytest.mark.parametrize(
    "row, opener",
    [
        ({"options": ["x", "y"], "answer": "B"}, "Answer:"),
        ({"tests": [{"input": "", "output": "1"}]}, "```python"),
    ],
)
def test_choices_and_code_train_too(tiny, tmp_path, monkeypatch, row, opener):
    replies = trained_turns(monkeypatch)
    (tmp_path / "p.json").write_text(json.dumps([{"question": f"Q{i}"} | row for i in range(7)]))
    metrics = train(
        train_agon,
        tiny,
        tmp_path / "run",
        f"--data {tmp_path / 'p.json'} --code-tokens 5 --unsafe-code",
    )
    assert metrics[1]["logprob_gap"] < 1e-4
    assert all(opener in chat_of(tiny).decode(turn.reply) for turn in replies)
    assert max(len(turn.samples) for turn in replies) == 4 + (5 if "tests" in row else 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_tiny_random_model_learns_kuhn(tmp_path, device):
    model = write_model(tmp_path / "model", SHAPES["tiny"], torch.float32, deviation=0.05)
    flags = "--games kuhn --episodes 128 --steps 100 --lora-rank 0 --uniform-kl 0.1"
    flags += f" --eval-every 0 --device {device}"
    metrics = train(train_marshal, model, tmp_path / "run", flags)
    # No strategy that ignores its card gets below 0.33.
    assert metrics[0]["eval/kuhn/exploitability"] > 0.4
    assert metrics[-1]["eval/kuhn/exploitability"] < 0.25


def test_training_all_weights_saves_a_whole_model(tiny, tmp_path):
    first = train(train_marshal, tiny, tmp_path / "run", "--lora-rank 0")
    folder = tmp_path / "run/model/policy"
    trained, base = (
        AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (folder, tiny)
    )
    assert all(0 < (trained[name] - base[name]).abs().max() < 0.01 for name in base)
    assert AutoTokenizer.from_pretrained(folder).chat_template
    again = train(train_marshal, folder, tmp_path / "again", "--steps 0")
    at_the_end = first[-1]["eval/kuhn/exploitability"]
    assert again[0]["eval/kuhn/exploitability"] == pytest.approx(at_the_end, abs=1e-5)


def test_a_run_trains_on_a_json_lines_file(tiny, tmp_path):
    (tmp_path / "p.jsonl").write_text(
        "".join(json.dumps({"question": f"Q{i}é", "answer": i}) + "\n" for i in range(7))
    )
    train(train_agon, tiny, tmp_path / "run", f"--data {tmp_path / 'p.jsonl'}")
    assert all(
        line["question"] == f"Q{line['gold']}é"
        for line in lines(tmp_path / "run/transcripts.jsonl")
    )


@pytest.mark.parametrize(
    "trainer, flags, message",
    [
        (train_marshal, "--temperature 0", "--temperature must be above 0"),
        (train_marshal, "--lr nan", "--lr must be a finite number"),
        (train_marshal, "--steps -1", "--steps must be at least 0"),
        pytest.param(train_marshal, "--steps " + "9" * 400, "past the limit", id="400 digits"),
        pytest.param(train_marshal, "--out " + "x" * 300, "too long", id="long --out"),
        pytest.param(train_agon, "--data " + "x" * 300, "too long", id="long --data"),
        (train_marshal, "--steps many", "--steps"),
        (train_marshal, "--preset fast", "cpu"),
        (train_marshal, "--top-p 0.9", "unrecognized"),
        (train_marshal, "--games chess", "tictactoe"),
        (train_marshal, "--opponent perfect", "kuhn has no --opponent perfect"),
        (train_marshal, "--device tpu", "--device must be"),
        (train_marshal, "--model ./no/such/folder", "is not a folder"),
        (train_marshal, "--context-tokens 50", "Raise --context-tokens"),
        (train_marshal, "--think-tokens 50000", "context limit of 40960"),
        (train_marshal, "--init-from nowhere", "no LoRA adapter"),
        (train_marshal, "--memory-gb 0.001", "a smaller --model"),
        (train_agon, "--group-size 1", "--group-size must be at least 2"),
        (train_agon, "--work-tokens 0", "has no draft"),
        (train_agon, "--data missing.jsonl", "there is no file missing.jsonl"),
        (train_agon, "--method grpo --rival-model x", "trains one model"),
        (train_agon, "--method cooperative --drafter-penalty", "Leave out --drafter-penalty"),
        (train_agon, "--method grpo --tiebreak 1", "Leave out --tiebreak"),
        (train_agon, "--eval-problems 5000", "leaves none to train on"),
        (train_agon, "--context-tokens 60", "the problem 'What is"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(trainer, flags, message, tiny, tmp_path):
    assert message in refusal(trainer, arguments(trainer, tiny, tmp_path / "run", flags))
    assert not (tmp_path / "run").exists()


def test_a_model_that_the_hub_does_not_give_is_refused_in_one_line(tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr("sparring.loading.weights.snapshot_download", unreachable)
    error = refusal(train_agon, arguments(train_agon, "some/model", tmp_path))
    assert "(no route). Check the name" in error


@both
def test_the_gpu_preset_without_a_gpu_names_the_cpu_preset(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--preset cpu" in refusal(trainer, ["--out", str(tmp_path)])
