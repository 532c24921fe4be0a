"""Reading of delimited tables as spreadsheets save them, and writing of CSV files."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from cpc.errors import CPCError, ReadError
from cpc.utils.files import atomic_write
from cpc.utils.text_files import read_head, read_text

type NumberedRows = list[tuple[int, list[str]]]
"""The line number and the cells of each row."""

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
SCORE_COLUMNS = "id", "time", "timestamp", "score", "anomaly"
INTERVAL_COLUMNS = "id", "start", "end", "start_timestamp", "end_timestamp", "peak", "cause"
PREDICTION_COLUMNS = "id", "source", "label", "probability", "start", "end"
MATCH_COLUMNS = "query", "rank", "similarity", "id", "source", "text"
ROW_SCORE_COLUMNS = *SCORE_COLUMNS, "cause", "channel", "row"
CHANNEL_INTERVAL_COLUMNS = *INTERVAL_COLUMNS, "channels"
_OUTPUT_HEADERS = (
    *(SCORE_COLUMNS, ROW_SCORE_COLUMNS, INTERVAL_COLUMNS, CHANNEL_INTERVAL_COLUMNS),
    *(PREDICTION_COLUMNS, MATCH_COLUMNS),
)
"""The headers of the tables that commands write. Such a table may lie among the data."""
_DELIMITERS = "\t;|,"
_MAX_HEADER_ROW = 20
_HEAD_CHARACTERS = 1 << 20
_MARKDOWN_FENCES = "```", "```csv", "```tsv"
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_CLOCK_TIME = re.compile(r"(?:(\d{1,5}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]\d(?:\.\d+)?)")


def parse_first_rows(text: str, delimiter: str, row_count: int = 200) -> NumberedRows:
    """Parse up to `row_count` non-empty rows of `text`, and stop at the first malformed one."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows: NumberedRows = []
    with suppress(csv.Error):
        while len(rows) < row_count and (row := next(reader, None)) is not None:
            if "".join(row).strip(_DELIMITERS + " "):
                rows.append((reader.line_num, [cell.strip() for cell in row]))
    return rows


