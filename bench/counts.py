"""What would a GPU wait for? Counts from the real scheduler in a default MARSHAL step.

The plan is that of Qwen3-0.6B on a 24 GB card. Nothing is computed, so this needs no GPU.
Its tokens are random, and so nothing is guessed: estimate.py has real ones.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import workload
from bench.lengths import ToLength, drawn_lengths, plan_for
from grpo import by_prompt_and_length
from model import Config, Model
from reply import reply_room
from rollout import Episode, play
from sampler import Sampling
from sparring.fast.decode import PagedCache, blocks_for
from sparring.fast.flash import ragged_attention
from sparring.fast.fuse import lean_view
from sparring.fast.graphs import GraphedStep
from sparring.fast.scheduler import FastSampler
from sparring.loading.rooms import game_room
from sparring.loading.weights import locate
from sparring.run.command_line import Parser
from sparring.run.presets import preset_for
from sparring.system.chat import Chat
from sparring.system.errors import one_line_errors
from train_marshal import MarshalFlags


class Kernels(TorchDispatchMode):
    """Counts the operations that write memory."""

    launched = 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (op.is_view or "unsafe_view" in str(op) or "empty" in str(op)):
            self.launched += 1
        return op(*args, **kwargs or {})


def small_model(layers: int, vocab: int) -> Model:
    config = Config(vocab, 8, 8, layers, 2, 1, 4, 2**15, 1e6, qk_norm=True)
    return Model(config, torch.device("cpu"), torch.bfloat16, rank=2, alpha=4)


def kernels_in_a_step(layers: int) -> int:
    cache = PagedCache(lean_view(small_model(layers, 9)), 4, 128)
    cache.attention = partial(ragged_attention, cache)
    cache.layers = [(keys, values) for keys, values in cache.cache.bfloat16()]  # as on CUDA

    def norm(x: torch.Tensor, *_: object) -> torch.Tensor:
        return x.contiguous() * 1  # on CUDA it is one kernel, after a copy if it needs one

    def flash(q: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, torch.Tensor]:
        return q.clone(), log_totals

    log_totals, kernels = torch.zeros(16), Kernels()
    on_cpu = patch.object(torch.ops.aten, "_flash_attention_forward", flash)
    with torch.no_grad(), patch("torch.nn.functional.rms_norm", norm), on_cpu, kernels:
        cache.step(4, 128, Sampling())
    return kernels.launched


def marshal_step(chat: Chat, seed: int) -> dict[str, float]:
    flags = MarshalFlags(**preset_for("marshal", "gpu"))
    rng = random.Random(seed)
    names = flags.games.split(",")
    counts = Counter[str]()
    spec: Any = SimpleNamespace(chat=chat, flags=flags, thinks=False)
    context = game_room(spec, names, "full")[0] + reply_room(chat, flags.work_tokens, 32)
    plan = plan_for("qwen3-0.6b", flags, 1, context, flags.episodes * len(names))
    model = small_model(1, chat.vocab)
    model.add_adapter("policy")
    sampler: Any = FastSampler(
        model, plan.slots, context, plan.tokens, cache_tokens=plan.cache_tokens
    )
    cache = sampler.kv_cache
    graphs = GraphedStep(sampler.kv_cache, lambda step: step)
    cache.is_ragged, sampler.burst, sampler.speculates = True, 16, False

    def step(rows: int, span: int, _: Sampling) -> None:
        length = cache.length[:rows]
        more_rows, longer = graphs.rounded_up(rows, span)
        counts.update(decode_steps=1, launched=blocks_for(more_rows * longer))
        counts.update(filled=sum(map(blocks_for, length[:, 0].tolist())))
        drawn = torch.randint(1000, 2000, (rows, 1))
        given = cache.ids[:rows].gather(1, length)
        cache.ids[:rows].scatter_(1, length, torch.where(length < cache.given[:rows], given, drawn))
        length += length < cache.limit[:rows]

    sampler.step = step
    cache.prefill = lambda *_: counts.update(prefill_passes=1)
    budgets = (0, flags.work_tokens, 32)
    lengths = drawn_lengths(rng)
    policy = ToLength(sampler, chat, "policy", Sampling(), *budgets, view="full", lengths=lengths)
    episodes = [Episode.new(name, rng) for _ in range(flags.episodes) for name in names]
    turns = [turn for episode in play(episodes, policy) for turn in episode.turns]
    for first in range(flags.updates):
        in_order = sorted(turns[first :: flags.updates], key=by_prompt_and_length)
        contexts = [turn.context for turn in in_order]
        counts.update(micro_batches=len(sampler.micro_batches(contexts)))
    empty = 1 - counts.pop("filled") / counts.pop("launched")
    return {**asdict(plan), "turns": len(turns), **counts, "empty_blocks": empty}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a hub id or a folder")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    counts = marshal_step(Chat(locate(args.tokenizer, weights=False)), args.seed)
    counts["kernels_a_layer"] = kernels_in_a_step(2) - kernels_in_a_step(1)
    workload.report(counts, as_json=False)


if __name__ == "__main__":
    with one_line_errors():
        main()
