"""`Item`, the unit of input, its skip record, and its creation from what a caller passes."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from stat import S_ISREG
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from torch import Tensor

from cpc.errors import CPCError, ReadError
from cpc.modality.file_contents import get_source_name, iter_chunks, write_file
from cpc.modality.recording import Recording
from cpc.utils.files import hash_json
from cpc.utils.logging import logger

type Timestamps = NDArray[np.float64] | NDArray[np.datetime64]

_MAX_SECONDS_EXPONENT, _MIN_SECONDS_EXPONENT = 38, -24
"""The powers of two that bound a bisection: thousands of years, and a fraction of a microsecond."""


@dataclass(frozen=True)
class Text:
    """Text that is passed in place of a file. A plain string is always treated as a path.

    Attributes:
        words: The text itself.
    """

    words: str


@dataclass(frozen=True)
class InMemory:
    """Data that the caller passed in place of a file, with its sample rate if known."""

    data: Any
    rate: float | None = None


@dataclass(frozen=True, slots=True)
class Item:
    """A recording, or its segment from `start` to `end` seconds after its first sample."""

    id: str
    path: Path
    """The file, or a display name for the data in `memory`."""
    start: float = 0.0
    end: float | None = None
    split: str | None = None
    group: str | None = None
    recording_index: int | None = None
    """The index of the recording, in a file that contains several."""
    origin: float | np.datetime64 | None = None
    """The timestamp of the recording's first sample, if it has one.

    It may also be any object for which `origin + seconds` gives timestamps, such as a calendar.
    """
    gap: float = 0.0
    """The duration, in seconds, of the unrecorded interval that ends at `start`."""
    companions: tuple[Path, ...] = ()
    """Additional files that the modality opens to read this item."""
    channels: tuple[int, ...] = ()
    """Zero-based indices of the file's channels that the item selects. Empty selects all."""
    encoding: str | None = None
    """The encoding of a text file that is neither UTF-8 nor UTF-16."""
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The item's manifest cells, by column name."""
    memory: InMemory | None = field(default=None, compare=False)
    is_reported_missing: bool = field(default=False, compare=False)
    """Whether a warning about its manifest has counted the file as missing."""

    @property
    def recording_key(self) -> tuple[Path, int | None]:
        """A key that is equal for all segments of one recording."""
        return self.path, self.recording_index

    @property
    def text(self) -> str:
        """The item's text if it is an in-memory `Text`, and otherwise the empty string."""
        data = self.memory and self.memory.data
        return data.words if isinstance(data, Text) else ""

    @property
    def on_disk(self) -> bool:
        """Whether a file contains the item. A table cell is both on disk and in memory."""
        return self.path.is_absolute() or not self.memory

    @property
    def end_or_inf(self) -> float:
        """`end`, or infinity if the item extends to the end of the recording."""
        return math.inf if self.end is None else self.end

    def with_id(self, item_id: str) -> Item:
        """Return a copy with another id, three times as fast as `dataclasses.replace` does."""
        return Item(item_id, *_get_fields_after_id(self))

    def to_timestamps(self, times: NDArray[np.float64]) -> Timestamps | None:
        """Convert seconds since the first sample to timestamps, or None if there is no `origin`."""
        if isinstance(self.origin, np.datetime64):
            return np.asarray(self.origin + (times * 1e6).round().astype("timedelta64[us]"))
        return None if self.origin is None else self.origin + times

    def find_times(self, timestamps: Timestamps) -> NDArray[np.float64]:
        """Invert `to_timestamps` by bisection, since an `origin` supports only addition."""
        times = np.full(len(timestamps), 2.0**_MAX_SECONDS_EXPONENT)
        for exponent in range(_MAX_SECONDS_EXPONENT, _MIN_SECONDS_EXPONENT, -1):
            earlier = times - 2.0**exponent
            candidates: Any = self.to_timestamps(earlier)
            times = np.where(candidates >= timestamps, earlier, times)
        return times

    def get_fingerprint(self) -> tuple[object, ...]:
        """Return a cache key that changes whenever the item's samples may have changed."""
        segment = self.recording_index, self.start, self.end, *self.channels
        return str(self.path), self.stat_files(), *segment, *filter(None, [self.encoding])

    def stat_files(self) -> tuple[tuple[int, int, int], ...]:
        """Return `(size, mtime_ns, ctime_ns)` for the file and for each companion.

        Raises:
            ReadError: One of them is missing or is not a regular file.
        """
        return tuple(map(_stat_file, (self.path, *self.companions)))

    def hash_contents(self, hash_file: Callable[[Path], str]) -> str:
        """Return one hash of the file and its companions, using `hash_file` for each."""
        hashes = [hash_file(path) for path in (self.path, *self.companions)]
        return hash_json(*hashes) if self.companions else hashes[0]

    def __str__(self) -> str:
        name = str(self.path)
        if self.recording_index is not None:
            noun = "row" if self.memory and isinstance(self.memory.data, Text) else "recording"
            name += f", {noun} {self.recording_index + 1}"
        name += "".join(f", channel {index}" for index in self.channels)
        return name if self.start == 0 and self.end is None else f"{name} from {self.start:.10g} s"


