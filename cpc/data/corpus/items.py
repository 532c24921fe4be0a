"""Creation of items from a path, from data in memory, and from the rows of a manifest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path, PurePath
from typing import Any
from unicodedata import normalize

from cpc.data.corpus.splits import (
    SPLIT_COLUMNS,
    get_common_prefix,
    get_split_precedence,
    parse_paths,
    parse_split_cell,
)
from cpc.errors import CPCError, ReadError
from cpc.modality.base import Modality
from cpc.modality.items import Item, wrap_source
from cpc.utils.data_options import get_data_options
from cpc.utils.logging import logger
from cpc.utils.name_patterns import NamePattern
from cpc.utils.strings import format_count, normalize_nfc
from cpc.utils.tables import Table
from cpc.utils.text_files import get_encoding, strip_compression_suffix

type Data = Any
"""A directory, a file or a manifest; an array or a data frame; or a list of files and of those."""

PATH_COLUMN = "path"
GROUP_COLUMNS = ("group", "speaker", "speaker_id", "subject")


def make_source_item(source: Data, sample_rate: float | None, index: int) -> Item:
    """Return the item for the caller's `index`-th path, array or data frame."""
    item = wrap_source(source, sample_rate, index)
    return item if item.memory else item.with_id(make_item_id(PurePath(item.path.name)))


def make_item_id(relative_path: PurePath) -> str:
    """Return the default id of a file, which is its relative path without the suffix."""
    return strip_compression_suffix(relative_path).with_suffix("").as_posix()


def expand_item(item: Item, modality: Modality) -> Iterator[Item]:
    """Yield the items that `item` stands for, with the group and split that their columns give."""
    if encoding := get_encoding():  # Worker threads, which read the item, cannot see the scope.
        item = replace(item, encoding=encoding)
    try:
        expanded = modality.expand(item)
    except ReadError, OSError:
        expanded = [item]  # Reading it fails too, which reports the reason.
    for each in expanded:
        group, split = get_group_and_split(each.columns) if each.columns else (None, None)
        group, split = each.group or group, split or each.split
        is_unchanged = (group, split) == (each.group, each.split)
        yield each if is_unchanged else replace(each, group=group, split=split)


def apply_name_pattern(items: list[Item]) -> list[Item]:
    """Add the fields of `name_pattern`, if it is set, to the columns of the items on disk.

    A field replaces a column of the same name. Files whose names do not match in exactly one way
    get no fields, and are counted in one warning.

    Raises:
        CPCError: If that applies to every file.
    """
    if not (name_pattern := get_data_options().get("name_pattern")):
        return items
    pattern = NamePattern(name_pattern)
    parses = {}
    for path in dict.fromkeys(item.path for item in items if item.on_disk):
        without_suffix = strip_compression_suffix(path).with_suffix("")
        parses[path] = pattern.parse_path(without_suffix) or pattern.parse_path(path)
    if unparsed := [path for path in parses if len(parses[path]) != 1]:
        message = (
            f"`{name_pattern=}` does not parse {len(unparsed):,} of the "
            f"{format_count(len(parses), 'file name')}, such as {unparsed[0]}"
        )
        if alternatives := parses[unparsed[0]]:
            message += ", which could be {} or {}".format(*alternatives)
            message += ": add a field, use * for the rest, or mark digits as {name:d}"
        if len(unparsed) == len(parses):
            raise CPCError(message)
        logger.warning("%s. Such files get no columns from it.", message)
    field_names = {name.casefold() for name in pattern.field_names}

    def add_fields(item: Item, fields: dict[str, str]) -> Item:
        columns = {k: v for k, v in item.columns.items() if k.casefold() not in field_names}
        group, split = get_group_and_split(fields)
        columns |= fields
        return replace(item, group=group or item.group, split=split or item.split, columns=columns)

    return [
        add_fields(i, *parses[i.path]) if len(parses.get(i.path, ())) == 1 else i for i in items
    ]


def get_group_and_split(columns: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Return the group and the split in a row's cells. Column names may have any letter case."""
    group_columns, split_column = _find_group_and_split_columns(tuple(columns))
    group = next(filter(None, map(columns.get, group_columns)), None)
    split = split_column and parse_split_cell(split_column, columns[split_column])
    return group and normalize_nfc(group), split


@lru_cache(maxsize=64)
def _find_group_and_split_columns(names: tuple[str, ...]) -> tuple[list[str], str | None]:
    header = {name.casefold(): name for name in names}
    split_column = next((header[name] for name in SPLIT_COLUMNS if name in header), None)
    return [header[name] for name in GROUP_COLUMNS if name in header], split_column


def read_manifest(
    table: Table, keys: Sequence[str], directory: Path, default_split: str | None
) -> list[Item]:
    """Return an item for each row of a manifest.

    Args:
        table: The manifest.
        keys: Casefolded column names. The first that the table has holds the file paths.
        directory: The absolute directory from which relative paths start.
        default_split: The split of rows whose cells and directories do not hold them out.

    Raises:
        CPCError: If a row is invalid. The message names the line.
    """
    relative_paths: dict[Path, PurePath] = {}

    @cache
    def resolve_cell(cell: str) -> tuple[Path, str] | None:
        written = PurePath(cell.replace("\\", "/"))
        if written.name in ("", "..") or "\0" in cell:
            return None
        path = Path(os.path.normpath(directory / written))
        if not cell.isascii():  # macOS composes accents differently from other systems.
            forms = normalize("NFC", str(written)), normalize("NFD", str(written))
            candidates = [path, *(Path(os.path.normpath(directory / form)) for form in forms)]
            path = next(filter(os.path.exists, candidates), path)
        if ".." not in cell and not written.anchor and cell.isascii():
            relative_paths[path] = written
            return path, make_item_id(written)
        # Directories that also contain the manifest say nothing about the split.
        depth = len(get_common_prefix([directory.parts, path.parts[:-1]]))
        relative = relative_paths[path] = PurePath(*path.parts[depth:])
        return path, make_item_id(
            relative if depth == len(directory.parts) else PurePath(path.name)
        )

    rows = []
    for row in table:
        if not (file := resolve_cell(row.get(*keys))):
            raise row.make_error("the path names no file")
        start, end = row.get_seconds("start") or 0.0, row.get_seconds("end")
        if end is not None and end <= start:
            raise row.make_error(f"the end, {end:g} s, is not after the start, {start:g} s")
        item_id = row.get("id") or file[1] + (f"_{round(start * 1000)}ms" if start or end else "")
        rows.append((item_id, file[0], start, end, row.cells))
    splits = {
        path: max(info.split, default_split, key=get_split_precedence)
        for path, info in zip(relative_paths, parse_paths([*relative_paths.values()]), strict=True)
    }
    items = []
    for item_id, path, start, end, cells in rows:
        group, split = get_group_and_split(cells)
        items.append(Item(item_id, path, start, end, split or splits[path], group, columns=cells))
    return items
