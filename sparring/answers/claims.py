r"""What does a box claim? It may say one thing in several ways, but it may not say two things.

an option       (C) 12              the letter and the value must belong together
yes or no       Yes, it converges   no doubt may follow
a chain         25/7 \approx 3.57   each link must agree with the next
"""

import re
from collections.abc import Callable, Mapping

from sparring.answers.algebra import are_close, equivalent, numerically
from sparring.answers.latex import OR, spelling, split_outside_brackets, unwrapped
from sparring.answers.numbers import NAMED, read_number
from sparring.answers.questions import formulas_in
from sparring.answers.units import measured

Same = Callable[[str, str], bool]

LETTER_AND_VALUE = re.compile(r"(?:[Oo]ption )?\(?([A-Ja-j])(?: ?[).:] ?(.*))?")
YES_OR_NO = re.compile(r"(?:(?P<yes>yes|true)|no|false)(?:[,.;:](?P<reason>.*))?")
DOUBT = re.compile(r"\b(?:or|but|if|unless|maybe|depends|yes|true|false)\b|^\W*no\W*$")
ROUGHLY = r"\approx"
MOST_LINKS = 6


def yes_or_no(text: str) -> bool | None:
    """
    >>> [yes_or_no(text) for text in ("Yes, it does", "False", "Yes, if x > 0", "no solution")]
    [True, False, None, None]
    """
    said = YES_OR_NO.fullmatch(unwrapped(text).lower())
    if not said or DOUBT.search(said["reason"] or ""):
        return None
    return bool(said["yes"])


def option_named(text: str, options: Mapping[str, str], same: Same) -> str | None:
    """The letter of the one option that a text names: by that letter, its value, or both."""
    named = LETTER_AND_VALUE.fullmatch(unwrapped(text))
    is_variable = text.islower() and text in options.values()  # as the e of "(B) e" is
    if named and not is_variable and (letter := named[1].upper()) in options:
        return letter if not named[2] or same(options[letter], named[2]) else None
    letters = [letter for letter, value in options.items() if same(value, text)]
    return letters[0] if len(letters) == 1 else None


def links_of(chain: str, question: str) -> list[str]:
    r"""The values of a chain that holds, each under the chain's name. Any of them may be graded.

    >>> links_of(r"t = 25/7 \approx 3.57", ""), links_of("2 = 3", ""), links_of("x = 3", "")
    (['t = 25/7', 't = 3.57'], [], [])
    """
    exact, roughly, rounded = chain.partition(ROUGHLY)
    links = split_outside_brackets(exact, f"=|{OR}")
    if not links or len(links) > MOST_LINKS or len(links) + bool(roughly) == 1:
        return []

    # The first link may only say what was asked for: a name, or a formula of the question.
    name, given = "", set(map(spelling, formulas_in(question)))
    if NAMED.fullmatch(f"{links[0]} ="):
        name = f"{links.pop(0)} = "
    elif not links[0] or (spelling(links[0]) in given and spelling(chain) not in given):
        links.pop(0)

    values = list(map(without_unit, links))
    if not all(are_equal(values[0], value) for value in values[1:]):
        return []
    if roughly:
        if values and not rounds_to(values[0], rounded.strip()):
            return []
        links.append(rounded.strip())
    return [name + link for link in links if spelling(name + link) != spelling(chain)]


def without_unit(link: str) -> str:
    """But 25% is 1/4 here."""
    value, unit = measured(link)
    return f"({value})/100" if unit == ("percent",) else value


def are_equal(first: str, second: str) -> bool:
    """Most equations are no chain, and trying a point tells so far sooner than algebra does."""
    return are_close(first, second) and equivalent(first, second)


def rounds_to(formula: str, rounded: str) -> bool:
    number, value = read_number(rounded), numerically(formula)
    if number is None or value is None:
        return False
    return number.is_near(value * 100 if "%" in rounded else value)
