"""Parsing of time columns, numeric or textual, into seconds or `datetime64`."""

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from cpc.kit import ReadError

from ..series import FloatArray

type TimeArray = NDArray[Any]
"""Seconds as float64, or timestamps as `datetime64[us]`."""

DATE_PATTERN = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d\d|[A-Za-z]{3,9} \d+, \d)"
)
_YEAR, _MONTH = r"(1[6-9]|2[01])\d\d", r"(0?[1-9]|1[0-2])"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
MONTH_PATTERN = (
    rf"(?i)^({_YEAR}([-/]{_MONTH}|[- ]{_MONTH_NAME}|[- ]?q[1-4])"
    rf"|({_MONTH}[-/]|{_MONTH_NAME}[- ]|q[1-4][- ]){_YEAR})$"
)
"""A month or a quarter without a day, such as 1949-01, Jan 1949 or 1949Q1."""
_AM_PM = r"\s*(?P<half>[AaPp]?)(?:\.?[Mm]\.?)?$"
TIME_OF_DAY_PATTERN = rf"^\d{{1,2}}:\d\d(:\d\d([.,]\d+)?)?{_AM_PM}"
_TIME_FIELDS = r"^(?P<h>\d{1,2})[:.](?P<m>\d\d)(?:[:.](?P<s>\d\d(?:\.\d+)?))?" + _AM_PM
_SHORT_DATE = r"(?P<lead>^|\s)(?P<a>\d\d?)(?P<sep>[-/.])(?P<b>\d\d?)[-/.](?P<c>\d{4}|\d\d)\b"
"""A numeric date that does not start with a four-digit year, so that its order needs resolving."""
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MIN_UNIX_SECONDS, _MAX_UNIX_SECONDS = 6e8, 4.2e9
"""The plausible range of Unix times, from about 1989 to 2103."""
_SECONDS_PER_DAY = 86_400
_COMMON_PERIODS = 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600
"""The sampling periods, in seconds, that loggers are commonly set to."""
_SPREADSHEET_EPOCH = np.datetime64("1899-12-30", "us")


def matches_pattern(column: pa.ChunkedArray, pattern: str) -> bool:
    """Return whether `column` holds strings whose first 100 cells all match `pattern`."""
    if not pa.types.is_string(column.type):
        return False
    return bool(pc.all(pc.match_substring_regex(column[:100], pattern)).as_py())


def has_repeated_dates(column: pa.ChunkedArray, name: str) -> bool:
    """Return whether `column` has dates without a time of day, some of which repeat."""
    if pa.types.is_string(column.type):
        is_date = matches_pattern(column, "^[^:]*$")
    elif pa.types.is_floating(column.type):
        is_date = "date" in name.lower() and pc.all(pc.less(column, 1e8)).as_py()
        is_date = is_date and pc.all(pc.equal(pc.floor(column), column)).as_py()
    else:
        is_date = pc.all(pc.equal(pc.floor_temporal(column, unit="day"), column)).as_py()
    return bool(is_date) and len(column.unique()) < len(column)


def parse_time_columns(
    table: pa.Table, names: list[str], day_first: bool | None, time_format: str | None
) -> TimeArray | None:
    """Parse one time column, or a date and a time of day. Return None if `names` is empty."""
    if not names:
        return None
    times = parse_timestamps(table[names[0]], names[0], day_first, time_format)
    if len(names) == 2:
        seconds = _parse_time_of_day(table[names[1]])
        if times.dtype.kind != "M" or np.isnan(seconds).any():
            raise ReadError(
                f"the columns {names[0]} and {names[1]} are not a date and a time of day in every "
                "row: set `input.time_format` for the date, or list one in `input.ignore`"
            )
        times = times + np.rint(seconds * 1e6).astype("timedelta64[us]")
    return times


