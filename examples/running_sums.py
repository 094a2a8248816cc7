"""Sums in one to five steps, as in "What is 47 + 8? Then add 5. Then add 2."

python train_agon.py --preset cpu --plugin examples/running_sums.py --data running-sums \
    --work-tokens 128

SmolLM2-135M learns them slowly. A draft can help, as its early steps are there to check or to go
on from when its last one is wrong or cut off. Some held-out sums differ from a training sum only
in their "Then add" sentences. Those count as seen, and are left out of the test.
"""

import random
from itertools import combinations_with_replacement, product

from problems import TASKS, Problem, Task

MOST_STEPS = 5
SUMS_OF_EACH_LENGTH = 600


def problem(start: int, digits: tuple[int, ...]) -> Problem:
    first, *rest = digits
    sentences = [f"What is {start} + {first}?", *(f"Then add {digit}." for digit in rest)]
    return Problem(" ".join(sentences), str(start + sum(digits)))


def problems() -> list[Problem]:
    rng = random.Random(0)
    sums = []
    for steps in range(1, MOST_STEPS + 1):
        # Larger digits come first, so that a held-out sum is never trained on in another order.
        additions = combinations_with_replacement(range(9, 0, -1), steps)
        sums += rng.sample(list(product(range(10, 100), additions)), SUMS_OF_EACH_LENGTH)
    return [problem(start, digits) for start, digits in sums]


TASKS["running-sums"] = Task(problems)
