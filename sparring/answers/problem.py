"""One problem: the record that the file readers make and the verifier grades."""

import re
import unicodedata
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import blake2b
from string import ascii_uppercase

from sparring.answers.forms import BOX, CHOICE, CODE, AnswerFormat

Tests = tuple[tuple[str, str], ...]  # a program's stdin, and the stdout that is expected
LOWER_CASE = bytes(range(256)).lower()
NO_PART = bytes(code for code in range(128) if chr(code).isspace()) + b"$"
MATHS_MARKS = re.compile(rb"\\[()\[\]]")
TYPOGRAPHY = str.maketrans(
    "‘’‚ʼ′´“”„«»‐‑‒–—−", "'" * 6 + '"' * 5 + "-" * 6, "\u00ad\u200b\u200c\u200d\u2060\ufeff"
)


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

    @property
    def stem(self) -> str:
        """The question without its options."""
        return self.question.rsplit("\nA) ", 1)[0] if self.choices else self.question

    @property
    def answer_text(self) -> str:
        """For multiple choice, the right option in place of its letter."""
        return dict(zip(self.letters, self.choices, strict=True)).get(self.answer, self.answer)

    @cached_property
    def stem_key(self) -> bytes:
        return digest_of(self.stem)

    @cached_property
    def digest(self) -> str:
        """A short name that twins share, by which repeats are found and runs record them.

        Twins differ only in case, spacing or typography, or in their wrong options and their order.
        """
        return (
            digest_of(self.stem_key.hex() + self.answer_text) if self.choices else self.stem_key
        ).hex()

    @property
    def content(self) -> tuple[object, ...]:
        """All that is asked, and all that it is graded by."""
        return tuple(getattr(self, spec.name) for spec in fields(self))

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


def plain_text(text: str) -> str:
    """With one spelling for each accent, quote and dash."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(TYPOGRAPHY))


def digest_of(text: str) -> bytes:
    folded = text if text.isascii() else plain_text(text).casefold()
    letters = folded.encode(errors="replace").translate(LOWER_CASE, NO_PART)
    letters = MATHS_MARKS.sub(b"", letters).rstrip(b".?:")
    return blake2b(letters, digest_size=10).digest()
