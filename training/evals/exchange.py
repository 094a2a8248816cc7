"""Does a challenger gain from what a draft says? It is given the draft's cache, and five controls.

    cache    the drafter's keys and values, as in latent.py
    text     the same draft as text
    nothing  no draft
    other    the cache of another problem's draft
    noise    Gaussian latents, with the true ones' mean and variance in each channel
    own      the cache of a draft that the challenger wrote itself

If `other` or `noise` does as well as `cache`, the gain is from having more positions. If `own` does,
it is from a second try. And a challenger that repeats wrong answers more often with `cache` than
with `text` is reading the withheld answer out of it.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from prefixes import Latent
from problems import Problem
from reply import Ids, Policy, Turn
from rival import Method, as_shown, latent_prompts, solve
from training.evals.intervals import share
from verifier import Judge, same_answer

GIVEN = ("cache", "text", "nothing", "other", "noise", "own")
AT_ONCE = 64  # problems whose latents are in memory at one time


def chunks_of(count: int) -> list[slice]:
    """As even as can be, so that no problem is alone in its chunk if there are two."""
    parts = -(-count // AT_ONCE)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def forget_latents(turn: Turn) -> None:
    turn.prompt = tuple(map(int, turn.prompt))


def as_noise(prompts: Sequence[Ids], seed: int) -> list[Ids]:
    """Noise for each latent, with the mean and variance of all that are in these prompts."""
    true = [token.keys_and_values for ids in prompts for token in ids if isinstance(token, Latent)]
    if not true:
        return list(prompts)
    mean = sum((x.float() for x in true), torch.zeros(())) / len(true)
    deviation = (sum(((x - mean) ** 2 for x in true), torch.zeros(())) / len(true)).sqrt()
    generator = torch.Generator().manual_seed(seed)

    def noise() -> Latent:
        return Latent(torch.normal(mean, deviation, generator=generator).to(true[0].dtype))

    return [tuple(noise() if isinstance(t, Latent) else t for t in ids) for ids in prompts]


def challenges_given(
    given: str,
    drafter: Policy,
    challenger: Policy,
    judge: Judge,
    drafts: list[Turn],
    jobs: Sequence[tuple[Problem, int, str | None]],
) -> list[Turn]:
    """A graded challenge to each draft. Its job has the text that would be shown."""
    if given == "nothing":
        jobs = [(problem, seed, None) for problem, seed, _ in jobs]
    if given == "other":
        jobs = [(problem, seed, jobs[at - 1][2]) for at, (problem, seed, _) in enumerate(jobs)]
        drafts = drafts[-1:] + drafts[:-1]
    prompts = [] if given in ("text", "nothing") else latent_prompts(drafter, drafts, jobs)
    if given == "noise":
        prompts = as_noise(prompts, seed=jobs[0][1])
    turns = solve(challenger, judge, jobs, prompts)
    for turn in turns:
        forget_latents(turn)
    return turns


def repeats(challenge: Turn, draft: Turn) -> bool:
    if challenge.answer is None or draft.answer is None:
        return False
    return challenge.answer == draft.answer or same_answer(draft.answer, challenge.answer)


def controls(
    drafter: Policy,
    challenger: Policy,
    method: Method,
    judge: Judge,
    problems: Sequence[Problem],
    seed: int,
) -> dict[str, float]:
    """For each of GIVEN: accuracy, the share of wrong drafts' answers repeated, and tokens sampled.

    All six meet the same random numbers, and all but `own` the same drafts.
    """
    rng = random.Random(f"{seed}/exchange")
    duels: dict[str, list[tuple[Turn, Turn]]] = defaultdict(list)
    for chunk in chunks_of(len(problems)):
        seeded = [(problem, 2 * rng.getrandbits(32), None) for problem in problems[chunk]]
        for author, givens in ((drafter, GIVEN[:-1]), (challenger, GIVEN[-1:])):
            drafts, jobs = solve(author, judge, seeded), []
            for (problem, draft_seed, _), draft in zip(seeded, drafts, strict=True):
                shown = as_shown(draft, problem, challenger, author.work_tokens, method.withhold)
                jobs.append((replace(problem, drafter_note=""), draft_seed + 1, shown))
            for given in givens:
                challenges = challenges_given(given, author, challenger, judge, drafts, jobs)
                duels[given] += zip(drafts, challenges, strict=True)

    metrics = share("draft_pass@1", [draft.solved for draft, _ in duels["cache"]])
    for given, pairs in duels.items():
        metrics |= share(f"{given}/pass@1", [challenge.solved for _, challenge in pairs])
        wrong = [pair for pair in pairs if pair[0].answer is not None and not pair[0].solved]
        metrics |= share(
            f"{given}/copies", [repeats(challenge, draft) for draft, challenge in wrong]
        )
        spent = [len(c.samples) + len(d.samples) * (given != "nothing") for d, c in pairs]
        metrics[f"{given}/tokens"] = fmean(spent)
    return metrics
