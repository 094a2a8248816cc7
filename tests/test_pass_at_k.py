"""Several samples for each problem: pass@k and majority votes."""

import shutil
from itertools import combinations
from statistics import fmean

import pytest

from evaluation import reasoning
from evaluation.sampling import by_samples, pass_at
from tests.kit import edit_config, lines
from tests.trainers import last_json, problems_file, refusal

pytestmark = pytest.mark.usefixtures("lenient_judge")


def test_pass_at_k_is_the_mean_over_every_choice_of_k():
    cases = [(n, c, k) for n in range(1, 7) for c in range(n + 1) for k in range(1, n + 1)]
    for n, c, k in cases:
        expected = fmean(map(any, combinations([1] * c + [0] * (n - c), k)))
        assert pass_at(k, n, c) == pytest.approx(expected)


def test_votes_worked_on_paper():
    answers = [["0.5", "3", r"\frac12", None], ["3", "3", "3", "1/2"]]
    records = [
        {
            "index": index,
            "answer": x,
            "correct": x not in ("3", None),
            "messages": [{"tokens": 5}, {"tokens": 2}],
        }
        for index, row in enumerate(answers)
        for x in row
    ]
    found = by_samples("t", records)
    assert [found[f"t/majority@{k}"] for k in (1, 2, 4)] == [3 / 8, (0.5 + 1 + 0 + 0.5) / 4, 0.5]
    assert found["t/pass@4"] == 1
    assert found["t/tokens@4"] == 28


def test_more_samples_reuse_the_first_and_a_changed_model_is_not_taken_for_the_old(
    tiny, tmp_path, capsys
):
    model = shutil.copytree(tiny, tmp_path / "model")
    data = problems_file(tmp_path / "p.csv", range(2))
    budgets = "--work-tokens 3 --answer-tokens 2"
    argv = f"--model {model} --data {data} {budgets} --out {tmp_path}/out --json".split()
    reasoning.main(argv)
    reasoning.main([*argv, "--samples", "3"])
    assert {"single/p/pass@3", "single/p/majority@2"} < set(last_json(capsys))
    records = lines(tmp_path / "out/transcripts.jsonl")
    assert len(records) == len({record["messages"][0]["text"] for record in records}) == 6
    edit_config(model, rope_theta=500)
    assert "other weights or --dtype of" in refusal(reasoning, argv)
