"""The format of an answer: how a prompt asks for it, how guidance opens it, and how it is found.

a move      Move: bet           maths    \\boxed{42}
free text   Move: I offer 3     code     a fenced block of Python
a choice    Answer: C
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sparring.answers.latex import OPEN_BOX, closing_brace, with_plain_boxes
from sparring.answers.numbers import value_key

MOVE_OPENED = re.compile(r"(?:^|[.!\n])[ *#]*(?:Final )?Move\**:")  # where a sentence starts
CODE_BLOCK = re.compile(r"```[ \t]*(\w*)[ \t]*\n(.*?)```", re.DOTALL)


@dataclass(frozen=True)
class AnswerFormat:
    """One of the formats at the end of this file."""

    request: str  # the sentence in the prompt
    opener: str  # what guidance writes before the answer
    find: Callable[[str], str | None]  # the answer in a reply, if it has one
    closer: str = ""  # a token with this character may end the answer
    lead: str = ""  # a pattern for what comes before a move or an option's letter

    def written(self, answer: str) -> str:
        return self.opener + {"}": f"{answer}}}", "`": f"{answer}```"}.get(
            self.closer, f" {answer}"
        )

    @property
    def is_move(self) -> bool:
        return self.opener == "Move:"


def boxed_answer(text: str) -> str | None:
    """What the boxes hold. If their values differ, or one is left open, the reply has no answer.

    >>> boxed_answer(r"\\boxed{7}, so \\boxed{ 7 }"), boxed_answer(r"\\boxed{7} or \\boxed{8}")
    ('7', None)
    """
    answers = {}
    for rest in OPEN_BOX.split(with_plain_boxes(text))[1:]:
        if (end := closing_brace(rest)) is None:
            return None
        content = rest[:end].strip()
        # An empty box is repeated from the prompt or the problem, and a ? from a draft.
        if re.sub(r"[\s?]|\\phantom\{[^{}]*\}", "", content):
            answers[value_key(content)] = content
    return answers.popitem()[1] if len(answers) == 1 else None


def last_program(text: str) -> str | None:
    """The last Python block. An unmarked block is often sample output, so it comes second."""
    blocks = [(language, code) for language, code in CODE_BLOCK.findall(text) if code.strip()]
    python = [code for language, code in blocks if language.lower().startswith("py")]
    unmarked = [code for language, code in blocks if not language]
    programs = python or unmarked
    return programs[-1] if programs else None


def word_after(lead: str, text: str) -> str | None:
    """The word after the last `lead`. Where the legal words are known, labels.py does better."""
    hedge = r"\W{0,4}(?:or|and|/|,)\W{0,4}(?-i:[A-H])\b"  # "A or B" is no choice
    named = re.findall(rf"(?:{lead})\W{{0,20}}(\w+)({hedge})?", text, re.IGNORECASE)
    if not named:
        return None
    word, hedged = named[-1]
    return None if hedged else word


def line_after(lead: str, text: str) -> str | None:
    """The line after the last `lead`."""
    *before, rest = re.split(lead, text, flags=re.IGNORECASE)
    lines = rest.lstrip("*").strip().splitlines()
    return lines[0].strip() if before and lines else None


MOVE = AnswerFormat(
    'End with "Move:" and your move.',
    "Move:",
    partial(word_after, "Move:"),
    lead=r"(?<![a-z])Move\**\s?:",
)
FREE_TEXT = AnswerFormat(MOVE.request, "Move:", partial(line_after, MOVE.lead), closer="\n")
CHOICE = AnswerFormat(
    'End with "Answer:" and the letter of the right option.',
    "Answer:",
    partial(word_after, r"Answer\**:|\\boxed\{(?:\\text\{)?"),
    lead=r"(?<![a-z])Answer\**\s?:|\\boxed\{",
)
BOX = AnswerFormat(
    "Put the final answer in \\boxed{}.",
    "The result is \\boxed{",  # not "Answer:", after which a small model may settle on "Yes"
    boxed_answer,
    closer="}",
)
CODE = AnswerFormat(
    "Explain your plan, then give one Python program in a code block. "
    "It reads stdin and prints to stdout.",
    "\n```python\n",
    last_program,
    closer="`",
)
FORMS = (MOVE, CHOICE, BOX, CODE)
