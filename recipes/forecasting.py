"""Time series: forecast every channel with ridge regression on its raw window and its features.

cpc recipe run forecasting ETTh1.csv --parts 8640 2880 2880 --out runs/ett

One model and one regression serve all channels, each as a separate series. The rows are split in
order into training, validation and test, by default as 60%, 20% and 20%. Errors are in units of the
training split's variance. Validation selects one penalty for the window and one for the features.
"""

from argparse import Namespace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("table", type=Path, help="with a row for every step")
recipe.add_argument("--horizon", type=int, default=24, help="steps to forecast (default: 24)")
recipe.add_argument("--history", type=int, default=168, help="steps of raw input (default: 168)")
recipe.add_argument("--parts", type=int, nargs=3, metavar="ROWS", help="the size of each split")
PENALTIES = np.logspace(-4, 1, 6)
EXCLUDED = [1e12]


def compute_moments(model: cpc.Model, series: Any, splits: list[slice], args: Namespace) -> Any:
    """Return each split's mean outer product of (1, window, features, changes to forecast)."""
    moments: Any = 0
    for x in series.T:
        window = sliding_window_view(np.pad(x, (args.history - 1, 0)), args.history)
        changes = sliding_window_view(np.pad(x[1:], (0, args.horizon)), args.horizon) - x[:, None]
        rows = np.c_[np.ones(len(x)), window, model.encode(x).values, changes]
        moments += np.array([rows[s].T @ rows[s] / len(rows[s]) for s in splits])
    return moments / series.shape[1]


def compute_errors(moments: Any, args: Namespace, *penalty_grids: Any) -> list[float]:
    """Return the validation and test MSE, for the best penalties of the window and the features."""
    train, *held_out = moments
    size = len(train) - args.horizon
    errors = []
    for penalties in product(*penalty_grids):
        diagonal = np.repeat([0, *penalties], [1, args.history, size - 1 - args.history])
        weights = np.linalg.solve(train[:size, :size] + np.diag(diagonal), train[:size, size:])
        residual = np.r_[weights, -np.eye(args.horizon)]
        errors.append([np.sum(residual * (m @ residual)) / args.horizon for m in held_out])
    return min(errors)


def main(args: Namespace) -> None:
    table = recipe.read_table(args.table).select_dtypes("number")
    ends = np.cumsum(args.parts or [fifths * len(table) // 5 for fifths in (3, 1, 1)])
    splits = [slice(a - 1, b - args.horizon) for a, b in pairwise([args.history, *ends])]
    is_too_short = ends[-1] > len(table) or any(split.start >= split.stop for split in splits)
    if is_too_short or min(args.horizon, args.history) < 1:
        raise cpc.CPCError(f"`parts`, `history` and `horizon` must fit in {len(table):,} rows")
    if table.empty or table.isna().any(axis=None):
        raise cpc.CPCError(f"{args.table} must have numeric columns without missing values")
    train = table[: ends[0]]
    series = ((table[: ends[-1]] - train.mean()) / train.std(ddof=0).replace(0, 1)).to_numpy()
    model = recipe.train("timeseries", list(series[: ends[0]].T), ".")
    trained = compute_moments(model, series, splits, args)
    untrained = compute_moments(model.untrained(), series, splits, args)
    errors = {
        "last value": compute_errors(trained, args, EXCLUDED, EXCLUDED),
        "raw window": compute_errors(trained, args, PENALTIES, EXCLUDED),
        "untrained, without the window": compute_errors(untrained, args, EXCLUDED, PENALTIES),
        "CPC, without the window": compute_errors(trained, args, EXCLUDED, PENALTIES),
        "untrained": compute_errors(untrained, args, PENALTIES[:3], PENALTIES),
        "CPC": compute_errors(trained, args, PENALTIES[:3], PENALTIES),
    }
    rows = {name: {"validation MSE": a, "test MSE": b} for name, (a, b) in errors.items()}
    recipe.save_table(rows, "features")


if __name__ == "__main__":
    recipe.run(main)
