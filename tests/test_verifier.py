"""Finding an answer, and judging it."""

import json
import random
from fractions import Fraction

import pytest

import verifier
from problems import Problem
from sparring.grading import algebra
from sparring.grading.forms import CHOICE, boxed_answer, last_program
from tests.kit import lines
from verifier import Judge, same_answer

EQUAL = r"""
025 | 25
0.5 | {\frac{1}{2}}
-1/2 | -\frac12
3 | $3.$
10{,}000 | 10000
18 | \$18.00
5 | x = 5
90^\circ | 90
12 | 12 \text{ cm}^2
1\frac{4}{5} | 1.8
1200000 | 1.2 \times 10^{6}
(1, x) | \left(1,x\right)
\text{Evelyn} | evelyn
Yes | \text{yes}
x + 1 | 1 + x
\frac{\sqrt{2}}{2} | \frac{1}{\sqrt2}
2^{10} | 1024
\dfrac{\pi}{4} | 0.25\pi
\frac{x}{2} | 0.5x
\{1, 2\} | \{2, 1\}
1, 2 | 1 \text{ and } 2
(x+1)^2 | x^2 + 2x + 1
f(x) = x | x
6 - 5i | -5i + 6
(0, \infty) | (0, +\infty)
\mathbb{Z}/2\mathbb{Z} | \mathbb{Z} / 2 \mathbb{Z}
\begin{pmatrix} 1/2 \\ 3 \end{pmatrix} | \begin{pmatrix} 0.5 \\ 3 \end{pmatrix}
"""
UNEQUAL = r"""
2^{-99} | 2^{-98}
2^{-9999} | 2^{-9998}
\frac{1}{2^{99}} | \frac{1}{2^{98}}
2^{-99} x | 2^{-98} x
(1, 2^{-99}) | (1, 2^{-98})
0.0000001 | 0.0000002
0.0000001x | 0.0000002x
\frac{1}{3} | 0.333333
\pi | 3.141593
7 | 6, 7
\sqrt{7} | 6, \sqrt{7}
1, 2, 3 | 3
1, 2 | 2, 1
e | E
f'(x) - f(x) | f(x) - f'(x)
7 | 6 \text{ or } 7
\sqrt{7} | 6 \text{ or } \sqrt{7}
\sqrt{7} | \pm\sqrt{7}
\sqrt{7} | 5 = 6 = \sqrt{7}
7 | 7 \text{ or more}
7 | 7 \text{ million}
7 | 3 + 4
7 | -7
x = 3 | y = 3
2 | 2t
\sqrt{2} | \sqrt{2} t
R - r | r - R
no | on
1200 | 1, 200
12 | 1,2
100 | 0,100
0 | 0/0
(1, 2) | (2, 1)
[0, 1) | [0, 1]
x > 1 | x \ge 1
\infty | -\infty
\mathbb{Z} | \mathbb{Q}
\mathbb{Z}_2 | \mathbb{Z}_3
\aleph_0 | \aleph_1
\frac{1 | \frac{1
? | ?
$ | $
"""


@pytest.mark.parametrize("line", EQUAL.strip().splitlines())
def test_two_spellings_of_one_answer_are_the_same(line):
    assert same_answer(*line.split(" | "))


@pytest.mark.parametrize("line", UNEQUAL.strip().splitlines())
def test_different_answers_are_not_the_same(line):
    assert not same_answer(*line.split(" | "))


def test_an_integral_is_no_answer_however_soon_it_is_solved():
    assert not same_answer(r"\frac{\pi}{2}", r"\int_0^{\pi} \sin^2 x \, dx", "Find the area.")


def test_nothing_matches_nothing():
    assert not same_answer("", "")
    assert not same_answer("7", None)


