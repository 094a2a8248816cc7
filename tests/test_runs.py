"""A run left alone overnight: kills, signals, damage, a full disk, a second run, and folders from format 1."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import train_agon
import train_marshal
from bench import endurance
from evaluation import export, report
from grpo import Learner
from machinery import checkpoint
from machinery.folder import locked
from machinery.run import Run
from tests.kit import edit_config, lines
from tests.test_trainers import arguments, both, contents, lenient_judge, refusal, train, untimed  # noqa: F401

FIXTURES = Path(__file__).parent / "format1"
QUICK = "--games kuhn --checkpoint-minutes 0"


def resume(trainer, out, *flags):
    trainer.main(["--resume", "--out", str(out), *flags])


def assert_same_run(first, second):
    assert endurance.outcome(first) == endurance.outcome(second)


@both
def test_kills_at_seeded_moments_change_nothing(trainer, tiny, tmp_path):
    flags = "--steps 8 --kl 0.1 --weight-decay 1 --eval-every 3" + " --games kuhn" * (trainer is train_marshal)
    result = endurance.kills(trainer.__name__, arguments(trainer, tiny, "", flags), tmp_path, count=4, seed=0)
    assert result["kills"] == 4 and result["identical"]


@pytest.mark.parametrize("trainer, rank", [(train_marshal, 0), (train_agon, 2)])
def test_a_signal_at_any_stage_saves_and_the_run_goes_on_as_if_never_stopped(trainer, rank, tiny, tmp_path, capsys):
    flags = f"--steps 4 --kl 0.1 --eval-every 3 --lora-rank {rank}" + " --games kuhn" * (trainer is train_marshal)
    train(trainer, tiny, tmp_path / "whole", flags)
    stages = [  # where the signal comes, and the step that is then saved
        (Run, "rng", 2, signal.SIGINT, 1),  # in the rollouts: the step is given up
        (Run, "log_step", 2, signal.SIGTERM, 2),  # after the weights have moved: the step is finished
        (Run, "log_evaluation", 3, signal.SIGINT, 3),  # the evaluation is done again, and its step is not
    ]
    for owner, name, step, number, saved in stages:
        original = getattr(owner, name)

        def signalled(run, *args, **kwargs):
            if run.step == step:
                os.kill(os.getpid(), number)
            return original(run, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(owner, name, signalled)
            train(trainer, tiny, tmp_path / "parts", f"{flags} --resume")
        assert stop.value.code == 128 + number
        assert f"at step {saved}. To go on: --resume --out {tmp_path / 'parts'}" in capsys.readouterr().out
    resume(trainer, tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.fixture
def finished(tiny, tmp_path):
    train(train_marshal, tiny, tmp_path / "run", f"{QUICK} --schedule constant")
    return tmp_path / "run"


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_checkpoint_gives_way_to_the_spare(finished, tmp_path, capsys, damage):
    whole, latest = shutil.copytree(finished, tmp_path / "whole"), finished / checkpoint.LATEST
    latest.write_bytes(damage(latest.read_bytes()))
    resume(train_marshal, finished)
    assert "is damaged" in capsys.readouterr().out and len(list(finished.glob("checkpoint*.safetensors"))) == 2
    assert_same_run(whole, finished)

    for path in finished.glob("checkpoint*.safetensors"):
        path.write_bytes(b"junk")
    before = contents(finished)
    assert "is damaged" in refusal(train_marshal, ["--resume", "--out", str(finished)]) and contents(finished) == before


@pytest.mark.parametrize("where", ["checkpoint.save_file", "weights.save_file", "run.append_lines"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(finished, tmp_path, monkeypatch, where):
    whole, before = shutil.copytree(finished, tmp_path / "whole"), (finished / checkpoint.LATEST).read_bytes()

    def full(*args, **kwargs):
        with open(next(arg for arg in args if isinstance(arg, Path)), "ab") as file:
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(f"machinery.{where}", full)
        message = refusal(train_marshal, ["--resume", "--out", str(finished), "--steps", "3"])
    assert "No space left" in message and "--resume" in message and not list(finished.rglob("*.partial"))
    assert (finished / checkpoint.LATEST).read_bytes() == before
    for folder in (whole, finished):
        resume(train_marshal, folder, "--steps", "3")
    assert_same_run(whole, finished)


def test_a_second_run_and_a_newer_format_are_refused(finished):
    again, before = ["--resume", "--out", str(finished)], contents(finished)
    with locked(finished):
        assert "another run is writing" in refusal(train_marshal, again)
    assert contents(finished) == before
    edit_config(finished, format=2)
    for command, argv in ((train_marshal, again), (report, again[2:]), (export, [*again[2:], "--out", "unused"])):
        assert "format 2" in refusal(command, argv)


def test_a_run_holds_its_folder_and_records_where_it_came_from(tiny, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(Run, "summarise", lambda *_: messages.append(refusal(train_marshal, ["--out", str(tmp_path)])))
    train(train_marshal, tiny, tmp_path, f"{QUICK} --steps 0")
    config = json.loads((tmp_path / "config.json").read_text())
    assert "another run is writing" in messages[0] and config["versions"]["torch"].startswith(torch.__version__[:4])
    assert (len(config["commit"] or "") >= 40) == (Path(__file__).parents[1] / ".git").exists()


def test_a_resume_is_refused_while_the_file_of_problems_differs(tiny, tmp_path):
    file, rows = tmp_path / "sums.csv", "question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(9))
    file.write_text(rows)
    train(train_agon, tiny, tmp_path / "run", f"--data {file} --steps 0")
    file.write_text(rows + "9 + 1?,10\n")
    assert "has changed" in refusal(train_agon, ["--resume", "--out", str(tmp_path / "run"), "--steps", "1"])
    file.write_text(rows)
    resume(train_agon, tmp_path / "run", "--steps", "1")
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 1


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_running_out_of_memory_saves_and_names_flags_that_may_change(device, tiny, tmp_path, monkeypatch):
    update = Learner.update

    def fail_in_step_2(self, turns, step):
        if step == 2 and self.flags.micro_batch_tokens > 300:
            if device == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory")
            torch.empty(2**60, dtype=torch.uint8)
        return update(self, turns, step)

    monkeypatch.setattr(Learner, "update", fail_in_step_2)
    assert "--micro-batch-tokens" in refusal(train_marshal, arguments(train_marshal, tiny, tmp_path, "--games kuhn"))
    first = lines(tmp_path / "metrics.jsonl")
    resume(train_marshal, tmp_path, "--micro-batch-tokens", "300", "--slots", "1")
    assert len(first) == 2 and lines(tmp_path / "metrics.jsonl")[:-2] == first


def test_a_run_that_learns_nothing_says_so_once(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.undo()  # the real judge, for whom a random model is never right
    train(train_agon, tiny, tmp_path / "flat", "--steps 7")
    printed = capsys.readouterr().out
    assert printed.count("every group is flat") == printed.count("Raise --think-tokens") == 1
    train(train_marshal, tiny, tmp_path / "well", f"{QUICK} --episodes 32")
    assert "warning" not in capsys.readouterr().out
    train(train_marshal, tiny, tmp_path / "forfeits", f"{QUICK} --decoding free --answer-tokens 1")
    assert "--decoding guided" in capsys.readouterr().out


@pytest.mark.parametrize("trainer, name", [(train_marshal, "marshal"), (train_agon, "agon")])
def test_a_folder_of_format_1_opens_and_resumes(trainer, name, tmp_path, monkeypatch):
    """Never regenerate these folders: they stand for what users have stored."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))  # the runs name their model as "model"
    before, adapter = lines(Path(name, "metrics.jsonl")), sorted(Path(name, "adapters").iterdir())[-1]
    stored, seen = load_file(adapter / "adapter_model.safetensors"), []
    report.main([name])
    export.main([name, "--adapter", adapter.name, "--out", "merged"])

    def spy(self, turns, step, update=Learner.update):
        weights = self.model.adapters[self.adapter]
        if self.adapter == adapter.name:
            assert all(torch.equal(stored[f"base_model.model.{key}"], weight) for key, weight in weights.items())
            seen.append({state["step"].item() for state in self.optimizer.state.values()})
        return update(self, turns, step)

    monkeypatch.setattr(Learner, "update", spy)
    resume(trainer, name, "--steps", "3")
    after = lines(Path(name, "metrics.jsonl"))
    assert (
        seen == [{2}] and after[: len(before)] == before and [line["step"] for line in after[len(before) :]] == [3, 3]
    )
