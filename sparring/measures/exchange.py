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

import torch

from problems import Problem
from reply import ChatRequest, Policy, Turn
from rival import Duel, Method, draft, draft_room, grade, shown_draft
from sparring.fast.prefixes import Latent
from sparring.latent import chunks_of, forget_latents, hand_over
from sparring.measures.duels import tokens_of
from sparring.measures.intervals import share
from verifier import Judge, same_answer

GIVEN = ("cache", "text", "nothing", "other", "noise", "own")


def as_noise(requests: Sequence[ChatRequest]) -> list[ChatRequest]:
    """Noise for each latent, with the mean and variance of all that are in these requests."""
    tokens = (token for request in requests for token in request.ids)
    true = [token.keys_and_values for token in tokens if isinstance(token, Latent)]
    mean = sum((x.float() for x in true), torch.zeros(())) / len(true)
    deviation = (sum(((x - mean) ** 2 for x in true), torch.zeros(())) / len(true)).sqrt()
    generator = torch.Generator().manual_seed(requests[0].seed)

    def noisy(token: int) -> int:
        if not isinstance(token, Latent):
            return token
        return Latent(torch.normal(mean, deviation, generator=generator).to(true[0].dtype))

    return [replace(request, ids=tuple(map(noisy, request.ids))) for request in requests]


def challenges_given(
    given: str, policy: Policy, judge: Judge, drafts: Sequence[Duel], texts: Sequence[str]
) -> list[Duel]:
    """Each of these duels, which have only a draft, with a graded challenge."""
    requests = []
    for index, duel in enumerate(drafts):
        read = index - 1 if given == "other" else index
        request = duel.request(None if given == "nothing" else texts[read])
        if given not in ("text", "nothing"):
            request = hand_over(policy, drafts[read].draft, duel.problem, request)
        requests.append(request)
    turns = policy.reply(as_noise(requests) if given == "noise" else requests)
    duels = [replace(d, turns=[d.draft, turn]) for d, turn in zip(drafts, turns, strict=True)]
    grade(duels, judge)
    for turn in turns:
        forget_latents(turn)
    return duels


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
    room = draft_room(drafter.rationale_tokens)
    played: dict[str, list[Duel]] = defaultdict(list)
    for chunk in chunks_of(len(problems)):
        seeded = [(problem, rng.getrandbits(32)) for problem in problems[chunk]]
        for author, givens in ((drafter, GIVEN[:-1]), (challenger, GIVEN[-1:])):
            drafts = [Duel(*each) for each in seeded]
            draft(author, drafts)
            texts = [shown_draft(d, method, challenger.chat, room) for d in drafts]
            for given in givens:
                played[given] += challenges_given(given, challenger, judge, drafts, texts)

    metrics = share("draft_pass@1", [duel.draft.solved for duel in played["cache"]])
    for given, duels in played.items():
        metrics |= share(f"{given}/pass@1", [duel.challenge.solved for duel in duels])
        wrong = [d for d in duels if d.draft.answer is not None and not d.draft.solved]
        metrics |= share(f"{given}/copies", [repeats(d.challenge, d.draft) for d in wrong])
        spent = [len(d.challenge.samples) if given == "nothing" else tokens_of(d) for d in duels]
        metrics[f"{given}/tokens"] = fmean(spent)
    return metrics
