"""MARSHAL (arXiv 2510.15414): one model plays both seats, and a turn is credited with what follows.

Each step:

    1. play a batch of games against itself                          rollout.play
    2. sum each seat's rewards from the end, then centre them        advantage.turn_level
    3. make the better turns likelier                                grpo.Learner.update

docs/methods.md lists where this departs from the paper.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from advantage import ESTIMATORS
from equilibrium import Strategy
from flags import Flags, Presets, flag
from gameplay.views import VIEWS
from games import GAMES
from grpo import set_loss_weights
from machinery import ranks
from machinery.compat import keep_fields
from machinery.errors import one_line_errors
from opponents import Opponent
from reply import Policy, Turn
from rollout import EVERY_SEAT, Episode, play
from training import by_game, logs, players
from training.command_line import parse
from training.data import inherited, seen_by
from training.evals.games import (
    HEADLINES,
    checked_games,
    evaluate,
    evaluation_games,
    game_names,
    opponent_names,
)
from training.evals.poker import kuhn_table
from training.lab_model import games_model
from training.pilot import new_run, with_pilot
from training.run import Run, evaluations_left
from training.stored import StoredRun

CONTEXTS = ("state", "chat")
LOSS_MEANS = ("turn", "token", "trajectory")


@dataclass
class MarshalFlags(Flags):
    """Train one model by self-play: on one game for a specialist, on several for a generalist."""

    games: str = flag("tictactoe,kuhn,mini_hanabi", f"a comma list of {', '.join(GAMES)}")
    episodes: int = flag(64, "games of each kind in a step", least=1, most=10**5)
    opponent: str = flag("self", "or a run's folder, expert, or a game's own, such as random")
    advantage: str = flag("turn", "how a turn is credited", choices=ESTIMATORS)
    shared_baseline: bool = flag(False, "one baseline for all seats")
    context: str = flag("state", "chat keeps a seat's earlier turns in view", choices=CONTEXTS)
    loss_mean: str = flag("turn", "what counts equally in the loss", choices=LOSS_MEANS)
    format_reward: float = flag(0.0, "for each turn in good format")
    brevity_bonus: float = flag(0.0, "for a legal move in 11 tokens; it falls to 0 at 2,048")
    forfeit_penalty: float = flag(10.0, "for a free reply that names no legal move")
    eval_games: int = flag(
        64, "against each opponent in an evaluation", "run", least=2, most=10**6, free=True
    )
    view: str = flag("compact", "full spells out the rules, position and moves", choices=VIEWS)
    eval_opponents: str = flag(
        "", "a comma list to evaluate against; if empty, all", "run", free=True
    )

    @staticmethod
    def adjustments(chosen: Mapping[str, Any]) -> Mapping[str, object]:
        return by_game.settings_for(chosen.get("preset", "gpu"), chosen.get("games", ""))


PRESETS: Presets = {
    "lab": {
        "model": "lab",
        "device": "cpu",
        "dtype": "float32",
        "view": "facts",
        "games": "tictactoe",
        "steps": 500,
        "episodes": 128,
        "temperature": 1.0,
        "lora_rank": 0,
        "lr": 2e-3,
        "updates": 2,
        "uniform_kl": 0.2,
        "uniform_kl_decay": 0.04,
        "micro_batch_tokens": 16384,
        "checkpointing": False,
        "eval_every": 100,
        "eval_games": 500,
        "eval_opponents": "random,perfect",  # a tree search would take longer than the training
    },
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "games": "kuhn",
        "steps": 80,
        "episodes": 1024,
        "temperature": 1.0,
        "lr": 2e-4,
        "adam_beta1": 0.0,  # momentum lags, which makes self-play circle the equilibrium
        "uniform_kl": 0.06,
        "checkpointing": False,
        "eval_every": 20,
        "eval_games": 1000,
    },
    "gpu": {
        "view": "full",
        "steps": 120,
        "work_tokens": 512,  # and no thinking: a thought that is cut short is worse than none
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

Trajectory = list[Turn]  # one seat's turns in one game


def train_step(
    run: Run, flags: MarshalFlags, policy: Policy, opponents: Mapping[str, Opponent]
) -> None:
    # 1. Play. With several GPUs, each takes a share of the games.
    rng, names = run.rng(), game_names(flags.games)
    episodes = []
    for index in range(flags.episodes):
        for name in names:
            # In self-play the model takes every seat. Against an opponent, it takes each in turn.
            seat = (run.step + index) % GAMES[name].players
            episodes.append(Episode.new(name, rng, (seat,) if opponents else EVERY_SEAT))
    episodes = ranks.split_work(partial(play, player=policy, opponents=opponents), episodes)

    # 2. Turn rewards into advantages.
    turns = assign_credit(episodes, flags)

    # 3. Learn.
    update = run.update("policy", turns)

    logs.log_games(run, episodes, turns, update)


def assign_credit(episodes: Sequence[Episode], flags: MarshalFlags) -> list[Turn]:
    """Give every turn its advantage and its weight in the loss, and return them all."""
    all_turns: list[Turn] = []
    by_game: dict[str, list[Trajectory]] = {}
    for episode in episodes:
        shape_rewards(episode, flags)
        for seat in episode.model_seats:
            if trajectory := episode.trajectory(seat):
                by_game.setdefault(episode.name, []).append(trajectory)
                all_turns += trajectory

    for trajectories in by_game.values():  # each game has its own baselines, and an equal share
        set_advantages(trajectories, flags.advantage, flags.shared_baseline)
        share_out_loss(trajectories, len(by_game), flags.loss_mean)
    return all_turns


def shape_rewards(episode: Episode, flags: MarshalFlags) -> None:
    """Add the paper's rewards for the form of a reply to those that the game has given."""
    for turn in episode.turns:
        if turn.answer is None:
            turn.reward -= flags.forfeit_penalty
        else:
            brevity = max(0, 1 - (len(turn.samples) - 11) / (2048 - 11))
            turn.reward += flags.format_reward * turn.format_score + flags.brevity_bonus * brevity


