"""The lab's three tasks, each with a careless teacher for the warm start.

    task      a question                    a rationale        what a rival's draft offers
    search    K to D by 3 7 12 5 9 1 14 6   7 B 12 G 9 D       dead ends, not to be tried again
    chain     3 +5 +9 +2 +7 +4              8 7 9 6 0          steps that can be checked
    digit     347 + 185                     7 + 5 = 2          nothing, once its answer is withheld

In `search`, which shift takes K to D on a ring of 16 letters? The other two ask for the last digit
of a sum. Every answer is drawn evenly, and in `search` its place in the list is too.

The teachers make mistakes on purpose. A model that imitates them has room to improve, as a
pretrained one has, and it has seen how a draft can be used.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

from tasks.problem import Problem

RING = "ABCDEFGHIJKLMNOP"
SLIP = 0.2  # the chance that a teacher writes a step's result at random
GIVE_UP = 0.3  # the chance that it names a shift without trying it, and stops there
SIZE = 4000  # problems in a task

Words = list[str]


@dataclass(frozen=True)
class Puzzle:
    """In every puzzle, the answer is the last number of the rationale."""

    new: Callable[[random.Random], Problem]
    teacher: Callable[[Words, Words, random.Random], Words]  # (question, draft) -> rationale
    work_tokens: int  # the budget for a rationale

    def problems(self) -> list[Problem]:
        rng, found = random.Random("problems"), {}
        while len(found) < SIZE:
            problem = self.new(rng)
            found[problem.question] = problem
        return list(found.values())


def shifted(letter: str, shift: int) -> str:
    """
    >>> shifted("K", 9)
    'D'
    """
    return RING[(RING.index(letter) + shift) % len(RING)]


def new_search(rng: random.Random) -> Problem:
    start, shifts = rng.choice(RING), rng.sample(range(1, len(RING)), 8)
    answer = rng.choice(shifts)
    listed = " ".join(map(str, shifts))
    return Problem(f"{start} to {shifted(start, answer)} by {listed}", str(answer))


def teach_search(question: Words, draft: Words, rng: random.Random) -> Words:
    """Try the shifts in a random order. Those that the draft has tried come last."""
    start, _, goal, _, *shifts = question
    rng.shuffle(shifts)
    rationale = []
    for shift in sorted(shifts, key=lambda shift: shift in draft):
        rationale.append(shift)
        if rng.random() < GIVE_UP:
            break
        reached = rng.choice(RING) if rng.random() < SLIP else shifted(start, int(shift))
        rationale.append(reached)
        if reached == goal:
            break
    return rationale


def new_chain(rng: random.Random) -> Problem:
    terms = [rng.randrange(10) for _ in range(6)]
    return Problem(" +".join(map(str, terms)), str(sum(terms) % 10))


def teach_chain(question: Words, draft: Words, rng: random.Random) -> Words:
    """Write each running total. Checking is easier than doing: a right step is never spoiled."""
    total, *terms = map(int, question)
    rationale = []
    for index, term in enumerate(terms):
        total = (total + term) % 10
        is_confirmed = draft[index : index + 1] == [str(total)]
        if not is_confirmed and rng.random() < SLIP:
            total = rng.randrange(10)
        rationale.append(str(total))
    return rationale


def new_digit(rng: random.Random) -> Problem:
    a, b = rng.randrange(100, 1000), rng.randrange(100, 1000)
    return Problem(f"{a} + {b}", str((a + b) % 10))


def teach_digit(question: Words, draft: Words, rng: random.Random) -> Words:
    """There is only one step, so it slips three times as often, to leave as much to learn."""
    a, b = int(question[0]) % 10, int(question[2]) % 10
    digit = rng.randrange(10) if rng.random() < 3 * SLIP else (a + b) % 10
    return f"{a} + {b} = {digit}".split()


PUZZLES = {
    "search": Puzzle(new_search, teach_search, work_tokens=7),  # three tries, and a guess
    "chain": Puzzle(new_chain, teach_chain, work_tokens=6),
    "digit": Puzzle(new_digit, teach_digit, work_tokens=6),
}
