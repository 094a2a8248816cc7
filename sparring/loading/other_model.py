"""Other model families, such as Qwen3.5 and Gemma 4, through transformers' own classes.

They generate with sampler.py's loop, and so have none of the fast engine's speed in sampling.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from model import Adapted, Linear, recomputed


def with_lora(base: Any, name: str, rank: int, scale: float) -> Linear:
    """The lesson's projection, around the weights of an nn.Linear."""
    with torch.device("meta"):
        linear = Linear(base.in_features, {name: base.out_features}, rank, scale)
    linear.to(base.weight.dtype).to_empty(device=base.weight.device)
    linear.weight, linear.bias = base.weight, base.bias
    for own_name, parameter in linear.named_parameters():
        if own_name not in ("weight", "bias"):
            nn.init.zeros_(parameter)
    return linear


class OtherModel(Adapted):
    """A model of transformers' own, with a LoRA on each of the projections in `targets`."""

    def __init__(self, whole: Any, rank: int, alpha: float, targets: Collection[str]):
        text = whole.config.get_text_config()
        super().__init__(text.vocab_size, whole.device, whole.dtype, rank, alpha)
        self.whole = whole.requires_grad_(False).eval()
        self.decoder = whole.get_decoder()
        self.softcap = getattr(text, "final_logit_softcapping", None)
        for name in targets:
            linear = with_lora(whole.get_submodule(name), name, rank, alpha / rank)
            whole.set_submodule(name, linear)
            self.trained |= {key: block for key, block in linear.blocks() if "lora_" in key}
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
