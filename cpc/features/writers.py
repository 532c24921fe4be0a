"""Writers for the interleaved feature chunks of many items: one file per item, or shards.

Both writers receive an item's rows through `append_rows`, followed by either `finish_item` or
`discard_item`. They journal an item only after its file has been renamed to its final path.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from cpc.features.kaldi import KaldiShard
from cpc.features.parquet import ParquetShard
from cpc.features.reading import SUFFIX_BY_FORMAT
from cpc.features.rows import RowBuffer, RowWriter, StackedLayerWriter
from cpc.features.store import SHARD_DIRECTORY, AppendEntry, JournalEntry, make_shard_name
from cpc.inference.pooling import Frames, Pooling
from cpc.modality.items import Item
from cpc.utils.files import atomic_write

SHARD_BYTES = 1 << 30
SHARD_SECONDS = 300
"""A shard is committed at either limit, which bounds the work that a killed process loses."""
WRITER_THREAD_COUNT = 4
_MAX_PENDING_CALLS = 512
_MAX_PENDING_BYTES = 1 << 28


@dataclass
class PerItemWriter:
    """Writes one `.npy` per item, with shape `(rows, width)`, or `(width,)` for a pooled item."""

    directory: Path
    append_entry: AppendEntry
    layer_axis: tuple[int, ...]
    """`(layers,)` to split the rows into layers along a new first axis, or else empty."""
    unfinished: dict[str, RowWriter | StackedLayerWriter] = field(default_factory=dict)

    def append_rows(self, name: str, rows: Frames) -> None:
        if rows.ndim == 1:
            with atomic_write(self.directory / name, durable=False) as file:
                np.save(file, rows.reshape(*self.layer_axis, -1))
            return
        if name not in self.unfinished:
            writer_class = StackedLayerWriter if self.layer_axis else RowWriter
            path = self.directory / name
            self.unfinished[name] = writer_class(path, rows.shape[1], *self.layer_axis)
        self.unfinished[name].append_rows(rows)

    def finish_item(self, entry: JournalEntry) -> None:
        if entry.name in self.unfinished:
            self.unfinished[entry.name].commit()
            del self.unfinished[entry.name]
        self.append_entry(replace(entry, size=(self.directory / entry.file).stat().st_size))

    def discard_item(self, name: str) -> None:
        if name in self.unfinished:
            self.unfinished.pop(name).close()

    def flush(self) -> None:
        """Do nothing, since `finish_item` commits each file."""

    def close(self) -> None:
        for name in list(self.unfinished):
            self.discard_item(name)


class ThreadedWriter:
    """Calls a `PerItemWriter` from threads, since a GPU encodes faster than one thread writes.

    All calls for an item run on one thread, in order. A later call raises their errors.
    """

    def __init__(self, writer: PerItemWriter) -> None:
        self.writer = writer
        self.threads = [ThreadPoolExecutor(1) for _ in range(WRITER_THREAD_COUNT)]
        self.futures = deque[tuple[Future[None], int]]()
        self.pending_bytes = 0
        self.has_failed = False

    def append_rows(self, name: str, rows: Frames) -> None:
        self._submit_call(name, partial(self.writer.append_rows, name, rows), rows.nbytes)

    def finish_item(self, entry: JournalEntry) -> None:
        self._submit_call(entry.name, partial(self.writer.finish_item, entry))

    def discard_item(self, name: str) -> None:
        self._submit_call(name, partial(self.writer.discard_item, name))

    def flush(self) -> None:
        """Wait for all calls."""
        while self.futures:
            self._wait_for_oldest_call()

    def close(self) -> None:
        for thread in self.threads:
            thread.shutdown(cancel_futures=True)
        self.writer.close()

    def _submit_call(self, name: str, call: Callable[[], None], byte_count: int = 0) -> None:
        thread = self.threads[hash(name) % len(self.threads)]
        self.futures.append((thread.submit(self._run_call, call), byte_count))
        self.pending_bytes += byte_count
        while len(self.futures) > _MAX_PENDING_CALLS or self.pending_bytes > _MAX_PENDING_BYTES:
            self._wait_for_oldest_call()

    def _wait_for_oldest_call(self) -> None:
        future, byte_count = self.futures.popleft()
        self.pending_bytes -= byte_count
        future.result()

    def _run_call(self, call: Callable[[], None]) -> None:
        """Skip all calls after an error, so that an item with missing rows is never committed."""
        if not self.has_failed:
            try:
                call()
            except BaseException:
                self.has_failed = True
                raise


class Shard(Protocol):
    """A file of many items, which exists at `path` only after `commit`."""

    path: Path

    def append_item(self, item: Item, rows: RowBuffer) -> int:
        """Write the rows of `item`, and return their `FeatureLocation.offset`."""

    def commit(self) -> None:
        """Finish the temporary file, and rename it to `path`."""

    def close(self) -> None:
        """Delete the temporary file, unless it was committed."""


class _NpyShard(RowWriter):
    def append_item(self, item: Item, rows: RowBuffer) -> int:
        for _, block in rows.iter_blocks():
            self.append_rows(block)
        return self.row_count - rows.row_count


@dataclass
class ShardWriter:
    """Writes shards in `file_format` that each hold many of `items`, which are keyed by name."""

    directory: Path
    append_entry: AppendEntry
    file_format: str
    items: Mapping[str, Item]
    pooling: Pooling
    unfinished: dict[str, RowBuffer] = field(default_factory=dict)
    shard: Shard | None = None
    shard_entries: list[JournalEntry] = field(default_factory=list)
    shard_bytes: int = 0
    flush_time: float = field(default_factory=time.monotonic)

    def append_rows(self, name: str, rows: Frames) -> None:
        if name not in self.unfinished:
            self.unfinished[name] = RowBuffer(self.directory, rows.shape[-1])
        self.unfinished[name].append_rows(rows)

    def finish_item(self, entry: JournalEntry) -> None:
        with closing(self.unfinished.pop(entry.name)) as rows:
            self.shard = self.shard or self._open_shard(rows.feature_dim)
            offset = self.shard.append_item(self.items[entry.name], rows)
        file = f"{SHARD_DIRECTORY}/{self.shard.path.name}"
        self.shard_entries.append(replace(entry, file=file, first_row=offset))
        self.shard_bytes += 4 * rows.row_count * rows.feature_dim
        if self.shard_bytes >= SHARD_BYTES or time.monotonic() > self.flush_time + SHARD_SECONDS:
            self.flush()

    def discard_item(self, name: str) -> None:
        if name in self.unfinished:
            self.unfinished.pop(name).close()

    def flush(self) -> None:
        """Commit the open shard, and journal its items."""
        if self.shard is not None:
            self.shard.commit()
            file_size = self.shard.path.stat().st_size
            for entry in self.shard_entries:
                self.append_entry(replace(entry, size=file_size))
        self.shard = None
        self.shard_entries = []
        self.shard_bytes = 0
        self.flush_time = time.monotonic()

    def close(self) -> None:
        for name in list(self.unfinished):
            self.discard_item(name)
        if self.shard is not None:
            self.shard.close()

    def _open_shard(self, feature_dim: int) -> Shard:
        path = self.directory / make_shard_name(SUFFIX_BY_FORMAT[self.file_format])
        path.parent.mkdir(exist_ok=True)
        if self.file_format == "kaldi":
            return KaldiShard(path, self.pooling.per_item)
        if self.file_format == "parquet":
            has_times = self.pooling.engine.has_time_axis and not self.pooling.per_item
            return ParquetShard(path, feature_dim, self.pooling.get_times if has_times else None)
        return _NpyShard(path, feature_dim)
