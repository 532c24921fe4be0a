"""Statistics of the training columns: normalization constants, channel selection and rate."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cpc.kit import CPCError, format_count, make_no_usable_input_error

from .io.roles import TableLayout
from .missing import MISSING_MAGNITUDE, detect_missing_codes, get_channel_codes, mask_codes
from .series import FloatArray, Series

MAX_CHANNELS = 4096
_MAX_FLAG_VALUES, _MAX_LABEL_VALUES = 10, 32
_MIN_DIFFERENCE_COUNT = 12
_BLOCK_SIZE = 1 << 18


@dataclass
class ColumnStatistics:
    """Running statistics of one column. Sums are shifted by the first value for precision."""

    shift: float | None = None
    row_count: int = 0
    value_count: int = 0
    shifted_sum: float = 0.0
    shifted_square_sum: float = 0.0
    difference_count: int = 0
    difference_square_sum: float = 0.0
    increase_count: int = 0
    decrease_count: int = 0
    unit_increase_count: int = 0
    is_integral: bool = True
    distinct_values: set[float] = field(default_factory=set)

    def add_column(self, column: FloatArray) -> None:
        """Accumulate the non-missing values of `column`, in blocks to limit memory."""
        self.row_count += len(column)
        for start in range(0, len(column), _BLOCK_SIZE):
            block = column[start : start + _BLOCK_SIZE]
            if len(values := block[np.abs(block) < MISSING_MAGNITUDE]):
                self._add_block(values)

    def _add_block(self, values: FloatArray) -> None:
        if self.shift is None:
            self.shift = float(values[0])
        shifted = values - self.shift
        self.value_count += len(values)
        self.shifted_sum += shifted.sum()
        self.shifted_square_sum += np.square(shifted).sum()
        differences = values[1:] - values[:-1]
        self.difference_count += len(differences)
        self.difference_square_sum += np.square(differences).sum()
        self.increase_count += int(np.count_nonzero(differences > 0))
        self.decrease_count += int(np.count_nonzero(differences < 0))
        self.unit_increase_count += int(np.count_nonzero(differences == 1))
        self.is_integral = self.is_integral and bool((values == np.rint(values)).all())
        if len(self.distinct_values) <= _MAX_LABEL_VALUES:
            self.distinct_values.update(np.unique(values)[: _MAX_LABEL_VALUES + 1].tolist())

    @property
    def mean(self) -> float:
        return (self.shift or 0) + self.shifted_sum / self.value_count

    @property
    def scale(self) -> float:
        """The standard deviation, or 1 for a constant column."""
        shifted_mean = self.shifted_sum / self.value_count
        return max(0, self.shifted_square_sum / self.value_count - shifted_mean**2) ** 0.5 or 1.0

    @property
    def roughness(self) -> float:
        """The root mean square of the first differences, in units of `scale`."""
        mean_square = self.difference_square_sum / max(1, self.difference_count)
        return float(max(1e-3, mean_square**0.5 / self.scale))

    def detect_non_signal(self) -> str | None:
        """Describe what the column resembles if it is unlikely to be a measured signal."""
        if self.difference_count < _MIN_DIFFERENCE_COUNT:
            is_sparse = self.row_count > 4 * _MIN_DIFFERENCE_COUNT
            return "sparse labels" if self.is_integral and is_sparse else None
        change_count = self.increase_count + self.decrease_count
        is_monotonic = min(self.increase_count, self.decrease_count) <= change_count / 1000
        is_counter = self.unit_increase_count > 0.8 * self.difference_count
        if is_counter or (is_monotonic and change_count > self.difference_count / 2):
            return "a counter or a time"
        is_steady = change_count < self.difference_count / 10
        max_values = _MAX_LABEL_VALUES if self.is_integral and is_steady else _MAX_FLAG_VALUES
        is_discrete = (self.is_integral or is_steady) and len(self.distinct_values) <= max_values
        return "a flag or a label" if is_discrete else None


class DatasetStatistics:
    """The columns and periods of all training series. Columns are keyed by casefolded name."""

    def __init__(self, missing: Sequence[str]) -> None:
        self.missing = missing
        self.missing_codes: dict[str, set[float]] = defaultdict(set)
        """The codes that were detected in each column, other than those in `missing`."""
        self.columns: dict[str, ColumnStatistics] = defaultdict(ColumnStatistics)
        self.rows_by_channels = Counter[frozenset[str]]()
        self.rows_by_period = Counter[float]()
        self.original_names: dict[str, str] = {}
        self.roles: dict[str, str] = {}
        self.first_error = ""
        """The error message of the first unreadable item."""
        self.ambiguous_number: str | None = None

    def add_series(self, series: Series, rows: slice) -> None:
        """Accumulate the training `rows` of `series`."""
        if series.period:
            self.rows_by_period[series.period] += len(series)
        self.rows_by_channels[frozenset(map(str.casefold, series.channels))] += len(series)
        self.roles |= series.roles
        self.ambiguous_number = self.ambiguous_number or series.ambiguous_number
        for name, values in series.channels.items():
            self.original_names.setdefault(name.casefold(), name)
            column = values[rows]
            if self.missing and (codes := get_channel_codes(self.missing, name)):
                column = mask_codes(column, codes)
            if "none" not in self.missing and (codes := detect_missing_codes(column)):
                self.missing_codes[name.casefold()].update(codes)
                column = mask_codes(column, codes)
            self.columns[name.casefold()].add_column(column)

    def list_missing_codes(self, channels: Sequence[str]) -> list[str]:
        """Return the configured and detected codes of `channels`, as `input.missing` entries."""
        detected = {name: sorted(self.missing_codes[name.casefold()]) for name in channels}
        entries = (f"{name}={code:.12g}" for name, codes in detected.items() for code in codes)
        return [*self.missing, *entries]

    def select_channels(self, layout: TableLayout) -> tuple[str, ...]:
        """Return `layout.channels`, or else the set of channels that most rows have.

        Raises:
            CPCError: If `layout` names an unknown column, a channel is empty, there are more than
                `MAX_CHANNELS`, or an inferred channel resembles a label or a counter.
        """
        if not self.columns:
            raise make_no_usable_input_error("training items", self.first_error)
        available = {*self.original_names, *map(str.casefold, self.roles)}
        if unknown := [name for name in layout.get_explicit_roles() if name not in available]:
            names = _format_names(sorted(available))
            raise CPCError(f"the training data has no column {unknown[0]}, only {names}")
        nonempty = {key for key, column in self.columns.items() if column.value_count}
        common = nonempty & self.rows_by_channels.most_common(1)[0][0]
        inferred = tuple(name for key, name in self.original_names.items() if key in common)
        channels = layout.channels or inferred
        if empty := [name for name in channels or self.columns if name.casefold() not in nonempty]:
            raise CPCError(f"the channel {empty[0]} has no values in the training data")
        if len(channels) > MAX_CHANNELS:
            raise CPCError(f"{len(channels):,} channels exceed the limit of {MAX_CHANNELS:,}")
        if self.roles and not layout.channels and len(channels) > 1:
            self._reject_non_signals(channels)
        return channels

    def get_median_rate(self) -> float | None:
        """Return the median sample rate, weighted by row count, or None if no series has one."""
        periods, rows = zip(*sorted(self.rows_by_period.items()) or [(0, 0)], strict=True)
        period = periods[np.cumsum(rows).searchsorted(sum(rows) / 2)]
        return 1 / period if period else None

    def format_summary(self, channels: Sequence[str], rate: float | None) -> str:
        """List the columns of each role, and the sampling period."""
        selected = set(map(str.casefold, channels))
        is_long_form = "variable" in self.roles.values()
        by_role = defaultdict(list)
        for name, role in self.roles.items():
            if role != "channel" or not (name.casefold() in selected or is_long_form):
                by_role["ignored" if role == "channel" else role].append(name or "(unnamed)")
        lines = [f"Channels: {_format_names(channels) if self.roles else len(channels)}"]
        lines += [f"{role.capitalize()}: {_format_names(names)}" for role, names in by_role.items()]
        if codes := self.list_missing_codes(channels):
            lines.append(f"Missing-value codes (`input.missing`): {_format_names(codes)}")
        return "\n".join([*lines, f"A step every {1 / rate:g} s" if rate else "Time counts steps"])

    def _reject_non_signals(self, channels: Sequence[str]) -> None:
        kinds = {name: self.columns[name.casefold()].detect_non_signal() for name in channels}
        if names := [name for name, kind in kinds.items() if kind]:
            remainder = f" (as may {_format_names(names[1:])})" if names[1:] else ""
            raise CPCError(
                f"the column {names[0]} looks like {kinds[names[0]]}{remainder}. Assign its role "
                "with `input.labels`, `input.time`, `input.series` or `input.ignore`, or list "
                "every channel in `input.channels`"
            )


def _format_names(names: Sequence[str]) -> str:
    suffix = f" and {format_count(len(names) - 30, 'other')}" if len(names) > 30 else ""
    return ", ".join(names[:30]) + suffix
