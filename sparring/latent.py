"""Latent exchange: the challenger is handed the drafter's keys and values, in place of its text.

The challenger's prompt is laid out as for text. Then each token of the draft is swapped for a
*latent*: a position whose key and value, in every layer, are those that the drafter had there.

    the drafter       problem  3  +  4  =  7           at positions p
                               |  |  |  |
    the challenger    draft:   k,v  . . .  ?  problem  at positions p′

    k′ = RoPE(k, p′ − p)     keys are stored rotated, so they are turned on by the difference
    v′ = v

What `withhold` hides stays a "?". But a latent has attended to all that came before it, so it can
hold more than its token, the answer included. evaluation/exchange.py has the controls for that.

Latents are constants: no gradient reaches the drafter through them. They stay in the challenger's
Turn, so the update reads the very tensors that the sampler read, whatever the drafter has since
become. Agon proposes this step, and does not take it.
"""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import torch
from torch import Tensor

from model import Model, rotate
from problems import Problem
from reply import ChatRequest, Policy, Turn
from rival import Duel
from sampler import Ids
from sparring.fast.cache_memory import release_caches
from sparring.fast.prefixes import Latent, attend_in_rows, common_prefix_length, pack
from sparring.system.chat import Chat

Places = dict[int, int]  # a position in the challenger's prompt -> the same token's in the draft
AT_ONCE = 64  # test problems whose latents are in memory at one time


def places_of(draft: Turn, prompt: Ids, bare_prompt: Ids, chat: Chat) -> Places:
    """Find the draft's rationale in a prompt. `bare_prompt` is that prompt with an empty draft."""
    start = common_prefix_length(prompt, bare_prompt)
    end = len(prompt) - common_prefix_length(prompt[start:][::-1], bare_prompt[start:][::-1])
    first = len(draft.prompt) + draft.rationale_span.start

    # The text was tokenised again, so a token at an edge may have lost or gained its space.
    written = [chat.decode([draft.reply[index]]).strip() for index in draft.rationale_span]
    shown = [chat.decode([token]).strip() for token in prompt[start:end]]
    places = {}
    for match in SequenceMatcher(None, shown, written, autojunk=False).get_matching_blocks():
        for offset in range(match.size):
            places[start + match.a + offset] = first + match.b + offset
    return places


@torch.no_grad()
def keys_and_values(model: Model, sequences: Sequence[Ids], places: Sequence[Places]) -> Tensor:
    """[all places, layers, 2, kv_heads, head_dim], with the keys turned to their new positions.

    They are kept in the host's memory: a batch of them is as large as a GPU's whole KV cache.
    """
    release_caches()  # the plan has no room for this pass beside a cache
    tree = pack(sequences, model.device)
    nodes = []
    shifts = []
    for row, own_places in zip(tree.host_rows.tolist(), places, strict=True):
        nodes += [row[old] for old in own_places.values()]
        shifts += [new - old for new, old in own_places.items()]
    picked, shift = torch.tensor([nodes, shifts], dtype=torch.long, device=model.device)
    cos, sin = model.angles(shift)
    layers = []

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layers.append(torch.stack([rotate(k[picked], cos, sin), v[picked]], dim=1).cpu())
        return attend_in_rows(tree, q, k, v)

    model(tree.tokens, tree.positions, attend)
    return torch.stack(layers, dim=1)


def swap_in(
    model: Model, drafts: Sequence[Turn], prompts: Sequence[Ids], places: Sequence[Places]
) -> list[Ids]:
    """Each prompt, with a latent from `model` at each of its places."""
    sequences = [(*draft.prompt, *draft.reply) for draft in drafts]
    latents = map(Latent, keys_and_values(model, sequences, places))
    swapped = []
    for prompt, own_places in zip(prompts, places, strict=True):
        ids = list(prompt)
        for position in own_places:
            ids[position] = next(latents)
        swapped.append(tuple(ids))
    return swapped


def hand_over(policy: Policy, draft: Turn, problem: Problem, request: ChatRequest) -> ChatRequest:
    """A challenger's request, with latents for the draft's text. Call it before any update."""
    model = policy.sampler.model
    assert isinstance(model, Model)  # other families are refused at start-up
    model.use(draft.adapter)
    with_text, bare = policy.prompt(request), policy.prompt(Duel(problem, 0).request(shown=""))
    [ids] = swap_in(model, [draft], [with_text], [places_of(draft, with_text, bare, policy.chat)])
    return replace(request, ids=ids)


def forget_latents(turn: Turn) -> None:
    turn.prompt = tuple(map(int, turn.prompt))


def chunks_of(count: int) -> list[slice]:
    """As even as can be, so that no problem is alone in its chunk if there are two."""
    parts = -(-count // AT_ONCE)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
