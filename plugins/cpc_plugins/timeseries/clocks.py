"""Time origins for series whose timestamps do not advance uniformly with elapsed time.

The engine computes timestamps as `origin + seconds`. These classes define that sum for calendar
months, and for local time across the end of daylight saving time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .series import FloatArray

SECONDS_PER_MONTH = 2_629_746
"""The mean Gregorian month. In a calendar series, every month has this duration."""
_HOUR, _DAY, _MONTH = np.timedelta64(1, "h"), np.timedelta64(1, "D"), np.timedelta64(1, "M")
_MIN_MONTHLY_INTERVAL = 21 * 86_400
_MAX_MONTHLY_DEVIATION = 9 * 86_400
"""The seconds by which a monthly row may be early or late, as a month's first Friday is."""
_FIRST_TRANSITION_HOUR = 2 * 24 + 23
"""Saturday 23:00, in hours after the Unix epoch. Clocks change in the six hours from then."""
type _Datetimes = NDArray[np.datetime64]


@dataclass(frozen=True)
class MonthlyOrigin:
    """The origin of a series whose rows are a whole number of months apart."""

    start: np.datetime64
    is_month_end: bool
    row_timestamps: Mapping[int, np.datetime64] = field(default_factory=dict, hash=False)
    """By months after `start`, the rows on another day than `start`, such as a business day."""

    def __add__(self, seconds: FloatArray) -> _Datetimes:
        months, fraction = np.divmod(np.round(seconds / SECONDS_PER_MONTH, 6), 1)
        low, high = self._add_months(months), self._add_months(months + 1)
        return np.asarray(low + (high - low) * fraction)

    def with_rows(self, timestamps: _Datetimes) -> MonthlyOrigin:
        """Return a copy that restores each of `timestamps` exactly."""
        months = np.rint(get_elapsed_seconds(timestamps, self.start) / SECONDS_PER_MONTH)
        differs = self._add_months(months) != timestamps
        rows = dict(zip(months[differs].astype(int).tolist(), timestamps[differs], strict=True))
        return replace(self, row_timestamps={**self.row_timestamps, **rows})

    def _add_months(self, months: FloatArray) -> _Datetimes:
        anchor = self.start.astype("datetime64[M]") + _MONTH * self.is_month_end
        timestamps = np.array(anchor + _MONTH * months.astype(int) + (self.start - anchor))
        if self.row_timestamps:
            for index, month in np.ndenumerate(months):
                timestamps[index] = self.row_timestamps.get(int(month), timestamps[index])
        return timestamps


@dataclass(frozen=True)
class LocalOrigin:
    """The origin of a series in local time, whose clock is set back an hour at each of `folds`."""

    start: np.datetime64
    folds: tuple[float, ...]
    """Elapsed seconds after `start`."""

    def __add__(self, seconds: FloatArray) -> _Datetimes:
        elapsed = np.rint(seconds * 1e6).astype("timedelta64[us]")
        fold_counts = np.searchsorted(self.folds, seconds + 1e-6)
        return np.asarray(self.start + elapsed - _HOUR * fold_counts)


def build_monthly_origin(start: np.datetime64) -> MonthlyOrigin:
    """Return the origin at `start`, anchored to the month's end if that is the day of `start`."""
    is_month_end = (start + _DAY).astype("datetime64[M]") > start.astype("datetime64[M]")
    return MonthlyOrigin(start, bool(is_month_end))


def build_clock(times: NDArray[Any], folds: list[np.datetime64]) -> tuple[FloatArray, Any]:
    """Return the elapsed seconds of sorted `times`, and the origin that restores their timestamps.

    Args:
        times: Seconds or `datetime64`, after `unfold_repeated_hours`.
        folds: The instants at which the clock was set back, from `unfold_repeated_hours`.
    """
    seconds = get_elapsed_seconds(times, times[0])
    if times.dtype.kind != "M":
        return seconds, float(times[0])
    if folds:
        return seconds, LocalOrigin(times[0], tuple(get_elapsed_seconds(np.array(folds), times[0])))
    is_submonthly = ((seconds[:9] > 0) & (seconds[:9] < _MIN_MONTHLY_INTERVAL)).any()
    if seconds[-1] > 0 and not is_submonthly:
        month_seconds = np.rint(seconds / SECONDS_PER_MONTH) * SECONDS_PER_MONTH
        for origin in (build_monthly_origin(times[0]), MonthlyOrigin(times[0], False)):
            if (origin + month_seconds == times).all():
                return month_seconds, origin
        intervals = np.diff(np.unique(seconds))
        is_uniform = not (intervals % intervals.min()).any()  # Such as every 28 days.
        is_near_month = abs(seconds - month_seconds).max() <= _MAX_MONTHLY_DEVIATION
        if is_near_month and intervals.min() >= _MIN_MONTHLY_INTERVAL and not is_uniform:
            return month_seconds, build_monthly_origin(times[0]).with_rows(times)
    return seconds, times[0]


def get_elapsed_seconds(times: NDArray[Any], origin: Any) -> FloatArray:
    """Return `times - origin` in seconds."""
    elapsed = times - origin
    return np.asarray(elapsed / np.timedelta64(1, "s") if times.dtype.kind == "M" else elapsed)


def unfold_repeated_hours(
    times: _Datetimes, sensors: NDArray[Any], channels: list[FloatArray]
) -> tuple[_Datetimes, list[np.datetime64]]:
    """Convert local time to uniform time where the end of daylight saving time repeats an hour.

    An hour is repeated if it is in a Saturday night of spring or autumn, has at least 1.5 times the
    rows of its neighbors, and its times occur twice with different values.

    Args:
        times: Timestamps without a UTC offset, oldest first except within a repeated hour.
        sensors: The sensor of each row in long form, or else a constant.
        channels: The values of each row.

    Returns:
        `times` with an hour added from each second occurrence on, and the start of each of those.
    """
    hours = times.astype("datetime64[h]")
    distinct, counts = np.unique(hours.view(np.int64), return_counts=True)
    is_adjacent = np.diff(distinct) == 1
    neighbors = np.maximum(np.r_[0, counts[:-1] * is_adjacent], np.r_[counts[1:] * is_adjacent, 0])
    is_night = (distinct - _FIRST_TRANSITION_HOUR) % (7 * 24) < 6
    dense = distinct[is_night & (neighbors > 0) & (counts >= 1.5 * neighbors)].astype(hours.dtype)
    unfolded = times
    folds: list[np.datetime64] = []
    for hour in (hour for hour in dense if pd.Timestamp(hour).month in (2, 3, 4, 9, 10, 11)):
        rows = np.flatnonzero(hours == hour)
        is_second = np.zeros(len(times), bool)
        for group in (rows[sensors[rows] == sensor] for sensor in np.unique(sensors[rows])):
            is_repeat = times[group[1:]] <= times[group[:-1]]
            # The clock steps back once in recording order, and at every other row if sorted.
            is_second[group[1:]] = is_repeat.cumsum() > 0 if is_repeat.sum() == 1 else is_repeat
        values = pd.DataFrame(np.stack([column[rows] for column in channels], axis=1))
        is_copy = values.assign(time=times[rows], sensor=sensors[rows]).duplicated()
        if is_second.sum() >= len(rows) / 3 and not is_copy[is_second[rows]].all():
            unfolded = unfolded + _HOUR * (is_second | (hours > hour))
            folds.append(hour + _HOUR * (len(folds) + 1))
    return unfolded, folds
