"""What does a question ask for? Nothing else in its wording may change a verdict.

A *request* is a sentence that ends in a question mark, or that gives a command such as "find". A
story requests nothing. An *ask* is a request for something in the problem: "Solve it in steps" is
only about the reply.
"""

import re
from functools import lru_cache
from string import ascii_uppercase

from sparring.grading.latex import formula_places, tidy, unwrapped

# After a full stop, or before a capital that starts a line or follows a formula.
NEXT_SENTENCE = re.compile(r"(?<=[.?!])\s+|(?:\n|(?<=[$\]]) *)(?=[A-Z][a-z ])")
COMMAND = re.compile(
    r"(?:^|[,:;$)\]]|\b(?:then|and|please))\W*(?P<ask>(?:find|determine|compute|calculate|evaluate"
    r"|solve|give|state|name|list|enter|write|express|convert|put|sort|arrange|order|rank|expand"
    r"|factor|factori[sz]e|round)\b.*)"
    r"|(?P<question>\b(?:what|which|how|who|when|where)\b.*\?|^(?:\w+ )?answer (?:should|must) .*"
    r"|^.*___.*)",
    re.IGNORECASE,
)
# As in "Give your answer in a box" or "Solve it step by step".
ABOUT_THE_REPLY = re.compile(
    r"(?:\S+ ){0,5}(?:your?|it|them|problem|question|task|answer|step|reasoning)s?\b", re.IGNORECASE
)
AN_ORDER = re.compile(  # wherever in the question it stands
    r"(?:creasing|ical|the|reverse) order|scending|(?:be|in|,) sorted|sorted list|backw"
    r"|respectively|(?:est|er) (?:\w+ )?first|(?:est|least|from \w+) to \w+st\b"
    r"|from (?:high|low|small|large)|(?:^|\. )(?:sort|arrange|rank|order) "
    r"|(?:start|beginn)ing with the"
)
LIST_OF_NUMBERS = re.compile(r"-?\d+(?:, ?-?\d+){2,}")
BITS = re.compile(r"\b(?:bits?|binary|leading zeroe?s?)\b", re.IGNORECASE)
LETTER_CASE = re.compile(r"\b(?:upper|lower|swap the)[ -]?case\b", re.IGNORECASE)
A_SET = re.compile(
    r"\b(?:roots|solutions|solution set|zeroe?s|eigenvalues|factors|divisors|poles|asymptotes"
    r"|intercepts|(?:critical|fixed|intersection) points|points of intersection|possible \w+s"
    r"|which of the following|value\(?s\)? of (?:[a-z]|\\[a-z]+)(?!\(| at)"
    r"|all (?:\w+ ){0,2}(?<!the )(?:numbers|integers|primes|pairs|triples|functions|[a-z]))\b"
)
AN_UNKNOWN = re.compile(r"solve|(?:find|what(?: is)?) [a-z]\b")
SEVERAL_ROOTS = re.compile(r"(?=.*(?:[\^|²]|\) ?\(|sin|cos))[^=]*=[^=]*", re.DOTALL)  # one equation
# As in "the roots and their sum" or "values of x, y"; but not "the factors of 12 and 18".
TWO_THINGS = re.compile(
    r"(?: and|, then) (?!\d|list|give|state|write)|\b[a-z], ?[a-z]\b|in order(?! to)"
)
CONDITIONS = re.compile(r" (?:such|so|if|when|given|that|for which|with|of inter|(?:are|is) \w )|=")
FORMS = {
    "decimal": "decimal|figures|digits|numeral",
    "fraction": "fraction",
    "mixed": "mixed number",
    "scientific": "scientific|standard form",
    "words": "words",
    "formula": r"(?:standard|vertex|intercept|radical|polar) form|factored|expanded",
}
OPTION_MARK = re.compile(r"(?m)(?<![^\s,;])\(?([A-Ja-j]) ?(?:[).]|(?<=^.):)\s*")


