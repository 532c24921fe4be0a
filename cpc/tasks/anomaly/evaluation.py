"""The evaluation of anomaly scores against labels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.metrics import average_precision_score, roc_auc_score

from cpc.data.corpus.labels import Labels
from cpc.errors import CPCError
from cpc.modality.recording import Intervals
from cpc.tasks.anomaly.results import AnomalyMetrics, AnomalyScores, split_into_runs
from cpc.utils.logging import logger
from cpc.utils.strings import format_count

NORMAL_LABELS = "0", "0.0", "false", "n", "no", "none", "normal", "ok"
"""The casefolded labels of normal data. Any other label marks an anomaly."""


def evaluate_scores(
    item_scores: Sequence[AnomalyScores], labels: Labels, threshold: float
) -> AnomalyMetrics:
    """Compare scores with labels. Items without labels are left out, with a warning.

    Raises:
        CPCError: If no item has both scores and labels.
    """
    labeled = [scores for scores in item_scores if scores.item.id in labels]
    if not labeled:
        raise CPCError("`labels` covers none of the readable items")
    if unlabeled_count := len(item_scores) - len(labeled):
        logger.warning("The metrics omit %s without labels.", format_count(unlabeled_count, "item"))
    masks = [_build_anomaly_mask(labels[scores.item.id], scores.times) for scores in labeled]
    event_count = 0
    delays = []
    for scores, mask in zip(labeled, masks, strict=True):
        for event in split_into_runs(mask, 1):
            event_count += 1
            if len(alarms := event[scores.values[event] > threshold]):
                delays.append(scores.times[alarms[0]] - scores.times[event[0]])
    is_anomaly = np.concatenate(masks)
    if is_anomaly.all():
        logger.warning(
            "`labels` marks nothing as normal, with one of %s.", ", ".join(NORMAL_LABELS)
        )
    values = np.concatenate([scores.values for scores in labeled])
    is_alarm = values > threshold
    true_positives = (is_alarm & is_anomaly).sum()
    has_both = is_anomaly.any() and not is_anomaly.all()
    return AnomalyMetrics(
        auc=float(roc_auc_score(is_anomaly, values)) if has_both else math.nan,
        average_precision=(
            float(average_precision_score(is_anomaly, values)) if has_both else math.nan
        ),
        precision=_divide_counts(true_positives, is_alarm.sum()),
        recall=_divide_counts(true_positives, is_anomaly.sum()),
        f1=_divide_counts(2 * true_positives, is_alarm.sum() + is_anomaly.sum()),
        false_alarm_rate=_divide_counts(is_alarm.sum() - true_positives, (~is_anomaly).sum()),
        event_count=event_count,
        detected_event_count=len(delays),
        median_delay=float(np.median(delays)) if delays else math.nan,
    )


def _build_anomaly_mask(label: str | Intervals, times: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether each time is labeled as anomalous. One outside every interval is normal."""
    if isinstance(label, str):
        return np.full(len(times), label.casefold() not in NORMAL_LABELS)
    is_anomaly = ~np.isin(np.strings.lower(label.labels), NORMAL_LABELS)
    return np.append(is_anomaly, False)[label.find_indices(times)]


def _divide_counts(numerator: np.integer, denominator: np.integer) -> float:
    return float(numerator / denominator) if denominator else math.nan
