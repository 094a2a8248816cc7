"""Both trainers from the command line: real steps, resuming, and bad input."""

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
from tests.kit import chat_of, lines

SMALL = {
    train_marshal: "--games kuhn,mini_hanabi --episodes 3 --eval-games 2",
    train_agon: "--problems 2 --group-size 3 --eval-problems 3 --validation-problems 2 "
    "--work-tokens 4 --answer-tokens 2",
}
both = pytest.mark.parametrize("trainer", SMALL, ids=["marshal", "agon"])


def arguments(trainer, model, out, extra=""):
    common = f"--preset cpu --dtype float32 --steps 2 --lora-rank 2 --lr 1e-3 {SMALL[trainer]} {extra}"
    return ["--model", str(model), "--out", str(out), *common.split()]


def train(trainer, model, out, extra=""):
    trainer.main(arguments(trainer, model, out, extra))
    return lines(out / "metrics.jsonl")


def untimed(metrics):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in metrics]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def lenient_judge(monkeypatch):
    """A random model is never right, so Agon would have nothing to learn. This judge accepts every other duel."""
    monkeypatch.setattr("verifier.Judge.__call__", lambda self, _, answers: [i % 4 < 2 for i in range(len(answers))])


@both
def test_real_steps_with_the_real_qwen3_tokenizer_and_template(trainer, tiny_qwen3, tmp_path, capsys):
    metrics = train(trainer, tiny_qwen3, tmp_path, "--think-tokens 2 --kl 0.1 --updates 2 --checkpointing")
    assert [line["step"] for line in metrics] == [0, 1, 2, 2]
    key = "eval/pass@1" if trainer is train_agon else "eval/kuhn/exploitability"
    assert key in metrics[0] and key in metrics[-1]
    assert all(line["logprob_gap"] < 1e-4 for line in metrics[1:3])
    assert all(math.isfinite(value) for line in metrics for value in line.values())
    for name in ("a", "b") if trainer is train_agon else ("policy",):
        adapter = load_file(tmp_path / "adapters" / name / "adapter_model.safetensors")
        assert all(weight.any() for weight in adapter.values())
    assert json.loads((tmp_path / "config.json").read_text())["format"] == 1
    printed = capsys.readouterr().out
    assert "left of" in printed and "before" in printed and ("equilibrium" in printed) == (trainer is train_marshal)


@both
def test_free_decoding_with_nothing_well_formed(trainer, tiny, tmp_path, monkeypatch):
    monkeypatch.undo()
    metrics = train(trainer, tiny, tmp_path, "--decoding free --think-tokens 3 --answer-tokens 2")
    assert metrics[1]["well_formed"] == 0
    assert all(math.isfinite(value) for line in metrics for value in line.values())


