"""Which questions has a run seen? Those are never scored as its test, whatever file they are in."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from machinery import ranks
from machinery.errors import UserError
from problems import Problem

FILE = "seen_questions.txt"


def read_seen(folder: Path) -> set[str]:
    """Empty for a run that kept no record. A snapshot or an adapter has its run's."""
    for run in (folder, folder.resolve().parent.parent):
        if (run / FILE).is_file():
            return set((run / FILE).read_text().split())
        if folder.resolve().parent.name not in ("snapshots", "adapters", "model"):
            break
    return set()


def as_text(digests: Iterable[str]) -> str:
    return "\n".join([*sorted(digests), ""])


def unseen(problems: Sequence[Problem], seen: Collection[str], name: str) -> list[Problem]:
    kept = [problem for problem in problems if problem.digest not in seen]
    if not kept:
        raise UserError(f"every problem of {name} was seen in training. Test on other problems.")
    if left_out := len(problems) - len(kept):
        ranks.say(f"{name}: {left_out} of {len(problems)} were seen in training, and are left out.")
    return kept
