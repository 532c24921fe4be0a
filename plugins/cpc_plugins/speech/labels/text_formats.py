"""Label readers for line-based formats: Audacity, Raven, TIMIT, RTTM, CTM and frame labels."""

import math
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import numpy as np
import soundfile

from cpc.kit import CPCError, Intervals, LabelReader, LabelSet, Table, iter_data_files, read_text

type Annotation = tuple[float, float, str]
type Entries = Iterator[tuple[str, str, Annotation]]
"""For each annotation: the recording's id or path, its channel or `""`, and the annotation."""

_OVERLAP_TOLERANCE = 0.0105
"""Seconds by which adjacent annotations overlap if their times are rounded to 10 ms."""
_LABEL_PERIOD = 0.01
"""The CPC paper's file has a label for each 160 samples at 16 kHz."""
_RAVEN_SUFFIX = re.compile(r"(\.Table\.\d+|\.BirdNET)?(\.selections?(\.table)?)?\.txt$", re.I)
_RAVEN_LABEL_COLUMNS = "annotation", "label", "species", "common name", "class", "call type"


class _TextLabelReader(LabelReader):
    """Reads one label file, or all files of its format in a directory."""

    suffixes: ClassVar[tuple[str, ...]] = (".txt",)
    signature: ClassVar[bytes] = b""
    """A pattern that the start of a file matches, for formats without a suffix of their own."""

    @abstractmethod
    def parse_file(self, path: Path, tier: str | None) -> Entries:
        """Yield a file's annotations. Raises `ValueError` if it is malformed."""

    def accepts(self, source: Path) -> bool:
        return any(self._iter_files(source))

    def read(self, source: Path, tier: str | None) -> LabelSet:
        recordings: dict[str, dict[str, list[Annotation]]] = defaultdict(lambda: defaultdict(list))
        for path in self._iter_files(source):
            try:
                for name, channel, annotation in self.parse_file(path, tier):
                    recordings[name][channel].append(annotation)
            except ValueError as error:
                raise CPCError(f"cannot read the labels in {path}: {error}") from error
        labels = {}
        for name, channels in recordings.items():
            labels[name] = partial(_build_intervals, channels, name)
            if len(channels) > 1:  # Kaldi names the sides of a call `call-A` and `call-B`.
                for channel, annotations in channels.items():
                    side = f"{name}-{channel}"
                    labels[side] = partial(_build_intervals, {channel: annotations}, side)
        return labels

    def _iter_files(self, source: Path) -> Iterator[Path]:
        files = list(iter_data_files(source)) if source.is_dir() else [source]
        if any(path.suffix.lower() in (".textgrid", ".eaf") for path in files):
            return  # Those formats take precedence in a directory that has several.
        for path in files:
            if path.suffix.lower() in self.suffixes:
                with path.open("rb") as file:  # Without these bytes, UTF-16 is ASCII too.
                    head = file.read(1024).translate(None, b"\0\xff\xfe\xef\xbb\xbf")
                if re.match(self.signature, head):
                    yield path


class AudacityReader(_TextLabelReader):
    """Reads exported label tracks, `NAME.txt`, with a tab-separated start, end and label."""

    signature = rb"\s*-?\d+([.,]\d+)?\t\d+([.,]\d+)?\t"

    def parse_file(self, path: Path, tier: str | None) -> Entries:
        name = str(path.absolute().with_suffix(""))
        for line in read_text(path).splitlines():
            if line.strip() and not line.startswith("\\"):  # That line has a frequency range.
                start, _, rest = line.partition("\t")
                end, _, label = rest.partition("\t")
                yield name, "", (_parse_seconds(start), _parse_seconds(end), label)


class RavenReader(_TextLabelReader):
    """Reads selection tables, `NAME.Table.1.selections.txt`. `tier` names the label column."""

    signature = rb"(.*\t)?Begin Time \(s\)\t"

    def parse_file(self, path: Path, tier: str | None) -> Entries:
        default_name = _RAVEN_SUFFIX.sub("", str(path.absolute()))
        columns = (tier.casefold(),) if tier else _RAVEN_LABEL_COLUMNS
        for row in Table(path, ["begin time (s)"], quoted=False):
            if not any(column.casefold() in columns for column in row.cells):
                raise ValueError(f"`tier` must name the label column, one of {[*row.cells]}")
            start = _parse_seconds(row.get("begin time (s)"))
            end = _parse_seconds(row.get("end time (s)"))
            name = default_name
            # In a table of several files, the times count from the start of the first.
            if (file := row.get("begin file", "begin path")) and row.get("file offset (s)"):
                name = file.replace("\\", "/").rpartition("/")[2]
                offset = _parse_seconds(row.get("file offset (s)"))
                start, end = offset, round(offset + end - start, 6)
            yield name, "", (start, end, next(filter(None, map(row.get, columns)), ""))


