"""Before a night is planned: which problems suit the model, and how fast does each method train?

No test problem is touched. Only the screening is stored, and the trial's weights are dropped.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import fmean
from typing import NamedTuple

import train_agon
import train_marshal
from grpo import Learner, Progress
from lab.sweep import PlannedRun
from problems import Problem, Split, sometimes_solved
from reply import Policy
from rival import METHODS, Duel, Method
from sparring.measures import cascade, games
from sparring.measures.equal_tokens import reply_once
from sparring.measures.intervals import share
from sparring.run import start
from sparring.run.budget import EXIT_SECONDS, EvaluationSizes
from sparring.run.command_line import parse
from sparring.run.data import split_of, task_of
from sparring.run.meter import Meter
from sparring.run.origins import method_for
from sparring.run.players import load_match
from sparring.run.screening import screened, times_solved
from verifier import Judge

FLOOR, CEILING = 0.02, 0.9  # the shares of right replies between which there is something to learn
SURVEY_BATCH, SURVEY_BATCHES = 64, 4


class Pace(NamedTuple):
    """A run takes `fixed_seconds + tokens * seconds_per_token`."""

    fixed_seconds: float  # to start, load, evaluate first and last, and end
    seconds_per_token: float  # with the evaluations on the way
    step_tokens: float

    def seconds(self, tokens: float) -> float:
        return self.fixed_seconds + tokens * self.seconds_per_token


class AgonSetup(NamedTuple):
    """As Agon's trainer makes it."""

    flags: train_agon.AgonFlags
    split: Split
    judge: Judge
    method: Method
    rivals: list[Policy]


class Trainee(NamedTuple):
    """Either trainer, ready for its first step."""

    learners: Sequence[Learner]
    take_step: Callable[[Progress], object]
    sizes: EvaluationSizes  # of the run's own evaluations
    evaluate: Callable[[], object]  # one that touches no test problem
    size: float  # of that one


def agon_setup(run: PlannedRun, device: str) -> AgonSetup:
    flags = start.checked_agon_flags(parse(train_agon.AgonFlags, [*run.argv, "--device", device]))
    task = task_of(flags, flags.data)
    split, _ = split_of(flags, task, quiet=True)
    judge = Judge(task.all_problems + split.test, flags.unsafe_code, task.grade)
    method = method_for(METHODS[flags.method], task, flags.exchange)
    rivals = start.load_rivals(flags, method, task.all_problems + split.test)
    return AgonSetup(flags, split, judge, method, rivals)


def accuracy_of(
    policy: Policy, judge: Judge, problems: Sequence[Problem], limits: Sequence[float]
) -> float:
    """It samples only until it is clear on which side of each limit the accuracy lies."""
    marks: list[float] = []
    for _ in range(SURVEY_BATCHES):
        numbers = range(len(marks), len(marks) + SURVEY_BATCH)
        duels = [Duel(problems[n % len(problems)], seed=n) for n in numbers]
        marks += [duel.draft.correct for duel in reply_once(policy, judge, duels)]
        _, low, high = share("", marks).values()
        if not any(low < limit < high for limit in limits):
            break
    return fmean(marks)


def untrained_accuracies(run: PlannedRun, floor: float, device: str) -> tuple[float, float]:
    """On validation problems: with a reply as in training, and with one of twice the length.

    The test allows the longer one, so if that is at the ceiling, no gain could show.
    """
    _, split, judge, _, [policy] = agon_setup(run, device)
    longer = replace(policy, rationale_tokens=2 * policy.rationale_tokens)
    return (
        accuracy_of(policy, judge, split.validation, [floor, CEILING]),
        accuracy_of(longer, judge, split.validation, [CEILING]),
    )


def screening_within(run: PlannedRun, seconds: float, device: str) -> list[int]:
    """For each training problem that there was time to screen, the replies that solved it."""
    flags, split, judge, _, rivals = agon_setup(run, device)
    flags = replace(flags, screen=flags.screen or len(split.training))
    return [line["solved"] for line in screened(flags, split.training, rivals[0], judge, seconds)]


def agon_trainee(run: PlannedRun, device: str) -> Trainee:
    flags, split, judge, method, rivals = agon_setup(run, device)
    if flags.screen:
        solved = times_solved(screened(flags, split.training, rivals[0], judge))
        split = split._replace(training=sometimes_solved(split.training, solved))
    learners = [Learner(rival, flags) for rival in rivals]
    step = partial(train_agon.train_step, flags, method, judge, split.training, rivals, learners)
    no_test = split._replace(test=split.validation)
    arguments = (rivals[0], rivals[-1], method, judge, no_test, flags.seed)
    evaluate = partial(cascade.evaluate, *arguments, is_first=True, is_last=False)
    size = start.cascade_sizes(flags, method, no_test).first
    return Trainee(learners, step, start.cascade_sizes(flags, method, split), evaluate, size)


def marshal_trainee(run: PlannedRun, device: str) -> Trainee:
    flags = parse(train_marshal.MarshalFlags, [*run.argv, "--device", device])
    flags = start.checked_marshal_flags(flags)
    names, against = games.game_names(flags.games), games.opponent_names(flags.eval_opponents)
    policy, opponents = load_match(flags, names)
    learner = Learner(policy, flags)
    step = partial(train_marshal.train_step, flags, names, policy, opponents, learner)
    evaluate = partial(games.evaluate, policy, names, flags.eval_games, flags.seed, against)
    sizes = start.match_sizes(flags, policy, names)
    return Trainee([learner], step, sizes, evaluate, sizes.first)


def pace_of(run: PlannedRun, seconds: float, device: str) -> Pace:
    """Train for about this long. Replies change as a model learns, so the later steps count."""
    trainee = (agon_trainee if run.flags.trainer == "agon" else marshal_trainee)(run, device)
    start_seconds = time.process_time()  # which leaves out a download, as no run repeats that
    meter, costs = Meter(trainee.learners), []
    for step in count(1):
        trainee.take_step(Progress(step, 2 * step))  # so the learning rate is that of mid-run
        costs.append(meter.read())
        if step > 1 and sum(cost.seconds for cost in costs) > seconds:
            break
    later = costs[len(costs) // 2 :]
    step_seconds, step_tokens = fmean(x.seconds for x in later), fmean(x.tokens for x in later)

    # An evaluation's size is in steps' worth of sampling. It is timed too, if there is time.
    evaluation_pace = fmean(cost.sampling_seconds for cost in later)
    if trainee.size * evaluation_pace < seconds:
        trainee.evaluate()
        evaluation_pace = meter.read().seconds / trainee.size

    sizes, every = trainee.sizes, run.flags.eval_every
    on_the_way = sizes.middle * evaluation_pace / every if every else 0.0
    fixed = start_seconds + (sizes.first + sizes.last) * evaluation_pace + EXIT_SECONDS
    return Pace(fixed, (step_seconds + on_the_way) / step_tokens, step_tokens)