def parse_timestamps(
    column: pa.ChunkedArray, name: str, day_first: bool | None, time_format: str | None = None
) -> TimeArray:
    """Parse the time column `name`. Timestamps with a UTC offset are converted to UTC.

    Raises:
        ReadError: If a cell is empty or not a time, or if the format is ambiguous.
    """
    if pa.types.is_timestamp(column.type):
        times = column.to_numpy()
    elif time_format in _UNITS_PER_SECOND and pa.types.is_floating(column.type):
        times = column.to_numpy() / _UNITS_PER_SECOND[time_format]
    elif time_format:
        times = _parse_with_format(column, name, time_format)
    elif matches_pattern(column, TIME_OF_DAY_PATTERN):
        times = np.unwrap(_parse_time_of_day(column), period=_SECONDS_PER_DAY)
    elif pa.types.is_string(column.type):
        times = _parse_dates(column, name, day_first)
    else:
        times = _parse_numeric_times(column.to_numpy(), name)
    if (missing := ~np.isfinite(times)).any():
        raise ReadError(f"the column {name} has no time in row {missing.argmax() + 1} of the data")
    return np.asarray(times)


def _parse_with_format(column: pa.ChunkedArray, name: str, time_format: str) -> TimeArray:
    try:
        if pa.types.is_floating(column.type):  # Restore the leading zeros of digits-only dates.
            digit_count = len(pd.Timestamp("2000").strftime(time_format))
            column = pc.utf8_lpad(column.cast(pa.int64()).cast(pa.string()), digit_count, "0")
        parsed = pd.to_datetime(column.to_pandas(), format=time_format, utc=True)
    except (ValueError, re.PatternError) as error:
        message = f"`input.time_format={time_format!r}` does not fit the column {name}"
        raise ReadError(f"{message}: {str(error).partition('. You')[0]}") from error
    return np.asarray(parsed, "datetime64[us]")


def _parse_time_of_day(column: pa.ChunkedArray) -> FloatArray:
    """Return seconds since midnight, or NaN. Numbers are hours, HHMM, HHMMSS or seconds."""
    if pa.types.is_floating(column.type):
        values: FloatArray = column.to_numpy()
        if (values <= 24).all():
            return values * 3600
        digits = values * 100 if (values <= 2400).all() else values
        hours, minutes, seconds = digits // 10_000, digits // 100 % 100, digits % 100
        if (hours <= 24).all() and (minutes < 60).all() and (seconds < 60).all():
            return hours * 3600 + minutes * 60 + seconds
        return values if 1440 < values.max() <= _SECONDS_PER_DAY else values * np.nan
    text = pc.replace_substring(column.cast(pa.string()), ",", ".")
    fields = pc.extract_regex(text, _TIME_FIELDS)
    hours, minutes, seconds = (_get_numeric_field(fields, key) for key in "hms")
    half = pc.ascii_lower(pc.struct_field(fields, "half")).fill_null("")
    is_am, is_pm = (np.asarray(pc.equal(half, letter)) for letter in "ap")
    hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
    return hours * 3600 + minutes * 60 + seconds


def _get_numeric_field(fields: pa.ChunkedArray, key: str) -> FloatArray:
    """Return a regex group as floats: 0 where it is empty, and NaN where the cell did not match."""
    return np.asarray(pc.utf8_lpad(pc.struct_field(fields, key), 1, "0").cast(pa.float64()))


def _parse_numeric_times(values: FloatArray, name: str) -> TimeArray:
    """Parse seconds, a unit in `name`, Unix times, compact dates (20241231) or serial dates."""
    if unit := re.search(r"(?:time|stamp|\W|_)([mun])s\W?$|^(m)illiseconds$", name.lower()):
        return values / _UNITS_PER_SECOND[f"{unit[1] or unit[2]}s"]
    if (dates := _parse_compact_dates(values, is_date="date" in name.lower())) is not None:
        return dates
    if (median := np.median(values[:99])) >= 1e10 and np.isfinite(values).all():
        for factor in (1e3, 1e6, 1e9):
            if _MIN_UNIX_SECONDS < median / factor < _MAX_UNIX_SECONDS:
                return np.rint(values * (1e6 / factor)).astype("datetime64[us]")
        raise ReadError(
            f"{values[0]:.0f} in the column {name} is too large for seconds, and is not a Unix "
            "time: set `input.time_format` to s, ms, us or ns"
        )
    if ((values > 20_000) & (values < 80_000)).all():
        if re.search(r"(?<![a-z])date", name.lower()):
            elapsed = np.rint(values * _SECONDS_PER_DAY * 1000).astype("timedelta64[ms]")
            return np.asarray(_SPREADSHEET_EPOCH + elapsed)
        if re.fullmatch(r"time(_?stamp)?|ts|ds", name.lower()) and _has_serial_date_period(values):
            raise ReadError(
                f"{values[0]:.10g} in the column {name} could be seconds or a spreadsheet's "
                "date: name the column seconds or date"
            )
    return values


