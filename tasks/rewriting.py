"""Asked to simplify, factor or expand, a model could box the question's formula, and be "equal".

So where the question holds a formula that equals the gold answer, an answer must also have the gold
answer's form. Form is judged by the symbols that are used, in any order.
"""

import re
from collections import Counter

from notation.latex import tidy
from notation.numbers import without_name

# Words end a formula, and so do the marks around LaTeX and an equals sign.
BETWEEN_FORMULAS = re.compile(
    r"\$+|\\[\[\]()]|[=?:\n]|[.,](?:\s|$)|\\(?:begin|end)\{(?:align|equation)\*?\}"
    r"|(?<![\\\w])(?!sqrt|sin|cos|tan|log)[A-Za-z]{4,}\b|\b(?:is|of|the|to|as|in|and|for|if)\b"
)


def symbols(formula: str) -> Counter[str]:
    r"""Without brackets, and without the sign for a product except between two numbers.

    >>> symbols(r"\frac{x}{2} \cdot (y)") == symbols("yx/2")
    True
    """
    formula = re.sub(r"(?<=\d)\s*(?:\\cdot|\\times|\*)\s*(?=\d)", "×", formula)
    formula = re.sub(r"\\cdot|\\times|[*(){}\[\]]", " ", formula.replace(r"\frac", "/"))
    found = re.findall(r"\\[a-zA-Z]+|sqrt|\d+(?:\.\d+)?|\S", formula.strip().removeprefix("+"))
    return Counter(symbol.removeprefix("\\") for symbol in found)


def distance(first: Counter[str], second: Counter[str]) -> int:
    return (first - second).total() + (second - first).total()


def possible_sources(question: str, gold: str, answer: str) -> list[str]:
    """The question's formulas that `answer` may be a disguise of. Algebra has the last word."""
    wanted, given = (symbols(without_name(tidy(text))[1]) for text in (gold, answer))
    if wanted == given:
        return []
    sources = []
    for formula in dict.fromkeys(map(tidy, BETWEEN_FORMULAS.split(question))):
        asked = symbols(formula)
        is_related = asked.total() > 1 and asked != wanted and (asked & given).total() > 0
        is_nearer = distance(given, asked) <= distance(given, wanted)
        if is_related and (is_nearer or given.total() > wanted.total()):
            sources.append(formula)
    return sorted(sources, key=lambda formula: distance(given, symbols(formula)))[:2]
