"""Agon (arXiv 2607.07690): two adapters on one frozen base take turns to draft and to challenge.

Each step:

    1. the rivals swap roles
    2. one drafts N solutions to each problem, and the other challenges each   rival.play_duels
    3. every reply gets its reward,                                            rival.reward
       and its advantage within its group                                      rival.set_advantages
    4. each rival learns from its own replies                                  grpo.Learner.update

Every baseline is this same loop, with the same 2N replies to a problem: see rival.METHODS.

The flags below come on top of grpo.GRPOFlags, and of those for the model and the run in
sparring/loading/flags.py. A preset from sparring/run/presets.py always applies, `gpu` unless you
name another, and it replaces some defaults. --help gives each preset's values, and a run begins by
saying where they depart from the paper.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from grpo import Learner, Progress, set_loss_weights
from problems import Problem, batch_for_step, sometimes_solved
from reply import Policy
from rival import METHODS, Duel, Method, play_duels, reward, rounds_of, set_advantages
from sparring.loading.flags import Flags
from sparring.measures.cascade import evaluate
from sparring.run import start
from sparring.run.budget import Budget, start_time
from sparring.run.command_line import parse
from sparring.run.data import split_of, task_of
from sparring.run.logs import StepLog, duels_log
from sparring.run.origins import method_for
from sparring.run.pilot import pilot
from sparring.run.run import open_run
from sparring.run.screening import screened, times_solved
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import one_line_errors
from sparring.system.flags import flag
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
    divide_by_std: bool = flag(True, "divide advantages by the group's deviation")
    loss_mean: str = flag("turn", "what counts equally in the loss", choices=("turn", "token"))
    noise: float = flag(1e-3, "deviation of rival b's starting LoRA matrix, where a's is zero")

    data: str = flag("deepmath-hard", "a task's name, a hub id or a file", "data")
    difficulty: int = flag(3, "of --data arithmetic", "data", least=1, most=30)
    question_column: str = flag("", "if it has no usual name", "data")
    answer_column: str = flag("", "if it has no usual name", "data")
    eval_problems: int = flag(300, "held out for the first and last evaluation", "data", least=1)
    validation_problems: int = flag(100, "held out to follow the run", "data", least=1)
    answer_share: float = flag(1.0, "a cap on any one answer's share", "data", above=0, most=1)
    screen: int = flag(0, "try this many problems, and train on those sometimes solved", "data")
    code_tokens: int = flag(512, "--answer-tokens, when the answer is code", "replies", least=1)
    unsafe_code: bool = flag(
        False, "run programs even without bubblewrap", "machine", may_change=True
    )
    test_data: str = flag("", "test problems; if empty, they are held out of --data", "data")
    system_prompt: str = flag("", 'in place of "Solve the problem."', "data")
    exchange: str = flag("text", "latent hands over keys and values", choices=("text", "latent"))


def train_step(
    flags: AgonFlags,
    method: Method,
    judge: Judge,
    training: Sequence[Problem],
    rivals: Sequence[Policy],
    learners: Sequence[Learner],
    progress: Progress,
) -> StepLog:
    """Sample, reward, compare and learn. Returns what is to be logged."""
    # 1. Swap roles. In a method with one adapter, it plays both.
    step, size = progress.step, flags.group_size
    drafter, challenger = rivals[0], rivals[-1]
    if method.swaps and step % 2 == 0:
        drafter, challenger = challenger, drafter

    # 2. Draft and challenge, and have the judge grade both. Several GPUs share out the duels.
    rng = random.Random(f"{flags.seed}/{step}")
    duels = []
    for problem in batch_for_step(training, flags.problems, step, flags.seed):
        seed = rng.getrandbits(32)
        duels += [Duel(problem, seed * size + index) for index in range(size)]
    duels = ranks.split_work(partial(play_duels, drafter, challenger, method, judge), duels)

    # 3. Reward, and compare within each problem's group.
    groups = [duels[first : first + size] for first in range(0, len(duels), size)]
    for group in groups:
        reward(group, method, flags.tiebreak, flags.drafter_penalty)
        set_advantages(group, method, flags.divide_by_std)

    # 4. Each rival learns from its own replies.
    turns, updates = list(chain(*rounds_of(duels))), {}
    for learner in learners:
        own_turns = [turn for turn in turns if turn.adapter == learner.adapter]
        if own_turns:
            set_loss_weights(own_turns, per_token=flags.loss_mean == "token")
            updates[learner.adapter] = learner.update(own_turns, progress)

    return duels_log(groups, updates, training, flags)


def train(flags: AgonFlags) -> StoredRun | None:
    """Returns the stored run; or None for a pilot, which stores nothing."""
    started = start_time()
    flags = start.checked_agon_flags(flags)

    # Load the problems. `seen` names those that the weights learn from, so they are never a test.
    task = task_of(flags, flags.data)
    split, seen = split_of(flags, task)
    judge = Judge(task.all_problems + split.test, flags.unsafe_code, task.grade)
    method = method_for(METHODS[flags.method], task, flags.exchange)

    # Load the model and its sampler. Each rival is an adapter, with a Policy that samples from it
    # and a Learner that holds its optimiser.
    rivals = start.load_rivals(flags, method, task.all_problems + split.test)
    learners = [Learner(rival, flags) for rival in rivals]

    screening = screened(flags, split.training, rivals[0], judge) if flags.screen else []
    if screening:
        split = split._replace(training=sometimes_solved(split.training, times_solved(screening)))

    budget = Budget(flags, started, start.cascade_sizes(flags, method, split))
    take_step = partial(train_step, flags, method, judge, split.training, rivals, learners)
    if flags.pilot:
        pilot(flags, learners, budget, take_step)
        return None

    # With --resume, this restores the checkpoint.
    with open_run(flags, learners, budget, seen, split, screening) as run:

        def evaluate_and_save() -> None:
            if run.evaluation_is_due():
                is_first, is_last = budget.spent.steps == 0, not budget.lasts()
                results, outcomes = evaluate(
                    rivals[0], rivals[-1], method, judge, split, flags.seed, is_first, is_last
                )
                run.log_evaluation(results, outcomes)
            run.save_if_due()

        evaluate_and_save()
        while budget.lasts():  # of --steps, --hours or --tokens
            log = take_step(budget.next_step())
            run.log_step(log)  # it also charges the step's time and tokens to the budget
            evaluate_and_save()
    return StoredRun.find(flags.out)


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(AgonFlags, argv))


if __name__ == "__main__":
    main()
