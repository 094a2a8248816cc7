"""Problems: a question, how its answer is asked for, and the gold answer that grades it.

A task is a set of problems. It is split once into three parts, and no question is in two of them:

    training     to learn from
    validation   to make choices by, such as which rival drafts
    test         to report

A task with reward functions needs no gold answers. Its answer is the whole reply: see `Prompt`.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from sparring.grading.forms import BOX, CHOICE, CODE, WHOLE, AnswerFormat
from sparring.reading.binary_tables import is_saved_dataset
from sparring.reading.columns import read_problems
from sparring.reading.entry import answer_text, digest_of, stem_of
from sparring.reading.hub import from_hub
from sparring.system.chat import Messages
from sparring.system.errors import UserError
from sparring.system.flags import flag, set_by_the_trainer

# A problem's system message is this, and then the request for its kind of answer.
SYSTEM_PROMPT = "Solve the problem."
REQUESTS = {
    BOX: "Put the final answer in \\boxed{}.",
    CHOICE: 'End with "Answer:" and the letter of the right option.',
    CODE: (
        "Explain your plan, then give one Python program in a code block. "
        "It reads stdin and prints to stdout."
    ),
}
ARITHMETIC_SIZE = 3000
SCREENING_REPLIES = 4  # to each problem, with --screen


@dataclass
class DataFlags:
    """Agon's flags for how its problems are read and split."""

    data: str = set_by_the_trainer()
    reward: tuple[str, ...] = flag((), "FILE:FUNCTION that scores a reply; it may repeat", "data")
    eval_problems: int = flag(300, "held out for the first and last evaluation", "data", least=1)
    validation_problems: int = flag(100, "held out to make choices by", "data", least=1)
    test_data: str = flag("", "test problems; if empty, they are held out of --data", "data")
    difficulty: int = flag(3, "of arithmetic, or a task that has one", "data", least=1, most=30)
    question_column: str = flag("", "if it has no usual name", "data")
    answer_column: str = flag("", "if it has no usual name", "data")
    answer_share: float = flag(1.0, "a cap on any one answer's share", "data", above=0, most=1)
    system_prompt: str = flag("", f'in place of "{SYSTEM_PROMPT}"', "data")


@dataclass(frozen=True)
class Problem:
    """A question with its gold answer: maths or a word, a choice among options, or a program.

    >>> print(Problem("What is 3 + 4?", "7").instruction)
    Solve the problem. Put the final answer in \\boxed{}.
    """

    question: str  # with its options, if it has any
    answer: str  # a letter for multiple choice; empty for code
    choices: tuple[str, ...] = ()
    tests: tuple[tuple[str, str], ...] = ()  # a program's stdin, and the stdout that is expected
    system_prompt: str = ""  # these two are its task's, if that has its own
    request: str = ""
    drafter_note: str = ""  # only the lab's `secret` task has one, to test what a draft can carry

    @property
    def form(self) -> AnswerFormat:
        """How its answer is opened in a guided reply, and how it is found in a text."""
        if self.tests:
            return CODE
        return CHOICE if self.choices else BOX

    @property
    def answer_request(self) -> str:
        return self.request or REQUESTS[self.form]

    @property
    def instruction(self) -> str:
        """The whole system message."""
        return f"{self.system_prompt or SYSTEM_PROMPT} {self.answer_request}"

    @property
    def opening(self) -> Messages:
        """The messages that come before the question."""
        return (("system", self.instruction),)

    @property
    def letters(self) -> tuple[str, ...]:
        """Those of its options."""
        return tuple(ascii_uppercase[: len(self.choices)])

    @cached_property
    def digest(self) -> str:
        """A short name by which repeats are found, so that no test problem is trained on.

        Case, spacing and typography do not change it, and nor do the wrong options.
        """
        of_question = digest_of(stem_of(self.question, self.choices))
        if self.choices:
            return digest_of(of_question + answer_text(self.answer, self.choices))
        return of_question


@dataclass(frozen=True)
class Prompt(Problem):
    """A problem whose answer is the whole reply. We add no request to it, and open no box."""

    earlier: Messages = ()  # if it is a chat, the messages before the question
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for reward functions

    @property
    def form(self) -> AnswerFormat:
        return WHOLE

    @property
    def instruction(self) -> str:
        """The task's system message, or else the chat's own. There may be none."""
        return self.system_prompt or dict(self.earlier[:1]).get("system", "")

    @property
    def own_messages(self) -> Messages:
        """Those of `earlier` that are read. A task's system message replaces the chat's."""
        if not self.system_prompt:
            return self.earlier
        return tuple((role, text) for role, text in self.earlier if role != "system")

    @property
    def opening(self) -> Messages:
        if not self.system_prompt:
            return self.earlier
        return (("system", self.system_prompt), *self.own_messages)

    @property
    def whole_chat(self) -> str:
        return "\n".join([*(text for _, text in self.own_messages), self.question])

    @cached_property
    def digest(self) -> str:
        return digest_of(self.whole_chat)


def as_prompt(problem: Problem) -> Prompt:
    """Any problem can be scored by reward functions. Its gold answer becomes a column."""
    if isinstance(problem, Prompt):
        return problem
    columns = {"answer": problem.answer}
    return Prompt(problem.question, "", system_prompt=problem.system_prompt, columns=columns)


