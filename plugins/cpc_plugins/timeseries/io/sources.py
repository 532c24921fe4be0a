"""Loading of series from files, arrays and data frames, with a cache of parsed files."""

import io
import re
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from cachetools import LRUCache, cached

from cpc import kit
from cpc.kit import InMemory, Item, ReadError

from ..series import Series
from . import archives
from .delimited import HEAD_BYTES, Dialect, detect_dialect, read_delimited
from .roles import TableLayout
from .tables import check_column_count, parse_table, strip_padding

SUFFIXES = frozenset({".arff", ".csv", ".npy", ".parquet", ".ts", ".tsv", ".xlsx"})
_CACHE_BYTES = 1 << 28
"""The cache keeps files parsed between listing, fitting and reading: this size, or one file."""
_MAX_INFERRED_CHANNELS = 64
"""With more unnamed columns than this, each row may be a whole series."""


def load_series(item: Item, layout: TableLayout) -> list[Series]:
    """Return all series in the item's file or in-memory data, or raise `ReadError`."""
    if item.memory:
        return _parse_memory(item.memory, layout)
    with kit.use_data_options(encoding=item.encoding):
        return _read_file(item.path, (item.stat_files(), item.encoding), layout)


def parse_chunk(data: Any, layout: TableLayout) -> Series:
    """Parse a stream's chunk. It may be too short to infer the time axis, so that is axis 0."""
    if hasattr(data, "__arrow_c_stream__"):
        series = _parse_memory(InMemory(data), layout)
        if len(series) > 1:
            raise ReadError(f"the chunk holds {len(series)} series: use one stream for each")
        return series[0]
    array = np.asarray(data)
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2):
        raise ReadError(f"expected numbers as (time, channels), not {array.dtype} {array.shape}")
    return Series.from_array("", np.atleast_2d(array.T).astype(np.float64))


def clear_file_cache() -> None:
    """Release all parsed files."""
    _read_file.cache_clear()


def _estimate_bytes(all_series: list[Series]) -> int:
    return min(_CACHE_BYTES, sum(1000 + 8 * len(s) * (len(s.channels) + 1) for s in all_series))


@cached(LRUCache(_CACHE_BYTES, _estimate_bytes), condition=threading.Condition())
def _read_file(path: Path, fingerprint: object, layout: TableLayout) -> list[Series]:
    """Parse a file. `fingerprint` is only a cache key, which changes when the file does."""
    if path.stat().st_size > _CACHE_BYTES / 2:
        clear_file_cache()  # Evict before parsing, to lower peak memory.
    match kit.get_format_suffix(path):
        case ".ts":
            return archives.read_ts(path)
        case ".arff":
            return archives.read_arff(path)
        case ".npy":
            return _parse_array(_read_npy(path), layout)
        case ".parquet":
            return parse_table(_read_parquet(path), layout)
        case ".xlsx":
            return _read_workbook(path, layout)
    dialect = detect_dialect(kit.read_head(path, HEAD_BYTES), layout)
    is_ucr = re.search(r"_(TRAIN|TEST)(\.\w+){1,2}$", path.name) and layout.time_runs != "down"
    if dialect.header is None and is_ucr:
        return archives.read_ucr_table(path, dialect)
    _check_dialect(dialect, layout)
    try:
        with kit.open_utf8(path) as stream:
            all_series = parse_table(read_delimited(stream, dialect), layout)
    except UnicodeError as error:
        raise kit.make_encoding_error(path) from error
    return [replace(series, ambiguous_number=dialect.ambiguous_number) for series in all_series]


def _check_dialect(dialect: Dialect, layout: TableLayout) -> None:
    is_wide = dialect.column_count > _MAX_INFERRED_CHANNELS
    if dialect.header is None and is_wide and layout.time_runs == "auto":
        raise ReadError(
            f"{dialect.column_count} columns have no header: if each row is a label and a series, "
            "end the file name in _TRAIN or _TEST, or else set `input.time_runs` to down or across"
        )
    check_column_count(dialect.column_count)


