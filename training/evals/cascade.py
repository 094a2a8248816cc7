"""Agon at inference: one rival drafts, the other challenges, and the challenger's answer counts.

Either rival could draft. Both directions are measured, and validation problems choose between them:
choosing on the test problems would flatter the result.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from machinery import ranks
from problems import Problem
from reply import Policy
from rival import Duel, Method, duel, measure, outcomes, solve
from training.evals.intervals import share
from verifier import Judge

# The metrics that a run prints as it goes, and at its end.
HEADLINES = r"(validation/)?(draft_)?pass@1|constant_answer"
SUMMARY = (
    r"(draft_|[ab]/|._then_./)?pass@1|pass@1_shuffled_drafts|constant_answer"
    r"|b_drafts|rescued|spoiled|\w+_overlap|\w+_tokens"
)


def for_evaluation(policy: Policy) -> Policy:
    return replace(policy, sampling=replace(policy.sampling, top_k=100, top_p=0.95))


def summary(duels: Sequence[Duel]) -> dict[str, float]:
    return measure(duels) | {
        key: x for name, cases in outcomes(duels).items() for key, x in share(name, cases).items()
    }


def report(played: Mapping[str, Sequence[Duel]], chosen: str) -> dict[str, float]:
    """The chosen direction under plain names.

    With two: each direction, each rival alone, and their shared errors.
    """
    metrics = summary(played[chosen])
    if len(played) == 2:
        for direction, duels in played.items():
            metrics |= {
                f"{direction}/{name}": value
                for name, value in summary(duels).items()
                if "draft_pass" not in name
            }
            metrics |= share(f"{direction[0]}/pass@1", [d.draft.correct for d in duels])
        wrong = [
            (not x.draft.correct, not y.draft.correct)
            for x, y in zip(*played.values(), strict=True)
        ]
        metrics |= share("error_overlap", [all(pair) for pair in wrong if any(pair)])
        p, q = 1 - metrics["a/pass@1"], 1 - metrics["b/pass@1"]
        # If their errors were independent.
        metrics |= {"chance_overlap": p * q / (p + q - p * q)} if p or q else {}
    return metrics


def evaluation_replies(method: Method, validation: int, test: int, evaluations: int) -> int:
    """The replies in all of a run's evaluations, of which `evaluations` come after the first."""
    # Replies to a problem, in all directions.
    cascade = 2 * (2 if method.swaps and len(method.adapters) == 2 else 1)
    first, control = 2 * test, test * method.reads
    return first + evaluations * cascade * validation + cascade * test + control


def evaluate(
    a: Policy,
    b: Policy,
    method: Method,
    judge: Judge,
    validation: Sequence[Problem],
    test: Sequence[Problem],
    seed: int,
) -> dict[str, float]:
    """One sample a problem.

    With no validation problems there is nothing to choose by, so `a` drafts.
    """
    directions = {"a_then_b": (for_evaluation(a), for_evaluation(b))}
    if validation and method.swaps and a is not b:
        directions["b_then_a"] = directions["a_then_b"][::-1]

    def play(problems: Sequence[Problem], direction: str) -> list[Duel]:
        (drafter, challenger), rng = (
            directions[direction],
            random.Random(f"{seed}/evaluation/{direction}"),
        )
        work = partial(duel, drafter, challenger, judge, 1, method.reads, withhold=method.withhold)
        return [
            d
            for [d] in ranks.split_work(
                work, [(problem, rng.getrandbits(32)) for problem in problems]
            )
        ]

    metrics, chosen = {}, "a_then_b"
    if validation:
        played = {direction: play(validation, direction) for direction in directions}
        chosen = max(
            played, key=lambda direction: sum(d.challenge.correct for d in played[direction])
        )
        metrics = {f"validation/{name}": value for name, value in report(played, chosen).items()}
        metrics["b_drafts"] = float(chosen == "b_then_a")
    if test:
        played = {direction: play(test, direction) for direction in directions}
        metrics |= report(played, chosen)
    if test and validation and method.reads:
        # A control: if another problem's draft does as well, the challenger is not using what it
        # reads.
        duels, rng = played[chosen], random.Random(f"{seed}/control")
        jobs = [
            (d.problem, rng.getrandbits(32), duels[index - 1].shown)
            for index, d in enumerate(duels)
        ]
        turns = ranks.split_work(partial(solve, directions[chosen][1], judge), jobs)
        metrics |= share("pass@1_shuffled_drafts", [turn.correct for turn in turns])
    return metrics
