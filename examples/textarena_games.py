"""Each TextArena game, as textarena_NAME_for_PLAYERS. It needs `pip install textarena`.

python train_marshal.py --plugin examples/textarena_games.py --games textarena_TicTacToe_v0_for_2

TextArena has no call for the legal moves, so every move is free text, and the game itself deals
with a bad one. Only the move is passed on, never the reasoning before it.
Some games fetch data or call a hosted model, and long ones need --context-tokens.
"""

import random
import re
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import textarena
from textarena.envs.registration import ENV_REGISTRY

from games import GAMES, Game


class Position(NamedTuple):
    seat: int
    observation: str
    rewards: dict[int, float] | None  # they come only at the end


class TextArena(Game):
    """The deal is a seed. A position is found by playing the game again from its start."""

    rules = "You are playing a game. Its rules are below. Write your move in square brackets."
    id: ClassVar[str]

    @classmethod
    def new(cls, rng: random.Random) -> Self:
        return cls((str(rng.getrandbits(31)),))

    @cached_property
    def position(self) -> Position:
        outside = random.getstate()  # reset() seeds Python's global generator
        try:
            env = textarena.make(self.id)
            env.reset(num_players=self.players, seed=int(self.deal[0]))
            for move in self.history:
                env.get_observation()  # its wrappers keep what each seat has been told
                is_over, _ = env.step(move)
                if is_over:
                    rewards, _ = env.close()
                    return Position(0, "", rewards)
            seat, observation = env.get_observation()
            return Position(seat, observation, None)
        finally:
            random.setstate(outside)

    @property
    def seat(self) -> int:
        return self.position.seat

    @property
    def free_text(self) -> bool:
        return True

    def moves(self) -> tuple[str, ...]:
        """For the random opponent: whatever the latest line with examples has in brackets."""
        if self.position.rewards is not None:
            return ()
        for line in reversed(self.position.observation.splitlines()):
            bracketed = re.findall(r"\[(?!GAME\]|Player \d+\])[\w ,-]+\]", line)
            if bracketed and not line.startswith("[Player"):
                return tuple(dict.fromkeys(bracketed))
        return ("[pass]",)

    def view(self) -> str:
        return self.position.observation

    def scores(self) -> tuple[float, ...]:
        rewards = self.position.rewards or {}
        return tuple(rewards.get(seat, 0) for seat in range(self.players))


for id_ in ENV_REGISTRY:
    for players in range(1, 7):  # a game refuses a number that it cannot seat, when it is tried
        name = re.sub(r"\W", "_", f"textarena_{id_}_for_{players}")
        attributes = {"id": id_, "players": players, "__module__": __name__}
        # It is a global too, so that its games can be sent from one GPU's process to another's.
        if not id_.endswith(("-raw", "-train")):
            GAMES[name] = globals()[name] = type(name, (TextArena,), attributes)
