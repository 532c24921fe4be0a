"""The corpus reader for Lhotse manifests: cuts, or recordings with their supervisions."""

import gzip
import json
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cpc.kit import CorpusReader, CPCError, Item

from .utterances import build_utterance, resolve_audio_path

type Entry = dict[str, Any]
_COLUMNS = "speaker", "text", "language", "gender"
_TIME_TOLERANCE = 0.002
"""Times that differ by less than this many seconds are equal."""


class LhotseReader(CorpusReader):
    """Reads a `.jsonl` or `.jsonl.gz` manifest, whose kind is detected from its first entry."""

    modality = "speech"

    def accepts(self, path: Path) -> bool:
        return _detect_manifest_kind(path) is not None

    def read(self, path: Path, tier: str | None) -> Iterator[Item]:
        builder = _ItemBuilder(path)
        if _detect_manifest_kind(path) == "cuts":
            yield from _map_entries(path, builder.convert_cut)
        elif not (supervisions := _find_sibling_manifest(path, "supervisions")):
            yield from _map_entries(path, builder.convert_recording)
        elif recordings := _find_sibling_manifest(path, "recordings"):
            by_id = dict(_map_entries(recordings, lambda entry: (entry["id"], entry)))
            yield from _map_entries(supervisions, partial(builder.convert_supervision, by_id))
        else:
            raise CPCError(
                f"{path} needs its recordings manifest in the same directory, under the same name "
                "with 'recordings' instead of 'supervisions'"
            )


class _ItemBuilder:
    """Converts manifest entries to items. Raises `ValueError` for unsupported entries."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest

    def convert_recording(self, entry: Entry) -> Item:
        return self._build_item({"start": 0} | entry, entry, {})

    def convert_supervision(self, recordings: dict[str, Entry], entry: Entry) -> Item:
        if entry["recording_id"] not in recordings:
            raise ValueError(f"no recording has the id {entry['recording_id']}")
        columns = {name: entry.get(name) for name in _COLUMNS}
        return self._build_item(entry, recordings[entry["recording_id"]], columns)

    def convert_cut(self, entry: Entry) -> Item:
        if "recording" not in entry:
            raise ValueError(f"a {entry['type']} without a single recording is not supported")
        segments = sorted(entry.get("supervisions", []), key=lambda segment: segment["start"])
        distinct = {name: {segment.get(name) for segment in segments} for name in _COLUMNS}
        columns = {name: values.pop() for name, values in distinct.items() if len(values) == 1}
        # A supervision that extends beyond the cut has words that are not in the cut's audio.
        end = entry["duration"] + _TIME_TOLERANCE
        contained = all(-_TIME_TOLERANCE <= s["start"] <= end - s["duration"] for s in segments)
        texts = [segment.get("text") for segment in segments]
        columns["text"] = contained and None not in texts and " ".join(texts).strip()
        return self._build_item(entry, entry["recording"], columns)

    def _build_item(self, entry: Entry, recording: Entry, columns: Entry) -> Item:
        if transforms := {t["name"] for t in recording.get("transforms") or []} - {"Resample"}:
            raise ValueError(f"the transform {min(transforms)} is not supported")
        available = [index for source in recording["sources"] for index in source["channels"]]
        channel = entry.get("channel", available)
        selected = set(channel) if isinstance(channel, list) else {channel}
        if not selected or not selected <= set(available):
            raise ValueError(f"its recording has no channel {channel}")
        sources = [source for source in recording["sources"] if selected & set(source["channels"])]
        if kinds := {source["type"] for source in sources} - {"file"}:
            raise ValueError(
                f"its source is a {min(kinds)}. Only files are read, and commands are never run"
            )
        channels: tuple[int, ...] = ()
        if not all(selected >= set(source["channels"]) for source in sources):
            if len(sources) > 1:
                raise ValueError("it mixes several files, but only some of the channels of one")
            channels = tuple(sorted(map(sources[0]["channels"].index, selected)))
        start, end = entry["start"], round(entry["start"] + entry["duration"], 9)
        stop = None if abs(end - recording["duration"]) < _TIME_TOLERANCE and end > start else end
        path, *companions = (resolve_audio_path(s["source"], self.manifest) for s in sources)
        item = build_utterance(str(entry["id"]), path, float(start), stop, columns)
        if channels or companions:
            return replace(item, channels=channels, companions=tuple(companions))
        return item


def _iter_lines(path: Path) -> Generator[tuple[int, bytes]]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            yield from ((lineno, line) for lineno, line in enumerate(file, 1) if line.strip())
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise CPCError(f"{path} is truncated or corrupt ({error})") from error


def _map_entries[T](path: Path, convert: Callable[[Entry], T]) -> Iterator[T]:
    """Yield `convert(entry)` for each line, and add the line number to any error."""
    for lineno, line in _iter_lines(path):
        try:
            yield convert(json.loads(line))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"it has no field {error}" if isinstance(error, KeyError) else error
            raise CPCError(f"{path}, line {lineno}: {reason}") from error


def _detect_manifest_kind(path: Path) -> str | None:
    if not path.name.lower().endswith((".jsonl", ".jsonl.gz")):
        return None
    with closing(_iter_lines(path)) as lines:
        try:
            first = json.loads(next(lines)[1])
            if str(first.get("type")).endswith("Cut"):
                return "cuts"
            if {"sources", "sampling_rate"} <= first.keys():
                return "recordings"
            return "supervisions" if {"id", "recording_id"} <= first.keys() else None
        except StopIteration, ValueError, AttributeError, OSError, CPCError:
            return None


def _find_sibling_manifest(path: Path, kind: str) -> Path | None:
    """Return `path` or its counterpart in the same directory, whichever is of this `kind`."""
    name = path.name.replace("recordings", kind).replace("supervisions", kind).removesuffix(".gz")
    names = path, path.with_name(name), path.with_name(f"{name}.gz")
    return next((sibling for sibling in names if _detect_manifest_kind(sibling) == kind), None)