def _parse_compact_dates(values: FloatArray, *, is_date: bool) -> TimeArray | None:
    """Parse 20241231 or 20241231235900, or 202412 if `is_date`. Return None for other numbers."""
    digits = len(f"{values[0]:.0f}")
    years = values / 10.0 ** (digits - 4)
    is_plausible = (years > (1700 if is_date and digits <= 8 else 1900)) & (years < 2200)
    if (
        digits not in range(6 if is_date else 8, 15, 2)
        or not is_plausible.all()
        or (values % 1).any()
    ):
        return None
    text = values.astype(np.int64).astype(str)
    parsed = pd.to_datetime(text, format="%Y%m%d%H%M%S"[: digits - 2], errors="coerce")
    dates = np.asarray(parsed, "datetime64[us]")
    return None if np.isnat(dates).any() and not (is_date and digits == 8) else dates


def _has_serial_date_period(values: FloatArray) -> bool:
    periods = np.diff(np.unique(values[:1000])) * _SECONDS_PER_DAY
    return bool(len(periods) and np.isclose(np.median(periods), _COMMON_PERIODS, rtol=0.01).any())


def _parse_dates(column: pa.ChunkedArray, name: str, day_first: bool | None) -> TimeArray:
    original = column
    if pc.any(pc.match_substring_regex(column, _SHORT_DATE)).as_py():
        month_day_year = _resolve_date_order(column, name, day_first)
        column = pc.replace_substring_regex(column, _SHORT_DATE, month_day_year)
    if matches_pattern(column, MONTH_PATTERN):
        column = pc.replace_substring_regex(column, r"(?i)^(q\d)[- ](\d+)$", r"\2\1")
        for quarter in range(4):
            month = f"-{3 * quarter + 1:02}"
            column = pc.replace_substring_regex(column, f"(?i)[- ]?q{quarter + 1}$", month)
    text = column.to_pandas()
    with warnings.catch_warnings(action="ignore"):
        for pattern in ("ISO8601", guess_datetime_format(str(text.iloc[0]))):
            with suppress(ValueError):
                return np.asarray(pd.to_datetime(text, format=pattern, utc=True), "datetime64[us]")
        # Every numeric date has one order by now, so cells can only differ in notation.
        parsed = pd.to_datetime(text, format="mixed", utc=True, errors="coerce")
    if (invalid := parsed.isna() & text.notna()).any():
        cell = original[int(invalid.argmax())]
        raise ReadError(f"the column {name} holds '{cell}', not a time: set `input.time_format`")
    return np.asarray(parsed, "datetime64[us]")


def _resolve_date_order(column: pa.ChunkedArray, name: str, day_first: bool | None) -> str:
    """Return the regex replacement that rewrites a `_SHORT_DATE` as month/day/year."""
    fields = pc.extract_regex(column, _SHORT_DATE).drop_null()
    first, second, last = (_get_numeric_field(fields, key) for key in "abc")
    is_dotted = fields[0]["sep"].as_py() == "."
    subject = f"'{column[int((first != second).argmax())]}' in the column {name}"
    if second.max() <= 12 and 1 <= last.min() <= last.max() <= 31 and day_first is None:
        # The year could be at either end. The day is the field that changes most often.
        counts = [np.count_nonzero(np.diff(field)) for field in (first, second, last)]
        is_last_day = counts[2] > max(counts[:2])
        if first.max() > 31 or (is_last_day and (counts[1] or counts[2] < len(last) / 2)):
            return r"\1\4/\5/\2"
        if is_last_day or not (is_dotted or counts[0] > max(counts[1:])):
            raise ReadError(
                f"{subject} could have the year first or last: set `input.time_format`, such as "
                "to '%y-%m-%d %H:%M', or `input.day_first` if the year is last"
            )
    if first.max() > 12 and second.max() > 12:
        raise ReadError(f"the column {name} has the day first in some dates, and second in others")
    if max(first.max(), second.max()) > 12:
        day_first = bool(first.max() > 12)
    elif day_first is None and not (is_dotted or (first == second).all()):
        raise ReadError(
            f"{subject} could have the day or the month first: write dates as 2024-12-31, or set "
            "`input.day_first` to true or false"
        )
    return r"\1\2/\4/\5" if day_first is False else r"\1\4/\2/\5"
