"""MARSHAL (arXiv 2510.15414): one model plays both seats, and each turn is credited with what followed it.

    1. play a batch of games against itself                       rollout.play
    2. sum each seat's rewards from the end, then centre them     advantage.turn_level
    3. make the better turns likelier                             grpo.Learner.update

docs/methods.md lists where this departs from the paper.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import ranks
from advantage import turn_level
from errors import UserError, one_line_errors
from evaluation.games import evaluate, kuhn_table
from flags import Flags, Presets, flag, parse
from games import GAMES
from grpo import weigh
from reply import Turn
from rollout import Episode, example_asks, play
from run import Run
from start import Start


@dataclass
class MarshalFlags(Flags):
    """Train one model by self-play on strategy games."""

    games: str = flag("tictactoe,kuhn", f"a comma list of {', '.join(GAMES)}")
    episodes: int = flag(64, "games of each kind in a step", least=1)
    forfeit_penalty: float = flag(10.0, "for a free reply that names no legal move")
    eval_games: int = flag(192, "games of each kind in an evaluation", "run", least=1, free=True)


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
        "eval_every": 10,
        "eval_games": 1000,
    },
    "gpu": {"steps": 160, "think_tokens": 256, "updates": 2, "kl": 0.05, "uniform_kl": 0.1, "eval_every": 40},
    "paper": {
        "model": "Qwen/Qwen3-4B",
        "decoding": "free",
        "think_tokens": 4064,
        "lora_rank": 0,
        "lr": 1e-6,
        "weight_decay": 0.05,
        "updates": 32,
        "kl": 0.2,
        "eval_every": 50,
    },
}


def assign_credit(episodes: Sequence[Episode], flags: MarshalFlags) -> list[Turn]:
    """Give every turn its advantage and its weight in the loss."""
    for episode in episodes:
        if episode.forfeited_by is not None:
            episode.turns[-1].reward -= flags.forfeit_penalty
    trajectories = [episode.trajectory(seat) for episode in episodes for seat in (0, 1)]
    keys = [(episode.name, seat) for episode in episodes for seat in (0, 1)]
    advantages = turn_level([[turn.reward for turn in trajectory] for trajectory in trajectories], keys)
    turns = [turn for trajectory in trajectories for turn in trajectory]
    for turn, advantage in zip(turns, (value for row in advantages for value in row), strict=True):
        turn.advantage = advantage
    weigh(turns)
    return turns


def measure(episodes: Sequence[Episode], turns: Sequence[Turn]) -> dict[str, float]:
    metrics = {
        "reply_tokens": fmean(len(turn.samples) for turn in turns),
        "well_formed": fmean(turn.well_formed for turn in turns),
    }
    for name in dict.fromkeys(episode.name for episode in episodes):
        played = [episode for episode in episodes if episode.name == name]
        metrics[f"{name}/forfeits"] = fmean(episode.forfeited_by is not None for episode in played)
        for seat in (0, 1):
            metrics[f"{name}/seat{seat}/return"] = fmean(episode.game.scores()[seat] for episode in played)
    return metrics


def train(flags: MarshalFlags) -> None:
    names = list(dict.fromkeys(name.strip() for name in flags.games.split(",")))
    if unknown := [name for name in names if name not in GAMES]:
        raise UserError(f"--games has no game {unknown[0]!r}. Choose from {', '.join(GAMES)}.")
    start = Start(flags)
    asks = [ask for name in names for ask in example_asks(name)]
    if flags.decoding == "guided":
        for move in {move for ask in asks for move in ask.moves}:
            start.chat.label(move)  # refuses a move that is not one token
    longest = max(len(start.chat.prompt(ask.messages, start.flags.think_tokens > 0)) for ask in asks)
    context = start.context(longest + longest // 8, "a game's prompt")  # random play may miss the very longest
    [(policy, learner)] = start.load({"policy": 0.0}, context, flags.episodes * len(names))

    run, strategy = Run("marshal", flags, [learner]), None
    for step in run.steps():
        if step > 0:
            rng = run.rng()
            episodes = [Episode.new(name, rng) for _ in range(flags.episodes) for name in names]
            episodes = ranks.split_work(partial(play, policy=policy), episodes)
            turns = assign_credit(episodes, flags)
            metrics = measure(episodes, turns) | learner.update(turns, step)
            transcripts = [episode.transcript() for episode in episodes[: 2 * len(names)]]
            run.log_step(metrics, transcripts, shown=[f"{name}/seat0/return" for name in names] + ["grad_norm"])
        if run.evaluation_due():
            results, strategy = evaluate(policy, names, flags.eval_games, flags.seed)
            run.log_evaluation(results, shown=list(results))
    run.summarise()
    if strategy:
        ranks.say("\n" + kuhn_table(strategy))


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors():
        train(parse(MarshalFlags, "marshal", PRESETS, argv))


if __name__ == "__main__":
    main()
