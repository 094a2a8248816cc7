"""The plain engine: sample with a KV cache, and score with one forward pass.

    prefill   read all the prompts at once, and keep each layer's keys and values
    decode    draw a token for each row, read only that token against the cache, and repeat
    score     read prompt and reply whole, and gather the log-prob of each token that was sampled

`--engine plain` runs this file. The default engine, in sparring/fast/, has the same methods and
gives the same results sooner.
"""

import math
import random
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from model import Adapted, attention
from sparring.system.errors import UserError

Ids = tuple[int, ...]
PADDING = -1


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn from the logits."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # these two are for evaluation: the loss knows nothing of them
    top_p: float = 1.0


class Request(NamedTuple):
    """Token ids to continue, and when to stop."""

    ids: Sequence[int]
    budget: int  # tokens to write, at most
    stops: frozenset[int] = frozenset()  # a stop token ends the completion, and is its last token
    choices: Ids = ()  # if there are any, the completion is just one of these tokens
    seed: int = 0  # 32 random bits; the completion depends on these, and not on its batch

    def uniforms(self) -> Tensor:
        """[budget] the random number behind each token."""
        generator = torch.Generator().manual_seed(random.Random(self.seed).getrandbits(32))
        return torch.rand(self.budget, generator=generator)


class Completion(NamedTuple):
    ids: list[int]
    logprobs: list[float]


class Sample(NamedTuple):
    """One token that the model chose."""

    position: int  # it was chosen after reading this many ids
    token: int
    logprob: float
    choices: Ids = ()  # what it was restricted to, if anything


# A writer is a Python generator that stands for one reply, or for one whole game. It stops at each
# `completion = yield request`, until the sampler has served the request and sends it the result.
# So a writer reads as if it were alone, while the sampler puts many writers' requests in one batch.
Result = TypeVar("Result")
Writer = Generator[Request, Completion, Result]


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """[rows, vocab] logits and [rows, 1] numbers in [0, 1) -> [rows, 1] tokens and log-probs."""
    p = (logits / (sampling.temperature or 1.0)).softmax(dim=1)
    if sampling.temperature == 0:
        tokens = p.argmax(dim=1, keepdim=True)
    elif sampling.top_k or sampling.top_p < 1:
        vocab = p.shape[1]
        best, ids = p.topk(min(sampling.top_k or vocab, vocab))  # [rows, k], likeliest first
        totals = best.cumsum(dim=1)
        in_nucleus = totals - best < sampling.top_p * totals[:, -1:]
        tokens = ids.gather(1, invert_cdf(best * in_nucleus, uniform))
    else:
        tokens = invert_cdf(p, uniform)
    return tokens, p.gather(1, tokens).log()


def invert_cdf(p: Tensor, uniform: Tensor) -> Tensor:
    """The first index whose running total reaches a point in (0, total]: never one with p = 0."""
    totals = p.cumsum(dim=1)
    return torch.searchsorted(totals, (1 - uniform) * totals[:, -1:]).clamp(max=p.shape[1] - 1)


def pick(request: Request, logprobs: Sequence[float]) -> Completion:
    """Draw one of the request's choices, from their log-probs."""
    totals = list(accumulate(map(math.exp, logprobs)))
    index = bisect(totals, request.seed / 2**32 * totals[-1], hi=len(totals) - 1)
    return Completion([request.choices[index]], [logprobs[index]])


class KVCache:
    """Each layer's keys and values for a batch. Prompts are padded on the left, so all rows end at
    the same place, and each step appends one column."""

    def __init__(self, model: Any, is_token: Tensor):
        self.model, self.is_token = model, is_token  # [rows, room], False where it is padding
        self.length = 0  # the places that have been read
        c, (rows, room) = model.config, is_token.shape
        shape = (2, c.layers, rows, room, c.kv_heads, c.head_dim)
        self.keys, self.values = torch.zeros(shape, dtype=model.dtype, device=model.device)

    def read(self, ids: Tensor) -> Tensor:
        """[rows, new] further ids -> [rows, hidden], the state at the last of them."""
        start, end = self.length, self.length + ids.shape[1]
        self.length = end
        positions = self.is_token[:, :end].cumsum(dim=1)[:, start:] - 1  # [rows, new]

        # A token sees the tokens up to itself. Padding sees itself, as a softmax needs something.
        places = torch.arange(end, device=ids.device)
        is_earlier, is_itself = places < places[start:, None], places == places[start:, None]
        visible = is_earlier & self.is_token[:, None, :end] | is_itself  # [rows, new, end]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.keys[layer, :, start:end], self.values[layer, :, start:end] = k, v
            return attention(q, self.keys[layer, :, :end], self.values[layer, :, :end], visible)

        return self.model(ids, positions, attend)[:, -1]


