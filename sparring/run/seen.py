"""Which questions have these weights seen? Those are never scored as their test.

The record is a file of digests. It lies beside every copy of the weights that we write, so it
goes wherever they go, and a run that starts from them adds to it. A question that its set
wraps in an instruction is known both with and without it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from problems import Problem, Prompt
from sparring.data.instructions import bare_twins
from sparring.reading.entry import digest_of, stem_of
from sparring.run import upgrade
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.files import write_text

SEEN = "seen_questions.txt"


def read_seen(folder: Path) -> set[str]:
    """Empty if there is no record. Weights that are still inside a run have that run's."""
    if (folder / SEEN).is_file():
        return set((folder / SEEN).read_text(encoding="utf-8").split())
    above = folder.resolve().parent
    return read_seen(above.parent) if above.name in ("snapshots", "adapters", "model") else set()


def write_seen(folder: Path, digests: Iterable[str]) -> None:
    if lines := sorted(digests):
        write_text(folder / SEEN, "\n".join([*lines, ""]))


def with_twins(record: set[str], problems: Sequence[Problem]) -> set[str]:
    """The record, with every other digest of those among `problems` that it names."""
    seen = record | upgrade.todays_digests(record, problems)
    if not seen:
        return seen
    unwrapped = bare_twins(problems)
    twins = [(problem.digest, bare.digest) for problem, bare in unwrapped] + as_written(problems)
    # Whoever has seen the first digest of a link has seen the second.
    links = twins + [(second, first) for first, second in twins]
    links += as_plain_text([*problems, *(bare for _, bare in unwrapped)])
    # A twin's twin counts too: it is the same question in another of its set's instructions.
    while also_seen := {second for first, second in links if first in seen} - seen:
        seen |= also_seen
    return seen


def as_written(problems: Sequence[Problem]) -> list[tuple[str, str]]:
    """Each chat whose system message is replaced: its digest, and the one with its own message."""
    chats = [x for x in problems if isinstance(x, Prompt) and x.own_messages != x.earlier]
    return [(chat.digest, replace(chat, system_prompt="").digest) for chat in chats]


def as_plain_text(problems: Sequence[Problem]) -> list[tuple[str, str]]:
    """Each problem's digest, with those that it gets without its options, or read as a prompt.

    These links go one way, as "Which is true?" is many questions with different options.
    """
    links = []
    for problem in problems:
        if not isinstance(problem, Prompt) and (problem.choices or problem.system_prompt):
            texts = {problem.question, stem_of(problem.question, problem.choices)}
            texts |= {problem.system_prompt + text for text in texts}
            links += [(problem.digest, digest_of(text)) for text in texts]
    return links


def unseen(problems: Sequence[Problem], record: set[str], name: str) -> list[Problem]:
    seen = with_twins(record, problems)
    kept = [problem for problem in problems if problem.digest not in seen]
    if not kept:
        fix = "Test on other problems, which a trainer takes as --test-data"
        raise UserError(f"every problem of {name} was seen in training. {fix}.")
    if left_out := len(problems) - len(kept):
        ranks.say(f"{name}: {left_out} of {len(problems)} were seen in training, and are left out.")
    return kept
