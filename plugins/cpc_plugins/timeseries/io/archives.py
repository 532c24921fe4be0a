"""Parsers for the UCR and UEA archive formats, which store one labeled series per line."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from cpc.kit import ReadError, read_text

from ..clocks import build_clock
from ..series import FloatArray, Series
from .delimited import Dialect, infer_column_type
from .tables import strip_padding
from .timestamps import parse_timestamps

_TIMESTAMPED_VALUE = re.compile(r"\(([^()]*),([^(),]*)\)")
_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(.*)""", re.IGNORECASE)
_TARGET_NAME = re.compile(r".*(target|class|label|response|output).*", re.IGNORECASE)
type _NumberedLines = list[tuple[int, str]]
type _Attributes = list[tuple[str, str]]
"""The name and the type declaration of each attribute of an ARFF file."""


def read_ts(path: Path) -> list[Series]:
    """Read an sktime `.ts` file, with or without timestamps."""
    header, lines = _split_sections(path, "#%")
    tags = {words[0]: words[1] for line in header if len(words := line.lower().split()) > 1}
    has_label = "true" in (tags.get("@classlabel"), tags.get("@targetlabel"))

    def parse_line(name: str, line: str) -> Series:
        line, label = line.rsplit(":", 1) if has_label else (line, "")
        labels = {"label": label.strip()} if has_label else {}
        if tags.get("@timestamps") != "true":
            return Series.from_array(name, _parse_channels(line.split(":")), labels=labels)
        channels = [_TIMESTAMPED_VALUE.findall(text) for text in re.split(r"(?<=\))\s*:", line)]
        (cells,) = {tuple(timestamp for timestamp, _ in pairs) for pairs in channels}
        column = pa.chunked_array([infer_column_type(pa.array(cells))])
        times = parse_timestamps(column, "of times", None)
        order = times.argsort(kind="stable")
        values = _parse_channels(",".join(value for _, value in pairs) for pairs in channels)
        times, origin = build_clock(times[order], [])
        return Series.from_array(name, values[:, order], times=times, origin=origin, labels=labels)

    return _parse_lines(lines, parse_line)


def read_arff(path: Path) -> list[Series]:
    """Read a Weka `.arff` file. Attributes before and after the samples are labels."""
    header, lines = _split_sections(path, "%")
    leading, trailing = _find_label_attributes(header)
    attributes = leading + trailing

    def parse_line(name: str, line: str) -> Series:
        *first_cells, line = line.split(",", len(leading))
        line, *last_cells = line.rsplit(",", len(trailing))
        labels = {}
        for (key, kind), cell in zip(attributes, first_cells + last_cells, strict=True):
            labels[key] = label = cell.strip("'\" ")
            classes = [word.strip("'\" ") for word in re.findall(r"[{,]([^{},]*)(?=[,}])", kind)]
            if classes and label not in [*classes, "?"]:
                raise ValueError(f"{label} is not a declared class")
        if labels and "label" not in labels:
            labels["label"] = labels.pop(next(filter(_TARGET_NAME.match, reversed(labels)), key))
        values = strip_padding(_parse_channels(line.strip("'\" ").split("\\n")))
        return Series.from_array(name, values, labels=labels)

    return _parse_lines(lines, parse_line)


def _find_label_attributes(header: list[str]) -> tuple[_Attributes, _Attributes]:
    """Return the attributes before and after the samples.

    The samples are a relational attribute, or else the numeric attributes whose names differ only
    in their digits. If there are neither, they are all numeric attributes not named as a target.
    """
    attributes: _Attributes = []
    for line in header:
        if line.lower().startswith("@end"):  # Collapse a relational attribute and its members.
            kinds = [kind.lower() for _, kind in attributes]
            start = kinds.index("relational") if "relational" in kinds else 0
            attributes[start:] = [("", "relational")]
        elif match := _ATTRIBUTE.match(line):
            attributes.append((match[1].strip("'\""), match[2]))
    stems = {
        index: re.sub(r"[-\d.]+", "", name)
        for index, (name, kind) in enumerate(attributes)
        if re.match("(?i)numeric|real|integer", kind) and not _TARGET_NAME.match(name)
    }
    stem, count = max(Counter(stems.values()).items(), key=lambda pair: pair[1], default=("", 0))
    samples = [index for index, (_, kind) in enumerate(attributes) if kind == "relational"]
    samples = samples or [n for n in stems if stems[n] == stem or count <= len(stems) / 2]
    return (attributes[: samples[0]], attributes[samples[-1] + 1 :]) if samples else ([], [])


def read_ucr_table(path: Path, dialect: Dialect) -> list[Series]:
    """Read a headerless UCR table, in which each row is a label followed by the values."""

    def parse_line(name: str, line: str) -> Series:
        label, *cells = (cell.strip().replace(",", ".") for cell in line.split(dialect.delimiter))
        values = strip_padding(_parse_channels([",".join(cell or "?" for cell in cells)]))
        return Series.from_array(name, values, labels={"label": label})

    lines = list(enumerate(read_text(path).splitlines(), 1))[dialect.skip_rows :]
    lines = [(line_number, line) for line_number, line in lines if line.strip(",;|\t ")]
    lengths = [line.count(dialect.delimiter) for _, line in lines]
    if len(lengths) > 2 and len({*lengths[:-1]}) == 1 and lengths[-1] < lengths[0]:
        raise ReadError(f"line {lines[-1][0]} is truncated: all other lines are longer")
    return _parse_lines(lines, parse_line)


def _split_sections(path: Path, comment_prefixes: str) -> tuple[list[str], _NumberedLines]:
    """Return the header lines above `@data`, and the numbered data lines below it."""
    stripped = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    lines = [(n, line) for n, line in stripped if line and line[0] not in comment_prefixes]
    index = next((n for n, (_, line) in enumerate(lines) if line.lower() == "@data"), None)
    if index is None:
        raise ReadError("the file has no @data line")
    return [line for _, line in lines[:index]], lines[index + 1 :]


def _parse_lines(lines: _NumberedLines, parse_line: Callable[[str, str], Series]) -> list[Series]:
    series: list[Series] = []
    for line_number, line in lines:
        try:
            series.append(parse_line(str(len(series)), line))
        except ValueError as error:
            raise ReadError(f"line {line_number} is malformed ({error!s:.100})") from error
    if not series:
        raise ReadError("the file holds no series")
    return series


def _parse_channels(channels: Iterable[str]) -> FloatArray:
    """Parse comma-separated values into `(channels, time)`, padding short channels with NaN."""
    rows = [np.array(text.replace("?", "nan").split(","), np.float64) for text in channels]
    values = np.full((len(rows), max(map(len, rows))), np.nan)
    for padded, row in zip(values, rows, strict=True):
        padded[: len(row)] = row
    return values
