"""How a probe's test items relate to each other, to its training items and to pretraining."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cpc.data.corpus.items import GROUP_COLUMNS
from cpc.modality.items import Item
from cpc.model.model import Model
from cpc.tasks.evaluation.confidence import Clusters
from cpc.tasks.evaluation.folds import SplitPlan
from cpc.training.run_directory import CORPUS_FILENAME
from cpc.utils.files import hash_file, read_json

SEGMENT_FRAMES = 200
"""Frames per cluster when there are too few groups and recordings."""
_MIN_CLUSTERS = 5
"""Minimum number of groups or recordings that suffices to estimate a confidence interval."""


def list_unseen_groups(test_items: Sequence[Item], plan: SplitPlan) -> list[str]:
    """Return the groups of `test_items`, or none unless every item's group is new to training."""
    for split in plan.splits.values():
        fitted = split.train + (split.valid if split.is_valid_from_train else [])
        if not {item.group for item in split.test}.isdisjoint({i.group for i in fitted} | {None}):
            return []
    return sorted({str(item.group) for item in test_items})


def find_group_column(item: Item) -> str | None:
    """Return the name of the column that holds the group of `item`, if there is one."""
    columns = (name for name in item.columns if name.casefold() in GROUP_COLUMNS)
    return next((name for name in columns if item.columns[name] == item.group), None)


def assign_clusters(
    item_indices: NDArray[np.int64],
    times: NDArray[np.float64],
    items: Sequence[Item],
    group_count: int,
    period: float,
) -> list[Clusters]:
    """Return the clusterings of the test examples that their confidence intervals must cover.

    Unseen groups are always clusters, however few, because the score is a claim about new groups.
    A variance estimate from few clusters can be small by chance, so a finer clustering is added
    then: recordings if there are enough, or else segments.
    """

    def cluster_by(keys: list[str]) -> Clusters:
        return np.unique_inverse(keys).inverse_indices[item_indices]

    by_group = [cluster_by([str(item.group) for item in items])] if group_count else []
    if group_count >= _MIN_CLUSTERS:
        return by_group
    recordings = cluster_by([str(item.recording_key) for item in items])
    if len(np.unique(recordings)) >= _MIN_CLUSTERS:
        return [*by_group, recordings]
    segment_indices = (times // (SEGMENT_FRAMES * period)).astype(np.int64)
    return [*by_group, item_indices + len(items) * segment_indices]


def count_pretrained_items(model: Model, items: Sequence[Item]) -> int | None:
    """Count the `items` that overlap the pretraining data, or return None if that is unknown.

    Files are compared by content hash, so a moved or renamed file still counts.
    """
    config, path = model.config, model.folder / CORPUS_FILENAME
    if config.training.init or (config.joint and config.joint.source) or not path.exists():
        return None
    time_ranges = defaultdict(list)
    manifest = read_json(path)
    for row in manifest["train"] + manifest.get("train partners", []):
        time_ranges[row["sha256"], row["part"]].append((row["start"], row["end"] or np.inf))
    cached_hash_file = cache(hash_file)

    def is_pretrained(item: Item) -> bool:
        ranges = time_ranges[item.hash_contents(cached_hash_file), item.recording_index]
        return any(start < item.end_or_inf and item.start < end for start, end in ranges)

    return sum(map(is_pretrained, items))
