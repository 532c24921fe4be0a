"""Fitting a probe on every split of a plan, and scoring the test predictions together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.errors import CPCError
from cpc.modality.items import Item
from cpc.tasks.evaluation import metrics
from cpc.tasks.evaluation.confidence import Clusters, estimate_gain, estimate_mean
from cpc.tasks.evaluation.examples import LabeledExamples
from cpc.tasks.evaluation.folds import SplitPlan
from cpc.tasks.evaluation.metrics import Predictions
from cpc.tasks.evaluation.probe_models import SplitExamples, fit_and_predict, predict_constant
from cpc.tasks.evaluation.probe_result import CONSTANT_BASELINES
from cpc.tasks.evaluation.targets import TargetSpace
from cpc.utils.logging import logger


class ProbeFitter:
    """Collects the test predictions of several kinds of features on the same examples.

    Attributes:
        item_lists: The lists of items to encode, each once: the three subsets of a single split,
            or the items of all folds. The last list is the plan's test items.
        predictions: By the name of the features, with a row for each test example.
    """

    def __init__(
        self, plan: SplitPlan, space: TargetSpace, device: torch.device, knn: bool
    ) -> None:
        self.plan = plan
        self.space = space
        self.device = device
        self.knn = knn
        split = next(iter(plan.splits.values()))
        self.item_lists = (
            [plan.test_items] if plan.folds else [split.train, split.valid, split.test]
        )
        self.predictions: dict[str, Predictions] = {}
        self._hyperparameters: dict[str, float] = {}

    def fit_features(self, name: str, encoded: Sequence[LabeledExamples]) -> None:
        """Fit and predict every split, given the examples of each of `item_lists`."""
        blocks = []
        values: list[float] = []
        is_linear_classifier = self.space.task == "classification" and not self.knn
        is_conventional = False
        for _, split in self._iter_splits(encoded):
            # A small fold never reuses a tuned value, since its test labels helped to select it.
            reused = values[0] if values and not split.is_small else None
            if is_conventional:
                reused = split.conventional_penalty
            predictions, value = fit_and_predict(
                split, self.space, self.device, knn=self.knn, hyperparameter=reused
            )
            if not values:
                is_conventional = is_linear_classifier and value == split.conventional_penalty
            blocks.append(predictions)
            values.append(value)
        self.predictions[name] = np.concatenate(blocks)
        self._hyperparameters[name] = median_low(values)

    def compute_scores(
        self, probed_name: str, encoded: Sequence[LabeledExamples], clusterings: list[Clusters]
    ) -> dict[str, Any]:
        """Return the fields of `ProbeResult` that depend on the predictions.

        Args:
            probed_name: The features that the gains and the per-class scores describe.
            encoded: The examples of `item_lists`, with any features.
            clusterings: The clusters of the test examples.

        Raises:
            CPCError: If the test labels leave the main metric undefined.
        """
        space, task = self.space, self.space.task
        primary = metrics.PRIMARY_METRICS[task]
        constant, fold_rows, fields = self._summarize_splits(encoded)
        predictions = {CONSTANT_BASELINES[task]: constant} | self.predictions
        probed = predictions[probed_name] = predictions.pop(probed_name)  # It is the last row.
        targets = space.encode_labels(encoded[-1].labels)
        values = {
            name: metrics.compute_pseudo_values(task, targets, outputs)
            for name, outputs in predictions.items()
        }
        if primary not in values[probed_name]:
            problem = "one target value" if task == "regression" else "no tag"
            raise CPCError(f"the test examples have {problem}, so they cannot be scored")
        for metric in values[probed_name]:
            fields[metric] = {
                name: metrics.estimate_metric(metric, by_metric[metric], clusterings)
                for name, by_metric in values.items()
            }
        estimate_difference = estimate_mean if task == "regression" else estimate_gain
        per_fold: dict[str, dict[str, float]] = {}
        for fold, rows in fold_rows.items() if self.plan.folds else ():
            for name, outputs in predictions.items():
                by_metric = metrics.compute_pseudo_values(task, targets[rows], outputs[rows])
                if primary in by_metric:
                    per_fold.setdefault(name, {})[fold] = float(by_metric[primary].mean())
        return fields | {
            "gain": {
                name: estimate_difference(values[probed_name][primary] - v[primary], clusterings)
                for name, v in values.items()
                if name != probed_name
            },
            "per_fold": per_fold,
            "per_class": metrics.compute_class_scores(space, targets, probed),
            "confusion": metrics.count_confusions(space, targets, probed),
            "chosen": self._hyperparameters,
        }

    def _summarize_splits(
        self, encoded: Sequence[LabeledExamples]
    ) -> tuple[Predictions, dict[str, slice], dict[str, Any]]:
        """Return the constant predictions, each fold's test rows, and the counts of a result."""
        blocks = []
        sizes = []
        fold_rows = {}
        classes: set[str] = set()
        unseen: set[str] = set()
        row_count = 0
        without_features = [replace(each, features=each.features[:, :0]) for each in encoded]
        for name, split in self._iter_splits(without_features):
            blocks.append(predict_constant(split, self.space))
            sizes.append((len(split.train.labels), len(split.valid.labels)))
            fold_rows[name] = slice(row_count, row_count := row_count + len(split.test.labels))
            if self.space.task == "classification":
                fitted = {label for s in split.get_fitted_subsets() for label in s.labels.tolist()}
                classes |= fitted
                unseen |= {*split.test.labels.tolist()} - fitted
        if unseen:
            names = ", ".join(sorted(unseen)[:10])
            logger.warning("Not in the training split, so never predicted: %s.", names)
        train_count, valid_count = map(round, np.mean(sizes, 0).tolist())
        fields = {
            "classes": len(self.space.names if self.space.task == "multilabel" else classes),
            "examples": {"train": train_count, "valid": valid_count, "test": row_count},
        }
        return np.concatenate(blocks), fold_rows, fields

    def _iter_splits(
        self, encoded: Sequence[LabeledExamples]
    ) -> Iterator[tuple[str, SplitExamples]]:
        """Yield the splits that have test examples, whose rows are consecutive in `encoded[-1]`."""

        def make_item_mask(subset: Sequence[Item]) -> NDArray[np.bool_]:
            ids = {item.id for item in subset}
            return np.array([item.id in ids for item in self.item_lists[0]])

        is_fold = self.plan.folds is not None
        for name, split in self.plan.splits.items():
            subsets = split.train, split.valid, split.test
            train, valid, test = (
                [encoded[0].select_items(make_item_mask(subset)) for subset in subsets]
                if is_fold
                else encoded
            )
            if not len(train.labels):
                raise CPCError("the labeled intervals of a split are too short to contain a frame")
            if len(test.labels):
                yield name, SplitExamples(train, valid, test, split.is_valid_from_train, is_fold)
