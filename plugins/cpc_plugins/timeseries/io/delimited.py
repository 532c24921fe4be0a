"""Dialect detection and batched parsing of delimited text into typed Arrow columns."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cpc.kit import ReadError, detect_delimiter, get_modal_column_count, parse_first_rows

from .roles import TableLayout, infer_role_from_name

MISSING_TOKENS = ("", "-", "?", "#n/a", "n/a", "na", "nan", "none", "null")
NUMBER_PATTERN = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
HEAD_BYTES = 1 << 20
_BATCH_BYTES = 1 << 22
_BATCHES_PER_CONCAT = 16
_THOUSANDS_SEPARATOR = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPACED_THOUSANDS = rf"^-?\d{{1,3}}({_THOUSANDS_SEPARATOR}\d{{3}})+([.,]\d+)?$"
_CURRENCY_OR_PERCENT = r"^([-+]?)[$€£¥₹] ?|[ \x{a0}]?[$€£¥₹%]$"
_GROUPED = r"[-+]?[1-9]\d{0,2}((,\d{2,3})*,\d{3}(\.\d+)?|(\.\d{3})+(,\d+)?)"
_DATA_CELL = re.compile(rf"{NUMBER_PATTERN}|{_GROUPED}|\d+[-/.:]\d+[-/.:]\d.*|nan", re.IGNORECASE)
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_DECIMAL_POINT = (
    r"^[-+]?(\d*\.(\d\d?|\d{4,})|(0?|\d{4,})\.\d{3}|\d*\.\d+[eE][-+]?\d+"
    r"|\d{1,3}(,\d{2,3})*(,\d{3}\.\d+|,\d{2,3},\d{3}))$"
)
_DECIMAL_COMMA = (
    r"^[-+]?(\d*,(\d\d?|\d{4,})|(0?|\d{4,}),\d{3}|\d*,\d+[eE][-+]?\d+"
    r"|\d{1,3}(\.\d{3})+(,\d+|\.\d{3}))$"
)
"""Numbers that are valid only with this decimal separator."""
type _NumberedRows = list[tuple[int, list[str]]]
"""The line number and the cells of each row."""


@dataclass(frozen=True)
class Dialect:
    """The format of a delimited file. `skip_rows` counts the lines above the first data row."""

    delimiter: str
    column_count: int
    header: list[str] | None
    skip_rows: int
    decimal: str | None
    """The decimal separator, if the settings or the first rows determine it."""
    ambiguous_number: str | None = None
    """A cell such as 100.150, if no cell in the first rows shows what its point means."""


def detect_dialect(text: str, layout: TableLayout) -> Dialect:
    """Detect what `layout` does not set from `text`, the first lines of a file."""
    if re.search(r"^@data\s*$", text, re.IGNORECASE | re.MULTILINE):
        raise ReadError("it has an @data line, so its name must end in .ts or .arff")
    delimiter = "\t" if layout.delimiter == "tab" else layout.delimiter or detect_delimiter(text)
    rows = parse_first_rows(text, delimiter, 200 + (layout.header_row or 0))
    rows = [row for row in rows if row[0] >= (layout.header_row or 0)]
    if not rows:
        raise ReadError("the file has no rows, or a line of over 1 MiB")
    column_count = get_modal_column_count(rows)
    numeric_columns = _find_numeric_columns(rows, column_count)
    data_rows = [index for index in range(len(rows)) if _is_data_row(rows, index, column_count)]
    if layout.header_row:
        data_rows = [index for index in data_rows if index > 0]
    if not data_rows:
        raise ReadError(f"no row holds numbers with `input.delimiter={delimiter!r}`")
    first = data_rows[0]
    is_below_one_name = first and len(rows[first - 1][1]) == 1
    if not layout.delimiter and delimiter == "," and column_count == 2 and is_below_one_name:
        # One name above "1,5" is a single column with decimal commas.
        return detect_dialect(text, layout.model_copy(update={"delimiter": ";"}))
    # A title may contain a date or a number, but it has words in the numeric columns.
    body_start = next((n for n in data_rows if not _has_words(rows[n][1], numeric_columns)), first)
    ends_empty = not any(cells[-1] for _, cells in rows[body_start:] if len(cells) == column_count)
    headers = {}
    for index, (_, cells) in enumerate(rows[:body_start]):
        # A title has fewer cells than the header. The header itself may lack one: some loggers end
        # each data row with a delimiter, and R leaves the first column unnamed.
        if index not in data_rows and 0 <= column_count - len(cells) <= 1:
            padding = [""] * (column_count - len(cells))
            headers[index] = cells + padding if ends_empty else padding + cells
    header = None
    if layout.header_row and 0 not in headers:
        raise ReadError(f"`input.header_row={layout.header_row}` must have {column_count} names")
    if headers:
        candidates = reversed(headers) if column_count == 1 else headers
        row = 0 if layout.header_row else max(candidates, key=lambda n: _score_header(headers[n]))
        header = headers[row]
        first = next(index for index in data_rows if index > row)
    decimal = {"point": ".", "comma": ",", None: None}[layout.decimal]
    ambiguous = None
    if not decimal and (delimiter != "," or '"' in text):  # Otherwise no cell has a comma.
        body = pa.array([cell for _, row in rows[first:] for cell in row][:20_000])
        decimal = _detect_decimal(body)
        if not decimal and delimiter != ",":
            ambiguous = next(map(str, _filter_cells(body, _AMBIGUOUS)), None)
    return Dialect(delimiter, column_count, header, rows[first][0] - 1, decimal, ambiguous)


def read_delimited(stream: IO[bytes], dialect: Dialect) -> pa.Table:
    """Parse UTF-8 into numeric, timestamp and string columns, one batch of text at a time."""
    names = [str(index) for index in range(dialect.column_count)]
    read_options = pyarrow.csv.ReadOptions(
        skip_rows=dialect.skip_rows, column_names=names, block_size=_BATCH_BYTES
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter,
        invalid_row_handler=lambda row: "error" if row.text.strip(",;|\t ") else "skip",
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=len(names) > 1,  # pandas writes a lone NaN as "".
    )
    columns: list[list[pa.Array]] = [[] for _ in names]
    try:
        for batch in pyarrow.csv.open_csv(stream, read_options, parse_options, convert_options):
            for chunks, cells in zip(columns, _drop_empty_rows(batch).columns, strict=True):
                _append_chunk(chunks, infer_column_type(cells, dialect.delimiter, dialect.decimal))
    except pa.ArrowInvalid as error:
        if "invalid UTF8" in str(error):
            raise UnicodeError from error
        raise ReadError(f"the file is truncated or corrupt ({error!s:.200})") from error
    return pa.table(list(map(_concat_chunks, columns)), dialect.header or names)


def infer_column_type(cells: pa.Array, delimiter: str = ",", decimal: str | None = None) -> Any:
    """Cast strings to numbers or ISO timestamps if all of them parse, or else trim them.

    Args:
        cells: One batch of a column.
        delimiter: The file's delimiter. Tables with decimal commas usually have semicolons.
        decimal: The table's decimal separator, if known.
    """
    if decimal == "." or (delimiter == "," and not decimal) or not _contains_point(cells):
        with suppress(pa.ArrowInvalid):
            values = _cast_cells(cells, pa.float64())
            with suppress(pa.ArrowInvalid):  # Long ids would collide as floats.
                if (pc.max(values).as_py() or 0) >= 2**53:
                    return cells.cast(pa.int64())
            return values
    with suppress(pa.ArrowInvalid):
        return _cast_cells(cells, pa.timestamp("us"))
    cells = pc.utf8_trim_whitespace(cells)
    lowercase = pc.utf8_lower(cells)
    masked = pc.if_else(pc.is_in(lowercase, pa.array(MISSING_TOKENS)), None, cells)
    text = pc.if_else(pc.equal(lowercase, "none"), cells, masked)  # "none" is a valid label.
    if masked.null_count < len(masked) or text.null_count == len(text):
        with suppress(pa.ArrowInvalid):
            return _cast_cells(_normalize_numbers(masked, delimiter, decimal), pa.float64())
        with suppress(pa.ArrowInvalid):
            return _cast_cells(masked, pa.timestamp("us"))
    return text


def _contains_point(cells: pa.Array) -> bool:
    """Search the array's data buffer, which is far faster than matching each cell."""
    return b"." in bytes(cells.buffers()[2] or b"")


