"""Sums of mixed difficulty, from 47 + 8 to 731 + 59, to try screening on a small real model.

python train_agon.py --preset cpu --plugin examples/mixed_sums.py --data mixed-sums
"""

import random
from itertools import product

from problems import TASKS, Problem, Task

UNITS, TENS, HUNDREDS = range(1, 10), range(10, 100), range(100, 1000)
LEVELS = [(TENS, UNITS), (TENS, TENS), (HUNDREDS, TENS)]
SUMS_A_LEVEL = 800


def problems() -> list[Problem]:
    rng = random.Random(0)
    sums = []
    for firsts, seconds in LEVELS:
        # The larger term comes first, so that a held-out a + b is never trained on as b + a.
        pairs = [(a, b) for a, b in product(firsts, seconds) if a >= b]
        sums += rng.sample(pairs, SUMS_A_LEVEL)
    return [Problem(f"What is {a} + {b}?", str(a + b)) for a, b in sums]


TASKS["mixed-sums"] = Task(problems)