@lru_cache(maxsize=1024)
def requests_in(question: str) -> list[str]:
    """Each from its verb, or its word such as "how", to the end of its sentence."""
    sentences = (" ".join(sentence.split()) for sentence in NEXT_SENTENCE.split(question))
    commands = filter(None, map(COMMAND.search, sentences))
    return [command["ask"] or command["question"] for command in commands]


def asks_in(question: str) -> list[str]:
    """
    >>> asks_in("Solve it in steps. If Ana has 3 pears, find their cost. How many has Bo?")
    ['find their cost.', 'How many has Bo?']
    """
    return [x for x in requests_in(question) if x.endswith("?") or not ABOUT_THE_REPLY.match(x)]


def asks_for_a_set(question: str) -> bool:
    """Does it clearly ask for values of one thing, and for no order among them?

    >>> asks_for_a_set("Find x if x^2 = 4 and x < 9."), asks_for_a_set("List the moves.")
    (True, False)
    """
    marks = r"(?<=s) \W{0,2}\([a-z, ]+\)|\$|\\[()\[\]]"  # and the (x, y) of "pairs (x, y)"
    asks = [" ".join(re.sub(marks, " ", ask.lower()).split()) for ask in asks_in(question)]
    has_two_things = any(TWO_THINGS.search(CONDITIONS.split(ask)[0]) for ask in asks)
    if has_two_things or question.count("?") > 1 or AN_ORDER.search(question.lower()):
        return False
    is_to_be_solved = any(map(AN_UNKNOWN.match, asks)) and SEVERAL_ROOTS.fullmatch(question)
    return bool(is_to_be_solved) or any(map(A_SET.search, asks))


def is_rearranged(items: list[str], question: str) -> bool:
    """Does the question list these very numbers? Then it can be asking only for their order."""
    lists = (given.replace(" ", "").split(",") for given in LIST_OF_NUMBERS.findall(question))
    return sorted(items) in map(sorted, lists)


def forms_asked(question: str) -> set[str]:
    """
    >>> forms_asked("In a mixed bag, what share is red? Write it as a common fraction.")
    {'fraction'}
    """
    requests = "\n".join(requests_in(question)).lower()
    lead = r"(?<!reasoning )(?<!steps )(?<!work )\b(?:as|in|to|into|or) (?:an? )?(?:\w+[ -])?"
    forms = {form for form, names in FORMS.items() if re.search(f"{lead}(?:{names})", requests)}
    asks = "\n".join(asks_in(question)).lower()
    if re.search(r"(?m)(?:^|and )(?:expand|factor(?:i[sz]e)?)\b", asks):
        forms.add("formula")
    return forms


@lru_cache(maxsize=1024)
def formulas_in(question: str) -> set[str]:
    """Each equation comes whole, and side by side."""
    question = question.replace(" divided by ", "/")
    pieces = [question[start:end] for start, end in formula_places(question)]
    return {tidy(part) for piece in pieces for part in (piece, *piece.split("="))} - {""}


@lru_cache(maxsize=1024)
def options_in(question: str) -> dict[str, str]:
    r"""The options that stand in a question's own text, by their letters.

    >>> options_in("How many?\n$\\textbf{(A)}\\ 6 \\qquad \\textbf{(B)}\\ 8$\nThink first.")
    {'A': '6', 'B': '8'}
    """
    text = "\n".join(unwrapped(tidy(line)) for line in question.splitlines())
    _, *letters_and_texts = OPTION_MARK.split(text)
    letters = "".join(letters_and_texts[::2]).upper()
    first = letters.rfind("AB")
    options = {}
    if first >= 0:
        texts = letters_and_texts[1::2][first:]
        for expected, letter, option in zip(ascii_uppercase, letters[first:], texts, strict=False):
            if letter != expected:
                break
            options[letter] = NEXT_SENTENCE.split(option)[0].strip(" \n,;.")
    return options
