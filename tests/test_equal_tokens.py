"""The ways in which a method that reads no drafts spends a cascade's tokens."""

import pytest

from problems import Problem, Split
from reply import Turn
from rival import METHODS, Duel
from sampler import Sample
from sparring.measures.cascade import evaluate
from sparring.measures.equal_tokens import likelier_of_two
from tests.kit import scripted
from verifier import Judge

PROBLEM = Problem("What is 3 + 4?", "7")
RIGHT, WRONG = r"\boxed{7}<|im_end|>", r"\boxed{0}<|im_end|>"
LONG_AND_RIGHT = "x" * 12 + RIGHT
CUT_OFF = ["x" * 12, "0}"]


def last_evaluation(tiny, texts, tests=1):
    """The texts are validation's two samples and the test's, and then the other ways on each."""
    policy = scripted(tiny, *texts, work=12)
    split = Split([PROBLEM], [PROBLEM], [PROBLEM] * tests)
    return evaluate(policy, policy, METHODS["grpo"], Judge([]), split, 0, False, True)


def test_validation_chooses_the_way_even_if_another_does_better_on_the_test(tiny):
    samples = [RIGHT, RIGHT, *CUT_OFF, WRONG, RIGHT, RIGHT]
    on_test = [LONG_AND_RIGHT, LONG_AND_RIGHT, RIGHT, RIGHT]
    found, rows = last_evaluation(tiny, [*samples, *on_test, WRONG, WRONG], tests=2)
    assert rows[0]["way"] == "two_samples"
    assert found["pass@1_equal_tokens"] == 0.5
    assert found["draft_pass@1"] == 0
    assert found["pass@1_two_samples"] == 0.5
    assert found["pass@1_twice_the_length"] == 1
    assert found["pass@1_cascade"] == 1


def test_grpo_may_read_its_own_draft_and_is_charged_for_both_replies(tiny):
    found, [row] = last_evaluation(tiny, [*[WRONG] * 4, WRONG, RIGHT, WRONG, RIGHT])
    assert row["way"] == "cascade"
    assert row["correct"]
    assert row["tokens"] == found["draft_tokens"] + found["challenge_tokens"]
    assert found["pass@1"] == 0


def test_the_untrained_model_has_the_same_ways_as_the_trained(tiny):
    policy = scripted(tiny, *[WRONG] * 4, *[LONG_AND_RIGHT, WRONG] * 2, work=12)
    split = Split([PROBLEM], [PROBLEM], [PROBLEM])
    _, [row] = evaluate(policy, policy, METHODS["grpo"], Judge([]), split, 0, True, False)
    assert row["way"] == "twice_the_length"
    assert row["correct"]


def turn(logprobs, well_formed=True):
    return Turn((), samples=[Sample(0, 0, x) for x in logprobs], well_formed=well_formed)


@pytest.mark.parametrize(
    "better, worse",
    [
        (turn([-1, -1, -1]), turn([-2])),  # by the mean, and not by the sum
        (turn([-5]), turn([-1], well_formed=False)),
    ],
)
def test_the_likelier_of_two_finished_replies_counts(better, worse):
    duels = [Duel(PROBLEM, 0, [better, worse]), Duel(PROBLEM, 0, [worse, better])]
    assert [duel.challenge for duel in likelier_of_two(duels)] == [better, better]
