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
POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cubed": "^3"}
SIGNS = {r"\^\{?\\circ\}?|°|\\degree": " degree ", r"\\?%": " percent ", "/": " per "}
# After a value, these change it or hedge it.
NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|no|but|if|least|most|more|less|fewer|than|over|under|above|below|about|plus"
    r"|minus|negative|to|maybe|perhaps|approx\w*|[eik]|pi|bce?|abc|xyz|sin|cos|tan|log|ln|exp|mod"
    r"|sqrt|root|power|factorial|doubled?|tripled?|twice|halved?|half|third|quarter|\w+(?<!mon)th"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+[nrfxh]ty"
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
    if (
        NOT_A_UNIT.search(text)
        or len(names) > 4
        or (powers and not names and "square" not in words)
    ):
        return None
    singular = [name if name in SHORT_NAME else re.sub("(?<=..)s$", "", name) for name in names]
    return (*(SHORT_NAME.get(name, name) for name in singular), *powers)


def measured(text: str) -> Measured:
    """A tidy answer, cut into its value and its unit. Bare letters after a formula are no unit."""
    whole = TEXT.fullmatch(text)
    is_text = bool(whole and re.search(r"\d", text))
    if whole and is_text:
        text = whole[1].strip()
    if text[:1] in ("€", "£"):
        return Measured(measured(text[1:].strip()).value, ("euro" if text[0] == "€" else "lb",))

    value = text
    while (
        (end := UNIT.search(value)) and end.start() and not re.search(r"\d", end[0].split("^")[0])
    ):
        value = value[: end.start()].rstrip().removesuffix("/").rstrip()
    if plain := PLAIN_UNIT.search(value):
        first = re.split("[ ./^]", plain[0])[0]
        is_spaced = value[plain.start() - 1] == " "
        # 2t is a product, and so is 2 m, unless it stands in text.
        is_unit = len(first) > 1 and first.lower().removesuffix("s") in SHORT_NAME
        is_word = is_spaced and re.fullmatch("(?=.*[aeiouy])[A-Za-z]{3,}", first)
        is_after_value = re.search(r"(?:[\d})%]|\\pi|\\circ|°)\s*$", value[: plain.start()])
        is_rate = is_spaced and re.fullmatch(r"m/[sh](?:\^\{?2\}?)?", plain[0])
        if is_after_value and (is_unit or is_word or is_rate or (is_text and is_spaced)):
            value = UNIT.sub("", value[: plain.start()].rstrip())
    unit = unit_words(text[len(value) :])
    return Measured(text) if unit is None or not value else Measured(value.strip(), unit)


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
