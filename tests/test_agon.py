"""The duel, its rewards under each method, and the cascade."""

import re

import pytest

from problems import Problem, Split
from reply import Turn
from rival import METHODS, Duel, Method, prompt, reward, set_advantages, shown_draft, withhold
from sparring.measures.cascade import evaluate
from sparring.measures.duels import measure_duels, measure_groups
from tests.kit import chat_of, duel, policy_for, scripted
from verifier import Judge

END = "<|im_end|>"
PROBLEM = Problem("What is 3 + 4?", "7")
JUDGE = Judge([])


def four_duels():
    """Both right; rescued; spoiled by a cut-off challenge; both wrong, with the draft cut off."""
    pairs = [((1, 1), (1, 1)), ((0, 1), (1, 1)), ((1, 1), (0, 0)), ((0, 0), (0, 1))]
    turns = [
        [Turn((), correct=bool(right), well_formed=bool(formed)) for right, formed in pair]
        for pair in pairs
    ]
    for draft, _ in turns:
        draft.samples = [None]  # so every challenge is the shorter
    return [Duel(PROBLEM, 0, [draft, challenge]) for draft, challenge in turns]


def credit(group, method, **options):
    reward(group, method, **options)
    set_advantages(group, method)


def test_rewards_and_advantages_worked_on_paper():
    group = four_duels()
    credit(group, METHODS["agon"])
    assert [d.draft.reward for d in group] == [2.5, 0.5, 2.5, 0]  # mean 11/8, variance 83/64
    assert [d.challenge.reward for d in group] == [2.5, 3.5, 0, 0.5]  # mean 13/8, variance 131/64
    draft_advantages = [d.draft.advantage for d in group]
    assert draft_advantages == pytest.approx([x / 83**0.5 for x in (9, -7, 9, -11)])
    challenge_advantages = [d.challenge.advantage for d in group]
    assert challenge_advantages == pytest.approx([x / 131**0.5 for x in (7, 15, -13, -9)])
    assert measure_duels(group)["rescued"] == 0.5
    assert measure_duels(group)["spoiled"] == 0.5
    assert measure_duels(group[:1]).get("rescued") is None
    flat = four_duels()[:1] + four_duels()[2:3]
    credit(flat, METHODS["agon"])
    found = measure_groups([group, flat])
    assert found["flat_draft_groups"] == 0.5
    assert found["flat_challenge_groups"] == 0
    assert found["mixed_groups"] == 0.5


@pytest.mark.parametrize(
    "method, options, drafts, challenges",
    [
        ("agon", {"drafter_penalty": True}, [2.5, -0.5, 2.5, 0], [2.5, 3.5, 0, 0.5]),
        ("agon", {"tiebreak": 0.25}, [2.5, 0.5, 2.5, 0], [2.75, 3.5, 0, 0.5]),
        ("fixed-roles", {}, [2.5, 0.5, 2.5, 0], [2.5, 3.5, 0, 0.5]),
        ("cooperative", {}, [2.5, 0.5, 2.5, 0], [2.5, 2.5, 0, 0.5]),
        ("self-refine", {}, [2.5, 0.5, 2.5, 0], [2.5, 2.5, 0, 0.5]),
        ("margin", {}, [2.5, 0.5, 2.5, 0], [2.5, 3.5, -1, 0.5]),
    ],
)
def test_each_method_s_rewards(method, options, drafts, challenges):
    group = four_duels()
    credit(group, METHODS[method], **options)
    assert [d.draft.reward for d in group] == drafts
    assert [d.challenge.reward for d in group] == challenges


def test_without_exchange_the_group_shares_one_draft_to_beat():
    beaten = four_duels()[::-1]
    credit(beaten, METHODS["no-exchange"])
    unbeaten = four_duels()
    credit(unbeaten, METHODS["no-exchange"])
    assert [d.challenge.reward for d in beaten + unbeaten] == [0.5, 0, 3.5, 3.5, 2.5, 2.5, 0, 0.5]


def test_grpo_has_one_group_of_2n():
    group = four_duels()[1:2]
    credit(group, METHODS["grpo"])
    assert group[0].draft.advantage == -1
    assert group[0].challenge.advantage == 1


