"""Expansion of a table or a JSON Lines file into one item per row, which holds its text."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cpc.kit import CPCError, InMemory, Item, ReadError, Table, Text, get_format_suffix, read_text

DEFAULT_COLUMN = "text"
_JSON_LINES_SUFFIXES = frozenset({".jsonl", ".ndjson"})
RECORD_SUFFIXES = _JSON_LINES_SUFFIXES | {".csv", ".tsv", ".xlsx"}


def read_records(file: Item, column: str) -> list[Item]:
    """Return an item for each row of `file`, with the text in `column` or else in `text`.

    Raises:
        ReadError: If the file is malformed, or no row has text.
    """
    keys = [*dict.fromkeys([column.casefold(), DEFAULT_COLUMN])]
    is_json = get_format_suffix(file.path) in _JSON_LINES_SUFFIXES
    items = []
    for index, cells in enumerate((_read_json_lines if is_json else _read_rows)(file.path, keys)):
        folded = {name.casefold(): cell for name, cell in cells.items()}
        memory = InMemory(Text(next((folded[key] for key in keys if key in folded), "")))
        name = folded.get("id") or f"{file.id}/{index + 1}"
        columns = {
            n: cell for n, cell in file.columns.items() if n.casefold() not in folded
        } | cells
        items.append(replace(file, id=name, recording_index=index, columns=columns, memory=memory))
    if not any(item.text for item in items):
        raise ReadError(f"it has no row with any {' or '.join(keys)}")
    return items


def _read_rows(path: Path, keys: list[str]) -> Iterator[dict[str, str]]:
    try:
        yield from (row.cells for row in Table(path, keys, prose=True))
    except CPCError as error:
        raise ReadError(str(error).removeprefix(str(path)).lstrip(", ")) from error


def _read_json_lines(path: Path, keys: list[str]) -> Iterator[dict[str, str]]:
    for line_number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ReadError(f"line {line_number} is not JSON") from error
        if not isinstance(record, dict | str):
            raise ReadError(f"line {line_number} is neither an object nor a string")
        cells = record if isinstance(record, dict) else {keys[0]: record}
        yield {name: _format_cell(value) for name, value in cells.items()}


def _format_cell(value: object) -> str:
    """Convert a JSON value to text. A list of strings is a document's sentences."""
    if isinstance(value, list) and all(isinstance(element, str) for element in value):
        return "\n\n".join(value)
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value)
