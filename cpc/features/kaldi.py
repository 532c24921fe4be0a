"""Kaldi's binary archives and script files, through `kaldi_native_io`.

Kaldi runs a file name that starts or ends with `|` as a shell command. Every name that is passed to
the library is therefore absolute, and ends with a fixed suffix or with an offset.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
lazy import kaldi_native_io

from cpc.errors import ReadError
from cpc.features.rows import RowBuffer
from cpc.inference.pooling import Frames
from cpc.modality.items import Item
from cpc.utils.files import atomic_write, hash_json, make_temporary_path


def make_kaldi_key(item_id: str) -> str:
    """Return `item_id` without whitespace and control characters, and with a hash if it changed."""
    key = "".join(char if char.isprintable() and char != " " else "_" for char in item_id)
    return key if key == item_id else f"{key}~{hash_json(item_id)[:8]}"


class KaldiShard:
    """Writes an archive with one matrix per item, or one vector per item if `is_pooled`."""

    def __init__(self, path: Path, is_pooled: bool) -> None:
        self.path = path
        self.is_pooled = is_pooled
        self._temporary = make_temporary_path(path.absolute())
        self._temporary.touch()  # Unlike the library, this reports the cause of a failure.
        library = kaldi_native_io
        writer_class = library.FloatVectorWriter if is_pooled else library.FloatMatrixWriter
        # With `f`, every write is flushed, so the size of the file is the next offset.
        self._writer = writer_class(b"ark,f:" + os.fsencode(self._temporary))

    def append_item(self, item: Item, rows: RowBuffer) -> int:
        """Write the rows of `item`, and return their byte offset."""
        key = make_kaldi_key(item.id)
        offset = self._temporary.stat().st_size + len(key.encode()) + 1
        matrix = np.concatenate([block for _, block in rows.iter_blocks()])
        try:
            self._writer.write(key, matrix[0] if self.is_pooled else matrix)
        except RuntimeError as error:  # The library discards `errno`.
            raise OSError(
                errno.EIO, "cannot write: the disk may be full", str(self.path)
            ) from error
        return offset

    def commit(self) -> None:
        self._writer.close()
        self._temporary.replace(self.path)

    def close(self) -> None:
        with suppress(RuntimeError):
            self._writer.close()
        self._temporary.unlink(missing_ok=True)


def write_script_file(path: Path, locations: Iterable[tuple[str, Path, int]]) -> None:
    """Write each item's id, archive and byte offset, sorted by key as Kaldi's tools require."""
    lines = [
        make_kaldi_key(item_id).encode() + b" " + _format_location(archive, offset) + b"\n"
        for item_id, archive, offset in locations
    ]
    with atomic_write(path) as file:
        file.writelines(sorted(lines))


def read_kaldi_rows(archive: Path, offset: int, is_vector: bool) -> Frames:
    """Return the matrix or the vector at byte `offset`, with shape `(rows, width)`."""
    archive.stat()  # Unlike the library, this reports a missing file as such.
    value_class = kaldi_native_io.FloatVector if is_vector else kaldi_native_io.FloatMatrix
    try:
        value = value_class.read(_format_location(archive, offset))
    except (RuntimeError, UnicodeDecodeError) as error:  # The message may quote binary data.
        raise ReadError("it is damaged") from error
    return np.array(value.numpy(), np.float32, ndmin=2)


def _format_location(archive: Path, offset: int) -> bytes:
    return os.fsencode(f"{os.path.abspath(archive)}:{offset:d}")