def test_a_choice_and_a_program_are_withheld_too():
    choice = Problem("Which?", "B", ("red", "deep blue"))
    draft = Turn(
        (), rationale="A is wrong. It is (B), so option B) deep blue.\n**Answer: B**", answer="B"
    )
    assert withhold(draft, choice) == "? is wrong. It is (?), so option ?) ?.\n**Answer: ?**"
    draft = Turn((), rationale="Sort it.\n```python\nprint(1)\n```\nOr:\n```python\nprint(")
    assert withhold(draft, Problem("Sort.", "", tests=(("", "1"),))) == "Sort it.\n?\nOr:\n?"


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
        (r"a = \1 (", r"\1 (", "a = ? ("),
    ],
)
def test_the_answer_is_withheld_and_the_working_kept(working, answer, shown):
    assert withhold(Turn((), rationale=working, answer=answer), PROBLEM) == shown


def test_with_qwen3_a_draft_cut_off_in_thought_still_has_working_to_read(tiny_qwen3):
    budgets = {"think": 6, "work": 30}
    drafter = scripted(
        tiny_qwen3, "a secret plan " * 9, r"Count on: 3 + 4 = 7, \boxed{7}" + END, **budgets
    )
    challenger = scripted(tiny_qwen3, "ok</think>", r"\boxed{7}" + END, **budgets)
    [[d]] = duel(drafter, challenger, JUDGE, 1, True, [(PROBLEM, 0)])
    read = challenger.chat.decode(d.challenge.prompt)
    assert "secret" in d.draft.thought
    assert not d.draft.well_formed
    assert "What is 3 + 4?" in read
    assert "Count on: 3 + 4 = ?" in read
    assert "secret" not in read
    assert "7" not in read
    assert measure_duels([d])["empty_drafts"] == 0


def test_a_real_sampler_cut_off_in_thought_hands_over_working(tiny_qwen3):
    policy = policy_for(tiny_qwen3, think=3, work=5, answer=2)
    [group] = duel(policy, policy, JUDGE, 3, True, [(PROBLEM, 0)])
    assert len({d.challenge.shown for d in group}) == 3
    for played in group:
        assert played.challenge.shown
        assert played.challenge.shown in policy.chat.decode(played.challenge.prompt)


def test_a_draft_that_is_only_its_answer_counts_as_empty(tiny):
    [[d]] = duel(
        *(scripted(tiny, r"\boxed{7}." + END, work=20) for _ in "ab"),
        JUDGE,
        1,
        True,
        [(PROBLEM, 0)],
    )
    assert measure_duels([d])["empty_drafts"] == 1


@pytest.mark.parametrize(
    "draft, kept",
    [("abcd", "abcd"), ("abcdefgh", "efgh"), ("a\ufffdb", "\ufffdb"), ("bcd w12", "w12")],
)
def test_a_long_draft_keeps_the_end_that_fits(tiny, draft, kept):
    chat = chat_of(tiny)
    shown = shown_draft(
        Duel(PROBLEM, 0, [Turn((), rationale=draft, answer="7")]), Method(), chat, 4
    )
    assert shown.strip() == kept
    without_draft = len(chat.prompt(prompt(PROBLEM, ""), False))
    assert len(chat.prompt(prompt(PROBLEM, kept), False)) <= without_draft + 4


def test_validation_picks_the_direction_and_the_test_reports_both(tiny):
    def rival(name, answers):
        return scripted(
            tiny, *(rf"{name}{i} \boxed{{{x}}}" + END for i, x in enumerate(answers)), work=30
        )

    # In order: validation a→b, b→a; the test's three problems a→b, b→a; the control, for b→a.
    a = rival("a", "07700000770")
    b = rival("b", "00777070")
    found, outcomes = evaluate(
        a, b, METHODS["agon"], JUDGE, Split([PROBLEM], [PROBLEM], [PROBLEM] * 3), 0, False, True
    )
    assert [(x["answer"], x["correct"], x["tokens"]) for x in outcomes] == [("0", False, 26)] * 3
    assert found["b_drafts"] == 1
    assert found["pass@1"] == 0
    assert found["a_then_b/pass@1"] == 1
    assert found["b_then_a/spoiled"] == 1
    assert found["a/pass@1"] == 1 / 3
    assert found["b/pass@1"] == 1 / 3
    assert found["a_then_b/rescued"] == 1
    assert found["error_overlap"] == 1 / 3
    assert found["chance_overlap"] == pytest.approx(1 / 2)
    assert found["pass@1_shuffled_drafts"] == 2 / 3
    read = [re.search(r"b\d", a.chat.decode(request.ids))[0] for request in a.sampler.requests[-6:]]
    assert read == ["b5", "b6", "b7", "b7", "b5", "b6"]
