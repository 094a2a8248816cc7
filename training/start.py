"""From flags to policies. Whatever can be refused is refused before weights are fetched."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from decode import Sampling
from engine.cpu import speed_up, worth_speeding_up
from engine.families import PlainSampler
from engine.requests import Request, Sample
from flags import AnyFlags, BySize, Flags
from forms import FORMS
from games import GAMES
from grpo import token_logprobs
from machinery import ranks
from machinery.chat import Chat
from machinery.compat import keep_keywords
from machinery.errors import UserError
from machinery.files import read_json
from machinery.hardware import GIB, free_memory, pick_dtype
from model import Model
from problems import Problem
from reply import Policy, Turn, reply_room
from rival import draft_room, prompt
from rollout import move_request
from sampler import BaseSampler, Sampler
from training import families, memory
from training.adapter_files import (
    CONFIG,
    WEIGHTS,
    load_adapter,
    module_of,
    read_tensors,
    refuse_other_base,
)
from training.evals.poker import POKERS
from training.folder import read_run, whole_models
from training.lab_model import GAMES_MODEL
from training.version1 import Version1Policy
from training.weights import FAMILIES, fingerprint_of, load_model, locate, read_config

LARGE = 3e9  # parameters
ALWAYS_MEASURED = 512  # the longest problems, which are tokenised in any case
SPARE = 512  # the tokens by which a context may be too long, to spare tokenising the rest


def recorded_bases(flags: Flags) -> dict[str, dict[str, Any]]:
    """For each adapter of the run that is resumed, the model that it began on."""
    return read_run(Path(flags.out)).get("bases", {}) if flags.resume else {}


def pinned_revision(flags: Flags) -> str | None:
    """A hub id's files can change, so an adapter's base is the revision that it was trained on."""
    pins = [(base["model"], base["revision"]) for base in recorded_bases(flags).values()]
    for pattern in (CONFIG, f"adapters/*/{CONFIG}") if flags.init_from else ():
        for lora in map(read_json, Path(flags.init_from).glob(pattern)):
            pins.append((lora.get("base_model_name_or_path"), lora.get("revision")))
    return next((revision for model, revision in pins if model == flags.model), None)


class ModelSpec:
    """A base model as its small files describe it, so that prompts are measured before it loads."""

    def __init__(self, flags: Flags):
        self.flags = flags
        self.device = ranks.join(flags.device)
        self.dtype = pick_dtype(flags.dtype, self.device)
        self.folder = locate(flags.model, False, pinned_revision(flags))
        self.revision = None if Path(flags.model).expanduser().is_dir() else self.folder.name
        self.native = read_json(self.folder / "config.json").get("model_type") in FAMILIES
        if self.native:
            self.config = read_config(self.folder)
        else:
            self.config = families.read_config(self.folder, flags)
        self.chat = Chat(self.folder)
        can_think = self.chat.knows_thoughts if flags.rules_version == 1 else self.chat.can_think
        self.thinks = flags.think_tokens > 0 and can_think
        self.refuse_other_prompts()
        think_tokens = flags.think_tokens if self.thinks else 0
        self.budgets = (think_tokens, flags.work_tokens, flags.answer_tokens)
        self.reply_tokens = reply_room(self.chat, *self.budgets)

    def refuse_other_prompts(self) -> None:
        """What would give the model another prompt than its makers meant."""
        flags, chat = self.flags, self.chat
        is_stored = flags.resume or bool(
            flags.init_from and not flags.out
        )  # such a run keeps its own flags
        wants_thought = chat.must_think or (flags.think_tokens and chat.offers_thought)
        if wants_thought and not chat.knows_thoughts and not is_stored:
            raise UserError(
                f"{flags.model} ends a thought with a tag that is unknown, or is several tokens. "
                "Pick a model whose </think> is one token."
            )
        if chat.must_think and not flags.think_tokens and not is_stored:
            raise UserError(f"{flags.model} can only think. Give it --think-tokens, such as 4096.")
        used = [*chat.prompt((("user", "?"),), self.thinks), *chat.end_ids]
        used += [chat.controls[chat.close_thought]] if self.thinks else []
        if max(*used, chat.whole.get_vocab_size(with_added_tokens=False) - 1) >= self.config.vocab:
            raise UserError(
                f"the tokenizer of {flags.model} has tokens that its embedding, of "
                f"{self.config.vocab}, lacks. Use the tokenizer that it was trained with."
            )

    def parameters(self) -> int:
        """About how many the model has: those of its projections and its embedding."""
        c = self.config
        attention = 2 * (c.heads + c.kv_heads) * c.head_dim
        return c.hidden * (c.vocab + c.layers * (attention + 3 * c.mlp))

    def context(self, prompt_tokens: int, source: str, turns: int = 1) -> int:
        """Room for a prompt and its reply; or, as far as the limit allows, for several `turns`."""
        needed, most = prompt_tokens + self.reply_tokens, self.config.max_positions
        limit = min(self.flags.context_tokens or most, most)
        if needed > limit:
            fix = "Raise --context-tokens" if needed <= most else "Shorten it"
            why = "" if self.native or needed <= most else ", up to which its RoPE stays the same"
            raise UserError(
                f"{source} takes up to {prompt_tokens} tokens and its reply {self.reply_tokens}, "
                f"past the context limit of {limit}{why}. {fix}, or lower --think-tokens and "
                "--work-tokens."
            )
        return limit if self.flags.context_tokens else min(turns * needed, limit)

    def sizes(self, learners: int, context: int, recompute: bool = True) -> memory.Sizes:
        flags = self.flags if recompute else replace(self.flags, checkpointing=False)
        if self.native:
            return memory.measure(self.config, self.dtype, flags, learners, context)
        return families.measure(self.folder, self.config, self.dtype, flags, learners, context)

    def load(
        self,
        slots: int,
        context: int,
        tokens: int,
        cache_tokens: int = 0,
        pair: tuple[str, ...] = (),
    ) -> BaseSampler:
        """Fetch and load the weights, and put a sampler around them."""
        flags, folder = self.flags, locate(self.flags.model, True, self.revision)
        how = (folder, self.device, self.dtype, flags.lora_rank, flags.lora_alpha)
        if flags.think_tokens and not self.thinks:
            ranks.say(f"{flags.model} has no thinking mode, so --think-tokens is not used.")
        model = load_model(*how) if self.native else families.load_model(*how, trained_in(flags))
        model.source, model.revision = flags.model, self.revision
        model.fingerprint = fingerprint_of(folder)
        model.vocab = min(model.vocab, self.chat.vocab)
        if not isinstance(model, Model):
            slower = "which is slower than Qwen3 or Llama"
            ranks.say(f"{flags.model} runs through transformers' own classes, {slower}.")
            return refuse_disagreement(PlainSampler(model, slots, context, tokens))
        if worth_speeding_up(model, model.device):
            speed_up(model)
        return Sampler(
            model, slots, context, tokens, flags.graphs, flags.compile, cache_tokens, pair
        )

    def policy(self, sampler: BaseSampler, adapter: str, **others: Any) -> Policy:
        """One that replies as the flags say."""
        kind = Version1Policy if self.flags.rules_version == 1 else Policy
        sampling, guided = Sampling(self.flags.temperature), self.flags.decoding == "guided"
        return kind(sampler, self.chat, adapter, sampling, *self.budgets, guided=guided, **others)


def trained_in(flags: Flags) -> set[str]:
    """The projections that the adapters to be loaded have."""
    source, modules = flags.out if flags.resume else flags.init_from, set[str]()
    patterns = (WEIGHTS, f"adapters/*/{WEIGHTS}") if source else ()
    for file in (file for pattern in patterns for file in Path(source).glob(pattern)):
        with suppress(UserError):  # a damaged one is dealt with where it is loaded
            modules.update(map(module_of, read_tensors(file)[0]))
    return modules


def refuse_disagreement(sampler: BaseSampler) -> BaseSampler:
    """Training is right only if a cached, padded pass gives the log-probs that a plain one does."""
    model, prompts = sampler.model, [list(range(20, 20 + length)) for length in (3, 12)]
    model.add_adapter("trial")
    completions = sampler.complete([Request(ids, 4) for ids in prompts], "trial", Sampling())
    del model.adapters["trial"]
    turns = []
    for ids, new in zip(prompts, completions, strict=True):
        samples = map(Sample, count(len(ids)), new.ids, new.logprobs)
        turns.append(Turn(tuple(ids), new.ids, list(samples)))
    with torch.no_grad():
        scored = token_logprobs(model, turns, 1.0)[:, 0].cpu()
    gap = (scored - torch.tensor([s.logprob for turn in turns for s in turn.samples])).abs().mean()
    if not gap < (2e-3 if model.dtype == torch.float32 else 0.3):
        raise UserError(
            f"with its cache, {model.source} gives other log-probs than without, by {gap:.2g}. Try "
            "--dtype float32, or pick another --model."
        )
    return sampler


def load_policies(
    adapters: Mapping[str, ModelSpec],
    context: int,
    replies: int,
    noise: Mapping[str, float] = {},
    latents: int = 0,
) -> list[Policy]:
    """A policy for each named adapter, on its base.

    A step has up to `replies` in flight, and keeps up to `latents` for latent exchange.
    """
    learners_on = Counter(adapters.values())
    first = next(iter(learners_on))
    flags, device = first.flags, first.device

    free = min(ranks.all_gather(free_memory(device, flags.memory_gb)))
    if latents:
        free -= room_for_latents(first, latents)
    own_replies = math.ceil(replies / ranks.count())
    plan, sizes, recompute = plan_memory(learners_on, free, context, own_replies)
    models = " and ".join(spec.flags.model for spec in learners_on)
    ranks.say(f"{models} on {device.type} in {str(first.dtype).removeprefix('torch.')}")
    ranks.say(memory.describe(sizes, free, plan.slots, context, plan.tokens, plan.cache_tokens))

    # Two LoRAs on one base share a batch.
    is_pair = len(adapters) == 2 and len(learners_on) == 1 and flags.lora_rank > 0
    how = (plan.slots, context, plan.tokens, plan.cache_tokens, tuple(adapters) if is_pair else ())
    samplers = {spec: spec.load(*how) for spec in learners_on}
    for sampler in samplers.values():
        sampler.recompute = recompute
    # A checkpoint has the adapters, and the run that they first came from may be long gone.
    resumed = flags.resume and any(Path(flags.out).glob("checkpoint*.safetensors"))
    policies = []
    for index, (name, spec) in enumerate(adapters.items()):
        sampler = samplers[spec]
        began_on = recorded_bases(flags).get(name, {}).get("fingerprint")
        if Path(spec.flags.model).name != GAMES_MODEL:  # that one is made anew if it has gone
            refuse_other_base(began_on, sampler.model.fingerprint, spec.flags.model, flags.out)
        sampler.model.add_adapter(name, flags.seed * len(adapters) + index, noise.get(name, 0.0))
        source = Path(flags.init_from)
        if flags.init_from and not resumed and not whole_models(source):  # those are the bases
            folder = adapter_folder(source, name)
            # A rival that has no adapter of its own there starts near the other's, by its noise.
            is_borrowed = folder.name != name or folder == source
            load_adapter(sampler.model, name, folder, keep_noise=is_borrowed)
        policies.append(spec.policy(sampler, name))
    return policies


def plan_memory(
    learners_on: Mapping[ModelSpec, int], free: float, context: int, replies: int
) -> tuple[memory.Plan, memory.Sizes, bool]:
    """The plan, the sizes behind it, and whether the update must recompute layers to fit."""
    first = next(iter(learners_on))
    needs = (first.flags, free, context, replies, first.device.type)

    def sizes(recompute: bool) -> memory.Sizes:
        return memory.together([s.sizes(n, context, recompute) for s, n in learners_on.items()])

    if not all(spec.native for spec in learners_on):
        return memory.Plan(*memory.plan(sizes(True), *needs), cache_tokens=0), sizes(True), True
    with suppress(UserError):  # recomputing is a third of the update, so first try without
        plan = memory.paged_plan(sizes(False), *needs)
        if memory.has_enough_cache(plan, context, first.flags.slots or replies):
            return plan, sizes(False), False
    return memory.paged_plan(sizes(True), *needs), sizes(True), True


def room_for_latents(spec: ModelSpec, count: int) -> int:
    """Latents are kept in the host's memory. Returns the bytes that they take from the device's."""
    if not spec.native:
        raise UserError(
            f"latent exchange needs Qwen3, Qwen2 or Llama, which {spec.flags.model} is not. Use "
            "--exchange text, or another --model."
        )
    if ranks.count() > 1:
        raise UserError(
            "latents are too large to send to every GPU. Run on one, or use --exchange text."
        )
    size = count * memory.cache_bytes(spec.config, spec.dtype)
    free = free_memory(torch.device("cpu"), 0)
    if size > memory.HEADROOM * free:
        raise UserError(
            f"a step's latents take up to {size / GIB:.1f} GiB of the host's memory, and "
            f"{free / GIB:.1f} GiB is free. Lower --work-tokens or --problems."
        )
    if size > GIB / 10:
        ranks.say(f"Latents take up to {size / GIB:.1f} GiB of the host's memory.")
    return size if spec.device.type == "cpu" else 0


def adapter_folder(source: Path, name: str) -> Path:
    """A run's adapter of this name, or else its first. `source` may also be an adapter itself."""
    candidates = [source / "adapters" / name, *sorted(source.glob("adapters/*"))]
    return next((folder for folder in candidates if folder.is_dir()), source)


