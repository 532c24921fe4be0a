"""95% confidence intervals for scores whose examples are clustered, as a recording's frames are.

Examples in different clusters are assumed to be independent. Given several clusterings of the same
examples, a function returns the widest interval.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtrit

type Clusters = NDArray[np.int64]
"""The cluster id of each example."""

_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A value with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


def estimate_accuracy(is_correct: NDArray[np.float64], clusterings: list[Clusters]) -> Estimate:
    """Return the mean of `is_correct` with its Wilson interval at the effective sample size.

    Unlike a bootstrap interval, it has a positive width when every example is correct.
    """
    z = 1.96
    accuracy = float(is_correct.mean().clip(0, 1))
    variance = accuracy * (1 - accuracy)
    margin = max(_compute_margin_of_error(is_correct, clusters) for clusters in clusterings)
    effective_size = variance * (z / margin) ** 2 if margin > _ROUNDING_ERROR else 0
    n = min(effective_size, len(is_correct)) or min(len(np.unique(c)) for c in clusterings)
    center = (accuracy + z**2 / (2 * n)) / (1 + z**2 / n)
    radius = z * (variance / n + (z / (2 * n)) ** 2) ** 0.5 / (1 + z**2 / n)
    return Estimate(accuracy, max(0.0, center - radius), min(1.0, center + radius))


def estimate_gain(differences: NDArray[np.float64], clusterings: list[Clusters]) -> Estimate:
    """Return the mean of paired differences in correctness, with its interval."""
    mean = float(differences.mean())
    margin = max(_compute_margin_of_error(differences, clusters) for clusters in clusterings)
    if not differences.std():  # Zero variance does not imply certainty: use the rule of three.
        margin = max(margin, 3 / len(differences))
    return Estimate(mean, max(-1, mean - margin), min(1, mean + margin))


def estimate_mean(
    values: NDArray[np.float64],
    clusterings: list[Clusters],
    lower_bound: float = -np.inf,
    upper_bound: float = np.inf,
) -> Estimate:
    """Return the mean of `values` with its Student's t interval, clipped to the bounds."""
    mean = float(values.mean())
    margin = max(_compute_margin_of_error(values, clusters) for clusters in clusterings)
    return Estimate(mean, max(lower_bound, mean - margin), min(upper_bound, mean + margin))


def _compute_margin_of_error(values: NDArray[np.float64], clusters: Clusters) -> float:
    """Return the cluster-robust half-width for the mean of `values`: at least 1 for one cluster."""
    sums = np.bincount(np.unique_inverse(clusters).inverse_indices, values - values.mean())
    if len(sums) < 2:
        return max(1.0, float(np.ptp(values)))
    variance = len(sums) / (len(sums) - 1) * np.square(sums).sum() / len(values) ** 2
    return float(stdtrit(len(sums) - 1, 0.975) * np.sqrt(variance))
