"""Three seats and free text: one proposes how to share ten coins, and the other two vote.

python train_marshal.py --plugin examples/share.py --games share
"""

import re

from games import GAMES, Game


class Share(Game):
    rules = (
        "Three players share 10 coins. The proposer says how many each of the two voters is to "
        "get, and may add a message. If a voter accepts, the proposer keeps the rest. If both "
        "refuse, nobody gets anything."
    )
    players = 3

    @property
    def free_text(self) -> bool:
        return not self.history  # the proposal is free text, and the votes are not

    @property
    def offer(self) -> int:
        return int(self.history[0].partition(":")[0])

    def read(self, text: str) -> str | None:
        """The first number is the offer, and the whole line is the message."""
        number = re.search(r"[0-9]+", text)
        return f"{number[0]}: {text}" if number and number[0] in [*"012345"] else None

    def moves(self) -> tuple[str, ...]:
        if self.free_text:
            return ("3: that is fair to us all", "1: it is better than nothing")  # examples
        return ("accept", "refuse") if len(self.history) < self.players else ()

    def view(self) -> str:
        if self.free_text:
            return "You propose. Name a number from 0 to 5, and add a message if you like."
        message = self.history[0].partition(": ")[2]
        return f'You vote. Each voter is offered {self.offer}. The proposer says: "{message}"'

    def scores(self) -> tuple[float, ...]:
        if self.moves() or "accept" not in self.history[1:]:
            return (0, 0, 0)
        return (10 - 2 * self.offer, self.offer, self.offer)


GAMES["share"] = Share
