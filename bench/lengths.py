"""Real sizes for random weights: the lengths of replies, a model's config and a card's memory."""

import math
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.random_models import SHAPES
from bench.workload import GROUP
from model import Config
from sparring.loading.weights import read_config
from sparring.system.files import write_json

CARD_GIB = 22.5  # what a 24 GB card leaves after the driver and a desktop
# The logarithm of a reply's length: its mean, and its deviations between and within problems. They
# are those of 800 real replies to 100 maths problems, in Qwen3's tokens.
LOG_MEAN, BETWEEN, WITHIN = 5.87, 0.34, 0.15


def drawn_lengths(rng: random.Random) -> Iterator[int]:
    """Eight to a problem."""
    while True:
        mean = rng.gauss(LOG_MEAN, BETWEEN)
        yield from (round(math.exp(rng.gauss(mean, WITHIN))) for _ in range(GROUP))


def shape_config(shape: str) -> Config:
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, "config.json"), SHAPES[shape])
        return read_config(Path(scratch))
