"""Does a challenger gain from what a draft says? It is given the draft's cache, and five controls.

    cache    the drafter's keys and values, as in latent.py
    text     the same draft as text
    nothing  no draft
    other    the cache of another problem's draft
    noise    Gaussian latents, with the true ones' mean and variance in each channel
    own      the cache of a draft that the challenger wrote itself

If `other` or `noise` does as well as `cache`, the gain is from having more positions. If `own`
does, it is from a second try. And a challenger that repeats wrong answers more often with `cache`
than with `text` is reading the withheld answer out of it.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

from prefixes import Latent
from problems import Problem
from reply import ChatRequest, Policy, Turn
from rival import Method, as_latents, draft_room, grade, request_for, shorten, solve
from training.evals.intervals import share
from verifier import Judge, same_answer

GIVEN = ("cache", "text", "nothing", "other", "noise", "own")
AT_ONCE = 64  # problems whose latents are in memory at one time


class Draft(NamedTuple):
    problem: Problem  # as the challenger is told it
    turn: Turn
    shown: str | None  # its text, less its answer


def chunks_of(count: int) -> list[slice]:
    """As even as can be, so that no problem is alone in its chunk if there are two."""
    parts = -(-count // AT_ONCE)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def forget_latents(turn: Turn) -> None:
    turn.prompt = tuple(map(int, turn.prompt))


def as_noise(requests: Sequence[ChatRequest]) -> list[ChatRequest]:
    """Noise for each latent, with the mean and variance of all that are in these requests."""
    true = [token.keys_and_values for r in requests for token in r.ids if isinstance(token, Latent)]
    mean = sum((x.float() for x in true), torch.zeros(())) / len(true)
    deviation = (sum(((x - mean) ** 2 for x in true), torch.zeros(())) / len(true)).sqrt()
    generator = torch.Generator().manual_seed(requests[0].seed)

    def noisy(token: int) -> int:
        if not isinstance(token, Latent):
            return token
        return Latent(torch.normal(mean, deviation, generator=generator).to(true[0].dtype))

    return [replace(request, ids=tuple(map(noisy, request.ids))) for request in requests]


def challenges_given(
    given: str,
    drafter: Policy,
    challenger: Policy,
    judge: Judge,
    drafts: Sequence[Draft],
    seeds: Sequence[int],
) -> list[Turn]:
    """A graded challenge to each draft's problem."""
    requests = []
    for index, (own, seed) in enumerate(zip(drafts, seeds, strict=True)):
        read = drafts[index - 1] if given == "other" else own
        request = request_for(own.problem, seed, None if given == "nothing" else read.shown)
        if given not in ("text", "nothing"):
            request = as_latents(request, own.problem, drafter, read.turn)
        requests.append(request)
    turns = challenger.reply(as_noise(requests) if given == "noise" else requests)
    grade(judge, [draft.problem for draft in drafts], turns)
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
        jobs = [(problem, rng.getrandbits(32), None) for problem in problems[chunk]]
        seeds = [rng.getrandbits(32) for _ in jobs]
        for author, givens in ((drafter, GIVEN[:-1]), (challenger, GIVEN[-1:])):
            turns, drafts = solve(author, judge, jobs), []
            for problem, turn in zip(problems[chunk], turns, strict=True):
                text, room = method.withhold(turn, problem), draft_room(author.work_tokens)
                shown = shorten(text, problem, challenger.chat, room)
                drafts.append(Draft(problem.without_note, turn, shown))
            for given in givens:
                challenges = challenges_given(given, author, challenger, judge, drafts, seeds)
                duels[given] += zip(turns, challenges, strict=True)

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
