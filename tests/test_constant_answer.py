"""The score of always giving the commonest answer, which every evaluation reports."""

import json

import train_agon
from problems import Problem, Split
from sparring.data.guessing import constant_answer
from sparring.measures.cascade import constant_score
from tests.trainers import train
from verifier import Judge


def test_the_constant_answer_is_the_training_set_s_and_is_scored_on_the_test():
    training = [Problem("?", answer) for answer in ("7", "7", "0.5", r"\dfrac{1}{2}", "1/2")]
    assert constant_answer(training) == ("0.5", 0.6)
    test = [Problem("?", answer) for answer in ("7", "7", "7", "1/2")]
    assert constant_score(Split(training, [], test), Judge([])) == 0.25
    assert constant_answer([Problem("?", "", tests=(("", "1"),))]) == (None, 0)


def test_every_evaluation_gives_the_constant_answer(tiny, tmp_path):
    (tmp_path / "p.jsonl").write_text(
        "".join(json.dumps({"question": f"Q{i}", "answer": 0}) + "\n" for i in range(9))
    )
    metrics = train(
        train_agon, tiny, tmp_path / "run", f"--data {tmp_path / 'p.jsonl'} --eval-every 1"
    )
    assert [line["eval/constant_answer"] for line in metrics if "logprob_gap" not in line] == [
        1,
        1,
        1,
    ]