def _read_workbook(path: Path, layout: TableLayout) -> list[Series]:
    """Read each sheet as a table. An unusable sheet, such as notes, is skipped with a warning."""
    sheets = kit.read_workbook(path)
    all_series = []
    errors = []
    for title, content in sheets.items():
        try:
            text = content[:HEAD_BYTES].decode(errors="ignore")
            dialect = detect_dialect(text, layout.model_copy(update={"delimiter": ","}))
            _check_dialect(dialect, layout)
            for series in parse_table(read_delimited(io.BytesIO(content), dialect), layout):
                name = f"{title}/{series.name}".rstrip("/") if len(sheets) > 1 else series.name
                all_series.append(replace(series, name=name))
        except ReadError as error:
            errors.append(f"sheet {title}: {error}")
    if not all_series:
        raise ReadError("; ".join(errors) or "the workbook is empty")
    for message in errors:
        kit.logger.warning("skipped %s, %s", path, message)
    return all_series


def _read_npy(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ReadError(f"not a numeric NumPy array, or truncated ({error})") from error


def _read_parquet(path: Path) -> pa.Table:
    try:
        return pyarrow.parquet.ParquetFile(path).read()
    except MemoryError:  # ArrowMemoryError is also an ArrowException.
        raise
    except pa.ArrowException as error:
        raise ReadError("not a Parquet file, or truncated") from error


def _parse_memory(memory: InMemory, layout: TableLayout) -> list[Series]:
    data = memory.data
    if isinstance(data, Series):
        return [data]
    if isinstance(data, pd.Series):
        data = data.to_frame(data.name or "value")
    try:
        if isinstance(data, kit.Recording):
            array = np.concatenate([*data.iter_blocks()])
            data = pd.DataFrame(array, columns=data.channels) if data.channels else array
        if isinstance(data, pd.DataFrame):
            if isinstance(data.index, pd.TimedeltaIndex):
                data = data.rename_axis("elapsed")
            all_series = parse_table(pa.Table.from_pandas(data.rename(columns=str)), layout)
        elif hasattr(data, "__arrow_c_stream__"):
            all_series = parse_table(pa.table(data), layout)
        else:
            all_series = _parse_array(np.asarray(data), layout)
    except MemoryError:
        raise
    except (pa.ArrowException, ValueError) as error:
        raise ReadError(str(error.args[0])) from error
    return [replace(series, rate=memory.rate) for series in all_series]


def _parse_array(array: Any, layout: TableLayout) -> list[Series]:
    if array.dtype.kind not in "fiub" or not array.size or not 1 <= array.ndim <= 3:
        raise ReadError(f"expected numbers on one to three axes, not {array.dtype} {array.shape}")
    has_cases = array.ndim == 3 or (array.ndim == 2 and layout.time_runs == "across")
    if array.ndim < 3:
        array = array[:, None] if has_cases else _to_channels_first(array, layout)[None]
    check_column_count(array.shape[1])
    # Copy a memory map, because the file may change while the series is cached.
    values = np.array(array, np.float64, copy=isinstance(array, np.memmap) or None)
    if not has_cases:
        return [Series.from_array("", values[0])]
    return [Series.from_array(str(index), strip_padding(case)) for index, case in enumerate(values)]


def _to_channels_first(array: Any, layout: TableLayout) -> Any:
    """Return one series of one or two axes as `(channels, time)`."""
    if array.ndim == 1:
        return array[None]
    rows, columns = array.shape
    if layout.channels and (rows == len(layout.channels)) != (columns == len(layout.channels)):
        return array if rows == len(layout.channels) else array.T
    if rows == 1 or layout.time_runs == "down" or columns <= min(rows, _MAX_INFERRED_CHANNELS):
        return array if rows == 1 else array.T
    raise ReadError(
        f"the time axis of the shape {array.shape} is ambiguous: pass (time, channels) or "
        "(cases, channels, time), or set `input.time_runs` to down or across"
    )
