"""Manifests of pairs: selection of the two columns, their modalities, and their items."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath

from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import GROUP_COLUMNS, Data
from cpc.data.corpus.locations import resolve_root
from cpc.data.corpus.splits import get_split_precedence
from cpc.errors import CPCError
from cpc.modality.base import Modality, is_accepted_file
from cpc.modality.items import Item
from cpc.registry import get_component_class, get_registry
from cpc.utils.data_options import get_data_options, use_data_options
from cpc.utils.logging import logger
from cpc.utils.tables import TABLE_SUFFIXES, Table, has_column
from cpc.utils.text_files import get_format_suffix

_METADATA_COLUMNS = "id", "split", "start", "end"
_FILE_COLUMNS = "path", "file", "image", "audio"
_TEXT_COLUMNS = "caption", "text", "transcript", "sentence"
_SAMPLE_ROW_COUNT = 200


def open_pair_manifest(data: Data, columns: Sequence[str] = ()) -> Table:
    """Open the manifest `data`, or the `manifest.csv` in that directory."""
    path = Path(data) if isinstance(data, str | PurePath) else None
    path = path / "manifest.csv" if path and path.is_dir() else path
    if path is None or not path.is_file() or get_format_suffix(path) not in TABLE_SUFFIXES:
        raise CPCError(f"pairs are listed in a CSV manifest, and {path or 'the data'} is not one")
    return Table(path.absolute(), [name.casefold() for name in columns], prose=True)


def select_pair_columns(table: Table, columns: Sequence[str]) -> tuple[str, str]:
    """Return the two paired columns as the header spells them. Infer them if `columns` is empty."""
    header = table.column_by_casefolded_name
    available = ", ".join(header.values())
    path_column = (get_data_options().get("path_column") or "").casefold()
    if path_column and columns and path_column not in map(str.casefold, columns):
        columns = [name if name.casefold() in header else path_column for name in columns]
    if missing := [
        name for name in [*columns, path_column] if name and name.casefold() not in header
    ]:
        raise CPCError(f"{table.path} has no column {missing[0]}, only {available}")
    names = [name.casefold() for name in columns]
    if not columns:
        names = [name for name in header if name not in _METADATA_COLUMNS]
        if len(names) > 2:
            names = [name for name in names if name not in GROUP_COLUMNS]
        if len(names) > 2:
            file_columns = [path_column] if path_column else _FILE_COLUMNS
            names = [name for name in names if name in (*file_columns, *_TEXT_COLUMNS)]
    if len(names) != 2 or names[0] == names[1]:
        raise CPCError(f"`columns` must name the two columns to pair: {table.path} has {available}")
    return header[names[0]], header[names[1]]


def infer_column_modality(table: Table, column: str, modality: str | None) -> dict[str, object]:
    """Return the input settings, with the modality's name, for a column of paths or of text.

    Args:
        table: The manifest.
        column: The column, as the header spells it.
        modality: The modality that the user selected. If None, all are considered.

    Raises:
        CPCError: If no modality, or more than one, can read the column.
    """
    cells = [cell for row in islice(table, _SAMPLE_ROW_COUNT) if (cell := row.cells[column])]
    root = resolve_root(table.path) or table.path.parent
    classes: dict[str, type[Modality]] = {}
    for name in [modality] if modality else get_registry().list_names("modality"):
        try:
            classes[name] = get_component_class("modality", name)
        except CPCError as error:
            if modality:
                raise
            logger.warning("%s", error)
    candidates: dict[str, dict[str, object]] = {
        name: {"column": column}
        for name, cls in classes.items()
        if 2 * sum(is_accepted_file(cls, root / cell) for cell in cells) > len(cells)
    }
    if not candidates:
        # File names would otherwise be learned from as if they were captions.
        files = [cell for cell in cells if len(cell) < 200 and (root / cell).is_file()]
        if 2 * len(files) > len(cells):
            raise CPCError(f"no modality reads the files in the column {column}: see {files[0]}")
        candidates = {name: s for name, cls in classes.items() if (s := cls.for_cells(column))}
    if len(candidates) != 1:
        problem = f"could be {' or '.join(candidates)}" if candidates else "names no readable files"
        raise CPCError(f"the column {column} {problem}: set `{column}.input.name`")
    name, settings = candidates.popitem()
    return {"name": name, **settings}


def sort_pair_columns(table: Table, inputs: Mapping[str, Mapping[str, object]]) -> list[str]:
    """Order the columns of `inputs`, which maps each to its input settings.

    Files come before text, so that all captions of an image are held out together. Of two text
    columns, the one with fewer distinct cells comes second, because it names the classes.
    """

    def get_sort_key(column: str) -> tuple[bool, int]:
        distinct_count = len({row.cells[column] for row in table})
        return (False, distinct_count) if "column" in inputs[column] else (True, -distinct_count)

    return sorted(inputs, key=get_sort_key)


def read_pair_items(path: Path, modalities: Sequence[Modality]) -> tuple[list[Item], list[Item]]:
    """Return the items of each column in row order. Both items of a pair get the same split."""
    file_modalities = [modality for modality in modalities if not modality.holds_data(path)]
    # Of two columns of files, `path_column` replaces the one that the table lacks.
    replaced = [
        m for m in file_modalities if not (file_modalities[1:] and has_column(path, m.column))
    ]

    def find_items(modality: Modality) -> list[Item]:
        path_column = None if modality in replaced else ""
        name_pattern = None if modality in file_modalities[:1] else ""
        with use_data_options(path_column=path_column, name_pattern=name_pattern):
            return find_corpus(path, modality).items

    first, second = map(find_items, modalities)
    if len(first) != len(second):
        raise CPCError(
            f"{path} gives {len(first):,} items in one column and {len(second):,} in the "
            "other: each cell must hold or name one item"
        )
    for index, pair in enumerate(zip(first, second, strict=True)):
        if pair[0].split != pair[1].split:
            split = max(pair[0].split, pair[1].split, key=get_split_precedence)
            first[index], second[index] = (replace(item, split=split) for item in pair)
    return first, second


def get_content_key(item: Item, hash_contents: Callable[[], str]) -> Hashable:
    """Return a key that is equal for copies of a file, and for text that differs only in case.

    `hash_contents` returns the hash of the item's file, and is called only if it is needed.
    """
    if item.text:
        return " ".join(item.text.casefold().split())
    return hash_contents(), item.recording_index, item.start, item.end
