"""The metrics of classification, regression and multilabel classification.

A metric is computed as one pseudo-value per example: the metric plus the example's influence on it.
The mean of the pseudo-values is exactly the metric, and their variance gives its standard error.
The intervals of `confidence` therefore apply to every metric, and to paired differences.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpc.tasks.evaluation.confidence import Clusters, Estimate, estimate_accuracy, estimate_mean
from cpc.tasks.evaluation.targets import TargetSpace, Task

type PseudoValues = NDArray[np.float64]
type Predictions = NDArray[Any]
"""Class indices of shape `(rows,)`, or values or tag scores of shape `(rows, outputs)`."""

PRIMARY_METRICS: dict[Task, str] = {
    "classification": "accuracy",
    "regression": "r2",
    "multilabel": "average_precision",
}
METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "r2": "R2",
    "mean_absolute_error": "MAE",
    "average_precision": "mAP",
}
PROPORTION_METRICS = frozenset({"accuracy", "balanced_accuracy", "average_precision"})
"""The metrics that range from 0 to 1."""


@dataclass(frozen=True)
class ClassScore:
    """The test scores of one class or tag. A score that is undefined is None."""

    support: int
    """The number of test examples that have the class or tag."""
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    average_precision: float | None = None
    """Only for tags."""


def compute_pseudo_values(
    task: Task, targets: NDArray[Any], predictions: Predictions
) -> dict[str, PseudoValues]:
    """Return the pseudo-values of each metric of `task`. Their mean is the metric.

    Args:
        task: Selects the metrics, whose names are the keys of `METRIC_TITLES`.
        targets: The output of `TargetSpace.encode_labels`.
        predictions: The same shape as `targets`. For tags, any scores that rank the examples.

    Returns:
        Arrays of shape `(rows,)`. R2 is omitted if the targets are constant, and average precision
        if no example has a tag.
    """
    if task == "classification":
        is_correct = (predictions == targets).astype(np.float64)
        _, class_ids, sizes = np.unique(targets, return_inverse=True, return_counts=True)
        recalls = np.bincount(class_ids, is_correct) / sizes
        weights = len(targets) / (len(sizes) * sizes)
        balanced = recalls.mean() + weights[class_ids] * (is_correct - recalls[class_ids])
        return {"accuracy": is_correct, "balanced_accuracy": balanced}
    if task == "regression":
        errors = (predictions - targets)[:, 0]
        values = {}
        if np.ptp(targets):
            deviations = np.square(targets[:, 0] - targets.mean())
            ratio = np.square(errors).mean() / deviations.mean()
            values["r2"] = 1 - ratio - (np.square(errors) - ratio * deviations) / deviations.mean()
        return values | {"mean_absolute_error": np.abs(errors)}
    if not len(tags := np.flatnonzero(targets.any(0))):
        return {}
    total = sum(_compute_average_precision(targets[:, tag], predictions[:, tag]) for tag in tags)
    return {"average_precision": np.asarray(total) / len(tags)}


def estimate_metric(metric: str, values: PseudoValues, clusterings: list[Clusters]) -> Estimate:
    """Return `metric` with its 95% confidence interval, from its pseudo-values."""
    if metric in PROPORTION_METRICS:
        return estimate_accuracy(values, clusterings)
    bounds = (-np.inf, 1.0) if metric == "r2" else (0.0, np.inf)
    return estimate_mean(values, clusterings, *bounds)


def format_metric(metric: str, value: float) -> str:
    """Format a proportion as a percentage, and any other metric as a number."""
    if metric in PROPORTION_METRICS:
        return f"{value:.1%}"
    return f"{value:.3f}" if metric == "r2" else f"{value:.4g}"


def compute_class_scores(
    space: TargetSpace, targets: NDArray[Any], predictions: Predictions
) -> dict[str, ClassScore]:
    """Return the scores of each class or tag that is present or predicted. Regression has none.

    Every class index in `targets` must be at least 0.
    """
    if space.task == "regression":
        return {}
    scores = {}
    if space.task == "multilabel":
        for name, is_positive, tag_scores in zip(
            space.names, targets.T, predictions.T, strict=True
        ):
            if support := int(is_positive.sum()):
                value = float(_compute_average_precision(is_positive, tag_scores).mean())
                scores[name] = ClassScore(support, average_precision=value)
        return scores
    indices = targets, predictions, targets[targets == predictions]
    counts = (np.bincount(each, minlength=len(space.names)).tolist() for each in indices)
    for name, support, predicted_count, correct_count in zip(space.names, *counts, strict=True):
        if support or predicted_count:
            precision = correct_count / predicted_count if predicted_count else None
            recall = correct_count / support if support else None
            f1 = 2 * correct_count / (support + predicted_count)
            scores[name] = ClassScore(support, precision, recall, f1)
    return scores


def count_confusions(
    space: TargetSpace, targets: NDArray[Any], predictions: Predictions
) -> dict[str, dict[str, int]]:
    """Return the nonzero cells of the confusion matrix, by true and then by predicted class."""
    cells: dict[str, dict[str, int]] = {}
    if space.task == "classification":
        counts = Counter(zip(targets.tolist(), predictions.tolist(), strict=True))
        for (target, prediction), count in sorted(counts.items()):
            cells.setdefault(space.names[target], {})[space.names[prediction]] = count
    return cells


def _compute_average_precision(
    is_positive: NDArray[np.bool_], scores: NDArray[Any]
) -> PseudoValues:
    """Return the pseudo-values of one tag's average precision. Tied scores share a threshold."""
    _, ranks, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    positives = np.bincount(ranks, is_positive)
    retrieved = sizes.cumsum()
    precisions = positives.cumsum() / retrieved
    average = positives @ precisions / positives.sum()
    # An example changes the precision at its own threshold and at every lower one.
    terms = np.stack([positives, positives * precisions]) / retrieved
    gains, losses = terms[:, ::-1].cumsum(1)[:, ::-1]
    influence = is_positive * (precisions + gains - average)[ranks] - losses[ranks]
    return np.asarray(average + len(scores) * influence / positives.sum())
