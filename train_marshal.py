"""MARSHAL (arXiv 2510.15414): one model plays both seats, and a turn is credited with what follows.

Each step:

    1. play a batch of games against itself                          rollout.play
    2. sum each seat's rewards from the end, then centre them        advantage.turn_level
    3. make the better turns likelier                                grpo.Learner.update

A flag's default is what a bare command gets. There are more flags in model.ModelFlags,
reply.ReplyFlags and grpo.GRPOFlags. --help lists them all, with those for the machine and the run's
folder, and with what each --preset changes. A run begins by saying where it departs from the paper.
"""

import inspect
import random
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from advantage import ESTIMATORS, leave_one_out
from games import GAMES
from grpo import SCHEDULES, Learner, Progress, set_loss_weights
from reply import Policy, Turn
from rollout import EVERY_SEAT, VIEWS, Episode, play
from sparring.game_tools.catalog import ALL_GAMES, FURTHER_GAMES
from sparring.game_tools.opponents import Opponent
from sparring.loading.lab_model import games_model
from sparring.measures.games import checked_games, evaluate, game_names, opponent_names
from sparring.measures.sizes import EvaluationSizes, match_sizes
from sparring.run import start
from sparring.run.asking import AskableRun
from sparring.run.budget import Budget, start_time
from sparring.run.command_line import parse
from sparring.run.flags import Flags, run_flag
from sparring.run.logs import StepLog, games_log, say_strategies
from sparring.run.pilot import pilot
from sparring.run.players import load_match
from sparring.run.run import open_run
from sparring.system import ranks
from sparring.system.errors import UserError, one_line_errors
from sparring.system.flags import flag

GAME_NAMES = ", ".join([*GAMES, *FURTHER_GAMES])
CONTEXTS = ("state", "chat")
# A turn is compared with those that have
#   seat    the same seat, as in the paper
#   index   also the same score so far, and the same turn number
#   view    also the same prompt
#   deal    also the same hidden cards and past moves
BASELINES = ("seat", "index", "view", "deal")
LOSS_MEANS = ("turn", "token", "trajectory")
SHORT_REPLY, LONG_REPLY = 11, 2048  # tokens, between which the paper's bonus for brevity falls to 0


@dataclass
class MarshalFlags(Flags):
    """Train one model by self-play: on one game for a specialist, on several for a generalist."""

    trainer = "marshal"

    games: str = flag("tictactoe,kuhn,mini_hanabi", f"a comma list of {GAME_NAMES}")
    episodes: int = flag(64, "games of each kind in a step", least=1, most=10**5)
    steps: int = run_flag(120, "rounds of playing and learning; 0 only evaluates")
    eval_every: int = run_flag(30, "steps between evaluations; 0: only first and last")
    eval_games: int = run_flag(64, "against each opponent", least=2, most=10**6)
    eval_opponents: str = run_flag("", "a comma list; if empty, all")

    opponent: str = flag("self", "self, expert, a run's folder, or a player such as random")
    view: str = flag("full", "how a game is worded: see games.py", choices=VIEWS)
    context: str = flag("state", "chat keeps a seat's earlier turns in view", choices=CONTEXTS)
    work_tokens: int = flag(512, "budget for the rationale", "replies")

    advantage: str = flag("turn", "how a turn is credited", choices=ESTIMATORS)
    # The paper's is `seat`. It favours Hanabi's early turns, which have more points ahead of them.
    baseline: str = flag("index", "which turns a turn is compared with", choices=BASELINES)
    shared_baseline: bool = flag(False, "one baseline for all seats; implies --baseline seat")
    loss_mean: str = flag("turn", "what counts equally in the loss", choices=LOSS_MEANS)
    format_reward: float = flag(0.0, "for each turn in good format")
    brevity_bonus: float = flag(0.0, "for a short reply: all of it at 11 tokens, and 0 at 2,048")
    forfeit_penalty: float = flag(10.0, "subtracted for a reply that names no legal move")

    kl: float = flag(0.05, "β: weight of the KL to the starting model", "update")
    uniform_kl: float = flag(0.06, "u: weight of the KL from uniform over legal moves", "update")
    schedule: str = flag("cosine", "how the learning rate decays", "update", choices=SCHEDULES)
    warmup: float = flag(0.05, "share of the run over which the rate rises", "update", most=1)
    updates: int = flag(2, "minibatches in a batch, with an optimiser step each", "update", least=1)


def settled(flags: MarshalFlags) -> MarshalFlags:
    """The flags as the run records them. Bad ones are refused before any weights are fetched."""
    checked_games(flags.games)  # it refuses a game unless 20 random plays of it work, and end
    opponent_names(flags.eval_opponents)  # it refuses an unknown one
    if flags.shared_baseline and flags.baseline != "seat":
        raise UserError("--shared-baseline pools the seats, so it needs --baseline seat. Add that.")
    flags = start.prepared(flags)  # it also finds the GPUs, and names the run's folder
    return replace(flags, model=games_model(flags.model, flags.view))  # `lab` becomes a folder


