import numpy as np
import pytest

from cpc.tasks.evaluation.confidence import estimate_accuracy


def test_interval_has_nominal_coverage_for_clustered_examples():
    rng = np.random.default_rng(0)
    clusters = np.arange(20).repeat(100)
    covered_count = 0
    for _ in range(400):
        is_correct = rng.random(2000) < rng.uniform(0.3, 0.9, 20)[clusters]
        estimate = estimate_accuracy(is_correct.astype(float), [clusters])
        covered_count += estimate.low <= 0.6 <= estimate.high
    assert 0.92 <= covered_count / 400 <= 0.98


def test_interval_has_positive_width_for_perfect_score():
    estimate = estimate_accuracy(np.ones(10), [np.arange(10)])
    assert (estimate.low, estimate.high) == pytest.approx((0.72, 1), abs=0.01)