def prompt_room(
    names: Sequence[str],
    chat: Chat,
    guided: bool,
    think: bool,
    view: str = "compact",
    answer_tokens: int = 32,
) -> tuple[int, int]:
    """From random play: the tokens that a prompt may take, and the turns that a seat may get."""
    rng, most_tokens, most_turns = random.Random(0), 0, 0
    for kind in (GAMES[name] for name in names for _ in range(100)):
        game, seats, free_texts = kind.new(rng), Counter[int](), 0
        while moves := tuple(game.moves()):
            if guided and kind in POKERS:
                chat.labels(moves)  # their exploitability is read from one token's probabilities
            tokens = len(chat.prompt(move_request(game, view=view).messages, think))
            tokens += tokens // 8  # random play may miss the very longest
            tokens += max(map(len, chat.spellings(moves).values())) - 1
            # Free text can be longer than the game's examples, and longer still once read back.
            most_tokens = max(most_tokens, tokens + 3 * answer_tokens * free_texts)
            seats[game.seat] += 1
            free_texts += game.free_text
            game = game.after(rng.choice(moves))
        most_turns = max(most_turns, *seats.values())
    return most_tokens, most_turns


def load_player(
    spec: ModelSpec,
    games: Sequence[str],
    growing_chat: bool,
    replies: int,
    name: str = "policy",
    view: str = "compact",
) -> Policy:
    """A policy with room for these games."""
    guided = spec.flags.decoding == "guided"
    tokens, turns = prompt_room(
        games, spec.chat, guided, spec.thinks, view, spec.flags.answer_tokens
    )
    context = spec.context(tokens, "a game's prompt", turns if growing_chat else 1)
    [policy] = load_policies({name: spec}, context, replies)
    return replace(policy, growing_chat=growing_chat, view=view)


