"""Does the fast engine still compute what the lesson says? It is asked at every start.

The fast engine runs the lesson's own layers, so an edit there needs no check. But it has its own
product, attention, draw and scoring, and an edit to the lesson's would not reach those. So both
engines are given the same few tokens, with an adapter that is not zero.

16 bits would hide a small edit in their rounding, and a few tokens would hide one that acts only
later, or only on the gradient. So the engines are also compared at more length, on a tiny model in
fp32. The product, the attention and the draw are each compared alone too, on made-up numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

import model as lesson_model
from model import Adapted, Model
from sampler import Completion, Coroutine, Ids, Request, Sample, Sampler, Sampling
from sparring.fast.decode import attend_to_cache
from sparring.fast.draw import draws_alike
from sparring.fast.scheduler import WORTH_A_PREFILL, FastSampler
from sparring.fast.scoring import SharingSampler
from sparring.fast.stand_ins import as_written
from sparring.system.errors import Overflow
from sparring.system.hardware import MOST_LOGPROB_GAP, dtype_name

ADAPTER = "agreement"
SAMPLER = "Sampler.generate or sample_tokens"
SAMPLING = Sampling(0.8)  # not 1, or a lost temperature would not show
SHORT_REPLY, LONG_REPLY = 4, 16
# Only the long prompt is prefilled in a pass of its own. A CPU would pay for each of its tokens.
SHORT_PROMPT, LONG_PROMPT = 4, WORTH_A_PREFILL + 2


def disagreement(fast: SharingSampler, text: Ids) -> str:
    """The name of what differs from the lesson, or nothing. `text` is any prompt."""
    model = fast.model
    if not multiplies_alike(model.dtype):
        return "model.product"
    if isinstance(model, Model) and not attends_alike(model, fast.max_model_len):
        return "model.attention"
    if isinstance(fast, FastSampler) and not draws_alike(fast.kv_cache.draw, fast.model):
        return "sampler.sample_tokens"
    if isinstance(model, Model) and (edit := disagreement_on_a_twin(model)):
        return edit
    longest = min(LONG_PROMPT if fast.on_card else SHORT_PROMPT, fast.max_model_len - SHORT_REPLY)
    return differing_logprobs(fast, text[-longest:], SHORT_REPLY)


def disagreement_on_a_twin(model: Model) -> str:
    twin, prompt = tiny_twin(model), tuple(range(LONG_PROMPT))
    fast = FastSampler(twin, 2, LONG_PROMPT + LONG_REPLY)
    plain = Sampler(twin)
    expected = gradient_along(plain, prompt)
    if not torch.equal(expected, gradient_along(plain, prompt)):
        return "a model with dropout or other noise"
    if edit := differing_logprobs(fast, prompt, LONG_REPLY):
        return edit
    if (gradient_along(fast, prompt) - expected).norm() > 1e-3 * expected.norm():
        return "the backward pass of Sampler.logprobs or model.attention"
    return ""


@torch.enable_grad()
def gradient_along(sampler: Sampler, ids: Ids) -> Tensor:
    """Of these ids' log-probs, for all the weights that train."""
    model = sampler.model
    samples = [Sample(position, ids[position], 0.0) for position in range(1, len(ids))]
    model.use("noisy")
    logprobs, _ = sampler.logprobs([ids], [samples], SAMPLING.temperature)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(logprobs.sum(), weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@torch.no_grad()
def tiny_twin(model: Model) -> Model:
    """The same code, with random weights, on the CPU."""
    config = replace(model.config, vocab=64, hidden=32, mlp=32, layers=2)
    twin = Model(config, torch.device("cpu"), torch.float32, rank=4, alpha=8)
    generator = torch.Generator().manual_seed(0)
    for name, weight in twin.named_parameters():
        if "lora" not in name:
            weight.normal_(float("norm" in name), 0.3, generator=generator)
    twin.add_adapter("noisy", noise=0.02)
    return twin


def differing_logprobs(fast: SharingSampler, prompt: Ids, new_tokens: int) -> str:
    model = fast.model
    first = next(iter(model.adapters))
    model.adapters[ADAPTER] = with_noise(model, first)
    try:
        gaps = logprob_gaps(fast, prompt, new_tokens)
    finally:
        del model.adapters[ADAPTER]
        model.use(first)
    if any(math.isnan(gap) for _, gap in gaps):
        raise Overflow(model.dtype)
    # A run's limit is for many likely tokens. These are few, and some of them are unlikely.
    limit = 4 * MOST_LOGPROB_GAP[dtype_name(model.dtype)]
    return next((name for name, gap in gaps if gap > limit), "")


def with_noise(model: Adapted, name: str) -> dict[str, Tensor]:
    """This adapter, with enough noise in B to change each projection by about a twentieth."""
    generator = torch.Generator(model.device).manual_seed(0)
    adapter = dict(model.adapters[name])
    for key, weight in adapter.items():
        if "lora_B" in key:
            noise = torch.randn(weight.shape, generator=generator, device=model.device)
            adapter[key] = weight + 0.08 * math.sqrt(model.rank) / model.alpha * noise
    return adapter


def multiplies_alike(dtype: torch.dtype) -> bool:
    """The lesson's product must be the sum that its stand-ins compute."""
    random = torch.randn(4, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    x, weight, low_rank, b = random.float()
    expected = x @ weight.T + low_rank @ b.T
    return bool((lesson_model.product(*random) - expected).norm() < 0.01 * expected.norm())


@torch.inference_mode()
def attends_alike(model: Model, context: int) -> bool:
    """One query over a whole context, so that a sliding window shows too."""
    c, generator = model.config, torch.Generator(model.device).manual_seed(0)

    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(1, tokens, heads, c.head_dim, generator=generator, device=model.device)

    q, k, v = 2 * random(1, c.heads), random(context, c.kv_heads), random(context, c.kv_heads)
    visible = torch.ones(1, 1, context, dtype=torch.bool, device=model.device)
    plain = lesson_model.attention(q, k, v, visible)
    fast = attend_to_cache(q, k.transpose(1, 2), v.transpose(1, 2), None)
    return bool((fast - plain).norm() < 0.005 * plain.norm())


@torch.no_grad()
def logprob_gaps(fast: SharingSampler, prompt: Ids, new_tokens: int) -> list[tuple[str, float]]:
    """The mean difference of the engines' log-probs, in each way that they give them.

    Rounding can tip a draw. So the engines' draws are not compared with each other: each engine
    scores the tokens that the other has drawn.
    """
    plain = Sampler(fast.model, 2, fast.max_model_len)
    plain.new_cache = fast.new_cache
    prompts = [prompt, prompt[:-1]]

    requests = [Request(ids, new_tokens, seed=seed) for seed, ids in enumerate(prompts)]
    by_fast = complete(fast, requests, ADAPTER, SAMPLING)
    choices = tuple(sorted({token for completion in by_fast for token in completion.ids}))
    choosing = [Request(prompt, 1, choices=choices)], SAMPLING.temperature
    with as_written(fast.model):
        by_plain = complete(plain, requests, ADAPTER, SAMPLING)
        if any(len(completion.ids) != new_tokens for completion in by_plain):
            return [(SAMPLER, math.inf)]
        plain_scores = scored(plain, prompts, by_fast, choices)
        plain_choice = torch.tensor(plain.choice_logprobs(*choosing))
    fast_scores = scored(fast, prompts, by_fast, choices)
    fast_choice = torch.tensor(fast.choice_logprobs(*choosing))
    along_plain = scored(fast, prompts, by_plain, choices=())

    pairs = [
        ("Sampler.logprobs", fast_scores.free, plain_scores.free),
        ("Sampler.logprobs", fast_scores.restricted, plain_scores.restricted),
        ("Sampler.logprobs", fast_scores.kl_from_uniform, plain_scores.kl_from_uniform),
        ("Sampler.choice_logprobs", fast_choice, plain_choice),
        (SAMPLER, torch.tensor([x.logprobs for x in by_fast]), plain_scores.free),
        (SAMPLER, torch.tensor([x.logprobs for x in by_plain]), along_plain.free),
    ]
    return [(name, (one - other).abs().mean().item()) for name, one, other in pairs]


def complete(
    sampler: Sampler, requests: Sequence[Request], adapter: str, sampling: Sampling
) -> list[Completion]:
    """As Sampler.generate, by whichever way the engine serves its coroutines."""
    completions = {}

    def coroutine(index: int) -> Coroutine[None]:
        completions[index] = yield requests[index]

    sampler.run([coroutine(index) for index in range(len(requests))], adapter, sampling)
    return [completions[index] for index in range(len(requests))]


class Scores(NamedTuple):
    """Each is [prompts, new tokens]."""

    free: Tensor  # the tokens' log-probs
    restricted: Tensor  # the same, as if each had been picked from a few choices
    kl_from_uniform: Tensor  # over those choices


def scored(
    sampler: Sampler, prompts: Sequence[Ids], completions: Sequence[Completion], choices: Ids
) -> Scores:
    contexts, samples = [], []
    for ids, new in zip(prompts, completions, strict=True):
        free = list(map(Sample, count(len(ids)), new.ids, new.logprobs))
        contexts.append((*ids, *new.ids[:-1]))
        samples.append(free + [sample._replace(choices=choices) for sample in free])
    results = sampler.logprobs(contexts, samples, SAMPLING.temperature)
    logprobs, kl_from_uniform = (x.cpu().view(len(prompts), 2, -1) for x in results)
    return Scores(logprobs[:, 0], logprobs[:, 1], kl_from_uniform[:, 1])
