"""Agon (arXiv 2607.07690): two adapters on one frozen base take turns to draft and to challenge.

    1. one rival drafts N solutions to each problem; the other challenges each    rival.duel
    2. reward both, and compare each reply with its group                         rival.reward
    3. each rival learns from its own replies                                     grpo.Learner.update
    4. swap roles

Every baseline is this same loop, with the same 2N replies to a problem: see rival.METHODS.
docs/methods.md lists what the paper leaves open, and what we chose.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from evaluation.cascade import HEADLINES, SUMMARY, evaluate, evaluation_replies
from extras.hub import deepmath_for
from flags import Flags, Presets, flag
from grpo import weigh
from machinery import ranks
from machinery.command_line import parse
from machinery.errors import UserError, one_line_errors
from machinery.run import Run, evaluations_left
from machinery.start import Start, load_policies
from problems import Problem, arithmetic, batch_for_step, hold_out, load_problems
from reply import Policy
from rival import METHODS, draft_room, duel, measure, measure_groups, prompt, reward
from tasks.guessing import constant_answer, constant_score
from training import version1
from training.health import check_duels
from training.pilot import Pilot
from verifier import Judge


@dataclass
class AgonFlags(Flags):
    """Train two rivals that draft and challenge on the same problems."""

    method: str = flag("agon", "Agon, or one of the paper's baselines", choices=METHODS)
    rival_model: str = flag("", "another base model for rival b; if empty, both share --model")
    problems: int = flag(8, "problems in a step", least=1)
    group_size: int = flag(8, "drafts for each problem", least=2)
    tiebreak: float = flag(0.0, "reward for a right challenge that is shorter than its right draft")
    drafter_penalty: bool = flag(False, "the drafter loses the bonus that its challenger wins")
    noise: float = flag(1e-3, "deviation of rival b's starting LoRA matrix, where a's is zero")

    data: str = flag(
        "deepmath-hard", "a set's name, a hub id or a file; deepmath is the band for the model's size", "data"
    )
    difficulty: int = flag(3, "of arithmetic: each level adds a term and a digit", "data", least=1, most=30)
    question_column: str = flag("", "if it has no usual name", "data")
    answer_column: str = flag("", "if it has no usual name", "data")
    eval_problems: int = flag(300, "held out as the test, for the first and last evaluation", "data", least=1)
    validation_problems: int = flag(100, "held out to follow the run, and to pick who drafts", "data", least=1)
    code_tokens: int = flag(512, "takes the place of --answer-tokens when the answer is a program", "replies", least=1)
    unsafe_code: bool = flag(False, "run the model's programs even without bubblewrap", "machine", free=True)


PRESETS: Presets = {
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
        "data": "deepmath",
        "work_tokens": 1024,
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


def refuse_contradictions(flags: AgonFlags) -> None:
    method = METHODS[flags.method]
    if flags.work_tokens == 0 and method.reads:
        raise UserError("with --work-tokens 0 a challenger has no draft to read. Give it at least 1.")
    if flags.rival_model and len(method.adapters) == 1:
        raise UserError(f"--method {flags.method} trains one model. Leave out --rival-model.")
    if flags.drafter_penalty and not (method.reads and method.bonus(False, True)):
        raise UserError(f"in --method {flags.method} no draft gives away a bonus. Leave out --drafter-penalty.")
    if flags.tiebreak and method.one_group:
        raise UserError(f"--method {flags.method} has no duels, so no ties to break. Leave out --tiebreak.")


def load_rivals(flags: AgonFlags, problems: Sequence[Problem]) -> list[Policy]:
    if any(problem.tests for problem in problems):
        flags = replace(flags, answer_tokens=flags.code_tokens)
    starts = [Start(replace(flags, model=model)) for model in dict.fromkeys([flags.model, flags.rival_model]) if model]
    contexts = []
    for start in starts:
        tokens, longest = max((len(start.chat.prompt(prompt(p, ""), start.thinks)), p.question) for p in problems)
        source = f"with a draft, the problem {longest[:40]!r}"
        contexts.append(start.context(tokens + draft_room(flags.work_tokens), source))
    adapters = dict(zip(METHODS[flags.method].adapters, (starts[0], starts[-1]), strict=False))
    in_flight = max(flags.problems * flags.group_size, flags.eval_problems, flags.validation_problems)
    return load_policies(adapters, max(contexts), in_flight, noise={"b": flags.noise})


def train(flags: AgonFlags) -> None:
    refuse_contradictions(flags)
    ranks.join(flags.device)  # before any download: it refuses a GPU that is not there
    if flags.data == "deepmath":
        flags = replace(flags, data=deepmath_for(Start(flags).parameters()))
    columns = {"question_column": flags.question_column, "answer_column": flags.answer_column}
    problems = arithmetic(flags.difficulty) if flags.data == "arithmetic" else load_problems(flags.data, **columns)
    training, validation, test = hold_out(problems, flags.validation_problems, flags.eval_problems)
    ranks.say(f"{flags.data}: {len(training)} problems to train on, {len(validation)} to validate, {len(test)} to test")
    method, judge = METHODS[flags.method], Judge(problems, flags.unsafe_code)
    if flags.rules_version == 1:
        method = replace(method, withhold=version1.withhold)
    rivals = load_rivals(flags, problems)
    a, b = rivals[0], rivals[-1]  # one and the same, for a method with one model

    constant = constant_answer(training)
    baseline = {"constant_answer": constant_score(constant[0], test, judge)}
    evaluated = evaluation_replies(method, len(validation), len(test), evaluations_left(flags))
    batches = evaluated / (2 * flags.problems * flags.group_size)
    run = (Pilot if flags.pilot else Run)(flags, rivals, batches, final_metric="eval/pass@1")
    with run.open("agon"):
        for step in run.steps():
            if run.training_due():
                drafter, challenger = (b, a) if method.swaps and step % 2 == 0 else (a, b)
                rng, batch = run.rng(), batch_for_step(training, flags.problems, step, flags.seed)
                play = partial(
                    duel, drafter, challenger, judge, flags.group_size, method.reads, withhold=method.withhold
                )
                groups = ranks.split_work(play, [(problem, rng.getrandbits(32)) for problem in batch])
                for group in groups:
                    reward(group, method, flags.tiebreak, flags.drafter_penalty)

                duels = [d for group in groups for d in group]
                metrics = measure(duels) | measure_groups(groups)
                for name in run.learners:
                    turns = [d.draft for d in duels if name == drafter.adapter]
                    turns += [d.challenge for d in duels if name == challenger.adapter]
                    weigh(turns)
                    metrics |= {f"{name}/{key}": value for key, value in run.update(name, turns).items()}
                metrics["logprob_gap"] = fmean(metrics[f"{name}/logprob_gap"] for name in run.learners)
                transcripts = [{"drafter": drafter.adapter} | d.transcript() for d in groups[0]]
                run.log_step(metrics, transcripts, shown=["draft_pass@1", "pass@1", "well_formed"])
                run.check(check_duels(groups, constant, flags))
            if run.evaluation_due():
                parts = (validation if step > 0 else [], test if step in (0, flags.steps) else [])
                run.log_evaluation(evaluate(a, b, method, judge, *parts, flags.seed) | baseline, HEADLINES)
        run.summarise(SUMMARY)


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(AgonFlags, "agon", PRESETS, argv))


if __name__ == "__main__":
    main()
