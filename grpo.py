"""GRPO's update: PPO's clipped loss, with advantages from the batch in place of a value network.

For each token that the policy sampled, with advantage A and ratio ρ = π / π_old:

    objective = min(ρ·A, clip(ρ, 1 − ε, 1 + ε′)·A),  and at least c·A when A < 0     (dual clip)
    loss      = weight · (−objective + β·KL(π ‖ π_ref) + u·KL(uniform ‖ π))

π_old is the policy as it sampled, and π_ref the policy at the start of the run. The last term is
ours, and applies only to a token that was restricted to legal moves. Unlike an entropy bonus, it
keeps its gradient as a move's probability nears 0, so self-play can leave a pure strategy again.

Loss weights are fixed for the whole batch first. So the gradient does not depend on how the batch
is then cut into micro-batches or dealt to GPUs.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from reply import Turn
from sampler import Sampler
from sparring.system import ranks
from sparring.system.flags import Flags

MOST_ATTEMPTS = 10  # at one backward pass in fp16, each with a quarter of the last one's loss scale


def set_loss_weights(turns: Sequence[Turn], share: float = 1.0, per_token: bool = False) -> None:
    """Spread `share` of the loss evenly over the turns, or with `per_token` over their tokens."""
    all_tokens = sum(turn.decisions for turn in turns)
    for turn in turns:
        if per_token:
            turn.weight = share / all_tokens
        else:
            turn.weight = share / (turn.decisions * len(turns))


def clipped_objective(ratio: Tensor, advantage: Tensor, flags: Flags) -> Tensor:
    """PPO's objective. It stops paying once a token's probability has moved past the clip."""
    clipped_ratio = ratio.clamp(1 - flags.clip, 1 + (flags.clip_high or flags.clip))
    objective = torch.minimum(ratio * advantage, clipped_ratio * advantage)
    # With a negative advantage, a huge ratio would still give a huge loss. The dual clip bounds it.
    floored = torch.maximum(objective, flags.dual_clip * advantage)
    return torch.where(advantage < 0, floored, objective)


def k3(logprob: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3: an estimate of KL(π ‖ π_ref) from one sampled token, never negative."""
    log_ratio = (reference - logprob).clamp(max=20)  # an overflow would make the gradient NaN
    return (log_ratio.exp() - log_ratio - 1).clamp(max=10)


def learning_rate(flags: Flags, step: int) -> float:
    """For steps 1, 2, ...: a linear warm-up, then a decay that reaches 0 a step after the last."""
    warmup_steps = round(flags.warmup * flags.steps)
    if step <= warmup_steps:
        return flags.lr * step / warmup_steps
    progress = (step - warmup_steps - 1) / (flags.steps - warmup_steps)
    if flags.schedule == "cosine":
        return flags.lr * ((1 + math.cos(math.pi * progress)) / 2)
    if flags.schedule == "linear":
        return flags.lr * (1 - progress)
    return flags.lr


def alike(turn: Turn) -> tuple[object, ...]:
    """An order in which neighbours start alike and are of much the same length."""
    return turn.prompt, turn.samples[-1].position, turn.context


