"""MARSHAL (arXiv 2510.15414): one model plays both seats, and a turn is credited with what follows.

Each step:

    1. play a batch of games against itself                          rollout.play
    2. sum each seat's rewards from the end, then centre them        advantage.turn_level
    3. make the better turns likelier                                grpo.Learner.update

A run begins by saying where its flags depart from the paper. The presets are in
sparring/run/presets.py.
"""

import inspect
import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from advantage import ESTIMATORS, less_the_others
from games import GAMES
from grpo import set_loss_weights
from reply import Policy, Turn
from rollout import EVERY_SEAT, VIEWS, Episode, play
from sparring.game_tools.equilibrium import Strategy
from sparring.game_tools.opponents import Opponent
from sparring.measures.games import (
    evaluate,
    opponent_names,
)
from sparring.run import logs, start
from sparring.run.command_line import parse
from sparring.run.pilot import with_pilot
from sparring.run.run import Run
from sparring.run.stored import StoredRun
from sparring.system import ranks
from sparring.system.errors import one_line_errors
from sparring.system.flags import Flags, flag

CONTEXTS = ("state", "chat")
BASELINES = ("seat", "index", "view", "deal")  # each knows more of a turn: see `situation`
LOSS_MEANS = ("turn", "token", "trajectory")


@dataclass
class MarshalFlags(Flags):
    """Train one model by self-play: on one game for a specialist, on several for a generalist."""

    trainer = "marshal"

    games: str = flag("tictactoe,kuhn,mini_hanabi", f"a comma list of {', '.join(GAMES)}")
    episodes: int = flag(64, "games of each kind in a step", least=1, most=10**5)
    opponent: str = flag("self", "or a run's folder, expert, or a game's own, such as random")
    advantage: str = flag("turn", "how a turn is credited", choices=ESTIMATORS)
    baseline: str = flag("seat", "what a turn is compared within", choices=BASELINES)
    shared_baseline: bool = flag(False, "one baseline for all seats")
    context: str = flag("state", "chat keeps a seat's earlier turns in view", choices=CONTEXTS)
    loss_mean: str = flag("turn", "what counts equally in the loss", choices=LOSS_MEANS)
    format_reward: float = flag(0.0, "for each turn in good format")
    brevity_bonus: float = flag(0.0, "for a legal move in 11 tokens; it falls to 0 at 2,048")
    forfeit_penalty: float = flag(10.0, "for a free reply that names no legal move")
    eval_games: int = flag(64, "against each opponent", "run", least=2, most=10**6, free=True)
    view: str = flag("compact", "full spells out the rules, position and moves", choices=VIEWS)
    eval_opponents: str = flag("", "a comma list; if empty, all", "run", free=True)


Trajectory = list[Turn]  # one seat's turns in one game


def train_step(
    run: Run, flags: MarshalFlags, names: list[str], policy: Policy, opponents: dict[str, Opponent]
) -> None:
    # 1. Play. With several GPUs, each takes a share of the games.
    rng = random.Random(f"{flags.seed}/{run.step}")
    episodes = []
    for index in range(flags.episodes):
        for name in names:
            # In self-play the model takes every seat. Against an opponent, it takes each in turn.
            seat = (run.step + index) % GAMES[name].players
            episodes.append(Episode.new(name, rng, (seat,) if opponents else EVERY_SEAT))
    episodes = ranks.split_work(partial(play, policy=policy, opponents=opponents), episodes)

    # 2. Turn rewards into advantages.
    turns = assign_credit(episodes, flags)

    # 3. Learn.
    update = run.learners["policy"].update(turns, run.step)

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
        set_advantages(trajectories, flags)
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


def situation(turn: Turn, index: int, baseline: str) -> list[Hashable]:
    """What a turn shares with those that it is compared with, from the coarsest to the finest."""
    game, scores = turn.game, tuple(turn.game.scores())
    keys: list[Hashable] = [turn.seat, (turn.seat, scores), (turn.seat, scores, index)]
    if baseline in ("view", "deal"):
        keys.append(turn.prompt)
    if baseline == "deal":  # a baseline may know what the seat could not see
        keys.append((repr(game.deal), game.history))
    return keys


def set_advantages(trajectories: list[Trajectory], flags: MarshalFlags) -> None:
    """Trajectories with the same key share a baseline. In MARSHAL the key is the seat."""
    rewards = [[turn.reward for turn in trajectory] for trajectory in trajectories]
    keys = [None if flags.shared_baseline else trajectory[0].seat for trajectory in trajectories]
    estimator: Callable[..., list[list[float]]] = ESTIMATORS[flags.advantage]
    wants_turns = "turns" in inspect.signature(estimator).parameters  # a plug-in's may
    advantages = estimator(rewards, keys, **{"turns": trajectories} if wants_turns else {})
    if flags.baseline != "seat":
        situations = [
            [situation(turn, index, flags.baseline) for index, turn in enumerate(trajectory)]
            for trajectory in trajectories
        ]
        advantages = less_the_others(advantages, situations)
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


@with_pilot
def train(flags: MarshalFlags) -> StoredRun | None:
    """Returns the stored run; or None for a pilot, which stores nothing."""
    run, names, policy, opponents = start.marshal(flags)
    only, strategies = opponent_names(flags.eval_opponents), dict[str, Strategy]()
    with run.open():
        for _ in run.steps():
            if run.training_due():
                train_step(run, flags, names, policy, opponents)
            if run.evaluation_due():
                results, strategies = evaluate(policy, names, flags.eval_games, flags.seed, only)
                run.log_evaluation(results)
        run.summarise()
    logs.say_strategies(strategies)
    return run.stored()


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(MarshalFlags, argv))


if __name__ == "__main__":
    main()
