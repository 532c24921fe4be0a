"""Lookup of items in the cache, and parallel decoding of those that are missing.

A cache file's name is a hash of everything that its contents depend on, and the file appears by
one rename. So no file is stale or partial, jobs can share the cache, and a killed job loses only
the items that it was decoding.
"""

import errno
import hashlib
import os
import sys
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from cpc.data.cache.directory import HEADER_ONLY_SUFFIX, CacheDirectory, DiskQuota, Lease
from cpc.data.cache.sources import (
    CachedSource,
    CacheHeader,
    Clip,
    InMemorySource,
    OnDemandSource,
    SampleSource,
    get_sample_bytes,
    read_cache_header,
    to_cache_dtype,
    write_cache_header,
    write_samples,
)
from cpc.errors import ReadError
from cpc.modality.base import Modality, read_validated_blocks
from cpc.modality.items import Item, SkippedItem
from cpc.modality.readers import PauseFinder
from cpc.registry import get_registry
from cpc.utils.files import atomic_write, hash_file, hash_json, hash_module_source
from cpc.utils.logging import logger, show_progress
from cpc.utils.strings import format_count
from cpc.utils.threads import get_usable_cpu_count

type SourceOrError = SampleSource | ReadError
_DECODE_THREAD_COUNT = min(32, get_usable_cpu_count() + 2)
_SIZE_ESTIMATE_FILE_COUNT = 32
_MIN_LOGGED_BYTES = 1e9


def cache_items(items: Sequence[Item], modality: Modality) -> tuple[list[Clip], list[SkippedItem]]:
    """Decode `items` into the cache. Items with the same samples share one source.

    Returns:
        A clip for each readable item, and the items that cannot be read.
    """
    index_by_key: dict[Hashable, int] = {}
    distinct_items, indices = list[Item](), list[int]()
    for item in items:
        key = item.recording_key, item.start, item.end, item.companions, item.channels
        indices.append(index_by_key.setdefault(id(item) if item.memory else key, len(index_by_key)))
        if indices[-1] == len(distinct_items):
            distinct_items.append(item)
    del index_by_key
    sources = CacheBuilder(modality).build_sources(distinct_items)
    clips, skipped = [], []
    for item, index in zip(items, indices, strict=True):
        if isinstance(source := sources[index], SampleSource):
            clips.append(Clip(item, source, source.length))
        else:
            skipped.append(SkippedItem(item, str(source)))
    return clips, skipped


def hash_modality(modality: Modality) -> str:
    """Hash the modality's settings and code. Code without a source file gets a random hash."""
    return hash_json(modality.model_dump(mode="json"), modality.source_hash or uuid.uuid4().hex)


