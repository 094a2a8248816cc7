"""The loss and the update. For each token that the model chose, with ratio ρ = π / π_sampler:

    gain = min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A),  and at least c·A when A < 0         (clip, dual clip)
    loss = weight · (−gain + β·KL(π ‖ π_start) + u·KL(uniform ‖ π))

The last term is ours, and applies only to a token restricted to legal moves. Unlike an entropy bonus it
keeps its gradient as a move's probability nears 0, so self-play can come back from a pure strategy.

Weights are fixed for the whole batch first. How it is then cut into micro-batches, dealt to ranks, or
shared between turns that start alike cannot change the gradient.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from adapters import Adapted, recomputed
from flags import Flags
from machinery import ranks
from machinery.memory import HEAD_CHUNK
from prefixes import batches, pack
from reply import Turn


def weigh(turns: Sequence[Turn], share: float = 1.0, per_token: bool = False) -> None:
    """Spread `share` of the loss evenly over the turns, and each turn's part over its tokens; or over all tokens."""
    tokens = sum(len(turn.samples) for turn in turns)
    for turn in turns:
        turn.weight = share / (tokens if per_token else len(turn.samples) * len(turns))


def clipped_gain(ratio: Tensor, advantage: Tensor, clip: float, dual_clip: float) -> Tensor:
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return torch.where(advantage < 0, torch.maximum(gain, dual_clip * advantage), gain)


def k3(logprob: Tensor, reference: Tensor) -> Tensor:
    """A one-sample estimate of KL(π ‖ reference) that is never negative."""
    difference = (reference - logprob).clamp(max=20)  # an overflow would turn the clamp's zero gradient into NaN
    return (difference.exp() - difference - 1).clamp(max=10)


