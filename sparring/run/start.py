"""From a trainer's flags to its run. What can be refused is refused before weights are fetched."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from problems import Problem, Split
from reply import Policy
from rival import METHODS, Method
from sparring.game_tools.opponents import Opponent
from sparring.latent import AT_ONCE
from sparring.loading.lab_model import games_model, puzzles_model, refuse_lost_layout
from sparring.loading.policies import load_policies
from sparring.loading.rooms import solver_context
from sparring.measures.games import checked_games, evaluation_games, opponent_names
from sparring.run.clock import Clock
from sparring.run.data import fingerprint_of, inherited, seen_by, split_of, task_of
from sparring.run.origins import method_for, spec_for, specs_on
from sparring.run.pilot import Pilot
from sparring.run.players import load_match
from sparring.run.run import Run
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.flags import AnyFlags, BySize, Flags, option
from verifier import Judge

LARGE = 3e9  # parameters


def marshal(flags: Any) -> tuple[Run, list[str], Policy, dict[str, Opponent]]:
    """The run, its games, the policy, and its opponent in each game: none in self-play."""
    started, names = time.monotonic(), checked_games(flags.games)
    only = opponent_names(flags.eval_opponents)
    refuse_idle_clips(flags)
    ranks.join(flags.device)  # before any download: it refuses a GPU that is not there
    if flags.shared_baseline and flags.baseline != "seat":
        raise UserError("--shared-baseline pools the seats, so it needs --baseline seat. Add that.")
    flags = replace(flags, model=games_model(flags.model, flags.view))
    seen = seen_by(flags.out) if flags.resume else inherited(flags)
    policy, opponents = load_match(flags, names)
    games = fmean(evaluation_games(policy, name, flags.eval_games, only) for name in names)
    clock = Clock(started, *[games / flags.episodes] * 3)
    return (Pilot if flags.pilot else Run)(flags, [policy], clock, seen), names, policy, opponents


def agon(flags: Any) -> tuple[Run, Method, Judge, Policy, Policy, Split]:
    started = time.monotonic()
    refuse_contradictions(flags)
    refuse_idle_clips(flags)
    ranks.join(flags.device)  # before any download: it refuses a GPU that is not there
    flags = fitted_to_model(flags)
    task = task_of(flags, flags.data)
    split, seen = split_of(flags, task)
    judge = Judge(task.all_problems + split.test, flags.unsafe_code, task.grade)
    method = method_for(METHODS[flags.method], task, flags.exchange)
    flags = replace(flags, model=puzzles_model(flags.model))
    rivals = load_rivals(flags, method, task.all_problems + split.test)

    # The replies in each kind of evaluation, and in a step.
    validation, test = len(split.validation), len(split.test)
    both_ways = 4 if method.swaps and len(rivals) == 2 else 2
    controls = test if method.reads else test + validation
    replies = 2 * test, both_ways * validation, both_ways * (validation + test) + controls
    clock = Clock(started, *(count / (2 * flags.problems * flags.group_size) for count in replies))
    run = (Pilot if flags.pilot else Run)(flags, rivals, clock, seen, fingerprint_of(split))
    return run, method, judge, rivals[0], rivals[-1], split


def refuse_idle_clips(flags: Flags) -> None:
    for name in ("clip", "clip_high", "dual_clip", "ratio") if not flags.resume else ():
        if flags.updates == 1 and getattr(flags, name) != getattr(Flags, name):
            cause = f"with one update a step the ratio is 1, so {option(name)} would do nothing"
            raise UserError(f"{cause}. Add --updates 2 or more.")


def refuse_contradictions(flags: Any) -> None:
    method, named = METHODS[flags.method], f"--method {flags.method}"
    is_latent, gives_bonus = flags.exchange == "latent", method.reads and method.bonus(False, True)
    if flags.work_tokens == 0 and method.reads:
        raise UserError("with --work-tokens 0 a challenger has no draft. Give it at least 1.")
    if flags.rival_model and len(method.adapters) == 1:
        raise UserError(f"{named} trains one model. Leave out --rival-model.")
    if flags.drafter_penalty and not gives_bonus:
        raise UserError(f"in {named} no draft gives away a bonus. Leave out --drafter-penalty.")
    if flags.tiebreak and method.one_group:
        raise UserError(f"{named} has no duels, so no ties to break. Leave out --tiebreak.")
    if is_latent and not method.reads:
        raise UserError(f"in {named} nobody reads a draft. Leave out --exchange.")
    if is_latent and flags.rival_model not in ("", flags.model):
        fix = "Leave out --rival-model, or use --exchange text"
        raise UserError(f"one base's keys and values mean nothing to another. {fix}.")


def load_rivals(flags: Any, method: Method, problems: Sequence[Problem]) -> list[Policy]:
    """A policy for each of the method's adapters, with room for any of these problems."""
    if any(problem.tests for problem in problems):
        flags = replace(flags, answer_tokens=flags.code_tokens)
    bases = dict(
        zip(method.adapters, [flags.model, flags.rival_model or flags.model], strict=False)
    )
    specs = specs_on(bases, flags)
    for spec in specs.values():
        refuse_lost_layout(spec.flags.model, spec.chat)
    context = max(solver_context(spec, problems) for spec in set(specs.values()))
    drafts = flags.problems * flags.group_size
    at_once = max(drafts, flags.eval_problems, flags.validation_problems)
    latents = max(drafts, AT_ONCE) * flags.work_tokens * (flags.exchange == "latent")
    return load_policies(specs, context, at_once, flags.noise, latents)


def fitted_to_model(flags: AnyFlags) -> AnyFlags:
    """The band of DeepMath and the budget that suit the model's size, where a preset left them."""
    is_band, budget = getattr(flags, "data", "") == "deepmath", flags.work_tokens
    if not is_band and not isinstance(budget, BySize):
        return flags
    models = {flags.model, getattr(flags, "rival_model", "")} - {"", "lab"}
    sizes = [spec_for(replace(flags, model=model)).parameters() for model in models]
    is_large = max(sizes, default=0) >= LARGE
    changes: dict[str, Any] = {}
    if is_band:
        changes["data"] = "deepmath-medium" if is_large else "deepmath-easy"
    if isinstance(budget, BySize):
        changes["work_tokens"] = budget.large if is_large else int(budget)
    return replace(flags, **changes)
