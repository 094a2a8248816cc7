"""Rows that can be read, but are unlikely to mean what they say. Each kind gets one warning."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from notation.latex import readable
from notation.numbers import answer_key
from tasks.problem import Problem

PLACEHOLDER = re.compile(r"\W*(?:proof|not ?found|n/a|nan|null|tbd|todo|unknown|see \w+)\W*", re.I)
# 2,5 and 1.234,5, but not 1,200.
DECIMAL_COMMA = re.compile(r"-?(?:\d+,(?:\d\d?|\d{4,})|0,\d+|\d{4,},\d+|\d{1,3}(?:\.\d{3})+,\d+)")
MOST_WORDS = 12  # in an answer


def is_worked_solution(answer: str) -> bool:
    return len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", answer)) > MOST_WORDS


def is_small_number(answer: str) -> bool:
    return answer.isascii() and answer.isdecimal() and len(answer) < 20


def twins(problems: Sequence[Problem], places: Sequence[str]) -> list[str]:
    """The places of each question that has had another answer before."""
    keys = [problem.digest for problem in problems]
    counts = Counter(keys)
    first: dict[str, int] = {}
    found = []
    for index in (index for index, key in enumerate(keys) if counts[key] > 1):
        problem = problems[index]
        earlier = first.setdefault(" ".join(problem.question.split()), index)
        answers = problems[earlier].answer, problem.answer
        if answers[0] != answers[1] and answer_key(answers[0]) != answer_key(answers[1]):
            found.append(f"{places[index]}, against {places[earlier]}")
    return found


def warn_of_doubts(problems: Sequence[Problem], places: Sequence[str]) -> None:
    """The rows are kept, so that a run that began on this file keeps its split."""
    answers = {p.answer for p in problems if not p.tests and not is_small_number(p.answer)}
    has_points = any(re.fullmatch(r"-?\d+\.\d\d?", answer) for answer in answers)
    tests: dict[str, Callable[[str], object]] = {
        "answers are unreadable and will match nothing": lambda answer: not readable(answer),
        'answers are a placeholder such as "proof", which no reply can earn': PLACEHOLDER.fullmatch,
        "answers are worked solutions with no final answer in a box": is_worked_solution,
        "answers have a comma, and are read as lists. A decimal needs a point": (
            lambda answer: not has_points and DECIMAL_COMMA.fullmatch(answer)
        ),
    }
    doubts = {}
    for text, test in tests.items():
        if doubtful := set(filter(test, answers)):
            pairs = zip(places, problems, strict=True)
            doubts[text] = [where for where, p in pairs if p.answer in doubtful and not p.tests]
    doubts["questions come twice, with different answers"] = twins(problems, places)
    for text, found in doubts.items():
        if found:
            print(f"warning: {len(found)} {text}. The first is {found[0]}. Mend or remove them.")
