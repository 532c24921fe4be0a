"""Time series: detect the faults of SKAB's water pump, with a model for each file.

cpc recipe run skab SKAB/data --out runs/skab

As in the benchmark, each model is fitted on the first 400 rows of its file and scored on the rest.
AUC is the mean over the files. F1 and the rates count the rows of all files together.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import confusion_matrix, roc_auc_score

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("directory", type=Path, help="CSV files with the column anomaly, at any depth")
recipe.add_argument("--train-rows", type=int, default=400, help="(default: 400)")
recipe.add_argument("--tuning", nargs="+", default=[], metavar="ID", help="also report these apart")


def score_file(table: pd.DataFrame, name: str, train_rows: int) -> dict[str, np.ndarray]:
    """Return each detector's scores of the test rows. A score above 1 is an alarm."""
    sensors = table.drop(columns=["anomaly", "changepoint"], errors="ignore")
    values = sensors.select_dtypes("number")
    values = ((values - values[:train_rows].mean()) / (values[:train_rows].std() + 1e-9)).fillna(0)
    distances = EmpiricalCovariance().fit(values[:train_rows]).mahalanobis(values) ** 0.5
    scores = {"Mahalanobis distance": distances / (1.5 * distances[:train_rows].max())}
    budgets: dict[str, dict[str, Any]] = {"untrained": {"steps": 0, "minutes": None}, "CPC": {}}
    for detector, budget in budgets.items():
        run = f"{name.replace('/', '-')}/{detector}"
        model = recipe.train("timeseries", sensors[:train_rows], run, **budget)
        rows = cpc.anomalies(model, sensors, rows=True).rows
        assert rows is not None
        scores[detector] = rows["score"].to_numpy()
    return {detector: row_scores[train_rows:] for detector, row_scores in scores.items()}


def main(args: Namespace) -> None:
    records = []
    for path in sorted(args.directory.rglob("*.csv")):
        table = recipe.read_table(path)
        is_anomaly = table.get("anomaly", pd.Series())[args.train_rows :] > 0
        if is_anomaly.nunique() < 2:  # AUC needs both normal and anomalous rows.
            continue
        name = path.relative_to(args.directory).with_suffix("").as_posix()
        for detector, scores in score_file(table, name, args.train_rows).items():
            counts = confusion_matrix(is_anomaly, scores > 1).ravel()
            records.append([name, detector, roc_auc_score(is_anomaly, scores), *counts])
    if not records:
        raise cpc.CPCError(f"{args.directory} has no CSV file with labeled anomalies to score")
    files = pd.DataFrame(records, columns=["id", "detector", "auc", "tn", "fp", "fn", "tp"])
    if unknown := set(args.tuning) - set(files["id"]):
        raise cpc.CPCError(f"`tuning={min(unknown)}` must be a file's id, such as {records[0][0]}")
    is_tuning = files["id"].isin(args.tuning)
    subsets = {"all files": files}
    if args.tuning:
        subsets |= {"tuning files": files[is_tuning], "other files": files[~is_tuning]}
    rows = {}
    for subset, results in subsets.items():
        for detector, group in results.groupby("detector", sort=False):
            tn, fp, fn, tp = group[["tn", "fp", "fn", "tp"]].sum()
            rows[f"{detector}, {subset}"] = {
                "AUC": group["auc"].mean(),
                "F1": 2 * tp / (2 * tp + fp + fn),
                "false alarms": fp / (fp + tn),
                "missed": fn / (fn + tp),
            }
    recipe.save_table(rows, "detector")


if __name__ == "__main__":
    recipe.run(main)
