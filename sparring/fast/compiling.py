"""torch.compile, for the lesson's own layer, the scoring head and the draw.

Much of a pass is norms, RoPE, sums and the MLP's gate: many kernels that each do very little. The
compiler fuses them. It is given the two halves of model.Layer, so it compiles what you wrote there,
and all layers share the result. A function is compiled once for each way in which it is run: to
sample, to score with no gradient, and to learn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model import Config, Model
from sparring.fast.decode import weights_in
from sparring.system import ranks
from sparring.system.errors import first_line

HALVES = ("before_attention", "after_attention")
LEAST_WEIGHTS = 2e7  # a smaller model's whole run takes about as long as compiling it
# Past this, torch stops compiling a function. Two rivals in two precisions pass its own limit of 8.
MOST_VARIANTS = 64


def worth_compiling(config: Config) -> bool:
    return weights_in(config) > LEAST_WEIGHTS


class Compiled:
    """A function that is compiled for any number of tokens, and for fixed widths.

    Each of its tensors has the tokens first. If the widths could vary too, it would be slower.
    """

    def __init__(self, function: Callable[..., Any], **options: Any):
        self.plain = function
        self.compiled: Callable[..., Any] = torch.compile(function, options=options)
        self.has_failed = False

    def __call__(self, *arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor) and x.dim()]
        if len(tensors[0]) == 1:  # for one token it would be compiled again
            return self.plain(*arguments)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # A layer that is recomputed going backward runs in another thread, with its own setting.
        torch._dynamo.config.recompile_limit = MOST_VARIANTS
        if not self.has_failed:
            work = "the update" if torch.is_grad_enabled() else "sampling"
            ranks.say_once(f"Compiling for {work}, which can take a minute. --no-compile skips it.")
            try:
                return self.compiled(*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                give_up(first_line(error))
                self.has_failed = True
        # What was compiled before stays in use, as a layer must be recomputed just as it first ran.
        with torch.compiler.set_stance("eager_on_recompile"):
            return self.compiled(*arguments)


def give_up(reason: str) -> None:
    ranks.say_once(f"warning: torch.compile: {reason}. Going on more slowly, as with --no-compile.")


def compile_layers(model: Model) -> None:
    kind = type(model.layers[0])
    for name in HALVES:
        if hasattr(kind, name):  # a fork may have cut its layer in another way
            # Its patterns may take a product apart, and so round an adapter away.
            half = Compiled(getattr(kind, name), pattern_matcher=False)
            for layer in model.layers:
                vars(layer)[name] = partial(half, layer)
