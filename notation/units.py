"""The unit after a value. It may be left out, but two that are given must agree."""

import re
from typing import NamedTuple

from notation.latex import TEXT, tidy, unwrapped

KNOWN = (
    "mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; "
    "in inch inches; ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram kilo; "
    "lb pound; oz ounce; ton tonne; ml milliliter millilitre; l liter litre; gal gallon; "
    "ms millisecond; s sec second; min minute; h hr hour; day; week; month; yr year; "
    "deg degree; rad radian; percent; dollar usd; cent; euro eur; mph; kph; c celsius; f fahrenheit"
)
SHORT_NAME = {name: names.split()[0] for names in KNOWN.split(";") for name in names.split()}
CURRENCIES = {"€": "euro", "£": "lb"}  # a pound is a pound
POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cubed": "^3"}
SIGNS = {r"\^\{?\\circ\}?|°|\\degree": " degree ", r"\\?%": " percent ", "/": " per "}
# After a value, these change it or hedge it.
NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|no|but|if|least|most|more|less|fewer|than|over|under|above|below|about|plus"
    r"|minus|negative|to|maybe|perhaps|approx\w*|[eik]|pi|bce?|abc|xyz|sin|cos|tan|log|ln|exp|mod"
    r"|sqrt|root|power|factorial|doubled?|tripled?|twice|halved?|half|third|quarter|\w+(?<!mon)th"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+[nrfxhe]ty"
    r"|dozen|hundred|thousand|lakh|crore|\w+illion|times \w+|base)s?\b|\b[ap]\.?m\b",
    re.IGNORECASE,
)
UNIT = re.compile(
    r"(?:\^\{?\\circ\}?|°|\\degree|\\?%|\\(?:text|mbox|mathrm)\{[A-Za-z ./]*\}(?:\^\{?[23]\}?)?)$"
)
PLAIN_UNIT = re.compile(r"(?<=[\d})\s])(?<!\\)[A-Za-z][A-Za-z ./]*(?:\^\{?[23]\}?)?$")


class Measured(NamedTuple):
    value: str
    unit: tuple[str, ...] = ()  # its words, each by its short name


def unit_words(text: str) -> tuple[str, ...] | None:
    r"""None if this is no unit.

    >>> unit_words("square inches"), unit_words(r"\text{ in}^2"), unit_words("squared")
    (('in', '^2'), ('in', '^2'), None)
    """
    text = unwrapped(text).lower()
    for pattern, word in SIGNS.items():
        text = re.sub(pattern, word, text)
    text = re.sub(r"\bmph\b", "mi per h", re.sub(r"\bk[mp]h\b", "km per h", text))
    words = re.findall(r"[a-z]+|\^[23]", text.replace("{", "").replace("per cent ", "percent "))
    powers = [POWERS.get(word, word) for word in words if word in POWERS or word[0] == "^"]
    names = [word for word in words if word not in POWERS and word[0] != "^"]
    is_only_a_power = powers and not names and "square" not in words  # as in "6 squared"
    if NOT_A_UNIT.search(text) or len(names) > 4 or is_only_a_power:
        return None
    singular = [name if name in SHORT_NAME else re.sub("(?<=..)s$", "", name) for name in names]
    return (*(SHORT_NAME.get(name, name) for name in singular), *powers)


def plain_unit_start(text: str, is_prose: bool) -> int | None:
    """Where a unit in bare letters begins. 2t is a product, and so is 2 m, except in prose."""
    letters = PLAIN_UNIT.search(text)
    if not letters or not re.search(r"(?:[\d})%°]|\\pi|\\circ)\s*$", text[: letters.start()]):
        return None
    first = re.split("[ ./^]", letters[0])[0]
    is_known = len(first) > 1 and first.lower().removesuffix("s") in SHORT_NAME
    is_word = re.fullmatch("(?=.*[aeiouy])[A-Za-z]{3,}", first)
    is_rate = re.fullmatch(r"m/[sh](?:\^\{?2\}?)?", letters[0])
    is_spaced = text[letters.start() - 1] == " "
    return letters.start() if is_known or (is_spaced and (is_word or is_rate or is_prose)) else None


def measured(text: str) -> Measured:
    """A tidy answer, cut into its value and its unit."""
    prose = TEXT.fullmatch(text) if re.search(r"\d", text) else None
    if prose:
        text = prose[1].strip()
    if text[:1] in CURRENCIES:
        return Measured(text[1:].strip(), (CURRENCIES[text[0]],))

    value = text
    while (marked := UNIT.search(value)) and marked.start():
        value = value[: marked.start()].rstrip().removesuffix("/").rstrip()
    if start := plain_unit_start(value, is_prose=bool(prose)):
        value = UNIT.sub("", value[:start].rstrip())
    unit = unit_words(text[len(value) :])
    return Measured(text) if unit is None or not value else Measured(value.strip(), unit)


def with_letter_as_unit(answer: str) -> str:
    """Where a number is wanted, the m of 5 m is no variable."""
    return re.sub(r"(?<=[\d}]) ([mgshlL])(?=(?:\^\{?[23]\}?)?$)", r" \\text{\1}", answer)


def same_unit(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Units of measure must be the same. Other words need only overlap: 5 apples, 5 red apples."""
    if not first or not second:
        return True
    measures = [
        [word for word in unit if word in SHORT_NAME or word[0] == "^"] for unit in (first, second)
    ]
    if measures[0] or measures[1]:
        return measures[0] == measures[1]
    return not set(first).isdisjoint(second)


def is_other_currency(first: str, second: str) -> bool:
    r"""Tidying takes \$ away with LaTeX's own $, so this reads the answers untidied."""
    for dollars, other in ((first, second), (second, first)):
        if re.match(r"\s*-?(?:\\\$|\$[^$]*$)", dollars):
            unit = measured(tidy(other)).unit
            if unit and unit[0] in SHORT_NAME and unit[0] != "dollar":
                return True
    return False
