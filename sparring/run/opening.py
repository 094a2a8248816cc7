"""Before a run's first step: restore its checkpoint, and bring its folder into line with that."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from grpo import Learner
from problems import Split
from sparring.loading.flags import Flags
from sparring.run import checkpoint
from sparring.run.budget import Budget, spent_in_log
from sparring.run.checkpoint import Done
from sparring.run.data import fingerprint_of
from sparring.run.folder import LOGS, read_run, refuse_used
from sparring.run.history import refuse_other_bases, write_config
from sparring.run.log_files import evaluations_in
from sparring.run.seen import write_seen
from sparring.system import ranks
from sparring.system.errors import UserError
from sparring.system.files import cut_log, read_lines


def restore(flags: Flags, learners: Sequence[Learner], budget: Budget) -> Done:
    """The learners and the budget become what they were. A length that is used up is refused."""
    folder = Path(flags.out)
    if not flags.resume:
        return Done()
    refuse_other_bases(folder, learners)
    done = checkpoint.restore(folder, learners)
    spent = done.spent
    if spent is None:
        log = folder / "metrics.jsonl"
        lines = read_lines(log) if log.exists() else []
        saved_lines = [line for line in lines if line["step"] <= done.trained]
        spent = replace(spent_in_log(saved_lines, budget.sizes), steps=done.trained)

    stored = read_run(folder).get("flags", {})
    has_same_budget = (stored.get("hours"), stored.get("tokens")) == (flags.hours, flags.tokens)
    steps = budget.steps
    if steps is None and has_same_budget and (done.trained or stored["steps"] == 0):
        steps = stored["steps"]  # None, unless they have run out or an earlier release planned them
    budget.restore(spent, steps)

    if budget.steps is not None and done.trained > budget.steps:
        raise UserError(f"the run has already done {done.trained} steps. Raise --steps.")
    if steps is None and not budget.lasts():
        if flags.tokens:
            name, used = "--tokens", f"{spent.tokens:,} tokens"
        else:
            name, used = "--hours", f"{budget.spent.seconds / 3600:.2g} hours"
        cause = f"{name} is for the whole run, which has used {used}, and another step does not fit"
        if done.evaluated == stored.get("steps"):
            raise UserError(f"{cause}. Raise it to train on.")
        ranks.say(f"{cause}. So the run ends here. To train on, resume with more.")
    budget.refuse_too_few_hours()
    return done


def prepare_folder(
    flags: Flags,
    learners: Sequence[Learner],
    budget: Budget,
    done: Done,
    seen: Collection[str],
    split: Split | None,
) -> Done:
    """Write config.json, and cut the logs back to the checkpoint."""
    folder = Path(flags.out)
    if not flags.resume:  # another run may have come and gone while the model was loading
        refuse_used(folder)
    write_config(flags, learners, fingerprint_of(split) if split else "", done, budget.steps)
    write_seen(folder, seen)
    sizes = {name: cut_log(folder / name, done.log_bytes[name]) for name in LOGS}
    if sizes != done.log_bytes:  # the logs were shorter than the checkpoint says
        done = replace(done, log_bytes=sizes)
        checkpoint.save(folder, learners, done)
    if flags.resume:
        checkpoint.match_folder(folder, learners, done)
    return done


def lacks_final_evaluation(folder: Path, budget: Budget, done: Done) -> bool:
    """Agon may be told to end on a step that had only one of the smaller evaluations."""
    lacks = False
    if ranks.rank() == 0 and done.evaluated == budget.steps:
        tested = [line["step"] for line in evaluations_in(folder) if "eval/pass@1" in line]
        lacks = budget.steps not in tested
    return ranks.all_gather(lacks)[0]
