"""Anomaly signals of single channels: inactivity, and deviations from the baseline's statistics.

Every signal is causal and carries its state between chunks, so it does not depend on chunking.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from scipy import special

AVERAGE_FRAMES = 32
"""The number of frames over which a signal is averaged."""
_PREDICTION_QUANTILE = 0.9999
type FloatArray = NDArray[np.floating]


class Differencer:
    """Computes each sample's absolute difference from its channel's last non-missing sample."""

    def __init__(self, channel_count: int) -> None:
        self.last_sample = np.full(channel_count, np.nan, np.float32)

    def compute_differences(self, samples: FloatArray) -> FloatArray:
        """Map the next `(frames, channels)` samples to differences, which are NaN if undefined."""
        history = np.vstack([self.last_sample, samples])
        rows = np.where(np.isnan(history), 0, np.arange(len(history))[:, None])
        filled = np.take_along_axis(history, np.maximum.accumulate(rows), axis=0)
        self.last_sample = filled[-1]
        return np.asarray(np.abs(samples - filled[:-1]))


class InactivityCounter:
    """Counts for how many consecutive frames each channel has been missing, stuck and dead.

    A channel is dead while its differences do not exceed its entry in `dead_thresholds`.
    """

    def __init__(self, dead_thresholds: FloatArray) -> None:
        self.dead_thresholds = dead_thresholds
        self.differencer = Differencer(len(dead_thresholds))
        self.run_lengths = np.zeros((3, len(dead_thresholds)), np.int32)

    def count_runs(self, samples: FloatArray) -> NDArray[np.int32]:
        """Map the next `(frames, channels)` samples to run lengths `(frames, 3, channels)`."""
        deltas = self.differencer.compute_differences(samples)
        is_active = np.stack([~np.isnan(samples), deltas > 0, deltas > self.dead_thresholds], 1)
        frame = np.arange(len(samples), dtype=np.int32)[:, None, None]
        runs = frame - np.maximum.accumulate(np.where(is_active, frame, -1 - self.run_lengths))
        self.run_lengths = runs[-1]
        return np.asarray(runs)


class DeviationMeter:
    """Measures how far each channel's level, variation and last difference are from `means`.

    The level and the variation are means over a sliding window, so an alarm ends
    `AVERAGE_FRAMES` after its fault, however large that was. A missing sample counts as the mean.

    Args:
        means: The baseline's mean value and mean absolute difference, as `(2, channels)`.
    """

    def __init__(self, means: FloatArray) -> None:
        self.means = means
        self.differencer = Differencer(means.shape[1])
        self.history: FloatArray = np.zeros((AVERAGE_FRAMES, *means.shape))

    def compute_deviations(self, samples: FloatArray) -> FloatArray:
        """Map the next `(frames, channels)` samples to deviations `(frames, 3, channels)`."""
        return self.measure_frames(samples, self.differencer.compute_differences(samples))

    def measure_frames(self, samples: FloatArray, differences: FloatArray) -> FloatArray:
        """Return the deviations of the next `samples`, whose absolute `differences` are given."""
        centered = np.nan_to_num(np.stack([samples, differences], 1) - self.means)
        history = np.concatenate([self.history, centered])
        self.history = history[-AVERAGE_FRAMES:]
        sums = history.cumsum(0)
        averages = np.abs(sums[AVERAGE_FRAMES:] - sums[:-AVERAGE_FRAMES]) / AVERAGE_FRAMES
        return np.concatenate([averages, centered[:, 1:]], axis=1)


def compute_segment_differences(segments: Sequence[FloatArray]) -> FloatArray:
    """Concatenate each segment's absolute differences, so that none spans two segments."""
    return np.concatenate([Differencer(s.shape[1]).compute_differences(s) for s in segments])


def compute_channel_means(values: FloatArray) -> FloatArray:
    """Average `(..., frames, channels)` over frames. A channel that has no value gets 0."""
    return np.asarray(np.ma.masked_invalid(values).mean(-2, np.float64).filled(0))


def compute_drift_factors(samples: FloatArray) -> FloatArray:
    """Return how much wider each channel's prediction interval is than its variance suggests.

    A channel that drifts, such as a temperature, has few independent values in a short baseline,
    so its range there says little about its future range. Their number is the sample count over
    the integrated autocorrelation time, and gives the degrees of freedom of Student's t.

    Args:
        samples: `(frames, channels)`, with NaN for missing values.

    Returns:
        The ratio of a quantile of Student's t to that of the normal distribution, at least 1.
    """
    frame_count = len(samples)
    centered = np.nan_to_num(samples - compute_channel_means(samples))
    power = np.abs(np.fft.rfft(centered, 2 * frame_count, axis=0)) ** 2
    covariances = np.fft.irfft(power, axis=0)[:frame_count]
    correlations = covariances / (covariances[0] + 1e-9)
    # The sum ends at the first lag without a positive correlation, as later lags add only noise.
    correlation_times = 2 * correlations.sum(0, where=np.logical_and.accumulate(correlations > 0))
    degrees_of_freedom = (frame_count / (correlation_times - 1).clip(1) - 1).clip(1)
    quantiles = special.stdtrit(degrees_of_freedom, _PREDICTION_QUANTILE)
    return np.asarray(quantiles / special.ndtri(_PREDICTION_QUANTILE))
