"""Time series: rank the anomalies of labeled series, with a model fitted on the start of each.

cpc recipe run anomalies nab/combined_windows.json nab --out runs/nab

A series has timestamps in its first column. The score is the average precision over the rows
that training did not read, against the labeled windows, as in NAB.
"""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("windows", type=Path, help="JSON: each file's anomalous [start, end] pairs")
recipe.add_argument("directory", type=Path, help="what the paths in WINDOWS are relative to")
recipe.add_argument("--train-fraction", type=float, default=0.15, help="(default: 0.15)")
recipe.add_argument("--history", type=int, default=6400, help="rows of the Gaussian baseline")


def main(args: Namespace) -> None:
    if not 0 < args.train_fraction < 1:
        raise cpc.CPCError(f"`train_fraction={args.train_fraction}` must be between 0 and 1")
    rows = {}
    for path, windows in json.loads(args.windows.read_bytes()).items():
        if not windows:  # Average precision is undefined without an anomaly.
            continue
        table = recipe.read_table(args.directory / path)
        times = table[table.columns[0]] = pd.to_datetime(table.iloc[:, 0])
        values = table.select_dtypes("number")
        start = int(args.train_fraction * len(table))
        is_anomaly = np.any([times.between(*window) for window in windows], axis=0)[start:]

        name = Path(path).stem
        past = values.rolling(args.history, min_periods=2)
        deviations = ((values - past.mean().shift()) / (past.std().shift() + 1e-6)).abs()
        detectors = {
            "chance": np.zeros(len(table)),
            "windowed Gaussian": deviations.max(axis=1).fillna(0),
        }
        no_training: dict[str, Any] = {"steps": 0, "minutes": None}
        runs = {"untrained": ("untrained", no_training), "CPC": ("run", {})}
        for detector, (run, budget) in runs.items():
            model = recipe.train("timeseries", table[:start], Path(name, run), **budget)
            out = args.out / name / "scores.csv" if detector == "CPC" else None
            result = cpc.anomalies(model, args.directory / path, out, rows=True)
            assert result.rows is not None
            detectors[detector] = result.rows["score"]
        rows[name] = {
            detector: average_precision_score(is_anomaly, np.asarray(ranking)[start:])
            for detector, ranking in detectors.items()
        }
    recipe.save_table(rows, "series")


if __name__ == "__main__":
    recipe.run(main)
