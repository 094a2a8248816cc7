"""From flags to policies. Whatever can be refused is refused before weights are fetched."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from decode import Sampling
from flags import Flags
from games import GAMES
from machinery import memory, ranks
from machinery.chat import Chat
from machinery.errors import UserError
from machinery.folder import read_json
from machinery.hardware import free_memory, pick_dtype
from machinery.weights import FAMILIES, load_adapter, load_model, locate, read_config
from reply import Policy, reply_room
from rollout import ask_for_move
from sampler import Sampler, Scribe
from training.version1 import Version1Policy


class Start:
    """A base model as far as its small files tell, so that a trainer can measure its prompts before it is loaded."""

    def __init__(self, flags: Flags):
        self.flags, self.device = flags, ranks.join(flags.device)
        self.dtype, self.folder = pick_dtype(flags.dtype, self.device), locate(flags.model, weights=False)
        self.native = read_json(self.folder / "config.json").get("model_type") in FAMILIES
        if self.native:
            self.config = read_config(self.folder)
        else:
            from extras import families

            self.config = families.read_config(self.folder, flags)
        self.chat = Chat(self.folder)
        can_think = self.chat.knows_thoughts if flags.rules_version == 1 else self.chat.can_think
        self.thinks = flags.think_tokens > 0 and can_think
        self.budgets = (flags.think_tokens * self.thinks, flags.work_tokens, flags.answer_tokens)
        self.reply_tokens = reply_room(self.chat, *self.budgets)

    def parameters(self) -> int:
        """About how many the model has: those of its projections and its embedding."""
        c = self.config
        attention = 2 * (c.heads + c.kv_heads) * c.head_dim
        return c.hidden * (c.vocab + c.layers * (attention + 3 * c.mlp))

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

    def sizes(self, learners: int, context: int) -> memory.Sizes:
        if self.native:
            return memory.measure(self.config, self.dtype, self.flags, learners, context)
        from extras import families

        return families.measure(self.folder, self.config, self.dtype, self.flags, learners, context)

    def load(self, slots: int, context: int, tokens: int) -> Scribe:
        flags, folder = self.flags, locate(self.flags.model)
        if flags.think_tokens and not self.thinks:
            ranks.say(f"{flags.model} has no thinking mode, so --think-tokens is not used.")
        if not self.native:
            from extras import families

            ranks.say(f"{flags.model} runs through transformers' own classes, which is slower than Qwen3 or Llama.")
            other = families.load_model(folder, self.device, self.dtype, flags.lora_rank, flags.lora_alpha)
            other.source, other.vocab = flags.model, min(other.vocab, self.chat.vocab)
            return families.PlainSampler(other, slots, context, tokens)
        model = load_model(folder, self.device, self.dtype, flags.lora_rank, flags.lora_alpha)
        model.source, model.vocab = flags.model, min(model.vocab, self.chat.vocab)
        return Sampler(model, slots, context, tokens, flags.graphs, flags.compile)


def load_policies(
    adapters: Mapping[str, Start], context: int, replies: int, noise: Mapping[str, float] = {}
) -> list[Policy]:
    """A policy for each named adapter, on its base. A step has up to `replies` in flight."""
    bases = Counter(adapters.values())
    first = next(iter(bases))
    flags, device = first.flags, first.device
    free = min(ranks.gather(free_memory(device, flags.memory_gb)))
    sizes = memory.together([start.sizes(learners, context) for start, learners in bases.items()])
    slots, tokens = memory.plan(sizes, flags, free, context, -(-replies // ranks.count()), device.type)
    ranks.say(f"{' and '.join(start.flags.model for start in bases)} on {device.type} in {str(first.dtype)[6:]}")
    ranks.say(memory.describe(sizes, free, slots, context, tokens))

    samplers, policies = {start: start.load(slots, context, tokens) for start in bases}, []
    resumed = flags.resume and any(Path(flags.out).glob("checkpoint*.safetensors"))  # its source may be long gone
    for index, (name, start) in enumerate(adapters.items()):
        sampler, sampling = samplers[start], Sampling(flags.temperature)
        sampler.model.add_adapter(name, flags.seed * len(adapters) + index, noise.get(name, 0.0))
        if flags.init_from and not resumed:
            load_adapter(sampler.model, name, adapter_folder(Path(flags.init_from), name))
        kind = Version1Policy if flags.rules_version == 1 else Policy
        policies.append(kind(sampler, start.chat, name, sampling, *start.budgets, guided=flags.decoding == "guided"))
    return policies


def prompt_room(names: Sequence[str], chat: Chat, guided: bool, think: bool, view: str = "compact") -> tuple[int, int]:
    """From random play: the tokens that a prompt may take, and the turns that a seat may get. Checks move labels."""
    rng, positions = random.Random(0), set()
    for game in (GAMES[name].new(rng) for name in names for _ in range(100)):
        while game.moves():
            positions.add(game)
            game = game.after(rng.choice(game.moves()))
    for move in {move for game in positions for move in game.moves() if guided}:
        chat.label(move)  # refuses a move that is not one token
    longest = max(len(chat.prompt(ask_for_move(game, view=view).messages, think)) for game in positions)
    return longest + longest // 8, max(len(game.history) for game in positions) // 2 + 1  # it may miss the very longest


def load_player(
    start: Start, games: Sequence[str], growing_chat: bool, replies: int, name: str = "policy", view: str = "compact"
) -> Policy:
    tokens, turns = prompt_room(games, start.chat, start.flags.decoding == "guided", start.thinks, view)
    context = start.context(tokens, "a game's prompt", turns if growing_chat else 1)
    return replace(load_policies({name: start}, context, replies)[0], growing_chat=growing_chat, view=view)


def adapter_folder(source: Path, name: str) -> Path:
    """A run's adapter of this name, or else its first; `source` may also be an adapter itself."""
    candidates = [source / "adapters" / name, *sorted(source.glob("adapters/*"))]
    return next((folder for folder in candidates if folder.is_dir()), source)
