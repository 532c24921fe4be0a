"""Parquet shards with one table row per row of features, through `pyarrow`."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from cpc.errors import ReadError
from cpc.features.rows import BUFFER_BYTES, RowBuffer
from cpc.inference.pooling import Frames
from cpc.modality.items import Item
from cpc.utils.files import make_temporary_path

_FEATURE_COLUMN = "features"
_WRITE_BATCH_VALUES = 1 << 16
_CACHED_ROW_GROUPS = 8
"""Items are stored in the order in which they finished, which is close to the order of reading."""


class _TableWriter:
    """Writes row groups to a temporary file, which `commit` renames to `path`."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path = path
        self._file = make_temporary_path(path).open("wb")
        # Compressing floats saves a tenth of their size, and doubles the time to write them.
        self.writer = pq.ParquetWriter(
            self._file,
            schema,
            compression="none",
            use_dictionary=["id"],
            write_statistics=["id"],
            write_batch_size=_WRITE_BATCH_VALUES,
        )

    def commit(self) -> None:
        self.writer.close()
        self._file.close()
        Path(self._file.name).replace(self.path)

    def close(self) -> None:
        for stream in (self.writer, self._file):
            with suppress(OSError):  # Closing flushes, which fails again on a full disk.
                stream.close()
        self.writer.is_open = False  # Otherwise its finalizer repeats a failed close.
        Path(self._file.name).unlink(missing_ok=True)


class ParquetShard(_TableWriter):
    """Writes the columns `id`, `time` and `features`, with each item in consecutive rows.

    Args:
        path: The final path.
        feature_dim: The length of the list in each cell of `features`.
        get_times: Maps a row count to the rows' times in their item. None omits `time`.
    """

    def __init__(
        self, path: Path, feature_dim: int, get_times: Callable[[int], NDArray[np.float64]] | None
    ) -> None:
        vector_type = pa.list_(pa.field("element", pa.float32(), nullable=False), feature_dim)
        time_column = {"time": pa.float64()} if get_times else {}
        types = {"id": pa.string(), **time_column, _FEATURE_COLUMN: vector_type}
        self._schema = pa.schema(pa.field(*column, nullable=False) for column in types.items())
        super().__init__(path, self._schema)
        self._get_times = get_times
        self._row_count = 0
        self._ids: list[bytes] = []
        self._times: list[NDArray[np.float64]] = []
        self._blocks: list[Frames] = []

    def append_item(self, item: Item, rows: RowBuffer) -> int:
        """Write the rows of `item`, and return the index of the first."""
        item_id = item.id.encode(errors="backslashreplace")
        times = item.start + self._get_times(rows.row_count) if self._get_times else np.zeros(0)
        for start, block in rows.iter_blocks():
            self._ids += [item_id] * len(block)
            self._times.append(times[start : start + len(block)])
            self._blocks.append(block)
            if len(self._ids) * block[0].nbytes >= BUFFER_BYTES:
                self._write_row_group()
        self._row_count += rows.row_count
        return self._row_count - rows.row_count

    def commit(self) -> None:
        if self._ids:
            self._write_row_group()
        super().commit()

    def _write_row_group(self) -> None:
        values = np.concatenate(self._blocks).ravel()
        vector_type = self._schema.field(_FEATURE_COLUMN).type
        vectors = pa.FixedSizeListArray.from_arrays(_wrap_array(values), type=vector_type)
        times = [_wrap_array(np.concatenate(self._times))] if self._get_times else []
        offsets = pa.py_buffer(np.cumsum([0, *map(len, self._ids)], dtype=np.int32))
        ids = pa.StringArray.from_buffers(
            len(self._ids), offsets, pa.py_buffer(b"".join(self._ids))
        )
        columns = [ids, *times, vectors]
        self.writer.write_table(pa.Table.from_arrays(columns, schema=self._schema))
        for buffer in (self._ids, self._times, self._blocks):
            buffer.clear()


def _wrap_array(values: NDArray[np.floating]) -> pa.Array:
    """Wrap a contiguous vector. `pa.array` would import pandas, which dominates a short job."""
    buffers = [None, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def count_parquet_rows(path: Path) -> int:
    """Return the number of rows, from the file's metadata alone."""
    return int(pq.read_metadata(path).num_rows)


def copy_parquet_rows(source: Path, destination: Path, row_ranges: Sequence[range]) -> None:
    """Write the rows of `source` that lie in `row_ranges` to `destination`, in their order."""
    with (
        pq.ParquetFile(source) as file,
        closing(_TableWriter(destination, file.schema_arrow)) as output,
    ):
        keep_mask = np.zeros(file.metadata.num_rows, bool)
        for rows in row_ranges:
            keep_mask[rows.start : rows.stop] = True
        for index in range(file.num_row_groups):
            table = file.read_row_group(index)
            group_mask, keep_mask = np.split(keep_mask, [len(table)])
            if group_mask.any():
                output.writer.write_table(table.filter(group_mask))
        output.commit()


def read_parquet_rows(path: Path, first_row: int, row_count: int) -> Frames:
    """Return consecutive rows of `features`, reading only the row groups that contain them."""
    version = path.stat().st_mtime_ns
    try:
        _, bounds = _read_footer(path, version)
        if not 0 <= first_row < (stop_row := first_row + row_count) <= bounds[-1]:
            raise ReadError(f"its shard has no rows {first_row} to {stop_row}")
        blocks = []
        for index in range(bounds.searchsorted(first_row, "right") - 1, len(bounds) - 1):
            if (start := bounds[index]) >= stop_row:
                break
            rows = _read_row_group(path, version, index)
            blocks.append(rows[max(0, first_row - start) : stop_row - start])
    except pa.ArrowException as error:
        raise ReadError("it is damaged") from error
    return np.concatenate(blocks)


@lru_cache(maxsize=_CACHED_ROW_GROUPS)
def _read_footer(path: Path, version: int) -> tuple[pq.FileMetaData, NDArray[np.int64]]:
    """Return the metadata and the bounds of the row groups. `version` is only a cache key."""
    metadata = pq.read_metadata(path)
    sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    return metadata, np.cumsum([0, *sizes])


@lru_cache(maxsize=_CACHED_ROW_GROUPS)
def _read_row_group(path: Path, version: int, index: int) -> Frames:
    with pq.ParquetFile(path, metadata=_read_footer(path, version)[0]) as file:
        vectors = file.read_row_group(index, [_FEATURE_COLUMN])[0].combine_chunks()
    return np.asarray(vectors.flatten()).reshape(len(vectors), -1)
