"""What goes into a sampler and what comes out. sampler.py and engine/families.py both use these."""

import random
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from adapters import Adapted
from decode import Sampling
from machinery.errors import UserError


@dataclass(frozen=True)
class Request:
    """Token ids to continue, and when to stop."""

    ids: Sequence[int]
    budget: int  # tokens to write, at most
    stops: frozenset[int] = frozenset()  # a stop token ends the completion, and is its last token
    choices: tuple[int, ...] = ()  # if any, only these tokens may be written
    seed: int = 0  # the completion depends on this, and not on which slot it gets or when
    adapter: str = ""  # which of a pair is to write it, if not the one that the batch began with

    def uniforms(self) -> Tensor:
        """[budget] the random number behind each token."""
        generator = torch.Generator().manual_seed(random.Random(self.seed).getrandbits(32))
        return torch.rand(self.budget, generator=generator)


@dataclass(frozen=True)
class Completion:
    """The tokens that were written for a request, each with its log-probability."""

    ids: list[int]
    logprobs: list[float]


class Sample(NamedTuple):
    """One token that the model chose."""

    position: int  # it was chosen after reading this many ids
    token: int
    logprob: float
    choices: tuple[int, ...] = ()  # what it was restricted to, if anything


Writer = Generator[Request, Completion, None]  # yields a request, is sent its completion, and so on


class BaseSampler(ABC):
    """All that the rest of the code asks of a sampler."""

    def __init__(self, model: Adapted, context: int, batch_tokens: int, pair: tuple[str, ...] = ()):
        self.model, self.context, self.batch_tokens = model, context, batch_tokens
        self.pair = pair  # two adapters that can write in one batch
        self.recompute = True  # False if the memory plan leaves the update room to do without

    @abstractmethod
    def generate(self, writers: Sequence[Writer], adapter: str, sampling: Sampling) -> None:
        """Run every writer to its end."""

    def complete(
        self, requests: Sequence[Request], adapter: str, sampling: Sampling
    ) -> list[Completion]:
        """Plain generation: one completion for each request."""
        completions = {}

        def writer(index: int) -> Writer:
            completions[index] = yield requests[index]

        self.generate([writer(index) for index in range(len(requests))], adapter, sampling)
        return [completions[index] for index in range(len(requests))]

    def checked(self, request: Request) -> Request:
        if not request.ids or request.budget < 1:
            raise ValueError("a request needs at least one id and a budget of at least one token")
        if len(request.ids) + request.budget > self.context:
            raise UserError(
                f"a prompt of {len(request.ids)} tokens and a reply of {request.budget} do not "
                f"fit the context of {self.context}. Raise --context-tokens."
            )
        return request


@lru_cache(maxsize=64)
def as_mask(ids: frozenset[int], vocab: int, device: torch.device) -> Tensor:
    """[vocab] True at these ids."""
    mask = torch.zeros(vocab, dtype=torch.bool)
    mask[torch.tensor(list(ids), dtype=torch.long)] = True
    return mask.to(device)
