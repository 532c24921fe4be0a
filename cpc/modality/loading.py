"""`Recording` and `FileModality`: the base of modalities that only implement `load`."""

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from cpc.errors import CPCError, ReadError
from cpc.modality.base import Modality, SampleBlock, StreamReader, is_accepted_file
from cpc.modality.items import InMemory, Item
from cpc.modality.recording import Intervals, Recording, translate_to_read_error

type LoadResult = Recording | Iterable[Recording]


class FileModality(Modality):
    """The base of `Signal`, `Grid` and `Tokens`, which lists and caches recordings."""

    @abstractmethod
    def load(self, path: Path) -> LoadResult:
        """Return the recording in a file, or an iterable of several.

        This is also called to list a corpus, and from several threads at once. If it raises, the
        file is named and skipped.
        """

    def from_memory(self, data: Any, rate: float | None) -> LoadResult:
        """Return the recordings in `data`, which the caller passed in place of a file.

        A stream calls this for each chunk, so it must treat each sample independently.
        """
        return Recording(data, rate)

    def companions(self, path: Path) -> Iterable[Path]:
        """Return the other files that `load` opens. By default, those with the same stem."""
        siblings = _group_files_by_stem(path.parent, path.parent.stat().st_mtime_ns)[path.stem]
        return [sibling for sibling in siblings if not is_accepted_file(self, sibling)]

    def expand(self, item: Item) -> Sequence[Item]:
        if not item.memory:
            item = replace(item, companions=tuple(self.companions(item.path)))
        recordings = self._load_recordings(item)
        return [
            replace(
                item,
                id=f"{item.id}/{recording.name or index}" if len(recordings) > 1 else item.id,
                recording_index=index if len(recordings) > 1 else None,
                origin=recording.start_time,
                group=_format_label(recording.group) or None,
                columns={**_format_item_labels(recording.labels), **item.columns},
                memory=item.memory and InMemory(recording),
            )
            for index, recording in enumerate(recordings)
        ]

    def load_recording(self, item: Item) -> Recording:
        """Return the recording that `item` refers to. Recently loaded files are cached."""
        return self._load_recordings(item)[0 if item.memory else item.recording_index or 0]

    def feed_recordings(
        self, convert: Callable[[Recording], SampleBlock], rate: float | None
    ) -> StreamReader:
        """Return a stream reader that passes each chunk through `from_memory`, then `convert`.

        Args:
            convert: Maps a chunk's recording to a block of shape `(time, width)` at `rate`.
            rate: The sample rate of the chunks, or None for the model's.
        """
        is_first_chunk = True

        def convert_chunk(chunk: Any) -> SampleBlock:
            nonlocal is_first_chunk
            recording = self.load_recording(Item("chunk", Path(), memory=InMemory(chunk, rate)))
            samples = convert(recording)
            if is_first_chunk:
                reader.origin = recording.start_time
                is_first_chunk = False
            return samples

        reader = self.resampled_feed(convert_chunk, rate or self.rate)
        return reader

    def forget(self) -> None:
        _load_file.cache_clear()

    def own_labels(self, item: Item, name: str) -> Intervals | None:
        labels = {key.casefold(): value for key, value in self.load_recording(item).labels.items()}
        return label if isinstance(label := labels.get(name.casefold()), Intervals) else None

    def _load_recordings(self, item: Item) -> list[Recording]:
        if not item.memory:
            return _load_file(self, item)
        if isinstance(item.memory.data, Recording):
            return [item.memory.data]
        with translate_to_read_error():
            return _to_recording_list(self.from_memory(item.memory.data, item.memory.rate))


def subsample_evenly[T](items: Sequence[T], max_count: int = 256) -> Sequence[T]:
    """Return at most `max_count` evenly spaced items. The default is the sample for `fitted`."""
    return items[:: len(items) // max_count + 1]


def resolve_statistic(name: str, configured: Sequence[float], measured: list[float]) -> list[float]:
    """Return the per-channel setting `input.NAME`: as configured, or else as measured.

    Raises:
        CPCError: `configured` has neither one value nor one for each channel.
    """
    if len(configured) not in (0, 1, len(measured)):
        expected = f"one value, or one for each of the {len(measured)} channels"
        raise CPCError(f"`input.{name}` has {len(configured)} values, but must have {expected}")
    return np.broadcast_to(configured, len(measured)).tolist() if configured else measured


def _get_cache_key(modality: FileModality, item: Item) -> object:
    return type(modality), modality.model_dump_json(), item.path, item.stat_files()


@cached(LRUCache(4), _get_cache_key, condition=threading.Condition())
def _load_file(modality: FileModality, item: Item) -> list[Recording]:
    with translate_to_read_error():
        return _to_recording_list(modality.load(item.path))


def _to_recording_list(loaded: LoadResult) -> list[Recording]:
    recordings = list(loaded) if isinstance(loaded, Iterable) else [loaded]
    if not recordings:
        raise ReadError("it contains no recording")
    if not all(isinstance(recording, Recording) for recording in recordings):
        raise ReadError(f"load must return a Recording or several, not {type(loaded).__name__}")
    return recordings


def _format_item_labels(labels: Mapping[str, object]) -> dict[str, str]:
    return {name: _format_label(x) for name, x in labels.items() if not isinstance(x, Intervals)}


def _format_label(value: object) -> str:
    """Convert a label to a string, which is empty for the missing values of pandas and NumPy."""
    text = value.decode() if isinstance(value, bytes) else str(value)
    return "" if not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT") else text


@lru_cache(maxsize=64)
def _group_files_by_stem(directory: Path, mtime_ns: int) -> Mapping[str, list[Path]]:
    """`mtime_ns` is only a cache key."""
    files = defaultdict(list)
    for path in sorted(directory.iterdir()):
        if path.is_file():
            files[path.stem].append(path)
    return files
