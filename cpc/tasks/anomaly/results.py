"""The result types of `cpc.anomalies`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from cpc.modality.items import Item, SkippedItem, Timestamps

DEFAULT_THRESHOLD = 1.0
GAP_CAUSE = "gap"
"""The cause of the first frame after a gap. Its interval starts at the start of the gap."""
_MAX_MERGE_DISTANCE = 8
"""Anomalous frames at most this many frames apart belong to one interval."""
_MIN_CHANNEL_FRACTION = 0.8
"""An interval lists each channel whose peak exceeds this fraction of the highest channel's."""


@dataclass(frozen=True)
class AnomalyScores:
    """The scores of one item. The first axis of each array is the frames."""

    item: Item
    times: NDArray[np.float64]
    """Seconds from the start of the recording."""
    values: NDArray[np.float32]
    """Below 0.5 for a typical frame, and above `AnomalyResult.threshold` for an anomaly."""
    causes: NDArray[np.int16]
    """The index in `AnomalyResult.causes` of the signal with the highest score."""
    channel_values: NDArray[np.float32]
    """The highest score among each channel's own signals, as `(frames, channels)`."""

    @property
    def timestamps(self) -> Timestamps | None:
        """`times` on the recording's clock, or None if it has no timestamps."""
        return self.item.to_timestamps(self.times)


@dataclass(frozen=True)
class AnomalyInterval:
    """A run of anomalous frames, from `start` to `end` seconds after the recording's start."""

    item: Item
    start: float
    end: float
    peak: float
    """The highest score in the interval."""
    cause: str
    """The name of the signal that produced `peak`."""
    channels: tuple[str, ...]
    """The channels that deviate most in the interval, in descending order of their scores."""


@dataclass(frozen=True)
class AnomalyMetrics:
    """Metrics over the frames or rows of all labeled items. An undefined one is NaN."""

    auc: float
    """The area under the ROC curve."""
    average_precision: float
    precision: float
    recall: float
    f1: float
    false_alarm_rate: float
    """The fraction of the normal frames that are above the threshold."""
    event_count: int
    """The number of runs of consecutive frames that are labeled as anomalous."""
    detected_event_count: int
    """The number of events that have a frame above the threshold."""
    median_delay: float
    """The median seconds from the start of a detected event to its first alarm."""


@dataclass(frozen=True)
class AnomalyResult:
    """The scores of each readable item, the names of all possible causes, and the skipped items."""

    scores: list[AnomalyScores]
    causes: tuple[str, ...]
    skipped: list[SkippedItem]
    channels: tuple[str, ...]
    """The names of the columns of `AnomalyScores.channel_values`."""
    threshold: float
    """The score above which a frame is anomalous."""
    rows: pd.DataFrame | None = None
    """With `rows=True`, the scores of the input's rows, indexed by their position from 0."""
    metrics: AnomalyMetrics | None = None
    """With `labels`, the comparison of the scores with them."""

    @cached_property
    def intervals(self) -> list[AnomalyInterval]:
        """The runs of frames above `threshold`, ordered by item and then by time."""
        intervals = []
        for scores in self.scores:
            for run in split_into_runs(scores.values > self.threshold, _MAX_MERGE_DISTANCE):
                start, end = scores.times[run[[0, -1]]].tolist()
                if self.causes[scores.causes[run[0]]] == GAP_CAUSE:
                    start -= scores.item.gap
                index = run[scores.values[run].argmax()]
                peak, cause = float(scores.values[index]), self.causes[scores.causes[index]]
                channels = self._select_channels(scores.channel_values[run].max(0), cause)
                intervals.append(AnomalyInterval(scores.item, start, end, peak, cause, channels))
        return intervals

    def _select_channels(self, peaks: NDArray[np.float32], cause: str) -> tuple[str, ...]:
        """Return the channels above the threshold, and those whose peak is near the highest."""
        if cause == GAP_CAUSE:
            return ()
        cutoff = max(0, min(self.threshold, _MIN_CHANNEL_FRACTION * peaks.max()))
        return tuple(self.channels[index] for index in np.argsort(-peaks) if peaks[index] > cutoff)


def split_into_runs(mask: NDArray[np.bool_], max_distance: int) -> list[NDArray[np.intp]]:
    """Group the indices at which `mask` is true, if they are at most `max_distance` apart."""
    indices = np.flatnonzero(mask)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > max_distance) + 1)
    return runs if len(indices) else []


def build_score_columns(
    values: NDArray[np.float32],
    causes: NDArray[np.int16],
    channel_values: NDArray[np.float32],
    threshold: float,
    cause_names: Sequence[str],
    channel_names: Sequence[str],
) -> dict[str, NDArray[Any]]:
    """Return the columns `score`, `anomaly`, `cause` and `channel`, from `AnomalyScores` fields.

    `channel` is the one with the highest score. It and `cause` are empty for a normal frame.
    """
    is_anomaly = values > threshold
    cause = np.array(cause_names, object)[causes]
    channel = np.array(channel_names, object)[channel_values.argmax(1)]
    has_channel = is_anomaly & (cause != GAP_CAUSE) & channel_values.any(1)
    return {
        "score": values,
        "anomaly": is_anomaly,
        "cause": np.where(is_anomaly, cause, ""),
        "channel": np.where(has_channel, channel, ""),
    }
