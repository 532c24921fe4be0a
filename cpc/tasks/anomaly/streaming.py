"""`cpc.AnomalyStream`: anomaly scores of one recording that arrives in chunks."""

import os
from typing import Any

import numpy as np
lazy import pandas as pd

from cpc.inference.data_frames import build_data_frame
from cpc.inference.engine import Features
from cpc.inference.streaming import Stream
from cpc.model.model import Model, as_model
from cpc.tasks.anomaly.detector import Detector, FrameScorer, FrameScores
from cpc.tasks.anomaly.results import build_score_columns


class AnomalyStream:
    """Scores each frame in the call that completes its input, as `cpc.anomalies` would.

    Args:
        run: A calibrated model or its run directory.
        sample_rate: The sample rate of the chunks, in Hz. The default is the model's.
        false_alarm_rate: As for `cpc.anomalies`.

    Attributes:
        threshold: The score above which a frame is anomalous.

    Raises:
        CPCError: If the model cannot give anomaly scores, or an argument is invalid.
    """

    def __init__(
        self,
        run: Model | str | os.PathLike[str],
        sample_rate: float | None = None,
        *,
        false_alarm_rate: float | None = None,
    ) -> None:
        self._detector = detector = Detector(as_model(run), false_alarm_rate)
        self._stream = Stream(detector.engine, sample_rate)
        self._scorer = FrameScorer(detector.calibration)
        self.threshold = detector.threshold

    def push(self, chunk: Any) -> pd.DataFrame:
        """Append a chunk of any length, and return a row for each frame that it completes.

        Returns:
            The columns `score`, `anomaly`, `cause` and `channel`. The index is `timestamp` if the
            chunks have timestamps, and otherwise `time`.

        Raises:
            ReadError: If `chunk` is invalid. It is discarded, and the stream stays usable.
            CPCError: If the stream was flushed.
        """
        return self._score_features(self._stream.push(chunk))

    def flush(self) -> pd.DataFrame:
        """End the recording, and return the frames that were waiting for their look-ahead."""
        return self._score_features(self._stream.flush())

    def _score_features(self, features: Features) -> pd.DataFrame:
        signals = features.values
        if len(signals):
            scores = self._scorer.score_frames(signals)
        else:
            scores = FrameScores(signals[:, 0], np.zeros(0, np.int16), signals[:, 2:])
        detector = self._detector
        columns = build_score_columns(*scores, self.threshold, detector.causes, detector.channels)
        index = build_data_frame(signals[:, :0], features.times, features.timestamps, None).index
        return pd.DataFrame(columns, index)
