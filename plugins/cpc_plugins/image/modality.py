"""The image modality: upright square images with values from 0 to 1."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import PIL.Image

from cpc.kit import (
    Demo,
    Grid,
    PretrainedSource,
    ReadError,
    Recording,
    SampleBlock,
    Shape,
    to_float32,
)

from .colors import LUMINANCE
from .decoding import Array, composite_on_white, decode_image, from_pillow
lazy from .synthetic import write_corpus

_MAX_FLOAT_VALUE = 2
"""For a model of 8-bit images, larger float values are bytes that were not divided by 255."""


class ImageModality(Grid):
    """Reads image files, Pillow images and arrays."""

    bits: Literal[8, 32] | None = None
    """Bits per cached value. If null, 8 unless the training images have more."""

    suffixes = frozenset(
        {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
        | {".avif", ".heic", ".heif", ".tif", ".tiff", ".webp"}
    )
    item_noun = "image"
    class_directories = True

    @property
    def cache_dtype(self) -> type[np.number]:
        return np.uint8 if self.bits == 8 else np.float32

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        augment = {"patch_jitter": {}, "colour_drop": {"chance": 0.25}, "colour_change": {}}
        return super().defaults(shape) | {"augment": augment}

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        augment: dict[str, Any] = dict.fromkeys(cls.defaults(shape)["augment"])
        augment |= {name: {} for name in ("flip", "colour_jitter", "greyscale", "blur")}
        return super().view_defaults(shape) | {"augment": augment}

    @classmethod
    def pretrained(cls, model: PretrainedSource) -> dict[str, Any]:
        size, mean, scale = model.load_image_preprocessing()
        return {
            "input": {"size": size, "channels": len(mean), "mean": mean, "scale": scale},
            "encoder": {"name": "published", **model.get_encoder_settings()},
            "context": {"name": "none"},
            "augment": {"colour_drop": None, "colour_change": None},
        }

    def load(self, path: Path) -> Recording:
        return Recording(lambda: self._check_range(decode_image(path, self.grid_size)))

    def from_memory(self, data: Any, rate: float | None) -> list[Recording]:
        images = data if getattr(data, "ndim", 0) == 4 else [data]
        return [Recording(self._check_range(self._to_array(image))) for image in images]

    def companions(self, path: Path) -> list[Path]:
        return []

    def choose_channel_count(self, counts: Sequence[int]) -> int:
        count = super().choose_channel_count(counts)
        return 3 if count == 1 and 3 in counts else count

    def convert_channels(self, array: Array, channels: int) -> Array:
        if (array.shape[2], channels) == (1, 3):
            return array.repeat(3, axis=2)
        if (array.shape[2], channels) == (3, 1):
            return to_float32(array) @ np.array(LUMINANCE, np.float32)[:, None]
        return super().convert_channels(array, channels)

    def infer_extra_settings(self, arrays: Sequence[Array]) -> dict[str, Any]:
        return {"bits": self.bits or (8 if all(a.dtype == np.uint8 for a in arrays) else 32)}

    def to_rgb(self, grid: SampleBlock) -> SampleBlock:
        if self.bits == 8 and self.width in (1, 3):
            return self.convert_channels(grid, 3).clip(0, 1)
        return super().to_rgb(grid)

    def demo(self, directory: Path) -> Demo:
        return write_corpus(directory)

    def _check_range(self, array: Array) -> Array:
        if array.dtype.kind == "f" and self.bits == 8 and np.abs(array).max() > _MAX_FLOAT_VALUE:
            raise ReadError(f"float values reach {array.max():g}: scale them to between 0 and 1")
        return array

    def _to_array(self, data: Any) -> Array:
        if isinstance(data, PIL.Image.Image):
            return from_pillow(data)
        array = np.asarray(data)
        if array.dtype.kind not in "uf" or array.ndim not in (2, 3) or not array.size:
            raise ReadError(
                "an image needs unsigned integers or floats on two or three axes, not "
                f"{array.dtype} {array.shape}"
            )
        array = np.atleast_3d(array)
        if array.shape[0] < min(array.shape[1:]) and array.shape[2] != self.width:
            array = np.moveaxis(array, 0, 2)  # torch has the channels first.
        return composite_on_white(array) if (array.shape[2], self.channels) == (4, 3) else array
