"""Other model families, such as Qwen3.5 and Gemma 4, through transformers' own classes.

They generate with sampler.py's loop, and so have none of the fast engine's speed in sampling.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from model import ALL, Adapted, product, recomputed


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, scale: float):
        super().__init__()
        self.base, self.scale = base, scale
        self.a = nn.Parameter(base.weight.new_zeros(rank, base.in_features))
        self.b = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)  # [tokens, inputs]
        change = F.linear(self.scale * F.linear(tokens, self.a), self.b)
        y = product(tokens, self.base.weight, change).unflatten(0, x.shape[:-1])
        return y if self.base.bias is None else y + self.base.bias


class OtherModel(Adapted):
    """A model of transformers' own, with a LoRA on each of the projections in `targets`."""

    def __init__(self, whole: Any, rank: int, alpha: float, targets: Collection[str]):
        text = whole.config.get_text_config()
        super().__init__(text.vocab_size, whole.device, whole.dtype, rank, alpha)
        self.whole = whole.requires_grad_(False).eval()
        self.decoder = whole.get_decoder()
        self.softcap = getattr(text, "final_logit_softcapping", None)
        for name in targets:
            lora = LoRA(whole.get_submodule(name), rank, alpha / rank)
            whole.set_submodule(name, lora)
            self.trained[f"{name}.lora_A.weight"] = (lora.a, (ALL,))
            self.trained[f"{name}.lora_B.weight"] = (lora.b, (ALL,))
        self.recompute = False
        for layer in self.decoder.layers:
            layer.forward = partial(self.run_layer, layer.forward)

    def run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return recomputed(partial(forward, **kwargs), *args)
        return forward(*args, **kwargs)

    def hidden(self, ids: Tensor, recompute: bool = False) -> Tensor:
        self.recompute = recompute
        return self.decoder(input_ids=ids, use_cache=False).last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.whole.get_output_embeddings()(hidden)[:, : self.vocab].float()
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits


class OtherCache:
    """As sampler.KVCache, over whatever the family keeps: keys and values, or a recurrent state."""

    def __init__(self, model: OtherModel, is_token: Tensor):
        self.decoder = model.decoder
        self.is_token = is_token.long()
        self.length = 0
        self.kept: dict[str, Any] = {}

    def prefill(self, prompts: Tensor) -> Tensor:
        return self.forward(prompts)

    def decode(self, tokens: Tensor) -> Tensor:
        return self.forward(tokens)

    def forward(self, ids: Tensor) -> Tensor:
        self.length += ids.shape[1]
        mask = self.is_token[:, : self.length]
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        out = self.decoder(**inputs, **self.kept, use_cache=True)
        # Its name varies by release.
        self.kept = {name: x for name, x in out.items() if isinstance(x, transformers.Cache)}
        return out.last_hidden_state[:, -1]
