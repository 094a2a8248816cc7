r"""Where does a text spell a value? 3/8 is also `\dfrac{3}{8}`, `0.375` and `three eighths`."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

from sparring.answers.latex import tidy
from sparring.answers.numbers import IN_WORDS, as_number

Span = tuple[int, int]

GROUPED = r"\d{1,3}(?:(?:,|\{,\}|,\\!|\\,|[\u2009\u202f])\d{3}){1,20}(?!\d)"
DIGITS = rf"(?:{GROUPED}|\d+)(?:\.\d+)?|(?<!\w)\.\d+"
FRACTION = (
    rf"(?:\d+ ?)?(?:\\[dt]?frac\s?(?:\{{ ?-?\d+ ?\}}|\d)\s?(?:\{{ ?\d+ ?\}}|\d)|[¼-¾⅐-⅞])"
    rf"|(?:{DIGITS}) ?[/⁄] ?\d+"
)
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
PARTS = "half third quarter fifth sixth seventh eighth ninth tenth"
DIVISORS = {word: n for n, word in enumerate(PARTS.split(), start=2)} | {"fourth": 4}
WORD = "|".join(word for word in (*IN_WORDS, *SCALES) if " " not in word)
NEXT_WORD = rf"(?:[ -]|(?<=dred) and |(?<=sand) and )(?:{WORD})\b"
IN_ENGLISH = rf"(?i:\b(?:{WORD})\b(?:{NEXT_WORD}){{0,20}}(?:[ -](?:{'|'.join(DIVISORS)})s?\b)?)"
# A fraction is read twice, whole and by its parts, since either may be the answer.
NUMBERS = (re.compile(rf"(?<!\d)(?:{FRACTION})"), re.compile(f"{DIGITS}|{IN_ENGLISH}"))

SYMBOL = re.compile(r"\\[a-zA-Z]+|\\.|\}\{|sqrt|pi\b|\d+(?:\.\d+)?|\S")
ONLY_A_LOOK = re.compile(
    r"[{}()*$^]|\\(?:[,;! ]|left|right|displaystyle|text\w*|math(?:rm|bf)|[dt]?frac|cdot|times)"
)
OPENED = re.compile(r"(?:\\[dt]?frac|\\text\w{0,2})?[{(]\s?\Z")


def from_english(text: str) -> Fraction:
    """
    >>> from_english("One thousand two hundred and forty-two"), from_english("two thirds")
    (Fraction(1242, 1), Fraction(2, 3))
    """
    total, group, divisor = 0, 0, 1
    for word in re.split("[ -]", text.lower()):
        if word == "hundred":
            group = max(group, 1) * 100
        elif word in SCALES:
            total, group = total + max(group, 1) * SCALES[word], 0
        else:
            group += IN_WORDS.get(word, 0)
            divisor = DIVISORS.get(word.removesuffix("s"), 1)
    return Fraction(total + group, divisor)


@lru_cache(maxsize=4096)
def value_of(spelling: str) -> Fraction | None:
    if spelling[0].isalpha():
        return from_english(spelling)
    spelling = tidy(spelling.replace("\\,", ""))
    value = as_number(spelling)
    if value is not None and re.search("/|frac", spelling):
        divisor = re.findall(r"\d+", spelling)[-1]
        if divisor != str(value.denominator):  # like 48 + 24, 50/10 is a step still to be worked
            return None
    return value


def number_spans(text: str, value: Fraction) -> Iterator[Span]:
    """Each place where `text` spells this value or its negative, without its sign."""
    either_sign = (value, -value)
    for pattern in NUMBERS:
        for match in pattern.finditer(text):
            if value_of(match[0]) in either_sign:
                yield match.span()


@lru_cache(maxsize=4)
def symbols_of(text: str) -> tuple[list[str], list[Span]]:
    r"""Its symbols and their places. Those of `\frac{\sqrt{3}}{2}` are those of `√3/2`."""
    symbols, places = [], []
    for match in SYMBOL.finditer(text):
        plain = match[0] if match[0].isascii() else tidy(match[0].replace("√", r"\sqrt"))
        for symbol in SYMBOL.findall(plain):
            if not ONLY_A_LOOK.fullmatch(symbol):
                symbols.append("/" if symbol == "}{" else symbol.lstrip("\\"))
                places.append(match.span())
    return symbols, places


def formula_spans(text: str, formula: str) -> Iterator[Span]:
    """Each place where `text` has a formula's symbols in order, or its words in any case."""
    (wanted, _), (symbols, places) = symbols_of(formula), symbols_of(text)
    if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}", formula):
        wanted, symbols = [x.lower() for x in wanted], [x.lower() for x in symbols]
    for first, symbol in enumerate(symbols if wanted else ()):
        if symbol == wanted[0] and symbols[first : first + len(wanted)] == wanted:
            start, end = places[first][0], places[first + len(wanted) - 1][1]
            before, after = text[max(start - 1, 0) : start + 1], text[end - 1 : end + 1]
            if not any(re.fullmatch("[a-zA-Z]{2}", edge) for edge in (before, after)):  # in a word
                yield with_brackets(text, start, end)


def with_brackets(text: str, start: int, end: int) -> Span:
    """Widened to the brackets that it closes and has not opened, or opens and has not closed."""
    depth = lowest = 0
    for bracket in re.findall("[{}()]", text[start:end]):
        depth += 1 if bracket in "{(" else -1
        lowest = min(lowest, depth)
    for _ in range(-lowest):
        start -= len(opened[0]) if (opened := OPENED.search(text[max(start - 9, 0) : start])) else 0
    closers = re.compile(rf"(?:\s?[}})]){{0,{depth - lowest}}}").match(text, end)
    return start, closers.end() if closers else end