class TimitReader(_TextLabelReader):
    """Reads `.PHN` files, or `.WRD` files with `tier="words"`. Their times count samples."""

    suffixes = ".phn", ".wrd"

    def parse_file(self, path: Path, tier: str | None) -> Entries:
        suffix = {"phones": ".phn", "phn": ".phn", "words": ".wrd", "wrd": ".wrd"}
        if tier and tier.lower() not in suffix:
            raise ValueError(f"`tier={tier!r}` must be phones or words")
        if path.suffix.lower() != suffix[(tier or "phones").lower()]:
            return
        rate = 16_000  # TIMIT's, unless the recording is next to its labels.
        for audio in filter(Path.exists, map(path.with_suffix, (".WAV", ".wav", ".flac"))):
            with suppress(soundfile.LibsndfileError):
                rate = soundfile.info(audio).samplerate
        name = str(path.absolute().with_suffix(""))
        for start, end, *label in _iter_fields(path, 3):
            yield name, "", (int(start) / rate, int(end) / rate, " ".join(label))


class RTTMReader(_TextLabelReader):
    """Reads the speaker turns of RTTM files. `tier` selects a channel."""

    suffixes = (".rttm",)

    def parse_file(self, path: Path, tier: str | None) -> Entries:
        for kind, name, channel, start, duration, _, _, speaker, *_ in _iter_fields(path, 8):
            if kind == "SPEAKER" and tier in (None, channel):
                yield name, channel, _parse_timed_label(start, duration, speaker)


class CTMReader(_TextLabelReader):
    """Reads the time-marked words or phones of CTM files. `tier` selects a channel."""

    suffixes = (".ctm",)

    def parse_file(self, path: Path, tier: str | None) -> Entries:
        for name, channel, start, duration, label, *_ in _iter_fields(path, 5):
            if tier in (None, channel):
                yield name, channel, _parse_timed_label(start, duration, label)


def _iter_fields(path: Path, min_count: int) -> Iterator[list[str]]:
    for lineno, line in enumerate(read_text(path).splitlines(), 1):
        if (fields := line.split()) and not line.startswith((";;", "#")):
            if len(fields) < min_count:
                raise ValueError(f"line {lineno} has {len(fields)} fields, expected {min_count}")
            yield fields


def _parse_seconds(text: str) -> float:
    if not math.isfinite(seconds := float(text.replace(",", "."))):
        raise ValueError(f"{text!r} is not a time")
    return seconds


def _parse_timed_label(start: str, duration: str, label: str) -> Annotation:
    onset = _parse_seconds(start)
    return onset, round(onset + _parse_seconds(duration), 6), label


def _build_intervals(channels: dict[str, list[Annotation]], name: str) -> Intervals:
    if len(channels) > 1:
        raise CPCError(
            f"{name} has labels for the channels {', '.join(channels)}: select one with `tier`, "
            f"or give each channel's item an id such as {name}-{min(channels)}"
        )
    (annotations,) = channels.values()
    annotations = sorted({(a, b, label.strip()) for a, b, label in annotations if a < b})
    annotations = [annotation for annotation in annotations if annotation[2]]
    has_overlap = any(b[0] < a[1] - _OVERLAP_TOLERANCE for a, b in pairwise(annotations))
    return Intervals.of(_drop_overlaps(annotations) if has_overlap else annotations, name)


def _drop_overlaps(annotations: Iterable[Annotation]) -> Iterator[Annotation]:
    """Yield the time ranges that have exactly one label. Overlapping speakers have no label."""
    events = sorted(e for a, b, label in annotations for e in ((a, 1, label), (b, -1, label)))
    active = Counter[str]()
    for (time, step, label), (next_time, _, _) in pairwise(events):
        active += Counter({label: step})  # This drops the labels whose count reaches zero.
        if len(active) == 1:
            yield time, next_time, next(iter(active))


class FrameLabelReader(LabelReader):
    """Reads a file with one line per recording: its id, then an integer label for every 10 ms."""

    def accepts(self, source: Path) -> bool:
        if not source.is_file():
            return False
        fields = read_text(source).lstrip().partition("\n")[0].split()
        return len(fields) > 3 and all(field.isdecimal() for field in fields[1:])

    def read(self, source: Path, tier: str | None) -> LabelSet:
        labels = {}
        for line_number, line in enumerate(read_text(source).splitlines(), 1):
            if fields := line.split(maxsplit=1):
                location = f"{source}, line {line_number}"
                if fields[0] in labels:
                    raise CPCError(f"{location}: {fields[0]} has labels on an earlier line too")
                labels[fields[0]] = partial(_parse_frame_labels, "".join(fields[1:]), location)
        return labels


def _parse_frame_labels(text: str, location: str) -> Intervals:
    """Convert each run of equal frame labels to an interval."""
    try:
        labels = np.array(text.split(), dtype=np.int64)
    except (ValueError, OverflowError) as error:
        raise CPCError(f"{location}: a label is not an integer") from error
    starts = np.flatnonzero(np.diff(labels, prepend=labels[:1] + 1))
    ends = np.append(starts, len(labels))[1:]
    period = np.float64(_LABEL_PERIOD)
    return Intervals(starts * period, ends * period, labels[starts].astype(str))
