"""Agon (arXiv 2607.07690): two adapters on one frozen base take turns to draft and to challenge.

Each step:

    1. the rivals swap roles
    2. one drafts N solutions to each problem, and the other challenges each   rival.play_duels
    3. every reply gets its reward,                                            rival.reward
       and its advantage within its group                                      rival.set_advantages
    4. each rival learns from its own replies                                  grpo.Learner.update

Every baseline is this same loop, with the same 2N replies to a problem: see rival.METHODS.

In an evaluation, both rivals take a turn as the drafter, and validation problems choose which of
the two orders counts on the test. That is in sparring/measures/cascade.py.

A flag's default is what a bare command gets, but for the two that `fitted_to_model` works out.
There are more flags in model.ModelFlags, reply.ReplyFlags, grpo.GRPOFlags and problems.DataFlags.
--help lists them all, with those for the machine and the run, and with what each --preset changes.
"""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from grpo import SCHEDULES, Learner, Progress, set_loss_weights
from problems import TASKS, DataFlags, batch_for_step, sometimes_solved
from reply import Policy
from rival import METHODS, Duel, Method, play_duels, reward, rounds_of, set_advantages, withhold_as
from sparring import latent
from sparring.loading.lab_model import puzzles_model
from sparring.measures.cascade import evaluate
from sparring.measures.sizes import EvaluationSizes, rehearsed_sizes
from sparring.run import start
from sparring.run.asking import AskableRun
from sparring.run.budget import Budget, start_time
from sparring.run.command_line import parse
from sparring.run.data import Data, load_data, past_of
from sparring.run.flags import Flags, run_flag
from sparring.run.logs import StepLog, duels_log
from sparring.run.pilot import pilot
from sparring.run.run import open_run
from sparring.run.screening import screened
from sparring.system import ranks
from sparring.system.errors import one_line_errors
from sparring.system.flags import flag
from verifier import Judge


@dataclass
class AgonFlags(Flags, DataFlags):
    """Train two rivals that draft and challenge on the same problems."""

    trainer = "agon"

    # The defaults of these two depend on the model's size: see `fitted_to_model`.
    data: str = flag("deepmath", "a task, hub id or file; deepmath goes by model size", "data")
    work_tokens: int = flag(-1, "budget for the rationale; -1 suits the model", "replies", least=-1)

    steps: int = run_flag(160, "rounds of sampling and learning; 0 only evaluates")
    eval_every: int = run_flag(40, "steps between evaluations; 0: only first and last")
    problems: int = flag(8, "problems in a step", least=1, most=4096)
    group_size: int = flag(8, "N: drafts for each problem", least=2, most=256)

    method: str = flag("agon", "Agon, or one of the paper's baselines", choices=METHODS)
    rival_model: str = flag("", "another base model for rival b; if empty, both share --model")
    noise: float = flag(1e-3, "deviation of rival b's starting LoRA B matrices; rival a's are 0")
    exchange: str = flag("text", "latent hands over keys and values", choices=("text", "latent"))
    tiebreak: float = flag(0.0, "reward for a right challenge that is shorter than its right draft")
    drafter_penalty: bool = flag(False, "the drafter loses the bonus that its challenger wins")
    divide_by_std: bool = flag(True, "divide advantages by the group's deviation")
    loss_mean: str = flag("turn", "weigh replies or tokens equally", choices=("turn", "token"))

    kl: float = flag(0.0, "β: weight of the KL to the starting model", "update")
    uniform_kl: float = flag(0.0, "u: weight of the KL from uniform, for options", "update")
    schedule: str = flag("linear", "how the learning rate decays", "update", choices=SCHEDULES)
    warmup: float = flag(0.1, "share of the run over which the rate rises", "update", most=1)
    updates: int = flag(1, "minibatches in a batch, with an optimiser step each", "update", least=1)

    screen: int = flag(0, "try this many problems, and train on those sometimes solved", "data")
    code_tokens: int = flag(512, "replaces --answer-tokens for code problems", "replies", least=1)
    unsafe_code: bool = flag(False, "run programs with no sandbox", "machine", may_change=True)


def fitted_to_model(flags: AgonFlags) -> AgonFlags:
    """A larger model gets a harder band of DeepMath, and writes more."""
    if flags.data != "deepmath" and flags.work_tokens != -1:
        return flags
    if start.parameters_of(flags, flags.rival_model) >= 3e9:
        data, work_tokens = "deepmath-medium", 3072
    else:
        data, work_tokens = "deepmath-easy", 1024
    return replace(
        flags,
        data=data if flags.data == "deepmath" else flags.data,
        work_tokens=work_tokens if flags.work_tokens == -1 else flags.work_tokens,
    )


def method_of(flags: AgonFlags) -> Method:
    """How a duel is played. Training, every evaluation and run.ask all get it from here."""
    method = METHODS[flags.method]
    task = TASKS.get(flags.data)
    if task and task.withhold:
        method = replace(method, withhold=partial(withhold_as, task))
    if flags.exchange == "latent":
        method = replace(method, hand_over=latent.hand_over)
    return method


def settled(flags: AgonFlags) -> AgonFlags:
    """The flags as the run records them. Bad ones are refused before any weights are fetched."""
    start.refuse_contradictions(
        method_of(flags),
        models=(flags.model, flags.rival_model),
        work_tokens=flags.work_tokens,
        tiebreak=flags.tiebreak,
        drafter_penalty=flags.drafter_penalty,
    )
    flags = start.with_rewards(flags)  # it runs the files of --reward
    flags = start.prepared(flags)  # it also finds the GPUs, and names the run's folder
    flags = fitted_to_model(flags)
    return replace(flags, model=puzzles_model(flags.model))  # `lab` becomes that model's folder


