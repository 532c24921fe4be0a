"""Detection of test data that also occurs in the training or validation split."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path

from cpc.data.corpus.splits import TEST, TRAIN, VALID
from cpc.modality.items import Item
from cpc.utils.files import hash_file
from cpc.utils.logging import logger
from cpc.utils.strings import format_count

DUPLICATE = "duplicate"
"""The split of an item that repeats test data. Nothing is trained or scored on it."""
_MIN_TEXT_LENGTH = 40
"""Shorter texts, such as class names, recur without being copies."""
_OVERLAP_TOLERANCE = 0.001
"""Seconds by which adjacent segments may overlap because their times were rounded."""


def mark_test_duplicates(items: Sequence[Item]) -> list[Item]:
    """Move each training or validation item that shares data with a test item to `DUPLICATE`.

    Items share data if they have the same text, or cover overlapping times and channels of one
    file or of identical files.
    """
    if not any(item.split == TEST for item in items):
        return list(items)
    groups = [[item for item in items if item.split in (None, TRAIN, VALID, TEST) and item.on_disk]]
    get_size, hash_middle, hash_once = cache(os.path.getsize), cache(_hash_middle), cache(hash_file)
    # Each key is more expensive than the one before, and is computed only where that one collides.
    groups = _refine_groups(groups, lambda item: get_size(item.path) or item.path)
    groups = _refine_groups(groups, lambda item: (hash_middle(item.path), item.recording_index))
    groups = [group for group in groups if any(_find_test_overlaps(group))]
    groups = _refine_groups(groups, lambda item: item.hash_contents(hash_once))
    duplicates = {item.id for group in groups for item in _find_test_overlaps(group)}
    texts = {i.text for i in items if i.split == TEST and len(i.text) >= _MIN_TEXT_LENGTH}
    duplicates |= {i.id for i in items if i.split in (None, TRAIN, VALID) and i.text in texts}
    if duplicates:
        count = format_count(len(duplicates), "item")
        logger.warning(
            "Set aside %s that the test split also has, such as %s.", count, min(duplicates)
        )
    return [replace(item, split=DUPLICATE) if item.id in duplicates else item for item in items]


def _refine_groups(
    groups: list[list[Item]], get_key: Callable[[Item], Hashable]
) -> list[list[Item]]:
    """Divide `groups` by key, and keep those that have both test items and other items."""
    refined = defaultdict(list)
    for index, group in enumerate(groups):
        for item in group:
            try:
                key = get_key(item)
            except OSError:  # The recordings of stored features need not exist.
                key = item.recording_key
            refined[index, key].append(item)
    return [group for group in refined.values() if len({i.split == TEST for i in group}) == 2]


def _hash_middle(path: Path) -> int:
    with open(path, "rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hash(file.read(1024))


def _find_test_overlaps(items: list[Item]) -> Iterator[Item]:
    """Yield the non-test `items` of one recording that overlap one of its test items."""
    tests = defaultdict(list)
    for item in sorted(items, key=lambda item: item.start):
        if item.split == TEST:
            tests[item.channels].append(item)
    for channels, segments in tests.items():
        starts = [segment.start + _OVERLAP_TOLERANCE for segment in segments]
        max_ends = [0, *accumulate((s.end_or_inf - _OVERLAP_TOLERANCE for s in segments), max)]
        for item in items:
            is_disjoint = channels and item.channels and set(channels).isdisjoint(item.channels)
            overlaps = item.start < max_ends[bisect_left(starts, item.end_or_inf)]
            if item.split != TEST and overlaps and not is_disjoint:
                yield item
