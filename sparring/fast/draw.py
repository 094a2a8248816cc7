"""sampler.sample_tokens in two levels, which is quicker on a card once it is compiled.

One running total over 150,000 tokens is slow there. So the vocabulary is cut into runs. The random
number first picks a run by the runs' totals, and what is left of it picks a token in that run. That
is the token which the one long total would give.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sampler import Sampling, sample_tokens
from sparring.fast.compiling import Compiled
from sparring.fast.decode import Draw

RUN = 256  # tokens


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