class CacheBuilder:
    """Finds or creates the `SampleSource` of items in the cache directory of `modality`."""

    def __init__(self, modality: Modality) -> None:
        self.modality = modality
        self.finder_class = None
        hashes = [modality.source_hash]
        if (name := modality.name) in get_registry().list_names("pause finder"):
            self.finder_class = get_registry().load_target("pause finder", name, name)
            hashes.append(hash_module_source(sys.modules.get(self.finder_class.__module__)))
        version = uuid.uuid4().hex if None in hashes else hash_json(hash_modality(modality), hashes)
        self.directory = CacheDirectory.for_modality(name, version)
        self.lease = Lease(self.directory, temporary=None in hashes)
        self.sample_bytes = get_sample_bytes(modality)
        self.hash_file = lru_cache(maxsize=4096)(hash_file)

    def build_sources(self, items: Sequence[Item]) -> list[SourceOrError | None]:
        """Return each item's source or error.

        If the corpus does not fit the quota, only the items decoded for the size estimate are
        cached, and the others get an `OnDemandSource`.
        """
        # In threads these short system calls are three times slower, from contention for the GIL.
        sources = [self._find_source(item) for item in items]
        cached_samples = sum(each.length for each in sources if isinstance(each, CachedSource))
        quota = DiskQuota(self.directory.path, cached_samples * self.sample_bytes)

        def decode_items(title: str, indices: Sequence[int]) -> None:
            with show_progress(title, len(indices)) as update:
                results = _map_in_threads(lambda i: self._build_source(items[i], quota), indices)
                for done_count, (index, result) in enumerate(zip(indices, results, strict=True), 1):
                    sources[index] = result
                    update(done_count)

        unsized = [i for i, source in enumerate(sources) if source is None and items[i].end is None]
        decode_items("Decoding a sample", unsized[:: len(unsized) // _SIZE_ESTIMATE_FILE_COUNT + 1])
        required = round(self._estimate_required_bytes(items, sources, unsized))
        free = round(quota.get_free_bytes())
        if required > free:
            quota.close()
            logger.warning(
                "Decoding the rest would take about %s, and %s has %s free. It is read from its "
                "own files, which is slower. CPC_CACHE can name a larger disk.",
                *(decimal(required), self.directory.path.parent, decimal(free)),
            )
        elif required > _MIN_LOGGED_BYTES:
            logger.info("Decoding about %s into %s.", decimal(required), self.directory.path)
        pending = type(None) if required > free else OnDemandSource | None
        decode_items("Decoding", [i for i, each in enumerate(sources) if isinstance(each, pending)])
        if required <= free and (count := sum(isinstance(s, OnDemandSource) for s in sources)):
            logger.warning("The cache is full: %s will bypass it.", format_count(count, "item"))
        return sources

    def _estimate_required_bytes(
        self, items: Sequence[Item], sources: Sequence[SourceOrError | None], unsized: Sequence[int]
    ) -> float:
        """Estimate the size of the uncached items from the decoded ones among `unsized`."""
        decoded_samples = file_bytes = 0
        for index in unsized:
            if isinstance(source := sources[index], SampleSource):
                decoded_samples += source.length
                file_bytes += _get_file_size(items[index])
        sample_count = 0.0
        for item, source in zip(items, sources, strict=True):
            if isinstance(source, OnDemandSource):
                sample_count += source.length
            elif source is None and item.end is None:
                sample_count += _get_file_size(item) * decoded_samples / max(file_bytes, 1)
            elif source is None:
                sample_count += (item.end_or_inf - item.start) * self.modality.rate
        return sample_count * self.sample_bytes

    def _get_cache_path(self, item: Item) -> str:
        key = hash_json(item.get_fingerprint())
        return f"{self.directory.path}{os.sep}{key[:2]}{os.sep}{key}"

    def _find_source(self, item: Item) -> SourceOrError | None:
        try:
            if item.memory:
                return self._load_in_memory(item)
            path = self._get_cache_path(item)
            if header := read_cache_header(path, self.sample_bytes):
                return CachedSource(*header, path, self.lease)
            if header := read_cache_header(path + HEADER_ONLY_SUFFIX, 0):
                return OnDemandSource(*header, item, item.stat_files(), self.modality)
        except ReadError as error:
            return error
        return None

    def _load_in_memory(self, item: Item) -> InMemorySource:
        block = np.concatenate(list(read_validated_blocks(self.modality, item)))
        samples = to_cache_dtype(block, self.modality)
        if finder := self._create_pause_finder():
            finder.add(block)
        digest = item.hash_contents(self.hash_file) if item.on_disk else None
        digest = digest or hashlib.sha256(samples.tobytes()).hexdigest()
        return InMemorySource(digest, len(samples), finder.pauses() if finder else [], samples)

    def _build_source(self, item: Item, quota: DiskQuota) -> SourceOrError:
        try:
            path = self._get_cache_path(item)
            file_stats = item.stat_files()
            if quota.get_free_bytes():
                try:
                    header = self._write_cache_file(item, path, quota)
                    return CachedSource(*header, path, self.lease)
                except OSError as error:  # A file system quota does not show in the free space.
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    quota.close()
            header = self._write_cache_file(item, path + HEADER_ONLY_SUFFIX, None)
            return OnDemandSource(*header, item, file_stats, self.modality)
        except ReadError as error:
            return error

    def _write_cache_file(self, item: Item, path: str, quota: DiskQuota | None) -> CacheHeader:
        """Without a `quota`, decode the item only to validate it and to write its header."""
        finder = self._create_pause_finder()
        lengths = []

        def iter_blocks() -> Iterator[NDArray[Any]]:
            for block in read_validated_blocks(self.modality, item):
                lengths.append(len(block))
                if finder:
                    finder.add(block)
                if quota:
                    quota.reserve_bytes(len(block) * self.sample_bytes)
                    yield to_cache_dtype(block, self.modality)

        with atomic_write(Path(path)) as file:
            write_samples(file, iter_blocks())
            pauses = finder.pauses() if finder else []
            header = item.hash_contents(self.hash_file), sum(lengths), pauses
            write_cache_header(file, header)
        return header

    def _create_pause_finder(self) -> PauseFinder | None:
        return self.finder_class(self.modality.rate) if self.finder_class else None


def _get_file_size(item: Item) -> int:
    return sum(stats[0] for stats in item.stat_files())


def _map_in_threads[T, R](function: Callable[[T], R], values: Iterable[T]) -> Iterator[R]:
    pool = ThreadPoolExecutor(_DECODE_THREAD_COUNT)
    try:
        yield from pool.map(function, values, buffersize=16 * _DECODE_THREAD_COUNT)
    finally:
        pool.shutdown(cancel_futures=True)
