"""What several test files need: a loaded model, a scripted sampler, and the slow obvious versions."""

import json
import random
import weakref
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decode import Sampling
from flags import Flags
from forms import BOX, MOVE
from grpo import Learner, set_loss_weights
from machinery.chat import Chat
from prefixes import pack
from reply import ChatRequest, Policy, Sample, Turn
from sampler import Completion, Sampler
from training.weights import load_model

CPU = torch.device("cpu")
chat_of = cache(Chat)


def loaded(folder, dtype=torch.float32, rank=4, noise=0.05, device=CPU):
    model = load_model(folder, device, dtype, rank, alpha=2 * rank)
    model.add_adapter("a", seed=1, noise=noise)
    model.add_adapter("b", seed=2, noise=noise)
    model.use("a")
    return model


def policy_for(folder, think=0, work=0, answer=4, guided=True, temperature=0.6, **options):
    model, chat = loaded(folder, **options), chat_of(folder)
    model.vocab = min(model.vocab, chat.vocab)
    return Policy(Sampler(model, 4, 400), chat, "a", Sampling(temperature), think, work, answer, guided)


def learner_for(policy, **flags):
    defaults = {"temperature": policy.sampling.temperature, "micro_batch_tokens": 4096, "warmup": 0.0}
    return Learner(policy.sampler.model, policy.adapter, Flags(**defaults | flags))


def question(text, seed=0, moves=()):
    return ChatRequest((("system", "Be brief."), ("user", text)), seed, MOVE if moves else BOX, moves)


def varied_turns(policy, count=9):
    """Turns of unequal length, with moves and without, some of them equal, with mixed advantages."""
    moves = [(), ("bet", "fold"), ("A", "B", "C")]
    asks = [question("x" * (1 + i % 4), i % 7, moves[i % 3]) for i in range(count)]
    turns, rng = policy.reply(asks + asks[:3]), random.Random(0)
    for index, turn in enumerate(turns):
        turn.advantage = rng.uniform(-2, 2) if index % 4 else 0.0
    set_loss_weights(turns)
    return turns


def long_turns(count):
    """Made-up turns of 256 samples each."""
    sequences = [random_ids(257, seed) for seed in range(count)]
    turns = [Turn((s[0],), s[1:], [Sample(i, s[i], -9.0) for i in range(1, 257)], advantage=1) for s in sequences]
    set_loss_weights(turns)
    return turns


def all_logits(model, ids):
    """[len(ids), vocab] for one sequence alone."""
    return model.logits(model.hidden(pack([ids], model.device)))


def random_ids(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(500) for _ in range(length)]


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


class Script:
    """Stands in for the sampler: each request gets the next of these texts, cut as the sampler would cut it."""

    def __init__(self, chat, *texts):
        self.chat, self.texts, self.requests = chat, list(texts), []

    def generate(self, writers, adapter, sampling):
        for writer in writers:
            try:
                request = next(writer)
                while True:
                    self.requests.append(request)
                    text = self.texts.pop(0)
                    ids = list(self.chat.encode(text) if isinstance(text, str) else text)[: request.budget]
                    ids = ids[: next((i + 1 for i, id_ in enumerate(ids) if id_ in request.stops), len(ids))]
                    assert len(ids) == request.budget or ids[-1] in request.stops
                    request = writer.send(Completion(ids, [-1.0] * len(ids)))
            except StopIteration:
                pass


def scripted(folder, *texts, think=0, work=0, answer=8, guided=True):
    chat = chat_of(folder)
    return Policy(Script(chat, *texts), chat, "a", Sampling(), think, work, answer, guided)


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside the block held at one time. Works on tensors with no data too."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self.known = weakref.WeakSet()

    def release(self, size):
        self.now -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.known.update(x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        result = function(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result
