"""Agon (arXiv 2607.07690): two adapters on one frozen base take turns to draft and to challenge.

Each step:

    1. the rivals swap roles
    2. one drafts N solutions to each problem, and the other challenges each     rival.play_duels
    3. every reply gets its reward, and its advantage within its group           rival.reward
    4. each rival learns from its own replies                                    grpo.Learner.update

Every baseline is this same loop, with the same 2N replies to a problem: see rival.METHODS.
A run begins by saying where its flags depart from the paper. The presets are in
sparring/run/presets.py.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from grpo import set_loss_weights
from problems import Split, batch_for_step
from reply import Policy
from rival import METHODS, Duel, Method, play_duels, reward, rounds_of, set_advantages
from sparring.data.guessing import constant_answer
from sparring.measures.cascade import evaluate
from sparring.run import logs, start
from sparring.run.command_line import parse
from sparring.run.pilot import with_pilot
from sparring.run.run import Run
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import one_line_errors
from sparring.system.flags import Flags, flag
from verifier import Judge


@dataclass
class AgonFlags(Flags):
    """Train two rivals that draft and challenge on the same problems."""

    trainer = "agon"

    method: str = flag("agon", "Agon, or one of the paper's baselines", choices=METHODS)
    rival_model: str = flag("", "another base model for rival b; if empty, both share --model")
    problems: int = flag(8, "problems in a step", least=1, most=4096)
    group_size: int = flag(8, "N: drafts for each problem", least=2, most=256)
    tiebreak: float = flag(0.0, "reward for a right challenge that is shorter than its right draft")
    drafter_penalty: bool = flag(False, "the drafter loses the bonus that its challenger wins")
    divide_by_std: bool = flag(True, "a group's advantages; Dr. GRPO does not")
    loss_mean: str = flag("turn", "what counts equally in the loss", choices=("turn", "token"))
    noise: float = flag(1e-3, "deviation of rival b's starting LoRA matrix, where a's is zero")

    data: str = flag("deepmath-hard", "a task's name, a hub id or a file", "data")
    difficulty: int = flag(3, "of --data arithmetic", "data", least=1, most=30)
    question_column: str = flag("", "if it has no usual name", "data")
    answer_column: str = flag("", "if it has no usual name", "data")
    eval_problems: int = flag(300, "held out for the first and last evaluation", "data", least=1)
    validation_problems: int = flag(100, "held out to follow the run", "data", least=1)
    answer_share: float = flag(1.0, "a cap on any one answer's share", "data", above=0, most=1)
    code_tokens: int = flag(512, "--answer-tokens, when the answer is code", "replies", least=1)
    unsafe_code: bool = flag(False, "run programs even without bubblewrap", "machine", free=True)
    test_data: str = flag("", "test problems; if empty, they are held out of --data", "data")
    system_prompt: str = flag("", 'in place of "Solve the problem."', "data")
    exchange: str = flag("text", "latent hands over keys and values", choices=("text", "latent"))


def train_step(
    run: Run, flags: AgonFlags, method: Method, judge: Judge, a: Policy, b: Policy, split: Split
) -> None:
    # 1. Swap roles.
    drafter, challenger = (b, a) if method.swaps and run.step % 2 == 0 else (a, b)

    # 2. Draft and challenge. With several GPUs, each takes a share of the duels.
    rng, size = random.Random(f"{flags.seed}/{run.step}"), flags.group_size
    duels = []
    for problem in batch_for_step(split.training, flags.problems, run.step, flags.seed):
        seed = rng.getrandbits(32)
        duels += [Duel(problem, seed * size + index) for index in range(size)]
    duels = ranks.split_work(partial(play_duels, drafter, challenger, method, judge), duels)

    # 3. Reward, and compare within each problem's group.
    groups = [duels[start : start + size] for start in range(0, len(duels), size)]
    for group in groups:
        reward(group, method, flags.tiebreak, flags.drafter_penalty)
        set_advantages(group, method, flags.divide_by_std)

    # 4. Learn. A method with one adapter gives it both the drafts and the challenges.
    updates = {}
    for adapter, learner in run.learners.items():
        if own := [turn for turn in chain(*rounds_of(duels)) if turn.adapter == adapter]:
            set_loss_weights(own, per_token=flags.loss_mean == "token")
            updates[adapter] = learner.update(own, run.step)

    logs.log_duels(run, groups, updates, constant_answer(split.training))


@with_pilot
def train(flags: AgonFlags) -> StoredRun | None:
    """Returns the stored run; or None for a pilot, which stores nothing."""
    run, method, judge, a, b, split = start.agon(flags)  # b is a, for a method with one adapter
    with run.open():
        for step in run.steps():
            if run.training_due():
                train_step(run, flags, method, judge, a, b, split)
            if run.evaluation_due():
                is_first, is_last = step == 0, step == run.flags.steps
                results = evaluate(a, b, method, judge, split, flags.seed, is_first, is_last)
                run.log_evaluation(*results)
        run.summarise()
    return run.stored()


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(AgonFlags, argv))


if __name__ == "__main__":
    main()
