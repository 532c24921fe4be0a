"""Helpers that the corpus readers share: path resolution and item construction."""

import os
from collections.abc import Mapping
from pathlib import Path

from cpc.kit import Item, read_key_value_file

_CHANNEL_NAMES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}


def resolve_audio_path(audio_path: str, manifest: Path) -> Path:
    """Return the absolute path of an audio file that `manifest` lists.

    A relative path starts from the directory in which the corpus was prepared, which is often above
    the manifest. The manifest's ancestors are tried in order, and then the working directory.
    """
    audio_path = audio_path.replace("\\", "/")
    paths = (os.path.abspath(base / audio_path) for base in (*manifest.parents, Path()))
    return Path(next(filter(os.path.exists, paths), os.path.abspath(manifest.parent / audio_path)))


def read_optional_key_value_file(path: Path) -> dict[str, str]:
    """Return the entries of a Kaldi-style table, or an empty dict if `path` does not exist."""
    return read_key_value_file(path) if path.exists() else {}


def parse_channel(text: str) -> tuple[int, ...]:
    """Parse a zero-based index, or a name such as `A` or `left`. Other text selects nothing."""
    text = text.strip().casefold().removesuffix(".0")
    index = int(text) if text.isdecimal() else _CHANNEL_NAMES.get(text)
    return () if index is None else (index,)


def build_utterance(
    name: str, path: Path, start: float, end: float | None, columns: Mapping[str, object]
) -> Item:
    """Return an item with the non-empty `columns`. Raises `ValueError` for an invalid time.

    A segment that does not end after its start becomes empty, and is skipped when it is read.
    """
    if not 0 <= start < 1e9 or not abs(end or 0) < 1e9:
        raise ValueError(f"{name} has the invalid time range {start:g} s to {end} s")
    cells = {key: " ".join(str(value).split()) for key, value in columns.items() if value}
    return Item(name, path, start, end if end is None else max(start, end), columns=cells)
