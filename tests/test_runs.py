"""A run left alone overnight: kills, signals, damage, a full disk, a second run, and folders from format 1."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import train_agon
import train_marshal
from evaluation import export, report
from grpo import Learner
from sparring.run import checkpoint
from sparring.run.budget import Budget
from sparring.run.command_line import parse
from sparring.run.console import Console
from sparring.run.folder import locked
from sparring.run.run import Run
from sparring.system.files import read_lines
from tests.kills import outcome, train_with_kills
from tests.kit import edit_config, learner_for, lines, policy_for, stop_before_step
from tests.test_trainers import arguments, both, contents, lenient_judge, refusal, train, untimed  # noqa: F401

FIXTURES = Path(__file__).parent / "format1"
QUICK = "--games kuhn --checkpoint-minutes 0"


def resume(trainer, out, *flags):
    trainer.main(["--resume", "--out", str(out), *flags])


def assert_same_run(first, second):
    assert outcome(first) == outcome(second)


@both
def test_kills_at_seeded_moments_change_nothing(trainer, tiny, tmp_path):
    flags = "--steps 8 --kl 0.1 --weight-decay 1 --eval-every 3" + " --games kuhn" * (trainer is train_marshal)
    assert train_with_kills(trainer.__name__, arguments(trainer, tiny, "", flags), tmp_path, count=4, seed=0) == 4
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.parametrize("trainer, rank", [(train_marshal, 0), (train_agon, 2)])
def test_a_signal_at_any_stage_saves_and_the_run_goes_on_as_if_never_stopped(trainer, rank, tiny, tmp_path, capsys):
    flags = f"--steps 4 --kl 0.1 --eval-every 3 --lora-rank {rank}" + " --games kuhn" * (trainer is train_marshal)
    train(trainer, tiny, tmp_path / "whole", flags)
    stages = [  # where the signal comes, after how many steps, and the step that is then saved
        (Budget, "next_step", 1, signal.SIGINT, 1),  # in the rollouts: the step is given up
        (Run, "log_step", 1, signal.SIGTERM, 2),  # after the weights have moved: the step is finished
        (Run, "log_evaluation", 3, signal.SIGINT, 3),  # the evaluation is done again, and its step is not
    ]
    for owner, name, step, number, saved in stages:
        original = getattr(owner, name)

        def signalled(self, *args, **kwargs):
            budget = self if owner is Budget else self.budget
            if budget.spent.steps == step:
                os.kill(os.getpid(), number)
            return original(self, *args, **kwargs)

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


@pytest.mark.parametrize(
    "where", ["run.checkpoint.save_file", "loading.adapter_files.save_file", "run.log_files.append_lines"]
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(finished, tmp_path, monkeypatch, where):
    whole, before = shutil.copytree(finished, tmp_path / "whole"), (finished / checkpoint.LATEST).read_bytes()

    def full(*args, **kwargs):
        with open(next(arg for arg in args if isinstance(arg, Path)), "ab") as file:
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(f"sparring.{where}", full)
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
    monkeypatch.setattr(
        Console, "show_summary", lambda *_: messages.append(refusal(train_marshal, ["--out", str(tmp_path)]))
    )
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

    def fail_in_step_2(self, turns, progress):
        if progress.step == 2 and self.sampler.batch_tokens > 300:
            if device == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory")
            torch.empty(2**60, dtype=torch.uint8)
        return update(self, turns, progress)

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


@pytest.mark.parametrize(
    "deleted",
    [["checkpoint.safetensors"], ["checkpoint*"], ["checkpoint*", "*.jsonl"], ["checkpoint*", "adapters/*/*"]],
)
def test_a_run_whose_checkpoint_was_deleted_is_not_resumed(finished, tiny, deleted):
    for path in [path for pattern in deleted for path in finished.glob(pattern)]:
        path.unlink()
    before = contents(finished)
    for argv in (["--resume", "--out", str(finished)], arguments(train_marshal, tiny, finished, f"{QUICK} --resume")):
        assert f"--init-from {finished}" in refusal(train_marshal, [*argv, "--schedule", "constant"])
    assert contents(finished) == before


def test_a_kill_between_the_renames_of_a_save_resumes_from_the_spare(finished, tmp_path):
    whole = shutil.copytree(finished, tmp_path / "whole")
    (finished / checkpoint.LATEST).rename(finished / "checkpoint.partial")
    resume(train_marshal, finished)
    assert_same_run(whole, finished)


def test_going_back_to_the_spare_keeps_the_newer_adapters(finished):
    newer = contents(finished / "adapters")
    (finished / checkpoint.LATEST).write_bytes(b"junk")
    resume(train_marshal, finished, "--steps", "1")
    assert contents(finished / "superseded/1/adapters") == newer != contents(finished / "adapters")
    assert lines(finished / "superseded/1/metrics.jsonl")[-1]["step"] == 2


def test_a_report_does_not_overwrite_another_page(finished, tmp_path):
    (tmp_path / "mine.html").write_text("<p>my notes")
    assert "is not a sparring report" in refusal(report, [str(finished), "--out", str(tmp_path / "mine.html")])
    assert (tmp_path / "mine.html").read_text() == "<p>my notes"
    for argv in [["--out", str(tmp_path / "r.html")], ["--plot", "loss", "--out", str(tmp_path / "r.svg")]] * 2:
        report.main([str(finished), *argv])


@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_saves_unless_the_run_is_under_nohup(tiny, tmp_path, monkeypatch, nohup):
    def hang_up(run, *args, log_step=Run.log_step, **kwargs):
        if run.done.trained == 1:
            os.kill(os.getpid(), signal.SIGHUP)
        log_step(run, *args, **kwargs)

    monkeypatch.setattr(Run, "log_step", hang_up)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: None)
    try:
        with nullcontext() if nohup else pytest.raises(SystemExit):
            train(train_marshal, tiny, tmp_path, "--games kuhn --steps 3")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_step(tmp_path) == (3 if nohup else 2)


def saved_step(folder):
    with safe_open(folder / checkpoint.LATEST, "pt") as stored:
        return json.loads(stored.metadata()["state"])["trained"]


def test_a_broken_pipe_saves_the_last_step(tiny, tmp_path):
    command = [sys.executable, train_marshal.__file__, *arguments(train_marshal, tiny, tmp_path, "--games kuhn")]
    with subprocess.Popen([*command, "--steps", "5000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"step 3/"))
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGPIPE
    assert 3 <= saved_step(tmp_path) == lines(tmp_path / "metrics.jsonl")[-1]["step"]


@pytest.mark.parametrize("damage", [lambda text: text[:-20], lambda text: text + '{"step": 3, "lo'])
def test_a_half_written_line_does_no_lasting_damage(finished, damage):
    log = finished / "metrics.jsonl"
    log.write_text(damage(log.read_text()))
    resume(train_marshal, finished, "--steps", "3")
    assert [line["step"] for line in lines(log) if "loss" in line] == [1, 2, 3]


def test_a_log_that_already_holds_half_a_line_still_opens(tmp_path, capsys):
    (tmp_path / "log").write_text('{"step": 1}\n{"step": 2, "lo{"step": 3}\n\0\0\n{"step": 4}\n{"step": 5')
    assert [line["step"] for line in read_lines(tmp_path / "log")] == [1, 3, 4]
    assert "line 3 of" in capsys.readouterr().err


@pytest.mark.parametrize("stopped_in", [2, 3])
def test_a_run_stopped_early_can_end_there_with_its_test(tiny, tmp_path, monkeypatch, capsys, stopped_in):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        stop_before_step(patch, stopped_in, KeyboardInterrupt)
        train(train_agon, tiny, tmp_path, "--steps 9 --eval-every 2")  # step 2 has a validation, and no test
    advice = capsys.readouterr().out.split("with the final evaluation: ")[1].split()
    for _ in range(2):
        train_agon.main(advice)
        assert [line["step"] for line in lines(tmp_path / "metrics.jsonl") if "eval/pass@1" in line] == [
            0,
            stopped_in - 1,
        ]


def test_a_moved_project_resumes_and_exports(tiny, tmp_path):
    old, new = tmp_path / "old", tmp_path / "elsewhere/new"
    model = shutil.copytree(tiny, old / "models/tiny")
    (old / "sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(9)))
    train(train_agon, model, old / "runs/first", f"--data {old / 'sums.csv'} --steps 1")
    shutil.move(old, new)
    export.main([str(new / "runs/first"), "--adapter", "a", "--out", str(tmp_path / "merged")])
    resume(train_agon, new / "runs/first", "--steps", "2")

    renamed = (new / "sums.csv").rename(tmp_path / "renamed.csv")
    assert "--data" in refusal(train_agon, ["--resume", "--out", str(new / "runs/first")])
    resume(train_agon, new / "runs/first", "--steps", "3", "--data", str(renamed))
    assert lines(new / "runs/first/metrics.jsonl")[-1]["step"] == 3


def test_two_runs_started_in_one_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "20260101-000000")
    folders = [parse(train_agon.AgonFlags, []).out for _ in range(3)]
    assert len(set(folders)) == 3


def test_a_run_killed_twice_before_its_first_checkpoint_still_resumes(tiny, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def die(*_, **__):
        raise Killed

    for where in ("sparring.run.checkpoint.save_file", "train_marshal.evaluate"):  # the first leaves adapters behind
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(where, die)
            train(train_marshal, tiny, tmp_path, f"{QUICK} --resume")
    assert [line["step"] for line in train(train_marshal, tiny, tmp_path, f"{QUICK} --resume")] == [0, 1, 2, 2]


def test_adapters_that_a_fork_adds_and_drops_are_restored_on_their_own_models(tiny, tmp_path):
    def rivals():
        """On two models, each with one adapter."""
        policies = [replace(policy_for(tiny), adapter=name) for name in "ab"]
        for policy, other in zip(policies, "ba", strict=True):
            del policy.sampler.model.adapters[other]
        return list(map(learner_for, policies))

    first = rivals()
    for seed, name in enumerate(("pool9", "pool10")):
        first[1].model.add_adapter(name, seed, noise=0.1)
    checkpoint.save(tmp_path, first, checkpoint.Done())

    second = rivals()
    second[0].model.add_adapter("dropped")
    checkpoint.restore(tmp_path, second)
    assert [list(learner.model.adapters) for learner in second] == [["a"], ["b", "pool9", "pool10"]]
    torch.testing.assert_close(second[1].model.adapters, first[1].model.adapters, rtol=0, atol=0)