@pytest.mark.parametrize(
    "method, expected",  # for each update: the adapter, its turns that read no draft, and those that read one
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
def test_each_method_has_2n_replies_and_each_adapter_learns_from_its_own(tiny, tmp_path, monkeypatch, method, expected):
    calls, update = [], Learner.update

    def spy(self, turns, step):
        metrics, read = update(self, turns, step), ["rival's draft" in chat_of(tiny).decode(t.prompt) for t in turns]
        calls.append(f"{self.adapter}{read.count(False)}{read.count(True)}")
        assert metrics["logprob_gap"] < 1e-4 < metrics["grad_norm"]  # so they were sampled by this adapter
        return metrics

    monkeypatch.setattr(Learner, "update", spy)
    last = train(train_agon, tiny, tmp_path, f"--noise 0.05 --method {method}")[-1]
    assert calls == expected.split() and last["eval/pass@1_low"] < last["eval/pass@1"] < last["eval/pass@1_high"]
    assert ("eval/b_then_a/pass@1" in last) == (method in ("agon", "cooperative", "margin", "no-exchange"))


def test_two_base_models_with_different_tokenizers(tiny, tmp_path):
    shape = SHAPES["tiny"] | {"model_type": "llama", "vocab_size": 700, "hidden_size": 32}
    other, out = write_model(tmp_path / "other", shape, torch.float32, deviation=0.1), tmp_path / "run"
    train(train_agon, tiny, out, f"--rival-model {other} --kl 0.1")
    train_agon.main(["--resume", "--out", str(out), "--steps", "3"])
    steps = [line for line in lines(out / "metrics.jsonl") if "logprob_gap" in line]
    assert len(steps) == 3 and all(x["logprob_gap"] < 1e-4 < min(x["a/grad_norm"], x["b/grad_norm"]) for x in steps)
    bases = [json.loads((out / f"adapters/{name}/adapter_config.json").read_text()) for name in "ab"]
    assert [config["base_model_name_or_path"] for config in bases] == [str(tiny), str(other)]


@pytest.mark.parametrize(
    "row, opener",
    [({"options": ["x", "y"], "answer": "B"}, "Answer:"), ({"tests": [{"input": "", "output": "1"}]}, "```python")],
)
def test_choices_and_code_train_too(tiny, tmp_path, monkeypatch, row, opener):
    replies, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, turns, step: replies.extend(turns) or update(self, turns, step))
    (tmp_path / "p.json").write_text(json.dumps([{"question": f"Q{i}"} | row for i in range(7)]))
    metrics = train(train_agon, tiny, tmp_path / "run", f"--data {tmp_path / 'p.json'} --code-tokens 5 --unsafe-code")
    assert metrics[1]["logprob_gap"] < 1e-4 and all(opener in chat_of(tiny).decode(turn.reply) for turn in replies)
    assert max(len(turn.samples) for turn in replies) == 4 + (5 if "tests" in row else 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_tiny_random_model_learns_kuhn(tmp_path, device):
    model = write_model(tmp_path / "model", SHAPES["tiny"], torch.float32, deviation=0.05)
    flags = f"--games kuhn --episodes 256 --steps 150 --lora-rank 0 --uniform-kl 0.1 --eval-every 0 --device {device}"
    metrics = train(train_marshal, model, tmp_path / "run", flags)
    # No strategy that ignores its card gets below 0.33.
    assert metrics[0]["eval/kuhn/exploitability"] > 0.4 and metrics[-1]["eval/kuhn/exploitability"] < 0.25


def test_kl_starts_at_zero_from_a_trained_adapter(tiny, tmp_path):
    first = train(train_marshal, tiny, tmp_path / "first", "--lr 1e-2")
    second = train(train_marshal, tiny, tmp_path / "second", f"--kl 0.2 --init-from {tmp_path / 'first'}")
    key = "eval/kuhn/exploitability"
    assert second[0][key] == first[-1][key] != first[0][key]
    assert abs(second[1]["kl"]) < 1e-7 and second[2]["kl"] > 1e-5


def test_training_all_weights_saves_a_whole_model(tiny, tmp_path):
    first = train(train_marshal, tiny, tmp_path / "run", "--lora-rank 0")
    folder = tmp_path / "run/model/policy"
    trained, base = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (folder, tiny))
    assert all(0 < (trained[name] - base[name]).abs().max() < 0.01 for name in base)
    assert AutoTokenizer.from_pretrained(folder).chat_template
    again = train(train_marshal, folder, tmp_path / "again", "--steps 0")
    assert again[0]["eval/kuhn/exploitability"] == pytest.approx(first[-1]["eval/kuhn/exploitability"], abs=1e-5)


def test_a_run_resumes_from_another_working_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    train(train_marshal, tiny.name, tmp_path, "--games kuhn --steps 1")
    monkeypatch.chdir(tmp_path)
    train_marshal.main(["--resume", "--out", ".", "--steps", "2"])
    assert lines(tmp_path / "metrics.jsonl")[-1]["step"] == 2


def test_a_json_lines_file(tiny, tmp_path):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"question": f"Q{i}é", "answer": i}) + "\n" for i in range(7)))
    train(train_agon, tiny, tmp_path / "run", f"--data {tmp_path / 'p.jsonl'}")
    assert all(line["question"] == f"Q{line['gold']}é" for line in lines(tmp_path / "run/transcripts.jsonl"))


def refusal(trainer, argv):
    with pytest.raises(SystemExit) as stop:
        trainer.main(argv)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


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


def test_a_model_that_the_hub_does_not_give(tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr("sparring.loading.weights.snapshot_download", unreachable)
    assert "(no route). Check the name" in refusal(train_agon, arguments(train_agon, "some/model", tmp_path))


@both
def test_the_gpu_preset_without_a_gpu_names_the_cpu_preset(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--preset cpu" in refusal(trainer, ["--out", str(tmp_path)])


def test_a_run_s_folder_is_never_overwritten(tiny, tmp_path):
    train(train_marshal, tiny, tmp_path)
    before, resume = contents(tmp_path), ["--resume", "--out", str(tmp_path)]
    assert "--resume" in refusal(train_marshal, arguments(train_marshal, tiny, tmp_path))
    assert "not an empty folder" in refusal(train_marshal, arguments(train_marshal, tiny, tmp_path / "adapters"))
    assert "started with --lr 0.001" in refusal(train_marshal, [*resume, "--lr", "1"])
    assert "Raise --steps" in refusal(train_marshal, [*resume, "--steps", "1"])
    assert "train_agon.py" in refusal(train_agon, resume)
    train_marshal.main(resume)  # a finished run has nothing left to do
    assert all(contents(tmp_path)[path] == data for path, data in before.items() if path.name != "config.json")

    train_marshal.main([*resume, "--steps", "3", "--slots", "1"])
    assert [line["step"] for line in lines(tmp_path / "metrics.jsonl")] == [0, 1, 2, 2, 3, 3]
    assert "holds no run" in refusal(train_marshal, ["--resume", "--out", str(tmp_path / "typo")])


@both
def test_help_shows_each_preset(trainer, capsys):
    with pytest.raises(SystemExit):
        trainer.main(["--help"])
    assert "[cpu: cpu, gpu: cuda, paper: cuda]" in " ".join(capsys.readouterr().out.split())