@dataclass
class Setup:
    """All that a step needs."""

    flags: AgonFlags
    method: Method
    data: Data
    judge: Judge
    rivals: list[Policy]
    learners: list[Learner]
    sizes: EvaluationSizes


def setup(flags: AgonFlags) -> Setup:
    """Training, the pilot and the night all begin with this."""
    flags = settled(flags)
    method = method_of(flags)

    # 1. Load the problems and split them. What the weights have seen before is never a test.
    past = past_of(flags, flags.rival_model)
    data = load_data(flags, past)
    judge = Judge(data.problems, flags.unsafe_code, data.task.grade, data.task.rewards)

    # 2. Load the model and its sampler. Each rival is an adapter on it, with a Policy that samples
    # from that adapter, and a Learner that holds its optimiser.
    is_code = any(problem.tests for problem in data.problems)
    replying = replace(flags, answer_tokens=flags.code_tokens) if is_code else flags
    models = [flags.model, flags.rival_model or flags.model]
    bases = dict(zip(method.adapters, models, strict=False))  # such as {"a": model, "b": model}
    # The memory is planned for the duels of one step, or of one evaluation.
    drafts = flags.problems * flags.group_size
    tested = max(flags.eval_problems, flags.validation_problems)
    rivals = start.load_rivals(replying, bases, method, data.problems, drafts, tested, flags.noise)
    learners = [Learner(rival, flags) for rival in rivals]

    # 3. With --screen, keep only the problems that the model can learn from.
    if flags.screen:
        data.screening = screened(flags, data.split.training, flags.screen, rivals[0], judge)
        solved = {line["id"]: line["solved"] for line in data.screening}
        data.split = data.split._replace(training=sometimes_solved(data.split.training, solved))

    # 4. Play a few duels with made-up replies, to count what an evaluation will sample. Then
    # --hours can leave time for that.
    sizes = rehearsed_sizes(rivals, method, data.split, drafts)
    return Setup(flags, method, data, judge, rivals, learners, sizes)


def train_step(ready: Setup, progress: Progress) -> StepLog:
    """Sample, reward, compare and learn. Returns what is to be logged."""
    flags, method, judge = ready.flags, ready.method, ready.judge.at_step(*progress)
    training, rivals, learners = ready.data.split.training, ready.rivals, ready.learners

    # 1. Swap roles. In a method with one adapter, it plays both.
    step, size = progress.step, flags.group_size
    drafter, challenger = rivals[0], rivals[-1]
    if method.swaps and step % 2 == 0:
        drafter, challenger = challenger, drafter

    # 2. Draft and challenge, and have the judge grade both. Several GPUs share out the duels.
    rng = random.Random(f"{flags.seed}/{step}")
    duels = []
    for problem in batch_for_step(training, flags.problems, step, flags.seed):
        seed = rng.getrandbits(32)  # from which each of its duels gets its own
        duels += [Duel(problem, seed * size + index) for index in range(size)]
    duels = ranks.split_work(partial(play_duels, drafter, challenger, method, judge), duels)

    # 3. Reward, and compare within each problem's group.
    groups = [duels[first : first + size] for first in range(0, len(duels), size)]
    for group in groups:
        reward(group, method, flags.tiebreak, flags.drafter_penalty)
        set_advantages(group, method, flags.divide_by_std)

    # 4. Each rival learns from its own replies.
    turns = list(chain(*rounds_of(duels)))
    updates = {}
    for learner in learners:
        own_turns = [turn for turn in turns if turn.adapter == learner.adapter]
        if own_turns:
            set_loss_weights(own_turns, per_token=flags.loss_mean == "token")
            updates[learner.adapter] = learner.update(own_turns, progress)

    return duels_log(groups, updates, training, flags)


def train(flags: AgonFlags, script: str = "") -> AskableRun | None:
    """Returns the stored run; or None for a pilot. `script` is the file that a command started."""
    started = start_time(is_command=bool(script))
    ready = setup(flags)
    budget = Budget(ready.flags, started, ready.sizes)
    if flags.pilot:
        pilot(ready.flags, ready.learners, budget, partial(train_step, ready), flags, script)
        return None

    # With --resume, this restores the checkpoint.
    with open_run(ready.flags, ready.learners, budget, ready.data) as run:

        def evaluate_and_save() -> None:
            if run.evaluation_is_due():
                is_first, is_last = budget.spent.steps == 0, not budget.lasts()
                a, b = ready.rivals[0], ready.rivals[-1]
                results, outcomes = evaluate(
                    a, b, ready.method, ready.judge, ready.data.split, flags.seed, is_first, is_last
                )
                run.log_evaluation(results, outcomes)
            run.save_if_due()

        evaluate_and_save()
        while budget.lasts():  # of --steps, --hours or --tokens
            log = train_step(ready, budget.next_step())
            run.log_step(log)  # it also charges the step's time and tokens to the budget
            evaluate_and_save()

    stored = AskableRun.find(run.folder)  # with several GPUs, only the first may find it
    if stored:
        stored.method = partial(method_of, ready.flags)  # so that its `ask` plays the same duel
    return stored


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(AgonFlags, argv), script=sys.argv[0] if argv is None else "")


if __name__ == "__main__":
    main()
