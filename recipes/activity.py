"""Time series: recognize activities of unseen subjects from sensors, with all labels and with few.

cpc recipe run activity uci_hapt/manifest.csv --out runs/activity

The manifest has the columns path and split. A recording has numeric channels and a label column.
"""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cpc

recipe = cpc.Recipe(__doc__)
recipe.add_argument("manifest", type=Path)
recipe.add_argument("--labels", default="activity", metavar="COLUMN", help="(default: activity)")
recipe.add_argument("--window", type=int, default=128, help="rows per example (default: 128)")
recipe.add_argument("--exclude", default="_to_", help="labels to omit, as a regex (default: _to_)")


def read_windows(args: Namespace, split: str) -> tuple[Any, Any]:
    """Return the half-overlapping windows that lie within one activity, and their labels."""
    column = args.path_column or "path"
    manifest = recipe.read_table(args.manifest, column, "split", text=True)
    windows = []
    for path in recipe.resolve_paths(args.manifest, manifest[column][manifest["split"] == split]):
        table = recipe.read_table(path, args.labels)
        labels = table.pop(args.labels)
        segment_ids = (labels != labels.shift()).cumsum()[labels.notna()]
        for _, rows in table.select_dtypes("number").groupby(segment_ids):
            label = str(labels[rows.index[0]])
            if not (args.exclude and re.search(args.exclude, label, re.IGNORECASE)):
                starts = range(0, len(rows) - args.window + 1, max(1, args.window // 2))
                windows += [(rows.to_numpy()[i : i + args.window].T, label) for i in starts]
    if len({label for _, label in windows}) < 2:
        raise cpc.CPCError(f"the {split} split needs two activities of `window={args.window}` rows")
    return np.array([x for x, _ in windows]), np.array([label for _, label in windows])


def compute_features(model: cpc.Model | None, x: Any) -> Any:
    if model is None:
        return np.hstack([x.mean(2), x.std(2), x.min(2), x.max(2)])
    encoded = model.encode_batch(list(x[:, None]), layer="context", pool="default")
    return np.concatenate([features.values for features in encoded])


def main(args: Namespace) -> None:
    x, y = read_windows(args, "train")
    test_x, test_y = read_windows(args, "test")
    model = recipe.train("timeseries", list(x[:, None]), path_column="", root="")
    train_size = max(len(x) // 100, len(set(y)))
    splitter = StratifiedShuffleSplit(10, train_size=train_size, random_state=args.seed)
    subsets = [np.arange(len(y)), *(indices for indices, _ in splitter.split(x, y))]
    rows = {}
    for name, encoder in {"statistics": None, "untrained": model.untrained(), "CPC": model}.items():
        train = compute_features(encoder, x)
        test = compute_features(encoder, test_x)
        probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=train.shape[1] / 30))
        scores = [100 * probe.fit(train[i], y[i]).score(test, test_y) for i in subsets]
        rows[name] = {"all labels (%)": scores[0], "1%, mean of 10 draws (%)": np.mean(scores[1:])}
    recipe.save_table(rows, "features")


if __name__ == "__main__":
    recipe.run(main)
