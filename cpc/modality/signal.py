"""`Signal` and `Channels`: the base classes for multichannel data with a time axis."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import PositiveFloat
lazy from sklearn.preprocessing import StandardScaler

from cpc.errors import ReadError, make_no_usable_input_error
from cpc.modality import defaults
from cpc.modality.base import Modality, SampleBlock, StreamReader, read_validated_blocks
from cpc.modality.defaults import Shape
from cpc.modality.items import Item
from cpc.modality.loading import FileModality, resolve_statistic, subsample_evenly
from cpc.modality.recording import Array, Recording
from cpc.nn.base import Local
from cpc.nn.frontends import RollingStatistics
from cpc.utils.logging import logger
from cpc.utils.settings import ONE_OR_MORE, Names
from cpc.utils.strings import format_count

MAX_RATE_RATIO = 64
"""The largest factor by which a recording's sample rate may differ from the model's."""
_MAX_BLOCK_VALUES = 1 << 18
_STATISTICS_BLOCK_COUNT = 16
"""The number of blocks of each item that contribute to the normalization statistics."""


class Channels(Modality):
    """Named channels that are standardized with training statistics. NaN marks missing samples.

    This class has the settings and default model of `Signal`, but no reader. A subclass implements
    `read`, and fills in the settings in `fitted`.
    """

    sample_rate: PositiveFloat | None = None
    """The model's samples per second. If null, the most common rate in the training data."""
    channels: Names = ()
    """The channels to read, by name. If empty, the most common set in the training data."""
    mean: Annotated[tuple[float, ...], ONE_OR_MORE] = ()
    """The mean of each channel. If empty, it is measured on the training data."""
    scale: Annotated[tuple[PositiveFloat, ...], ONE_OR_MORE] = ()
    """The standard deviation of each channel. If empty, it is measured."""
    roughness: Annotated[tuple[PositiveFloat, ...], ONE_OR_MORE] = ()
    """The typical sample-to-sample difference of each scaled channel. If empty, it is measured."""

    pooling = "max-min-std-positive-crossings-trend"
    blank = math.nan

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        return defaults.build_sequence_defaults(shape, defaults.choose_frame_hop(shape))

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        return defaults.build_two_view_defaults(shape, defaults.choose_frame_hop(shape))

    @property
    def rate(self) -> float:
        return self.sample_rate or 1.0

    @property
    def width(self) -> int:
        return len(self.channels) or 1

    def refit_statistics(self, items: Sequence[Item], unfitted: Self) -> Self:
        configured = {name: getattr(unfitted, name) for name in ("mean", "scale", "roughness")}
        return self.model_copy(update=configured).fitted(items)

    def scaled(self, values: torch.Tensor) -> torch.Tensor:
        # Rounding a large mean to float32 would lose most digits of the result, and MPS has no
        # float64. So the mean is subtracted in two terms: its float32 value and the remainder.
        mean = np.array(self.mean or [0.0])
        rounded = mean.astype(np.float32)
        x = values.to(torch.promote_types(values.dtype, torch.float32))
        x = x - x.new_tensor(rounded.tolist()) - x.new_tensor((mean - rounded).tolist())
        return (x / x.new_tensor(self.scale or 1.0)).to(values.dtype)

    def input_names(self) -> Sequence[str]:
        return self.channels

    def format_sample_count(self, samples: float) -> str:
        if self.sample_rate:
            return super().format_sample_count(samples)
        return format_count(round(samples), "sample")

    def baselines(self, hop: int) -> dict[str, Local]:
        return {"statistics": RollingStatistics(self.width, hop)}


