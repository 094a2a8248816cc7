"""The benchmarks still run. How fast is not a test's business."""

import json

import pytest

import bench.sampler
from bench import gpu_check
from bench.gpu_check import agon_start, agon_step
from tests.trainers import write_quiz


def last_line(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_sampler_benchmark_runs(capsys):
    bench.sampler.main(
        [
            "--model",
            "tiny",
            "--device",
            "cpu",
            "--dtype",
            "float32",
            *["--prompts", "2", "--rounds", "1", "--json"],
        ]
    )
    assert {"ratio", "groups/ratio", "share_of_limit"} <= last_line(capsys).keys()


@pytest.mark.parametrize("peer", ["transformers", "whole"])
def test_the_sampler_benchmark_answers_a_file_s_questions(tiny, tmp_path, capsys, peer):
    sizes = "--rows 2 --longest 40 --rounds 1 --device cpu --dtype float32 --without speculation"
    data = write_quiz(tmp_path / "quiz.jsonl")
    bench.sampler.main(f"--model {tiny} --data {data} --peer {peer} {sizes} --json".split())
    found = last_line(capsys)
    assert found["groups/tokens"] / 2 <= found["groups/passes"] <= 40
    assert found["challenges/ratio"] > 0


def test_the_gpu_check_s_agon_step_runs(capsys):
    agon_step(
        "tiny", ["--device", "cpu", "--problems", "1", "--think-tokens", "4", "--work-tokens", "4"]
    )
    assert last_line(capsys)["logprob_gap"] < 0.1


def test_the_gpu_check_s_evaluation_and_step_run(capsys):
    sizes = (
        "--problems 1 --work-tokens 4 --answer-tokens 2 --eval-problems 2 --validation-problems 2"
    )
    agon_start("tiny", ["--device", "cpu", *sizes.split()])
    found = last_line(capsys)
    assert found["logprob_gap"] < 0.1
    assert found["evaluation_seconds"] > 0


def test_the_gpu_check_goes_on_past_a_failure_and_logs_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "LOG", tmp_path / "log")
    checks = {
        "a": ("-c 1/0", 30),
        "b": ("-c 'print(42); import time; time.sleep(60)'", 2),
        "c": ("-c 1", 30),
    }
    assert not gpu_check.run_checks(checks, 100)
    log = (tmp_path / "log").read_text()
    assert "\n42\n" in log
    assert log.split()[-7:] == ["a", "FAILED", "b", "TOO", "SLOW", "c", "ok"]
