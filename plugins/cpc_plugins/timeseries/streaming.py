"""The stream reader, which resamples chunks onto the same time grid as a file's rows."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cpc.kit import Item, ReadError, SampleBlock

from .clocks import SECONDS_PER_MONTH, MonthlyOrigin, build_monthly_origin, get_elapsed_seconds
from .series import FloatArray, Series, estimate_period

if TYPE_CHECKING:
    from .modality import TimeSeries

_RATE_CHECK_ROW_COUNT = 8


class SeriesStreamReader:
    """Converts rows that arrive every `source_period` seconds to steps at the modality's rate."""

    def __init__(self, modality: TimeSeries, source_period: float) -> None:
        self._modality = modality
        self._source_period = source_period
        self._target_period = 1 / modality.rate
        self._buffer = np.zeros((0, modality.width))
        self._dropped_rows = self._emitted_steps = 0
        self._first_times = np.zeros(0)
        self.origin: Any = None

    def push(self, chunk: Any) -> SampleBlock:
        """Append a table or a `(time, channels)` array, and return the steps that it completes."""
        series, rows = self._modality.parse_chunk(chunk)
        if self._received_rows and (series.times is None) != (self.origin is None):
            raise ReadError("either every chunk must have timestamps, or none")
        if series.times is not None:
            rows = self._insert_missing_rows(rows, series.times, series.origin)
            if isinstance(self.origin, MonthlyOrigin):
                timestamps = Item("", Path(), origin=series.origin).to_timestamps(series.times)
                self.origin = self.origin.with_rows(np.asarray(timestamps))
        self._buffer = np.concatenate([self._buffer, rows])
        # A step averages over the longer of the two periods, centered on its first row.
        ratio = self._target_period / self._source_period
        last_step = math.floor((self._received_rows - (1 + max(ratio, 1)) / 2) / ratio)
        return self._emit_until(last_step + 1)

    def flush(self) -> SampleBlock:
        """Return the remaining steps at the end of the stream."""
        step_count = round(self._received_rows * self._source_period / self._target_period)
        return self._emit_until(max(step_count, min(1, self._received_rows)))

    @property
    def _received_rows(self) -> int:
        return self._dropped_rows + len(self._buffer)

    def _insert_missing_rows(self, rows: FloatArray, times: FloatArray, start: Any) -> FloatArray:
        """Insert a NaN row wherever the timestamps skip one."""
        period = self._source_period
        start = getattr(start, "start", start)
        origin = start if self.origin is None else getattr(self.origin, "start", self.origin)
        times = times + get_elapsed_seconds(np.array([start]), origin)
        indices = np.rint(times / period).astype(int) - self._received_rows
        gaps = np.diff(indices, prepend=-1) - 1
        first_times = np.append(self._first_times, times)[:_RATE_CHECK_ROW_COUNT]
        can_estimate = len(first_times) == _RATE_CHECK_ROW_COUNT
        if gaps.min() < 0 or (can_estimate and (estimate_period(first_times) or 0) > 1.25 * period):
            raise ReadError(
                f"the timestamps do not advance by {period:g} s per row: push each row once and "
                "in order, and give the stream their sample_rate"
            )
        if gaps.max() > self._modality.gap:
            raise ReadError(
                f"{gaps.max():,} rows are absent in a run, more than "
                f"`input.gap={self._modality.gap}`: start a new stream after the gap"
            )
        if self.origin is None:
            is_monthly = period >= 1 and round(period) % SECONDS_PER_MONTH == 0
            is_monthly &= isinstance(origin, np.datetime64)
            self.origin = build_monthly_origin(origin) if is_monthly else origin
        self._first_times = first_times
        filled = np.full((indices[-1] + 1, rows.shape[1]), np.nan)
        filled[indices] = rows
        return filled

    def _emit_until(self, end: int) -> SampleBlock:
        """Return the steps before index `end`, and drop the rows that no later step needs."""
        if end <= self._emitted_steps:
            return self._modality.normalize_block(self._buffer[:0])
        source, target = self._source_period, self._target_period
        series = Series.from_array("", self._buffer.T, rate=1 / source)
        start = self._emitted_steps * target - self._dropped_rows * source
        values = series.resample(list(series.channels), start, end - self._emitted_steps, target)
        first_row = max(self._dropped_rows, math.floor((end - 1) * target / source) - 1)
        self._buffer = self._buffer[first_row - self._dropped_rows :]
        self._dropped_rows = first_row
        self._emitted_steps = end
        return self._modality.normalize_block(values)
