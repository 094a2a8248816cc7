"""What a training step writes to its run's logs, and which checks it gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev

from reply import Turn
from rival import Duel, measure, measure_groups
from rollout import Episode
from training.health import check_duels, check_games
from training.run import Metrics, Run


def measure_games(episodes: Sequence[Episode], turns: Sequence[Turn]) -> dict[str, float]:
    metrics = {
        "reply_tokens": fmean(len(turn.samples) for turn in turns),
        "well_formed": fmean(turn.well_formed for turn in turns),
        "sampled_tokens": sum(len(turn.samples) for turn in turns),
    }
    for name in dict.fromkeys(episode.name for episode in episodes):
        played = [episode for episode in episodes if episode.name == name]
        metrics[f"{name}/forfeits"] = fmean(e.forfeited_by is not None for e in played)
        for seat in range(played[0].game.players):
            returns = [e.game.scores()[seat] for e in played if seat in e.model_seats]
            if not returns:
                continue
            key = f"{name}/seat{seat}/return"
            metrics[key], metrics[f"{key}_std"] = fmean(returns), pstdev(returns)
            # The whole distribution, since it shows why the seats need their own baselines.
            for value, count in sorted(Counter(returns).items()):
                metrics[f"{key}={value:g}"] = count / len(returns)
    return metrics


def log_games(
    run: Run, episodes: Sequence[Episode], turns: Sequence[Turn], update: dict[str, float]
) -> None:
    names = dict.fromkeys(episode.name for episode in episodes)
    transcripts = [episode.transcript() for episode in episodes[: 2 * len(names)]]
    shown = [f"{name}/seat0/return" for name in names] + ["grad_norm"]
    run.log_step(measure_games(episodes, turns) | update, transcripts, shown)
    run.check(check_games(episodes, run.flags))


def log_duels(
    run: Run,
    groups: Sequence[Sequence[Duel]],
    drafter: str,
    updates: Mapping[str, Metrics],
    constant_answer: tuple[str | None, float],
) -> None:
    """`updates` has each adapter's metrics."""
    duels = [duel for group in groups for duel in group]
    metrics = measure(duels) | measure_groups(groups)
    metrics["sampled_tokens"] = sum(len(d.draft.samples) + len(d.challenge.samples) for d in duels)
    for adapter, update in updates.items():
        metrics |= {f"{adapter}/{name}": value for name, value in update.items()}
    metrics["logprob_gap"] = fmean(update["logprob_gap"] for update in updates.values())
    transcripts = [{"drafter": drafter} | duel.transcript() for duel in groups[0]]
    run.log_step(metrics, transcripts, shown=["draft_pass@1", "pass@1", "well_formed"])
    run.check(check_duels(groups, constant_answer, run.flags))
