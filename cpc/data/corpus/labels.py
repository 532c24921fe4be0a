"""Assignment of labels to items, from a column, from directories or from a label file."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np

from cpc.data.corpus.formats import create_readers
from cpc.data.corpus.splits import parse_paths
from cpc.errors import CPCError, ReadError
from cpc.modality.base import Modality
from cpc.modality.items import Item
from cpc.modality.readers import LabelReader, LabelSet
from cpc.modality.recording import Intervals, parse_start_time
from cpc.registry import get_registry
from cpc.utils.strings import normalize_nfc
from cpc.utils.tables import Row, Table
from cpc.utils.text_files import get_format_suffix

type Labels = dict[str, str] | dict[str, Intervals]
"""One label, or labeled intervals, by item id. Items without labels are absent."""

DIRECTORY_LABELS = "folders"
_RECORDING_COLUMNS = "id", "path", "file", "filename"
_START_COLUMNS = "start", "onset"
_END_COLUMNS = "end", "offset"
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH = np.datetime64(0, "us")


def label_items(
    items: Sequence[Item], modality: Modality, source: str | Path, tier: str | None = None
) -> Labels:
    """Return the labels of `items`.

    Args:
        items: The items to label.
        modality: Reads labels that the recordings themselves contain.
        source: A column's name, the word `folders`, or a path that a label reader accepts.
        tier: The kind of label to read, if the source has several.

    Raises:
        CPCError: If `source` is unknown, is an input of the model, or labels no item.
    """
    name = str(source)
    if name.casefold() in map(str.casefold, modality.input_names()):
        message = f"{name} is an input of this model, so it cannot be the label too"
        raise CPCError(f"{message}: train with `input.labels={name}`")
    columns = {column.casefold(): column for item in items for column in item.columns}
    column = columns.get(name.casefold())
    is_complete = all(column in item.columns for item in items)
    labels: Labels
    if not is_complete and (embedded := _read_embedded_labels(items, modality, name)):
        labels = embedded
    elif column:
        labels = _normalize_labels({item.id: item.columns.get(column, "") for item in items})
    elif source in (DIRECTORY_LABELS, "folder"):
        infos = zip(items, parse_paths([item.path for item in items]), strict=True)
        labels = _normalize_labels({item.id: info.class_name for item, info in infos})
    elif os.path.exists(source):
        labels = _match_labels(items, _read_label_source(Path(source), tier))
    else:
        choices = ", ".join([*columns.values(), DIRECTORY_LABELS])
        raise CPCError(
            f"`labels={name!r}` must be a file, a directory or one of {choices}. For labels in "
            "file names, set `name_pattern`. For those in a table of the corpus, set `path_column`"
        )
    if not labels:
        raise CPCError(f"{source} has labels for none of the items, such as {items[0].id}")
    return labels


def _read_embedded_labels(
    items: Sequence[Item], modality: Modality, name: str
) -> dict[str, Intervals]:
    labels = {}
    for item in items:
        with suppress(ReadError, OSError):
            if intervals := modality.own_labels(item, name):
                labels[item.id] = intervals
    _normalize_labels({s: s for each in labels.values() for s in np.unique(each.labels).tolist()})
    return labels


def _normalize_labels(labels: dict[str, str]) -> dict[str, str]:
    """Compose accents and drop empty labels. Raises `CPCError` if two differ only in case."""
    labels = {key: normalize_nfc(label) for key, label in labels.items() if label}
    by_casefold: dict[str, str] = {}
    for label in labels.values():
        # Short codes, such as X-SAMPA's `s` and `S`, do differ only in case.
        if len(label) > 2 and (first := by_casefold.setdefault(label.casefold(), label)) != label:
            raise CPCError(f"the labels {first!r} and {label!r} differ only in case: rename one")
    return labels


def _read_label_source(source: Path, tier: str | None) -> LabelSet:
    for label_reader in create_readers("label reader"):
        if label_reader.accepts(source):
            label_set: LabelSet = label_reader.read(source, tier)
            return label_set
    formats = ", ".join(get_registry().list_names("label reader"))
    raise CPCError(f"{source} is in no label format ({formats}). Transcripts need `ctc`")


def _match_labels(items: Sequence[Item], label_set: LabelSet) -> dict[str, Intervals]:
    """Match each item to a key of `label_set` by its id, or else by the end of its path."""
    paths = {item.path for item in items if item.id not in label_set}
    directories = {normalize_nfc(item.path.parent.name) for item in items}
    key_by_path = match_by_path_suffix(paths, label_set, directories)
    read_intervals = cache(lambda key: label_set[key]())
    labels = {}
    for item in items:
        if (key := item.id if item.id in label_set else key_by_path.get(item.path)) is None:
            continue
        labels[item.id] = intervals = read_intervals(key)
        if intervals.epoch is not None:
            labels[item.id] = _convert_to_recording_times(intervals, item)
            continue
        is_segment = key == item.id and item.end is not None and len(intervals.starts)
        if is_segment and is_relative_to_segment(item, intervals.starts[0], intervals.ends.max()):
            raise CPCError(
                f"the labels of {item.id} seem to count from its own start: label times must count "
                f"from the start of the file, {item.start:g} s earlier"
            )
    return labels


def _convert_to_recording_times(intervals: Intervals, item: Item) -> Intervals:
    """Return `intervals`, which count from their `epoch`, in seconds from `item.origin`."""
    first_timestamp = item.to_timestamps(np.zeros(1))
    if first_timestamp is None or first_timestamp.dtype.kind != "M":
        raise CPCError(f"{item.id} has no dates, so the times of its labels must be in seconds")
    clock = replace(item, origin=intervals.epoch)
    starts, ends = (
        item.find_times(np.asarray(clock.to_timestamps(times)))
        for times in (intervals.starts, intervals.ends)
    )
    return Intervals(starts, ends, intervals.labels)


def is_relative_to_segment(item: Item, first: float, last: float) -> bool:
    """Return whether the times from `first` to `last` seem to count from `item.start`.

    They do if they begin before the item, and end nearer to its duration than to its end.
    """
    return bool(first < item.start and last < item.end_or_inf - item.start / 2)


def list_path_suffixes(path: Path) -> set[tuple[str, ...]]:
    """Return every trailing run of the components of `path`, with and without its extension."""
    path = Path(normalize_nfc(str(path)))
    variants = path.parts, path.with_suffix("").parts
    return {components[start:] for components in variants for start in range(len(components))}


def match_by_path_suffix(
    paths: Iterable[Path], keys: Iterable[str], directories: Collection[str], noun: str = "labels"
) -> dict[Path, str]:
    """Match files to keys with the same trailing components, longest first and one to one.

    Args:
        paths: The recordings.
        keys: Paths or names from a label source.
        directories: The names of the recordings' parent directories. A key in one of them must
            match that directory too, so `grids/a/1` matches `a/1.wav` and never `b/1.wav`.
        noun: What the keys stand for, for the error message.

    Raises:
        CPCError: If a match is ambiguous.
    """
    paths_by_suffix, keys_by_suffix = defaultdict(list), defaultdict(list)
    for path in paths:
        for suffix in list_path_suffixes(path):
            paths_by_suffix[suffix].append(path)
    for key in keys:
        names = PurePosixPath(normalize_nfc(key).replace("\\", "/")).parts
        for start in range(len(names) - (len(names) > 1 and names[-2] in directories)):
            keys_by_suffix[names[start:]].append(key)
    matches: dict[Path, str] = {}
    used_keys: set[str] = set()
    for suffix in sorted(paths_by_suffix, key=len, reverse=True):
        free_paths = [path for path in paths_by_suffix[suffix] if path not in matches]
        free_keys = [key for key in keys_by_suffix.get(suffix, ()) if key not in used_keys]
        if free_paths and free_keys:
            if len(free_paths) > 1 or len(free_keys) > 1:
                pair = " and ".join(map(str, free_paths[:2] if free_paths[1:] else free_keys[:2]))
                raise CPCError(f"cannot pair recordings with {noun}: {pair} end in {suffix[-1]}")
            matches[free_paths[0]] = free_keys[0]
            used_keys.add(free_keys[0])
    return matches


class LabelTable(LabelReader):
    """Reads a table with one row per interval: a recording, a start, an end and a label."""

    def accepts(self, source: Path) -> bool:
        return source.is_file() and get_format_suffix(source) in (".csv", ".tsv", ".xlsx")

    def read(self, source: Path, tier: str | None) -> LabelSet:
        table = Table(source, key=_RECORDING_COLUMNS)
        header = table.column_by_casefolded_name.keys()
        if header.isdisjoint(_START_COLUMNS) or header.isdisjoint(_END_COLUMNS):
            raise CPCError(
                f"{source} needs the columns start and end. For one label per item, put the labels "
                "in the manifest and set `labels` to the name of their column"
            )
        names = [n for n in header if n not in _RECORDING_COLUMNS + _START_COLUMNS + _END_COLUMNS]
        column = (tier or (names[0] if len(names) == 1 else "label")).casefold()
        if column not in names:
            available = ", ".join(names) or "none"
            raise CPCError(f"`tier` must name the label column: {source} has {available}")
        recordings = defaultdict(list)
        has_dates = None
        for row in table:
            if has_dates is None:  # The first row decides, so that no table mixes two time bases.
                has_dates = bool(_ISO_DATE.match(row.get(*_START_COLUMNS)))
            parse_time = partial(_parse_timestamp, row) if has_dates else row.get_seconds
            start, end = parse_time(*_START_COLUMNS), parse_time(*_END_COLUMNS)
            recording = row.get(*_RECORDING_COLUMNS)
            if start is None or end is None or end < start or not recording:
                raise row.make_error("an interval needs a recording, a start, and a later end")
            recordings[recording].append((start, end, row.get(column)))

        def build_intervals(name: str) -> Intervals:
            intervals = Intervals.of(recordings[name], f"{source}, {name}")
            return replace(intervals, epoch=_EPOCH if has_dates else None)

        return {name: partial(build_intervals, name) for name in recordings}


def _parse_timestamp(row: Row, *names: str) -> float | None:
    """Parse an ISO 8601 cell as seconds from `_EPOCH`."""
    with suppress(ReadError):
        if isinstance(timestamp := parse_start_time(row.get(*names)), np.datetime64):
            return float((timestamp - _EPOCH) / np.timedelta64(1, "s"))
    raise row.make_error(f"{names[0]} is {row.get(*names)!r}, not a time like 2024-12-31 23:59")
