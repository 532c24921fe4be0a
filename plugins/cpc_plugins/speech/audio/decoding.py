"""Decoding of audio files and arrays into blocks of samples, and downmixing to mono."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray
from soundfile import LibsndfileError, SoundFile

from cpc.kit import ReadError, Recording, format_count, logger

lazy from . import containers
lazy from .ffmpeg import decode_ffmpeg

type Samples = NDArray[np.float32]
type AudioBlocks = Iterator[tuple[Samples, float]]
"""Blocks of shape `(time, channels)`, each with its sample rate."""

BLOCK_SIZE = 1 << 17
"""Number of values that are decoded at a time, over all channels."""
END_TOLERANCE = 0.5
"""Seconds by which an item's `end` may exceed the audio's duration. This is Kaldi's limit."""
SAMPLE_BYTES = {"PCM_S8": 1, "PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3}
SAMPLE_BYTES |= {"PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_MAX_TRAILER_BYTES = 1024
"""Data after a header's declared audio is ignored up to this size."""
_VORBIS_PAGE_FRAMES = 256 * 2048
"""An upper bound on the samples in an Ogg page, for the block sizes that encoders use."""
_UNKNOWN_FRAME_COUNT = (1 << 63) - 1
_MAX_CHANNELS = 64
"""An array axis that is longer than this is the time axis."""

_SNDFILE_SUFFIXES = """.wav .flac .8svx .aif .aifc .aiff .au .avr .bwf .caf .htk .ircam .nist .oga
.ogg .opus .paf .pvf .rf64 .sd2 .sds .sf .snd .sph .svx .voc .w64 .wave .wv1 .wv2 .wve .xi"""
# libsndfile stops at an estimated length in an MP3 without a length header, so FFmpeg reads MP3.
_FFMPEG_SUFFIXES = """.mp3 .m4a .aac .ac3 .amr .ape .eac3 .m4b .mka .mp2 .mpga .spx .weba .wma .wv
.mp4 .3g2 .3gp .asf .avi .flv .m2ts .m4v .mkv .mov .mpeg .mpg .mts .mxf .ogv .ts .vob .webm
.wmv""".split()  # noqa: SIM905
AUDIO_SUFFIXES = (*_SNDFILE_SUFFIXES.split(), *_FFMPEG_SUFFIXES)
"""Audio formats come before video formats."""
_CHAINABLE_SUFFIXES = ".mp3", ".mp2", ".mpga", ".oga", ".ogg", ".opus", ".spx"

_SHORT_CHUNK = re.compile(
    r"^\s*(?:data|SSND|BODY|riff|Riff size|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE
)
"""A line of libsndfile's log with a chunk's declared size and its actual size."""


def decode_file(path: Path, start: float, end: float | None) -> AudioBlocks:
    """Decode the audio from `start` to `end` seconds, with libsndfile or else with FFmpeg.

    Raises:
        ReadError: If the file is not audio, is truncated, or does not contain the time range.
    """
    if end is not None and end <= start:
        raise ReadError("the segment is empty: its end is not after its start")
    suffix = path.suffix.lower()
    # libsndfile shares the file descriptor, so Python must not buffer it.
    with path.open("rb", buffering=0) as file:
        if suffix in _CHAINABLE_SUFFIXES:
            stat = path.stat()
            if len(containers.find_stream_ranges(path, stat.st_size, stat.st_ctime_ns)) > 1:
                streams = _measure_streams(path, stat.st_size, stat.st_ctime_ns)
                yield from _decode_streams(file, suffix, streams, start, end)
                return
        yield from _decode_stream(file, suffix, start, end)


@lru_cache(maxsize=256)
def _measure_streams(path: Path, size: int, ctime_ns: int) -> dict[tuple[int, int], float]:
    """Return the duration in seconds of each of a file's concatenated streams, by byte range."""
    durations = {}
    with path.open("rb") as file:
        for byte_range in containers.find_stream_ranges(path, size, ctime_ns):
            stream = containers.FileSlice(file, *byte_range)
            blocks = _decode_stream(stream, path.suffix.lower(), 0, None)
            durations[byte_range] = sum(len(samples) / rate for samples, rate in blocks)
    return durations


def _decode_streams(
    file: BinaryIO,
    suffix: str,
    streams: dict[tuple[int, int], float],
    start: float,
    end: float | None,
) -> AudioBlocks:
    validate_time_range(sum(streams.values()), start, end)
    for byte_range, duration in streams.items():
        if start < duration - 1e-6 and (end is None or end > 0):
            stop = end if end is not None and end < duration else None
            stream = containers.FileSlice(file, *byte_range)
            yield from _decode_stream(stream, suffix, max(0, start), stop)
        start -= duration
        end = None if end is None else end - duration


def _decode_stream(file: Any, suffix: str, start: float, end: float | None) -> AudioBlocks:
    """Decode a file, or a `FileSlice`, that contains a single stream."""
    if suffix not in _FFMPEG_SUFFIXES:
        try:
            sound = SoundFile(file.fileno() if hasattr(file, "name") else file, closefd=False)
        except LibsndfileError:
            # This may be a browser's WebM recording that was saved as `.wav`, or joined WAV files.
            file.seek(0)
            if (header := file.read(8)).startswith((b"RIFF", b"FORM")):
                size = int.from_bytes(header[4:], "little" if header[:4] == b"RIFF" else "big")
                containers.reject_concatenation(file, size + 8)
        else:
            with sound:
                if sound.format != "MP3" and sound.frames != _UNKNOWN_FRAME_COUNT:
                    yield from _decode_sndfile(_verify_length(sound, file), start, end)
                    if sound.format == "FLAC" and end is None and file.read(1):
                        containers.reject_concatenation(file, file.tell())
                    return
        file.seek(0)
    yield from decode_ffmpeg(file, start, end)


def validate_time_range(duration: float, start: float, end: float | None) -> None:
    """Raise `ReadError` unless `start` and `end` lie within `duration` seconds of audio."""
    if (start and start >= duration) or (end or 0) > duration + END_TOLERANCE:
        raise ReadError(f"the audio ends at {duration:g} s, before {end or start:g} s")


def _decode_sndfile(sound: SoundFile, start: float, end: float | None) -> AudioBlocks:
    rate = sound.samplerate
    validate_time_range(sound.frames / rate, start, end)
    first = round(start * rate)
    stop = sound.frames if end is None else min(sound.frames, round(end * rate))
    # libsndfile lands on the wrong sample if it seeks into the last page of a Vorbis stream.
    target = min(first, sound.frames - _VORBIS_PAGE_FRAMES) if sound.subtype == "VORBIS" else first
    try:
        position = sound.seek(target) if target > 0 and sound.seekable() else 0
        while position < stop:
            frame_count = min(BLOCK_SIZE // sound.channels, stop - position)
            block = sound.read(frame_count, "float32", always_2d=True)
            if len(block) < frame_count:
                raise ReadError(f"truncated after {(position + len(block)) / rate:.2f} s")
            yield block[max(0, first - position) :], rate
            position += frame_count
    except LibsndfileError as error:
        reason = error.error_string.removeprefix("Error : ").strip(".")
        raise ReadError(f"truncated or corrupt ({reason})") from error


def _verify_length(sound: SoundFile, file: BinaryIO) -> SoundFile:
    """Compare the header's length with the file's, and return a `SoundFile` of all of the audio."""
    offset = file.tell()  # libsndfile has first the descriptor at the first sample.
    if _is_truncated(sound, file, offset):
        raise ReadError(f"truncated after {sound.frames / sound.samplerate:.2f} s")
    if sound.format in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU"):
        if sample_bytes := SAMPLE_BYTES.get(sound.subtype):
            end = offset + sound.frames * sound.channels * sample_bytes
        elif declared := re.search(r"^data : (\d+)", sound.extra_info, re.MULTILINE):
            end = offset + int(declared[1])
        else:
            return sound
        if os.fstat(file.fileno()).st_size - end > _MAX_TRAILER_BYTES:
            if complete := containers.open_undeclared_audio(sound, file, offset, end):
                return complete
            file.seek(offset)
    return sound


def _is_truncated(sound: SoundFile, file: BinaryIO, offset: int) -> bool:
    """Detect truncation, which libsndfile reports only in its log while it reads what remains."""
    log = sound.extra_info
    if sound.format == "NIST":
        file.seek(0)
        declared = re.search(rb"sample_count -i (\d+)", file.read(1024))
        file.seek(offset)
        return bool(declared and int(declared[1]) > sound.frames)
    if sound.format == "OGG":
        return "lacks an end-of-stream bit" in log and "Junk after the last page" in log
    # Some programs count the header, of `offset` bytes, in the size of the data. A larger excess
    # is no truncation either if the size of the enclosing RIFF chunk is the file's.
    return any(
        int(declared) > int(actual) + offset + 8
        and not _is_placeholder_size(int(declared))
        and not re.search(r"^RIF[FX] : \d+$", log, re.MULTILINE)
        for declared, actual in _SHORT_CHUNK.findall(log)
    )


def _is_placeholder_size(size: int) -> bool:
    """Return whether `size` is about 2 or 4 GiB, which programs declare when writing to a pipe."""
    return any(abs(size - placeholder) <= 1 << 24 for placeholder in (1 << 31, 1 << 32))


class Downmixer:
    """Selects `channels`, or all if it is empty, from consecutive blocks and averages them.

    If the average cancels, because a channel's polarity is reversed, that channel is negated first.
    """

    def __init__(self, channels: tuple[int, ...] = ()) -> None:
        self.channels = channels
        self._gram = np.zeros((0, 0))
        """The channels' inner products over roughly the last 32,768 samples."""
        self._sample_count = 0

    def downmix(self, block: Samples) -> Samples:
        """Map `(time, channels)` to `(time,)`. A mono file is taken to be the selected channel."""
        if self.channels and block.shape[1] > 1:
            if max(self.channels) >= block.shape[1]:
                raise ReadError(f"the audio has only the channels 0 to {block.shape[1] - 1}")
            block = block[:, self.channels]
        if (channel_count := block.shape[1]) == 1:
            return block[:, 0]
        stride = len(block) // 256 | 1
        subset = block[::stride].astype(np.float64)
        gram = stride * np.einsum("ta,tb->ab", subset, subset)
        if not np.isfinite(gram).all():
            raise ReadError("the audio contains NaN or infinity")
        if self._gram.shape == gram.shape:
            gram += self._gram * np.exp(-len(block) / (1 << 15))
        self._gram = gram
        self._sample_count += len(block)
        gains = np.full(channel_count, 1 / channel_count, np.float32)
        # For uncorrelated channels, the sum of all inner products equals the trace.
        if gram.sum() < 0.2 * gram.trace() and self._sample_count >= 128:
            is_negative = gram[gram.diagonal().argmax()] < 0
            gains[is_negative != is_negative[0]] *= -1
        if channel_count == 2:  # This is faster than einsum.
            return np.asarray(block[:, 0] * gains[0] + block[:, 1] * gains[1])
        return np.asarray(np.einsum("tc,c->t", block, gains))


def decode_array(source: Any, rate: float | None) -> AudioBlocks:
    """Convert an array of shape `(time,)`, `(time, channels)` or `(channels, time)` to blocks.

    `source` may also be a `Recording`, or the `AudioDecoder` that Hugging Face datasets return.

    Raises:
        ReadError: If `rate` is None, the axis order is ambiguous, or the dtype has no known scale.
    """
    if isinstance(source, Mapping):
        raise ReadError(f"a dict needs the keys array and sampling_rate, but has {[*source]}")
    if hasattr(source, "get_all_samples"):
        samples = source.get_all_samples()
        source = samples.data.numpy(force=True).T
        rate = samples.sample_rate
    if rate is None:
        raise ReadError("an array requires `sample_rate`")
    arrays = [*source.iter_blocks()] if isinstance(source, Recording) else [np.asarray(source)]
    if arrays:
        array = _to_time_major(np.concatenate(arrays) if arrays[1:] else arrays[0])
        for start in range(0, len(array), BLOCK_SIZE):
            yield _scale_to_float(array[start : start + BLOCK_SIZE]), rate


class ChunkDownmixer(Downmixer):
    """Converts a stream's chunks to mono.

    A chunk may be too short to show which axis is time, so the first chunk fixes the layout.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layout: tuple[int, int] | None = None
        """The channel axis and the channel count."""

    def convert_chunk(self, chunk: ArrayLike) -> Samples:
        """Return mono samples of shape `(time,)`, or raise `ReadError` if the layout changed."""
        array = np.asarray(chunk)
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or min(array.shape) > _MAX_CHANNELS:
            raise ReadError(f"expected (samples,) or (samples, channels), got {array.shape}")
        inferred_axis = int(array.shape[1] <= _MAX_CHANNELS)
        axis, channel_count = self.layout or (inferred_axis, array.shape[inferred_axis])
        if array.shape[axis] != channel_count:
            raise ReadError(
                f"the stream began with {format_count(channel_count, 'channel')} on axis {axis}, "
                f"but this chunk has shape {np.shape(chunk)}: use (samples,) or (samples, channels)"
            )
        if axis == 0:
            _reject_batch(array)
        samples = self.downmix(_scale_to_float(array if axis else array.T))
        self.layout = axis, channel_count
        return samples


def _scale_to_float(array: np.ndarray) -> Samples:
    """Convert samples to float32, and scale integers to the range [-1, 1]."""
    if array.dtype.kind not in "fiu" or (array.dtype.kind != "f" and array.itemsize > 4):
        raise ReadError(f"{array.dtype} has no known scale: use floats, int16, int32 or uint8")
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    full_scale = 2.0 ** (8 * array.itemsize - 1)
    return np.asarray(array / full_scale - (array.dtype.kind == "u"), np.float32)


def _reject_batch(array: np.ndarray) -> None:
    """Accept `(rows, time)` only as mono or stereo, since more rows could be a batch of clips."""
    if len(array) > 2:
        raise ReadError(
            f"shape {array.shape} may be a batch of clips or one clip's channels: pass a list of "
            "clips to encode_batch, or transpose channels to (samples, channels)"
        )


def _are_uncorrelated(first: np.ndarray, second: np.ndarray) -> bool:
    first, second = first - first.mean(dtype=np.float64), second - second.mean(dtype=np.float64)
    return bool((first @ second) ** 2 < 0.01 * (first @ first) * (second @ second))


def _to_time_major(array: np.ndarray) -> np.ndarray:
    if array.ndim == 1:
        return array[:, None]
    if array.ndim == 2:
        channel_count, sample_count = sorted(array.shape)
        if channel_count == 1 or 1 <= channel_count <= _MAX_CHANNELS < sample_count:
            if array.shape[1] == channel_count:
                return array
            _reject_batch(array)
            if channel_count == 2 and _are_uncorrelated(*array[:, :: sample_count // 4096 | 1]):
                logger.warning(
                    "The two uncorrelated rows of shape %s are averaged as stereo. If they are "
                    "separate clips, pass them to encode_batch as a list.",
                    array.shape,
                )
            return array.T
    raise ReadError(
        f"the time axis of shape {array.shape} is ambiguous: use (samples,), or two axes "
        f"of which only one is longer than {_MAX_CHANNELS}"
    )
