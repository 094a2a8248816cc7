"""From an unhealthy checkup to the flags that should mend it."""

import math
from collections.abc import Sequence
from statistics import quantiles
from typing import Any

from reply import Turn
from sparring.run.health import Checkup

BUDGETS = ("think_tokens", "work_tokens", "answer_tokens", "code_tokens")
LADDER = ("arithmetic", "gsm8k", "deepmath-easy", "deepmath-medium", "deepmath-hard")
GROWTH = 4  # replies that were cut off are let run this many times as long
LARGEST_GROUP = 32


def remedies(checkup: Checkup, flags: Any) -> dict[str, Any]:
    """The next changes to try. Budgets come first, as cut-off replies spoil every other figure."""
    wanted = {figure.remedy for figure in checkup.figures}
    if budgets := wanted.intersection(BUDGETS):
        return {name: GROWTH * max(getattr(flags, name), 16) for name in sorted(budgets)}
    changes: dict[str, Any] = {}
    if "dtype" in wanted:
        changes["dtype"] = "float32"
    if "decoding" in wanted:
        changes["decoding"] = "guided"
    elif "episodes" in wanted:
        changes |= {"episodes": 2 * flags.episodes, "temperature": max(flags.temperature, 1.0)}
    if "answer_share" in wanted:
        changes["answer_share"] = min(flags.answer_share / 2, 0.1)
    elif wanted & {"easier", "harder"}:
        changes |= other_difficulty(checkup, flags, -1 if "easier" in wanted else 1)
    return {name: value for name, value in changes.items() if value != getattr(flags, name)}


def other_difficulty(checkup: Checkup, flags: Any, direction: int) -> dict[str, Any]:
    """If the odd reply differs, larger groups will show it. Otherwise only other problems can."""
    has_both = len({turn.solved for turn in checkup.turns}) == 2
    if has_both and flags.group_size < LARGEST_GROUP:
        return {"group_size": min(4 * flags.group_size, LARGEST_GROUP)}
    if flags.data == "arithmetic":
        return {"difficulty": min(flags.difficulty * 2 if direction > 0 else 1, 30)}
    if flags.data not in LADDER:  # the user's own
        own_columns = {"question_column": "", "answer_column": "", "test_data": ""}
        return own_columns | {"data": "arithmetic", "difficulty": 1 if direction < 0 else 4}
    return {"data": LADDER[min(LADDER.index(flags.data) + direction, len(LADDER) - 1)]}


def enough_for(budget: str, turns: Sequence[Turn], most: int) -> int:
    """A round budget that nine of these replies in ten fit with room to spare."""
    lengths = [len(turn.rationale_span) for turn in turns]
    if budget != "work_tokens":  # the tokens before the rationale, or after it
        lengths = [len(turn.samples) - length for turn, length in zip(turns, lengths, strict=True)]
    needed = 1.2 * quantiles(lengths * 2, n=10)[-1] + 1
    unit = 2 ** max(int(math.log2(needed)) - 2, 0)
    return min(unit * math.ceil(needed / unit), most)
