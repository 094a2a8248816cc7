"""Does the fast engine still compute what the lesson says? It is asked at every start.

The fast engine runs the lesson's own layers, so an edit there needs no check. But it has its own
product, attention, draw and scoring, and an edit to the lesson's would not reach those. So both
engines are given the same few tokens, with an adapter that is not zero.

16 bits would hide a small edit in their rounding, and a few tokens would hide an edit that only
acts far back or on rare tokens. So they are also compared on a tiny model in fp32, and the
product, the attention and the draw each alone, on made-up numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

import model as lesson_model
import sampler as lesson_sampler
from model import Adapted, Model
from sampler import Completion, Coroutine, Ids, Request, Sample, Sampler, Sampling
from sparring.fast.decode import attend_to_cache
from sparring.fast.scheduler import WORTH_A_PREFILL, FastSampler
from sparring.fast.scoring import SharingSampler
from sparring.fast.stand_ins import as_written
from sparring.system.errors import Overflow
from sparring.system.hardware import MOST_LOGPROB_GAP, dtype_name

ADAPTER = "agreement"
SAMPLING = Sampling(0.8)  # not 1, or a lost temperature would not show
NEW_TOKENS = 4
# Only the long prompt is prefilled in a pass of its own. A CPU would pay for each of its tokens.
SHORT_PROMPT, LONG_PROMPT = 4, WORTH_A_PREFILL + 2
PEAKS, DRAWS = 128, 16  # tokens that stand out in the made-up logits, and how many are drawn


def disagreement(fast: SharingSampler, text: Ids) -> str:
    """The name of what differs from the lesson, or nothing. `text` is any prompt."""
    model = fast.model
    if not multiplies_alike(model.dtype):
        return "model.product"
    if isinstance(model, Model) and not attends_alike(model, fast.max_model_len):
        return "model.attention"
    if isinstance(fast, FastSampler) and not draws_alike(fast):
        return "sampler.sample_tokens"
    if isinstance(model, Model):
        tiny = FastSampler(tiny_twin(model), 2, 2 * LONG_PROMPT)
        if edit := differing_logprobs(tiny, tuple(range(LONG_PROMPT))):
            return edit
    longest = LONG_PROMPT if fast.on_card else SHORT_PROMPT
    return differing_logprobs(fast, text[-min(longest, fast.max_model_len - NEW_TOKENS) :])


@torch.no_grad()
def tiny_twin(model: Model) -> Model:
    """The same code, with random weights, on the CPU."""
    config = replace(model.config, vocab=64, hidden=32, mlp=32, layers=2)
    twin = Model(config, torch.device("cpu"), torch.float32, rank=4, alpha=8)
    generator = torch.Generator().manual_seed(0)
    for name, weight in twin.named_parameters():
        if "lora" not in name:
            weight.normal_(float("norm" in name), 0.3, generator=generator)
    twin.add_adapter("start")
    return twin


def differing_logprobs(fast: SharingSampler, prompt: Ids) -> str:
    model = fast.model
    first = next(iter(model.adapters))
    model.adapters[ADAPTER] = with_noise(model, first)
    try:
        gaps = logprob_gaps(fast, prompt)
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


@torch.inference_mode()
def draws_alike(fast: FastSampler) -> bool:
    """Each random number lies in the middle of one token's share, so rounding cannot tip it."""
    model = fast.model
    peaks = min(PEAKS, model.vocab)
    tokens = torch.arange(peaks) * (model.vocab // peaks)
    peak_logits = torch.linspace(0, -4, peaks)
    chances = (peak_logits / SAMPLING.temperature).softmax(dim=0)
    middles = chances.cumsum(dim=0) - chances / 2
    wanted = torch.linspace(0, peaks - 1, DRAWS).long()  # from the likeliest to the least likely
    uniforms = (1 - middles[wanted, None]).to(model.device)

    # They lie in memory as real logits do, or the draw would be compiled again for them.
    logits = model.logits(fast.kv_cache.hidden.new_zeros(DRAWS, model.config.hidden)).fill_(-40)
    logits[:, tokens.to(model.device)] = peak_logits.to(model.device)
    ids, logprobs = fast.kv_cache.draw(logits, uniforms, SAMPLING)
    plain_ids, plain_logprobs = lesson_sampler.sample_tokens(logits, uniforms, SAMPLING)
    return torch.equal(ids, plain_ids) and torch.allclose(logprobs, plain_logprobs, atol=1e-3)


@torch.no_grad()
def logprob_gaps(fast: SharingSampler, prompt: Ids) -> list[tuple[str, float]]:
    """The mean difference of the engines' log-probs, in each way that they give them.

    Rounding can tip a draw. So the engines' draws are not compared with each other: each engine
    scores the tokens that the other has drawn.
    """
    plain = Sampler(fast.model, 2, fast.max_model_len)
    plain.new_cache = fast.new_cache
    prompts = [prompt, prompt[:-1]]

    by_fast = written(fast, prompts)
    choices = tuple(sorted({token for completion in by_fast for token in completion.ids}))
    choosing = [Request(prompt, 1, choices=choices)], SAMPLING.temperature
    with as_written(fast.model):
        by_plain = written(plain, prompts)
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
        ("Sampler.generate", torch.tensor([x.logprobs for x in by_fast]), plain_scores.free),
        ("Sampler.generate", torch.tensor([x.logprobs for x in by_plain]), along_plain.free),
    ]
    return [(name, (one - other).abs().mean().item()) for name, one, other in pairs]


def written(sampler: Sampler, prompts: Sequence[Ids]) -> list[Completion]:
    requests = [Request(ids, NEW_TOKENS, seed=seed) for seed, ids in enumerate(prompts)]
    return complete(sampler, requests, ADAPTER, SAMPLING)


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
    """Each is [prompts, NEW_TOKENS]."""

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
    logprobs, kl_from_uniform = (x.cpu().view(len(prompts), 2, NEW_TOKENS) for x in results)
    return Scores(logprobs[:, 0], logprobs[:, 1], kl_from_uniform[:, 1])
