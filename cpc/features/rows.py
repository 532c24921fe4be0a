"""Float32 matrices that grow by rows: a `.npy` file, and a buffer that spills to disk."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from cpc.inference.pooling import Frames
from cpc.utils.files import atomic_write, make_temporary_path

BUFFER_BYTES = 1 << 22
"""The size above which a `RowBuffer` spills to a temporary file, and the size of its blocks."""


def _write_npy_header(file: BinaryIO, shape: tuple[int, ...]) -> None:
    """Write the header of a float32 array. NumPy pads it to 128 bytes for any `shape`."""
    npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})


class RowWriter:
    """Writes a float32 `.npy` array whose row count is known only at `commit`."""

    def __init__(self, path: Path, *row_shape: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.row_shape = row_shape
        self.row_count = 0
        self.file = make_temporary_path(path).open("wb")
        _write_npy_header(self.file, (0, *row_shape))

    def append_rows(self, rows: Frames) -> None:
        self.file.write(np.ascontiguousarray(rows).data)
        self.row_count += rows.size // math.prod(self.row_shape)

    def commit(self) -> None:
        """Write the final header, and rename the temporary file to `path`."""
        self.file.seek(0)
        _write_npy_header(self.file, (self.row_count, *self.row_shape))
        self.file.close()
        Path(self.file.name).replace(self.path)

    def close(self) -> None:
        """Delete the temporary file, unless it was committed."""
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self.file.close()
        Path(self.file.name).unlink(missing_ok=True)


class RowBuffer:
    """Holds the rows of one unfinished item in bounded memory."""

    def __init__(self, directory: Path, feature_dim: int) -> None:
        self.feature_dim = feature_dim
        self.row_count = 0
        self._file = SpooledTemporaryFile(BUFFER_BYTES, dir=str(directory))  # noqa: SIM115

    def append_rows(self, rows: Frames) -> None:
        self._file.write(rows.tobytes())
        self.row_count += rows.size // self.feature_dim

    def iter_blocks(self) -> Iterator[tuple[int, Frames]]:
        """Yield consecutive blocks of shape `(rows, feature_dim)`, each after its first index."""
        row_bytes = 4 * self.feature_dim
        block_rows = max(1, BUFFER_BYTES // row_bytes)
        self._file.seek(0)
        for start in range(0, self.row_count, block_rows):
            content = self._file.read(block_rows * row_bytes)
            yield start, np.frombuffer(content, np.float32).reshape(-1, self.feature_dim)

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self._file.close()


class StackedLayerWriter(RowBuffer):
    """Receives rows of joined layers, and writes a `.npy` array `(layers, rows, width)`."""

    def __init__(self, path: Path, feature_dim: int, layer_count: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(path.parent, feature_dim)
        self.path = path
        self.layer_count = layer_count

    def commit(self) -> None:
        """Transpose the buffered rows block by block, since a layer's offset needs their count."""
        layer_dim = self.feature_dim // self.layer_count
        with atomic_write(self.path, durable=False) as file:
            _write_npy_header(file, (self.layer_count, self.row_count, layer_dim))
            header_size = file.tell()
            for start, block in self.iter_blocks():
                for index, layer in enumerate(np.hsplit(block, self.layer_count)):
                    file.seek(header_size + 4 * layer_dim * (index * self.row_count + start))
                    file.write(layer.tobytes())
        self.close()
