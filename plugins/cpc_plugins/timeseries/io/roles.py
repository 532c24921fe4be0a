"""The table layout settings, and the assignment of a role to each column."""

import re
from typing import Literal

import pyarrow as pa
from pydantic import ConfigDict, Field, PositiveInt

from cpc.kit import SPLIT_COLUMNS, Names, Settings, parse_split_cell

from .timestamps import (
    DATE_PATTERN,
    MONTH_PATTERN,
    TIME_OF_DAY_PATTERN,
    has_repeated_dates,
    matches_pattern,
)

ColumnRole = Literal["channel", "time", "series", "group", "split", "variable", "label", "ignored"]

_NAME_PATTERNS: dict[ColumnRole, str] = {
    "ignored": r"|index|unnamed:_\d+|__index_level_\d+__|level_0",
    "time": r"t|ts|ds|date|datetime|epoch|(milli)?seconds|"
    r"(elapsed|(unix_?|elapsed_)?time(_?(stamp|step))?)(_?\(?\[?(s|ms|us|ns|sec|seconds|utc)\]?\)?)?",
    "group": r"(group|subject|participant|patient|user|machine|device|asset|station)(_?id)?",
    "variable": r"variable|channel|signal|sensor|metric|tag|parameter",
    "split": r"split",
    "label": r"((.*_)?(label|class)|activity|target|(is_)?anomaly)(_?id)?",
    "series": r"(.*_)?id|series|case|instance|recording|session|trial",
}
_TIME_OF_DAY_NAME = r"time([ _]of[ _]day)?|hours?|hr|hhmm(ss)?|hrmn|(uhr)?zeit|heure|hora"


def is_unset(value: object) -> bool:
    """Return whether to omit a setting when saving, so that earlier models keep their digests."""
    return not value


class TableLayout(Settings):
    """The settings for parsing tables. Unlisted columns get a role from their name and type."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    channels: Names = ()
    """The columns that the model reads. If empty, all numeric columns that have no other role."""
    time: str | None = None
    """The timestamp column, or none to use the rows in file order."""
    series: Names = ()
    """The columns that identify each series in a file."""
    group: str | None = None
    """The column of subjects or machines. No group is divided between splits."""
    labels: Names = ()
    """The label columns, for probes."""
    ignore: Names = ()
    """The columns to ignore."""
    variable: str | None = None
    """In long form, the column that names the channel of each row's value."""
    time_runs: Literal["auto", "down", "across"] = "auto"
    """down if each row is a time step, across if each row is a whole series."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February, if no date in the column shows the order."""
    time_format: str | None = Field(None, exclude_if=is_unset)
    """The time column's strptime pattern, or its unit: s, ms, us or ns. If null, it is detected."""
    delimiter: str | None = Field(None, exclude_if=is_unset, pattern=r"^([[:ascii:]]|tab)$")
    """The character between cells, or tab. If null, it is detected."""
    decimal: Literal["point", "comma"] | None = Field(None, exclude_if=is_unset)
    """The decimal separator in numbers such as 1,234 and 1.234. If null, it is detected."""
    header_row: PositiveInt | None = Field(None, exclude_if=is_unset)
    """The line number of the column names, from 1. If null, it is detected."""

    def get_explicit_roles(self) -> dict[str, ColumnRole]:
        """Return the role of each column that a setting names, keyed by casefolded name."""
        columns: dict[ColumnRole, tuple[str | None, ...]] = {
            "channel": self.channels,
            "ignored": self.ignore,
            "label": self.labels,
            "series": self.series,
            "variable": (self.variable,),
            "group": (self.group,),
            "time": (None if self.time == "none" else self.time,),
        }
        return {name.casefold(): role for role, names in columns.items() for name in names if name}


def assign_roles(table: pa.Table, layout: TableLayout) -> dict[str, ColumnRole]:
    """Return each column's role. "channel" marks a candidate; fitting selects among these."""
    explicit = layout.get_explicit_roles()
    roles = {n: explicit.get(n.casefold()) or _infer_role(n, table[n]) for n in table.column_names}
    candidates = [name for name, role in roles.items() if role == "time"]
    if not candidates:  # Beside another time column, or where rows share it, a month is a label.
        labels = [n for n in roles if roles[n] == "label" and n.casefold() not in explicit]
        candidates = [name for name in labels if _has_month_per_row(table, name, roles)][:1]
    selected = [] if layout.time == "none" else _select_time_columns(table, candidates, explicit)
    return roles | {n: "time" if n in selected else "ignored" for n in candidates + selected}


def infer_role_from_name(name: str) -> ColumnRole | None:
    """Return the role that a column with this name conventionally has, if any."""
    key = name.casefold().replace(" ", "_")
    return next((role for role, regex in _NAME_PATTERNS.items() if re.fullmatch(regex, key)), None)


def _infer_role(name: str, column: pa.ChunkedArray) -> ColumnRole:
    time_pattern = f"{DATE_PATTERN}|{TIME_OF_DAY_PATTERN}"
    if pa.types.is_timestamp(column.type) or matches_pattern(column, time_pattern):
        return "time"
    is_split_name = name.casefold() in SPLIT_COLUMNS and pa.types.is_string(column.type)
    if is_split_name and any(parse_split_cell(name, c or "") for c in column.unique().to_pylist()):
        return "split"
    role = infer_role_from_name(name)
    is_numeric = pa.types.is_floating(column.type)
    # "T" is a temperature. If it is the time, fitting rejects it as a counter.
    if role is None or (is_numeric and (role == "variable" or name == "T")):
        return "channel" if is_numeric else "label"
    # An id that is unique per row is a row index.
    return "ignored" if role == "series" and 1 < len(column) == len(column.unique()) else role


def _has_month_per_row(table: pa.Table, name: str, roles: dict[str, ColumnRole]) -> bool:
    """Return whether the column `name` holds a distinct month or quarter per row of a series."""
    if not matches_pattern(table[name], MONTH_PATTERN):
        return False
    keys = [key for key, role in roles.items() if role in ("series", "group", "variable")]
    return len(table.group_by([name, *keys]).aggregate([])) > len(table) / 2


def _select_time_columns(
    table: pa.Table, candidates: list[str], explicit: dict[str, ColumnRole]
) -> list[str]:
    """Select one column, preferring dates to numbers, or else a date and a time of day."""
    preferred = [name for name in candidates if name.casefold() in explicit] or candidates
    times = [name for name in candidates if matches_pattern(table[name], TIME_OF_DAY_PATTERN)]
    times += [
        name
        for name in table.column_names
        if re.fullmatch(_TIME_OF_DAY_NAME, name.casefold()) and name.casefold() not in explicit
    ]
    non_numeric = [name for name in preferred if not pa.types.is_floating(table[name].type)]
    dates = [name for name in [*non_numeric, *preferred] if name not in times]
    if dates and times and has_repeated_dates(table[dates[0]], dates[0]):
        return [dates[0], times[0]]
    dated = [name for name in non_numeric if not matches_pattern(table[name], TIME_OF_DAY_PATTERN)]
    return (dated or non_numeric or preferred)[:1]