class Learner:
    """Trains one adapter. Read `loss`, then `backward`, then `update`: each calls the one above."""

    def __init__(self, sampler: Sampler, adapter: str, flags: Flags):
        self.sampler, self.model, self.adapter, self.flags = sampler, sampler.model, adapter, flags
        self.seconds = 0.0  # spent in updates
        # In fp16 small gradients round to 0, so the loss is scaled up for the backward pass.
        self.is_scaled = self.model.dtype == torch.float16
        self.loss_scale = 2.0**14 if self.is_scaled else 1.0
        self.changed_at = 0  # the last step in which the weights moved
        self.uniform_kl = flags.uniform_kl
        weights = self.model.adapters[adapter]

        self.reference = f"{adapter}_start"
        if flags.kl:
            self.freeze_reference()

        # All gradients are views of one buffer, so the norm and the all-reduce are one call each.
        sizes = [weight.numel() for weight in weights.values()]
        self.gradient = torch.zeros(sum(sizes), device=self.model.device)
        for weight, part in zip(weights.values(), self.gradient.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        self.optimizer = torch.optim.AdamW(
            weights.values(),
            flags.lr,
            betas=(flags.adam_beta1, 0.95),
            weight_decay=flags.weight_decay,
            fused=True,
        )

    def freeze_reference(self) -> None:
        """π_ref becomes a copy of the adapter as it is now."""
        model, weights = self.model, self.model.adapters[self.adapter]
        copies = {key: weight.to(model.dtype, copy=True) for key, weight in weights.items()}
        model.adapters[self.reference] = copies

    def logprobs(self, turns: Sequence[Turn]) -> tuple[Tensor, Tensor]:
        contexts, samples = [turn.context for turn in turns], [turn.samples for turn in turns]
        return self.sampler.logprobs(contexts, samples, self.flags.temperature)

    def loss(
        self, turns: Sequence[Turn], reference: Tensor | None
    ) -> tuple[Tensor, dict[str, float]]:
        """The formula at the top of this file, and sums for the log. Each tensor is [samples]."""
        flags = self.flags
        logprob, kl_from_uniform = self.logprobs(turns)
        rows = [(s.logprob, turn.advantage, turn.weight) for turn in turns for s in turn.samples]
        old_logprob, advantage, weight = torch.tensor(rows, device=self.model.device).T

        log_ratio = logprob - old_logprob
        if flags.ratio == "reply":  # GSPO: each token gets the geometric mean of its reply's ratios
            replies = log_ratio.split([len(turn.samples) for turn in turns])
            log_ratio = torch.cat([reply.mean().expand(len(reply)) for reply in replies])
        ratio = log_ratio.clamp(max=20).exp()
        objective = clipped_objective(ratio, advantage, flags)
        kl = torch.zeros_like(objective) if reference is None else k3(logprob, reference)
        token_loss = -objective + flags.kl * kl + self.uniform_kl * kl_from_uniform
        loss = (weight * token_loss).sum()

        sums = {
            "kl": kl.sum().item(),
            "clipped": (objective != ratio * advantage).sum().item(),
            "gap": (logprob - old_logprob).abs().sum().item(),
            "samples": len(rows),
        }
        return loss, sums

    def backward(self, turns: Sequence[Turn], scale: float = 1) -> dict[str, float]:
        """Leave the gradient of these turns' loss, times `scale`, in self.gradient."""
        model, flags = self.model, self.flags
        turns = sorted(turns, key=alike)
        cuts = self.sampler.micro_batches([turn.context for turn in turns])
        micro_batches = ranks.shard([turns[cut] for cut in cuts])

        references: list[Tensor | None] = [None] * len(micro_batches)
        if flags.kl:
            model.use(self.reference)
            with torch.no_grad():
                for index, batch in enumerate(micro_batches):
                    references[index], _ = self.logprobs(batch)

        model.use(self.adapter)  # and it must stay in use: recomputed layers read it again
        self.gradient.zero_()
        totals: Counter[str] = Counter()
        tokens = sum(len(turn.samples) for batch in micro_batches for turn in batch)
        with ranks.progress("learning", tokens) as bar:
            for batch, reference in zip(micro_batches, references, strict=True):
                loss, sums = self.loss(batch, reference)
                (scale * loss).backward()
                model.collect_gradients(self.adapter)
                totals.update(sums | {"loss": loss.item()})
                bar.update(sums["samples"])

        ranks.all_reduce(self.gradient)  # with several GPUs, each has had only its shard
        return summed(ranks.all_gather(totals))

    def scaled_backward(self, turns: Sequence[Turn], scale: float) -> dict[str, float]:
        """As `backward`, under fp16's loss scale. A pass that overflows is repeated with less."""
        if not self.is_scaled:
            return self.backward(turns, scale)
        for attempt in range(MOST_ATTEMPTS):
            loss_scale = self.loss_scale / 4**attempt
            sums = self.backward(turns, loss_scale * scale)
            self.gradient /= loss_scale
            if self.gradient.isfinite().all():
                self.loss_scale = loss_scale
                break
            if not math.isfinite(sums["loss"]):  # the forward pass is at fault, and no scale helps
                break
        return sums

    def teaches(self, turn: Turn) -> bool:
        """False only if every term of the turn's loss vanishes."""
        has_uniform_term = self.flags.uniform_kl and turn.samples[-1].choices
        return bool(turn.advantage or self.flags.kl or has_uniform_term)

    def update(self, turns: Sequence[Turn], step: int) -> dict[str, float]:
        """Learn from one batch, in `--updates` optimiser steps on a minibatch each."""
        started, lr = time.monotonic(), learning_rate(self.flags, step)
        self.optimizer.param_groups[0]["lr"] = lr
        # The pull towards uniform also keeps play off the equilibrium, so it may be let go slowly.
        progress = step / max(self.flags.steps, 1)
        self.uniform_kl = self.flags.uniform_kl * self.flags.uniform_kl_decay**progress
        # A reference that follows the policy damps self-play's circling, and biases it nowhere.
        if self.flags.kl and self.flags.reference_every and step % self.flags.reference_every == 0:
            self.freeze_reference()
        useful = [turn for turn in turns if self.teaches(turn)]
        updates = max(1, min(self.flags.updates, len(useful)))
        scored = useful or turns[:1]  # one turn at least, so that logprob_gap is always measured

        minibatch_sums, norms = [], []
        for first in range(updates):
            minibatch_sums.append(self.scaled_backward(scored[first::updates], scale=updates))
            norm = self.gradient.norm().item()
            if not math.isfinite(norm):  # it must never reach the optimiser
                continue
            norms.append(norm)
            if useful:
                self.gradient *= min(1.0, self.flags.max_grad_norm / (norm + 1e-12))
                self.changed_at = step
                self.optimizer.step()
        # Only once the weights have moved: a step that is stopped before that is done again.
        if self.is_scaled and self.changed_at == step and step % 100 == 0:
            self.loss_scale *= 2

        self.seconds += time.monotonic() - started
        total, before_any_step = summed(minibatch_sums), minibatch_sums[0]
        return {
            "loss": total["loss"],
            "kl": total["kl"] / total["samples"],
            "clipped": total["clipped"] / total["samples"],
            "logprob_gap": before_any_step["gap"] / before_any_step["samples"],
            # A sampled token's −log π is an unbiased estimate of the entropy where it was drawn.
            "entropy": -fmean(sample.logprob for turn in turns for sample in turn.samples),
            "grad_norm": sum(norms) / max(len(norms), 1),
            "nonfinite_updates": updates - len(norms),
            "lr": lr,
        }


def summed(parts: Sequence[dict[str, float]] | Sequence[Counter[str]]) -> dict[str, float]:
    return {name: sum(part[name] for part in parts) for name in parts[0]}