def _cast_cells(cells: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Cast the first cells alone first, because Arrow scans all cells slowly after a failure."""
    cells[:8].cast(dtype)
    return cells.cast(dtype)


def _normalize_numbers(cells: pa.Array, delimiter: str, decimal: str | None) -> pa.Array:
    """Remove thousands separators, currency and percent signs, and normalize `,` and minus."""
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    if len(_filter_cells(cells.drop_null()[:8], _CURRENCY_OR_PERCENT)):
        cells = pc.replace_substring_regex(cells, _CURRENCY_OR_PERCENT, r"\1")
    cells = _remove_separators(cells, _SPACED_THOUSANDS, _THOUSANDS_SEPARATOR)
    decimal = _detect_decimal(cells[:1000] if decimal else cells) or decimal
    if not decimal and len(ambiguous := _filter_cells(cells, _AMBIGUOUS)):
        example = str(ambiguous[0])
        # Fixed-point output has no plain integers, and shortest output has no trailing zeros.
        has_integers = len(_filter_cells(cells, r"^-?\d{3}$").unique()) >= 3
        if has_integers and len(_filter_cells(ambiguous, "0$")):
            decimal = "." if "," in example else ","
        elif "," in example or delimiter == ";":
            raise ReadError(
                f"the separator in '{example}' could mark decimals or thousands: set "
                "`input.decimal` to point or comma"
            )
    if decimal == "." or (decimal and _contains_point(cells)):
        cells = _remove_separators(cells, f"^{_GROUPED}$", "," if decimal == "." else r"\.")
    return pc.replace_substring(cells, ",", ".")


def _detect_decimal(cells: pa.Array) -> str | None:
    """Return the decimal separator that some cells require, or None if there is none or both."""
    has_point, has_comma = (len(_filter_cells(cells, p)) for p in (_DECIMAL_POINT, _DECIMAL_COMMA))
    return None if bool(has_point) == bool(has_comma) else "." if has_point else ","


def _filter_cells(cells: pa.Array, pattern: str) -> pa.Array:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _remove_separators(cells: pa.Array, cell_pattern: str, separator_pattern: str) -> pa.Array:
    matches = pc.match_substring_regex(cells, cell_pattern)
    if not matches.true_count:
        return cells
    return pc.if_else(matches, pc.replace_substring_regex(cells, separator_pattern, ""), cells)


def _score_header(cells: list[str]) -> tuple[int, bool]:
    return sum(map(bool, cells)), "time" in map(infer_role_from_name, cells)


def _find_numeric_columns(rows: _NumberedRows, column_count: int) -> list[int]:
    body = [cells for _, cells in rows[len(rows) // 2 :] if len(cells) == column_count]
    return [n for n in range(column_count) if any(_DATA_CELL.fullmatch(row[n]) for row in body)]


def _has_words(cells: list[str], columns: list[int]) -> bool:
    selected = (cells[index] for index in columns)
    return not all(_DATA_CELL.fullmatch(c) or c.lower() in MISSING_TOKENS for c in selected)


def _is_data_row(rows: _NumberedRows, index: int, column_count: int) -> bool:
    """Return whether the row at `index` has numbers or dates, and is not a numeric header.

    A numeric header is 0, 1, 2, ... from pandas, or increasing integers above rows of decimals.
    """
    cells = rows[index][1]
    names = [cell for cell in cells if cell]
    if len(names) > 1 and all(map(str.isdecimal, names)):
        values = list(map(int, names))
        below = [cell.lstrip("-") for _, row in rows[index + 1 : index + 6] for cell in row]
        is_above_decimals = below and not any(map(str.isdecimal, below))
        if values == [*range(len(names))] or (values == sorted({*values}) and is_above_decimals):
            return False
    return len(cells) == column_count and any(map(_DATA_CELL.fullmatch, cells))


def _drop_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not all(column.null_count for column in batch.columns):
        return batch
    return batch.filter(pc.is_valid(pc.coalesce(*batch.columns)))


def _append_chunk(chunks: list[pa.Array], chunk: pa.Array) -> None:
    """Append `chunk`, and merge small chunks, which share pages and cannot be freed separately."""
    chunks.append(chunk)
    tail = chunks[-_BATCHES_PER_CONCAT:]
    is_uniform = all(entry.type == chunk.type and len(entry) < 2 * len(chunk) for entry in tail)
    if len(tail) == _BATCHES_PER_CONCAT and is_uniform:
        chunks[-_BATCHES_PER_CONCAT:] = [pa.concat_arrays(tail)]


def _concat_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """Join a column's chunks, as strings if their inferred types differ."""
    types = {chunk.type for chunk in chunks if chunk.null_count < len(chunk)} or {pa.float64()}
    dtype = types.pop() if len(types) == 1 else pa.string()
    arrays = [pa.nulls(len(c), dtype) if c.null_count == len(c) else c.cast(dtype) for c in chunks]
    return pa.chunked_array(arrays, dtype)
