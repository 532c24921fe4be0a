"""Feature standardization for search, fine-tuning and anomaly scoring."""

from torch import Tensor


def regularize_std(std: Tensor) -> Tensor:
    """Return the divisor that standardizes features whose standard deviations are `std`.

    A tenth of the mean standard deviation is added to each feature's. Without it, a small
    difference in a nearly constant feature would dominate every distance and gradient.
    """
    return std + 0.1 * std.mean() + 1e-6
