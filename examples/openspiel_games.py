"""Each of OpenSpiel's turn-based games, as openspiel_NAME. It needs `pip install open_spiel`.

python train_marshal.py --plugin examples/openspiel_games.py --games openspiel_tic_tac_toe

OpenSpiel has no text of its rules, so the model is told only a game's name.
"""

import random
import string
from functools import cached_property
from typing import Any, ClassVar, Self

import pyspiel

from games import GAMES, Game

SIGNS = string.ascii_letters + string.digits + string.punctuation  # each is one token in the lab


class OpenSpiel(Game):
    """The deal is a seed, from which every chance event follows."""

    game: ClassVar[Any]

    @classmethod
    def new(cls, rng: random.Random) -> Self:
        return cls((str(rng.getrandbits(64)),))

    def after_chance(self, state: Any) -> Any:
        while state.is_chance_node():
            actions, chances = zip(*state.chance_outcomes(), strict=True)
            rng = random.Random(f"{self.deal[0]}/{state.move_number()}")
            state.apply_action(rng.choices(actions, chances)[0])
        return state

    @cached_property
    def state(self) -> Any:
        state = self.after_chance(self.game.new_initial_state())
        for move in self.history:
            state = self.after_chance(state.child(actions_in(state)[move]))
        return state

    @cached_property
    def actions(self) -> dict[str, int]:
        return actions_in(self.state)

    def after(self, move: str) -> Self:
        later = super().after(move)
        # One step from here is quicker than the whole game from its start.
        vars(later)["state"] = self.after_chance(self.state.child(self.actions[move]))
        return later

    @property
    def seat(self) -> int:
        return max(self.state.current_player(), 0)

    def moves(self) -> tuple[str, ...]:
        return tuple(self.actions)

    def view(self) -> str:
        kind = self.game.get_type()
        is_open = kind.information == kind.Information.PERFECT_INFORMATION
        if is_open:
            return f"You are player {self.seat}.\n{self.state}"
        if kind.provides_information_state_string:  # all that this seat has seen so far
            return f"You are player {self.seat}.\n{self.state.information_state_string()}"
        return f"You are player {self.seat}.\n{self.state.observation_string()}"

    def facts(self) -> str:
        """The lab's model cannot read a drawn board, so it gets one sign for each true feature."""
        kind = self.game.get_type()
        is_open = kind.information == kind.Information.PERFECT_INFORMATION
        if not (is_open and kind.provides_observation_tensor):
            return self.view()
        features = self.state.observation_tensor()
        if len(features) > len(SIGNS) or not set(features) <= {0, 1}:
            return self.view()
        return "".join(sign for sign, is_true in zip(SIGNS, features, strict=False) if is_true)

    def scores(self) -> tuple[float, ...]:
        return tuple(self.state.returns())


def actions_in(state: Any) -> dict[str, int]:
    """Each legal action under its name. Where two have one name, the later gets its number too."""
    actions: dict[str, int] = {}
    for action in state.legal_actions():
        name = " ".join(state.action_to_string(action).split()) or str(action)
        if name in actions:
            name = f"{name} #{action}"
        actions[name] = action
    return actions


def register(kind: Any) -> None:
    game = pyspiel.load_game(kind.short_name)
    name = f"openspiel_{kind.short_name}"
    attributes = {
        "game": game,
        "rules": f"You are playing {kind.long_name}.",  # OpenSpiel has no text of the rules
        "players": game.num_players(),
        "cooperative": kind.utility == kind.Utility.IDENTICAL,
        "__module__": __name__,
    }
    # It is a global too, so that its games can be sent from one GPU's process to another's.
    GAMES[name] = globals()[name] = type(name, (OpenSpiel,), attributes)


for kind in pyspiel.registered_games():
    # Some games draw their own random numbers, and could not be played again from a seed.
    can_replay = kind.chance_mode != kind.ChanceMode.SAMPLED_STOCHASTIC
    if kind.default_loadable and kind.dynamics == kind.Dynamics.SEQUENTIAL and can_replay:
        register(kind)
