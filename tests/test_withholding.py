"""A challenger sees the working of a draft and never its answer."""

import random
from fractions import Fraction

import pytest

from bench import leakage
from problems import Problem
from reply import Turn
from rival import withhold

PROBLEM = Problem("What is the limit?", "0")


@pytest.mark.parametrize(
    "working, answer, shown",
    [
        (
            r"Its share is $\tfrac{5}{ 8}$, or 5/8, or 0.625.",
            r"\frac{5}{8}",
            "Its share is $?$, or ?, or ?.",
        ),
        (
            r"That leaves 30 - 6 pens, so 24 pens at $24^\circ$.",
            "24",
            r"That leaves 30 - 6 pens, so ? pens at $?^\circ$.",
        ),
        (r"It costs \$3,500.00, which is 3{,}500.", "3500", r"It costs \$?, which is ?."),
        ("Of 240 or 2.4 we get 24.", r"24 \text{ cm}", "Of 240 or 2.4 we get ?."),
        ("So seven are left.", "7", "So ? are left."),
        ("3. Cube it: $x^3 + y^{3}$ has 3 roots.", "3", "3. Cube it: $x^3 + y^{3}$ has ? roots."),
        (
            r"Take $\prod_{j=1}^n (j + 1)$. It gives $L = 1$. Done.",
            "1",
            r"Take $\prod_{j=1}^n (j + 1)$. It gives $L = ?$. Done.",
        ),
        (
            r"Set $g(t) = 0$, so $t^2 - 4 = 0$. As $t \to 0$ it is 0.",
            "0",
            r"Set $g(t) = 0$, so $t^2 - 4 = 0$. As $t \to 0$ it is ?.",
        ),
        (r"We get $2 \sqrt {3}$ and $y=2\sqrt3$.", r"y = 2\sqrt{3}", "We get $?$ and $y=?$."),
        (
            "Then x = 3. Next y = -4. The point is (3,-4).",
            "(3, -4)",
            "Then x = ?. Next y = ?. The point is (?).",
        ),
        (
            "Solving gives x = 0. That is all we need.",
            "0",
            "Solving gives x = ?. That is all we need.",
        ),
        (
            r"Setting $f(x) = 0$ as $n \to \infty$ leaves 0.",
            "0",
            r"Setting $f(x) = 0$ as $n \to \infty$ leaves ?.",
        ),
        (
            r"As $n \to \infty$ the sum is $\infty$.",
            r"\infty",
            r"As $n \to \infty$ the sum is $?$.",
        ),
        ("It is 2√3, or 2*sqrt(3), and not 12√3.", r"2\sqrt{3}", "It is ?, or ?, and not 12√3."),
        (
            r"So π/2, that is $\dfrac{\pi}{2}$, and x²+1 is left.",
            r"\frac{\pi}{2}",
            "So ?, that is $?$, and x²+1 is left.",
        ),
        ("We get x² + 1 then.", "x^2+1", "We get ? then."),
        ("Forty-two, and not forty or forty-three.", "42", "?, and not forty or forty-three."),
        ("That is one hundred and five in all.", "105", "That is ? in all."),
        ("So ¾ is left, or three quarters.", "0.75", "So ? is left, or ?."),
        (
            "Not (a), as f(a) is 3. It is (b). We are done.",
            "B",
            "Not (?), as f(a) is 3. It is (?). We are done.",
        ),
        ("That makes it tuesday.", r"\text{Tuesday}", "That makes it ?."),
        (
            r"So $\frac{9}{24} = \frac{3}{8}$, 6/16, 0.38 or 37.5%.",
            "3/8",
            "So $? = ?$, ?, ? or ?%.",
        ),
        (r"Not 0.3, 0.4, 0.36 or 3.75%, but 0.37.", "3/8", "Not 0.3, 0.4, 0.36 or 3.75%, but ?."),
        (r"A share of $\frac{1}{4} = 0.25$, not 2.5.", r"25\%", "A share of $? = ?$, not 2.5."),
        (r"It is 25/7 = 3.5714, not 3.6 or 3.55.", "3.57", "It is ? = ?, not ? or 3.55."),
        (r"So $\sqrt{49} = \frac{14}{2}$ and 14/2 = 10 - 3.", "7", "So $? = ?$ and 14/2 = 10 - 3."),
        (
            r"$d = \sqrt{36 + 9} = \sqrt{45} \approx 6.71$, not $\sqrt{46}$.",
            r"3\sqrt{5}",
            r"$d = \sqrt{36 + 9} = ? \approx ?$, not $\sqrt{46}$.",
        ),
        (
            r"It is $\frac{2n + 2}{4}$, not $\frac{n + 2}{2}$.",
            r"\frac{n+1}{2}",
            r"It is $?$, not $\frac{n + 2}{2}$.",
        ),
        (
            "Take 8 rows of 7.\n\n**Answer:** 56 seats",
            None,
            "Take 8 rows of 7.\n\n**Answer:** ? seats",
        ),
        ("Take 8 rows of 7. The answer is 56.", "15", "Take 8 rows of 7. The answer is ?."),
        ("Take 8 rows of 7.\n#### 56", None, "Take 8 rows of 7.\n#### ?"),
        (
            "#### 8 rows of 7\nWe get 56 seats in all.",
            None,
            "#### 8 rows of 7\nWe get ? seats in all.",
        ),
        ("The answer is:\n\\[\n3\\sqrt{5}\n\\]", None, "The answer is:\n\\[\n?\n\\]"),
        (r"So $t = \frac{25}{7}$, or 3.57.", r"\frac{25}{7} \approx 3.57", "So $t = ?$, or ?."),
        ("We get 12 - 7 = 5. Good.", r"5 \text{ more pears}", "We get 12 - 7 = ?. Good."),
        ("It is 3 + 4 = 7 long.", "7 m", "It is 3 + 4 = ? long."),
        (r"So $A = 12\pi \approx 37.70$.", r"12\pi \text{ cm}^2", r"So $A = ? \approx ?$."),
        (
            "So x = 3. Also x = -5. Check 9.",
            r"x = 3 \text{ or } x = -5",
            "So x = ?. Also x = ?. Check 9.",
        ),
        (r"So $-2 \le x \le 7$, not $x < 8$.", "[-2, 7]", "So $?$, not $x < 8$."),
        (r"The set is $(5, \infty)$.", "x > 5", "The set is $?$."),
        ("We get $2^{10} = 1024$, not 1025.", "2^{10}", "We get $? = ?$, not 1025."),
        ("The share is 0.25, so 25%.", "25", "The share is ?, so ?%."),
        (r"It is 1.5 million, or $1.5 \times 10^6$.", "1500000", "It is ?, or $?$."),
        (
            "So he has 2 more.\n### Final Answer\nIt is:",
            "2",
            "So he has ? more.\n### Final Answer\nIt is:",
        ),
        (
            "We get 30 + 24 = 54.\n\nI hope this helps!",
            None,
            "We get 30 + 24 = ?.\n\nI hope this helps!",
        ),
        ("Answer: She buys 3 packs of 16. So 48.", "48", "Answer: She buys 3 packs of 16. So ?."),
        ("About 0.5 of it.", r"7.9 \times 10^{374}", "About 0.5 of it."),
        (r"It is $\frac{200}{9} \approx 22.22\%$.", "22.22", r"It is $? \approx ?\%$."),
        (
            "So he has 2 bags.\n\nIt is \\(\\boxed{2}\\).",
            "2",
            "So he has ? bags.\n\nIt is \\(?\\).",
        ),
        (
            "So he has 2 bags.\n\n### Step 4: The end",
            "2",
            "So he has ? bags.\n\n### Step 4: The end",
        ),
        (
            "\\[ 12 * 11 = 132 \\]\nSo with 9 doors it is",
            None,
            "\\[ 12 * 11 = ? \\]\nSo with ? doors it is",
        ),
        (
            "There is no such map, so it is **false**. No.",
            "No",
            "There is no such map, so it is **?**. ?.",
        ),
        ("3 8 14 16", None, "3 8 14 ?"),
        (r"Either 31: \boxed{31}, or 47: \boxed{47}", None, "Either ?: ?, or ?: ?"),
    ],
)
def test_the_answer_goes_in_any_spelling_and_the_working_stays(working, answer, shown):
    assert withhold(Turn((), rationale=working, answer=answer), PROBLEM) == shown


