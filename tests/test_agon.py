"""The duel, its rewards, and its problems."""

import json
import re

import pytest

from errors import UserError
from evaluation.cascade import evaluate
from problems import Problem, arithmetic, batch_for_step, load_problems, split
from reply import Turn
from rival import Duel, duel, measure, prompt, reward, shorten, withhold
from tests.kit import chat_of, policy_for, scripted
from verifier import boxed_answer, same_answer

END = "<|im_end|>"
PROBLEM = Problem("What is 3 + 4?", "7")


def four_duels():
    """(draft, challenge): both right; rescued; spoiled by a cut-off reply; both wrong, the draft cut off."""
    pairs = [
        (("7", True), ("7", True)),
        (("8", True), ("7", True)),
        (("7", True), ("8", False)),
        ((None, False), ("8", True)),
    ]
    turns = [[Turn((), answer=answer, well_formed=formed) for answer, formed in pair] for pair in pairs]
    return [Duel(PROBLEM, draft, "", challenge) for draft, challenge in turns]


def test_rewards_and_advantages_worked_on_paper():
    reward(group := four_duels())
    assert [d.draft.reward for d in group] == [2.5, 0.5, 2.5, 0]  # mean 11/8, variance 83/64
    assert [d.challenge.reward for d in group] == [2.5, 3.5, 0, 0.5]  # mean 13/8, variance 131/64
    assert [d.draft.advantage for d in group] == pytest.approx([x / 83**0.5 for x in (9, -7, 9, -11)])
    assert [d.challenge.advantage for d in group] == pytest.approx([x / 131**0.5 for x in (7, 15, -13, -9)])


def test_the_drafter_penalty_takes_the_bonus_that_the_challenger_wins():
    reward(group := four_duels(), drafter_penalty=True)
    assert [d.draft.reward for d in group] == [2.5, -0.5, 2.5, 0]
    assert [d.challenge.reward for d in group] == [2.5, 3.5, 0, 0.5]


@pytest.mark.parametrize(
    "working, answer, shown",
    [
        (r"So \boxed{\frac{1}{2}} it is.", r"\frac{1}{2}", "So ? it is."),
        (r"\boxed{3} or \boxed {4}", "4", "? or ?"),
        (r"Then \boxed{12", None, "Then ?"),
        ("2 + 2 = 4, and 4 - 2 = 2.", "2", "2 + 2 = 4, and 4 - 2 = ?."),
        ("x = 2 + 0, y = 25, z = 2.5", "2", "x = 2 + 0, y = 25, z = 2.5"),
        ("The answer is $2$.\n\n$$\n2\n$$", "2", "The answer is $?$.\n\n$$\n?\n$$"),
        ("45", "45", "?"),
        (r"a = \1 (", r"\1 (", "a = ?"),
    ],
)
def test_the_answer_is_withheld_and_the_working_kept(working, answer, shown):
    assert withhold(working, answer) == shown


def test_with_qwen3_a_draft_cut_off_in_thought_still_has_working_to_read(tiny_qwen3):
    budgets = {"think": 6, "work": 30}
    drafter = scripted(tiny_qwen3, "a secret plan " * 9, r"Count on: 3 + 4 = 7, \boxed{7}" + END, **budgets)
    challenger = scripted(tiny_qwen3, "ok</think>", r"\boxed{7}" + END, **budgets)
    [[d]] = duel([(PROBLEM, 0)], drafter, challenger, size=1)
    read = challenger.chat.decode(d.challenge.prompt)
    assert "secret" in d.draft.thought and not d.draft.well_formed
    assert "What is 3 + 4?" in read and "Count on: 3 + 4 = ?" in read
    assert "secret" not in read and "7" not in read
    assert measure([d])["empty_drafts"] == 0


def test_a_real_sampler_cut_off_in_thought_hands_over_working(tiny_qwen3):
    policy = policy_for(tiny_qwen3, think=3, work=5, answer=2)
    [group] = duel([(PROBLEM, 0)], policy, policy, size=3)
    assert len({d.shown for d in group}) == 3
    assert all(d.shown and d.shown in policy.chat.decode(d.challenge.prompt) for d in group)


def test_a_draft_that_is_only_its_answer_counts_as_empty(tiny):
    [[d]] = duel([(PROBLEM, 0)], *(scripted(tiny, r"\boxed{7}." + END, work=20) for _ in "ab"), size=1)
    assert measure([d])["empty_drafts"] == 1


