"""Time and peak memory on a CSV of timestamps and six channels, as its rows grow tenfold."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
from harness import print_row, run_cpc

BLOCK_ROWS = 100_000
MAX_SCORED_ROWS = 1_000_000


def make_block(first, rng):
    step = np.arange(first, first + BLOCK_ROWS)
    waves = np.sin(step / np.arange(3, 21, 3)[:, None]) + rng.normal(0, 0.2, (6, BLOCK_ROWS))
    time = np.datetime64("2024-01-01") + step * np.timedelta64(20, "ms")
    return pa.table([time, *waves.round(4)], ["time", *"abcdef"])


def write_log(path, rows):
    rng = np.random.default_rng(0)
    with pyarrow.csv.CSVWriter(path, make_block(0, rng).schema) as writer:
        for first in range(0, rows, BLOCK_ROWS):
            writer.write(make_block(first, rng))


def main():
    print_row("Rows", "`train`", "`extract --pool default`", "`anomalies`")
    for rows in (100_000, 1_000_000, 10_000_000):
        with TemporaryDirectory() as scratch:
            directory = Path(scratch)
            os.environ["CPC_CACHE"] = str(directory / "cache")
            log = directory / "log.csv"
            run = directory / "run"
            write_log(log, rows)
            commands = [
                ("train", "timeseries", log, "--out", run),
                ("extract", run, log, "--out", directory / "features", "--pool", "default"),
                ("anomalies", run, log, "--out", directory / "scores.csv"),
            ]
            costs = [
                run_cpc(*arguments)
                for arguments in commands[: 1 if rows > MAX_SCORED_ROWS else None]
            ]
        print_row(f"{rows:,}", *(f"{c.seconds:.0f} s, {c.megabytes:.0f} MB" for c in costs))


if __name__ == "__main__":
    main()