@pytest.mark.parametrize("answer", ["C", "12", r"\textbf{(C)}\ 12", "12 (C)"])
def test_an_option_in_the_question_is_hidden_by_its_letter_and_its_value(answer):
    problem = Problem("How many?\n(A) 6\n(B) 8\n(C) 12", "C")
    draft = Turn((), rationale="We get 3 * 4 = 12 ways. This matches (C).", answer=answer)
    assert withhold(draft, problem) == "We get 3 * 4 = ? ways. This matches (?)."


def test_a_number_of_the_question_is_not_taken_for_an_unboxed_answer():
    draft = Turn((), rationale="So she has 54 pears after 3 days.")
    shown = withhold(draft, Problem("How many after 3 days?", "54"))
    assert shown == "So she has ? pears after 3 days."


def test_no_gap_is_left_in_the_question_s_own_words():
    problem = Problem("Ana has 16 red jars. How many has Bo?", "16")
    working = "Think of 16 red jars. Bo's are 8 + 8 = 16 red jars. So Bo has 16 red jars."
    shown = "Think of 16 red jars. Bo's are 8 + 8 = ? red jars. So Bo has ? red jars."
    assert withhold(Turn((), rationale=working, answer="16"), problem) == shown


@pytest.mark.parametrize(
    "program",
    [
        "    n = int(input())\n    if n:\n        print(n * 2)",
        "import sys\nfor line in sys.stdin:\n  total += 1\nelse:\n  print(total)",
        "~~~\nprint(2)\n~~~",
        "`print(2 * int(input()))`",
        "print(2 * int(input()))",
    ],
)
def test_a_program_is_hidden_however_it_is_set_out(program):
    last_line = program.splitlines()[-1].strip("~ ")
    draft = Turn((), rationale=f"Plan: read `n`, in O(1).\n{program}\nThen we use {last_line} it.")
    shown = withhold(draft, Problem("Double it.", "", tests=(("1", "2"),)))
    assert shown.replace("\n  ?", "").startswith("Plan: read `n`, in O(1).\n?\nThen we use")
    assert "print" not in shown


