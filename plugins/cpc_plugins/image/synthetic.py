"""Synthetic images of four textures, with rng colors, frequencies and positions."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import PIL.Image

from cpc.kit import Demo

from .decoding import Array

IMAGE_SIZE = 32
TEXTURES: dict[str, Callable[[Array, Array], Array]] = {
    "rows": lambda y, x: np.sin(y),
    "columns": lambda y, x: np.sin(x),
    "checks": lambda y, x: 2 * np.sin(y) * np.sin(x),
    "rings": lambda y, x: np.sin(np.hypot(y, x)),
}


def write_corpus(directory: Path, image_count: int = 100) -> Demo:
    """Write `image_count` images of each texture, in class directories."""
    rng = np.random.default_rng(0)
    for name, texture in TEXTURES.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            center = rng.uniform(0, IMAGE_SIZE, (2, 1, 1))
            frequency = rng.uniform(0.5, 1.5)
            pattern = texture(*frequency * (np.indices((IMAGE_SIZE, IMAGE_SIZE)) - center))[
                ..., None
            ]
            background = rng.uniform(0.3, 0.7, 3)
            amplitude = rng.uniform(-0.25, 0.25, 3)
            values = (
                background + amplitude * pattern + rng.normal(0, 0.12, (IMAGE_SIZE, IMAGE_SIZE, 3))
            )
            image = PIL.Image.fromarray((255 * values.clip(0, 1)).astype(np.uint8))
            image.save(directory / name / f"{index}.png")
    return Demo("synthetic textures, not photographs", directory, "folders")