def set_advantages(trajectories: list[Trajectory], estimator: str, shared_baseline: bool) -> None:
    """Trajectories with the same key share a baseline. In MARSHAL the key is the seat."""
    rewards = [[turn.reward for turn in trajectory] for trajectory in trajectories]
    keys = [None if shared_baseline else trajectory[0].seat for trajectory in trajectories]
    advantages = ESTIMATORS[estimator](rewards, keys)
    for trajectory, values in zip(trajectories, advantages, strict=True):
        for turn, advantage in zip(trajectory, values, strict=True):
            turn.advantage = advantage


def share_out_loss(trajectories: list[Trajectory], games: int, loss_mean: str) -> None:
    """Divide one game's share of the loss, 1 / games, among its turns."""
    if loss_mean == "trajectory":  # the paper's: equal seats, and in each, equal trajectories
        per_seat = Counter(trajectory[0].seat for trajectory in trajectories)
        for trajectory in trajectories:
            parts = games * len(per_seat) * per_seat[trajectory[0].seat]
            set_loss_weights(trajectory, share=1 / parts)
    else:
        turns = [turn for trajectory in trajectories for turn in trajectory]
        set_loss_weights(turns, share=1 / games, per_token=loss_mean == "token")


@with_pilot("marshal", PRESETS)
def train(flags: MarshalFlags) -> StoredRun | None:
    """Returns the stored run; or None for a pilot, which stores nothing."""
    names = checked_games(flags.games)
    only = opponent_names(flags.eval_opponents)
    flags = replace(flags, model=games_model(flags.model))
    seen = seen_by(flags.out) if flags.resume else inherited(flags)
    policy, opponents = players.load_match(flags, names)

    run = new_run(flags, [policy], evaluation_cost(flags, policy))
    strategies: dict[str, Strategy] = {}
    with run.open("marshal", seen):
        for _ in run.steps():
            if run.training_due():
                train_step(run, flags, policy, opponents)
            if run.evaluation_due():
                results, strategies = evaluate(policy, names, flags.eval_games, flags.seed, only)
                run.log_evaluation(results, HEADLINES)
        run.summarise(f"{HEADLINES}|.*forfeits")
    if "kuhn" in strategies:
        ranks.say("\n" + kuhn_table(strategies["kuhn"]))
    return run.stored()


def evaluation_cost(flags: MarshalFlags, policy: Policy) -> float:
    """All of the run's evaluations sample as much as this many steps. It is for the estimate."""
    names = game_names(flags.games)
    games = fmean(evaluation_games(policy, name, flags.eval_games) for name in names)
    return (1 + evaluations_left(flags)) * games / flags.episodes


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(MarshalFlags, "marshal", PRESETS, argv))


# Names from the first release.
measure, fixed_opponents = logs.measure_games, players.fixed_opponents
CPU_LONGER_GAMES = by_game.CPU_LONGER_GAMES
CPU_BOARDS, CPU_HANABI = by_game.CPU_BOARDS, by_game.CPU_HANABI
keep_fields(MarshalFlags, momentum="adam_beta1")

if __name__ == "__main__":
    main()
