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
from training.evals.exchange import Draft, challenges_given, chunks_of, forget_latents
from training.evals.intervals import share
from verifier import Judge

# The metrics that a run prints as it goes, and at its end.
HEADLINES = r"(validation/)?(draft_)?pass@1|constant_answer"
SUMMARY = (
    r"(draft_|[ab]/|._then_./)?pass@1|pass@1_\w+(drafts|samples|length)|constant_answer"
    r"|score|b_drafts|rescued|spoiled|\w+_overlap|\w+_tokens"
)


def for_evaluation(policy: Policy) -> Policy:
    return replace(policy, sampling=replace(policy.sampling, top_k=100, top_p=0.95))


def summary(duels: Sequence[Duel]) -> dict[str, float]:
    """The duels' figures, with an interval for each rate."""
    metrics = measure(duels)
    for name, cases in outcomes(duels).items():
        metrics |= share(name, cases)
    return metrics


def report(played: Mapping[str, Sequence[Duel]], chosen: str) -> dict[str, float]:
    """The chosen direction under plain names. With two: each of them, and each rival alone."""
    metrics = summary(played[chosen])
    if len(played) == 1:
        return metrics
    for direction, duels in played.items():
        for name, value in summary(duels).items():
            if "draft_pass" not in name:
                metrics[f"{direction}/{name}"] = value
        metrics |= share(f"{direction[0]}/pass@1", [d.draft.solved for d in duels])

    # Of the problems that either rival gets wrong, the share that both do.
    pairs = zip(*played.values(), strict=True)
    wrong = [(not x.draft.solved, not y.draft.solved) for x, y in pairs]
    metrics |= share("error_overlap", [all(pair) for pair in wrong if any(pair)])
    p, q = 1 - metrics["a/pass@1"], 1 - metrics["b/pass@1"]
    if p or q:
        metrics["chance_overlap"] = p * q / (p + q - p * q)  # if their errors were independent
    return metrics


def evaluation_replies(method: Method, validation: int, test: int, evaluations: int) -> int:
    """The replies in all of a run's evaluations, of which `evaluations` come after the first."""
    directions = 2 if method.swaps and len(method.adapters) == 2 else 1
    cascade = 2 * directions  # replies to one problem
    first, control = 2 * test, test
    return first + evaluations * cascade * validation + cascade * test + control


def on_shuffled_drafts(
    challenger: Policy, judge: Judge, duels: Sequence[Duel], rng: random.Random
) -> dict[str, float]:
    """If another problem's draft does as well, the challenger is not using what it reads."""
    others = [duels[index - 1].shown for index in range(len(duels))]
    jobs = [(d.problem, rng.getrandbits(32), shown) for d, shown in zip(duels, others, strict=True)]
    turns = ranks.split_work(partial(solve, challenger, judge), jobs)
    return share("pass@1_shuffled_drafts", [turn.solved for turn in turns])


def on_shuffled_latents(
    drafter: Policy, challenger: Policy, judge: Judge, duels: Sequence[Duel], rng: random.Random
) -> dict[str, float]:
    turns = []
    for chunk in chunks_of(len(duels)):
        drafts = [Draft(d.problem, d.draft, d.shown) for d in duels[chunk]]
        seeds = [rng.getrandbits(32) for _ in drafts]
        turns += challenges_given("other", drafter, challenger, judge, drafts, seeds)
    return share("pass@1_shuffled_drafts", [turn.solved for turn in turns])


def at_the_cascades_cost(
    policy: Policy, judge: Judge, duels: Sequence[Duel], rng: random.Random
) -> dict[str, float]:
    """A method that reads no draft gets the cascade's tokens, in two ways.

    Two samples cannot outvote each other, so the first counts unless it was cut off.
    """
    picked = [d.draft if d.draft.well_formed else d.challenge for d in duels]
    metrics = share("pass@1_two_samples", [turn.solved for turn in picked])
    longer = replace(policy, work_tokens=2 * policy.work_tokens)  # it takes the draft's room
    jobs = [(d.problem, rng.getrandbits(32), None) for d in duels]
    turns = ranks.split_work(partial(solve, longer, judge), jobs)
    return metrics | share("pass@1_twice_the_length", [turn.solved for turn in turns])


def evaluate(
    a: Policy,
    b: Policy,
    method: Method,
    judge: Judge,
    validation: Sequence[Problem],
    test: Sequence[Problem],
    seed: int,
) -> dict[str, float]:
    """One sample a problem. With no validation problems to choose by, `a` drafts."""
    directions = {"a_then_b": (for_evaluation(a), for_evaluation(b))}
    if validation and method.swaps and a is not b:
        directions["b_then_a"] = directions["a_then_b"][::-1]

    def play(problems: Sequence[Problem], direction: str) -> list[Duel]:
        drafter, challenger = directions[direction]
        rng = random.Random(f"{seed}/evaluation/{direction}")
        seeded = [(problem, rng.getrandbits(32)) for problem in problems]
        work = partial(duel, drafter, challenger, judge, 1, method.reads, withhold=method.withhold)
        if method.exchange == "text":
            return [only for [only] in ranks.split_work(work, seeded)]
        duels = []
        for chunk in chunks_of(len(seeded)):  # so that memory holds few latents at a time
            for [only] in work(seeded[chunk], exchange="latent"):
                forget_latents(only.challenge)
                duels.append(only)
        return duels

    metrics, chosen = {}, "a_then_b"
    if validation:
        played = {direction: play(validation, direction) for direction in directions}
        chosen = max(played, key=lambda name: sum(d.challenge.correct for d in played[name]))
        metrics = {f"validation/{name}": value for name, value in report(played, chosen).items()}
        metrics["b_drafts"] = float(chosen == "b_then_a")
    if test:
        played = {direction: play(test, direction) for direction in directions}
        metrics |= report(played, chosen)
    if test and validation:
        drafter, challenger = directions[chosen]
        given = (challenger, judge, played[chosen], random.Random(f"{seed}/control"))
        if method.exchange == "latent":
            metrics |= on_shuffled_latents(drafter, *given)
        else:
            metrics |= on_shuffled_drafts(*given) if method.reads else at_the_cascades_cost(*given)
    return metrics
