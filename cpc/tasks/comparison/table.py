"""Result tables as data frames, and their text, CSV, Markdown and HTML forms.

The interval of the column `NAME` is in the columns `NAME low` and `NAME high`. CSV keeps the three
apart at full precision. The other forms round them and join them in one cell.
"""

import html
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from cpc.tasks.evaluation.confidence import Estimate
from cpc.utils.files import atomic_write
from cpc.utils.tables import write_table

type Rows = Mapping[str, Mapping[str, object]]
"""Cells by row name and then by column name."""

TABLE_SUFFIXES = ".csv", ".md", ".html"
RECIPE_TABLE_PATHS = Path("results.md"), Path("results.csv")
_BOUNDS = " low", " high"
_MAX_TEXT_CELL_LENGTH = 48
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
"""An underscore within a word is literal, so it is not escaped."""
_HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="{generator}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{generator}</title>
<style>
  body {{ font: 15px/1.5 system-ui, sans-serif; margin: 2rem; }}
  table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; }}
  th, td {{ text-align: left; padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid #ddd; }}
  td {{ white-space: nowrap; }}
</style>
"""


def build_table(rows: Rows, index_name: str) -> pd.DataFrame:
    """Return `rows` as a data frame, in which an `Estimate` fills three columns."""

    def iter_cells(row: Mapping[str, object]) -> Iterator[tuple[str, object]]:
        for name, cell in row.items():
            if isinstance(cell, Estimate):
                yield name, cell.value
                yield from zip([name + b for b in _BOUNDS], (cell.low, cell.high), strict=True)
            else:
                yield name, cell

    records = [dict(iter_cells(row)) for row in rows.values()]
    return pd.DataFrame(records, index=pd.Index([*rows], name=index_name))


def format_text(table: pd.DataFrame, max_width: int | None = None) -> str:
    """Align the columns. A table that is wider than `max_width` is transposed, if that helps."""
    cells = _format_cells(table)
    for row in cells[1:]:
        for index, cell in enumerate(row[1:], 1):
            if len(cell) > _MAX_TEXT_CELL_LENGTH:
                row[index] = "..." + cell[3 - _MAX_TEXT_CELL_LENGTH :]
    layouts = [_align_columns(cells), _align_columns([*map(list, zip(*cells, strict=True))])]
    widths = [max(map(len, lines)) for lines in layouts]
    should_transpose = max_width is not None and widths[0] > max(max_width, widths[1])
    return "\n".join(layouts[should_transpose])


def format_signature(suffix: str, generator: str) -> str:
    """Return the text by which a Markdown or HTML table of `generator` is recognized."""
    return f"<!-- {generator} -->" if suffix == ".md" else f'"generator" content="{generator}"'


def save_table(table: pd.DataFrame, path: Path, generator: str) -> None:
    """Write `table` atomically, in the format of the suffix of `path`, from `TABLE_SUFFIXES`."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        rows = table.astype(object).where(table.notna(), "").itertuples()
        write_table(path, [table.index.name or "", *table.columns], rows)
        return
    header, *body = _format_cells(table)
    if suffix == ".md":
        escaped = [[_MARKDOWN_SYNTAX.sub(r"\\\g<0>", c) for c in row] for row in [header, *body]]
        escaped.insert(1, ["---"] * len(header))
        lines = [
            format_signature(suffix, generator),
            "",
            *(f"| {' | '.join(r)} |" for r in escaped),
        ]
    else:
        page = pd.DataFrame(body, columns=header).to_html(index=False, border=0)
        lines = [_HTML_HEAD.format(generator=html.escape(generator)) + page, "</html>"]
    with atomic_write(path) as file:
        file.write("\n".join([*lines, ""]).encode(errors="backslashreplace"))


def _format_cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the header and the rows as single lines of text, starting with the index."""

    def format_column(name: str) -> list[str]:
        # Numbers in a column of objects are settings, whose differences rounding could hide.
        format_cell = _format_number if table[name].dtype.kind == "f" else str
        return ["" if pd.isna(cell) else format_cell(cell) for cell in table[name]]

    columns = {name: format_column(name) for name in table.columns}
    for name in table.columns:
        if all(f"{name}{bound}" in columns for bound in _BOUNDS):
            bounds = [columns.pop(f"{name}{bound}") for bound in _BOUNDS]
            cells = zip(columns[name], *bounds, strict=True)
            columns[name] = [f"{v} ({low} to {high})" if low else v for v, low, high in cells]
    rows = [[table.index.name or "", *columns], *zip(table.index, *columns.values(), strict=True)]
    return [[" ".join(str(cell).splitlines()) for cell in row] for row in rows]


def _format_number(value: float) -> str:
    """Round to four significant digits, but to no more than four decimals, without an exponent."""
    return f"{value:z.{max(0, 5 - len(f'{abs(value):.0f}') - (abs(value) >= 1))}f}"


def _align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
