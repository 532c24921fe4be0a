from dataclasses import replace
from pathlib import Path

import pytest

from cpc import CPCError
from cpc.modality.items import Item
from cpc.tasks.evaluation import folds as folds_module
from cpc.tasks.evaluation.folds import plan_splits

ITEMS = [
    Item(f"{group}/{n}", Path(f"{group}/{n}"), group=group, columns={"kind": "xy"[n % 2]})
    for group in "abcdefg"
    for n in range(10)
]
WITH_FOLDS = [replace(i, columns={**i.columns, "Fold": str(n % 3)}) for n, i in enumerate(ITEMS)]


def make_plan(items, folds=None, get_label=lambda item: item.columns["kind"], **options):
    labels = {item.id: get_label(item) for item in items}
    options = {"skipped": {}, "stratify": True} | options
    return plan_splits(items, labels, source="kind", folds=folds, margin=1, **options)


@pytest.mark.parametrize("folds", [None, 2, "7"])
def test_folds_partition_whole_groups_in_any_item_order(folds):
    plan = make_plan(ITEMS, folds)
    assert plan.method == f"{folds or 5} folds by group"
    assert sorted(plan.test_items, key=ITEMS.index) == ITEMS
    reordered = make_plan(ITEMS[::-1], folds)
    for name, split in plan.splits.items():
        groups = [{item.group for item in s} for s in (split.train, split.valid, split.test)]
        assert all(groups)
        assert sum(map(len, groups)) == 7
        assert {*split.test} == {*reordered.splits[name].test}


def test_folds_are_stratified_recordings_if_group_is_class():
    plan = make_plan(ITEMS, get_label=lambda item: item.group)
    for split in plan.splits.values():
        assert sorted(item.group for item in split.test) == sorted(2 * "abcdefg")


def test_every_fold_trains_on_both_classes_if_one_class_is_one_group():
    plan = make_plan(ITEMS, get_label=lambda item: str(item.group == "a"))
    assert plan.method == "5 folds by recording"
    for split in plan.splits.values():
        assert {item.group == "a" for item in split.train} == {False, True}


@pytest.mark.parametrize("folds", [None, "none"])
def test_groups_stay_whole_if_each_has_one_regression_target(folds):
    plan = make_plan(ITEMS, folds, lambda item: str(ord(item.group)), stratify=False)
    assert plan.method.endswith("by group")


def test_default_depends_on_size_and_group_count(monkeypatch):
    assert make_plan(ITEMS[:30]).method == "3 folds by group"
    assert make_plan(ITEMS, frame_count=10**6).folds is None
    monkeypatch.setattr(folds_module, "MAX_SMALL_ITEMS", 69)
    assert make_plan(ITEMS).folds is None
    assert make_plan(WITH_FOLDS).folds == "Fold"


def test_fold_column_is_used_by_default_and_empty_cells_are_skipped():
    skipped = {}
    plan = make_plan([ITEMS[0], *WITH_FOLDS[1:]], skipped=skipped)
    assert (plan.folds, plan.ignored_column, [*skipped]) == ("Fold", None, ["a/0"])
    for name, split in plan.splits.items():
        assert split.test == [item for item in WITH_FOLDS[1:] if item.columns["Fold"] == name]


def test_unused_fold_column_is_named():
    declared = [replace(i, split="test" if i.group == "a" else "train") for i in WITH_FOLDS]
    plans = make_plan(declared), make_plan(WITH_FOLDS, 4), make_plan(WITH_FOLDS[::3])
    assert [plan.folds for plan in plans] == [None, 4, 5]
    assert all(plan.method.endswith("ignoring the column 'Fold'") for plan in plans)
    assert "over all declared splits" in make_plan(declared, "fold").method


@pytest.mark.parametrize(
    ("folds", "message"),
    [(1, "at least 2"), (8, "only 7 parts"), ("age", r"column \(kind\)"), ("kind", "must differ")],
)
def test_invalid_folds_are_rejected(folds, message):
    with pytest.raises(CPCError, match=message):
        make_plan(ITEMS, folds)
