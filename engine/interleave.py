"""Many exchanges at once, each going on as soon as its own last reply is in.

A *script* is a generator that yields a policy and a request for it, and is sent the reply: one
game, or one duel. Run round by round, all would wait for each round's slowest reply while the batch
ran nearly empty. Here a script keeps its slot from one reply to the next. It waits only
when it turns to a policy that cannot share that batch.
"""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from engine.requests import Writer

Result = TypeVar("Result")
Script = Generator[tuple[Any, Any], Any, Result]  # reply.Policy, reply.ChatRequest and reply.Turn


def share_a_batch(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if not (a.interleaves and b.interleaves and a.sampler is b.sampler):
        return False
    is_live = a.adapter == b.adapter or {a.adapter, b.adapter} == set(a.sampler.pair)
    return is_live and a.sampling == b.sampling


def interleave(scripts: Sequence[Script[Result]]) -> list[Result]:
    """Run every script to its end, and return what each returns."""
    asked = {index: next(script) for index, script in enumerate(scripts)}
    results: dict[int, Result] = {}

    def answer(index: int, turn: object) -> None:
        try:
            asked[index] = scripts[index].send(turn)
        except StopIteration as end:
            results[index] = end.value
            del asked[index]

    def writer(index: int, lead: Any) -> Writer:
        while index in asked and share_a_batch(lead, asked[index][0]):
            policy, request = asked[index]
            answer(index, (yield from policy.write(request)))

    while asked:
        lead, _ = next(iter(asked.values()))
        ready = [index for index, (policy, _) in asked.items() if share_a_batch(lead, policy)]
        if lead.interleaves:
            writers = [writer(index, lead) for index in ready]
            lead.sampler.generate(writers, lead.adapter, lead.sampling)
        else:
            turns = lead.reply([asked[index][1] for index in ready])
            for index, turn in zip(ready, turns, strict=True):
                answer(index, turn)
    return [results[index] for index in range(len(scripts))]