def get_modal_column_count(rows: NumberedRows) -> int:
    """Return the most common cell count in the second half of `rows`, which is below any title."""
    counts = Counter(len(cells) for _, cells in rows[len(rows) // 2 :])
    return max(counts, key=counts.__getitem__, default=0)


def detect_delimiter(text: str, is_header: Callable[[list[str]], bool] | None = None) -> str:
    """Detect whether tabs, semicolons, bars or commas separate the cells of a table.

    Args:
        text: The first lines of the table.
        is_header: Recognizes the header from its cells. The delimiter that gives the earliest,
            and then the longest, header wins, because prose below it may contain any delimiter.
            Without a header, the first delimiter that splits most rows wins.
    """
    headers = [
        (line_number, -len(cells), delimiter)
        for delimiter in (reversed(_DELIMITERS) if is_header else "")
        for line_number, cells in parse_first_rows(text, delimiter, _MAX_HEADER_ROW)
        if is_header and is_header(cells)
    ]
    if headers:
        return min(headers, key=lambda header: header[:2])[2]
    splitting = (d for d in _DELIMITERS if get_modal_column_count(parse_first_rows(text, d)) > 1)
    return next(splitting, ",")


def has_column(path: Path, *names: str) -> bool:
    """Return whether a cell in the first rows of a table is one of `names`, in any letter case."""
    cell = rf'(^|[{_DELIMITERS}])[ "]*({"|".join(map(re.escape, names))})[ "]*($|[{_DELIMITERS}])'
    return any(re.search(cell, line, re.IGNORECASE) for line in _read_first_lines(path))


def is_output_table(path: Path) -> bool:
    """Return whether `path` has the header of a table that a `cpc` command writes."""
    return any(tuple(line.split(",")) in _OUTPUT_HEADERS for line in _read_first_lines(path)[:1])


def _read_first_lines(path: Path) -> list[str]:
    """Tolerate any encoding, so that a manifest is recognized and its encoding is then reported."""
    try:
        return read_head(path, 1 << 12, errors="replace").splitlines()[: 2 * _MAX_HEADER_ROW]
    except ReadError, OSError:
        return []


@dataclass(slots=True)
class Row:
    """One row of a `Table`."""

    cells: dict[str, str]
    """The stripped cells, by column name as the header spells it."""
    table: Table
    line: int

    def get(self, *names: str) -> str:
        """Return the cell of the first existing column among the casefolded `names`, or `""`."""
        for name in names:
            if name in self.table.column_by_casefolded_name:
                return self.cells[self.table.column_by_casefolded_name[name]]
        return ""

    def get_seconds(self, *names: str) -> float | None:
        """Parse the cell that `get` returns as seconds or `h:mm:ss`. An empty cell gives None."""
        text = self.get(*names)
        if not text:
            return None
        if "," in text and self.table.delimiter != ";" and _THOUSANDS.fullmatch(text):
            message = f"the comma in {text!r} could mark decimals or thousands: use a point"
            raise self.make_error(message)
        decimal = text.replace(",", ".")
        if _DECIMAL.fullmatch(decimal) and 0 <= float(decimal) < 1e9:
            return float(decimal)
        if match := _CLOCK_TIME.fullmatch(decimal):
            hours, minutes, seconds = match.groups("0")
            return round(3600 * int(hours) + 60 * int(minutes) + float(seconds), 9)
        raise self.make_error(f"{names[0]} is {text!r}, not a time in seconds or as h:mm:ss")

    def make_error(self, message: str) -> CPCError:
        """Return an error whose message starts with the row's file and line number."""
        return CPCError(f"{self.table.path}, line {self.line}: {message}")


class Table:
    """A table with a header, in any form that `read_text` reads. Iterating yields its `Row`s.

    Args:
        path: The file.
        key: Casefolded column names. The header is the first row that contains one of them or,
            if `key` is empty, the first row with two non-empty cells.
        quoted: Whether quotation marks enclose cells. Otherwise they are ordinary characters.
        prose: Whether cells hold prose, in which case a single column is not split at commas.

    Raises:
        CPCError: If there is no header, or it names a column twice.
    """

    def __init__(
        self, path: Path, key: Collection[str], *, quoted: bool = True, prose: bool = False
    ) -> None:
        def is_header(cells: list[str]) -> bool:
            if not key:  # A title fills only one cell.
                return sum(map(bool, cells)) > 1
            return any(cell.casefold() in key for cell in cells)

        self.path = path
        self._quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        text = read_text(path)
        self._utf8 = text.encode()
        self.delimiter = detect_delimiter(head := text[:_HEAD_CHARACTERS], is_header)
        rows = parse_first_rows(head, self.delimiter, _MAX_HEADER_ROW)
        self._header_line, self._header = next((r for r in rows if is_header(r[1])), (0, []))
        if not self._header:
            expected = f"a column named {' or '.join(key)}" if key else "two columns or more"
            raise CPCError(f"{path} needs a header with {expected}")
        if prose and len(self._header) == 1:
            self.delimiter = "\t"
        names = [name for name in self._header if name]
        self.column_by_casefolded_name = {name.casefold(): name for name in names}
        if len(self.column_by_casefolded_name) < len(names):
            raise CPCError(f"{path} names a column twice: {', '.join(names)}")

    def __iter__(self) -> Iterator[Row]:
        header = self._header
        lines = io.TextIOWrapper(io.BytesIO(self._utf8), "utf-8")
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=self._quoting,
            skipinitialspace=True,
            strict=True,
        )
        try:
            for raw_cells in reader:
                # Cells such as a speaker's name repeat, and a table may have millions of rows.
                cells = [sys.intern(cell.strip()) for cell in raw_cells]
                is_data = any(cells) and cells[0] not in _MARKDOWN_FENCES and cells != header
                if reader.line_num <= self._header_line or not is_data:
                    continue
                padded = cells + [""] * (len(header) - len(cells))
                row = Row(dict(zip(header, padded, strict=False)), self, reader.line_num)
                row.cells.pop("", None)
                if any(cells[len(header) :]):
                    raise row.make_error(f"{len(cells)} cells under a header of {len(header)}")
                yield row
        except csv.Error as error:
            raise CPCError(f"{self.path}, line {reader.line_num}: {error}") from error


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, as `print_table` formats it."""
    with atomic_write(path) as file:
        print_table(file, header, rows)


def print_table(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV to an open file, with `escape_csv_formula` applied to every cell."""
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(map(escape_csv_formula, header))
    writer.writerows(map(escape_csv_formula, row) for row in rows)
    text.detach()


def escape_csv_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not _DECIMAL.fullmatch(str(cell)) else cell
