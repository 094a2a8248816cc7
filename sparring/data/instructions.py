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


def shared_sentences(questions: Sequence[str]) -> list[str]:
    """The sentences, and labels such as "Problem:", that many of the questions have."""
    sample = questions[:: 1 + len(questions) // SAMPLE]
    separator = re.compile(rf"{NEXT_SENTENCE.pattern}|(?<=:)\s+|\n")
    counts = Counter(x.strip() for question in sample for x in set(separator.split(question)))
    least = max(2, min(len(sample) // 2 + 1, MANY))
    shared = [sentence for sentence, count in counts.items() if sentence and count >= least]
    shared.sort(key=len, reverse=True)
    if most_still_ask(sample, shared):
        return shared
    # So the question itself is shared. In "How many are left? Give only the number." it is the
    # sentence with a question mark, and in "3, 5, 7. Find the sum." it is a command.
    asking = [sentence for sentence in shared if asks_in(sentence)]
    instruction = [x for x in shared if not (x in asking and x.endswith("?"))]
    if most_still_ask(sample, instruction):
        return instruction
    return [sentence for sentence in shared if sentence not in asking]


def most_still_ask(questions: Sequence[str], instruction: Sequence[str]) -> bool:
    asking = [x for x in questions if asks_in(without_sentences(x, instruction))]
    return 2 * len(asking) >= len(questions)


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


def bare_digests(problems: Sequence[Problem]) -> dict[str, str]:
    """For each wrapped problem's digest, the one that it has without its set's instruction."""
    # A prompt has no gold answer to tell twins by, so each counts as having one of its own.
    problems = [Problem(x.whole_chat, x.digest) if isinstance(x, Prompt) else x for x in problems]
    stems = [stem_of(problem.question, problem.choices) for problem in problems]
    shared = shared_sentences(stems)
    if not shared:
        return {}
    digests, answers = {}, defaultdict(set)
    for problem, wrapped in zip(problems, stems, strict=True):
        stem = without_sentences(wrapped, shared)
        if stem and stem != wrapped:
            bare = replace(problem, question=stem + problem.question.removeprefix(wrapped))
            digests[problem.digest] = bare.digest
            answers[bare.digest].add(answer_text(problem.answer, problem.choices))
    # If what is left has several answers, then what was taken off was a part of the question.
    return {digest: bare for digest, bare in digests.items() if len(answers[bare]) == 1}
