"""Your own prompts and reward: a short sentence with three given words.

python examples/three_words.py    # it writes words.jsonl
python train_agon.py --data words.jsonl --reward examples/three_words.py:uses_the_words
"""

import json
import random
import re
import sys
from itertools import combinations
from pathlib import Path
from typing import Any

NOUNS = """apple bird boat book bread bridge candle cat chair cloud coat dog door egg farmer fire
fish flower garden hat horse house key king lamp letter milk mirror moon mountain piano queen rain
river road shoe snow spoon star stone table teacher train tree wall window"""
MOST_WORDS = 15


def uses_the_words(completions: list[Any], words: list[list[str]], **others: Any) -> list[float]:
    """The share of the words that it uses. That is halved unless it is one short sentence."""
    scores = []
    for completion, wanted in zip(completions, words, strict=True):
        text = completion[0]["content"].strip()  # the prompts are chats, so this is one too
        written = re.findall(r"[a-z]+", text.lower())
        share = sum(word in written for word in wanted) / len(wanted)
        is_one_sentence = re.fullmatch(r"[A-Z][^.!?:\n]*[.!]", text)
        scores.append(share if is_one_sentence and len(written) <= MOST_WORDS else share / 2)
    return scores


if __name__ == "__main__":
    path = Path("words.jsonl")
    if path.exists():
        sys.exit(f"{path} is already here. Train on it, or move it away to write a new one.")
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for triple in rng.sample(list(combinations(NOUNS.split(), 3)), 2000):
            first, second, third = words = rng.sample(triple, 3)
            text = f"Write a sentence with these three words: {first}, {second}, {third}."
            row = {"prompt": [{"role": "user", "content": text}], "words": words}
            file.write(json.dumps(row) + "\n")
