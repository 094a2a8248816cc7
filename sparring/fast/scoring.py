"""sampler.py's passes that have no cache, with nothing computed twice.

Each shared prefix runs once (prefixes.py), equal samples are scored once, and logits are made only
where they are needed, in chunks. This much of the fast engine serves every model family.
"""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from model import Adapted, Model, recomputed
from sampler import Ids, Request, Sample, Sampler, batches
from sparring.fast.cpu import attend_from_trunk, speed_up, worth_speeding_up
from sparring.fast.prefixes import PrefixTree, attend_in_rows, pack

HEAD_CHUNK = 128  # positions whose logits exist at one time
SMALL_VOCAB = 2048  # up to here, as in the lab, logits take about as much room as a layer does


class SharingSampler(Sampler):
    def __init__(self, model: Adapted, *sizes: int):
        super().__init__(model, *sizes)
        self.attend_in_tree = attend_in_rows
        if isinstance(model, Model) and worth_speeding_up(model, model.device):
            speed_up(model)
            self.attend_in_tree = attend_from_trunk

    def hidden(self, tree: PrefixTree, recompute: bool = False) -> Tensor:
        """[nodes, hidden]"""
        if not isinstance(self.model, Model):  # transformers' classes take only rows
            return tree.to_nodes(self.model.hidden(tree.tokens[tree.rows], recompute))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.attend_in_tree(tree, q, *tree.with_latents(layer, k, v))

        return self.model(tree.tokens, tree.positions, attend, recompute)

    def micro_batches(self, contexts: Sequence[Ids]) -> list[slice]:
        """Equal contexts are neighbours, and count once."""
        firsts = [i for i, ids in enumerate(contexts) if i == 0 or ids != contexts[i - 1]]
        cuts = batches((len(contexts[first]) for first in firsts), self.batch_tokens)
        bounds = [*firsts, len(contexts)]
        return [slice(bounds[cut.start], bounds[cut.stop]) for cut in cuts]

    def logprobs(
        self, contexts: Sequence[Ids], samples: Sequence[Sequence[Sample]], temperature: float
    ) -> tuple[Tensor, Tensor]:
        model = self.model
        row_of = {ids: row for row, ids in enumerate(dict.fromkeys(contexts))}
        tree = pack(list(row_of), model.device)
        hidden = self.hidden(tree, self.recompute and torch.is_grad_enabled())
        nodes = tree.rows.tolist()

        # The same token, chosen at the same node from the same choices, is scored once.
        distinct: dict[tuple[int, int, Ids], int] = {}
        index_of_sample = []
        for context, own_samples in zip(contexts, samples, strict=True):
            row = nodes[row_of[context]]
            for sample in own_samples:
                key = (row[sample.position - 1], sample.token, sample.choices)
                index_of_sample.append(distinct.setdefault(key, len(distinct)))

        width = max(1, *(len(choices) for _, _, choices in distinct))
        table = []  # for each: its node, its number of choices, its token, and the choices
        for node, token, choices in distinct:
            table.append([node, len(choices), token, *choices] + [token] * (width - len(choices)))
        columns = torch.as_tensor(np.array(table, dtype=np.int64), device=model.device)

        def head(hidden: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
            logprobs = model.logits(hidden).div_(temperature).log_softmax(dim=1)  # [chunk, vocab]
            picked = logprobs.gather(1, tokens)  # [chunk, 1 + width]: the token, then the choices
            restricted, counts = counts > 0, counts.clamp(min=1)
            padding = torch.arange(width, device=model.device) >= counts[:, None]
            # A restricted token's probability is renormalised over its choices.
            log_total = picked[:, 1:].masked_fill(padding, -math.inf).logsumexp(dim=1)
            mean_logprob = picked[:, 1:].masked_fill(padding, 0).sum(dim=1) / counts
            kl_from_uniform = log_total - mean_logprob - counts.log()
            logprob = picked[:, 0] - log_total * restricted
            return torch.stack([logprob, kl_from_uniform * restricted], dim=1)

        states = hidden.index_select(0, columns[:, 0])  # [distinct, hidden]
        if model.vocab <= SMALL_VOCAB:
            scores = [head(states, columns[:, 1], columns[:, 2:])]
        else:  # logits are by far the largest tensor, so they are made again going backward
            chunks = zip(states.split(HEAD_CHUNK), columns.split(HEAD_CHUNK), strict=True)
            scores = [recomputed(head, chunk, part[:, 1], part[:, 2:]) for chunk, part in chunks]
        order = torch.tensor(index_of_sample, device=model.device)
        logprob, kl_from_uniform = torch.cat(scores).index_select(0, order).T
        return logprob, kl_from_uniform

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


def log_softmax(logits: Sequence[float]) -> list[float]:
    """For a handful of numbers, plain Python is faster than a tensor."""
    largest = max(logits)
    log_total = largest + math.log(sum(math.exp(logit - largest) for logit in logits))
    return [logit - log_total for logit in logits]