class Sampler:
    """Writes with a model, and scores what it wrote."""

    def __init__(self, model: Adapted, slots: int = 1, context: int = 0, batch_tokens: int = 2048):
        self.model = model
        self.slots = slots  # replies in one batch
        self.context = context  # the longest prompt and reply
        self.batch_tokens = batch_tokens  # in one forward pass that has no cache
        self.recompute = False  # gradient checkpointing, if memory is short
        self.new_cache: Callable[[Any, Tensor], Any] = KVCache  # other families bring their own
        self.sampled: Counter[str] = Counter()  # the tokens that each adapter has written

    @torch.inference_mode()
    def generate(self, writers: Sequence[Writer[Any]], adapter: str, sampling: Sampling) -> None:
        """Run every writer to its end: serve some requests, hand back the results, and repeat."""
        self.model.use(adapter)
        waiting = self.resume(dict.fromkeys(writers))
        while waiting:
            choosers = [writer for writer, request in waiting.items() if request.choices]
            batch = choosers or list(waiting)[: self.slots]
            serve = self.choose if choosers else self.write
            completions = serve([waiting.pop(writer) for writer in batch], sampling)
            waiting |= self.resume(dict(zip(batch, completions, strict=True)))

    def resume(self, results: Mapping[Writer[Any], Any]) -> dict[Writer[Any], Request]:
        """Send each writer its completion, or None to start it. Returns what they ask for next."""
        requests = {}
        for writer, completion in results.items():
            if completion and math.isnan(sum(completion.logprobs)):
                raise UserError(f"the model overflows in {self.model.dtype}. Use --dtype float32.")
            try:
                request = requests[writer] = writer.send(completion)
            except StopIteration:  # it has finished
                continue
            if len(request.ids) + request.budget > self.context:
                raise UserError(
                    f"a prompt of {len(request.ids)} tokens and a reply of {request.budget} do not "
                    f"fit the context of {self.context}. Raise --context-tokens."
                )
        return requests

    def write(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Prefill, and then decode until every row has met a stop token or its budget."""
        device, steps = self.model.device, max(request.budget for request in requests)
        ids = padded([request.ids for request in requests], device, on_left=True)  # [rows, width]
        is_token = F.pad(ids != PADDING, (0, steps), value=True)  # [rows, width + steps]
        uniforms = pad_sequence([r.uniforms() for r in requests], batch_first=True).to(device)
        cache, ids = self.new_cache(self.model, is_token), ids.clamp(min=0)

        completions = [Completion([], []) for _ in requests]
        live = set(range(len(requests)))
        for step in range(steps):
            logits = self.model.logits(cache.read(ids))  # the first time, this is the prefill
            ids, logprobs = draw(logits, uniforms[:, step, None], sampling)  # [rows, 1]
            tokens, token_logprobs = ids[:, 0].tolist(), logprobs[:, 0].tolist()
            for row in sorted(live):  # a finished row stays in the batch, and is ignored
                completions[row].ids.append(tokens[row])
                completions[row].logprobs.append(token_logprobs[row])
                if tokens[row] in requests[row].stops or step + 1 == requests[row].budget:
                    live.remove(row)
            if not live:
                break
        return completions

    def choose(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        return list(map(pick, requests, self.choice_logprobs(requests, sampling.temperature)))

    @torch.inference_mode()
    def choice_logprobs(self, requests: Sequence[Request], temperature: float) -> list[list[float]]:
        """For each request, the log-prob of each of its choices. One token needs no cache."""
        found = []
        for cut in batches([len(request.ids) for request in requests], self.batch_tokens):
            ids = padded([request.ids for request in requests[cut]], self.model.device)
            for request, hidden in zip(requests[cut], self.model.hidden(ids), strict=True):
                logits = self.model.logits(hidden[None, len(request.ids) - 1])[0]  # [vocab]
                allowed = logits[list(request.choices)] / max(temperature, 1e-6)
                found.append(allowed.log_softmax(dim=0).tolist())
        return found

    def logprobs(
        self, contexts: Sequence[Ids], samples: Sequence[Sequence[Sample]], temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Each sample's log-prob, and KL(uniform ‖ π) over its choices: both are [samples].

        `samples[i]` were drawn along `contexts[i]`. The loss's gradient flows through this.
        """
        device, flat = self.model.device, [sample for own in samples for sample in own]
        hidden = self.model.hidden(padded(contexts, device), self.recompute)  # [rows, width, dim]
        rows = [row for row, own in enumerate(samples) for _ in own]
        logits = self.model.logits(hidden[rows, [s.position - 1 for s in flat]])  # [samples, vocab]

        # A token that was picked among choices is scored among the same choices.
        banned = torch.zeros_like(logits, dtype=torch.bool)
        for index, sample in enumerate(flat):
            if sample.choices:
                banned[index] = True
                banned[index, list(sample.choices)] = False
        logprobs = (logits / temperature).masked_fill(banned, -math.inf).log_softmax(dim=1)
        tokens = torch.tensor([sample.token for sample in flat], device=device)
        logprob = logprobs.gather(1, tokens[:, None])[:, 0]

        allowed = (~banned).sum(dim=1)  # [samples]
        kl_from_uniform = -allowed.log() - logprobs.masked_fill(banned, 0).sum(dim=1) / allowed
        return logprob, kl_from_uniform * banned.any(dim=1)

    def micro_batches(self, contexts: Sequence[Ids]) -> list[slice]:
        """Runs of these contexts that are small enough to score in one pass."""
        return batches(map(len, contexts), self.batch_tokens)


def padded(
    sequences: Sequence[Sequence[int]], device: torch.device, on_left: bool = False
) -> Tensor:
    """[rows, longest]. Padding on the right is never attended to, so any token will do there."""
    rows = [torch.tensor(ids) for ids in sequences]
    filler, side = (PADDING, "left") if on_left else (0, "right")
    return pad_sequence(rows, True, filler, side).to(device)


def batches(lengths: Iterable[int], limit: int) -> list[slice]:
    """Cut a list into runs whose padded size, rows × longest row, is at most `limit` tokens.

    >>> batches([3, 2, 3, 9, 1], limit=6)
    [slice(0, 2, None), slice(2, 3, None), slice(3, 4, None), slice(4, 5, None)]
    """
    runs: list[slice] = []
    longest = 0
    for index, length in enumerate(lengths):
        longest = max(longest, length)
        fits_last_run = runs and (index + 1 - runs[-1].start) * longest <= limit
        if fits_last_run:
            runs[-1] = slice(runs[-1].start, index + 1)
        else:
            runs.append(slice(index, index + 1))
            longest = length
    return runs
