"""Reading an answer as people and models write it: as a number, as words, or as tidied LaTeX."""

import re
from fractions import Fraction
from functools import lru_cache

from forms import closing_brace

LONGEST = 1000  # characters in an answer
DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,20}|\d{1,300})(?:\.\d{0,300})?|\.\d{1,300}"
NUMBER = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<plain>{DECIMAL})(?:(?:[eE]|\\(?:times|cdot)10\^)\{{?(?P<power>[+-]?\d{{1,3}})\}}?)?"
    rf"|(?P<whole>\d{{1,300}}(?=\\))?(?:\\frac\{{)?(?P<top>-?(?:{DECIMAL}))(?:/|\}}\{{)(?P<bottom>{DECIMAL})\}}?)",
    re.ASCII,
)
NAMED = re.compile(r"^(\\?[A-Za-z]+)\s*=")
TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm)\s*\{([^{}]*)\}")
UNIT = re.compile(
    r"(?:\^\{?\\circ\}?|°|\\?%|\\(?:text|mbox|mathrm)\{[A-Za-z ./]*\}(?:\^\{?[23]\}?)?)$"
)
NOT_A_UNIT = re.compile(
    r"\b(?:or|not|least|most|more|less|[ei]|pi|dozen|hundred|thousand|\w+illion)s?\b|\{[ap]\.?m",
    re.I,
)


@lru_cache(maxsize=4096)
def tidy(answer: str) -> str:
    """Take out what changes only the look."""
    answer = re.sub(
        r"\\[dt]frac", r"\\frac", answer.replace("−", "-").replace("{,}", ",").replace(",\\!", ",")
    )
    answer = re.sub(r"\\left\b|\\right\b|\\displaystyle|\\?\$|\\!", "", answer)
    answer = re.sub(
        r"\\frac\s*(?:(\d)|\{(\d+)\})\s*(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}", answer
    )
    answer = re.sub(r"π|(?<![\\A-Za-z])pi\b", r"\\pi ", answer)
    return re.sub(r"(?<!\\)\\[,;: ]|~", " ", answer).strip().removesuffix(".")


def squeeze(text: str) -> str:
    return re.sub(r"(?<![\d,\s])\s+|\s+(?![\d\s])", "", text)  # "1 2" is not 12, nor "1, 200" 1200


@lru_cache(maxsize=4096)
def as_number(text: str) -> Fraction | None:
    """
    >>> texts = ("x = 1,200", r"2 \\frac{1}{2} \\text{ cm}", "3e-2", "3 + 4")
    >>> [str(as_number(text)) for text in texts]
    ['1200', '5/2', '3/100', 'None']
    """
    if (unit := UNIT.search(text)) and not NOT_A_UNIT.search(unit[0]):
        text = text[: unit.start()]
    match = NUMBER.fullmatch(squeeze(NAMED.sub("", text)))
    if not match:
        return None
    part = {
        name: Fraction(x.replace(",", ""))
        for name, x in match.groupdict().items()
        if x and name != "sign"
    }
    if "plain" in part:
        value = part["plain"] * Fraction(10) ** int(part.get("power", 0))
    elif part["bottom"]:
        value = part.get("whole", 0) + part["top"] / part["bottom"]
    else:
        return None
    return -value if match["sign"] == "-" else value


def as_words(text: str) -> str | None:
    """To algebra, "on" and "no" are the same product."""
    words = " ".join(TEXT.sub(r"\1", text).casefold().split())
    spelled = TEXT.fullmatch(text) or words == "no" or re.search(r"[^\W\d_]{3}", words)
    return (
        words.strip("()")
        if spelled and re.fullmatch(r"\(?[^\W\d_](?:[^\W\d_]|[ '-])*\)?", words)
        else None
    )


def readable(gold: str) -> bool:
    """A gold answer that is empty or broken off matches nothing, not even itself."""
    return (
        len(gold) <= LONGEST
        and bool(re.search(r"[\w∞∅]", gold))
        and closing_brace(gold + " }") == len(gold) + 1
    )