def solver_context(spec: ModelSpec, problems: Sequence[Problem]) -> int:
    """Room for any of these problems, a draft and a reply.

    A token is at least a byte. So of many problems, only the longest need to be tokenised.
    """

    def size(problem: Problem) -> int:
        return len(f"{problem.system_prompt}{problem.request}{problem.question}".encode())

    draft, longest, question = draft_room(spec.flags.work_tokens), 0, ""
    template = len(spec.chat.prompt(prompt(Problem("", ""), ""), spec.thinks))
    template += max(len(form.request) for form in FORMS)
    limit = min(spec.flags.context_tokens or math.inf, spec.config.max_positions)
    for index, problem in enumerate(sorted(problems, key=size, reverse=True)):
        at_most = template + size(problem)
        is_near_enough = at_most <= min(longest + SPARE, limit - draft - spec.reply_tokens)
        if index >= ALWAYS_MEASURED and is_near_enough:
            longest = max(longest, at_most)
            break
        tokens = len(spec.chat.prompt(prompt(problem, ""), spec.thinks))
        longest, question = max((longest, question), (tokens, problem.question))
        spec.context(longest + draft, f"with a draft, the problem {question[:40]!r}")
    return spec.context(longest + draft, "a problem")


def load_solvers(
    flags: Flags,
    models: Mapping[str, str],
    problems: Sequence[Problem],
    replies: int,
    noise: Mapping[str, float],
    latents: int = 0,
) -> list[Policy]:
    """A policy for each adapter, on its model, with room for any of these problems and a draft."""
    specs = {
        model: ModelSpec(replace(flags, model=model)) for model in dict.fromkeys(models.values())
    }
    context = max(solver_context(spec, problems) for spec in specs.values())
    adapters = {adapter: specs[model] for adapter, model in models.items()}
    return load_policies(adapters, context, replies, noise, latents)


def fitted_to_model(flags: AnyFlags) -> AnyFlags:
    """The band of DeepMath and the budget that suit the model's size, where a preset left them."""
    is_band, budget = getattr(flags, "data", "") == "deepmath", flags.work_tokens
    if not is_band and not isinstance(budget, BySize):
        return flags
    models = {flags.model, getattr(flags, "rival_model", "")} - {"", "lab"}
    sizes = [ModelSpec(replace(flags, model=model)).parameters() for model in models]
    is_large = max(sizes, default=0) >= LARGE
    changes: dict[str, Any] = {}
    if is_band:
        changes["data"] = "deepmath-medium" if is_large else "deepmath-easy"
    if isinstance(budget, BySize):
        changes["work_tokens"] = budget.large if is_large else int(budget)
    return replace(flags, **changes)


# Names from the first release.
Start = ModelSpec
keep_keywords(load_player, start="spec")