@dataclass
class Setup:
    """All that a step needs."""

    flags: MarshalFlags
    names: list[str]  # of the games
    policy: Policy
    opponents: dict[str, Opponent]  # in each game; none in self-play
    learners: list[Learner]  # only one
    against: list[str]  # the opponents in an evaluation
    sizes: EvaluationSizes


def setup(flags: MarshalFlags) -> Setup:
    """Training, the pilot and the night all begin with this."""
    flags = settled(flags)
    names, against = game_names(flags.games), opponent_names(flags.eval_opponents)

    # Load the model and its sampler. One adapter trains, with a Policy that samples from it and a
    # Learner that holds its optimiser.
    at_once = max(flags.episodes * len(names), flags.eval_games)
    growing_chat = flags.context == "chat"
    policy, opponents = load_match(flags, names, flags.opponent, at_once, growing_chat, flags.view)
    learner = Learner(policy, flags)

    # How much an evaluation will sample, so that --hours can leave time for it.
    sizes = match_sizes(policy, names, flags.eval_games, against, flags.episodes)
    return Setup(flags, names, policy, opponents, [learner], against, sizes)


Trajectory = list[Turn]  # one seat's turns in one game


def train_step(ready: Setup, progress: Progress) -> StepLog:
    """Play, assign credit and learn. Returns what is to be logged."""
    flags, names, policy, opponents = ready.flags, ready.names, ready.policy, ready.opponents
    [learner] = ready.learners

    # 1. Play. Several GPUs share out the games.
    rng = random.Random(f"{flags.seed}/{progress.step}")
    episodes = []
    for index in range(flags.episodes):
        for name in names:
            model_seats: tuple[int, ...] = EVERY_SEAT
            if opponents:  # it is not self-play, so the model takes each seat in turn
                model_seats = ((progress.step + index) % ALL_GAMES[name].players,)
            episodes.append(Episode.new(name, rng, model_seats))
    episodes = ranks.split_work(partial(play, policy=policy, opponents=opponents), episodes)

    # 2. Turn rewards into advantages.
    turns = assign_credit(episodes, flags)

    # 3. Learn.
    update = learner.update(turns, progress)

    return games_log(episodes, turns, update, flags, flags.view)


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
            brevity = max(0, 1 - (len(turn.samples) - SHORT_REPLY) / (LONG_REPLY - SHORT_REPLY))
            turn.reward += flags.format_reward * turn.format_score + flags.brevity_bonus * brevity


def situation(turn: Turn, index: int, baseline: str) -> list[Hashable]:
    """What a turn shares with those that it is compared with, from the coarsest to the finest."""
    game = turn.game
    scores = tuple(game.scores())
    # --baseline index has these three. --baseline seat never comes here.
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
    if "turns" in inspect.signature(estimator).parameters:  # a plug-in's may ask for them
        advantages = estimator(rewards, keys, turns=trajectories)
    else:
        advantages = estimator(rewards, keys)
    if flags.baseline != "seat":  # our addition: take away what the situation alone explains
        situations = [
            [situation(turn, index, flags.baseline) for index, turn in enumerate(trajectory)]
            for trajectory in trajectories
        ]
        advantages = leave_one_out(advantages, situations)
    for trajectory, values in zip(trajectories, advantages, strict=True):
        for turn, advantage in zip(trajectory, values, strict=True):
            turn.advantage = advantage


def share_out_loss(trajectories: list[Trajectory], games: int, loss_mean: str) -> None:
    """Divide one game's share of the loss, 1 / games, among its turns."""
    if loss_mean == "trajectory":  # the paper's: each seat's equal share is split among its games
        per_seat = Counter(trajectory[0].seat for trajectory in trajectories)
        for trajectory in trajectories:
            parts = games * len(per_seat) * per_seat[trajectory[0].seat]
            set_loss_weights(trajectory, share=1 / parts)
    else:
        turns = [turn for trajectory in trajectories for turn in trajectory]
        set_loss_weights(turns, share=1 / games, per_token=loss_mean == "token")


def train(flags: MarshalFlags, script: str = "") -> AskableRun | None:
    """Returns the stored run; or None for a pilot. `script` is the file that a command started."""
    started = start_time(is_command=bool(script))
    ready = setup(flags)
    budget = Budget(ready.flags, started, ready.sizes)
    if flags.pilot:
        pilot(ready.flags, ready.learners, budget, partial(train_step, ready), flags, script)
        return None

    with open_run(ready.flags, ready.learners, budget) as run:  # --resume restores the checkpoint

        def evaluate_and_save() -> None:
            if run.evaluation_is_due():
                results, strategies = evaluate(
                    ready.policy, ready.names, flags.eval_games, flags.seed, ready.against
                )
                run.log_evaluation(results)
                if not budget.lasts():
                    say_strategies(strategies)
            run.save_if_due()

        evaluate_and_save()
        while budget.lasts():  # of --steps, --hours or --tokens
            log = train_step(ready, budget.next_step())
            run.log_step(log)  # it also charges the step's time and tokens to the budget
            evaluate_and_save()
    return AskableRun.find(run.folder)


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(MarshalFlags, argv), script=sys.argv[0] if argv is None else "")


if __name__ == "__main__":
    main()
