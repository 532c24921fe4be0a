"""Files whose header does not describe all of their audio: unfinished and concatenated files.

Decoders trust the header, and would return only the first part of such a file without an error.
"""

import io
import mmap
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from soundfile import SoundFile

from cpc.kit import ReadError

from .decoding import SAMPLE_BYTES

_TRAILER = re.compile(rb"\0{0,7}(?:ID3|TAG|APETAGEX|(?P<id>[\w ]{4})(?P<size>.{4}))", re.DOTALL)
"""A tag, or the header of a further chunk, after optional alignment bytes."""
_OGG_START = re.compile(rb"OggS\0\x02\0{8}")
"""The first page of a logical Ogg stream."""
_ID3_START = re.compile(rb"ID3[\x02-\x04]\0[\0\x80\x40\x10]([\0-\x7f]{4})(?:[A-Z]\w\w|\0\0\0)")
"""An ID3v2 tag, with its size in four digits of base 128."""
_MIN_STREAM_BYTES = 256
"""Headers with less data than this between them belong to the same stream."""


class FileSlice(io.RawIOBase):
    """A read-only view of the bytes of `file` from `start` to `stop`."""

    def __init__(self, file: BinaryIO, start: int, stop: int) -> None:
        self._file = file
        self._start, self._stop = start, stop
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(max(0, min(len(buffer), self._stop - self._file.tell())))
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(max(self._start, base + offset)) - self._start


def open_undeclared_audio(
    sound: SoundFile, file: BinaryIO, start: int, end: int
) -> SoundFile | None:
    """Reopen a file whose audio continues beyond the size in its header, or else return None.

    A recorder that is interrupted leaves a size of zero or an outdated one, and sizes of more than
    4 GiB overflow.

    Args:
        sound: The file as libsndfile opened it.
        file: The same file. Its position is changed.
        start: The byte offset of the first sample.
        end: The byte offset at which the header declares the audio to end.
    """
    if not _has_audio_at(file, end):
        return None
    if sound.subtype not in SAMPLE_BYTES:
        raise ReadError(f"the header declares only a part of the {sound.subtype} audio")
    is_big_endian = sound.endian == "BIG" or (sound.format == "AIFF" and sound.endian == "FILE")
    endian = "BIG" if is_big_endian else "LITTLE"
    samples = FileSlice(file, start, file.seek(0, os.SEEK_END))
    return SoundFile(samples, "r", sound.samplerate, sound.channels, sound.subtype, endian, "RAW")


def _has_audio_at(file: BinaryIO, offset: int) -> bool:
    """Return whether the bytes from `offset` on are neither metadata nor zero padding."""
    size = file.seek(0, os.SEEK_END)
    file.seek(offset)
    if match := _TRAILER.match(file.read(16)):
        if match["id"] in (b"RIFF", b"FORM"):
            reject_concatenation(file, offset)
        chunk_sizes = (int.from_bytes(match["size"] or b"", order) for order in ("little", "big"))
        if min(chunk_sizes) <= size - offset or match["id"] in (b"list", b"junk", b"levl"):
            return False
    file.seek(offset)
    return any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 16), b""))


def reject_concatenation(file: BinaryIO, offset: int) -> None:
    """Raise `ReadError` if another WAV, AIFF or FLAC file begins within 64 KiB of `offset`."""
    file.seek(max(4, offset - (1 << 16)))
    if re.search(rb"RIFF.{4}WAVE|FORM.{4}AIF|fLaC[\0\x80]\0\0\x22", file.read(1 << 17), re.DOTALL):
        raise ReadError("several audio files are concatenated, with their headers: split them")


@lru_cache(maxsize=256)
def find_stream_ranges(path: Path, size: int, ctime_ns: int) -> list[tuple[int, int]]:
    """Return the byte range of each link of a chained Ogg file, or each of several joined MP3s.

    `size` and `ctime_ns` are the file's, and invalidate the cache.
    """
    starts = [0]
    header_end = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        is_ogg = data[:4] == b"OggS"
        position = 0
        while match := (_OGG_START if is_ogg else _ID3_START).search(data, position):
            digits = b"" if is_ogg else match[1]
            position = match.end() + sum(digit << 7 * n for n, digit in enumerate(digits[::-1]))
            if min(match.start() - header_end, size - position) > _MIN_STREAM_BYTES:
                starts.append(match.start())
            header_end = position
    return list(zip(starts, [*starts[1:], size], strict=True))