def test_seeded_fractions_agree_exactly_when_their_values_do():
    rng = random.Random(0)
    spellings = ("{}/{}", r"\frac{{{}}}{{{}}}", r"$\dfrac{{{}}}{{{}}}$", "x = {} / {}")
    for _ in range(500):
        a, b = ((rng.randint(-4, 4), rng.randint(1, 4)) for _ in "ab")
        texts = (rng.choice(spellings).format(*pair) for pair in (a, b))
        assert same_answer(*texts) == (Fraction(*a) == Fraction(*b))


@pytest.mark.parametrize("answer", ["9^{9^{9^{9}}}", "1e999999999", "9" * 5000, "{" * 10_000])
def test_against_a_number_a_monster_is_never_worked_out(answer, monkeypatch):
    monkeypatch.setattr(
        verifier, "same_formula", lambda *_: pytest.fail("it was sent to math-verify")
    )
    assert not same_answer("1", answer)


def test_against_a_formula_the_checker_is_killed_and_the_next_answer_judged():
    first = algebra.worker()
    for answer in ("1e999999999", "9" * 5000, "{" * 10_000, "9^{9^{9^{9}}} x"):
        assert not same_answer("x + 2", answer)
    assert first.returncode is not None
    assert same_answer("x + 2", "2 + x")


def test_an_answer_is_never_run_as_code(tmp_path):
    attack = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for answer in (attack, rf"\text{{{attack}}} + 1", rf"\frac{{{attack}}}{{2}}"):
        assert not same_answer("x + 1", answer)
    assert not list(tmp_path.iterdir())


def test_boxing_the_question_earns_nothing():
    problem = Problem("Expand $(x + 1)^2$.", "x^2 + 2x + 1")
    assert Judge([])([problem] * 2, ["(x+1)^2", "1 + 2x + x^2"]) == [False, True]


def test_the_answer_is_found_in_a_reply():
    texts = [
        r"\boxed{} \boxed{{2}}",
        r"\boxed{1} \boxed{2}",
        r"\boxed{1} \boxed{2",
        "none}",
        r"\boxed{" + "{" * 10_000,
    ]
    assert list(map(boxed_answer, texts)) == ["{2}", None, None, None, None]
    texts = [
        "**Answer:** (C) 5",
        r"\boxed{\text{B}}",
        "Answer: A or B",
        "Answer: A/B",
        "Answer: A, B",
        "B it is",
    ]
    assert list(map(CHOICE.find, texts)) == ["C", "B", None, None, None, None]
    texts = [
        "```py\na\n```\n```python\nb\n```\n```\nout\n```",
        "```\na\n```",
        "```cpp\na\n```",
        "```python\na",
    ]
    assert list(map(last_program, texts)) == ["b\n", "a\n", None, None]


@pytest.mark.parametrize(
    "reply",
    [
        "1. Plan.\n2. Code:\n   ```python\n   if a:\n       b()\n   ```\n",
        "- Code:\n\t```py\n\tif a:\n\t    b()\n\t```",
        "```c++\nb();\n```\nOr:\n```python\nif a:\n    b()\n```",
        "```shell-session\n$ run\n```\n```python3 title='x'\nif a:\n    b()\n```\n```c#\nb();\n```",
        "Call ```b()``` so:\n```python\nif a:\n    b()\n```",
        "````python\nif a:\n    b()\n````",
    ],
)
def test_a_program_is_found_in_ordinary_markdown(reply):
    assert last_program(reply) == "if a:\n    b()\n"


def test_agreement_with_the_qwen_maths_grader(public_data):
    rows = lines(public_data / "verdicts/math_replies.jsonl")
    differing = [
        row
        for row in rows
        if same_answer(row["gold"], boxed_answer(row["reply"])) != row["correct"]
    ]
    assert len(differing) <= 1
    # The one that we accept and it does not is right: it stumbled on the thousands separator.
    accepted = {
        (row["gold"], boxed_answer(row["reply"])) for row in differing if not row["correct"]
    }
    assert accepted == {("10{,}000", "10000")}, json.dumps(sorted(accepted))