@pytest.mark.parametrize(
    "draft, kept", [("abcd", "abcd"), ("abcdefgh", "efgh"), ("a\ufffdb", "\ufffdb"), ("bcd w12", "w12")]
)
def test_a_long_draft_keeps_the_end_that_fits(tiny, draft, kept):
    chat = chat_of(tiny)
    assert shorten(draft, PROBLEM, chat, 4).strip() == kept
    assert len(chat.prompt(prompt(PROBLEM, kept), False)) <= len(chat.prompt(prompt(PROBLEM, ""), False)) + 4


def test_the_cascade_scores_the_challenger_and_the_control_swaps_drafts(tiny):
    problems = [PROBLEM, Problem("What is 1 + 1?", "2")]
    drafter = scripted(tiny, r"first \boxed{0}" + END, r"second \boxed{0}" + END, work=30)
    challenger = scripted(tiny, *(rf"\boxed{{{answer}}}" + END for answer in "7270"), work=30)
    metrics = evaluate(drafter, challenger, problems, seed=0, control=True)
    assert (metrics["draft_pass@1"], metrics["pass@1"], metrics["pass@1_shuffled_drafts"]) == (0, 1, 0.5)
    read = [re.search("first|second", challenger.chat.decode(r.ids))[0] for r in challenger.sampler.requests]
    assert read == ["first", "second", "second", "first"]


@pytest.mark.parametrize("difficulty", [1, 2, 6])
def test_arithmetic_is_right_and_its_split_disjoint(difficulty):
    training, held_out = split(arithmetic(difficulty), 200)
    assert (len(training), len(held_out)) == (2800, 200)
    terms = [sorted(map(int, re.findall(r"[+-]?\d+", p.question.replace(" ", "")))) for p in training + held_out]
    assert [str(sum(row)) for row in terms] == [p.answer for p in training + held_out]
    assert {len(row) for row in terms} == {difficulty + 1}
    assert not set(map(tuple, terms[:2800])) & set(map(tuple, terms[2800:]))


def test_a_repeated_question_is_never_on_both_sides():
    training, held_out = split([Problem(str(i % 5), "0") for i in range(20)], 2)
    assert len(training) == 12 and not set(training) & set(held_out)
    with pytest.raises(UserError, match="--eval-problems"):
        split(held_out, 2)


def test_each_pass_sees_every_problem_once():
    problems = arithmetic(1)[:10]
    seen = [p for step in range(1, 6) for p in batch_for_step(problems, 4, step, seed=3)]
    assert set(seen[:10]) == set(seen[10:]) == set(problems) and seen[:10] != seen[10:]


def test_json_lines(tmp_path):
    rows = [{"question": "a\u2028b", "answer": 1.50}, {"question": "c", "answer": "so\n#### 1,200"}]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "p.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert load_problems(tmp_path / "p.jsonl") == [Problem("a\u2028b", "1.5"), Problem("c", "1,200")]


@pytest.mark.parametrize("line", ["{oops", "[1]", '{"question": "q"}', '{"question": " ", "answer": 1}'])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "p.jsonl").write_text('{"question": "q", "answer": 1}\n' + line)
    with pytest.raises(UserError, match="p.jsonl, line 2"):
        load_problems(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    "gold, answer", [("025", "25"), ("-1/2", r"-\frac{1}{2}"), ("3", " $3.$"), ("(1, x)", r"\left(1,x\right)")]
)
def test_equal_answers(gold, answer):
    assert same_answer(gold, answer)


@pytest.mark.parametrize(
    "gold, answer",
    [
        ("7", "3 + 4"),
        ("7", "6, 7"),
        ("7", "-7"),
        ("1200", "1, 200"),
        ("12", "1,2"),
        ("0", "0/0"),
        ("", ""),
        ("7", None),
        ("1", "9" * 5000),
        ("1", "1e999999999"),
    ],
)
def test_unequal_answers(gold, answer):
    assert not same_answer(gold, answer)


def test_the_last_closed_box_is_the_answer():
    texts = [r"\boxed{1} \boxed{{2}}", r"\boxed{1} \boxed{2", r"\boxed{ }", "none}", r"\boxed{" + "{" * 10_000]
    assert list(map(boxed_answer, texts)) == ["{2}", None, None, None, None]
