"""`cpc.anomalies`: per-frame anomaly scores, and the intervals above the threshold."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import Data
from cpc.data.corpus.labels import label_items
from cpc.distributed.context import rank_zero_only
from cpc.errors import make_no_usable_input_error
from cpc.inference.pooling import iter_feature_chunks
from cpc.modality.items import Item, SkippedItem, order_skipped_items
from cpc.model.model import Model, as_model
from cpc.tasks.anomaly import output_files
from cpc.tasks.anomaly.channels import FloatArray
from cpc.tasks.anomaly.detector import Detector, FrameScorer, FrameScores
from cpc.tasks.anomaly.evaluation import evaluate_scores
from cpc.tasks.anomaly.results import AnomalyResult, AnomalyScores
from cpc.tasks.anomaly.rows import build_row_table, check_rows_supported, select_row_scores
from cpc.utils.data_options import DataOptions, with_data_options


@with_data_options
@rank_zero_only
def anomalies(
    run: Model | str | os.PathLike[str],
    data: Data,
    out: str | Path | None = None,
    *,
    false_alarm_rate: float | None = None,
    rows: bool = False,
    labels: str | Path | None = None,
    tier: str | None = None,
    sample_rate: float | None = None,
    **data_options: Unpack[DataOptions],
) -> AnomalyResult:
    """Compute an anomaly score for every frame of `data`. By default, one above 1 is an anomaly.

    Args:
        run: A model of sequences or its run directory, from `train` or `calibrate_detector`.
        data: A file, directory or manifest, or data in memory.
        out: A CSV file for the scores. The intervals and a plot are written beside it.
        false_alarm_rate: Lower the threshold until this fraction of the baseline's held-out frames
            exceeds it.
        rows: Whether to score the rows of the input tables too. `out` and the metrics then use
            rows instead of frames.
        labels: A label source, as for `probe`, against which to evaluate the scores.
        tier: The annotation tier or CSV column of `labels`.
        sample_rate: The sample rate of arrays in `data`, in Hz.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The `scores` of each item, the `threshold`, the anomalous `intervals` and the `skipped`
        items, and on request the `rows` and the `metrics`.

    Raises:
        CPCError: If the model has no frames in time or is not calibrated, if `out` would overwrite
            a file that this function did not write, or if no item is readable.
    """
    detector = Detector(as_model(run), false_alarm_rate)
    modality = detector.engine.modality
    if rows:
        check_rows_supported(modality)
    if out is not None:
        output_files.validate_output_paths(Path(out))
    items = find_corpus(data, modality, sample_rate).items
    item_labels = None if labels is None else label_items(items, modality, labels, tier)
    scores, skipped = _score_items(detector, items)
    result = AnomalyResult(scores, detector.causes, skipped, detector.channels, detector.threshold)
    if rows:
        located = [select_row_scores(item_scores, modality) for item_scores in scores]
        result = replace(result, rows=build_row_table(located, result))
        scores = [row_scores for _, row_scores in located]
    if item_labels:
        result = replace(result, metrics=evaluate_scores(scores, item_labels, result.threshold))
    if out is not None:
        output_files.write_result(result, Path(out))
    return result


def _score_items(
    detector: Detector, items: list[Item]
) -> tuple[list[AnomalyScores], list[SkippedItem]]:
    skipped: dict[str, SkippedItem] = {}
    features = defaultdict[int, list[FloatArray]](list)
    for _, chunk in iter_feature_chunks(detector.engine, items, skipped, "Scoring"):
        features[chunk.index].append(chunk.values)
    scores: list[AnomalyScores] = []
    scorer = None
    for index, item in enumerate(items):
        if item.id in skipped:
            continue
        follows_gap = item.gap and scores and scores[-1].item.recording_key == item.recording_key
        scorer = FrameScorer(detector.calibration, previous=scorer if follows_gap else None)
        chunks = [*map(scorer.score_frames, features.pop(index))]
        scores.append(_join_chunks(detector, item, chunks))
    if not scores:
        raise make_no_usable_input_error("items", skipped[items[0].id])
    return scores, order_skipped_items(skipped, items)


def _join_chunks(detector: Detector, item: Item, chunks: list[FrameScores]) -> AnomalyScores:
    """Concatenate an item's chunks, and give its first frame the score of the gap before it."""
    values, causes, channel_values = map(np.concatenate, zip(*chunks, strict=True))
    engine = detector.engine
    if (gap_score := item.gap / engine.period / float(detector.calibration.gap_limit)) > 1:
        values[0] = max(gap_score, values[0])
        causes[0] = 0
    times = item.start + engine.get_times(len(values))
    return AnomalyScores(item, times, values, causes, channel_values)
