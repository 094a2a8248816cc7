"""sampler.sample_tokens in two levels, which is quicker on a card once it is compiled.

One running total over 150,000 tokens is slow there. So the vocabulary is cut into runs. The random
number first picks a run by the runs' totals, and what is left of it picks a token in that run. That
is the token which the one long total would give.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import sampler as lesson
from model import Model
from sampler import Sampling, sample_tokens
from sparring.fast.compiling import Compiled
from sparring.fast.decode import Draw

RUN = 256  # tokens
PEAKS, DRAWS = 1024, 16  # tokens that have a chance in made-up logits, and how many are drawn


def two_levels(logits: Tensor, uniform: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, vocab] logits and [rows, 1] numbers in [0, 1) -> [rows, 1] tokens and log-probs."""
    vocab = logits.shape[1]
    padded = F.pad(logits / temperature, (0, -vocab % RUN), value=-1e30)
    runs = padded.unflatten(1, (-1, RUN))  # [rows, runs, RUN]
    run_logits = runs.logsumexp(dim=2)
    log_total = run_logits.logsumexp(dim=1, keepdim=True)
    shares = (run_logits - log_total).exp()  # [rows, runs]
    totals = shares.cumsum(dim=1)
    point = (1 - uniform) * totals[:, -1:]
    run = (totals < point).sum(dim=1, keepdim=True).clamp(max=totals.shape[1] - 1)  # [rows, 1]

    logprobs = runs.gather(1, run[:, :, None].expand(-1, 1, RUN))[:, 0] - log_total  # [rows, RUN]
    totals_in_run = logprobs.exp().cumsum(dim=1)
    left = point - (totals - shares).gather(1, run)
    left = left.clamp(min=1e-30).minimum(totals_in_run[:, -1:])  # rounding may have put it outside
    index = (totals_in_run < left).sum(dim=1, keepdim=True)
    return (run * RUN + index).clamp(max=vocab - 1), logprobs.gather(1, index)


def compiled_draw() -> Draw:
    fast: Callable[..., tuple[Tensor, Tensor]] = Compiled(two_levels)

    def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        if sampling.temperature == 0 or sampling != Sampling(sampling.temperature):
            return sample_tokens(logits, uniform, sampling)  # greedy, top-k or top-p
        # A number, unlike a tensor, would be compiled again for another value.
        temperature = torch.full((), sampling.temperature, device=logits.device)
        return fast(logits, uniform, temperature)

    return draw


@torch.inference_mode()
def draws_alike(draw: Draw, model: Model) -> bool:
    """Does it give the lesson's tokens? The logits have a long tail, so a top-k or a min-p shows.

    Each random number lies in the middle of one token's share, where rounding cannot tip it. The
    least likely tokens come first, as the running total is still exact enough for them there.
    """
    sampling, peaks = Sampling(0.8), min(PEAKS, model.vocab)
    tokens = torch.arange(peaks) * (model.vocab // peaks)
    peak_logits = torch.linspace(-7, 0, peaks)
    chances = (peak_logits / sampling.temperature).softmax(dim=0)
    middles = chances.cumsum(dim=0) - chances / 2
    wanted = torch.linspace(0, peaks - 1, DRAWS).long()
    uniforms = (1 - middles[wanted, None]).to(model.device)

    # They lie in memory as real logits do, or the draw would be compiled again for them.
    hidden = torch.zeros(DRAWS, model.config.hidden, dtype=model.dtype, device=model.device)
    logits = model.logits(hidden).fill_(-40)
    logits[:, tokens.to(model.device)] = peak_logits.to(model.device)
    plain_ids, plain_logprobs = lesson.sample_tokens(logits.clone(), uniforms, sampling)
    ids, logprobs = draw(logits, uniforms, sampling)
    return torch.equal(ids, plain_ids) and torch.allclose(logprobs, plain_logprobs, atol=1e-3)
