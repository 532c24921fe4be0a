"""Conversion of an Arrow table, in wide or long form, to its series."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cpc.kit import ReadError

from ..clocks import build_clock, get_elapsed_seconds, unfold_repeated_hours
from ..series import FloatArray, RowIndices, Series, estimate_period
from .delimited import NUMBER_PATTERN
from .roles import ColumnRole, TableLayout, assign_roles, infer_role_from_name
from .timestamps import TimeArray, matches_pattern, parse_time_columns

MAX_COLUMNS = 20_000
_MIN_INTERLEAVED_ROWS = 50
_RELEASE_MEMORY_ROW_COUNT = 1_000_000
_KEY_ROLES = ("split", "group", "series")
_BOOLEAN_PATTERN = "(?i)^(true|false)$"
_NUMERIC_CELL = f"^{NUMBER_PATTERN}$"
_NUMBER_WITH_UNIT = r"^[-+]?([$€£¥₹] ?[\d.,]+|\d+([.,]\d+ ?| |[°%])[^\d\s]{0,7})$"
_MAX_UNIT_LABEL_COUNT = 20
"""Up to this many distinct cells such as `5 mg` are the classes of a label, and not readings."""
type _Roles = Mapping[str, ColumnRole]


@dataclass
class ColumnSet:
    """The parsed columns of a table. Indexing it selects rows."""

    channels: dict[str, FloatArray]
    timestamps: TimeArray | None
    categoricals: dict[str, Any]
    """The label and key columns, each a pandas `Categorical`."""
    table_rows: RowIndices
    """As in `Series`. A range takes no memory for rows that keep their order."""
    table_steps: NDArray[np.intp] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.channels.values())))

    def __getitem__(self, rows: Any) -> ColumnSet:
        indices = self.table_rows
        if isinstance(indices, range) and not isinstance(rows, slice):
            indices = np.arange(indices.start, indices.stop, indices.step)
        return ColumnSet(
            {name: column[rows] for name, column in self.channels.items()},
            None if self.timestamps is None else self.timestamps[rows],
            {name: column[rows] for name, column in self.categoricals.items()},
            indices[rows],
        )

    def split_by(self, keys: list[str]) -> list[ColumnSet]:
        """Group the rows by the values of the columns `keys`, in order of first appearance."""
        if not keys:
            return [self]
        group_ids = np.zeros(len(self), np.int64)
        for codes in (self.categoricals[key].codes for key in keys):
            group_ids = pd.factorize(group_ids * (int(codes.max()) + 1) + codes)[0]
        rows = self if (np.diff(group_ids) >= 0).all() else self[group_ids.argsort(kind="stable")]
        return [rows[start:end] for start, end in pairwise([0, *np.bincount(group_ids).cumsum()])]

    def unfold_local_time(self, variable: str | None) -> tuple[ColumnSet, list[np.datetime64]]:
        """Apply `unfold_repeated_hours`. `variable` is the sensor column in long form."""
        times = self.timestamps
        if times is None or times.dtype.kind != "M" or (times[1:] > times[:-1]).all():
            return self, []
        order = slice(None, None, -1 if times[0] > times[-1] else 1)
        rows = self[order]
        sensors = rows.categoricals[variable].codes if variable else np.zeros(len(rows), np.int8)
        times, folds = unfold_repeated_hours(times[order], sensors, list(rows.channels.values()))
        return (replace(rows, timestamps=times) if folds else self), folds

    def sort_by_time(self) -> ColumnSet:
        """Sort the rows, or raise `ReadError` if that would interleave several series."""
        times = self.timestamps
        if times is None or (times[1:] >= times[:-1]).all():
            return self
        if (is_backward := times[1:] <= times[:-1]).all():
            return self[::-1]
        order = times.argsort(kind="stable")
        has_runs = abs(is_backward.mean() - 0.5) > 0.45
        jump_count = (np.abs(np.diff(order)) > 1).sum()
        if has_runs and jump_count > max(len(self) / 5, _MIN_INTERLEAVED_ROWS):
            row = (is_backward != (is_backward.mean() > 0.5)).argmax() + 1
            raise ReadError(
                f"the time restarts at {times[row]}. If the file holds several series, name their "
                "id column with `input.series`; to keep file order, train with `input.time='none'`"
            )
        return self[order]

    def is_alternating(self, name: str) -> bool:
        """Return whether the column `name` has few categories and changes in nearly every row."""
        column = self.categoricals[name]
        has_few_categories = len(self) >= max(_MIN_INTERLEAVED_ROWS, 10 * len(column.categories))
        return bool(has_few_categories and (np.diff(column.codes) != 0).mean() > 0.9)

    def pivot_to_wide(self, variable: str) -> ColumnSet:
        """Pivot from long form to wide form. Without timestamps, a channel's nth row is step n."""
        categoricals = dict(self.categoricals)
        sensors = categoricals.pop(variable)
        if self.timestamps is None:
            steps = pd.Series(sensors.codes).groupby(sensors.codes).cumcount()
        else:
            seconds = get_elapsed_seconds(self.timestamps, self.timestamps.min())
            steps = _align_sensor_times(seconds, sensors.codes)
        _, first_rows, wide_rows = np.unique(steps, return_index=True, return_inverse=True)
        long = ColumnSet({}, self.timestamps, categoricals, self.table_rows)
        order = wide_rows.argsort(kind="stable")
        wide = replace(long[first_rows], table_rows=long[order].table_rows)
        wide.table_steps = wide_rows[order]
        for column, values in self.channels.items():
            means = pd.Series(values).groupby([wide_rows, sensors.codes]).mean().unstack()
            suffix = f" {column}" if len(self.channels) > 1 else ""
            for code in means:
                wide.channels[sensors.categories[code] + suffix] = means[code].to_numpy()
        return wide


