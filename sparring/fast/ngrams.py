"""Guessing the next tokens, with no model: what came after these tokens the last time?

Replies repeat a great deal. A challenge follows its draft, and a group's replies follow each other.
So all prompts and replies go into one table, from each n-gram to the token that last followed it.
A guess comes from the longest n-gram that the table has.

A guess also has a chance of being right. That is how often guesses of its *kind* have been right so
far, where the kind is the n-gram's length and how many times in a row it has had that follower.

>>> from itertools import islice
>>> ngrams = NGrams()
>>> ngrams.read_prompt([1, 2, 3, 4, 9, 2])
>>> [token for token, _ in islice(ngrams.guesses([7, 1, 2]), 3)]
[3, 4, 9]
"""

from collections import Counter
from collections.abc import Iterator, Sequence

LENGTHS = (16, 8, 4, 2, 1)  # of the n-grams
LONGEST_STREAK = 3
MOST_NGRAMS = 2_000_000  # about 300 MB; past this the table starts again
Kind = tuple[int, int]  # an n-gram's length, and its streak


def ngrams_before(ids: Sequence[int], position: int) -> list[int]:
    """Longest first. They are hashed to save memory, as a collision only makes a guess wrong."""
    longest = tuple(ids[max(position - LENGTHS[0], 0) : position])
    return [hash(longest[-length:]) for length in LENGTHS]


class NGrams:
    def __init__(self) -> None:
        self.followers: dict[int, tuple[int, int]] = {}  # n-gram -> a token, and its streak
        self.tried, self.right = Counter[Kind](), Counter[Kind]()

    def read_prompt(self, ids: Sequence[int]) -> None:
        """What the table has already, such as a game's rules, would only lengthen the streaks."""
        if len(self.followers) > MOST_NGRAMS:
            self.followers.clear()
        for position in range(1, len(ids)):
            ngrams, token = ngrams_before(ids, position), ids[position]
            follower, _ = self.followers.get(ngrams[0], (None, 0))
            if token != follower and token >= 0:  # a latent is no token
                self.add(ngrams, token)

    def read_reply(self, ids: Sequence[int], start: int) -> None:
        """The model drew the ids from `start` on, so each also shows whether a guess was right."""
        for position in range(start, len(ids)):
            ngrams, token = ngrams_before(ids, position), ids[position]
            if found := self.look_up(ngrams):
                guess, kind = found
                self.tried[kind] += 1
                self.right[kind] += guess == token
            self.add(ngrams, token)

    def add(self, ngrams: Sequence[int], token: int) -> None:
        for ngram in set(ngrams):  # near the start, several are the same
            follower, streak = self.followers.get(ngram, (token, 0))
            streak = min(streak + 1, LONGEST_STREAK) if follower == token else 0
            self.followers[ngram] = token, streak

    def look_up(self, ngrams: Sequence[int]) -> tuple[int, Kind] | None:
        for length, ngram in zip(LENGTHS, ngrams, strict=True):
            if ngram in self.followers:
                token, streak = self.followers[ngram]
                return token, (length, streak)
        return None

    def guesses(self, ids: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens that may follow, each with the chance that all up to it are right."""
        ids, chance = list(ids[-LENGTHS[0] :]), 1.0
        while found := self.look_up(ngrams_before(ids, len(ids))):
            token, kind = found
            chance *= (self.right[kind] + 0.5) / (self.tried[kind] + 2)  # an untried kind gets 1/4
            yield token, chance
            ids.append(token)
