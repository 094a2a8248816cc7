"""sampler.py's passes that have no cache, with nothing computed twice.

Each shared prefix runs once (prefixes.py), equal samples are scored once, and logits are made only
where they are needed, in chunks. This much of the fast engine serves every model family.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from model import Adapted, Model, recomputed
from sampler import Completion, Ids, Request, Sample, Sampler, Sampling, batches
from sparring.fast import stand_ins
from sparring.fast.cache_memory import release_caches
from sparring.fast.compiling import Compiled
from sparring.fast.cpu import attend_from_trunk, worth_speeding_up
from sparring.fast.kernels import TreeAttention, tree_attention
from sparring.fast.prefixes import PrefixTree, attend_in_rows, common_prefix_length, pack

HEAD_CHUNK = 128  # positions whose logits exist at one time
COMPILED_HEAD_CHUNK = 1024  # the compiled head makes fewer copies of them
SMALL_VOCAB = 2048  # up to here, as in the lab, logits take about as much room as a layer does
ATTENTION_SHARE = 1 / 4  # of the memory that a token takes in an update, at most


def is_card(device: torch.device) -> bool:
    return device.type == "cuda"


class SharingSampler(Sampler):
    def __init__(
        self,
        model: Adapted,
        max_num_seqs: int = 64,
        max_model_len: int = 2048,
        batch_tokens: int = 2048,
        compiles: bool = False,
    ):
        super().__init__(model, max_num_seqs, max_model_len, batch_tokens)
        self.on_card, self.compiles = is_card(model.device), compiles
        self.tune_scoring()

    def retune(self) -> None:
        """Pick the fastest ways again, as the model's dtype or `compiles` has changed."""
        self.tune_scoring()

    def tune_scoring(self) -> None:
        model = self.model
        packs = isinstance(model, Model) and not self.on_card and worth_speeding_up(model)
        stand_ins.put_in(model, packs, self.compiles)
        self.attend_in_tree: TreeAttention = attend_from_trunk if packs else attend_in_rows
        if isinstance(model, Model) and self.on_card:
            self.attend_in_tree = tree_attention(model.config, model.device, model.dtype)
        self.head: Callable[..., Tensor] = token_logprobs
        if self.compiles:
            self.head = Compiled(token_logprobs)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        release_caches()  # a rival of our own families may have had the last turn
        return super().generate(requests, sampling)

    def hidden(self, tree: PrefixTree, recompute: bool = False) -> Tensor:
        """[nodes, hidden]"""
        release_caches()
        if not isinstance(self.model, Model):  # transformers' classes take only rows
            return tree.to_nodes(self.model.hidden(tree.tokens[tree.rows], recompute))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.attend_in_tree(tree, q, *tree.with_latents(layer, k, v))

        return self.model(tree.tokens, tree.positions, attend, recompute)

    def micro_batches(self, contexts: Sequence[Ids]) -> list[slice]:
        """What a context shares with the one before it is only attended to, and not computed."""
        # transformers' classes compute every token of every row.
        share = ATTENTION_SHARE if isinstance(self.model, Model) else 1
        starts: list[int] = []
        computed, longest, rows = 0, 0, 0
        previous: Ids = ()
        for index, ids in enumerate(contexts):
            if ids == previous:  # it costs nothing
                continue
            computed += len(ids) - common_prefix_length(ids, previous)
            longest, rows = max(longest, len(ids)), rows + 1
            if not starts or (1 - share) * computed + share * rows * longest > self.batch_tokens:
                starts.append(index)
                computed, longest, rows = len(ids), len(ids), 1
            previous = ids
        return list(map(slice, starts, [*starts[1:], len(contexts)]))

    def logprobs(
        self, contexts: Sequence[Ids], samples: Sequence[Sequence[Sample]], temperature: float
    ) -> tuple[Tensor, Tensor]:
        model = self.model
        row_of = {ids: row for row, ids in enumerate(dict.fromkeys(contexts))}
        tree = pack(list(row_of), model.device)
        table, order = distinct_samples(tree, [row_of[ids] for ids in contexts], samples)
        nodes, counts, tokens = table[:, 0], table[:, 1], table[:, 2:].contiguous()
        # A number, unlike a tensor, would be compiled again for another value.
        divisor = torch.full((), temperature, device=model.device)

        hidden = self.hidden(tree, self.recompute and torch.is_grad_enabled())
        states = hidden.index_select(0, nodes)  # [distinct, hidden]
        if model.vocab <= SMALL_VOCAB:
            picked = self.head(model, states, tokens, divisor)  # [distinct, 1 + width]
        else:  # logits are by far the largest tensor, so they are made again going backward
            is_compiled = isinstance(self.head, Compiled) and not self.head.has_failed
            size = COMPILED_HEAD_CHUNK if is_compiled else HEAD_CHUNK
            chunks = zip(states.split(size), tokens.split(size), strict=True)
            picked = torch.cat([recomputed(self.head, model, *chunk, divisor) for chunk in chunks])

        # A restricted token's probability is renormalised over its choices.
        of_token, of_choices = picked[:, 0], picked[:, 1:]
        restricted, counts = counts > 0, counts.clamp(min=1)
        padding = torch.arange(of_choices.shape[1], device=model.device) >= counts[:, None]
        log_total = of_choices.masked_fill(padding, -math.inf).logsumexp(dim=1)
        mean_logprob = of_choices.masked_fill(padding, 0).sum(dim=1) / counts
        logprob = of_token - log_total * restricted
        kl_from_uniform = (log_total - mean_logprob - counts.log()) * restricted
        return logprob.index_select(0, order), kl_from_uniform.index_select(0, order)

    @torch.inference_mode()
    def choice_logprobs(self, requests: Sequence[Request], temperature: float) -> list[list[float]]:
        queries = [(tuple(request.ids), request.choices) for request in requests]
        distinct, found = sorted(set(queries)), []
        # With no backward pass there is room for more prompts, which share one copy of the rules.
        for cut in batches((len(ids) for ids, _ in distinct), 4 * self.batch_tokens):
            contexts, choices = zip(*distinct[cut], strict=True)
            tree = pack(contexts, self.model.device)
            found += self.among(self.hidden(tree)[tree.rows[:, -1]], choices, temperature)
        by_query = dict(zip(distinct, found, strict=True))
        return [by_query[query] for query in queries]

    def among(
        self, hidden: Tensor, choices: Sequence[Ids], temperature: float
    ) -> list[list[float]]:
        """[rows, hidden] -> the log-probs of each row's choices, in one read from the device."""
        tokens = sorted(set(chain(*choices)))
        column_of = {token: column for column, token in enumerate(tokens)}
        rows = (self.model.logits(hidden)[:, tokens] / max(temperature, 1e-6)).tolist()
        pairs = zip(rows, choices, strict=True)
        return [log_softmax([row[column_of[token]] for token in own]) for row, own in pairs]


