"""Agon (arXiv 2607.07690): two adapters on one frozen base take turns to draft and to challenge.

    1. one rival drafts N solutions to each problem; the other challenges each    rival.duel
    2. reward both, and compare each reply with its group                         rival.reward
    3. each rival learns from its own replies                                     grpo.Learner.update
    4. swap roles

docs/methods.md lists what the paper leaves open, and what we chose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import ranks
from errors import UserError, one_line_errors
from evaluation.cascade import evaluate
from flags import Flags, Presets, flag, parse
from grpo import weigh
from problems import arithmetic, batch_for_step, load_problems, split
from rival import draft_room, duel, measure, prompt, reward
from run import Run
from start import Start


@dataclass
class AgonFlags(Flags):
    """Train two rivals that draft and challenge on the same problems."""

    data: str = flag("arithmetic", "arithmetic, or a JSON Lines file with question and answer")
    difficulty: int = flag(6, "of arithmetic: each level adds a term and a digit", least=1, most=30)
    problems: int = flag(8, "problems in a step", least=1)
    group_size: int = flag(8, "drafts for each problem", least=2)
    drafter_penalty: bool = flag(False, "the drafter loses the bonus that its challenger wins")
    noise: float = flag(1e-3, "deviation of rival b's starting LoRA matrix, where a's is zero")
    eval_problems: int = flag(300, "problems held out for evaluation", "run", least=1)


PRESETS: Presets = {
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "difficulty": 1,
        "steps": 14,
        "problems": 4,
        "work_tokens": 16,
        "answer_tokens": 6,
        "temperature": 0.7,
        "lr": 3e-4,
        "schedule": "linear",
        "checkpointing": False,
        "eval_problems": 200,
    },
    "gpu": {
        "steps": 160,
        "think_tokens": 768,
        "work_tokens": 256,
        "schedule": "linear",
        "warmup": 0.1,
        "eval_every": 40,
        "eval_problems": 150,
    },
    "paper": {
        "steps": 375,
        "think_tokens": 3072,
        "work_tokens": 992,
        "schedule": "linear",
        "warmup": 0.1,
        "eval_every": 125,
    },
}


def train(flags: AgonFlags) -> None:
    if flags.work_tokens == 0:
        raise UserError("with --work-tokens 0 a challenger has no draft to read. Give it at least 1.")
    problems = arithmetic(flags.difficulty) if flags.data == "arithmetic" else load_problems(flags.data)
    training, held_out = split(problems, flags.eval_problems)
    start = Start(flags)
    tokens, longest = max(
        (len(start.chat.prompt(prompt(p, draft=""), start.flags.think_tokens > 0)), p.question) for p in problems
    )
    context = start.context(tokens + draft_room(flags.work_tokens), f"with a draft, the problem {longest[:40]!r}")
    in_flight = max(flags.problems * flags.group_size, flags.eval_problems)
    a, b = start.policies({"a": 0.0, "b": flags.noise}, context, in_flight)

    learners = {policy.adapter: start.learner(policy) for policy in (a, b)}
    run = Run("agon", flags, list(learners.values()))
    for step in run.steps():
        if step > 0:
            drafter, challenger = (a, b) if step % 2 else (b, a)
            rng = run.rng()
            seeded = [(p, rng.getrandbits(32)) for p in batch_for_step(training, flags.problems, step, flags.seed)]
            groups = ranks.split_work(
                partial(duel, drafter=drafter, challenger=challenger, size=flags.group_size), seeded
            )
            for group in groups:
                reward(group, flags.drafter_penalty)

            duels = [d for group in groups for d in group]
            metrics = measure(duels)
            # The bonus can only tell challenges apart where some drafts are right and some are wrong.
            metrics["mixed_groups"] = fmean(len({d.right(d.draft) for d in group}) == 2 for group in groups)
            for role, policy in (("draft", drafter), ("challenge", challenger)):
                turns = [getattr(d, role) for d in duels]
                weigh(turns)
                update = learners[policy.adapter].update(turns, step) | {"reward": fmean(t.reward for t in turns)}
                metrics |= {f"{role}/{name}": value for name, value in update.items()}
            metrics["logprob_gap"] = (metrics["draft/logprob_gap"] + metrics["challenge/logprob_gap"]) / 2
            transcripts = [{"drafter": drafter.adapter} | d.transcript() for d in groups[0]]
            run.log_step(metrics, transcripts, shown=["draft_pass@1", "pass@1", "well_formed"])
        if run.evaluation_due():
            results = evaluate(a, b, held_out, flags.seed, control=step == flags.steps)
            run.log_evaluation(results, shown=["draft_pass@1", "pass@1"])
    run.summarise()


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(AgonFlags, "agon", PRESETS, argv))


if __name__ == "__main__":
    main()
