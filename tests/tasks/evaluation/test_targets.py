from pathlib import Path

import numpy as np
import pytest

from cpc import CPCError
from cpc.modality.items import Item
from cpc.modality.recording import Intervals
from cpc.tasks.evaluation.targets import resolve_targets

DECIMALS = [f"{index / 7:.3f}" for index in range(50)]


def resolve_labels(labels, task=None, *, is_group=False):
    items = [
        Item(str(index), Path(str(index)), group=label if is_group else None)
        for index, label in enumerate(labels)
    ]
    labels_by_id = dict(zip((item.id for item in items), labels, strict=True))
    skipped = {}
    return *resolve_targets(items, labels_by_id, skipped, "y", task), skipped


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["dog", "cat"] * 5, "classification"),
        (["0.5", "1.0", "1.5"] * 5, "classification"),
        (["tench, Tinca tinca", "goldfish", "shark, great white"] * 5, "classification"),
        (["Portland, Maine", "Portland, Oregon", "Salem, Oregon"] * 5, "classification"),
        (DECIMALS, "regression"),
        (DECIMALS * 5, "regression"),
        (DECIMALS[:12], "regression"),
        (["dog;cat", "dog", "cat"], "multilabel"),
        (["dog, cat", "dog", "cat"], "multilabel"),
        (["['dog', 'cat']", "['dog']", "[]"], "multilabel"),
    ],
)
def test_task_is_inferred(labels, expected):
    assert resolve_labels(labels)[0].task == expected


@pytest.mark.parametrize("template", ["{}", "{},5", "{}.5 kg"])
def test_many_rare_values_need_explicit_task(template):
    labels = [template.format(index) for index in range(100)]
    with pytest.raises(CPCError, match=r"100 distinct values.*task='regression'"):
        resolve_labels(labels)
    assert len(resolve_labels(labels, "classification")[0].names) == 100


def test_many_integer_classes_cause_warning_unless_they_are_groups(messages):
    labels = [str(index) for index in range(100)] * 5
    assert resolve_labels(labels, is_group=True)[0].task == "classification"
    assert not messages.text
    assert resolve_labels(labels)[0].task == "classification"
    assert "task='regression'" in messages.text


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        ([*DECIMALS, "unknown"], None, "has 'unknown'"),
        (["1", "1e999"], "regression", "has '1e999'"),
        (["1,200", "900"], "regression", "decimals or thousands"),
        (["1", "1.0", "NaN"], "regression", "2 distinct values"),
        (["[]"], "multilabel", "has 0"),
        (["a", "b"], "ranking", "must be one of"),
    ],
)
def test_invalid_targets_are_rejected(labels, task, message):
    with pytest.raises(CPCError, match=message):
        resolve_labels(labels, task)


def test_missing_regression_targets_are_dropped():
    space, items, labels, skipped = resolve_labels(["1,5", "NA", "-2e1"], "regression")
    assert ([item.id for item in items], [*skipped]) == (["0", "2"], ["1"])
    assert space.encode_labels([*labels.values()]).tolist() == [[1.5], [-20]]
    intervals = Intervals.of([(0, 1, "0.5"), (1, 2, "nan"), (2, 3, "0.7")], "")
    assert resolve_labels([intervals])[2]["0"].starts.tolist() == [0, 2]


@pytest.mark.parametrize(
    "labels", [["b; a", "b", ";"], ["a b", "b", "[]"], ['["a","b"]', "b", "[]"]]
)
def test_tags_are_encoded_as_mask(labels):
    space = resolve_labels(labels, "multilabel")[0]
    assert space.names == ("a", "b")
    np.testing.assert_array_equal(space.encode_labels(labels), [[1, 1], [0, 1], [0, 0]])