class Split(NamedTuple):
    """A task's three parts."""

    training: list[Problem]
    validation: list[Problem]
    test: list[Problem]

    def __str__(self) -> str:
        held_out = f"{len(self.validation)} to validate, {len(self.test)} to test"
        return f"{len(self.training)} problems to train on, {held_out}"

    def seen(self) -> set[str]:
        """The digests of the questions that a run learns from or is steered by."""
        return {problem.digest for problem in self.training + self.validation}


@dataclass(frozen=True)
class Task:
    """A set of problems. It may ask, grade and withhold in its own way, in place of ours."""

    problems: Callable[..., Sequence[Problem]]  # a function, so nothing is fetched until it is used
    grade: Callable[..., float] | None = None  # (problem, answer) -> a score from 0 to 1
    request: str = ""  # how to ask for the answer, which goes in \boxed{}
    system_prompt: str = ""  # what comes before that request
    withhold: Callable[[Problem, str, str], str] | None = None  # (_, rationale, answer) -> shown
    # In place of `grade`: functions that score the whole reply, by name. Their scores are summed.
    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict, hash=False)

    @cached_property
    def all_problems(self) -> list[Problem]:
        problems = list(self.problems())
        if self.rewards:
            problems = [as_prompt(problem) for problem in problems]
        if self.request:
            problems = [replace(problem, request=self.request) for problem in problems]
        if self.system_prompt:
            problems = [replace(problem, system_prompt=self.system_prompt) for problem in problems]
        return problems

    def split(self, validation: int, test: int) -> Split:
        return hold_out(self.all_problems, validation, test)


# Your own tasks, which --data may name beside our sums, the lab's puzzles, a file or a set on
# the hub. Add one here, or in a plug-in.
TASKS: dict[str, Task] = {}


def arithmetic(difficulty: int) -> list[Problem]:
    """Distinct sums. Difficulty 1 is a + b, both below 100. Each level adds a term and a digit."""
    rng = random.Random(difficulty)
    size = difficulty + 1  # the terms, and the digits in each
    answers: dict[str, int] = {}
    while len(answers) < ARITHMETIC_SIZE:
        # The largest term comes first, so that a held-out a + b is never trained on as b + a.
        first, *rest = sorted((rng.randrange(1, 10**size) for _ in range(size)), reverse=True)
        text, total = str(first), first
        for index, term in enumerate(rest):
            if index % 2 == 0:
                text, total = f"{text} + {term}", total + term
            else:
                text, total = f"{text} - {term}", total - term
        answers[f"What is {text}?"] = total
    return [Problem(question, str(answer)) for question, answer in answers.items()]


def without_repeats(problems: Sequence[Problem]) -> list[Problem]:
    return list({problem.digest: problem for problem in problems}.values())


def hold_out(problems: Sequence[Problem], validation: int, test: int) -> Split:
    """The cut is the same whatever the --seed, so that runs can be compared problem by problem."""
    distinct = without_repeats(problems)
    if len(distinct) <= validation + test:
        held = f"holding out {validation} + {test} of {len(distinct)} distinct problems"
        fix = "Lower --validation-problems and --eval-problems, or add problems"
        raise UserError(f"{held} leaves none to train on. {fix}.")
    random.Random(0).shuffle(distinct)
    held_out = {problem.digest for problem in distinct[: test + validation]}
    training = [problem for problem in problems if problem.digest not in held_out]
    return Split(training, distinct[test : test + validation], distinct[:test])


def sometimes_solved(problems: Sequence[Problem], solved: Mapping[str, int]) -> list[Problem]:
    """--screen: the problems that the untrained model got right in some of a few replies.

    If a group's replies are all right or all wrong, it costs its sampling and gives no gradient.
    `solved` counts the right replies to each problem that was screened, by its digest. With reward
    functions, the replies with the best score count as right, so a problem stays if scores differ.
    """
    teaching = {digest for digest, count in solved.items() if 0 < count < SCREENING_REPLIES}
    kept = [problem for problem in problems if problem.digest in teaching]
    if not kept:
        cause = f"each of {len(solved)} screened problems got the same score for every reply"
        raise UserError(f"{cause}. Raise --screen, or pick other --data.")
    return kept


def batch_for_step(problems: Sequence[Problem], size: int, step: int, seed: int) -> list[Problem]:
    """Steps 1, 2, ... walk through the problems, in a new order in each epoch."""
    orders: dict[int, list[Problem]] = {}
    batch = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, len(problems))
        if epoch not in orders:
            orders[epoch] = random.Random(f"{seed}/pass/{epoch}").sample(problems, len(problems))
        batch.append(orders[epoch][index])
    return batch


def load_problems(
    path: str | Path, *, question_column: str = "", answer_column: str = "", split: str = "train"
) -> list[Problem]:
    """From a file, a set's name or a hub id. `split` picks among a set's parts, if it has any."""
    file = Path(path).expanduser()
    if file.is_file() or is_saved_dataset(file):
        entries = read_problems(file, question_column, answer_column, split)
    else:
        entries = from_hub(str(path), question_column, answer_column, split)
    return [Problem(**vars(entry)) for entry in entries]