_get_fields_after_id = attrgetter(*(item_field.name for item_field in fields(Item)[1:]))


def _stat_file(path: Path) -> tuple[int, int, int]:
    """The ctime detects an edit that preserves the mtime."""
    try:
        stat = path.stat()
    except OSError as error:
        raise ReadError(error.strerror) from error
    if not S_ISREG(stat.st_mode):
        raise ReadError("not a regular file")
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass(frozen=True)
class SkippedItem:
    """An item that could not be used, with the reason."""

    item: Item
    reason: str

    def __str__(self) -> str:
        return f"{self.item}: {self.reason}"


def skip_item(item: Item, reason: object) -> SkippedItem:
    """Log a warning that `item` is skipped, unless one has counted it, and return its record."""
    skipped = SkippedItem(item, str(reason))
    if not item.is_reported_missing:
        logger.warning("skipped %s", skipped)
    return skipped


def order_skipped_items(
    skipped: Mapping[str, SkippedItem], items: Iterable[Item]
) -> list[SkippedItem]:
    """Return the records in `skipped`, which is keyed by item id, in the order of `items`."""
    return [skipped[item.id] for item in items if item.id in skipped]


def wrap_source(source: Any, sample_rate: float | None, index: int) -> Item:
    """Return the item for a caller's `index`-th path or data in memory, with `index` as its id.

    Raises:
        CPCError: If `sample_rate` contradicts `source`, or `source` needs `open_sources`.
    """
    source = _unwrap_file_dict(source)
    if _is_file_content(source):
        raise CPCError(f"source {index} is bytes or a file object, which only model.encode takes")
    if isinstance(source, str | os.PathLike):
        if sample_rate is not None:
            raise CPCError(f"`sample_rate` is for arrays, and {source} is a file")
        return Item(str(index), Path(os.path.abspath(source)))
    group = origin = None
    if isinstance(source, Recording):
        sample_rate = _resolve_rate(source.rate, sample_rate)
        group = source.group
        origin = source.start_time
        source = replace(source, rate=sample_rate)
    elif isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
        sample_rate = _resolve_rate(source["sampling_rate"], sample_rate)
        source = source["array"]
    data = source.numpy(force=True) if isinstance(source, Tensor) else source
    memory = InMemory(data, sample_rate)
    return Item(str(index), Path(f"array {index}"), group=group, origin=origin, memory=memory)


@contextmanager
def open_sources(
    sources: Sequence[Any], sample_rate: float | None, suffixes: Collection[str]
) -> Iterator[list[Item]]:
    """Yield the item of each source. Bytes and file objects are files until the block ends.

    Through a temporary file they reach the reader of files, in any modality. A `ReadError` from the
    block names the source in place of that file.

    Args:
        sources: Anything that `wrap_source` accepts, bytes, or file objects.
        sample_rate: The rate of arrays.
        suffixes: The suffixes that the modality reads.
    """
    is_single = isinstance(sources, str | os.PathLike | Mapping | Recording)
    if is_single or _is_file_content(sources):
        raise CPCError(
            f"`sources` must be a list, not {type(sources).__name__}: use encode for one"
        )
    with ExitStack() as stack:
        get_directory = cache(lambda: Path(stack.enter_context(TemporaryDirectory(prefix="cpc-"))))
        items = []
        description_by_path = {}
        for index, source in enumerate(sources):
            if _is_file_content(content := _unwrap_file_dict(source)):
                if sample_rate is not None:
                    raise CPCError(f"`sample_rate` is for arrays, and source {index} holds a file")
                name = get_source_name(source)
                description = name or f"source {index}"
                chunks = iter_chunks(content, description)
                content = write_file(chunks, get_directory() / f"source-{index}", name, suffixes)
                description_by_path[str(content)] = description
            items.append(wrap_source(content, sample_rate, index))
        try:
            yield items
        except ReadError as error:
            message = str(error)
            for path, description in description_by_path.items():
                message = message.replace(path, description)
            error.args = (message,)
            raise


def _resolve_rate(source_rate: float | None, sample_rate: float | None) -> float | None:
    if source_rate and sample_rate not in (None, source_rate):
        raise CPCError(f"`{sample_rate=}` contradicts the source's own rate, {source_rate:g}")
    return source_rate or sample_rate


def _unwrap_file_dict(source: Any) -> Any:
    """Return the bytes, or else the path, of a Hugging Face dict that has not been decoded."""
    if isinstance(source, Mapping) and source.keys() == {"bytes", "path"}:
        return source["bytes"] or source["path"] or b""
    return source


def _is_file_content(source: Any) -> bool:
    is_byte_view = isinstance(source, memoryview) and isinstance(source.obj, bytes | bytearray)
    is_bytes = isinstance(source, bytes | bytearray) or (is_byte_view and source.format == "B")
    is_file_object = callable(getattr(source, "read", None))
    return is_bytes or (is_file_object and not isinstance(source, os.PathLike))
