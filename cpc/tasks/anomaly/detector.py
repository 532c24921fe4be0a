"""The combination of all signals into one score per frame, and the threshold of that score."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from cpc.errors import CPCError
from cpc.model.calibration import DEVIATION_KINDS, INACTIVITY_KINDS, SIGNALS, AnomalyCalibration
from cpc.model.model import Model
from cpc.tasks.anomaly.channels import AVERAGE_FRAMES, DeviationMeter, FloatArray, InactivityCounter
from cpc.tasks.anomaly.results import DEFAULT_THRESHOLD, GAP_CAUSE
from cpc.tasks.anomaly.scoring import build_signal_engine
from cpc.utils.logging import logger

_TAIL_FRACTION = 0.1
"""The fraction of the held-out scores to which an exponential tail is fitted."""


class FrameScores(NamedTuple):
    """The fields `values`, `causes` and `channel_values` of `AnomalyScores`."""

    values: NDArray[np.float32]
    causes: NDArray[np.int16]
    channel_values: NDArray[np.float32]


class Detector:
    """A calibrated model's signal engine, threshold, channel names and cause names.

    Raises:
        CPCError: If the model cannot give anomaly scores, or `false_alarm_rate` is invalid.
    """

    def __init__(self, model: Model, false_alarm_rate: float | None) -> None:
        check_model_supported(model)
        calibration = model.network.normal
        if calibration is None or not calibration.calibrated:
            raise CPCError(
                f"{model.folder} has no anomaly thresholds: finish its training, or run "
                "cpc calibrate on normal data"
            )
        self.calibration = calibration
        self.threshold = compute_threshold(calibration, false_alarm_rate)
        self.engine = build_signal_engine(model.network, model.build_engine())
        modality = model.config.input
        default_names = (f"channel {index}" for index in range(modality.width))
        self.channels = tuple(modality.input_names() or default_names)
        kinds = *INACTIVITY_KINDS, *DEVIATION_KINDS
        channel_causes = (f"{kind}: {name}" for kind in kinds for name in self.channels)
        self.causes = GAP_CAUSE, *SIGNALS, *channel_causes


def check_model_supported(model: Model) -> None:
    """Raise `CPCError` unless `model` is one causal tower with a time axis."""
    model.check_causal("anomaly scoring")
    if model.config.input.axes != 1 or model.columns:
        kind = "pairs" if model.columns else model.config.input.name
        raise CPCError(f"anomaly scores need frames in time, which a model of {kind} does not have")


def compute_threshold(calibration: AnomalyCalibration, false_alarm_rate: float | None) -> float:
    """Return the score that this fraction of normal frames exceeds, at most the default threshold.

    Raises:
        CPCError: If the rate is not between 0 and 1, or the calibration has no held-out scores.
    """
    if false_alarm_rate is None:
        return DEFAULT_THRESHOLD
    if not 0 < false_alarm_rate < 1:
        raise CPCError(f"`{false_alarm_rate=}` must be between 0 and 1, such as 0.01")
    scores = calibration.held_out_scores.numpy(force=True)
    if not len(scores):
        raise CPCError(
            "`false_alarm_rate` needs held-out scores, which this model was saved without: run "
            "cpc calibrate on normal data"
        )
    threshold = np.quantile(scores, 1 - false_alarm_rate, method="higher")
    if false_alarm_rate * len(scores) < 1:
        logger.warning(
            f"`{false_alarm_rate=}` is less than one of the {len(scores):,} held-out frames, so "
            "its threshold is extrapolated. For a measured one, run cpc calibrate on more data."
        )
        tail = scores[scores >= np.quantile(scores, 1 - _TAIL_FRACTION)]
        threshold -= (tail.mean() - tail.min()) * math.log(false_alarm_rate * len(scores))
    return min(float(threshold), DEFAULT_THRESHOLD)


class FrameScorer:
    """Scales one recording's signals by their thresholds. A frame's score is the largest.

    With named channels, surprise and novelty count as one signal, their sum.

    Args:
        calibration: The thresholds.
        previous: The scorer of the segment before a gap. Its channel averages continue, so that
            the gap does not interrupt an alarm.
    """

    def __init__(
        self, calibration: AnomalyCalibration, previous: FrameScorer | None = None
    ) -> None:
        self.buffers = {name: b.numpy(force=True) for name, b in calibration.named_buffers()}
        self.moving_average = MovingAverage(self.buffers["typical"][:2])
        self.inactivity = InactivityCounter(self.buffers["quiet"])
        means = self.buffers["channel_means"]
        self.deviation_meter = DeviationMeter(means) if len(means) else None
        if self.deviation_meter and previous and previous.deviation_meter:
            self.deviation_meter.history = previous.deviation_meter.history

    def score_frames(self, features: FloatArray) -> FrameScores:
        """Score the next frames, at least one, from the features of `build_signal_engine`."""
        median = self.buffers["typical"]
        signals = self.moving_average.append_averages(features[:, :2])
        signals = (signals - median) / (self.buffers["limit"] - median)
        samples = features[:, 2:]
        runs = self.inactivity.count_runs(samples) / self.buffers["still_limit"]
        # Short runs of inactivity are normal, so a run contributes only above its threshold.
        channel_scores = np.where(runs > 1, runs, -np.inf)
        if self.deviation_meter:
            deviations = self.deviation_meter.compute_deviations(samples)
            scaled = deviations / self.buffers["deviation_limits"]
            channel_scores = np.concatenate([channel_scores, scaled], axis=1)
            signals = _add_surprise_and_novelty(signals)
        scores = np.hstack([signals, channel_scores.reshape(len(samples), -1)])
        return FrameScores(
            scores.max(1).astype(np.float32),
            1 + scores.argmax(1).astype(np.int16),  # Index 0 is GAP_CAUSE.
            channel_scores.max(1, initial=0).astype(np.float32),
        )


def _add_surprise_and_novelty(signals: FloatArray) -> FloatArray:
    """Give the sum of each pair of scaled `SIGNALS` to the larger one, which is then the cause.

    Surprise alone rarely exceeds novelty, so a maximum would discard what the model has learned.
    Low surprise also lowers the sum, which is safe only where `level` detects predictable drift.
    """
    pairs = signals.reshape(-1, 2)
    is_larger = pairs == pairs.max(1, keepdims=True)
    return np.where(is_larger, pairs.sum(1, keepdims=True), -np.inf).reshape(signals.shape)


class MovingAverage:
    """An exponential moving average. Initialize it to the median, so first frames score low."""

    def __init__(self, initial: FloatArray) -> None:
        self.last_average = initial

    def append_averages(self, values: FloatArray) -> FloatArray:
        """Map the next `(frames, n)` values to `(frames, 2 * n)`: the values, then the averages."""
        history = pd.DataFrame(np.vstack([self.last_average, values]))
        averages = history.ewm(alpha=1 / AVERAGE_FRAMES, adjust=False).mean().to_numpy()[1:]
        self.last_average = averages[-1]
        return np.hstack([values, averages])
