"""The process behind changed.py: `probe.py TREE TRAINER FLAGS --out FOLDER` records each step.

It runs on any commit's code, so it imports none of ours by a path that may differ there.
"""

import json
import sys
from collections import defaultdict
from hashlib import sha256
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any


def main() -> None:
    _, tree, name, *flags = sys.argv
    sys.path.insert(0, tree)
    trainer = import_module(f"train_{name}")
    Learner, reply = import_module("grpo").Learner, import_module("reply")
    update, new_turn, render = Learner.update, reply.Turn.__init__, reply.Chat.render
    steps: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    clock, wording = count(), set[str]()

    def timed_turn(turn: Any, *args: Any, **named: Any) -> None:
        new_turn(turn, *args, **named)
        turn.began = next(clock)

    def noted_render(chat: Any, messages: Any, think: bool) -> str:
        wording.update(word for _, text in messages for word in text.split() if word.isascii())
        return render(chat, messages, think)

    def recorded_update(learner: Any, turns: Any, step: int) -> Any:
        metrics, own = update(learner, turns, step), steps[step]
        for turn in turns:
            own["began"].append(turn.began)
            own["prompts"].append([max(token, -1) for token in turn.prompt])  # -1 for a latent
            own["replies"].append(turn.reply)
            own["rewards"].append(turn.reward)
            own["advantages"].append(turn.advantage)
        for weight in learner.model.adapters[learner.adapter].values():
            own["weights"].append(sha256(weight.cpu().numpy().tobytes()).hexdigest())
        own["norms"].append(metrics["grad_norm"])
        own["wording"] = sorted(wording)
        return metrics

    Learner.update, reply.Turn.__init__ = recorded_update, timed_turn
    reply.Chat.render = noted_render
    trainer.Run.evaluation_due = trainer.Run.summarise = lambda *_: False
    trainer.main(flags)
    for own in steps.values():  # from when each turn began to the turns' order
        own["began"] = sorted(range(len(own["began"])), key=own["began"].__getitem__)
    Path(flags[-1], "probe.json").write_text(json.dumps(list(steps.values())), encoding="utf-8")


if __name__ == "__main__":
    main()
