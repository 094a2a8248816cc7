"""MARSHAL (arXiv 2510.15414): one model plays both seats, and each turn is credited with what followed it.

    1. play a batch of games against itself                       rollout.play
    2. sum each seat's rewards from the end, then centre them     advantage.turn_level
    3. make the better turns likelier                             grpo.Learner.update

docs/methods.md lists where this departs from the paper.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, pstdev
from typing import Any

from advantage import ESTIMATORS
from equilibrium import Strategy
from evaluation.games import HEADLINES, evaluate, evaluation_games, game_names
from evaluation.poker import kuhn_table
from flags import Flags, Presets, flag
from gameplay.views import VIEWS
from games import GAMES
from grpo import weigh
from machinery import ranks
from machinery.command_line import parse
from machinery.errors import UserError, one_line_errors
from machinery.run import Run, evaluations_left
from machinery.start import Start, load_player
from opponents import Opponent, find_opponent, opponents_for
from reply import Turn
from rollout import Episode, play
from training.health import check_games
from training.pilot import Pilot


@dataclass
class MarshalFlags(Flags):
    """Train one model by self-play on strategy games: one game for a specialist, several for a generalist.

    The cpu preset's values below are for Kuhn. Other games get fewer and longer steps: see docs/games.md.
    """

    games: str = flag("tictactoe,kuhn,mini_hanabi", f"a comma list of {', '.join(GAMES)}")
    episodes: int = flag(64, "games of each kind in a step", least=1)
    opponent: str = flag("self", "self; or a fixed one: expert, random, mctsN, perfect, equilibrium, cfr, careful")
    advantage: str = flag("turn", "how a turn is credited", choices=ESTIMATORS)
    shared_baseline: bool = flag(False, "one baseline for both seats")
    context: str = flag("state", "chat keeps a seat's earlier turns in its prompt", choices=("state", "chat"))
    loss_mean: str = flag("turn", "what counts equally in the loss", choices=("turn", "token", "trajectory"))
    format_reward: float = flag(0.0, "for each well-formed turn")
    brevity_bonus: float = flag(0.0, "for a legal move in 11 tokens; it falls to 0 at 2,048")
    forfeit_penalty: float = flag(10.0, "for a free reply that names no legal move")
    eval_games: int = flag(64, "games against each opponent in an evaluation", "run", least=2, free=True)

    view: str = flag("compact", "full spells out the rules, the position and the legal moves", choices=VIEWS)

    @staticmethod
    def adjustments(chosen: Mapping[str, Any]) -> Mapping[str, object]:
        # Kuhn has 12 prompts, however many hands are dealt. In the other games nearly every turn is new.
        if chosen.get("preset") != "cpu" or chosen["games"] == "kuhn":
            return {}
        return CPU_LONGER_GAMES | (CPU_HANABI if "hanabi" in chosen["games"] else CPU_BOARDS)


PRESETS: Presets = {
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "games": "kuhn",
        "steps": 80,
        "episodes": 1024,
        "temperature": 1.0,
        "lr": 2e-4,
        "momentum": 0.0,
        "uniform_kl": 0.06,
        "checkpointing": False,
        "eval_every": 20,
        "eval_games": 1000,
    },
    "gpu": {
        "view": "full",
        "steps": 120,
        "work_tokens": 512,
        "updates": 2,
        "kl": 0.05,
        "uniform_kl": 0.06,
        "eval_every": 30,
    },
    "paper": {
        "model": "Qwen/Qwen3-4B",
        "view": "full",
        "warmup": 0.05,
        "decoding": "free",
        "context": "chat",
        "think_tokens": 4064,
        "loss_mean": "trajectory",
        "format_reward": 0.05,
        "brevity_bonus": 0.5,
        "lora_rank": 0,
        "lr": 1e-6,
        "weight_decay": 0.05,
        "updates": 48,
        "kl": 0.2,
        "eval_every": 50,
    },
}
CPU_LONGER_GAMES = {"episodes": 16, "momentum": 0.9, "eval_every": 0, "eval_games": 32}
CPU_BOARDS = {"steps": 120, "lr": 4e-4, "uniform_kl": 0.03}
CPU_HANABI = {"steps": 24, "lr": 3e-4, "uniform_kl": 0.1}


def shape_rewards(episode: Episode, flags: MarshalFlags) -> None:
    for turn in episode.turns:
        if turn.answer is None:
            turn.reward -= flags.forfeit_penalty
        else:
            brevity = max(0, 1 - (len(turn.samples) - 11) / (2048 - 11))
            turn.reward += flags.format_reward * turn.format_score + flags.brevity_bonus * brevity


def assign_credit(episodes: Sequence[Episode], flags: MarshalFlags) -> list[Turn]:
    """Give every turn its advantage and its weight in the loss. Each game has its own baselines and an equal share."""
    names = dict.fromkeys(episode.name for episode in episodes if episode.turns)
    for episode in episodes:
        shape_rewards(episode, flags)
    for name in names:
        trajectories = [row for e in episodes if e.name == name for seat in (0, 1) if (row := e.trajectory(seat))]
        keys = [None if flags.shared_baseline else row[0].seat for row in trajectories]
        advantages = ESTIMATORS[flags.advantage]([[turn.reward for turn in row] for row in trajectories], keys)
        turns = [turn for row in trajectories for turn in row]
        for turn, advantage in zip(turns, (value for row in advantages for value in row), strict=True):
            turn.advantage = advantage

        if flags.loss_mean == "trajectory":  # the paper's: over tokens, then turns, then trajectories, then seats
            per_seat = Counter(row[0].seat for row in trajectories)
            for row in trajectories:
                weigh(row, 1 / (len(names) * len(per_seat) * per_seat[row[0].seat]))
        else:
            weigh(turns, 1 / len(names), per_token=flags.loss_mean == "token")
    return [turn for episode in episodes for seat in (0, 1) for turn in episode.trajectory(seat)]


def measure(episodes: Sequence[Episode], turns: Sequence[Turn]) -> dict[str, float]:
    metrics = {
        "reply_tokens": fmean(len(turn.samples) for turn in turns),
        "well_formed": fmean(turn.well_formed for turn in turns),
    }
    for name in dict.fromkeys(episode.name for episode in episodes):
        played = [episode for episode in episodes if episode.name == name]
        metrics[f"{name}/forfeits"] = fmean(episode.forfeited_by is not None for episode in played)
        for seat in (0, 1):  # the whole distribution, since it is why the seats need their own baselines
            if returns := [episode.game.scores()[seat] for episode in played if seat in episode.model_seats]:
                key = f"{name}/seat{seat}/return"
                metrics |= {key: fmean(returns), f"{key}_std": pstdev(returns)}
                metrics |= {f"{key}={value:g}": n / len(returns) for value, n in sorted(Counter(returns).items())}
    return metrics


def fixed_opponents(names: Sequence[str], opponent: str) -> dict[str, Opponent]:
    found = {}
    for name in names if opponent != "self" else ():
        if (player := find_opponent(name, opponent)) is None:
            raise UserError(f"{name} has no --opponent {opponent}. Use self, expert, {', '.join(opponents_for(name))}.")
        found[name] = player
    return found


def train(flags: MarshalFlags) -> None:
    names = game_names(flags.games)
    opponents, in_flight = fixed_opponents(names, flags.opponent), max(flags.episodes * len(names), flags.eval_games)
    policy = load_player(Start(flags), names, flags.context == "chat", in_flight, view=flags.view)

    evaluated = fmean(evaluation_games(policy, name, flags.eval_games) for name in names) * (
        1 + evaluations_left(flags)
    )
    run = (Pilot if flags.pilot else Run)(flags, [policy], evaluation_batches=evaluated / flags.episodes)
    strategies: dict[str, Strategy] = {}
    with run.open("marshal"):
        for step in run.steps():
            if run.training_due():
                rng = run.rng()
                seats = [((step + index) % 2,) if opponents else (0, 1) for index in range(flags.episodes)]
                episodes = [Episode.new(name, rng, model_seats) for model_seats in seats for name in names]
                episodes = ranks.split_work(partial(play, player=policy, opponents=opponents), episodes)
                turns = assign_credit(episodes, flags)
                metrics = measure(episodes, turns) | run.update("policy", turns)
                transcripts = [episode.transcript() for episode in episodes[: 2 * len(names)]]
                run.log_step(metrics, transcripts, [f"{name}/seat0/return" for name in names] + ["grad_norm"])
                run.check(check_games(episodes, flags))
            if run.evaluation_due():
                results, strategies = evaluate(policy, names, flags.eval_games, flags.seed)
                run.log_evaluation(results, HEADLINES)
        run.summarise(f"{HEADLINES}|.*forfeits")
    if "kuhn" in strategies:
        ranks.say("\n" + kuhn_table(strategies["kuhn"]))


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(MarshalFlags, "marshal", PRESETS, argv))


if __name__ == "__main__":
    main()
