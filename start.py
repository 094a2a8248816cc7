"""From flags to policies and their learners. Whatever can be refused is refused before weights are fetched."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

import memory
import ranks
from chat import Chat
from decode import Sampling
from errors import UserError
from flags import Flags
from grpo import Learner
from reply import Policy, forced_tokens
from rollout import prompt_room
from sampler import Sampler
from weights import load_adapter, load_model, locate, read_config


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {name}.")
    if name == "cpu":
        return torch.device(name)
    if not torch.cuda.is_available():
        raise UserError("this run is set up for a CUDA GPU, and PyTorch finds none. Use --preset cpu.")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"there is no GPU {index}, only {torch.cuda.device_count()}. Check --device or torchrun.")
    # Micro-batches come in every size; segments that can grow keep them from fragmenting the memory.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch.cuda.set_device(index)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours never repeat
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32, and float16 overflows in these models."""
    if name != "auto":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device, cap_gb: float) -> float:
    cap = cap_gb * memory.GIB or float("inf")
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), device)
        return min(free, cap)
    # Installed memory, not free memory: the plan, and so the run, should not change with what else is open.
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 * memory.GIB
    return min(0.8 * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), cap)


class Start:
    """First the tokenizer, so that a trainer can measure its prompts; then the model."""

    def __init__(self, flags: Flags):
        self.device = pick_device(flags.device)
        ranks.join(self.device)
        folder = locate(flags.model, weights=False)
        self.config, self.chat = read_config(folder), Chat(folder)
        if flags.think_tokens and not self.chat.can_think:
            ranks.say(f"{flags.model} has no thinking mode, so --think-tokens is not used.")
            flags = replace(flags, think_tokens=0)
        self.flags = flags
        self.reply_tokens = flags.think_tokens + flags.work_tokens + flags.answer_tokens + forced_tokens(self.chat)

    def context(self, prompt_tokens: int, source: str, turns: int = 1) -> int:
        """Room for one prompt and its reply; or, as far as the limit allows, for a chat of several `turns`."""
        needed, most = prompt_tokens + self.reply_tokens, self.config.max_positions
        limit = min(self.flags.context_tokens or most, most)
        if needed > limit:
            fix = "Raise --context-tokens" if needed <= most else "Shorten it"
            raise UserError(
                f"{source} takes up to {prompt_tokens} tokens and its reply {self.reply_tokens}, past the context "
                f"limit of {limit}. {fix}, or lower --think-tokens and --work-tokens."
            )
        return limit if self.flags.context_tokens else min(turns * needed, limit)

    def policies(self, adapters: Mapping[str, float], context: int, replies: int) -> list[Policy]:
        """`adapters` maps each name to the noise that it starts with; a step has up to `replies` in flight."""
        flags, device = self.flags, self.device
        dtype, free = pick_dtype(flags.dtype, device), min(ranks.gather(free_memory(device, flags.memory_gb)))
        sizes = memory.measure(self.config, dtype, flags, len(adapters), context)
        slots, tokens = memory.plan(sizes, flags, free, context, -(-replies // ranks.count()), device.type)
        ranks.say(f"{flags.model} on {device.type} in {str(dtype).removeprefix('torch.')}")
        ranks.say(memory.describe(sizes, free, slots, context, tokens))

        model = load_model(locate(flags.model), device, dtype, flags.lora_rank, flags.lora_alpha)
        model.vocab = min(model.vocab, self.chat.vocab)
        for index, (name, noise) in enumerate(adapters.items()):
            model.add_adapter(name, flags.seed * len(adapters) + index, noise)
            if flags.init_from and not (flags.resume and Path(flags.out, "checkpoint.safetensors").exists()):
                load_adapter(model, name, adapter_folder(Path(flags.init_from), name))
        sampler = Sampler(model, slots, context, tokens, flags.graphs)
        way = (Sampling(flags.temperature), flags.think_tokens, flags.work_tokens, flags.answer_tokens)
        return [Policy(sampler, self.chat, name, *way, guided=flags.decoding == "guided") for name in adapters]

    def game_policy(self, names: Sequence[str], growing_chat: bool, replies: int) -> Policy:
        tokens, turns = prompt_room(names, self.chat, self.flags.decoding == "guided", self.flags.think_tokens > 0)
        context = self.context(tokens, "a game's prompt", turns if growing_chat else 1)
        return replace(self.policies({"policy": 0.0}, context, replies)[0], growing_chat=growing_chat)

    def learner(self, policy: Policy) -> Learner:
        planned = replace(self.flags, micro_batch_tokens=policy.sampler.batch_tokens)
        return Learner(policy.sampler.model, policy.adapter, planned)


def adapter_folder(source: Path, name: str) -> Path:
    """A run's adapter of this name, or else its first; `source` may also be an adapter itself."""
    candidates = [source / "adapters" / name, *sorted(source.glob("adapters/*"))]
    return next((folder for folder in candidates if folder.is_dir()), source)
