"""What a training step writes to its run's logs, and which checks it gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean, pstdev

from reply import Turn
from rival import Duel
from rollout import Episode, wording
from sparring.game_tools.equilibrium import Strategy
from sparring.measures.duels import measure_duels, measure_groups
from sparring.measures.poker import kuhn_table
from sparring.run.health import check_duels, check_games
from sparring.run.run import Metrics, Run
from sparring.system import ranks


def measure_games(episodes: Sequence[Episode], turns: Sequence[Turn]) -> dict[str, float]:
    metrics = {"reply_tokens": fmean(len(turn.samples) for turn in turns)}
    metrics["well_formed"] = fmean(turn.well_formed for turn in turns)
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


def transcript_of(turn: Turn) -> dict[str, object]:
    names = ("thought", "answer", "well_formed", "cut_off", "reward", "advantage")
    parts = {name: getattr(turn, name) for name in names}
    return parts | {"working": turn.rationale, "tokens": len(turn.samples)}


def game_transcript(episode: Episode, view: str) -> dict[str, object]:
    game, turns = episode.game, []
    for turn in episode.turns:
        _, (_, position) = wording(turn.game, view)
        turns.append({"seat": turn.seat, "prompt": position} | transcript_of(turn))
    movers = {"movers": episode.movers} if game.players > 2 else {}
    scores = list(map(float, game.scores()))
    return {"game": episode.name, "moves": game.history, "scores": scores, "turns": turns, **movers}


def duel_transcript(duel: Duel) -> dict[str, object]:
    first, *between, last = [transcript_of(t) | {"correct": t.correct} for t in duel.turns]
    for line, turn in zip(between, duel.turns[1:], strict=False):  # in a longer protocol
        line["shown"] = turn.shown
    asked = {"question": duel.problem.question, "gold": duel.problem.answer}
    line = {"drafter": duel.draft.adapter, **asked, "draft": first}
    line |= {"between": between} if between else {}
    return line | {"shown": duel.challenge.shown, "challenge": last}


def log_games(
    run: Run, episodes: Sequence[Episode], turns: Sequence[Turn], update: Metrics
) -> None:
    names, view = dict.fromkeys(episode.name for episode in episodes), vars(run.flags)["view"]
    transcripts = [game_transcript(episode, view) for episode in episodes[: 2 * len(names)]]
    shown = [f"{name}/seat0/return" for name in names] + ["grad_norm"]
    metrics = {**measure_games(episodes, turns), **update}
    run.log_step(metrics, transcripts, shown, check_games(episodes, run.flags))


def log_duels(
    run: Run,
    groups: Sequence[Sequence[Duel]],
    updates: Mapping[str, Metrics],  # each adapter's
    constant_answer: tuple[str | None, float],
) -> None:
    metrics = measure_duels(list(chain(*groups))) | measure_groups(groups)
    for adapter, update in updates.items():
        metrics |= {f"{adapter}/{name}": value for name, value in update.items()}
    for name in ("logprob_gap", "entropy"):
        metrics[name] = fmean(update[name] for update in updates.values())
    transcripts = list(map(duel_transcript, groups[0]))
    checkup = check_duels(groups, constant_answer, run.flags)
    run.log_step(metrics, transcripts, ["draft_pass@1", "pass@1", "well_formed"], checkup)


def say_strategies(strategies: Mapping[str, Strategy]) -> None:
    if "kuhn" in strategies:
        ranks.say("\n" + kuhn_table(strategies["kuhn"]))
