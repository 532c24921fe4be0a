"""Reading of text files: encodings, compression and Excel workbooks.

A file is decoded as UTF-8, or as UTF-16 if it has a byte order mark. No encoding is guessed: any
other file needs the user's `encoding`, which is one of the `DataOptions`.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO, Any
lazy from compression import zstd

lazy import openpyxl

from cpc.errors import CPCError, ReadError
from cpc.utils.data_options import get_data_options

MAX_TEXT_BYTES = 1 << 30
_UTF16_BOMS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_COMPRESSIBLE_SUFFIXES = ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".ts", ".arff"


def get_encoding() -> str | None:
    """Return the data option `encoding`, if it is set in this thread."""
    return get_data_options().get("encoding")


def strip_compression_suffix[T: PurePath](path: T) -> T:
    """Return `a.csv` for a compressed text file such as `a.csv.gz`, and otherwise `path`."""
    is_compressed = path.suffix.lower() in _OPENERS
    if is_compressed and path.stem.lower().endswith(_COMPRESSIBLE_SUFFIXES):
        return path.with_suffix("")
    return path


def get_format_suffix(path: PurePath) -> str:
    """Return the lowercase suffix that gives the format, such as `.csv` for `a.CSV.gz`."""
    return strip_compression_suffix(path).suffix.lower()


def has_suffix(path: PurePath, suffixes: Collection[str]) -> bool:
    """Return whether the name or the format of `path` ends in one of the lowercase `suffixes`."""
    return path.name.lower().endswith(tuple(suffixes)) or get_format_suffix(path) in suffixes


def read_text(path: Path) -> str:
    """Return the text of a file, which may be compressed or a workbook with one sheet.

    Raises:
        ReadError: If the file is damaged, exceeds 1 GiB, or is in another encoding.
    """
    with _open_bytes(path) as file:
        content = b"".join(_read_chunks(file, path))
    return _decode_text(path, content)


def read_head(path: Path, byte_count: int, errors: str = "strict") -> str:
    """Return the complete lines within the first `byte_count` bytes of what `read_text` reads.

    With `errors="replace"`, bytes that cannot be decoded are replaced and raise no `ReadError`.
    """
    with _open_bytes(path) as file:
        head = file.read(byte_count)
    if len(head) == byte_count:  # After a line break, no encoding is inside a character.
        end = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
        head = head[: end + end % 2 if head.startswith(_UTF16_BOMS) else end]
    return _decode_text(path, head, errors)


@contextmanager
def open_utf8(path: Path) -> Iterator[IO[bytes]]:
    """Open what `read_text` reads as a stream of UTF-8, for a parser that works in batches.

    A file that needs no transcoding is streamed without validation, and may have a byte order
    mark. If the parser meets invalid UTF-8, raise `make_encoding_error(path)`.
    """
    with _open_bytes(path) as file:
        is_utf16 = file.read(2) in _UTF16_BOMS
        file.seek(0)
        needs_decoding = is_utf16 or get_encoding()
        yield io.BytesIO(_decode_text(path, file.read()).encode()) if needs_decoding else file


def read_key_value_file(path: Path) -> dict[str, str]:
    """Map the first word of each line to the rest of the line, as in Kaldi's files.

    Raises:
        CPCError: If a key occurs with two different values.
    """
    values: dict[str, str] = {}
    for line_number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        if words := line.split(maxsplit=1):
            value = "".join(words[1:]).strip()
            if values.setdefault(words[0], value) != value:
                raise CPCError(f"{path}, line {line_number}: {words[0]} has another entry above")
    return values


def read_workbook(path: Path) -> dict[str, bytes]:
    """Return each visible, non-empty sheet of an `.xlsx` file as UTF-8 CSV, by its title."""
    sheets = {}
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones.
                rows = list(sheet.values)
                column_count = max(map(len, rows), default=0)
                text = io.StringIO()
                csv.writer(text).writerows((*r, *[""] * (column_count - len(r))) for r in rows)
                if sheet.sheet_state == "visible" and text.getvalue().strip(',"\r\n'):
                    sheets[sheet.title] = text.getvalue().encode()
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, ValueError) as error:
        raise ReadError(f"{path} is damaged, or is not an Excel workbook ({error})") from error
    return sheets


def make_encoding_error(path: Path) -> ReadError:
    """Return the error for a file that cannot be decoded."""
    expected = " or ".join(filter(None, ["UTF-8", get_encoding()]))
    return ReadError(f"{path} is not {expected} text: set `encoding`, such as to cp1252 or gb18030")


def _decode_text(path: Path, content: bytes, errors: str = "strict") -> str:
    encodings = ["utf-16" if content.startswith(_UTF16_BOMS) else "utf-8-sig"]
    if encoding := get_encoding():
        # UTF-16 without a byte order mark, and ISO 2022, can be valid UTF-8 too.
        is_ambiguous = encodings != ["utf-16"] and (b"\0" in content or b"\x1b$" in content)
        encodings.insert(0 if is_ambiguous else 1, encoding)
    for name in encodings:
        with suppress(UnicodeError):
            return content.decode(name, errors if name == encodings[-1] else "strict")
    raise make_encoding_error(path)


def _read_chunks(file: IO[bytes], path: Path) -> Iterator[bytes]:
    """Yield the file in chunks, since the size of a compressed file is unknown in advance."""
    while chunk := file.read(1 << 16):
        if file.tell() > MAX_TEXT_BYTES:
            raise ReadError(f"{path} is past the limit of {MAX_TEXT_BYTES >> 30} GiB for text")
        yield chunk


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if not (opener := _OPENERS.get(path.suffix.lower())):
        with path.open("rb") as file:
            yield file
        return
    try:
        with opener(path) as file:
            yield file
    except (EOFError, OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError) as e:
        if getattr(e, "errno", None):
            raise
        raise ReadError(f"{path} is cut off or damaged ({e})") from e


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ReadError(f"{path} must hold one file, but holds {len(names)}: extract it")
        return archive.open(names[0])


def _open_workbook(path: Path) -> IO[bytes]:
    sheets = read_workbook(path)
    if len(sheets) > 1:
        raise ReadError(f"{path} has the sheets {', '.join(sheets)}: save each as its own file")
    return io.BytesIO(b"".join(sheets.values()))


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: zstd.open(path),  # noqa: PLW0108 (the import is lazy)
    ".zip": _open_zip,
    ".xlsx": _open_workbook,
}
