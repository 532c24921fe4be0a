"""A parsed time series, and its resampling onto a regular time grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpc.kit import ReadError

from .missing import MissingValues

type FloatArray = NDArray[np.float64]
type RowIndices = range | NDArray[np.intp]
type _Mask = MissingValues | None
_EXACT_PERIOD_ROW_COUNT = 1e8
"""The row count over which a declared period must agree with another to be treated as equal."""


@dataclass(frozen=True)
class Series:
    """One series as recorded. Methods use their `period` argument if the series has none."""

    name: str
    channels: Mapping[str, FloatArray]
    """The numeric columns that can be model inputs, in time order. NaN is missing."""
    times: FloatArray | None = None
    """Each row's time in seconds after the first row, whose timestamp is `origin`."""
    origin: Any = None
    """A float, a `datetime64`, or an origin from the `clocks` module."""
    rate: float | None = None
    """Rows per second, if known. It applies only if `times` is None."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """The other columns: a string if constant over the series, or else a pandas `Categorical`."""
    group: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    """The role of each table column. It is empty for arrays, whose channels are named by index."""
    ambiguous_number: str | None = None
    """A cell of the file whose point could separate decimals or thousands."""
    table_rows: RowIndices | None = None
    """The indices of the series' rows in its table, in time order. None is 0, 1, 2 and so on."""
    table_steps: NDArray[np.intp] | None = None
    """In long form, the row of the series that each of `table_rows` belongs to."""

    @classmethod
    def from_array(cls, name: str, values: FloatArray, **fields: Any) -> Series:
        """Build a series from `values` of shape `(channels, time)`."""
        return cls(name, {str(index): row for index, row in enumerate(values)}, **fields)

    def __len__(self) -> int:
        return len(next(iter(self.channels.values())))

    @cached_property
    def period(self) -> float | None:
        """The seconds between rows, or None if unknown."""
        if self.times is None:
            return 1 / self.rate if self.rate else None
        return estimate_period(self.times)

    def split_at_gaps(self, max_gap: int, start: float, end: float) -> list[tuple[float, ...]]:
        """Split the range from `start` to `end` seconds where over `max_gap` rows are absent.

        Returns:
            The start, the end and the duration of the preceding gap of each segment, in seconds.
        """
        segments: list[tuple[float, ...]] = []
        if self.times is not None and self.period is not None:
            last_rows = np.flatnonzero(np.diff(self.times) > (max_gap + 1.5) * self.period)
            starts = self.times[np.append(0, last_rows + 1)].tolist()
            ends = (self.times[last_rows] + self.period).tolist()
            for previous, low, high in zip([0.0, *ends], starts, [*ends, math.inf], strict=True):
                if low < end and high > start:
                    gap = low - previous if low > start else 0.0
                    segments.append((max(low, start), min(high, end), gap))
        return segments or [(start, end, 0.0)]

    def get_row_times(self, period: float) -> FloatArray:
        """Return each row's time in seconds."""
        period = self.period or period
        return np.arange(len(self), dtype=np.float64) * period if self.times is None else self.times

    def get_duration(self, period: float) -> float:
        """Return the seconds from the first row to one period after the last."""
        period = self.period or period
        return len(self) * period if self.times is None else float(self.times[-1]) + period

    def get_row_slice(self, start: float, end: float, period: float) -> slice:
        """Return the rows from `start` to `end` seconds."""
        if start == 0 and end == math.inf:
            return slice(None)
        period = self.period or period
        bounds = np.array([start, end]) - period / 2
        if self.times is None:
            return slice(*np.ceil(bounds / period).clip(0, len(self)).astype(int))
        return slice(*self.times.searchsorted(bounds))

    def locate_rows(self, rows: slice, period: float) -> tuple[NDArray[np.intp], FloatArray]:
        """Return the table indices and the times of the table rows that `rows` were built from."""
        indices = np.asarray(range(len(self)) if self.table_rows is None else self.table_rows)
        times = self.get_row_times(period)
        if self.table_steps is not None:
            times = times[self.table_steps]
            rows = slice(*self.table_steps.searchsorted(rows.indices(len(self))[:2]))
        return indices[rows], times[rows]

    def stack_channels(self, names: Sequence[str], rows: slice = slice(None)) -> FloatArray:
        """Return `rows` of the channels `names` as `(time, channels)`. Absent channels are NaN."""
        values = np.empty((len(range(len(self))[rows]), len(names)))
        for index, name in enumerate(names):
            values[:, index] = self.channels[name][rows] if name in self.channels else np.nan
        return values

    def resample(
        self, names: Sequence[str], start: float, steps: int, period: float, missing: _Mask = None
    ) -> FloatArray:
        """Return `(steps, channels)` values, one row every `period` seconds from `start`.

        The codes in `missing` become NaN before any averaging.
        """
        source_period = self.period or period
        # The precision of an estimated period is limited by the length of the series.
        row_count = _EXACT_PERIOD_ROW_COUNT if self.times is None else len(self)
        if abs(source_period - period) * row_count < period / 2:
            return self._snap_to_grid(names, start, steps, period, missing)
        # Each step is a box-filter average, which equals linear interpolation when upsampling.
        ratio = period / source_period
        box = max(ratio, 1)
        phase = self._get_nearest_row_time(start, source_period)
        first = phase + (math.floor((start - phase) / source_period - box) - 1) * source_period
        centers = (start - first) / source_period + ratio * np.arange(steps) + 0.5
        row_count = math.ceil(centers[-1] + box)
        values = self._snap_to_grid(names, first, row_count, source_period, missing)
        total, weight = (
            _integrate_steps(x, centers + box / 2) - _integrate_steps(x, centers - box / 2)
            for x in (np.nan_to_num(values), 1.0 - np.isnan(values))
        )
        return np.where(weight > 0.25 * box, total / weight.clip(1e-9), np.nan)

    def _get_nearest_row_time(self, time: float, period: float) -> float:
        if self.times is None:
            return round(time / period) * period
        return float(self.times[min(int(self.times.searchsorted(time)), len(self) - 1)])

    def _snap_to_grid(
        self, names: Sequence[str], start: float, steps: int, period: float, missing: _Mask
    ) -> FloatArray:
        """Assign each row to its nearest step, and average the rows of each step."""
        if self.times is None:
            offset = round(start / period)
            first, last = max(0, offset), max(0, min(len(self), offset + steps))
            step = np.arange(first, last) - offset
        else:
            first, last = self.times.searchsorted(start + (np.array([0, steps]) - 0.5) * period)
            step = np.rint((self.times[first:last] - start) / period).astype(int).clip(0, steps - 1)
        rows = self.stack_channels(names, slice(first, last))
        if missing:
            missing.mask_rows(rows)
        if len(step) == steps and (self.times is None or (np.diff(step) == 1).all()):
            return rows
        total, weight = np.zeros((2, steps, len(names)))
        np.add.at(total, step, np.nan_to_num(rows))
        np.add.at(weight, step, 1.0 - np.isnan(rows))
        return np.where(weight > 0, total / weight.clip(1), np.nan)


def estimate_period(times: FloatArray) -> float | None:
    """Estimate the sampling period of sorted `times`, or return None if all are equal.

    The estimate is a mean over the gap-free runs, so that jitter cancels.

    Raises:
        ReadError: If more than 40% of the timestamps repeat the previous one.
    """
    intervals = np.diff(times)
    positive = intervals[intervals > 0]
    if len(positive) < 0.6 * len(intervals) and len(intervals) > 2:
        raise ReadError(
            "most timestamps repeat. If the file holds several series or is in long form, name "
            "the column with `input.series` or `input.variable`. If the timestamps are too "
            "coarse, train with `input.time='none'`"
        )
    if not len(positive):
        return None
    steps = np.rint(positive / np.quantile(positive, 0.5, method="lower"))
    return float(f"{positive[steps <= 2].sum() / steps[steps <= 2].sum():.10g}")


def _integrate_steps(values: FloatArray, limits: FloatArray) -> FloatArray:
    """Integrate each column, as a piecewise constant function, from 0 to each of `limits`."""
    rows = limits.astype(int)
    return np.asarray((values.cumsum(0) - values)[rows] + (limits - rows)[:, None] * values[rows])
