"""From rows to Problems: which column is the question, and what does the answer's cell mean?

Nothing is guessed in silence, and no row that holds anything is dropped.
"""

import ast
import json
import random
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from forms import boxed_answer
from machinery.errors import UserError
from tasks.notation import readable
from tasks.problem import Problem, Tests
from tasks.tables import Row, Wanted, read_rows

# Names, as `plain` spells them. An earlier group wins; two columns of one group must agree.
QUESTION = (
    "question questions problem problems questiontext problemstatement",
    "prompt query",
    "description q task instruction input",
)
ANSWER = (
    "finalanswer",
    "answer answers correctanswer correct answerkey gold goldanswer groundtruth expectedanswer ans",
    "target label result expected expectedoutput",
    "solution response output a",
)
CHOICES, TESTS = (
    ("choices options",),
    ("publictests", "privatetests", "generatedtests", "tests", "testcases"),
)
OPTION, WRONG_OPTION = (
    re.compile(r"(?:option|choice)?([a-j])|(?:option|choice)(\d)"),
    re.compile(r"incorrectanswer\d"),
)
QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
KNOWN = set(" ".join((*QUESTION, *ANSWER, *CHOICES, *TESTS)).split())


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def wanted_columns(*named: str) -> Wanted:
    names = KNOWN | {plain(name) for name in named if name}
    return lambda name: (
        plain(name) in names or any(p.fullmatch(plain(name)) for p in (OPTION, WRONG_OPTION))
    )


def text_of(cell: Any) -> str:
    """A number reads as it would be typed: 18, not 18.0."""
    if isinstance(cell, float):
        return "" if cell != cell else repr(cell).removesuffix(".0")
    # As macOS splits accents off.
    text = "" if cell is None else unicodedata.normalize("NFC", str(cell))
    return text.replace("\r\n", "\n").replace("\xa0", " ").strip()


def pick(row: Row, groups: Sequence[str], named: str = "", flag: str = "") -> Any:
    """The cell under the best of these names. With a `flag` to suggest, it must be there."""
    where, cells = row
    for group in [plain(named)] if named else groups:
        found = {name: cell for name, cell in cells.items() if plain(name) in group.split()}
        if len(set(map(text_of, found.values()))) > 1:
            fix = f"Name one with {flag}" if flag and not named else "Remove one"
            raise UserError(f"{where}: the columns {' and '.join(map(repr, found))} differ. {fix}.")
        for name, cell in found.items():
            if flag and (not text_of(cell) or isinstance(cell, list | dict | bytes)):
                raise UserError(
                    f"{where}: {name!r} holds no text or number. Fill it in, or remove the row."
                )
            return cell
    if flag:
        names = ", ".join(repr(name[:30]) for name in list(cells)[:12])
        raise UserError(
            f"{where}: no column {named or flag.split('-')[2]!r} among {names}. Name it with "
            f"{flag}."
        )
    return None


def nested(cell: Any) -> Any:
    """A CSV cell holds a list as JSON, or as Python or NumPy prints it."""
    # Python would join these up.
    if isinstance(cell, str) and re.fullmatch(rf"\[{QUOTED}(?:\s+{QUOTED})+\]", cell):
        cell = f"[{','.join(re.findall(QUOTED, cell))}]"
    for read in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return read(cell)
    return cell


def tests_of(row: Row) -> Tests:
    tests: list[tuple[Any, Any]] = []
    for group in TESTS:
        cell = nested(pick(row, [group])) or []
        try:
            if isinstance(cell, dict):
                tests += zip(list.copy(cell["input"]), list.copy(cell["output"]), strict=True)
            else:
                tests += [(test["input"], test["output"]) for test in cell]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{row[0]}: write tests as [{{"input": "1 2", "output": "3"}}, ...].'
            ) from error
    return tuple(dict.fromkeys((str(given), str(expected)) for given, expected in tests))


def options_of(row: Row) -> list[str]:
    """From a list, or from one column each.

    Letters that all of them carry, as in "A)5", are taken off.
    """
    cell = nested(pick(row, CHOICES))
    if isinstance(cell, dict):
        cell = cell.get("text") or list(cell.values())
    if not text_of(cell) or cell == []:
        columns = sorted(
            (m[1] or m[2], x) for name, x in row[1].items() if (m := OPTION.fullmatch(plain(name)))
        )
        cell = (
            [x for _, x in columns]
            if [key for key, _ in columns[:2]] in (["a", "b"], ["1", "2"])
            else []
        )
        while cell and not text_of(cell[-1]):
            cell.pop()
        if not cell:
            return []
    if not isinstance(cell, list) or not 2 <= len(cell) <= 26:
        raise UserError(
            f'{row[0]}: write the options as a list of 2 to 26, such as ["red", "green"].'
        )
    options = list(map(text_of, cell))
    marks = [
        re.match(rf"(?:\(?{letter}[):.]\s*)+", x)
        for letter, x in zip(ascii_uppercase, options, strict=False)
    ]
    return (
        [x[mark.end() :] for x, mark in zip(options, marks, strict=True) if mark]
        if all(marks)
        else options
    )