def parse_table(table: pa.Table, layout: TableLayout) -> list[Series]:
    """Split `table` into its series, or raise `ReadError` if its layout is invalid or ambiguous.

    Intermediate copies are deleted as early as possible, since a table may fill most of memory.
    """
    table = _normalize_types(table, layout)
    roles = assign_roles(table, layout)
    _check_text_columns(table, roles, layout)
    time_columns = [name for name, role in roles.items() if role == "time"]
    timestamps = parse_time_columns(table, time_columns, layout.day_first, layout.time_format)
    text_roles = (*_KEY_ROLES, "label", "variable")
    categoricals = {n: _to_categorical(table[n]) for n in roles if roles[n] in text_roles}
    columns = {name: table[name] for name, role in roles.items() if role == "channel"}
    row_count = len(table)
    del table
    channels = {name: _pop_as_numpy(columns, name) for name in list(columns)}
    if layout.time_runs == "across":
        series = []
        for row, values in enumerate(np.stack(list(channels.values()), axis=1)):
            labels = {name: column[row] for name, column in categoricals.items()}
            series.append(Series.from_array(str(row), strip_padding(values[None]), labels=labels))
        return series
    keys = [n for n, c in categoricals.items() if roles[n] in _KEY_ROLES and len(c.categories) > 1]
    rows = ColumnSet(channels, timestamps, categoricals, range(row_count))
    del channels, timestamps, categoricals
    return [_build_series(group, keys, roles, layout) for group in rows.split_by(keys)]


def strip_padding(values: FloatArray) -> FloatArray:
    """Remove the trailing steps of `(channels, time)` in which every channel is NaN."""
    present = np.flatnonzero(~np.isnan(values).all(0))
    return values[:, : present[-1] + 1 if len(present) else 1]


def check_column_count(column_count: int) -> None:
    """Raise `ReadError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ReadError(f"its {column_count:,} columns exceed the limit of {MAX_COLUMNS:,}")


def _to_categorical(column: pa.ChunkedArray) -> Any:
    """Convert to string categories in order of first appearance. Null becomes the empty string."""
    text = pc.fill_null(column.cast(pa.string()), "").combine_chunks().dictionary_encode()
    return pd.Categorical.from_codes(text.indices.to_numpy(), text.dictionary.to_pylist())


def convert_to_labels(values: FloatArray) -> Any:
    """Return a numeric column as the `Categorical` that it would be with the role `label`."""
    return _to_categorical(pa.chunked_array([pa.array(values, from_pandas=True)]))


def _pop_as_numpy(columns: dict[str, pa.ChunkedArray], name: str) -> FloatArray:
    """Convert a column to NumPy, and free Arrow's copy before the next column is converted."""
    values: FloatArray = columns.pop(name).to_numpy()
    if len(values) > _RELEASE_MEMORY_ROW_COUNT:
        pa.default_memory_pool().release_unused()
    return values