def score(model: Adapted, turns: Sequence[Turn], temperature: float, recompute: bool = False) -> Tensor:
    """[samples, 2]: the log-prob of each sample of these turns, and the KL from uniform over its choices."""
    contexts: dict[tuple[int, ...], int] = {}
    rows = [contexts.setdefault(turn.context, len(contexts)) for turn in turns]
    tree = pack(list(contexts), model.device)
    hidden, nodes = model.hidden(tree, recompute), tree.rows.tolist()

    # The same token chosen at the same node is scored once.
    distinct: dict[tuple[int, int, tuple[int, ...]], int] = {}
    index = [
        distinct.setdefault((nodes[row][s.position - 1], s.token, s.choices), len(distinct))
        for turn, row in zip(turns, rows, strict=True)
        for s in turn.samples
    ]
    width = max(1, *(len(choices) for _, _, choices in distinct))
    table = [
        [node, len(choices), token, *choices] + [token] * (width - len(choices)) for node, token, choices in distinct
    ]
    columns = torch.tensor(table, device=model.device)

    def head(hidden: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        logprobs = (model.logits(hidden) / temperature).log_softmax(dim=1)  # [chunk, vocab]
        picked = logprobs.gather(1, tokens)  # [chunk, 1 + width]: the token, then the choices
        restricted, counts = counts > 0, counts.clamp(min=1)
        padding = torch.arange(width, device=model.device) >= counts[:, None]
        over_choices = picked[:, 1:].masked_fill(padding, -math.inf).logsumexp(dim=1)
        from_uniform = over_choices - picked[:, 1:].masked_fill(padding, 0).sum(dim=1) / counts - counts.log()
        return torch.stack([picked[:, 0] - over_choices * restricted, from_uniform * restricted], dim=1)

    # Logits are by far the largest tensor, so they are made in chunks and made again for the backward pass.
    chunks = zip(hidden.index_select(0, columns[:, 0]).split(HEAD_CHUNK), columns.split(HEAD_CHUNK), strict=True)
    scores = [recomputed(head, states, part[:, 1], part[:, 2:]) for states, part in chunks]
    return torch.cat(scores).index_select(0, torch.tensor(index, device=model.device))


def learning_rate(flags: Flags, step: int) -> float:
    """For steps 1, 2, ...: a linear rise, then a decay that would reach 0 one step after the last."""
    rising = round(flags.warmup * flags.steps)
    if step <= rising:
        return flags.lr * step / rising
    done = (step - rising - 1) / (flags.steps - rising)
    return flags.lr * {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[flags.schedule]


class Learner:
    """Trains one adapter, and keeps a frozen copy of where it started."""

    def __init__(self, model: Adapted, adapter: str, flags: Flags):
        self.model, self.adapter, self.flags, self.reference = model, adapter, flags, f"{adapter}_start"
        self.changed_at = 0  # the last step in which the weights moved
        weights = model.adapters[adapter]
        if flags.kl:
            model.adapters[self.reference] = {key: w.to(model.dtype, copy=True) for key, w in weights.items()}
        # One buffer behind all the gradients: one norm, and one all-reduce.
        sizes = [weight.numel() for weight in weights.values()]
        self.gradient = torch.zeros(sum(sizes), device=model.device)
        for weight, part in zip(weights.values(), self.gradient.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        self.optimizer = torch.optim.AdamW(
            weights.values(), flags.lr, betas=(flags.momentum, 0.95), weight_decay=flags.weight_decay, fused=True
        )

    def teaches(self, turn: Turn) -> bool:
        """False only if every term of the turn's loss vanishes."""
        return bool(turn.advantage or self.flags.kl or (self.flags.uniform_kl and turn.samples[-1].choices))

    def update(self, turns: Sequence[Turn], step: int) -> dict[str, float]:
        """Learn from one batch of weighed turns, in `--updates` optimiser steps."""
        flags, useful = self.flags, [turn for turn in turns if self.teaches(turn)]
        lr = self.optimizer.param_groups[0]["lr"] = learning_rate(flags, step)
        updates = max(1, min(flags.updates, len(useful)))
        # With nothing to learn, one turn is still scored, so that logprob_gap is always a measurement.
        minibatches = [(useful or turns[:1])[start::updates] for start in range(updates)]
        totals, norms = [], []
        for minibatch in minibatches:
            totals.append(self.backward(minibatch, scale=updates))
            norms.append(self.gradient.norm().item())
            if useful and math.isfinite(norms[-1]):
                self.gradient *= min(1.0, flags.max_grad_norm / (norms[-1] + 1e-12))
                self.changed_at = step
                self.optimizer.step()
        finite = [norm for norm in norms if math.isfinite(norm)]
        total = {name: sum(part[name] for part in totals) for name in totals[0]}
        return {
            "loss": total["loss"] / updates,
            "kl": total["kl"] / total["samples"],
            "clipped": total["clipped"] / total["samples"],
            "logprob_gap": totals[0]["gap"] / totals[0]["samples"],  # later updates are meant to differ
            "grad_norm": sum(finite) / max(len(finite), 1),
            "nonfinite_updates": updates - len(finite),
            "lr": lr,
        }

    def backward(self, turns: Sequence[Turn], scale: float = 1) -> dict[str, float]:
        """Leave the gradient of these turns' loss, times `scale`, in self.gradient on every rank."""
        model, flags = self.model, self.flags
        groups: dict[tuple[int, ...], list[Turn]] = {}
        for turn in turns:
            groups.setdefault(turn.context, []).append(turn)
        # Neighbours then share their starts, and are of much the same length.
        contexts = sorted(groups, key=lambda context: (groups[context][0].prompt, len(context), context))
        cuts = ranks.share(batches(map(len, contexts), flags.micro_batch_tokens))
        micro_batches = [[turn for context in contexts[cut] for turn in groups[context]] for cut in cuts]

        references: list[Tensor | None] = [None] * len(micro_batches)
        if flags.kl:
            model.use(self.reference)
            with torch.no_grad():
                references = [score(model, batch, flags.temperature)[:, 0] for batch in micro_batches]
        model.use(self.adapter)  # and it stays in use, for recomputed layers read it again
        self.gradient.zero_()
        totals: Counter[str] = Counter()
        with ranks.progress("learning", sum(len(t.samples) for batch in micro_batches for t in batch)) as bar:
            for batch, reference in zip(micro_batches, references, strict=True):
                loss, sums = self.loss(batch, reference)
                (scale * loss).backward()
                model.collect_gradients(self.adapter)
                totals.update(sums | {"loss": scale * loss.item()})
                bar.update(sums["samples"])
        ranks.add_up(self.gradient)  # a rank with no micro-batch adds its zeros
        everyone = ranks.gather(totals)
        return {name: sum(part[name] for part in everyone) for name in everyone[0]}

    def loss(self, turns: Sequence[Turn], reference: Tensor | None) -> tuple[Tensor, dict[str, float]]:
        """One term for each sample of each turn, whatever work the turns shared."""
        flags = self.flags
        logprob, from_uniform = score(self.model, turns, flags.temperature, flags.checkpointing).T
        columns = [(s.logprob, turn.advantage, turn.weight) for turn in turns for s in turn.samples]
        sampled, advantage, weight = torch.tensor(columns, device=self.model.device).T  # each [samples]

        ratio = (logprob - sampled).clamp(max=20).exp()
        gain = clipped_gain(ratio, advantage, flags.clip, flags.dual_clip)
        kl = torch.zeros_like(gain) if reference is None else k3(logprob, reference)
        loss = (weight * (-gain + flags.kl * kl + flags.uniform_kl * from_uniform)).sum()

        sums = {"kl": kl, "clipped": gain != ratio * advantage, "gap": (logprob - sampled).abs()}
        return loss, {name: x.sum().item() for name, x in sums.items()} | {"samples": len(columns)}