class Signal(Channels, FileModality):
    """The base class for data with a time axis. A subclass defines `suffixes` and `load`.

    A recording's samples have shape `(time, ...)`, and further axes are flattened into channels.
    This class selects the channels, standardizes them and resamples to the model's rate.
    """

    def read(self, item: Item) -> Iterator[SampleBlock]:
        recording = self.load_recording(item)
        rate = self._validate_rate(recording.rate or self.rate)
        blocks = slice_blocks(recording.iter_blocks(), item.start * rate, item.end_or_inf * rate)
        return self.resampled((self._normalize_block(recording, block) for block in blocks), rate)

    def feed(self, rate: float | None) -> StreamReader:
        stream_rate = self._validate_rate(rate or self.rate)

        def convert_chunk(recording: Recording) -> SampleBlock:
            if recording.rate not in (None, stream_rate):
                raise ReadError(f"its rate is {recording.rate:g}, not the stream's {stream_rate:g}")
            blocks = [self._normalize_block(recording, block) for block in recording.iter_blocks()]
            if np.isinf(samples := np.concatenate(blocks)).any():
                raise ReadError("it contains infinity")
            return samples

        return self.feed_recordings(convert_chunk, rate)

    def fitted(self, items: Sequence[Item]) -> Self:
        items = subsample_evenly(items)
        first_error = ""
        layouts = Counter[tuple[float | None, tuple[str, ...]]]()
        for item in items:
            try:
                layouts[_get_layout(self.load_recording(item))] += 1
            except ReadError as error:
                first_error = first_error or f"{item}: {error}"
        rate, names = max(layouts, key=layouts.__getitem__, default=(None, ()))
        layout = {"sample_rate": self.sample_rate or rate, "channels": self.channels or names}
        unscaled = self.model_validate(dict(self) | layout | {"mean": (), "scale": ()})

        values, differences = StandardScaler(), StandardScaler()
        for item in items if layouts else []:
            try:
                for block in islice(read_validated_blocks(unscaled, item), _STATISTICS_BLOCK_COUNT):
                    with np.errstate(invalid="ignore"):  # A channel may be entirely missing.
                        values.partial_fit(block.astype(np.float64))
                        differences.partial_fit(np.diff(block, axis=0, prepend=np.nan))
            except ReadError as error:
                first_error = first_error or f"{item}: {error}"
        if not hasattr(values, "scale_"):
            raise make_no_usable_input_error("training items", first_error)

        settings = dict(unscaled)
        settings["mean"] = self._resolve_statistic("mean", values.mean_, 0)
        settings["scale"] = self._resolve_statistic("scale", values.scale_, 1)
        roughness = differences.scale_ / (settings["scale"] if self.scale else values.scale_)
        settings["roughness"] = self._resolve_statistic("roughness", roughness, 1)
        rate_text = f" at {unscaled.rate:g} samples per second" if unscaled.sample_rate else ""
        logger.info("Reading %s%s.", format_count(unscaled.width, "channel"), rate_text)
        return self.model_validate(settings)

    def _resolve_statistic(self, name: str, measured: Array, nan: float) -> list[float]:
        rounded = [float(f"{value:.9g}") for value in np.nan_to_num(measured, nan=nan)]
        return resolve_statistic(name, getattr(self, name), rounded)

    def _validate_rate(self, rate: float) -> float:
        low, high = self.rate / MAX_RATE_RATIO, self.rate * MAX_RATE_RATIO
        if not low <= rate <= high:
            supported = f"[{low:g}, {high:g}] Hz for `input.sample_rate={self.rate:g}`"
            raise ReadError(f"its rate of {rate:g} Hz is outside the supported range {supported}")
        return rate

    def _normalize_block(self, recording: Recording, block: Array) -> SampleBlock:
        """Select and standardize the channels: by name, or by position if either side has none."""
        block = block.reshape(len(block), math.prod(block.shape[1:]))
        is_unnamed = self.channels == _make_default_channel_names(self.width)
        if recording.channels and (not is_unnamed or "1" in recording.channels):
            block = recording.select_channels(self.channels, block)
        if block.shape[1] != self.width:
            actual = format_count(block.shape[1], "channel")
            raise ReadError(f"it has {actual}, and the model reads {self.width}")
        return np.asarray((block - np.array(self.mean or 0.0)) / (self.scale or 1.0), np.float32)


def slice_blocks(arrays: Iterable[Array], start: float, stop: float) -> Iterator[Array]:
    """Yield samples `start` to `stop` of consecutive `arrays`, in blocks of bounded size.

    Raises:
        ReadError: The arrays end before `start`, or more than one sample before a finite `stop`.
    """
    offset = 0
    for array in arrays:
        first, last = (round(min(max(bound - offset, 0), len(array))) for bound in (start, stop))
        length = max(1, _MAX_BLOCK_VALUES // max(1, math.prod(array.shape[1:])))
        yield from (
            array[index : min(index + length, last)] for index in range(first, last, length)
        )
        offset += len(array)
        if offset >= stop:
            return
    if offset <= start or offset + 1 < stop < math.inf:
        detail = ", too few for its start and end" if offset else ""
        raise ReadError(f"it has {format_count(offset, 'sample')}{detail}")


def _make_default_channel_names(channel_count: int) -> tuple[str, ...]:
    return tuple(map(str, range(1, channel_count + 1)))


def _get_layout(recording: Recording) -> tuple[float | None, tuple[str, ...]]:
    """Return the sample rate and the channel names."""
    shape = next(recording.iter_blocks(), np.zeros(0)).shape
    if not recording.channels and len(shape) == 2 and 16 * shape[0] <= shape[1]:
        raise ReadError(f"read as {shape}: put time first or, if it is, name the channels")
    names = tuple(recording.channels) or _make_default_channel_names(math.prod(shape[1:]))
    return recording.rate, names
