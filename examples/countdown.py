"""A task of your own: Countdown. It has many right answers, so it needs its own grader.

python train_agon.py --plugin examples/countdown.py --data countdown
"""

import ast
import operator
import random
import re
from collections import Counter
from fractions import Fraction

from problems import TASKS, Problem, Task

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def value_of(node: ast.expr) -> Fraction:
    """The model's text is parsed and never run. Anything but arithmetic is a ValueError."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
    raise ValueError("not arithmetic")


def problems() -> list[Problem]:
    rng = random.Random(0)
    made: dict[str, Problem] = {}
    while len(made) < 3000:
        numbers = [rng.randint(1, 10) for _ in range(4)]
        formula = str(numbers[0])
        for number in numbers[1:]:
            formula = f"({formula} {rng.choice('+-*')} {number})"
        target = value_of(ast.parse(formula, mode="eval").body)
        if 10 < target < 100:
            question = f"Make {target} from {' '.join(map(str, sorted(numbers)))}"
            made[question] = Problem(question, formula)
    return list(made.values())


def grade(problem: Problem, answer: str) -> float:
    """1 for the target. A legal formula that misses it gets up to 0.5, by how near it comes."""
    target, *numbers = map(int, re.findall(r"\d+", problem.question))
    for latex, sign in ((r"\times", "*"), (r"\cdot", "*"), (r"\div", "/")):
        answer = answer.replace(latex, sign)
    formula = answer.partition("=")[0].strip()[:200]
    try:
        value = value_of(ast.parse(formula, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0
    used = Counter(map(int, re.findall(r"\d+", formula)))
    if not used <= Counter(numbers):
        return 0.0
    return 1.0 if value == target else 0.1 + 0.4 * max(0, 1 - float(abs(value - target)) / target)


TASKS["countdown"] = Task(
    problems=problems,
    grade=grade,
    request=r"Use each number at most once, with + - * / ( ). Put the formula in \boxed{}.",
)