Reading = Callable[[str, Sequence[str]], int]
READINGS: dict[str, Reading] = {
    "a letter": lambda key, options: list(ascii_uppercase).index(key.strip("().").upper()),
    "an index from 0": lambda key, options: int(key),
    "an index from 1": lambda key, options: int(key) - 1,
    "the option's text": lambda key, options: options.index(key),
}


def right_options(keys: Sequence[tuple[str, str, Sequence[str]]]) -> list[int]:
    """Which option each (where, answer, options) means, by the one reading that fits all."""
    fitting: dict[str, list[int]] = {name: [] for name in READINGS}
    for where, key, options in keys:
        for name in list(fitting):
            try:
                fitting[name].append(range(len(options)).index(READINGS[name](key, options)))
            except ValueError:
                del fitting[name]
        if not fitting:
            raise UserError(
                f"{where}: the answer {key[:30]!r} names no option as the other rows do. Use its "
                "letter."
            )
    if list(fitting) == ["an index from 0", "an index from 1"]:
        print(
            f"{keys[0][0]} and on: numbers are read as counting the options from 0. If they count "
            "from 1, use letters."
        )
    elif "a letter" not in fitting and len(set(map(tuple, fitting.values()))) > 1:
        raise UserError(
            f"{keys[0][0]}: the answer {keys[0][1]!r} could be {' or '.join(fitting)}. Use letters."
        )
    return next(iter(fitting.values()))


def multiple_choice(question: str, options: Sequence[str], right: int) -> Problem:
    lines = [
        f"{letter}) {option}" for letter, option in zip(ascii_uppercase, options, strict=False)
    ]
    return Problem("\n".join([question, *lines]), ascii_uppercase[right], tuple(options))


def problem_of(row: Row, question_column: str, answer_column: str) -> Problem:
    """Options are left as they are: reading their answer takes the whole file."""
    question = text_of(pick(row, QUESTION, question_column, "--question-column"))
    if tests := tests_of(row):
        if not any(expected.strip() for _, expected in tests):
            raise UserError(
                f"{row[0]}: no test expects any output, so an empty program would pass. Add one."
            )
        return Problem(question, "", tests=tests)
    answer = text_of(pick(row, ANSWER, answer_column, "--answer-column"))
    cells = [
        text_of(x) for name, x in sorted(row[1].items()) if WRONG_OPTION.fullmatch(plain(name))
    ]
    if wrong := list(filter(None, cells)):
        # Or it would always be A.
        order = random.Random(question).sample(range(len(wrong) + 1), len(wrong) + 1)
        return Problem(
            question,
            ascii_uppercase[order.index(0)],
            tuple([answer, *wrong][index] for index in order),
        )
    if options := options_of(row):
        return Problem(question, answer, tuple(options))
    return Problem(question, boxed_answer(answer := answer.rpartition("####")[2].strip()) or answer)


def to_problems(
    rows: Sequence[Row], source: str, question_column: str = "", answer_column: str = ""
) -> list[Problem]:
    rows = [row for row in rows if any(map(text_of, row[1].values()))]
    if not rows:
        raise UserError(f"{source} holds no problems. Give it rows with a question and an answer.")
    problems = [problem_of(row, question_column, answer_column) for row in rows]
    keyed = [i for i, p in enumerate(problems) if p.choices]
    rights = right_options([(rows[i][0], problems[i].answer, problems[i].choices) for i in keyed])
    for index, right in zip(keyed, rights, strict=True):
        problems[index] = multiple_choice(problems[index].question, problems[index].choices, right)
    if unreadable := [
        row[0] for row, p in zip(rows, problems, strict=True) if not (p.tests or readable(p.answer))
    ]:
        print(
            f"warning: {len(unreadable)} answers are unreadable and will match nothing; the first "
            f"is {unreadable[0]}."
        )
    return problems


def read_problems(path: Path, question_column: str = "", answer_column: str = "") -> list[Problem]:
    rows = read_rows(path, wanted_columns(question_column, answer_column))
    return to_problems(rows, str(path), question_column, answer_column)
