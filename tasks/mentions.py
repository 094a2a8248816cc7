r"""Where does a draft give its answer away? rival.withhold hides the places that this file finds.

An answer is found by its value, so 1200 is also `1,200`, and 3/8 is also `\dfrac{3}{8}` and
`0.375`. How much is hidden depends on whether the value has other business in the draft:

    a telling value, such as 48, can only be there because the draft reached it: every mention goes
    a commonplace value (0, 1, 2, or one that the question gives) goes from the last sentence, and
        wherever it stands as a result. It stays as an operand (x + 1), an index (k = 1 under a
        sum) or a condition (solve f(x) = 0)

Hiding a commonplace value everywhere would ruin the draft, and the gaps would tell what it was.
"""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import islice, pairwise

from forms import closing_brace
from notation.latex import LONGEST, TEXT, tidy
from notation.numbers import as_number

Span = tuple[int, int]

DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+"
FRACTION = (
    rf"(?:\d+ ?)?\\[dt]?frac\s*(?:\{{ *-?\d+ *\}}|\d)\s*(?:\{{ *\d+ *\}}|\d)|(?:{DIGITS}) ?/ ?\d+"
)
UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen"
)
WORD_VALUES = {
    word: n for n, word in enumerate(f"{UNITS} seventeen eighteen nineteen twenty".split())
}
NUMBER_WORD = rf"(?i:\b(?:{'|'.join(WORD_VALUES)})\b(?!-))"
# A fraction is read twice, whole and by its parts, since either may be the answer.
SPELLINGS = (re.compile(rf"(?<!\d)(?:{FRACTION})"), re.compile(f"{DIGITS}|{NUMBER_WORD}"))

# Changes only a formula's look.
SPACE = r"(?:[\s{}]|\\[,;! ]|\\left|\\right|\\displaystyle|\\text(?:bf)?)"
# Between "is" or "=" and the value.
DRESSING = r"(?:[\s$*&]|\\[$(\[]|\\(?:text|textbf|mathbf)\{){0,12}"
OPERATOR = r"(?:[-+/^×÷<>≤≥]|(?<!\*)\*(?!\*)|\\(?:times|cdot|div|pm|[lg]eq?|neq?|to)\b)"
AFTER_OPERATOR = re.compile(rf"[\w)}}!|] *{OPERATOR} *\(?\\?\$?\Z")
BEFORE_OPERATOR = re.compile(
    rf" *{OPERATOR} *[\w(\\$.]|[a-zA-Z]\b|[(!]| ?\\(?:sqrt|pi|sin|cos|tan|ln|log|left|d?frac)"
)
RESULT_WORDS = "is|be|are|was|get|gets|gives|equals?|yields|to|of|option|choice"
INTRODUCED = re.compile(
    rf"(?:^|\n|[=:≈]|\\approx|>>|####|\b(?:{RESULT_WORDS})\b){DRESSING}\(?\Z", re.IGNORECASE
)
CONDITION_WORDS = (
    "solve|solving|set|setting|let|suppose|assume|if|for|at|equation|consider|given|from"
)
SYMBOLS = r"(?:\\[a-z]+|(?![a-z]{3})[^=$,:\n]){1,40}+"  # no words, so not "solving gives x"
CONDITION = re.compile(rf"\b(?:{CONDITION_WORDS}) (?:that )?\$?{SYMBOLS}= *\Z", re.IGNORECASE)
EQUATION_TO_SOLVE = re.compile(r"(?:[a-z]|\^\{?\d\}?) *[-+] *\w+ *= *\Z")
LIST_NUMBER = re.compile(r"(?:^|\n)[ #*]*(?:(?:Step|Case) )?\Z")
MOST_VALUES = 16  # of a draft's boxes, and of the items in one; a reply with more is babble
NEARBY = 80  # characters that are read to each side of a mention


@lru_cache(maxsize=4096)
def value_of(spelling: str) -> Fraction | None:
    if spelling.lower() in WORD_VALUES:
        return Fraction(WORD_VALUES[spelling.lower()])
    spelling = tidy(spelling.replace("\\,", ""))
    value = as_number(spelling)
    if value is not None and re.search("/|frac", spelling):
        divisor = re.findall(r"\d+", spelling)[-1]
        if divisor != str(value.denominator):  # like 48 + 24, 50/10 is a step still to be worked
            return None
    return value


def number_spans(text: str, value: Fraction) -> Iterator[Span]:
    """Each place where `text` spells this value or its negative.

    The sign is left outside the span.
    """
    either_sign = (value, -value)
    for spelling in SPELLINGS:
        for match in spelling.finditer(text):
            if value_of(match[0]) in either_sign:
                yield match.span()