def test_a_value_that_the_question_gives_stays_where_it_is_used():
    draft = Turn(
        (), rationale="Her 12 hens lay 12 * 3 = 36 eggs. A third of 36 is 12.", answer="12"
    )
    shown = withhold(draft, Problem("She has 12 hens.", "12"))
    assert shown == "Her 12 hens lay 12 * 3 = 36 eggs. A third of 36 is ?."


def test_seeded_values_are_hidden_and_their_neighbours_are_not():
    rng = random.Random(0)
    for _ in range(300):
        n = rng.randrange(3, 10**6)
        part = Fraction(rng.randrange(1, 97), 97)
        forms = [
            (str(n), spelling, str(10 * n + 1))
            for spelling in (f"{n:,}", f"{n}.0", f"{n:,}".replace(",", "{,}"))
        ]
        forms.append((str(part), rf"\dfrac{{{part.numerator}}}{{97}}", f"{part.numerator}/971"))
        answer, spelling, other = rng.choice(forms)
        frame = rng.choice(
            [
                "From {1} we reach {0} in all.",
                "**{0}** beats {1}",
                "{1} and so ${0}$.\n\nThat is all.",
            ]
        )
        draft = Turn((), rationale=frame.format(spelling, other), answer=answer)
        assert withhold(draft, PROBLEM) == frame.format("?", other)


@pytest.mark.parametrize("file", ["problems/gsm8k_test.jsonl", "verdicts/math_replies.jsonl"])
def test_at_most_one_real_draft_in_100_gives_its_answer_away(public_data, file, monkeypatch):
    monkeypatch.setattr(
        leakage, "works_out_to", lambda *_: False
    )  # slow, and no part of what counts as a leak
    drafts = leakage.drafts_in(public_data / file)
    as_written = leakage.measure(drafts, hide=False)
    shown = leakage.measure(drafts)
    assert as_written["leaks"] > 0.95 * len(drafts)
    assert shown["leaks"] <= 0.01 * len(drafts)
    assert shown["other_numbers_lost"] < 0.01
    assert shown["characters_lost"] < 0.03
