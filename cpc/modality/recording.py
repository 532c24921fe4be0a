"""`Recording`, the samples and metadata that a plugin or a caller provides, and its `Intervals`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpc.errors import CPCError, ReadError
from cpc.registry import format_exception
from cpc.utils.strings import normalize_nfc

type Array = NDArray[Any]

_OVERLAP_TOLERANCE = 0.011
"""Seconds by which adjacent intervals may overlap, which allows for times rounded to 10 ms."""


@dataclass(frozen=True)
class Recording:
    """The samples and metadata of one recording, as `load` returns and `model.encode` takes them.

    Attributes:
        samples: An array of shape `(time, ...)` for a signal, or `(rows, columns[, channels])` for
            a grid; for tokens, a string or a sequence of strings or integers. It may also be a
            function that returns these, or yields them in blocks.
        rate: Samples per second. If None, time is measured in samples.
        start_time: The time of the first sample, from which frames get their timestamps: a
            `datetime`, a `datetime64`, an ISO 8601 string, or a number of seconds. A time with a
            time zone is converted to UTC.
        name: Distinguishes the recordings of one file in their item ids.
        channels: The channel names, which are matched case-insensitively with the model's.
        group: The group, such as the subject, that a probe keeps within one split.
        labels: Maps a name to one label for the whole recording, or to `Intervals`.

    Raises:
        ReadError: `rate`, `start_time`, `channels` or `labels` is invalid.
    """

    samples: Any
    rate: float | None = None
    start_time: Any = field(default=None, kw_only=True)
    name: str = field(default="", kw_only=True)
    channels: Sequence[str] = field(default=(), kw_only=True)
    group: str | None = field(default=None, kw_only=True)
    labels: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        """Normalize the types that file libraries return, such as a rate in a 1-element array."""
        names = [self.channels] if isinstance(self.channels, str) else self.channels
        names = tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)
        rate = None if self.rate is None else float(np.asarray(self.rate).item())
        if rate is not None and not 0 < rate < math.inf:
            raise ReadError(f"Recording.rate={rate:g} must be positive and finite")
        if len({name.casefold() for name in names}) < len(names):
            raise ReadError(f"Recording.channels={names} must be unique, ignoring case")
        if not isinstance(self.labels, Mapping) or not all(
            isinstance(label, Intervals) or np.ndim(label) == 0 for label in self.labels.values()
        ):
            raise ReadError("Recording.labels must be a dict of scalars or Intervals.of(...)")
        object.__setattr__(self, "channels", names)
        object.__setattr__(self, "rate", rate)
        object.__setattr__(self, "start_time", parse_start_time(self.start_time))

    def select_channels(self, names: Sequence[str], block: Array) -> Array:
        """Return the named channels of `block`, whose last axis is this recording's channels."""
        indices = {name.casefold(): index for index, name in enumerate(self.channels)}
        if len(indices) != block.shape[-1]:
            raise ReadError(f"the last axis of {block.shape} must be its {len(indices)} channels")
        if missing := [name for name in names if name.casefold() not in indices]:
            raise ReadError(f"it has no channel {missing[0]}, only {', '.join(self.channels)}")
        return block[..., [indices[name.casefold()] for name in names]]

    def iter_raw_blocks(self) -> Iterator[Any]:
        """Yield the blocks of `samples` without conversion."""
        if isinstance(self.samples, Iterator):
            raise ReadError("Recording.samples is read repeatedly: pass the generator function")
        with translate_to_read_error():
            samples = self.samples() if callable(self.samples) else self.samples
            yield from samples if isinstance(samples, Iterator) else [samples]

    def iter_blocks(self) -> Iterator[Array]:
        """Yield the samples as real arrays, with NaN in place of masked values."""
        with translate_to_read_error():
            for block in self.iter_raw_blocks():
                array = np.asarray(block)
                if array.dtype.kind not in "biuf" or not array.ndim:
                    raise ReadError(f"read as {array.dtype} {array.shape}, not as real numbers")
                yield np.where(block.mask, np.nan, array) if np.ma.is_masked(block) else array


def parse_start_time(value: Any) -> float | np.datetime64 | None:
    """Return seconds, or a `datetime64` without a time zone. NaN and NaT become None."""
    with suppress(TypeError, ValueError):
        if value is None or value != value:
            return None
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
        time = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(time, datetime) and time.tzinfo:
            time = time.astimezone(UTC).replace(tzinfo=None)
        if isinstance(time, date | np.datetime64):
            return np.datetime64(time, "us")
    expected = "a datetime, an ISO 8601 string or a finite number of seconds"
    raise ReadError(f"Recording.start_time={value!r} must be {expected}")


@dataclass(frozen=True)
class Intervals:
    """The labeled intervals of one recording, sorted, in seconds from its first sample."""

    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    labels: NDArray[np.str_]
    epoch: np.datetime64 | None = field(default=None, kw_only=True)
    """If a label reader sets it, the times are seconds from this timestamp instead."""

    @classmethod
    def of(cls, entries: Iterable[tuple[float, float, str]], where: str) -> Intervals:
        """Build intervals from tuples.

        Args:
            entries: `(start, end, label)` in any order. Duplicates, entries with an empty label
                and entries without duration are dropped.
            where: The name of the source, for error messages.

        Raises:
            CPCError: Two intervals overlap.
        """
        normalized = ((start, end, normalize_nfc(label.strip())) for start, end, label in entries)
        rows = sorted({row for row in normalized if row[2] and row[0] < row[1]})
        for (_, end, first), (start, _, second) in pairwise(rows):
            if start < end - _OVERLAP_TOLERANCE:
                raise CPCError(f"{where}: {first!r} and {second!r} overlap at {start:g} s")
        starts, ends = (np.array([row[column] for row in rows], np.float64) for column in (0, 1))
        return cls(starts, ends, np.array([row[2] for row in rows], np.str_))

    def find_indices(self, times: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the index of the interval that contains each time, or -1 if none does."""
        index = self.starts.searchsorted(times, "right") - 1
        return np.where(times < np.append(self.ends, 0)[index], index, -1)

    def get_labeled_seconds(self, start: float, end: float) -> float:
        """Return the total labeled duration between `start` and `end`."""
        return float((self.ends.clip(start, end) - self.starts.clip(start, end)).sum())


@contextmanager
def translate_to_read_error() -> Iterator[None]:
    """Convert any exception, because each library has its own types for a corrupt file."""
    try:
        yield
    except ReadError, MemoryError:
        raise
    except Exception as error:
        raise ReadError(getattr(error, "strerror", None) or format_exception(error)) from error
