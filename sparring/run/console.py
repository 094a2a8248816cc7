"""What a run prints as it goes: a line for each step, its health, warnings and a summary."""

import re
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any

from grpo import Learner
from sparring.run.budget import Budget
from sparring.run.folder import resume_flags
from sparring.run.health import DISAGREEMENT, Figure, disagrees, numbers_checkup, table
from sparring.run.logs import StepLog
from sparring.run.meter import Cost, cost_figures
from sparring.system import ranks
from sparring.system.hardware import dtype_name

PATIENCE = 5  # steps in a row that must go wrong before the run says so
# The metrics of an evaluation that are printed as the run goes, and those that are at its end.
HEADLINES = r"\w+/(\w+/(return|blind_baseline|welfare|equality|intent_kept)|perfect_moves"
HEADLINES += r"|(exploitability|nash_conv)\w*)|constant_answer|(validation/)?(draft_)?RESULT"
SUMMARY = rf"(?!validation)({HEADLINES})|.*forfeits|([ab]/|._then_./)RESULT|score|b_drafts"
SUMMARY += r"|RESULT_\w+|rescued|spoiled|improved|worsened|unscored|rewards/[^/]+"
SUMMARY += r"|\w+_overlap|\w+_tokens"


def shown(pattern: str, names: Collection[str]) -> list[str]:
    """RESULT stands for pass@1, or for the score if no reply is right or wrong."""
    result = "pass@1" if any("pass@1" in name for name in names) else "score"
    matching = filter(re.compile(pattern.replace("RESULT", result)).fullmatch, names)
    ends = {name + end for name in names for end in ("_low", "_high")}  # of intervals
    return [name for name in matching if name not in ends]


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def whole_run(seconds: float, steps: float) -> Figure:
    counted = "1 step" if round(steps) == 1 else f"{steps:.0f} steps"
    value = f"about {seconds / 3600:.3g} hours for {counted} and the evaluations"
    return Figure("the whole run", value)


class Console:
    def __init__(self, budget: Budget, learner: Learner):
        self.budget, self.learner = budget, learner
        self.steps_shown = 0
        self.recent_seconds: deque[float] = deque(maxlen=10)  # of the latest steps
        # For each warning, the steps in a row that have given cause for it.
        self.streaks: Counter[str] = Counter()
        self.bar = ranks.progress("run", budget.steps, " steps", initial=budget.spent.steps)

    def close(self) -> None:
        self.bar.close()

    def show_step(self, log: StepLog, cost: Cost) -> None:
        """The first step shows the run's health, and the second what it will cost."""
        budget, step = self.budget, self.budget.spent.steps
        self.steps_shown += 1
        if self.steps_shown == 2:  # the first also warmed up the engine
            self.recent_seconds.clear()
        self.recent_seconds.append(cost.seconds)
        to_go = budget.seconds_to_go(fmean(self.recent_seconds), budget.spent.evaluation_pace)
        whole, steps = budget.elapsed() + to_go, step + budget.steps_left()

        dtype = dtype_name(self.learner.model.dtype)
        is_only_step = self.steps_shown == 1 and not budget.lasts()
        if self.steps_shown == 1:
            ranks.say(table([*numbers_checkup(log.metrics, dtype), *log.checkup()]))
        if self.steps_shown == 2 or is_only_step:
            figures = cost_figures(cost, self.learner, log.turns)
            ranks.say(table([*figures, whole_run(whole, steps)]))

        line = f"step {step}/~{steps:.0f}" if budget.steps is None else f"step {step}/{steps}"
        for name in log.headlines:
            if name in log.metrics:
                line += f"  {name} {log.metrics[name]:.3f}"
        if self.steps_shown > 1:
            line += f"  | about {as_time(to_go)} left of {as_time(whole)}"
        ranks.say(line)
        self.bar.total = round(steps)
        self.bar.update()
        alarms = {DISAGREEMENT: disagrees(log.metrics, dtype)} | log.alarms
        for warning, has_cause in alarms.items():
            self.warn_if(has_cause, warning)

    def warn_if(self, has_cause: bool, warning: str) -> None:
        """One bad step means little. A warning waits for several in a row, then comes every 50."""
        streak = self.streaks[warning] + 1 if has_cause else 0
        self.streaks[warning] = streak
        patience = min(PATIENCE, self.budget.steps or PATIENCE)
        if streak % 50 == patience:
            ranks.say(f"warning: since step {self.budget.spent.steps - streak + 1}, {warning}")

    def show_evaluation(self, metrics: Mapping[str, float]) -> None:
        line = f"evaluation at step {self.budget.spent.steps}"
        for name in shown(HEADLINES, metrics):
            line += f"  {name} {metrics[name]:.3f}"
        ranks.say(line)

    def show_summary(
        self, evaluations: Sequence[Mapping[str, Any]], seconds: float, is_comparable: bool
    ) -> None:
        """The first evaluation beside the last, with the result at the top."""
        first, last = evaluations[0], evaluations[-1]
        if not is_comparable:
            ranks.say("\nThe start was tested or scored in another way, so it has no figure.")
            first = {}
        ranks.say(f"\n{'':40}{'before':>9}{'after':>9}")
        results = shown("eval/(draft_)?RESULT", last)
        details = [name for name in shown(f"eval/({SUMMARY})", last) if name not in results]
        for name in results + details:
            cells = [as_cell(first.get(name)), as_cell(last[name])]
            ranks.say(f"{name.removeprefix('eval/'):40}{''.join(cells)}")
        ranks.say("\ndocs/reference.md explains these figures, under Metrics.")
        ranks.say(f"Took {as_time(seconds)}. The run is in {self.budget.flags.out}")

    def show_how_to_go_on(self, saved_step: int) -> None:
        resume = resume_flags(self.budget.flags)
        ranks.say(f"Stopped. The checkpoint is at step {saved_step}. To go on: {resume}")
        if saved_step not in (0, self.budget.steps):
            ranks.say(f"To end it there, with the final evaluation: {resume} --steps {saved_step}")


def as_cell(value: float | None) -> str:
    return f"{'-':>9}" if value is None else f"{value:9.3f}"