def _normalize_types(table: pa.Table, layout: TableLayout) -> pa.Table:
    """Cast every column to float64, a timestamp without a time zone, or a string."""
    if not len(table):
        raise ReadError("the table has no rows")
    check_column_count(table.num_columns)
    explicit_roles = layout.get_explicit_roles()
    columns: dict[str, pa.ChunkedArray] = {}
    seen = set()
    for name, column in zip(map(str.strip, table.column_names), table.columns, strict=True):
        if name and name.casefold() in seen:
            raise ReadError(f"two columns are named {name}")
        seen.add(name.casefold())
        columns[name] = _normalize_column(column, name, explicit_roles.get(name.casefold()))
    return pa.table(columns)


def _normalize_column(column: pa.ChunkedArray, name: str, role: str | None) -> pa.ChunkedArray:
    dtype, types = column.type, pa.types
    if types.is_timestamp(dtype) or types.is_date(dtype):
        return column.cast(pa.timestamp("us"), safe=False)
    if types.is_duration(dtype):
        return pa.chunked_array([column.to_numpy() / np.timedelta64(1, "s")])
    if types.is_nested(dtype) or types.is_binary(dtype):
        raise ReadError(f"the column {name} holds {dtype}, not numbers or text")
    if role == "channel" and (types.is_boolean(dtype) or matches_pattern(column, _BOOLEAN_PATTERN)):
        return column.cast(pa.bool_()).cast(pa.float64())
    is_numeric = types.is_floating(dtype) or types.is_decimal(dtype) or types.is_null(dtype)
    is_numeric |= types.is_integer(dtype) and (role or infer_role_from_name(name)) not in _KEY_ROLES
    return column.cast(pa.float64() if is_numeric else pa.string(), safe=False)


def _check_text_columns(table: pa.Table, roles: _Roles, layout: TableLayout) -> None:
    """Reject text in a channel, so that a stray word cannot silently turn it into a label."""
    for name, role in roles.items():
        column = table[name]
        if role == "channel" and pa.types.is_timestamp(column.type):
            raise ReadError(f"the column {name} holds timestamps, so it cannot be a channel")
        is_inferred_label = role == "label" and name.casefold() not in layout.get_explicit_roles()
        may_be_channel = role == "channel" or (is_inferred_label and not layout.channels)
        if pa.types.is_string(column.type) and may_be_channel:
            words = column.filter(pc.invert(pc.match_substring_regex(column, _NUMERIC_CELL)))
            has_units = matches_pattern(words, _NUMBER_WITH_UNIT)
            has_units = has_units and len(words.unique()) > _MAX_UNIT_LABEL_COUNT
            is_mostly_numeric = 0 < len(words) < (len(column) - column.null_count) / 2
            if role == "channel" or is_mostly_numeric or has_units:
                word = words[0] if len(words) else column.drop_null()[0]
                raise ReadError(
                    f"the column {name} holds the text '{word}': correct the cell, or list the "
                    "column in `input.labels` or `input.ignore`"
                )
    if "channel" not in roles.values():
        summary = ", ".join(f"{name} ({role})" for name, role in roles.items())
        raise ReadError(f"no column is a channel: {summary}. List channels in `input.channels`")


def _build_series(rows: ColumnSet, keys: list[str], roles: _Roles, layout: TableLayout) -> Series:
    name = "/".join(rows.categoricals[key][0] for key in keys)
    variable = next((column for column in rows.categoricals if roles[column] == "variable"), None)
    rows, folds = rows.unfold_local_time(variable)
    rows = rows.sort_by_time() if variable is None else rows.pivot_to_wide(variable)
    for column in rows.categoricals:
        if column.casefold() not in layout.get_explicit_roles() and rows.is_alternating(column):
            raise ReadError(
                f"the column {column} changes with nearly every row, like a series id: list it in "
                "`input.series`, `input.variable`, `input.labels` or `input.ignore`"
            )
    labels = {n: c[0] if (c.codes == c.codes[0]).all() else c for n, c in rows.categoricals.items()}
    group = next((labels[key] or None for key in labels if roles[key] == "group"), None)
    times, origin = (None, None) if rows.timestamps is None else build_clock(rows.timestamps, folds)
    return Series(
        name,
        rows.channels,
        times,
        origin,
        labels=labels,
        group=group,
        roles=roles,
        table_rows=rows.table_rows,
        table_steps=rows.table_steps,
    )


def _align_sensor_times(times: FloatArray, sensors: Any) -> FloatArray:
    """Round each time to the nearest step of the sensor that has the most rows."""
    grid = np.sort(times[sensors == np.bincount(sensors).argmax()])
    period = estimate_period(grid)
    if period is None:
        return times
    nearest = grid[((grid[1:] + grid[:-1]) / 2).searchsorted(times)]
    return np.asarray(nearest + np.rint((times - nearest) / period) * period)
