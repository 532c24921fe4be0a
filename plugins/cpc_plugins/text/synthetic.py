"""Synthetic documents on four topics, each of which favors a quarter of the pseudowords."""

from itertools import product
from pathlib import Path

import numpy as np

from cpc.kit import Demo

TOPICS = "north", "east", "south", "west"
_WORDS = ["".join(letters) for letters in product("bdklmnst", "aeiou", "lmnrs")]


def write_corpus(directory: Path, documents: int = 20, sentences: int = 30) -> Demo:
    """Write `documents` files of `sentences` sentences for each topic, in class directories."""
    rng = np.random.default_rng(0)
    for index, topic in enumerate(TOPICS):
        (directory / topic).mkdir(parents=True, exist_ok=True)
        weights = np.where(np.arange(len(_WORDS)) % len(TOPICS) == index, 4, 1)
        for document in range(documents):
            lengths = rng.integers(4, 12, sentences)
            lines = [" ".join(rng.choice(_WORDS, n, p=weights / weights.sum())) for n in lengths]
            text = " ".join(f"{line.capitalize()}." for line in lines)
            (directory / topic / f"{document}.txt").write_text(text, encoding="utf-8")
    return Demo("made-up words, not a language", directory, "folders")
