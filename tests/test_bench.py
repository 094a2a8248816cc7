"""The benchmarks still run. How fast is not a test's business."""

import json

import bench.sampler
from bench.gpu_check import agon_step


def last_line(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_sampler_benchmark(capsys):
    bench.sampler.main(
        ["--model", "tiny", "--device", "cpu", "--dtype", "float32", *["--prompts", "2", "--rounds", "1", "--json"]]
    )
    assert {"ratio", "groups/ratio", "share_of_limit"} <= last_line(capsys).keys()


def test_the_gpu_check_s_agon_step(capsys):
    agon_step("tiny", ["--device", "cpu", "--problems", "1", "--think-tokens", "4", "--work-tokens", "4"])
    assert last_line(capsys)["logprob_gap"] < 0.1
