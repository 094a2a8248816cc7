"""Many sets wrap every question in one instruction. It is still the same question without it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from problems import Problem, Prompt
from sparring.grading.questions import NEXT_SENTENCE, asks_in
from sparring.reading.entry import answer_text, stem_of

SAMPLE = 1000  # questions, in which the instruction is looked for
MANY = 50  # of those share a sentence of it; or else most do
# A whole sentence, as in "Give only the letter, nothing else." or "Write a Python program.". One
# with any other ending, such as "Give the result, modulo 7.", may be the question itself.
COMMAND = r"(?:(?:please|then|note:) )?(?:give|write|state|enter) (?:me )?(?:only |just )?"
ADJECTIVE = r"single|final|correct|numerical|complete|option|python|c\+\+"
ENDING = (
    r"only|in python|(?:and )?nothing else|of the correct (?:option|answer|choice)"
    r"|(?:without|with no|no) (?:any )?(?:units?|explanations?|words|other text)"
    r"|read(?:ing|s)? from (?:stdin|standard input)|a(?:,? [b-j])*(?:,? or [b-j])+"
)
# With no "or", a list counts only after "letter" or "option": "the solution a, b" has variables.
LETTERS = r"a(?:,? [b-j])+"
FORMAT = (
    rf"(?:letter|option)(?:\W+(?:{ENDING}|{LETTERS}))*"
    rf"|(?:number|integer|value|result|code|program|solution)(?:\W+(?:{ENDING}))*"
)
NAMES_A_FORMAT = re.compile(
    rf"\W*{COMMAND}(?:the|an?|one) (?:(?:{ADJECTIVE}) )*(?:{FORMAT})\W*",
    re.IGNORECASE,
)

Twins = list[tuple[Problem, Problem]]  # each problem as its set wraps it, and bare


def shared_sentences(sample: Sequence[str]) -> list[str]:
    """The sentences, and labels such as "Problem:", that many of the questions have."""
    separator = re.compile(rf"{NEXT_SENTENCE.pattern}|(?<=:)\s+|\n")
    counts = Counter(x.strip() for question in sample for x in set(separator.split(question)))
    least = max(2, min(len(sample) // 2 + 1, MANY))
    return [sentence for sentence, count in counts.items() if sentence and count >= least]


def instruction_among(shared: list[str], sample: Sequence[str]) -> list[str]:
    """In "3, 5, 7. Find the sum." the shared sentence is the question itself, and is left out."""
    still_asking = sum(1 for question in sample if asks_in(without_sentences(question, shared)))
    if 2 * still_asking < len(sample):
        return [sentence for sentence in shared if not asks_in(sentence)]
    return shared


def without_sentences(question: str, shared: Sequence[str]) -> str:
    """Without any that stand at its start or its end.

    >>> without_sentences("Be brief. Q: What is 2 + 3? Be brief.", ["Be brief.", "Q:"])
    'What is 2 + 3?'
    """
    longest_first = sorted(shared, key=len, reverse=True)  # as one may be a part of another
    before = None
    while question != before:
        before = question
        for sentence in longest_first:
            question = question.removeprefix(sentence).removesuffix(sentence).strip()
    return question


def twins_without(sentences: Sequence[str], problems: Sequence[Problem]) -> Twins:
    """Each problem that has some of these sentences, and the same without them."""
    twins, answers = [], defaultdict(set)
    for problem in problems:
        wrapped = stem_of(problem.question, problem.choices)
        stem = without_sentences(wrapped, sentences)
        if stem and stem != wrapped:
            bare = replace(problem, question=stem + problem.question.removeprefix(wrapped))
            twins.append((problem, bare))
            answers[bare.digest].add(answer_text(problem.answer, problem.choices))
    # If what is left has several answers, then what was taken off was a part of the question.
    return [(problem, bare) for problem, bare in twins if len(answers[bare.digest]) == 1]


def bare_twins(problems: Sequence[Problem]) -> Twins:
    """Each wrapped problem, paired with what it is without its instruction."""
    # A prompt has no gold answer to tell twins by, so each counts as having one of its own.
    problems = [Problem(x.whole_chat, x.digest) if isinstance(x, Prompt) else x for x in problems]
    sample = [stem_of(x.question, x.choices) for x in problems[:: 1 + len(problems) // SAMPLE]]
    shared = shared_sentences(sample)
    if not shared:
        return []
    instruction = instruction_among(shared, sample)
    twins = twins_without(instruction, problems)
    # Another set may have the question with its format or without it, so both count.
    formats = [x for x in shared if x not in instruction and NAMES_A_FORMAT.fullmatch(x)]
    for sentence in formats:  # each alone, as two formats may give one question two answers
        twins += twins_without([*instruction, sentence], problems)
    if len(formats) > 1:
        twins += twins_without([*instruction, *formats], problems)
    return twins
