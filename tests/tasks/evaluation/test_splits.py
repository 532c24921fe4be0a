from pathlib import Path

import pytest

from cpc import CPCError
from cpc.modality.items import Item
from cpc.modality.recording import Intervals
from cpc.tasks.evaluation.splits import split_labeled_items

ITEMS = [Item(f"{g}/{n}", Path(f"{g}/{n}"), group=g) for g in "abcdef" for n in range(6)]


def test_split_holds_out_whole_groups():
    split = split_labeled_items(ITEMS, {item.id: str(n % 2) for n, item in enumerate(ITEMS)}, 1)
    groups = [{item.group for item in items} for items in (split.train, split.valid, split.test)]
    assert (split.method, sum(map(len, groups))) == ("by group", 6)


def test_split_holds_out_recordings_if_group_is_label():
    split = split_labeled_items(ITEMS, {item.id: item.group for item in ITEMS}, 1)
    assert split.method == "by recording"
    assert {item.group for item in split.test} == {item.group for item in split.train}
    assert not set(split.test) & set(split.train + split.valid)


def test_split_divides_single_recording_by_time_with_margin():
    labels = {"a/0": Intervals.of([(0, 50, "x"), (50, 100, "y")], "")}
    split = split_labeled_items(ITEMS[:1], labels, margin=1)
    (train,), (valid,), (test,) = split.train, split.valid, split.test
    assert (test.start - valid.end, valid.start - train.end) == pytest.approx((1, 1))


def test_split_preserves_declared_splits():
    items = [Item(str(n), Path(str(n)), split="test" if n < 3 else "train") for n in range(12)]
    split = split_labeled_items(items, {item.id: "x" for item in items}, 1)
    assert split.test == items[:3]
    assert sorted(split.train + split.valid, key=items.index) == items[3:]


def test_split_rejects_too_few_items():
    with pytest.raises(CPCError, match="too few"):
        split_labeled_items(ITEMS[:2], {"a/0": "x", "a/1": "y"}, 1)
