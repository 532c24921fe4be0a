import numpy as np
import pytest
from sklearn import metrics as reference

from cpc.tasks.evaluation import metrics
from cpc.tasks.evaluation.targets import TargetSpace

ROW_COUNT = 60


def make_targets_and_predictions(task):
    rng = np.random.default_rng(0)
    if task == "classification":
        targets = rng.choice(3, ROW_COUNT, p=[0.6, 0.3, 0.1])
        return targets, np.where(rng.random(ROW_COUNT) < 0.6, targets, rng.choice(3, ROW_COUNT))
    values = rng.normal(size=(ROW_COUNT, 1 if task == "regression" else 3))
    predictions = (values + rng.normal(size=values.shape)).round(1)  # Rounding produces ties.
    return values if task == "regression" else values > 0.5, predictions


@pytest.mark.parametrize(
    ("task", "metric", "compute_reference"),
    [
        ("classification", "accuracy", reference.accuracy_score),
        ("classification", "balanced_accuracy", reference.balanced_accuracy_score),
        ("regression", "r2", reference.r2_score),
        ("regression", "mean_absolute_error", reference.mean_absolute_error),
        ("multilabel", "average_precision", reference.average_precision_score),
    ],
)
def test_pseudo_values_match_scikit_learn_and_its_derivative(task, metric, compute_reference):
    targets, predictions = make_targets_and_predictions(task)
    values = metrics.compute_pseudo_values(task, targets, predictions)[metric]
    expected = compute_reference(targets, predictions)
    assert values.mean() == pytest.approx(expected)
    for row in range(0, ROW_COUNT, 7):
        weights = 1 + 1e-6 * (np.arange(ROW_COUNT) == row)
        slope = (compute_reference(targets, predictions, sample_weight=weights) - expected) / 1e-6
        assert values[row] == pytest.approx(expected + ROW_COUNT * slope, abs=1e-4)
    estimate = metrics.estimate_metric(metric, values, [np.arange(ROW_COUNT)])
    assert estimate.low < expected < estimate.high


def test_class_scores_and_confusions_match_scikit_learn():
    space = TargetSpace("classification", ("a", "b", "c"))
    arrays = make_targets_and_predictions("classification")
    scores = metrics.compute_class_scores(space, *arrays).values()
    actual = [(s.precision, s.recall, s.f1, s.support) for s in scores]
    np.testing.assert_allclose(
        np.transpose(actual), reference.precision_recall_fscore_support(*arrays, average=None)
    )
    cells = metrics.count_confusions(space, *arrays)
    matrix = [[cells[row].get(column, 0) for column in "abc"] for row in "abc"]
    assert matrix == reference.confusion_matrix(*arrays).tolist()


def test_undefined_metrics_are_omitted():
    zeros = np.zeros((4, 1))
    assert [*metrics.compute_pseudo_values("regression", zeros, zeros)] == ["mean_absolute_error"]
    assert metrics.compute_pseudo_values("multilabel", zeros > 0, zeros) == {}