def formula_spans(text: str, formula: str) -> Iterator[Span]:
    """Each place where `text` has these symbols in order, however they are spaced or braced."""
    symbols = re.findall(r"\\[a-zA-Z]+|[^\s{}]", TEXT.sub(r"\1", formula))
    if not symbols:
        return
    parts = [r"\\[dt]?frac" if symbol == r"\frac" else re.escape(symbol) for symbol in symbols]
    start = r"(?<![\w\\])" if symbols[0].isalnum() else ""
    end = r"(?!\w)" if symbols[-1][-1].isalnum() else ""
    # words, not symbols.
    case = re.IGNORECASE if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}", formula) else re.NOFLAG
    for match in re.finditer(start + f"{SPACE}*+".join(parts) + end, text, case):
        unclosed = match[0].count("{") - match[0].count("}")
        closers = re.match(rf"(?:\s*\}}){{0,{max(unclosed, 0)}}}", text[match.end() :])
        yield match.start(), match.end() + (closers.end() if closers else 0)


def script_spans(text: str) -> list[Span]:
    """Subscripts, exponents and roots: a number there is part of a symbol, not a statement."""
    spans = [match.span(1) for match in re.finditer(r"[_^](\w)", text)]
    for match in re.finditer(r"(?:[_^]|\\sqrt)\{", text):
        length = closing_brace(text[match.end() : match.end() + NEARBY])
        if length is not None:
            spans.append((match.end(), match.end() + length))
    return spans


def conclusion_start(text: str) -> int:
    """Where the last sentence begins, not counting a bare answer that may follow it."""
    starts = [0, *(match.end() for match in re.finditer(r"[.!?]\**\s+|\n(?=[A-Z])", text))]
    for start, end in reversed(list(pairwise([*starts, len(text)]))):
        if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} ", text[start:end]):
            return start
    return 0


def stands_as_result(before: str, after: str, in_conclusion: bool, is_small: bool) -> bool:
    """Is the value between these two texts something that the draft claims to have found?"""
    # As in f(1), a fraction's part, or x1.
    if re.search(r"(?:[\w'}]\(|\\[dt]?frac\{|\}\{|[a-zA-Z])\Z", before):
        return False
    is_operand = AFTER_OPERATOR.search(before) or BEFORE_OPERATOR.match(after)
    condition = CONDITION.search(before)
    if in_conclusion:
        is_to_be_solved = condition and condition[0].lower().startswith(("solv", "set"))
        return not (is_small and (is_operand or is_to_be_solved))
    return not is_operand and bool(INTRODUCED.search(before)) and not condition


def places_of(answer: str, text: str, question: str, is_part: bool = False) -> Iterator[Span]:
    """The places to hide for one value.

    A part of an answer, such as one coordinate, counts as commonplace.
    """
    number = as_number(answer)
    if number is None:
        spans = list(formula_spans(text, answer))
        is_small, is_given = (
            len(answer) == 1 or answer == r"\infty",
            any(formula_spans(question, answer)),
        )
    else:
        spans = list(number_spans(text, number))
        is_small, is_given = abs(number) in (0, 1, 2), any(number_spans(question, number))
    is_telling = not (is_small or is_given or is_part)
    scripts, conclusion = script_spans(text), conclusion_start(text)
    for start, end in spans:
        before, after = text[max(start - NEARBY, 0) : start], text[end : end + NEARBY]
        in_script = any(first <= start and end <= last for first, last in scripts)
        numbers_a_step = (
            number is not None and LIST_NUMBER.search(before) and re.match(r"[.):]\** +\S", after)
        )
        sets_up_equation = number == 0 and start < conclusion and EQUATION_TO_SOLVE.search(before)
        if in_script or numbers_a_step or sets_up_equation:
            continue
        if number is not None and number < 0 and re.search(r"(?<![\w)])-\Z", before):
            before, start = before[:-1], start - 1  # its sign goes with it
        if is_telling or stands_as_result(before, after, start >= conclusion, is_small):
            yield start, end


def mentions(answers: Iterable[str], text: str, question: str) -> list[Span]:
    """Where `text` gives away any of these answers: spans in order, none overlapping."""
    spans: list[Span] = []
    for answer in islice(dict.fromkeys(answers), MOST_VALUES):
        answer = tidy(answer[:LONGEST])
        value = answer.rpartition("=")[2].strip()  # "y = 2x + 3" is given away by "2x + 3"
        spans += places_of(value, text, question)
        # And the point (3, 4) by "x = 3" and "y = 4".
        if as_number(value) is None and "," in answer:
            items = answer.strip("()[]").removeprefix("\\{").removesuffix("\\}").split(",")
            for item in islice(dict.fromkeys(items), MOST_VALUES):
                spans += places_of(item.rpartition("=")[2].strip(), text, question, is_part=True)
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
