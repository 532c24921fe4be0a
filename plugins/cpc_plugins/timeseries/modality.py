"""The time-series modality: normalized channels on a regular grid, with NaN for missing values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor

from cpc import kit
from cpc.kit import Channels, Demo, InMemory, Intervals, Item, ReadError, SampleBlock, Shape

from .io.roles import TableLayout, is_unset
from .io.sources import SUFFIXES, clear_file_cache, load_series, parse_chunk
from .io.tables import convert_to_labels
from .missing import MISSING_MAGNITUDE, MissingValues, get_channel_codes, get_missing_values
from .series import FloatArray, Series
from .statistics import DatasetStatistics
from .streaming import SeriesStreamReader
lazy from .synthetic import write_corpus

MAX_UPSAMPLING, MAX_DOWNSAMPLING = 4, 200
"""The largest factors by which a series is resampled to the model's rate."""
_MAX_NORMALIZED_VALUE = 1e6
"""The number of standard deviations at which values are clipped, so that features stay finite."""
_BLOCK_SIZE = 1 << 18
"""The number of values in each block that `read` yields, summed over channels."""


class TimeSeries(TableLayout, Channels):
    """Multichannel time series from tables, arrays and the UCR and UEA archive formats."""

    sample_rate: PositiveFloat | None = None
    """Steps per second. If null, it is inferred from timestamps; without any, time counts steps."""
    gap: NonNegativeInt = 8
    """The most consecutive absent rows that are masked. A longer gap splits the recording."""
    missing: kit.Names = Field((), exclude_if=is_unset)
    """Missing-value codes, as CODE or CHANNEL=CODE. Detected ones are added, unless one is none."""

    suffixes = SUFFIXES

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        """Return the default model settings, with one frame per step at any sample rate."""
        names = "jitter", "scaling", "time_warp", "channel_dropout"
        defaults = kit.build_sequence_defaults(shape)
        defaults["augment"] = {name: {} for name in names}
        defaults["filter_bank"] = kit.build_filter_bank_defaults(shape)
        defaults["previous"] |= {"filter_bank.filters": 0, "filter_bank.receptive_field": 256}
        return defaults

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        return kit.build_two_view_defaults(shape)

    @model_validator(mode="after")
    def _validate_channel_roles(self) -> Self:
        roles = self.get_explicit_roles()
        for name in self.channels:
            if (role := roles[name.casefold()]) != "channel":
                raise ValueError(f"{name} is in `input.channels`, so its role cannot be {role}")
        try:
            get_channel_codes([entry.rpartition("=")[2] for entry in self.missing], "")
        except ValueError:
            message = f"`input.missing={self.missing}` must list NUMBER, CHANNEL=NUMBER or none"
            raise ValueError(message) from None
        return self

    def expand(self, item: Item) -> Sequence[Item]:
        """Return one item for each gap-free segment of each series in the item's file."""
        all_series = load_series(item, self._layout)
        items = []
        for index, series in enumerate(all_series):
            series_id = "/".join(filter(None, [item.id, series.name]))
            labels = {name: text for name, text in series.labels.items() if isinstance(text, str)}
            segments = series.split_at_gaps(self.gap, item.start, item.end_or_inf)
            items += [
                replace(
                    item,
                    id=f"{series_id}#{ordinal}" if ordinal > 1 else series_id,
                    start=start,
                    end=end if end < math.inf else None,
                    gap=gap,
                    group=series.group,
                    recording_index=index if len(all_series) > 1 else None,
                    origin=item.origin if series.origin is None else series.origin,
                    columns={**labels, **item.columns},
                    memory=item.memory and InMemory(series),
                )
                for ordinal, (start, end, gap) in enumerate(segments, 1)
            ]
        return items

    def fitted(self, items: Sequence[Item]) -> Self:
        """Return a copy with the channels, sample rate and statistics of the training `items`."""
        statistics = DatasetStatistics(self.missing)
        for item in items:
            try:
                series = self._load_series(item)
                rows = series.get_row_slice(item.start, item.end_or_inf, 1 / self.rate)
                statistics.add_series(series, rows)
            except (ReadError, OSError) as error:
                statistics.first_error = statistics.first_error or f"{item}: {error}"
        channels = statistics.select_channels(self._layout)
        rate = self.sample_rate or statistics.get_median_rate()
        kit.logger.info("%s", statistics.format_summary(channels, rate))
        if statistics.ambiguous_number:
            kit.logger.info(
                "The point in '%s' could mark decimals or thousands. Set `input.decimal` to point "
                "for decimals, or to comma for thousands.",
                statistics.ambiguous_number,
            )
        missing = statistics.list_missing_codes(channels)
        settings = dict(self, channels=channels, sample_rate=rate, missing=missing)
        columns = [statistics.columns[name.casefold()] for name in channels]
        for name in ("mean", "scale", "roughness"):
            measured = [float(f"{getattr(column, name):.12g}") for column in columns]
            settings[name] = kit.resolve_statistic(name, getattr(self, name), measured)
        return self.model_validate(settings)

    def read(self, item: Item) -> Iterator[SampleBlock]:
        """Yield normalized blocks of shape `(time, channels)`, resampled to the model's rate."""
        series = self._load_series(item)
        names = self._match_channels(series)
        self._check_period(series.period)
        period = 1 / self.rate
        duration = series.get_duration(period)
        if item.start >= duration or (item.end or 0) > duration + period:
            requested = item.end or item.start
            raise ReadError(f"the series ends at {duration:g} s, before {requested:g} s")
        step_count = max(1, round((min(item.end_or_inf, duration) - item.start) / period))
        block_length = max(1, _BLOCK_SIZE // self.width)
        for offset in range(0, step_count, block_length):
            start = item.start + offset * period
            length = min(block_length, step_count - offset)
            yield self.normalize_block(series.resample(names, start, length, period, self._missing))

    def feed(self, rate: float | None) -> SeriesStreamReader:
        """Return a stream reader for rows that arrive at `rate` Hz, by default the model's rate."""
        self._check_period(rate and 1 / rate)
        return SeriesStreamReader(self, 1 / (rate or self.rate))

    def scaled(self, values: Tensor) -> Tensor:
        rounded = values.float()
        is_code = (rounded.unsqueeze(-2) == rounded.new_tensor(self._missing.codes)).any(-2)
        masked = values.where((values.abs() < MISSING_MAGNITUDE) & ~is_code, math.nan)
        return super().scaled(masked).clamp(-_MAX_NORMALIZED_VALUE, _MAX_NORMALIZED_VALUE)

    def forget(self) -> None:
        clear_file_cache()

    def own_labels(self, item: Item, name: str) -> Intervals | None:
        """Return the column `name` as intervals, or None if it is absent or a model input."""
        series = self._load_series(item)
        column = {key.casefold(): v for key, v in series.labels.items()}.get(name.casefold())
        if column is None:  # A numeric column that the training data lacked has the role `channel`.
            key = {key.casefold(): key for key in series.channels}.get(name.casefold())
            if key is None or key in self._match_channels(series):
                return None
            column = convert_to_labels(series.channels[key])
        if isinstance(column, str):
            start_rows, labels = np.zeros(1, int), np.array([column])
        else:
            start_rows = np.flatnonzero(np.diff(column.codes, prepend=-1))
            labels = np.asarray(column[start_rows], np.str_)
        period = 1 / self.rate
        edges = np.append(series.get_row_times(period)[start_rows], series.get_duration(period))
        edges -= (series.period or period) / 2  # A row's label covers half a step on either side.
        return Intervals(edges[:-1][labels != ""], edges[1:][labels != ""], labels[labels != ""])

    def locate_rows(self, item: Item) -> tuple[NDArray[np.intp], FloatArray]:
        series = self._load_series(item)
        period = 1 / self.rate
        return series.locate_rows(series.get_row_slice(item.start, item.end_or_inf, period), period)

    def format_sample_count(self, samples: float) -> str:
        return kit.format_count(round(samples), "step")

    def demo(self, directory: Path) -> Demo:
        return write_corpus(directory)

    @cached_property
    def _layout(self) -> TableLayout:
        """The settings that affect parsing. They are part of the file cache's key."""
        return TableLayout(**{name: getattr(self, name) for name in TableLayout.model_fields})

    @property
    def _missing(self) -> MissingValues:
        return get_missing_values(self.missing, self.channels, self.mean, self.scale)

    def _load_series(self, item: Item) -> Series:
        return load_series(item, self._layout)[0 if item.memory else item.recording_index or 0]

    def normalize_block(self, values: FloatArray) -> SampleBlock:
        """Standardize and clip `(time, channels)` values with the training statistics."""
        scaled = (values - self.mean) / self.scale
        return np.asarray(scaled.clip(-_MAX_NORMALIZED_VALUE, _MAX_NORMALIZED_VALUE), np.float32)

    def parse_chunk(self, data: Any) -> tuple[Series, FloatArray]:
        """Parse a stream's chunk into a series and its `(time, channels)` values in model order."""
        series = parse_chunk(data, self._layout)
        return series, self._missing.mask_rows(series.stack_channels(self._match_channels(series)))

    def _match_channels(self, series: Series) -> list[str]:
        """Return the series' name for each model channel. Unnamed channels match by position."""
        is_unnamed = all(map(str.isdecimal, self.channels))
        if not series.roles or (is_unnamed and not any(map(str.isdecimal, series.channels))):
            if len(series.channels) != self.width:
                actual = kit.format_count(len(series.channels), "channel")
                raise ReadError(f"it has {actual}, and the model reads {self.width}")
            return list(series.channels)
        names = {name.casefold(): name for name in series.channels}
        absent = [name for name in self.channels if name.casefold() not in names]
        # In long form, a sensor that reported nothing has no rows, and is treated as missing.
        if absent and ("variable" not in series.roles.values() or len(absent) == self.width):
            raise ReadError(f"it has no channel {absent[0]}, only {', '.join(series.channels)}")
        return [names.get(name.casefold(), name) for name in self.channels]

    def _check_period(self, period: float | None) -> None:
        if period is None:
            return
        if self.sample_rate is None and period != 1:
            raise ReadError(
                f"its period is {period:g} s, but the model was trained without a sample rate: "
                "omit the timestamps and `sample_rate`, or train with `input.sample_rate`"
            )
        if not 1 / MAX_DOWNSAMPLING <= period * self.rate <= MAX_UPSAMPLING:
            raise ReadError(
                f"its period of {period:g} s must be from 1/{MAX_DOWNSAMPLING} to {MAX_UPSAMPLING} "
                f"times the model's {1 / self.rate:g} s to be resampled"
            )
