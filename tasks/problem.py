"""One problem: the record that the file readers make and the verifier grades."""

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from string import ascii_uppercase

from forms import BOX, CHOICE, CODE, AnswerFormat

Tests = tuple[tuple[str, str], ...]  # a program's stdin, and the stdout that is expected
LOWER_CASE = bytes(range(256)).lower()
SPACES = bytes(code for code in range(128) if chr(code).isspace())


@dataclass(frozen=True)
class Problem:
    """A question with its gold answer: maths or a word, a choice among options, or a program."""

    question: str  # with its options, if it has any
    answer: str  # a letter for multiple choice; empty for code
    choices: tuple[str, ...] = ()
    tests: Tests = ()
    system_prompt: str = ""  # these two are its task's, if that has its own
    request: str = ""
    drafter_note: str = ""  # told only to the drafter, to test what an exchange can carry

    @cached_property
    def digest(self) -> str:
        """A short name for the question, by which repeats are found and runs record it."""
        return blake2b(question_key(self).encode(errors="replace"), digest_size=8).hexdigest()

    @property
    def without_note(self) -> "Problem":
        return replace(self, drafter_note="") if self.drafter_note else self

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(ascii_uppercase[: len(self.choices)])

    @property
    def form(self) -> AnswerFormat:
        if self.tests:
            return CODE
        return CHOICE if self.choices else BOX

    @property
    def answer_request(self) -> str:
        """The sentence that asks for an answer in the right format."""
        return self.request or self.form.request

    @property
    def instruction(self) -> str:
        """The whole system message."""
        return f"{self.system_prompt or 'Solve the problem.'} {self.answer_request}"


def question_key(problem: Problem) -> str:
    """Questions that differ only in case or spacing are one question."""
    if problem.question.isascii():  # the same, five times as fast
        return problem.question.encode().translate(LOWER_CASE, SPACES).decode()
    return "".join(problem.question.casefold().split())
