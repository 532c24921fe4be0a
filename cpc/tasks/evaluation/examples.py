"""Selection of labeled items, and their encoding into one example per item or per labeled frame."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.labels import Labels, label_items
from cpc.errors import CPCError, ReadError
from cpc.inference.engine import InferenceEngine
from cpc.inference.pooling import Pooling, iter_feature_chunks
from cpc.modality.base import Modality
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.modality.recording import Intervals
from cpc.model.model import Model
from cpc.tasks.evaluation.source import FeatureSource
from cpc.tasks.evaluation.targets import MAX_CLASSES
from cpc.utils.logging import logger

MAX_FEATURE_VALUES = 100_000_000
"""Maximum size of a split's feature matrix. Larger splits are subsampled at a constant stride."""
_MAX_LABEL_OVERRUN_FRAMES = 50
"""Labels that end this many frames after their recording are assumed to belong to another."""
_FRAME_RATE_CHECK_ITEMS = 20
_MIN_LABEL_COVERAGE, _MAX_LABEL_COVERAGE = 0.85, 1.15
"""Expected range of the last label's end time, as a fraction of the features' duration."""


@dataclass(frozen=True)
class LabeledExamples:
    """Parallel arrays with one row per example."""

    features: NDArray[np.float32]
    """Shape `(rows, feature_dim)`."""
    labels: NDArray[np.str_]
    item_indices: NDArray[np.int64]
    """The index of each row's item in the sequence that was encoded."""
    times: NDArray[np.float64]
    """The time of each frame in seconds, or 0 for a pooled item."""

    def select_items(self, item_mask: NDArray[np.bool_]) -> LabeledExamples:
        """Return the rows of the items for which `item_mask` is true."""
        rows = item_mask[self.item_indices]
        return LabeledExamples(*(getattr(self, field.name)[rows] for field in fields(self)))

    def to_dataset(self, classes: NDArray[np.str_]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the features, and indices into the sorted `classes`, of the rows in a class."""
        class_indices = classes.searchsorted(self.labels).clip(max=len(classes) - 1)
        keep_mask = classes[class_indices] == self.labels
        features = self.features if keep_mask.all() else self.features[keep_mask]
        return torch.from_numpy(features), torch.from_numpy(class_indices[keep_mask])


def has_interval_labels(labels: Labels) -> bool:
    """Return whether `labels` holds time intervals, as opposed to one string per item."""
    return isinstance(next(iter(labels.values())), Intervals)


def list_classes(labels: NDArray[np.str_]) -> NDArray[np.str_]:
    """Return the sorted distinct training labels, which must number from 2 to `MAX_CLASSES`."""
    classes = np.unique(labels)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise CPCError(
            f"`labels` must give the training split 2 to {MAX_CLASSES:,} classes, "
            f"but gives it {len(classes):,}"
        )
    return classes


def select_labeled_items(
    items: Sequence[Item], modality: Modality, source: str | Path, tier: str | None
) -> tuple[list[Item], Labels, dict[str, SkippedItem]]:
    """Read the labels that `source` and `tier` name, and drop the items that have none.

    Returns:
        The labeled items, their labels by item id, and the dropped items by id.

    Raises:
        CPCError: If no item has a label.
    """
    labels = label_items(items, modality, source, tier)

    def is_labeled(item: Item) -> bool:
        if isinstance(label := labels.get(item.id), Intervals):
            return label.get_labeled_seconds(item.start, item.end_or_inf) > 0
        return bool(label)

    skipped = {item.id: skip_item(item, "no labels") for item in items if not is_labeled(item)}
    if len(skipped) == len(items):
        raise CPCError(f"`labels={str(source)!r}` labels no part of any item")
    return [item for item in items if item.id not in skipped], labels, skipped


def load_labeled_items(
    model: Model, data: str | Path, source: str | Path, tier: str | None
) -> tuple[list[Item], Labels, dict[str, SkippedItem]]:
    """Discover the items in `data` for `model`, and apply `select_labeled_items` to them."""
    modality = model.config.input
    return select_labeled_items(find_corpus(data, modality).items, modality, source, tier)


def get_label_end_times(labels: Labels) -> dict[str, float]:
    """Return the end of the last interval, in seconds, for each item that has interval labels."""
    return {
        item_id: float(label.ends.max())
        for item_id, label in labels.items()
        if isinstance(label, Intervals) and len(label.ends)
    }


def check_frame_rate(source: FeatureSource, end_times: Mapping[str, float]) -> None:
    """Compare the duration of stored features with that of their labels.

    A wrong `frame_rate` misaligns every frame with its label. Labels that all end early cause only
    a warning, because recordings may be labeled in part.

    Args:
        source: Stored features whose frame rate the caller supplied.
        end_times: The end of each item's last label in seconds, by item id.

    Raises:
        CPCError: If the labels of the median item last clearly longer than its features.
    """
    items = [i for i in source.items if i.id in end_times and not i.start and i.end is None]
    coverages = []
    for item in items[:: len(items) // _FRAME_RATE_CHECK_ITEMS + 1]:
        with suppress(ReadError):
            coverages.append(end_times[item.id] / source.measure_duration(item))
    if not coverages:
        return
    message = (
        f"labels last {median(coverages):.0%} as long as the features: "
        f"check `frame_rate={source.pipeline.modality.rate:g}`"
    )
    if median(coverages) > _MAX_LABEL_COVERAGE:
        raise CPCError(f"the {message}, and that the labels belong to these features")
    if max(coverages) < _MIN_LABEL_COVERAGE:
        logger.warning("The %s.", message)


def resolve_pooling_name(engine: InferenceEngine, pool: str, *, per_frame: bool) -> str:
    """Return the pooling that `pool` selects, which is `"none"` if and only if `per_frame`."""
    name = Pooling.from_options(engine, pool).name
    if per_frame and engine.modality.axes == 2:
        raise CPCError("`labels` holds time intervals, but a grid model needs one label per item")
    if not per_frame and name == "none":
        raise CPCError(f"`pool={pool!r}` must give one vector per item, as each has one label")
    return "none" if per_frame else name


def expand_labels_to_intervals(
    source: FeatureSource, items: Sequence[Item], labels: Labels, skipped: dict[str, SkippedItem]
) -> dict[str, Intervals]:
    """Convert each item's label to an interval that covers the item.

    Every item is read to measure its duration, from which `encode_examples` derives its stride.
    Unreadable items are added to `skipped`.
    """
    intervals = {}
    for item in items:
        end = item.start
        try:
            end += source.measure_duration(item)
        except ReadError as error:
            skipped[item.id] = skip_item(item, error)
        intervals[item.id] = Intervals.of([(item.start, end, str(labels[item.id]))], item.id)
    return intervals


def count_labeled_frames(items: Sequence[Item], labels: Labels, period: float) -> float:
    """Return the labeled duration of `items` in frames, or 0 if the labels are not intervals."""
    seconds = sum(
        label.get_labeled_seconds(item.start, item.end_or_inf)
        for item in items
        if isinstance(label := labels[item.id], Intervals)
    )
    return seconds / period


def encode_examples(
    engine: InferenceEngine,
    items: Sequence[Item],
    labels: Labels,
    *,
    pool: str,
    max_rows: int,
    skipped: dict[str, SkippedItem],
) -> LabeledExamples | None:
    """Encode `items` into one example per item, or per labeled frame if the labels are intervals.

    Args:
        engine: Produces the features.
        items: Items to encode.
        labels: The labels of every item, by id.
        pool: Pooling for item labels.
        max_rows: Approximate limit on the number of frames, met by keeping every nth frame.
        skipped: Items to ignore, by id. Items that fail are added to it.

    Returns:
        The examples in the order of `items`, or None if there are none.
    """
    frame_count = count_labeled_frames(items, labels, engine.period)
    stride = int(frame_count / max_rows) + 1
    pooling = Pooling.from_options(engine, "none" if has_interval_labels(labels) else pool)
    blocks = defaultdict(list)
    for item, chunk in iter_feature_chunks(pooling, items, skipped):
        index, label = chunk.index, labels[item.id]
        if not isinstance(label, Intervals):
            blocks[index] = [(chunk.values, np.array([label]), np.array([index]), np.zeros(1))]
            continue
        times = item.start + engine.get_times(len(chunk.values), chunk.start_frame)
        interval_indices = label.find_indices(times)
        # The item's index shifts the stride, so that items shorter than it are sampled too.
        is_on_stride = (index + chunk.start_frame + np.arange(len(times))) % stride == 0
        rows = np.flatnonzero((interval_indices >= 0) & is_on_stride)
        row_labels = label.labels[interval_indices[rows]]
        blocks[index].append(
            (chunk.values[rows], row_labels, np.full(len(rows), index), times[rows])
        )
        max_end = times[-1] + _MAX_LABEL_OVERRUN_FRAMES * engine.period
        if chunk.is_last and item.end is None and label.ends.max() > max_end:
            reason = f"it ends at {times[-1]:.1f} s, but its labels end at {label.ends.max():g} s"
            skipped[item.id] = skip_item(item, reason)
    usable = [block for i in sorted(blocks) if items[i].id not in skipped for block in blocks[i]]
    if not any(len(features) for features, *_ in usable):
        return None
    return LabeledExamples(*map(np.concatenate, zip(*usable, strict=True)))
