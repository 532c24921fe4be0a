"""Classify beats from their features, and print the balanced accuracy.

python beats.py runs/ecg records/100.hea
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cpc

FOLD_COUNT = 5


def main(run, record):
    model = cpc.load(run)
    beats = model.config.input.load(Path(record)).labels["beat"]
    kinds, counts = np.unique(beats.labels, return_counts=True)
    keep_mask = np.isin(beats.labels, kinds[counts >= FOLD_COUNT])
    ends = beats.ends[keep_mask]
    labels = beats.labels[keep_mask]
    classifier = LogisticRegression(alpha=100, class_weight="balanced", max_iter=500)
    probe = make_pipeline(StandardScaler(), classifier)
    for name, encoder in {"untrained": model.untrained(), "CPC": model}.items():
        features = encoder.encode(record)
        rows = features.values[features.times.searchsorted(ends) - 1]
        predictions = cross_val_predict(
            probe, rows, labels, cv=KFold(FOLD_COUNT)
        )  # Contiguous folds.
        print(f"{name:<12}{100 * balanced_accuracy_score(labels, predictions):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
