"""Other model families, such as Qwen3.5 and Gemma 4, through transformers' own classes.

The same interface as model.py and sampler.py, and none of their speed: equal starts are not shared,
a batch waits for its longest reply, and each part of a guided reply reads its prompt again.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from adapters import ALL, Adapted, recomputed
from decode import Sampling, draw
from engine.requests import BaseSampler, Completion, Request, Writer, as_mask
from machinery import ranks
from prefixes import PrefixTree


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, scale: float):
        super().__init__()
        self.base, self.scale = base, scale
        self.a = nn.Parameter(base.weight.new_zeros(rank, base.in_features))
        self.b = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * F.linear(F.linear(x, self.a), self.b)


class OtherModel(Adapted):
    """A model of transformers' own, with a LoRA on each of the projections in `targets`."""

    def __init__(self, whole: Any, rank: int, alpha: float, targets: Collection[str]):
        text = whole.config.get_text_config()
        super().__init__(text.vocab_size, whole.device, whole.dtype, rank, alpha)
        self.whole, self.decoder = whole.requires_grad_(False).eval(), whole.get_decoder()
        self.softcap = getattr(text, "final_logit_softcapping", None)
        for name in targets:
            whole.set_submodule(name, lora := LoRA(whole.get_submodule(name), rank, alpha / rank))
            self.trained[f"{name}.lora_A.weight"] = (lora.a, (ALL,))
            self.trained[f"{name}.lora_B.weight"] = (lora.b, (ALL,))
        self.recompute = False
        for layer in self.decoder.layers:
            layer.forward = partial(self.run_layer, layer.forward)

    def run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return recomputed(partial(forward, **kwargs), *args)
        return forward(*args, **kwargs)

    def hidden(self, tree: PrefixTree, recompute: bool = False) -> Tensor:
        self.recompute = recompute
        return tree.to_nodes(
            self.decoder(input_ids=tree.tokens[tree.rows], use_cache=False).last_hidden_state
        )

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.whole.get_output_embeddings()(hidden)[:, : self.vocab].float()
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits


class PlainSampler(BaseSampler):
    def __init__(self, model: OtherModel, rows: int, context: int, batch_tokens: int):
        super().__init__(model, context, batch_tokens)
        self.decoder, self.rows = model.decoder, rows

    @torch.inference_mode()
    def generate(self, writers: Sequence[Writer], adapter: str, sampling: Sampling) -> None:
        self.model.use(adapter)
        waiting = [(writer, self.checked(next(writer))) for writer in writers]
        with ranks.progress("sampling") as bar:
            while waiting:
                batch, waiting = waiting[: self.rows], waiting[self.rows :]
                completions = self.write([request for _, request in batch], sampling)
                bar.update(sum(len(completion.ids) for completion in completions))
                for (writer, _), completion in zip(batch, completions, strict=True):
                    with suppress(StopIteration):
                        waiting.append((writer, self.checked(writer.send(completion))))

    def write(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Left-padded prompts, then one token a row until every row has ended."""
        vocab, device = self.model.vocab, self.model.device
        width, steps = max(len(r.ids) for r in requests), max(r.budget for r in requests)
        # [rows, width]
        ids = torch.tensor(
            [[0] * (width - len(r.ids)) + list(r.ids) for r in requests], device=device
        )
        seen = torch.tensor(
            [[0] * (width - len(r.ids)) + [1] * len(r.ids) for r in requests], device=device
        )
        uniforms = torch.stack([F.pad(r.uniforms(), (0, steps - r.budget)) for r in requests]).to(
            device
        )
        banned = torch.stack(
            [~as_mask(frozenset(r.choices), vocab, device) & bool(r.choices) for r in requests]
        )
        completions, live = [Completion([], []) for _ in requests], set(range(len(requests)))
        cache: dict[str, Any] = {}
        for step in range(steps):
            positions = (seen.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            out = self.decoder(
                input_ids=ids, attention_mask=seen, position_ids=positions, use_cache=True, **cache
            )
            logits = self.model.logits(out.last_hidden_state[:, -1]).masked_fill(banned, -torch.inf)
            ids, logprobs = draw(logits, uniforms[:, step, None], sampling)
            # Its name varies by release.
            cache = {name: x for name, x in out.items() if isinstance(x, transformers.Cache)}
            seen = F.pad(seen, (0, 1), value=1)
            for row, (token, logprob) in enumerate(
                zip(ids[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True)
            ):
                if row in live:
                    completions[row].ids.append(token)
                    completions[row].logprobs.append(logprob)
                    if token in requests[row].stops or step + 1 == requests[row].budget:
                        live.remove(row)
            if not live:
                break
        return completions