def distinct_samples(
    tree: PrefixTree, rows: Sequence[int], samples: Sequence[Sequence[Sample]]
) -> tuple[Tensor, Tensor]:
    """The same token, chosen at the same node from the same choices, is scored once.

    Returns a table with a line for each distinct sample: its node, its number of choices, its
    token, and the choices. And for each of all the samples, its line.
    """
    positions, tokens, _, choices = zip(*chain(*samples), strict=True)
    row_of_sample = np.repeat(rows, [len(own) for own in samples])
    nodes = tree.host_rows[row_of_sample, np.array(positions) - 1]
    kinds = {own: index for index, own in enumerate(dict.fromkeys(choices))}
    keys = np.stack([nodes, tokens, [kinds[own] for own in choices]])  # [3, samples]
    one_number = np.ravel_multi_index(tuple(keys), tuple(keys.max(axis=1) + 1))
    _, firsts, order = np.unique(one_number, return_index=True, return_inverse=True)
    node, token, kind = keys[:, firsts]

    width = max(1, *map(len, kinds))
    padded = np.array([[*own, *[0] * (width - len(own))] for own in kinds])  # [kinds, width]
    counts = np.array([len(own) for own in kinds])
    table = np.column_stack([node, counts[kind], token, padded[kind]])
    device = tree.tokens.device
    return torch.as_tensor(table, device=device), torch.as_tensor(order, device=device)


def token_logprobs(model: Adapted, hidden: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    """[samples, hidden] states and [samples, n] tokens -> their [samples, n] log-probs."""
    logits = model.logits(hidden) / temperature  # [samples, vocab]
    return logits.gather(1, tokens) - logits.logsumexp(dim=1, keepdim=True)


def log_softmax(logits: Sequence[float]) -> list[float]:
    """For a handful of numbers, plain Python is faster than a tensor."""
    largest = max(logits)
    log_total = largest + math.log(sum(math.exp(logit - largest) for logit in logits))
    return [logit - log_total for logit in logits]
