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
from run import Run
from tests.kit import chat_of, lines

SMALL = {
    train_marshal: "--games kuhn,mini_hanabi --episodes 3 --eval-games 2",
    train_agon: "--problems 2 --group-size 3 --eval-problems 3 --work-tokens 4 --answer-tokens 2",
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
    """A random model is never right, so Agon would have nothing to learn. This judge accepts half of all replies."""
    monkeypatch.setattr("rival.Duel.right", lambda self, turn: turn.samples[0].token % 2 == 0)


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


def test_the_rivals_swap_roles_and_each_learns_from_its_own_turns(tiny, tmp_path, monkeypatch):
    calls, update = [], Learner.update

    def spy(self, turns, step):
        metrics = update(self, turns, step)
        calls.append((self.adapter, "rival's draft" in chat_of(tiny).decode(turns[0].prompt), len(turns)))
        assert metrics["logprob_gap"] < 1e-4  # so they were sampled by this adapter
        return metrics

    monkeypatch.setattr(Learner, "update", spy)
    train(train_agon, tiny, tmp_path, "--noise 0.05")
    assert calls == [("a", False, 6), ("b", True, 6), ("b", False, 6), ("a", True, 6)]
    assert [line["drafter"] for line in lines(tmp_path / "transcripts.jsonl")] == list("aaabbb")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_tiny_random_model_learns_kuhn(tmp_path, device):
    model = write_model(tmp_path / "model", SHAPES["tiny"], torch.float32, deviation=0.05)
    flags = f"--games kuhn --episodes 256 --steps 150 --lora-rank 0 --uniform-kl 0.1 --eval-every 0 --device {device}"
    metrics = train(train_marshal, model, tmp_path / "run", flags)
    # No strategy that ignores its card gets below 0.33.
    assert metrics[0]["eval/kuhn/exploitability"] > 0.4 and metrics[-1]["eval/kuhn/exploitability"] < 0.25


@both
@pytest.mark.parametrize("rank", [2, 0])
def test_four_steps_equal_two_a_restart_and_two(trainer, rank, tiny, tmp_path, monkeypatch):
    flags = f"--steps 4 --kl 0.1 --checkpoint-minutes 0 --eval-every 3 --lora-rank {rank}"
    expected = train(trainer, tiny, tmp_path / "whole", flags)

    def interrupt(run):
        if run.step == 3:  # its lines are in the logs, and its checkpoint is not written
            raise KeyboardInterrupt
        save(run)

    save = Run.save
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "save", interrupt)
        train(trainer, tiny, tmp_path / "parts", flags)
    trainer.main(["--resume", "--out", str(tmp_path / "parts")])

    assert untimed(lines(tmp_path / "parts/metrics.jsonl")) == untimed(expected)
    whole, parts = contents(tmp_path / "whole"), contents(tmp_path / "parts")
    assert whole.keys() == parts.keys()
    assert all(whole[path] == parts[path] for path in whole if len(path.parts) > 1 or "transcripts" in path.name)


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
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"question": f"Q{i}é", "answer": i}) + "\n" for i in range(5)))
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
        (train_marshal, "--resume", "holds no run"),
        (train_agon, "--group-size 1", "--group-size must be at least 2"),
        (train_agon, "--work-tokens 0", "no draft to read"),
        (train_agon, "--data missing.jsonl", "cannot read missing.jsonl"),
        (train_agon, "--context-tokens 60", "the problem 'What is"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(trainer, flags, message, tiny, tmp_path):
    assert message in refusal(trainer, arguments(trainer, tiny, tmp_path / "run", flags))
    assert not (tmp_path / "run").exists()


def test_a_model_that_the_hub_does_not_give(tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr("weights.snapshot_download", unreachable)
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
    (tmp_path / "checkpoint.safetensors").write_bytes(b"junk")
    assert "damaged" in refusal(train_marshal, resume)


@both
def test_help_shows_each_preset(trainer, capsys):
    with pytest.raises(SystemExit):
        trainer.main(["--help"])
    assert "[cpu: cpu, gpu: cuda, paper: cuda]" in " ".join(capsys.readouterr().out.split())
