"""Log-probabilities without a KV cache: of tokens that were sampled, and of labels that come next.

Both compute each shared prefix once (prefixes.py), and make logits only where they are needed.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adapters import Adapted, recomputed
from engine.requests import Sample
from prefixes import batches, pack

HEAD_CHUNK = 128  # positions whose logits exist at one time
SMALL_VOCAB = 2048  # up to here, as in the lab, logits take about as much room as a layer does
Ids = tuple[int, ...]


def logprobs_of_samples(
    model: Adapted,
    contexts: Sequence[Ids],
    samples: Sequence[Sequence[Sample]],
    temperature: float,
    recompute: bool,
    chunk_size: int,
) -> Tensor:
    """[samples, 2]: each sample's log-prob, and KL(uniform ‖ π) over its choices."""
    row_of = {context: row for row, context in enumerate(dict.fromkeys(contexts))}
    tree = pack(list(row_of), model.device)
    hidden = model.hidden(tree, recompute)  # [nodes, hidden]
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
    table = []  # for each: its node, how many choices it had, its token, and the choices, padded
    for node, token, choices in distinct:
        table.append([node, len(choices), token, *choices] + [token] * (width - len(choices)))
    columns = torch.as_tensor(np.array(table, dtype=np.int64), device=model.device)

    def head(hidden: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        logprobs = (model.logits(hidden) / temperature).log_softmax(dim=1)  # [chunk, vocab]
        picked = logprobs.gather(1, tokens)  # [chunk, 1 + width]: the token, then the choices
        restricted, counts = counts > 0, counts.clamp(min=1)
        padding = torch.arange(width, device=model.device) >= counts[:, None]
        # A restricted token's probability is renormalised over its choices, as the sampler's was.
        log_total = picked[:, 1:].masked_fill(padding, -math.inf).logsumexp(dim=1)
        mean_logprob = picked[:, 1:].masked_fill(padding, 0).sum(dim=1) / counts
        kl_from_uniform = log_total - mean_logprob - counts.log()
        logprob = picked[:, 0] - log_total * restricted
        return torch.stack([logprob, kl_from_uniform * restricted], dim=1)

    states = hidden.index_select(0, columns[:, 0])  # [distinct, hidden]
    if model.vocab <= SMALL_VOCAB:
        scores = [head(states, columns[:, 1], columns[:, 2:])]
    else:  # logits are by far the largest tensor: make them in chunks, and again going backward
        chunks = zip(states.split(chunk_size), columns.split(chunk_size), strict=True)
        scores = [recomputed(head, chunk, part[:, 1], part[:, 2:]) for chunk, part in chunks]
    return torch.cat(scores).index_select(0, torch.tensor(index_of_sample, device=model.device))


@torch.inference_mode()
def logprobs_of_choices(
    model: Adapted, queries: Sequence[tuple[Ids, Ids]], temperature: float, batch_tokens: int
) -> list[list[float]]:
    """For each context and its choices of token, the log-prob that each choice comes next."""
    distinct = sorted(set(queries))
    tokens = sorted({token for _, choices in distinct for token in choices})
    column_of = {token: column for column, token in enumerate(tokens)}
    contexts = [context for context, _ in distinct]
    found = {}
    # With no backward pass there is room for more prompts, which then share one copy of the rules.
    for batch in batches(map(len, contexts), 4 * batch_tokens):
        tree = pack(contexts[batch], model.device)
        logits = model.logits(model.hidden(tree)[tree.rows[:, -1]])  # [contexts, vocab]
        # One read for the batch: on a GPU, a read for each prompt would take longer than the model.
        rows = (logits[:, tokens] / max(temperature, 1e-6)).tolist()
        for (context, choices), row in zip(distinct[batch], rows, strict=True):
            found[context, choices] = log_softmax([row[column_of[token]] for token in choices])
    return [found[query] for query in queries]


def log_softmax(logits: Sequence[float]) -> list[float]:
    """For a handful of numbers, plain Python is faster than a tensor."""
    largest = max(logits)
    log_total = largest + math.log(sum(math.exp(logit - largest) for logit in logits))
    return [logit - log_total for logit in logits]
