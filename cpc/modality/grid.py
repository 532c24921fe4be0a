"""`Grid`: the base class for data with two spatial axes."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch.nn import functional as F

from cpc.errors import ReadError, make_no_usable_input_error
from cpc.modality.base import SampleBlock, to_float32
from cpc.modality.defaults import Shape, build_grid_defaults, build_two_view_grid_defaults
from cpc.modality.items import Item
from cpc.modality.loading import FileModality, resolve_statistic, subsample_evenly
from cpc.modality.recording import Array
from cpc.nn.base import Local
from cpc.nn.frontends import ThumbnailBaseline
from cpc.utils.logging import logger
from cpc.utils.settings import ONE_OR_MORE, Names
from cpc.utils.strings import format_count

_SIZE_STEP = 16
_MIN_DEFAULT_SIZE, _MAX_DEFAULT_SIZE = 32, 64


class Grid(FileModality):
    """The base class for two-dimensional data. A subclass defines `suffixes` and `load`.

    A recording's samples have shape `(rows, columns)` or `(rows, columns, channels)`. Each is
    resized to one square size, so that the patches cover all of it. Unsigned integers are scaled
    to the range from 0 to 1.
    """

    size: int | None = Field(None, ge=4, le=2048)
    """The side length to resize to. If null, about that of the training items, from 32 to 64."""
    mean: Annotated[tuple[float, ...], ONE_OR_MORE] = ()
    """The mean of each channel. If empty, it is measured on the training data."""
    scale: Annotated[tuple[PositiveFloat, ...], ONE_OR_MORE] = ()
    """The standard deviation of each channel. If empty, it is measured."""
    channels: PositiveInt | None = None
    """The number of channels. If null, the most common number in the training data."""
    names: Names = ()
    """The channels to read, if recordings name them. If empty, those of the first training item."""

    axes = 2
    typical_length = _MIN_DEFAULT_SIZE
    pooling = "3x3"
    pooled = True
    layer = "latent"
    item_noun: ClassVar[str] = "grid"
    """The word for one item in messages."""

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        return build_grid_defaults(shape)

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        return build_two_view_grid_defaults(shape)

    @property
    def rate(self) -> float:
        return 1.0

    @property
    def width(self) -> int:
        return self.channels or 3

    @property
    def grid_size(self) -> int:
        """`size`, or its upper default before it is fitted."""
        return self.size or _MAX_DEFAULT_SIZE

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.grid_size, self.width

    def read(self, item: Item) -> Iterator[SampleBlock]:
        if item.start or item.end:
            raise ReadError(f"a {self.item_noun} has no start or end")
        array = _resize_grid(self._load_array(item), self.grid_size)
        yield to_float32(self.convert_channels(array, self.width))

    def fitted(self, items: Sequence[Item]) -> Self:
        modality = self
        thumbnails, sizes = [], []
        error_message = ""
        for item in subsample_evenly(items):
            try:
                names = modality.names or tuple(modality.load_recording(item).channels)
                modality = modality.model_copy(update={"names": names})
                array = modality._load_array(item)
                thumbnails.append(_resize_grid(array, _MIN_DEFAULT_SIZE))
                sizes.append(min(array.shape[:2]))
            except ReadError as error:
                error_message = error_message or f"{item}: {error}"
        if not thumbnails:
            raise make_no_usable_input_error("training items", error_message)

        channels = self.channels or self.choose_channel_count([x.shape[2] for x in thumbnails])
        converted = []
        for array in thumbnails:
            try:
                converted.append(to_float32(self.convert_channels(array, channels)))
            except ReadError as error:
                error_message = str(error)
        if not converted:
            raise make_no_usable_input_error("training items", error_message)

        median_size = round(float(np.median(sizes)) / _SIZE_STEP) * _SIZE_STEP
        size = self.size or min(max(median_size, _MIN_DEFAULT_SIZE), _MAX_DEFAULT_SIZE)
        channel_text = format_count(channels, "channel")
        logger.info("Each %s is read at %d by %d, in %s.", self.item_noun, size, size, channel_text)
        values = np.reshape(converted, (-1, channels)).astype(np.float64)
        mean = [float(f"{value:.6g}") for value in values.mean(0)]
        scale = [float(f"{value:.6g}") or 1.0 for value in values.std(0)]
        settings = dict(modality) | {"size": size, "channels": channels}
        settings["mean"] = resolve_statistic("mean", self.mean, mean)
        settings["scale"] = resolve_statistic("scale", self.scale, scale)
        return self.model_validate(settings | self.infer_extra_settings(thumbnails))

    def convert_channels(self, array: Array, channels: int) -> Array:
        """Return `array` with `channels` channels on its last axis, or raise `ReadError`."""
        if array.shape[2] != channels:
            actual = format_count(array.shape[2], "channel")
            raise ReadError(f"it has {actual}, and the model reads {channels}")
        return array

    def choose_channel_count(self, channel_counts: Sequence[int]) -> int:
        """Return the model's channel count from those of the training items."""
        return max(channel_counts, key=channel_counts.count)

    def infer_extra_settings(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """Return a subclass's fitted settings, from thumbnails of some training items."""
        return {}

    def format_sample_count(self, samples: float) -> str:
        return format_count(round(samples / self.grid_size), self.item_noun)

    def baselines(self, hop: int) -> dict[str, Local]:
        return {"pixels": ThumbnailBaseline(self.width)}

    def to_rgb(self, grid: SampleBlock) -> SampleBlock:
        """Convert a grid to shape `(rows, columns, 3)` with values from 0 to 1, for the report."""
        rescaled = 0.5 + (grid - self.mean) / self.scale / 5
        rgb: SampleBlock = rescaled[..., [0, 1, 2] if self.width > 2 else [0, 0, 0]].clip(0, 1)
        return rgb

    def _load_array(self, item: Item) -> Array:
        """Return the item at its original size, with shape `(rows, columns, channels)`."""
        recording = self.load_recording(item)
        array = np.atleast_3d(np.concatenate(list(recording.iter_blocks())))
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ReadError("it contains NaN or infinity, and a grid can have no missing values")
        if recording.channels and self.names:
            return recording.select_channels(self.names, array)
        if 4 * len(array) <= min(array.shape[1:]) and array.shape[2] != self.channels:
            raise ReadError(
                f"read as {array.shape}: put the channels last, or set `input.channels`"
            )
        return array


def _resize_grid(array: Array, size: int) -> Array:
    if array.ndim != 3 or not array.size:
        raise ReadError(f"read as {array.shape}, not as (rows, columns, channels)")
    if array.shape[:2] == (size, size):
        return array
    if array.dtype != np.uint8:  # torch has a much faster kernel for uint8.
        array = to_float32(array)
    values = torch.tensor(np.ascontiguousarray(array))
    resized = F.interpolate(values[None].movedim(3, 1), size, mode="bilinear", antialias=True)
    return resized[0].movedim(0, 2).numpy()
