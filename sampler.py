"""The plain engine: sample with a KV cache, and score with one forward pass.

    prefill    run all the prompts at once, and keep each layer's keys and values
    decode     sample a token for each row, run only that token against the cache, and repeat
    logprobs   run prompt and reply whole, and gather the log-prob of each token that was sampled

`--engine plain` runs this file. The default engine, in sparring/fast/, has the same methods and
gives the same results sooner. It checks that at start-up, and gives way if you have changed them.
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
from sparring.system.errors import Overflow, UserError

Ids = tuple[int, ...]
PADDING = -1


class KVCache:
    """Each layer's keys and values for a batch, so that no token is run twice.

    Prompts are padded on the left. So all rows end in the same column, and a step appends one.
    """

    def __init__(self, model: Any, is_token: Tensor):
        self.model = model
        self.is_token = is_token  # [rows, columns], False where it is padding
        self.positions = is_token.cumsum(dim=1) - 1  # [rows, columns]; padding does not count
        self.length = 0  # the columns that are filled
        c, (rows, columns) = model.config, is_token.shape
        shape = (2, c.layers, rows, columns, c.kv_heads, c.head_dim)
        self.keys, self.values = torch.zeros(shape, dtype=model.dtype, device=model.device)

    def prefill(self, prompts: Tensor) -> Tensor:
        """[rows, width] ids -> [rows, hidden], the state after each prompt."""
        width = prompts.shape[1]
        columns = torch.arange(width, device=prompts.device)
        is_earlier = columns < columns[:, None]  # [queries, keys]
        is_itself = columns == columns[:, None]  # even padding must see something, for the softmax
        visible = (is_earlier & self.is_token[:, None, :width]) | is_itself
        return self.forward(prompts, visible)

    def decode(self, tokens: Tensor) -> Tensor:
        """[rows, 1] ids -> [rows, hidden]. A new token sees itself and all tokens before it."""
        visible = self.is_token[:, None, : self.length + 1]
        return self.forward(tokens, visible)

    def forward(self, ids: Tensor, visible: Tensor) -> Tensor:
        """Run [rows, new] ids, which attend to the columns that are visible: [rows, new, end]."""
        start, end = self.length, self.length + ids.shape[1]
        self.length = end

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.keys[layer, :, start:end] = k
            self.values[layer, :, start:end] = v
            return attention(q, self.keys[layer, :, :end], self.values[layer, :, :end], visible)

        hidden = self.model(ids, self.positions[:, start:end], attend)  # [rows, new, hidden]
        return hidden[:, -1]


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn from the logits."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # these two are for evaluation: the loss knows nothing of them
    top_p: float = 1.0


class Request(NamedTuple):
    """Token ids to continue, and when to stop."""

    ids: Sequence[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()  # one of these ends the completion, as its last token
    choices: Ids = ()  # if there are any, the completion is just one of these tokens
    seed: int = 0  # 32 random bits; the completion depends on these, and not on its batch

    def uniforms(self) -> Tensor:
        """[max_tokens] the random number behind each token."""
        generator = torch.Generator().manual_seed(random.Random(self.seed).getrandbits(32))
        return torch.rand(self.max_tokens, generator=generator)


class Completion(NamedTuple):
    ids: list[int]
    logprobs: list[float]


class Sample(NamedTuple):
    """One token that the model chose."""

    position: int  # it was chosen after reading this many ids
    token: int
    logprob: float
    choices: Ids = ()  # what it was restricted to, if anything


Result = TypeVar("Result")
Coroutine = Generator[Request, Completion, Result]  # see Sampler.run


class Sampler:
    """Generates with a model, and scores what it generated."""

    def __init__(
        self,
        model: Adapted,
        max_num_seqs: int = 64,
        max_model_len: int = 2048,
        batch_tokens: int = 2048,
    ):
        self.model = model
        self.max_num_seqs = max_num_seqs  # requests in one batch: --slots
        self.max_model_len = max_model_len  # the longest prompt with its reply: --context-tokens
        self.batch_tokens = batch_tokens  # in a pass with no cache: --micro-batch-tokens
        self.recompute = False  # gradient checkpointing, if memory is short
        self.new_cache: Callable[[Any, Tensor], Any] = KVCache  # other families bring their own
        # It is called if fp16 overflows, and says whether the model could be switched.
        self.switch_to_bf16: Callable[[], bool] = lambda: False
        self.sampled: Counter[str] = Counter()  # the tokens that each adapter has sampled

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Prefill, and then decode until every row has met a stop token or its max_tokens."""
        device = self.model.device
        steps = max(request.max_tokens for request in requests)
        prompts = padded([r.ids for r in requests], device, on_left=True)  # [rows, width]
        is_token = F.pad(prompts != PADDING, (0, steps), value=True)  # [rows, width + steps]
        uniforms = pad_sequence([r.uniforms() for r in requests], batch_first=True).to(device)
        completions = [Completion([], []) for _ in requests]
        running = set(range(len(requests)))

        cache = self.new_cache(self.model, is_token)
        hidden = cache.prefill(prompts.clamp(min=0))  # [rows, hidden]
        for step in range(steps):
            logits = self.model.logits(hidden)  # [rows, vocab]
            tokens, logprobs = sample_tokens(logits, uniforms[:, step, None], sampling)  # [rows, 1]
            new_ids, new_logprobs = tokens[:, 0].tolist(), logprobs[:, 0].tolist()
            for row in sorted(running):  # a finished row stays in the batch, and is ignored
                completions[row].ids.append(new_ids[row])
                completions[row].logprobs.append(new_logprobs[row])
                if new_ids[row] in requests[row].stop_ids or step + 1 == requests[row].max_tokens:
                    running.remove(row)
            if not running:
                break
            hidden = cache.decode(tokens)
        return completions

    def choose(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """As `generate`, for requests that want one token from their choices, such as a move."""
        logprobs = self.choice_logprobs(requests, sampling.temperature)
        return [sample_choice(*pair) for pair in zip(requests, logprobs, strict=True)]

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

        `samples[i]` were drawn along `contexts[i]`. The loss's gradient flows through this. The
        second result is for a term that only games use, which grpo.py explains.
        """
        device = self.model.device
        hidden = self.model.hidden(padded(contexts, device), self.recompute)  # [rows, width, dim]
        rows, all_samples = [], []
        for row, own_samples in enumerate(samples):
            for sample in own_samples:
                rows.append(row)
                all_samples.append(sample)
        # A token is predicted from the state of the one before it.
        columns = [sample.position - 1 for sample in all_samples]
        logits = self.model.logits(hidden[rows, columns])  # [samples, vocab]

        # A token that was picked among choices is scored among the same choices.
        banned = torch.zeros_like(logits, dtype=torch.bool)
        for index, sample in enumerate(all_samples):
            if sample.choices:
                banned[index] = True
                banned[index, list(sample.choices)] = False
        logprobs = (logits / temperature).masked_fill(banned, -math.inf).log_softmax(dim=1)
        tokens = torch.tensor([sample.token for sample in all_samples], device=device)
        logprob = logprobs.gather(1, tokens[:, None])[:, 0]

        # Over n choices, KL(uniform ‖ π) = −log n − mean(log π). It is 0 for a token with none.
        n = (~banned).sum(dim=1)  # [samples]
        kl_from_uniform = -n.log() - logprobs.masked_fill(banned, 0).sum(dim=1) / n
        return logprob, torch.where(banned.any(dim=1), kl_from_uniform, 0)

    def micro_batches(self, contexts: Sequence[Ids]) -> list[slice]:
        """Runs of these contexts that are small enough to score in one pass."""
        return batches(map(len, contexts), self.batch_tokens)

    @torch.inference_mode()
    def run(self, coroutines: Sequence[Coroutine[Any]], adapter: str, sampling: Sampling) -> None:
        """Run every coroutine to its end, and put their requests into batches.

        A reply may take several requests, and a game several replies, each of which depends on the
        last. So each is written as a Python generator, which pauses at

            completion = yield request

        until we have served the request. It reads as if it were alone, and yet shares a batch.
        """
        self.model.use(adapter)
        waiting = self.advance(dict.fromkeys(coroutines, None))  # coroutine -> its request
        while waiting:
            # Choices go first, as they take only one forward pass.
            batch = [coroutine for coroutine, request in waiting.items() if request.choices]
            if batch:
                completions = self.choose([waiting[each] for each in batch], sampling)
            else:
                batch = list(waiting)[: self.max_num_seqs]
                completions = self.generate([waiting[each] for each in batch], sampling)
            if has_overflowed(completions):
                self.recover_from_overflow(adapter)
                continue  # with the same requests
            for coroutine in batch:
                del waiting[coroutine]
            waiting.update(self.advance(dict(zip(batch, completions, strict=True))))

    def recover_from_overflow(self, adapter: str) -> None:
        """fp16 ends at 65,504. bf16 has fewer digits, but the range of fp32."""
        if not self.switch_to_bf16():
            raise Overflow(self.model.dtype)
        self.model.use(adapter)

    def advance(self, results: Mapping[Coroutine[Any], Any]) -> dict[Coroutine[Any], Request]:
        """Send each coroutine its completion, or None to start it. Returns their next requests."""
        requests = {}
        for coroutine, completion in results.items():
            try:
                request = coroutine.send(completion)
            except StopIteration:  # it has finished
                continue
            if len(request.ids) + request.max_tokens > self.max_model_len:
                raise UserError(
                    f"a prompt of {len(request.ids)} tokens and a reply of {request.max_tokens} do "
                    f"not fit the context of {self.max_model_len}. Raise --context-tokens."
                )
            requests[coroutine] = request
        return requests


def has_overflowed(completions: Iterable[Completion]) -> bool:
    return not all(math.isfinite(sum(completion.logprobs)) for completion in completions)


def sample_tokens(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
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


def sample_choice(request: Request, logprobs: Sequence[float]) -> Completion:
    """Draw one of the request's choices, from their log-probs."""
    totals = list(accumulate(map(math.exp, logprobs)))
    uniform = request.seed / 2**32
    index = bisect(totals, uniform * totals[-1], hi=len(totals) - 1)
    return Completion([request.choices[index]], [logprobs[index]])


def padded(
    sequences: Sequence[Sequence[int]], device: torch.device, on_left: bool = False
) -> Tensor:
    """[rows, longest]. Padding on the right is never attended to, so any token will do there."""
    rows = [torch.tensor(ids) for ids in sequences]
    if on_left:
        batch = pad_sequence(rows, batch_first=True, padding_value=PADDING, padding_side="left")
    else:
        batch = pad_sequence(rows, batch_first=True, padding_value=0)
    return batch.to(device)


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
