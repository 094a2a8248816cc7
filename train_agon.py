"""Agon (arXiv 2607.07690): two adapters on one frozen base take turns to draft and to challenge.

Each step:

    1. the rivals swap roles
    2. one drafts N solutions to each problem, and the other challenges each     rival.duel
    3. every reply gets its reward, and its advantage within its group           rival.reward
    4. each rival learns from its own replies                                    grpo.Learner.update

Every baseline is this same loop, with the same 2N replies to a problem: see rival.METHODS.
docs/methods.md lists what the paper leaves open, and what we chose.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from flags import BySize, Flags, Presets, flag
from grpo import set_loss_weights
from machinery import ranks
from machinery.compat import keep_fields
from machinery.errors import UserError, one_line_errors
from problems import Problem, Split, batch_for_step
from reply import Policy, Turn
from rival import METHODS, Method, duel, reward, withholding
from training import logs, version1
from training.command_line import parse
from training.data import fingerprint_of, split_of, task_of
from training.evals.cascade import HEADLINES, SUMMARY, evaluate, evaluation_replies
from training.evals.exchange import AT_ONCE
from training.lab_model import puzzles_model
from training.pilot import new_run, with_pilot
from training.run import Run, evaluations_left
from training.start import fitted_to_model, load_solvers
from training.stored import StoredRun
from verifier import Judge


@dataclass
class AgonFlags(Flags):
    """Train two rivals that draft and challenge on the same problems."""

    method: str = flag("agon", "Agon, or one of the paper's baselines", choices=METHODS)
    rival_model: str = flag("", "another base model for rival b; if empty, both share --model")
    problems: int = flag(8, "problems in a step", least=1, most=4096)
    group_size: int = flag(8, "N: drafts for each problem", least=2, most=256)
    tiebreak: float = flag(0.0, "reward for a right challenge that is shorter than its right draft")
    drafter_penalty: bool = flag(False, "the drafter loses the bonus that its challenger wins")
    noise: float = flag(1e-3, "deviation of rival b's starting LoRA matrix, where a's is zero")

    data: str = flag(
        "deepmath-hard", "a task's name (docs/problems.md), a hub id or a file", "data"
    )
    difficulty: int = flag(3, "of --data arithmetic", "data", least=1, most=30)
    question_column: str = flag("", "if it has no usual name", "data")
    answer_column: str = flag("", "if it has no usual name", "data")
    eval_problems: int = flag(300, "held out for the first and last evaluation", "data", least=1)
    validation_problems: int = flag(100, "held out to follow the run", "data", least=1)
    answer_share: float = flag(
        1.0, "the most of training that one answer may be", "data", above=0, most=1
    )
    code_tokens: int = flag(512, "--answer-tokens, when the answer is code", "replies", least=1)
    unsafe_code: bool = flag(False, "run programs even without bubblewrap", "machine", free=True)
    test_data: str = flag("", "test problems; if empty, they are held out of --data", "data")
    system_prompt: str = flag("", 'in place of "Solve the problem."', "data")
    exchange: str = flag("text", "latent hands over keys and values", choices=("text", "latent"))


PRESETS: Presets = {
    "lab": {
        "model": "lab",
        "device": "cpu",
        "dtype": "float32",
        "data": "lab-search",
        "steps": 40,
        "work_tokens": 7,
        "answer_tokens": 2,
        "temperature": 1.0,
        "lr": 4e-3,
        "schedule": "linear",
        "warmup": 0.1,
        "slots": 128,
        "micro_batch_tokens": 16384,
        "checkpointing": False,
        "validation_problems": 300,
    },
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "data": "arithmetic",
        "difficulty": 1,
        "steps": 14,
        "problems": 4,
        "work_tokens": 16,
        "answer_tokens": 6,
        "code_tokens": 48,
        "temperature": 0.7,
        "lr": 3e-4,
        "schedule": "linear",
        "checkpointing": False,
        "eval_problems": 150,
        "validation_problems": 40,
    },
    "gpu": {
        "steps": 160,
        "data": "deepmath",  # the band of difficulty that suits the model's size
        # A larger model writes more. No thinking: a thought that is cut short is worse than none.
        "work_tokens": BySize(1024, large=3072),
        "schedule": "linear",
        "warmup": 0.1,
        "eval_every": 40,
    },
    "paper": {
        "steps": 375,
        "think_tokens": 7168,
        "work_tokens": 992,
        "code_tokens": 1024,
        "schedule": "linear",
        "warmup": 0.1,
        "eval_every": 125,
    },
}


def train_step(
    run: Run, flags: AgonFlags, method: Method, judge: Judge, a: Policy, b: Policy, split: Split
) -> None:
    # 1. Swap roles.
    drafter, challenger = (b, a) if method.swaps and run.step % 2 == 0 else (a, b)

    # 2. Draft and challenge. With several GPUs, each takes a share of the problems.
    rng = run.rng()
    batch = batch_for_step(split.training, flags.problems, run.step, flags.seed)
    seeded = [(problem, rng.getrandbits(32)) for problem in batch]
    play = partial(duel, drafter, challenger, judge, flags.group_size, method.reads)
    play = partial(play, withhold=method.withhold, exchange=method.exchange)
    groups = ranks.split_work(play, seeded)

    # 3. Reward, and compare within each group.
    for group in groups:
        reward(group, method, flags.tiebreak, flags.drafter_penalty)

    # 4. Learn. A method with one adapter gives it both the drafts and the challenges.
    own_turns: dict[str, list[Turn]] = {adapter: [] for adapter in method.adapters}
    own_turns[drafter.adapter] += [d.draft for group in groups for d in group]
    own_turns[challenger.adapter] += [d.challenge for group in groups for d in group]
    updates = {}
    for adapter, turns in own_turns.items():
        set_loss_weights(turns)
        updates[adapter] = run.update(adapter, turns)

    logs.log_duels(run, groups, drafter.adapter, updates, split.constant_answer)


@with_pilot("agon", PRESETS)
def train(flags: AgonFlags) -> StoredRun | None:
    """Returns the stored run; or None for a pilot, which stores nothing."""
    refuse_contradictions(flags)
    ranks.join(flags.device)  # before any download: it refuses a GPU that is not there
    flags = fitted_to_model(flags)
    task = task_of(flags, flags.data)
    split, seen = split_of(flags, task)
    judge = task.judge(flags.unsafe_code, others=split.test)
    method = version1.method_under(flags.rules_version, METHODS[flags.method])
    method = replace(method, withhold=withholding(method, task), exchange=flags.exchange)
    flags = replace(flags, model=puzzles_model(flags.model))
    rivals = load_rivals(flags, task.all_problems + split.test)
    a, b = rivals[0], rivals[-1]  # one and the same, for a method with one adapter
    baseline = {"constant_answer": split.constant_score(judge)}

    run = new_run(flags, rivals, evaluation_cost(flags), final_metric="eval/pass@1")
    with run.open("agon", seen, fingerprint_of(split)):
        for step in run.steps():
            if run.training_due():
                train_step(run, flags, method, judge, a, b, split)
            if run.evaluation_due():
                validation = split.validation if step > 0 or step == flags.steps else []
                test = split.test if step in (0, flags.steps) else []
                results = evaluate(a, b, method, judge, validation, test, flags.seed)
                run.log_evaluation(results | baseline, HEADLINES)
        run.summarise(SUMMARY)
    return run.stored()


def refuse_contradictions(flags: AgonFlags) -> None:
    method, named = METHODS[flags.method], f"--method {flags.method}"
    if flags.work_tokens == 0 and method.reads:
        raise UserError(
            "with --work-tokens 0 a challenger has no draft to read. Give it at least 1."
        )
    if flags.rival_model and len(method.adapters) == 1:
        raise UserError(f"{named} trains one model. Leave out --rival-model.")
    if flags.drafter_penalty and not (method.reads and method.bonus(False, True)):
        raise UserError(f"in {named} no draft gives away a bonus. Leave out --drafter-penalty.")
    if flags.tiebreak and method.one_group:
        raise UserError(f"{named} has no duels, so no ties to break. Leave out --tiebreak.")
    if flags.exchange == "latent" and not method.reads:
        raise UserError(f"in {named} nobody reads a draft. Leave out --exchange.")
    if flags.exchange == "latent" and flags.rival_model not in ("", flags.model):
        raise UserError(
            "one base's keys and values mean nothing to another. Leave out --rival-model, or use "
            "--exchange text."
        )


def load_rivals(flags: AgonFlags, problems: Sequence[Problem]) -> list[Policy]:
    """A policy for each of the method's adapters. Rival b starts a little way from rival a."""
    if any(problem.tests for problem in problems):
        flags = replace(flags, answer_tokens=flags.code_tokens)
    bases = [flags.model, flags.rival_model or flags.model]
    models = dict(zip(METHODS[flags.method].adapters, bases, strict=False))
    at_once = max(flags.problems * flags.group_size, flags.eval_problems, flags.validation_problems)
    drafts_kept = max(flags.problems * flags.group_size, AT_ONCE) * (flags.exchange == "latent")
    latents = drafts_kept * flags.work_tokens
    return load_solvers(flags, models, problems, at_once, {"b": flags.noise}, latents)


def evaluation_cost(flags: AgonFlags) -> float:
    """All of the run's evaluations sample as much as this many steps. It is for the estimate."""
    sizes = flags.validation_problems, flags.eval_problems
    replies = evaluation_replies(METHODS[flags.method], *sizes, evaluations_left(flags))
    return replies / (2 * flags.problems * flags.group_size)


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(AgonFlags, "agon", PRESETS, argv))


keep_fields(AgonFlags, momentum="adam_beta1")  # a name from the first release

if __name__ == "__main__":
    main()
