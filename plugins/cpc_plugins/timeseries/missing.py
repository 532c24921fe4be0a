"""Missing-value codes: numbers such as -9999 that loggers write in place of a reading."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

MISSING_MAGNITUDE = 1e30
"""Values of at least this magnitude are missing: loggers write infinity or the largest float."""
_NINES = [10**digits - last for digits in range(2, 8) for last in (1, 0.1, 0.01)]
_NEGATIVE_CODES = [-127, -200, -888, -3276.8, -6999, -7999, -8888, -32767, -32768, -(2**31)]
_POSITIVE_CODES = [3276.7, 6553.5, 6999, 7999, 32767, 65535, 2**31 - 1, 2**32 - 1, 1e20]
_CODES = np.array([*_NINES, *np.negative(_NINES), *_NEGATIVE_CODES, *_POSITIVE_CODES])
_FLOAT32_CODES = _CODES.astype(np.float32)
"""Codes are compared in float32, so that -999.9 matches whichever precision stored it."""
_CODE_SET = frozenset(_FLOAT32_CODES.tolist())
_IS_EXTREME = (_CODES <= -999) | (_CODES >= 9999)
_MIN_GAP_STDS, _MIN_UNSEEN_STDS = 3, 10
type _Names = tuple[str, ...]
type _Floats = tuple[float, ...]


def detect_missing_codes(column: NDArray[np.float64]) -> list[float]:
    """Return the conventional codes in `column` that are isolated from its other values.

    A code is isolated if it is over 3 standard deviations outside the range of the other values,
    or if it is the only negative value.
    """
    low, high = np.fmin.reduce(column, initial=0), np.fmax.reduce(column, initial=0)
    is_finite = max(-low, high) < MISSING_MAGNITUDE
    if is_finite and _CODE_SET.isdisjoint([float(np.float32(low)), float(np.float32(high))]):
        return []
    values = column[np.abs(column) < MISSING_MAGNITUDE]
    rounded = values.astype(np.float32)
    readings = values[~np.isin(rounded, _FLOAT32_CODES)]
    is_isolated = _IS_EXTREME
    if len(readings):
        gaps = np.maximum(readings.min() - _CODES, _CODES - readings.max())
        is_isolated = gaps > _MIN_GAP_STDS * (readings.std() or np.inf)
        is_isolated |= (_CODES < 0) & (readings.min() >= 0)
    return list(map(float, _CODES[is_isolated & np.isin(_FLOAT32_CODES, rounded)]))


def get_channel_codes(missing: Sequence[str], channel: str) -> list[float]:
    """Return the codes for `channel` among `missing`, whose entries are CODE or CHANNEL=CODE."""
    entries = (entry.rpartition("=") for entry in missing if entry != "none")
    return [float(code) for name, _, code in entries if name.casefold() in ("", channel.casefold())]


def mask_codes(column: NDArray[np.float64], codes: ArrayLike) -> NDArray[np.float64]:
    """Return `column` with NaN in place of `codes`."""
    with np.errstate(over="ignore"):
        is_code = np.isin(column.astype(np.float32), np.asarray(codes, np.float32))
    return np.where(is_code, np.nan, column)


class MissingValues:
    """The missing-value codes of each channel of a fitted model.

    These are the entries of `missing` and, unless it has "none", every conventional code at most
    -999 or at least 9999 that is over 10 standard deviations from the channel's mean. New data may
    have those although the training data did not.
    """

    def __init__(self, missing: _Names, channels: _Names, mean: _Floats, std: _Floats) -> None:
        unseen = _CODES[_IS_EXTREME & ("none" not in missing)]
        self.codes = np.full((len(missing) + len(unseen) + 1, len(channels)), np.inf)
        """Each channel's codes as `(codes, channels)`, padded with infinity."""
        for index, name in enumerate(channels):
            is_outlier = np.abs(unseen - mean[index]) > _MIN_UNSEEN_STDS * std[index]
            column = [*get_channel_codes(missing, name), *unseen[is_outlier]]
            self.codes[: len(column), index] = column
        # No code is strictly between these bounds, so most blocks need only two comparisons.
        codes, margin = self.codes, 1e-6 * np.abs(self.codes).clip(max=MISSING_MAGNITUDE)
        self._low = (codes + margin).max(0, where=codes < mean, initial=-MISSING_MAGNITUDE)
        self._high = (codes - margin).min(0, where=codes >= mean, initial=MISSING_MAGNITUDE)

    def mask_rows(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Replace the missing values of `(time, channels)` by NaN in place, and return `rows`."""
        is_candidate = (rows <= self._low) | (rows >= self._high)
        for index in np.flatnonzero(is_candidate.any(0)) if is_candidate.any() else ():
            column = mask_codes(rows[:, index], self.codes[:, index])
            rows[:, index] = np.where(np.abs(column) < MISSING_MAGNITUDE, column, np.nan)
        return rows


get_missing_values = lru_cache(16)(MissingValues)
