"""The output files of `cpc.anomalies`: scores, intervals and a plot."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa
lazy from matplotlib.figure import Figure
lazy from pyarrow import csv

from cpc.tasks.anomaly.results import AnomalyInterval, AnomalyResult, AnomalyScores
from cpc.utils.files import atomic_write, validate_output_file
from cpc.utils.tables import (
    CHANNEL_INTERVAL_COLUMNS,
    INTERVAL_COLUMNS,
    ROW_SCORE_COLUMNS,
    SCORE_COLUMNS,
    escape_csv_formula,
    write_table,
)

_PLOT_SIGNATURE = "cpc anomalies"
_ROWS_PER_WRITE = 1 << 18
_MAX_PLOTTED_RECORDINGS = 8
_MAX_PLOTTED_POINTS = 4000


def get_sidecar_paths(path: Path) -> tuple[Path, Path]:
    """Return the paths of the interval table and the plot for the score table at `path`."""
    return path.with_name(f"{path.stem}.intervals.csv"), path.with_name(f"{path.stem}.plot.png")


def validate_output_paths(path: Path) -> None:
    """Raise `CPCError` if `write_result` would overwrite a file that it did not write."""
    signatures = ",".join(SCORE_COLUMNS), ",".join(INTERVAL_COLUMNS), _PLOT_SIGNATURE
    for output_path, signature in zip((path, *get_sidecar_paths(path)), signatures, strict=True):
        validate_output_file(output_path, signature.encode())


def write_result(result: AnomalyResult, path: Path) -> None:
    """Write the score table to `path`, and the interval table and the plot beside it."""
    intervals_path, plot_path = get_sidecar_paths(path)
    if result.rows is None:
        _write_scores(result.scores, result.threshold, path)
    else:
        _write_rows(result.rows, path)
    interval_rows = map(_format_interval_row, result.intervals)
    write_table(intervals_path, CHANNEL_INTERVAL_COLUMNS, interval_rows)
    _plot_scores(result.scores, result.threshold, plot_path)


def _write_rows(rows: pd.DataFrame, path: Path) -> None:
    table = rows.reset_index().astype({"anomaly": np.int8})
    for column in ("id", "channel"):
        table[column] = table[column].map(escape_csv_formula)
    with atomic_write(path) as file:
        table.to_csv(file, columns=ROW_SCORE_COLUMNS, index=False, errors="backslashreplace")


def _write_scores(item_scores: list[AnomalyScores], threshold: float, path: Path) -> None:
    """Write the scores with pyarrow, which is ten times as fast as the standard library."""
    options = csv.WriteOptions(include_header=False)
    with atomic_write(path) as file:
        file.write(",".join(SCORE_COLUMNS).encode() + b"\n")
        for scores in item_scores:
            item_id = str(escape_csv_formula(scores.item.id)).encode(errors="backslashreplace")
            for start in range(0, len(scores.times), _ROWS_PER_WRITE):
                rows = slice(start, start + _ROWS_PER_WRITE)
                times, values = scores.times[rows], scores.values[rows]
                timestamps = scores.item.to_timestamps(times)
                columns = [
                    pa.repeat(item_id.decode(), len(times)),
                    times.round(9),
                    pa.nulls(len(times), pa.float64()) if timestamps is None else timestamps,
                    values,
                    (values > threshold).astype(np.int8),
                ]
                csv.write_csv(pa.table(columns, SCORE_COLUMNS), file, options)


def _format_interval_row(interval: AnomalyInterval) -> list[object]:
    times = np.array([interval.start, interval.end])
    timestamps = interval.item.to_timestamps(times)
    cells: list[Any] = ["", ""] if timestamps is None else list(timestamps)
    cells += [round(interval.peak, 3), interval.cause, "; ".join(interval.channels)]
    return [interval.item.id, *times.round(9), *cells]


def _plot_scores(item_scores: list[AnomalyScores], threshold: float, path: Path) -> None:
    """Plot the recordings with the highest peaks, downsampled by max pooling."""
    recordings: dict[Hashable, list[AnomalyScores]] = defaultdict(list)
    for scores in item_scores:
        recordings[scores.item.recording_key].append(scores)
    ranked = sorted(recordings.values(), key=lambda group: -max(s.values.max() for s in group))
    plotted = ranked[:_MAX_PLOTTED_RECORDINGS]
    figure = Figure((11, 0.6 + 2.2 * len(plotted)), layout="constrained")
    for row, segments in enumerate(plotted, 1):
        axes = figure.add_subplot(len(plotted), 1, row)
        stride = sum(len(scores.times) for scores in segments) // _MAX_PLOTTED_POINTS + 1
        for scores in segments:
            values = np.maximum.reduceat(scores.values, np.arange(0, len(scores.times), stride))
            x = (scores.times if (timestamps := scores.timestamps) is None else timestamps)[
                ::stride
            ]
            axes.plot(x, values, color="tab:blue", linewidth=0.7)
            axes.plot(x[values > threshold], values[values > threshold], ".", color="tab:red")
        axes.axhline(threshold, color="tab:red", linestyle="--", linewidth=0.7)
        axes.set_yscale("symlog", linthresh=2)
        axes.set_title(ascii(segments[0].item.id)[1:-1][-100:], parse_math=False)
        axes.set(ylabel="score", xlabel="time")
    with atomic_write(path) as file:
        figure.savefig(file, format="png", metadata={"Software": _PLOT_SIGNATURE})
