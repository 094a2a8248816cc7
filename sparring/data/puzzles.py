"""The lab's tasks, each with a careless teacher for the warm start.

    task     a question                      a rationale     what a rival's draft offers
    search   from:K to:D +3 +7 +10 +9 ...    7 B 10 E 9 D    dead ends, not to be tried again
    chain    3 +5 +6 +2 +1 +4                8 4 6 7 1       steps that can be checked
    digit    347 + 185                       7 +5 = 2        nothing, once its answer is withheld
    secret   53347 + x                       7 +5 = 2        x, which nothing else gives

In `search`, which of eight shifts takes K to D on a ring of 16 letters? The others ask for the last
digit of a sum, and in `secret` only the drafter is told what x is.
Every answer is drawn evenly, and in `search` its place in the list is too.
What is added never goes all the way round, as a tiny model learns such a table far more slowly.

The teachers make mistakes on purpose. A model that imitates them has room to improve, as a
pretrained one has, and it has seen how a draft can be used.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

from problems import Problem

RING = "ABCDEFGHIJKLMNOP"
SLIP = 0.2  # the chance that a teacher writes a step's result at random
GIVE_UP = 0.3  # the chance that it names a shift without trying it, and stops there
WORK_TOKENS = 7  # the budget for a rationale: in `search`, three tries and a guess
SIZE = 4000  # problems in a task

Words = list[str]


@dataclass(frozen=True)
class Puzzle:
    """In every puzzle, the answer is the last number of the rationale."""

    new: Callable[[random.Random], Problem]
    teacher: Callable[[Words, Words, random.Random], Words]  # (question, draft) -> rationale

    def problems(self) -> list[Problem]:
        rng = random.Random("problems")
        found: dict[str, Problem] = {}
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
    start = rng.choice(RING)
    shifts = rng.sample(range(1, 11), 8)
    answer = rng.choice(shifts)
    listed = " ".join(f"+{shift}" for shift in shifts)
    return Problem(f"from:{start} to:{shifted(start, answer)} {listed}", str(answer))


def new_hopeless_search(rng: random.Random) -> Problem:
    start = rng.choice(RING)
    listed = " ".join(f"+{shift}" for shift in rng.sample(range(1, 11), 8))
    answer = rng.randint(11, 15)
    return Problem(f"from:{start} to:{shifted(start, answer)} {listed}", str(answer))


def teach_search(question: Words, draft: Words, rng: random.Random) -> Words:
    """Try the shifts in a random order. Those that the draft has tried come last."""
    start, goal = question[0].removeprefix("from:"), question[1].removeprefix("to:")
    shifts = [word.removeprefix("+") for word in question[2:]]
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
    terms = [rng.randrange(10), *(rng.randint(1, 6) for _ in range(5))]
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
    a = rng.randrange(100, 1000)
    b = 10 * rng.randrange(10, 100) + rng.randint(1, 6)
    return Problem(f"{a} + {b}", str((a + b) % 10))


def teach_digit(question: Words, draft: Words, rng: random.Random) -> Words:
    """There is only one step, so it slips twice as often, to leave as much to learn."""
    a, b = int(question[0]) % 10, int(question[2]) % 10
    digit = rng.randrange(10) if rng.random() < 2 * SLIP else (a + b) % 10
    return f"{a} +{b} = {digit}".split()


def new_secret(rng: random.Random) -> Problem:
    a = rng.randrange(10_000, 100_000)
    x = rng.randint(1, 6)
    return Problem(f"{a} + x", str((a + x) % 10), drafter_note=f"x={x}")


def teach_secret(question: Words, draft: Words, rng: random.Random) -> Words:
    """It always knows x, so a model that is not told must find x in the draft or guess."""
    x = int(question[0].removeprefix("x="))
    a = int(question[1]) % 10
    digit = rng.randrange(10) if rng.random() < SLIP else (a + x) % 10
    return f"{a} +{x} = {digit}".split()


PUZZLES = {
    "search": Puzzle(new_search, teach_search),
    "chain": Puzzle(new_chain, teach_chain),
    "digit": Puzzle(new_digit, teach_digit),
    "secret": Puzzle(new_secret, teach_secret),
}


def mixed_problems() -> list[Problem]:
    """To try screening on. For a model that has mastered `digit`, only a third of these can teach.

    Another third are of `digit`, and the last are searches whose shift is not among those listed.
    """
    rng = random.Random("mixed")
    mastered = {problem.question for problem in PUZZLES["digit"].problems()}
    found: dict[str, Problem] = {}
    while len(found) < SIZE:
        problem = (new_digit, new_search, new_hopeless_search)[len(found) % 3](rng)
        if problem.question not in mastered:
            found[problem.question] = problem
    return list(found.values())


# The lab's tokenizer has one token for each of these.
WORDS = [f"{mark}{letter}" for mark in ("", "from:", "to:") for letter in RING]
WORDS += [f"{sign}{number}" for sign in ("", "+") for number in range(11)] + ["+", "=", "?"]
WORDS += ["x", *(f"x={x}" for x in range(1, 7))]
