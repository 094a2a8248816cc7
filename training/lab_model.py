"""The lab's model: Qwen3's architecture at about 160,000 parameters, made with no download.

It is an ordinary model folder with random weights, so everything after this file is the code that
trains Qwen3. Its tokenizer has a token for every byte, every move and every fact of a game.
"""

import random
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import constants

from forms import MOVE
from gameplay.facts import FACTS
from machinery.errors import UserError
from training.random_model import WORDS, shape, write_weights, write_word_tokenizer

# A stored run may need this very model. If anything here changes, change the name too.
NAME = "lab-games-1"
SHAPE = shape(hidden=64, mlp=192, layers=2, heads=4, num_key_value_heads=4, head_dim=16)
DEVIATION = 0.06
# Such a model cannot read the rules. Their first letter is enough to tell the games apart.
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content[:1] }}{% else %}{{ m.content }}{% endif %}"
    "{% endfor %}"
)


def fact_words() -> list[str]:
    """Those that turn up in random play. A rarer one is spelled out in bytes."""
    rng, words = random.Random(0), set()
    for kind, facts in FACTS.items():
        for _ in range(1000):
            game = kind.new(rng)
            while game.moves():
                words.update(facts(game))
                game = game.after(rng.choice(game.moves()))
    return sorted(words)


def write_lab_model(folder: Path) -> None:
    words = [MOVE.opener, *(f" {word}" for word in [*WORDS, *fact_words()])]
    vocab = write_word_tokenizer(folder, words, TEMPLATE)
    config = SHAPE | {"vocab_size": vocab, "transformers_version": "5.0.0"}
    write_weights(folder, config, torch.float32, DEVIATION)


def with_lab_model(model: str) -> str:
    """`lab` stands for the lab model's folder, which is made if it is missing and then kept."""
    folder = Path(constants.HF_HOME, "sparring", NAME)
    if model not in ("lab", str(folder)):
        return model
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # whole or absent
                (unfinished := Path(scratch, NAME)).mkdir()
                write_lab_model(unfinished)
                with suppress(OSError):  # another run of a sweep has got there first
                    unfinished.rename(folder)
        except OSError as error:
            raise UserError(
                f"cannot write the lab's model in {folder.parent} ({error.strerror}). "
                "Set HF_HOME to a folder that can be written."
            ) from error
    return str(folder)
