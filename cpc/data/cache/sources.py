"""Random access to an item's samples for training, and the format of a cache file.

A cache file holds a header, the samples in the modality's `cache_dtype`, and the pauses.
"""

import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched, chain
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cpc.data.cache.directory import Lease
from cpc.errors import CPCError, ReadError
from cpc.modality.base import Modality, SampleBlock, read_first_samples
from cpc.modality.items import Item

type Pauses = Sequence[Sequence[int]]
"""The start and the stop sample of each long silence."""
type CacheHeader = tuple[str, int, Pauses]
"""The fields of a `SampleSource`."""

_HEADER = struct.Struct("<32sqqI")
"""The hash of the source file, the sample count, the pause count and a checksum."""
_PAUSE = struct.Struct("<qq")
_PREROLL_SAMPLES = 1024
"""Samples decoded on each side of a window, so that the resampler's filter is filled."""


@dataclass(slots=True, eq=False)
class SampleSource(ABC):
    """The `length` samples of one item. `source_digest` is the hash of its file's contents."""

    source_digest: str
    length: int
    pauses: Pauses

    @abstractmethod
    def read_into(self, out: NDArray[Any], start: int) -> None:
        """Fill `out` with the samples from index `start` on."""


@dataclass(slots=True, eq=False)
class InMemorySource(SampleSource):
    """Samples in an array."""

    samples: NDArray[Any]

    def read_into(self, out: NDArray[Any], start: int) -> None:
        out[:] = self.samples[start : start + len(out)]


@dataclass(slots=True, eq=False)
class CachedSource(SampleSource):
    """Samples in the cache file `path`, which `lease` protects from `cpc cache clear`."""

    path: str
    lease: Lease

    def read_into(self, out: NDArray[Any], start: int) -> None:
        # Reading takes a quarter of the time of memory mapping, and leaves no page resident.
        with open(self.path, "rb", buffering=0) as file:
            file.seek(_HEADER.size + start * out.strides[0])
            if file.readinto(out.data) < out.nbytes:
                raise CPCError(f"the cache file {self.path} is truncated: run the command again")


@dataclass(slots=True, eq=False)
class OnDemandSource(SampleSource):
    """Decodes each window from the item's own file, which must still have `file_stats`."""

    item: Item
    file_stats: object
    modality: Modality

    def read_into(self, out: NDArray[Any], start: int) -> None:
        item, rate = self.item, self.modality.rate
        offset = 0
        if self.modality.axes == 1:
            # A whole second is also a whole number of samples at the file's rate, so resampling
            # from there gives the same samples as resampling the entire item.
            offset = max(start - _PREROLL_SAMPLES, 0) // math.ceil(rate) * math.ceil(rate)
            stop = start + len(out) + _PREROLL_SAMPLES
            end = item.start + stop / rate if stop < self.length else item.end
            item = replace(item, start=item.start + offset / rate, end=end)
        try:
            if item.stat_files() != self.file_stats:
                raise ReadError("it has changed")
            samples = read_first_samples(self.modality, item, start - offset + len(out))
        except ReadError as error:
            raise CPCError(f"{self.item} can no longer be read: {error}") from error
        samples = samples[start - offset :]
        out[: len(samples)] = to_cache_dtype(samples, self.modality)
        out[len(samples) :] = 0  # A seek in a compressed file can be off by a few samples.


@dataclass(frozen=True, slots=True)
class Clip:
    """The `length` samples of `item` that start at index `offset` of `source`."""

    item: Item
    source: SampleSource
    length: int
    offset: int = 0

    def read_into(self, out: NDArray[Any], start: int) -> None:
        """Copy the samples from `start` on into `out`. Rows outside the clip stay unchanged."""
        first, last = max(start, 0), min(start + len(out), self.length)
        self.source.read_into(out[first - start : last - start], self.offset + first)

    def get_time_range(self, rate: float) -> tuple[float, float | None]:
        """Return the clip's start and end in its recording, in seconds, as an `Item` has them."""
        stop = self.offset + self.length
        end = self.item.end if stop == self.source.length else self.item.start + stop / rate
        return self.item.start + self.offset / rate, end


def split_at_pauses(clips: Sequence[Clip], min_length: int) -> list[Clip]:
    """Cut whole-item clips at their pauses, and keep the pieces of `min_length` samples or more."""

    @cache
    def find_spans(source: SampleSource) -> list[tuple[int, int]]:
        edges = batched([0, *chain.from_iterable(source.pauses), source.length], 2, strict=True)
        return [(stop - start, start) for start, stop in edges if stop - start >= min_length]

    pieces = []
    for clip in clips:
        if clip.source.pauses:
            pieces += [Clip(clip.item, clip.source, *span) for span in find_spans(clip.source)]
        else:
            pieces.append(clip)
    return pieces


def to_cache_dtype(block: SampleBlock, modality: Modality) -> NDArray[Any]:
    """Convert `block` to `modality.cache_dtype`. An unsigned dtype spans the values 0 to 1."""
    dtype = np.dtype(modality.cache_dtype)
    if dtype.kind == "u":
        block = np.rint(block.clip(0, 1) * np.iinfo(dtype.name).max)
    return block.astype(dtype, copy=False)


def write_samples(file: BinaryIO, blocks: Iterable[NDArray[Any]]) -> None:
    """Write `blocks` after the space for the header."""
    file.seek(_HEADER.size)
    file.writelines(block.tobytes() for block in blocks)


def write_cache_header(file: BinaryIO, header: CacheHeader) -> None:
    """Complete a cache file after `write_samples`."""
    source_digest, length, pauses = header
    trailer = b"".join(_PAUSE.pack(*pause) for pause in pauses)
    file.write(trailer)
    file.seek(0)
    checksum = zlib.crc32(trailer, zlib.crc32(source_digest.encode(), length))
    file.write(_HEADER.pack(source_digest.encode(), length, len(pauses), checksum))


def read_cache_header(path: str, sample_bytes: int) -> CacheHeader | None:
    """Return the header, or None if the file is missing or has the wrong size or checksum."""
    try:
        with open(path, "rb", buffering=0) as file:
            source_digest, length, pause_count, checksum = _HEADER.unpack(file.read(_HEADER.size))
            end = _HEADER.size + length * sample_bytes
            if file.seek(0, 2) != end + pause_count * _PAUSE.size:
                return None
            file.seek(end)
            trailer = file.read() if pause_count else b""
    except OSError, struct.error:
        return None
    if checksum != zlib.crc32(trailer, zlib.crc32(source_digest, length)):
        return None
    return source_digest.decode(), length, tuple(_PAUSE.iter_unpack(trailer))


def get_sample_bytes(modality: Modality) -> int:
    """Return the size of one sample of `modality` in the cache."""
    return math.prod(modality.sample_shape) * np.dtype(modality.cache_dtype).itemsize
