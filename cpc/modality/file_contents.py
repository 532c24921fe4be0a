"""Copying of bytes and file objects to a file whose name a reader recognizes."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from cpc.errors import ReadError
from cpc.utils.text_files import has_suffix, strip_compression_suffix

_CHUNK_SIZE = 1 << 20
_SUFFIX_BY_SIGNATURE = {b"\x93NUMPY": ".npy", b"PAR1": ".parquet", b"OggS": ".ogg", b"ID3": ".mp3"}
"""Formats that their readers select by suffix. Readers recognize the others by content."""
_COMPRESSION_SIGNATURES = b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"(\xb5/\xfd", b"PK"


def get_source_name(source: Any) -> str:
    """Return the file name that comes with bytes or a file object, or `""`."""
    name = source["path"] if isinstance(source, Mapping) else getattr(source, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def iter_chunks(content: Any, description: str) -> Iterator[bytes]:
    """Yield at least one chunk of bytes, or of a file object from its position. Text is UTF-8."""
    has_read = hasattr(content, "read")
    try:
        chunk = content.read(_CHUNK_SIZE) if has_read else bytes(content)
        if not isinstance(chunk, bytes | bytearray | str):
            raise ReadError(f"{description}: read() must return bytes, not {type(chunk).__name__}")
        if not chunk:
            raise ReadError(f"{description} is empty" + ", or at its end: seek(0)" * has_read)
        while chunk:
            yield chunk.encode() if isinstance(chunk, str) else bytes(chunk)
            chunk = content.read(_CHUNK_SIZE) if has_read else b""
    except UnicodeError as error:
        raise ReadError(f"{description} is not text: open it in binary mode") from error


def write_file(
    chunks: Iterator[bytes], directory: Path, name: str, suffixes: Collection[str]
) -> Path:
    """Write `chunks` into the new `directory`, with the suffix of `name` or of their format."""
    head = next(chunks)
    filename = PurePath(re.sub(r"[^\w.-]", "_", PurePath(name).name, flags=re.ASCII)[-100:])
    if not head.startswith(_COMPRESSION_SIGNATURES):  # `gzip.open` keeps the name of its file.
        filename = strip_compression_suffix(filename)
    if not (has_suffix(filename, suffixes) if suffixes else filename.name.strip(".")):
        detected = (s for start, s in _SUFFIX_BY_SIGNATURE.items() if head.startswith(start))
        filename = PurePath("data" + next(iter(suffixes) if len(suffixes) == 1 else detected, ""))
    directory.mkdir()
    with (directory / filename).open("wb") as file:
        file.writelines(chain([head], chunks))
    return directory / filename
