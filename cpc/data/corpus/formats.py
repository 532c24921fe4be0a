"""Lists of a corpus in other tools' formats: the plugins' corpus readers, and lists of splits."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from os.path import commonpath
from pathlib import Path, PurePosixPath
from typing import Any

from cpc.data.corpus.items import get_group_and_split
from cpc.data.corpus.splits import (
    SPLIT_COLUMNS,
    TRAIN,
    get_split_precedence,
    infer_split_from_words,
    parse_paths,
)
from cpc.errors import CPCError
from cpc.modality.items import Item
from cpc.modality.readers import CorpusReader
from cpc.registry import get_registry
from cpc.utils.logging import logger
from cpc.utils.strings import format_count, normalize_nfc
from cpc.utils.tables import Table, has_column
from cpc.utils.text_files import get_format_suffix, read_head, read_text

JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
_JSON_SPLIT_KEY = re.compile(rf'"({"|".join(SPLIT_COLUMNS)})"\s*:', re.IGNORECASE)

type CorpusFile = tuple[Path, CorpusReader]
"""A file that lists recordings, and the reader of its format."""


def create_readers(kind: str) -> Iterator[Any]:
    """Instantiate the registered readers of `kind` in name order. A broken one is logged."""
    for entry in sorted(get_registry().entries[kind], key=lambda entry: entry.name):
        try:
            yield entry.load_target()()
        except CPCError as error:
            logger.warning("%s", error)


def find_corpus_files(paths: Iterable[Path], modality: str) -> Iterator[CorpusFile]:
    """Yield each of `paths` that a corpus reader of `modality` accepts, with that reader."""
    readers = [reader for reader in create_readers("corpus reader") if reader.modality == modality]
    for path in paths:
        if corpus_reader := next((each for each in readers if each.accepts(path)), None):
            yield path, corpus_reader


def read_corpus_files(files: Sequence[CorpusFile], root: Path, tier: str | None) -> list[Item]:
    """Return the items that `files` list. Their paths relative to `root` may give the splits.

    Where several files list the same samples, as `all` and `test` do, the held-out one counts.
    """
    paths = [path for path, _ in files]
    if files[0][1].annotates:
        splits = [info.split for info in parse_paths([path.relative_to(root) for path in paths])]
    else:
        for base in commonpath(path.parent for path in paths), root:
            splits = [infer_split_from_words(str(path.relative_to(base))) for path in paths]
            if any(splits):  # A directory above all of the splits is not one itself.
                break
    merged: dict[Hashable, list[Item]] = {}
    for (path, corpus_reader), split in zip(files, splits, strict=True):
        listed = defaultdict(list)
        for item in corpus_reader.read(path, tier):
            key = item.path, round(item.start, 3), round(item.end_or_inf, 3), item.channels
            listed[key].append(replace(item, split=item.split or split))
        for key, items in listed.items():
            candidates = merged.get(key, items), items
            merged[key] = max(candidates, key=lambda each: get_split_precedence(each[0].split))
    return _drop_held_out_overlaps([item for items in merged.values() for item in items])


def _drop_held_out_overlaps(items: list[Item]) -> list[Item]:
    """Drop items with no split, such as whole recordings, that contain held-out segments."""
    held_out = defaultdict(list)
    for item in items:
        if item.split not in (None, TRAIN):
            held_out[item.path].append(item)

    def is_leak(item: Item) -> bool:
        segments = held_out.get(item.path, ()) if item.split is None else ()
        return any(s.start < item.end_or_inf and item.start < s.end_or_inf for s in segments)

    retained = [item for item in items if not is_leak(item)]
    if len(retained) < len(items):
        count = format_count(len(items) - len(retained), "item")
        logger.warning("Left out %s with no split, for overlapping held-out ones.", count)
    return retained


def read_split_lists(tables: Iterable[Path], paths: Iterable[Path]) -> dict[Path, str]:
    """Return the splits that tables other than manifests assign to the files `paths`.

    A table counts if it has a column of splits, or a name such as `testing_list.txt`. Any of its
    cells may name a file by the end of its path. The first cell may omit the suffix. In JSON and
    JSON Lines, every object is a row.
    """
    rows = [(table, *row) for table in tables for row in _read_split_rows(table)]
    by_name = defaultdict(list)
    for path in paths if rows else ():
        by_name[normalize_nfc(path.name)].append((path, path.parts))
        by_name[normalize_nfc(path.stem)].append((path, path.with_suffix("").parts))
    splits: dict[Path, str] = {}
    for table, cells, split in rows:
        for cell in cells[:1] + [cell for cell in cells[1:] if "." in cell]:
            *parents, name = PurePosixPath(cell.replace("\\", "/")).parts or [""]
            parents = [parent for parent in parents if parent not in ("..", "/")]
            matches = [
                path
                for path, components in by_name.get(normalize_nfc(name), ())
                if list(components[-1 - len(parents) : -1]) == parents
            ]
            if len(matches) > 1:
                matches = [
                    path for path in matches if path.parent == table.parent.joinpath(*parents)
                ]
            for path in matches:
                splits[path] = max(splits.get(path, split), split, key=get_split_precedence)
    return splits


def _read_split_rows(table: Path) -> Iterator[tuple[list[str], str]]:
    if get_format_suffix(table) in JSON_SUFFIXES:
        yield from _read_json_split_rows(table)
    elif has_column(table, "split") or (
        not infer_split_from_words(table.name) and _has_other_split_column(table)
    ):
        for row in Table(table, SPLIT_COLUMNS):
            if split := get_group_and_split(row.cells)[1]:
                yield list(row.cells.values()), split
    elif split := infer_split_from_words(table.name):
        for line in read_text(table).splitlines():
            yield [*(cell.strip('" ') for cell in re.split("[,;|\t]", line)), *line.split()], split


def _has_other_split_column(table: Path) -> bool:
    """Return whether a column such as `subset` names splits in the first rows of `table`."""
    with suppress(CPCError):
        if has_column(table, *SPLIT_COLUMNS):
            rows = islice(Table(table, SPLIT_COLUMNS), 100)
            return any(get_group_and_split(row.cells)[1] for row in rows)
    return False


def _has_json_split_key(path: Path) -> bool:
    with suppress(CPCError, OSError):
        head = read_head(path, 1 << 16, errors="replace") or read_text(path)  # One long line.
        return bool(_JSON_SPLIT_KEY.search(head))
    return False


def _read_json_split_rows(path: Path) -> list[tuple[list[str], str]]:
    file_split = infer_split_from_words(path.name)
    text = read_text(path) if file_split or _has_json_split_key(path) else ""
    rows = []

    def add_row(record: dict[str, Any]) -> None:
        cells = {key: value for key, value in record.items() if isinstance(value, str)}
        if split := get_group_and_split(cells)[1] or file_split:
            rows.append((["", *cells.values()], split))  # No key comes first, so none is an id.

    try:
        json.loads(text, object_hook=add_row)
    except json.JSONDecodeError:
        for line in text.split("\n"):
            with suppress(json.JSONDecodeError):
                json.loads(line, object_hook=add_row)
    return rows
