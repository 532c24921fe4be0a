"""Decoding of MP3, M4A, video and other formats that libsndfile does not open, through PyAV."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from cpc.kit import ReadError

from .decoding import AudioBlocks, validate_time_range

# Playlists are excluded, so that a file with an audio suffix cannot open other files or URLs.
_CONTAINER_OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,"
    "mpegts,mxf,nistsphere,ogg,wav,wv",
    "protocol_whitelist": "file",
}
_PREROLL_SECONDS = 1.0
"""Seconds decoded before `start`, so that the decoder's state converges."""
_PADDING_TOLERANCE = 0.2
"""Seconds by which a complete file may be shorter than its header declares (encoder padding)."""
_MIN_GAP_SECONDS = 0.05
"""A smaller jump of the timestamps is jitter. A larger one is filled with silence."""
_MAX_GAP_SECONDS = 6 * 3600
"""A larger jump is a corrupt timestamp."""
_BLOCK_SIZE = 1 << 15
_MP3_BIT_RATES = {
    1152: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    576: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
"""Bit rates in kbit/s, by samples per frame and then by the frame header's bit rate index."""
_NON_AUDIO_PREFIXES = bytes(4), b"\xff" * 4, b"ID3", b"TAG", b"APETAGEX", b"LYRICS"
"""Padding and tags, which the demuxer of a raw MP3 or AAC stream passes on as packets."""
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
"""An MP3's length header, with the stream's size in bytes."""


def decode_ffmpeg(file: Any, start: float, end: float | None) -> AudioBlocks:
    """Decode the first audio track of a binary `file` from `start` to `end` seconds.

    Times are those of the container: silence fills a delayed start and gaps between packets.

    Raises:
        ReadError: If the file is not audio, is truncated, or does not contain the time range.
    """
    try:
        source = f"file:{file.name}" if hasattr(file, "name") else file
        container = av.open(source, "r", container_options=_CONTAINER_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        raise ReadError("not audio in a known format, or truncated before its audio") from error
    duration = 0.0
    with container:
        if not container.streams.audio:
            raise ReadError("the file has no audio track")
        try:
            for samples, rate, time in _iter_blocks(container, start):
                position = round(time * rate)
                stop = len(samples) if end is None else round(end * rate) - position
                yield samples[max(0, round(start * rate) - position) : max(0, stop)], rate
                if stop < len(samples):
                    return
                duration = (position + len(samples)) / rate
        except (av.FFmpegError, ValueError) as error:
            if isinstance(error, ReadError):
                raise
            reason = getattr(error, "strerror", error)
            raise ReadError(f"truncated or corrupt ({reason})") from error
        declared = _get_declared_duration(container)
        is_short = duration < declared - _PADDING_TOLERANCE and (duration or not start)
        if is_short and not (container.format.name == "mp3" and _has_all_mp3_bytes(file)):
            raise ReadError(f"truncated after {duration:.2f} s of {declared:.2f}")
    validate_time_range(duration or declared, start, end)


def _iter_blocks(
    container: InputContainer, start: float
) -> Iterator[tuple[np.ndarray, int, float]]:
    """Yield contiguous blocks `(time, channels)`, with their sample rate and start in seconds."""
    stream = container.streams.audio[0]
    frames = _iter_frames(container)
    if (first := next(frames, None)) is None:
        return
    # The first frame's timestamp includes the codec's delay (92 ms in WMA), so it is the origin.
    delay = _get_track_delay(container)
    origin = (first.time or 0) - delay
    time = 0.0
    if start - delay > 2 * _PREROLL_SECONDS:
        first_rate = first.sample_rate
        for target in (start - _PREROLL_SECONDS, 0):
            container.seek(int((origin + target) / (stream.time_base or 1)), stream=stream)
            frames = _iter_frames(container)
            if (first := next(frames, None)) is None:
                return
            time = (first.time or 0) - origin
            # Start over if the seek landed too late, or if a change of rate made it inexact.
            if time < start - _PREROLL_SECONDS / 2 and first.sample_rate == first_rate:
                break
        time = min(time, start)

    for samples, rate in _fill_gaps(container, chain([first], frames), origin + time):
        yield samples, rate, time
        time += len(samples) / rate


def _fill_gaps(
    container: InputContainer, frames: Iterator[av.AudioFrame], timestamp: float
) -> Iterator[tuple[np.ndarray, int]]:
    """Join frames into blocks that begin at `timestamp`, with silence where timestamps jump."""
    time_base = float(container.streams.audio[0].time_base or 1)
    # The timestamps of raw AAC assume a constant sample rate, so they show no gaps.
    min_gap = math.inf if container.format.name == "aac" else _MIN_GAP_SECONDS
    threshold = 0.0
    fifo = av.AudioFifo()
    for frame in frames:
        rate, pts = frame.sample_rate, frame.pts
        if pts is not None and (gap := pts * time_base - timestamp) > threshold:
            if gap > _MAX_GAP_SECONDS:
                raise ReadError(f"corrupt: the timestamps jump by {gap:.0f} s")
            yield from _drain_fifo(fifo)
            for remaining in range(round(gap * rate), 0, -_BLOCK_SIZE):
                shape = min(remaining, _BLOCK_SIZE), frame.layout.nb_channels
                yield np.zeros(shape, np.float32), rate
            timestamp += round(gap * rate) / rate
        frame.pts = None
        try:
            fifo.write(frame)
        except ValueError:  # The sample rate, the channel layout or the sample format has changed.
            yield from _drain_fifo(fifo)
            fifo = av.AudioFifo()
            fifo.write(frame)
        if fifo.samples >= _BLOCK_SIZE:
            yield from _drain_fifo(fifo)
        duration = frame.samples / rate
        timestamp += duration
        threshold = max(min_gap, 1.5 * duration)
    yield from _drain_fifo(fifo)


def _drain_fifo(fifo: av.AudioFifo) -> Iterator[tuple[np.ndarray, int]]:
    if frame := fifo.read():
        for block in av.AudioResampler("fltp").resample(frame):
            yield block.to_ndarray().T, block.sample_rate


def _iter_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Yield the decoded frames. An incomplete last MP3 frame means a truncated file."""
    stream = container.streams.audio[0]
    last = None
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            is_raw_stream = container.format.name in ("mp3", "aac")
            if is_raw_stream and bytes(packet).startswith(_NON_AUDIO_PREFIXES):
                continue
            raise
        for frame in frames:
            last = (packet, frame) if packet.size else last
            yield frame
    if last and stream.codec_context.name.startswith("mp3"):
        data, frame = bytes(last[0]), last[1]
        if len(data) > 2 and data[0] == 0xFF and frame.samples in _MP3_BIT_RATES:
            kilobits = _MP3_BIT_RATES[frame.samples][data[2] >> 4]
            if len(data) < 125 * kilobits * frame.samples // frame.sample_rate:
                raise ReadError("truncated inside its last frame")


def _get_track_delay(container: InputContainer) -> float:
    """Return the seconds by which the audio track starts after the video."""
    stream = container.streams.audio[0]
    if container.format.name == "mp3" or not container.streams.video:  # An MP3 may have a cover.
        return 0
    start = float((stream.start_time or 0) * (stream.time_base or 1))
    return max(0, start - (container.start_time or 0) / av.time_base)


def _get_declared_duration(container: InputContainer) -> float:
    """Return the end of the audio according to the header, or 0 if FFmpeg only estimates it."""
    stream, name = container.streams.audio[0], container.format.name
    is_only_stream = len(container.streams) == 1
    # An MP3 starts late exactly when it has the Xing header that gives its length.
    if name in ("aac", "ac3", "eac3", "amr", "mpeg") or (name == "mp3" and not stream.start_time):
        return 0
    if stream.duration and stream.time_base and (name != "asf" or is_only_stream):
        return float(stream.duration * stream.time_base)
    end = (container.duration or 0) / av.time_base if is_only_stream else 0
    with suppress(KeyError, ValueError):  # Matroska has a tag for each track's duration.
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        end = 3600 * hours + 60 * minutes + seconds if name.startswith("matroska") else end
    return end - max(0, container.start_time or 0) / av.time_base


def _has_all_mp3_bytes(file: Any) -> bool:
    """Return whether an MP3 is as large as its header declares.

    If it is much larger, through padding or concatenation, FFmpeg's duration is only an estimate.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = _XING_HEADER.search(file.read(1 << 24))
    return bool(header and int.from_bytes(header[1]) <= size - header.start() + 40)
