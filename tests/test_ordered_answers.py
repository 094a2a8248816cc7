"""An answer that is not one mathematical value is text, and its order counts."""

import random
from string import ascii_lowercase, ascii_uppercase

import pytest

from verifier import same_answer

WORDS = ["pear", "lamp", "or", "and", "up", "to", "Go", "river", "sin", "one", "no", "cat"]
ITEMS = {
    "digits": lambda rng: str(rng.randint(0, 9)),
    "numbers": lambda rng: str(rng.randint(-999, 999)),
    "decimals": lambda rng: str(rng.randint(1, 99) / 10),
    "fractions": lambda rng: rf"\frac{{1}}{{{rng.randint(2, 30)}}}",
    "words": lambda rng: rng.choice(WORDS),
    "small letters": lambda rng: rng.choice(ascii_lowercase),
    "capitals": lambda rng: rng.choice(ascii_uppercase),
    "squares": lambda rng: rng.choice("abcdfgh") + str(rng.randint(1, 8)),
    "points": lambda rng: f"({rng.randint(0, 9)}, {rng.randint(0, 9)})",
}
SEPARATORS = [" ", ", ", ",", "; ", "\n", r"\ ", r" \\ ", " -> ", " → ", r" \to ", "|", " & "]
FRAMES = ["{}", "[{}]", "({})", r"\text{{{}}}", "{}."]
QUESTIONS = [
    None,
    "Reverse this list: {}",
    "Sort these: {}",
    "Here is a grid:\n{}\nSolve the puzzle.",
    "List all the items that you meet, given {}.",
    "What are the values of the array {} after one pass?",
]


@pytest.mark.parametrize("kind", ITEMS)
def test_no_shuffle_of_an_ordered_answer_is_paid(kind):
    rng = random.Random(kind)
    for separator in SEPARATORS * 6:
        items = [ITEMS[kind](rng) for _ in range(rng.choice([3, 4, 6, 45]))]
        shuffled = rng.sample(items, len(items))
        frame, question = rng.choice(FRAMES), rng.choice(QUESTIONS)
        gold, answer = (frame.format(separator.join(each)) for each in (items, shuffled))
        question = question and question.format(answer)
        assert same_answer(gold, gold, question)
        assert same_answer(gold, answer, question) == (items == shuffled), (gold, answer)


@pytest.mark.parametrize(
    "gold, paid, unpaid",
    [
        ("2 3 8 9", [r"2\ 3\ 8\ 9", r"\text{2  3 8 9}"], ["22", "432", "2389", "9 8 3 2"]),
        ("4 -3", [], ["1", "-3+4"]),
        ("2 1\n1 2", [r"2 1 \\ 1 2", "2 1 \n1 2\n"], ["1 2\n1 2", "2 1 1 2", "6"]),
        ("tac", [r"\text{Tac}"], ["cat", r"c \cdot a \cdot t"]),
        ("3a0", [], ["0", "0a3"]),
        ("1-4-3-2", [], ["1-2-3-4", "-8"]),
        ("A - C - B", ["A-C-B"], ["A - B - C"]),
        ("1:2:3", [], ["1:3:2", "1/6"]),
        ("(12)(23)", [], ["(23)(12)", "276"]),
        ("you go or I stay", [], ["I stay or you go"]),
        ("c, a, b", [], [r"\{a, b, c\}", r"a \text{ or } b \text{ or } c"]),
    ],
)
def test_a_sequence_is_neither_a_sum_nor_a_set(gold, paid, unpaid):
    assert [answer for answer in paid + unpaid if same_answer(gold, answer, "What is it?")] == paid


@pytest.mark.parametrize(
    "gold, answer, question",
    [
        ("1, 2, 0, 0", "0, 1, 0, 2", "What is 0, 1, 0, 2 after moving the zeros to the end?"),
        ("2, 1, 3", "3, 1, 2", "Write all numbers of [3, 1, 2] in reverse."),
        ("2, 3, 5", "5, 3, 2", "List the prime factors of 30 (ascending)."),
        ("2, 3, 5", "5, 3, 2", "List the prime factors of 30 in numerical order."),
        ("3, 1", "1, 3", "Find the largest, then the smallest, of the roots of x^2-4x+3."),
        ("011", "11", "Reverse the bits of 110."),
        ("11", "011", "Remove leading zeros from 011."),
        ("aB", "Ab", "Swap the case of Ab."),
    ],
)
def test_a_question_can_make_order_or_spelling_count(gold, answer, question):
    assert same_answer(gold, gold, question)
    assert not same_answer(gold, answer, question)
    assert same_answer(gold, answer, "Find all solutions.")


@pytest.mark.parametrize(
    "gold, answer, question",
    [
        ("1, 2, 4", "4, 2, 1", "Find all common divisors of 12, 20, 28."),
        ("1, 2, 3", "3, 1, 2", "Of 1, 2, 3, 4, find the roots."),
        ("18, 29", "29, 18", "Its digits are reversed. Find all possible values of the number."),
        ("025", "25", "How many binary strings of length 25 have exactly one 1?"),
        ("Red", "red", "Tom has a red string and a blue string. Which string is longer?"),
    ],
)
def test_a_story_s_lists_and_strings_change_no_verdict(gold, answer, question):
    assert same_answer(gold, answer, question)
