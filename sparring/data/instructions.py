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
# As in "Give only the letter." or "Write a Python program.", which are never the question itself.
NAMES_A_FORMAT = re.compile(
    r"(?:give|write|state|enter) (?:only |just )?(?:the|a|a single) "
    r"(?:number|integer|letter|result|(?:python )?program)(?: only)?(?:[.,:]|$| of the correct)",
    re.IGNORECASE,
)


def shared_sentences(sample: Sequence[str]) -> list[str]:
    """The sentences, and labels such as "Problem:", that many of the questions have."""
    separator = re.compile(rf"{NEXT_SENTENCE.pattern}|(?<=:)\s+|\n")
    counts = Counter(x.strip() for question in sample for x in set(separator.split(question)))
    least = max(2, min(len(sample) // 2 + 1, MANY))
    shared = [sentence for sentence, count in counts.items() if sentence and count >= least]
    return sorted(shared, key=len, reverse=True)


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
    before = None
    while question != before:
        before = question
        for sentence in shared:
            question = question.removeprefix(sentence).removesuffix(sentence).strip()
    return question


def digests_without(sentences: Sequence[str], problems: Sequence[Problem]) -> list[tuple[str, str]]:
    """The digest of each problem that has some of these sentences, and its digest without them."""
    digests, answers = {}, defaultdict(set)
    for problem in problems:
        wrapped = stem_of(problem.question, problem.choices)
        stem = without_sentences(wrapped, sentences)
        if stem and stem != wrapped:
            bare = replace(problem, question=stem + problem.question.removeprefix(wrapped))
            digests[problem.digest] = bare.digest
            answers[bare.digest].add(answer_text(problem.answer, problem.choices))
    # If what is left has several answers, then what was taken off was a part of the question.
    return [(digest, bare) for digest, bare in digests.items() if len(answers[bare]) == 1]


def bare_digests(problems: Sequence[Problem]) -> list[tuple[str, str]]:
    """Each wrapped problem's digest, paired with those that it has without its instruction."""
    # A prompt has no gold answer to tell twins by, so each counts as having one of its own.
    problems = [Problem(x.whole_chat, x.digest) if isinstance(x, Prompt) else x for x in problems]
    sample = [stem_of(x.question, x.choices) for x in problems[:: 1 + len(problems) // SAMPLE]]
    shared = shared_sentences(sample)
    if not shared:
        return []
    instruction = instruction_among(shared, sample)
    twins = digests_without(instruction, problems)
    # Another set may have the question with its format or without it, so both count.
    with_formats = [x for x in shared if x in instruction or NAMES_A_FORMAT.match(x)]
    if with_formats != instruction:
        twins += digests_without(with_formats, problems)
    return twins
