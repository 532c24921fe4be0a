"""The training, validation and test splits of an evaluation."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cpc.data.corpus import splits
from cpc.data.corpus.duplicates import DUPLICATE, mark_test_duplicates
from cpc.data.corpus.labels import Labels
from cpc.data.corpus.splits import TEST, TRAIN, VALID, ItemPartition, group_by_split
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.items import Item
from cpc.modality.recording import Intervals
from cpc.utils.strings import format_count

BY_RECORDING = "by recording"
_HELD_OUT_FRACTION = 0.2


@dataclass(frozen=True)
class EvaluationSplit:
    """Three disjoint lists of labeled items."""

    train: list[Item]
    valid: list[Item]
    test: list[Item]
    method: str
    """A description of how the test split was selected."""
    is_valid_from_train: bool
    """Whether `valid` was held out of the training split, so that a final fit may use both."""


def split_labeled_items(
    items: Sequence[Item],
    labels: Labels,
    margin: float,
    skipped: Container[str] = (),
    *,
    stratify: bool = True,
) -> EvaluationSplit:
    """Use the splits that `items` declare, and hold out a fifth for each missing split.

    A declared validation split serves as the test split if there is none. Items that duplicate a
    test item are excluded from the other splits.

    Args:
        items: Labeled items.
        labels: Their labels by item id.
        margin: Maximum number of seconds to discard where a recording is split by time.
        skipped: The ids of unusable items. The result is the same as if they were absent.
        stratify: Whether item labels are classes, of each of which a fifth is then held out.

    Raises:
        CPCError: If the items declare splits but no training split, or a split would be empty.
    """
    hold_out = partial(_hold_out_fraction, labels=labels, margin=margin, stratify=stratify)
    declared = group_by_split(items)
    duplicate_count = len(declared.pop(DUPLICATE, []))
    usable = {name: [i for i in declared[name] if i.id not in skipped] for name in declared}
    for name in (TRAIN, TEST):
        if name in usable and not usable[name]:
            raise make_no_usable_input_error(f"labeled items in the {name} split")
    train, valid, test = (usable.get(name, []) for name in (TRAIN, VALID, TEST))
    method = "as the data gives it"
    is_test_declared = bool(train and test)
    if len(usable) == 1 and not duplicate_count:
        (train, test), method = hold_out(usable.popitem()[1])
        valid = []
    elif not train:
        names = ", ".join(map(str, group_by_split(items)))
        raise CPCError(f"the labeled items have no training split, only: {names}")
    elif valid and not test:
        valid, test = [], valid
        method = "the data's validation split, as it has no test split"
    elif not test:
        (train, test), method = hold_out(train)
    if not is_test_declared:  # Corpus discovery has already checked a declared test split.
        duplicates = find_duplicates(train + valid, test)
        train, valid = ([i for i in subset if i.id not in duplicates] for subset in (train, valid))
        duplicate_count += len(duplicates)
    if duplicate_count:
        method += f", without {format_count(duplicate_count, 'duplicate')} of test items"
    if is_valid_from_train := bool(train and not valid):
        (train, valid), _ = hold_out(train)
    if not (train and valid and test):
        raise CPCError("too few labeled items to split: each class needs 3 distinct, usable items")
    return EvaluationSplit(train, valid, test, method, is_valid_from_train)


def split_train_eval(items: Sequence[Item]) -> ItemPartition:
    """Return the items to fit and the items to score, for a method that fits no labels.

    The items to score are the test split, or else the validation split. Items without any splits
    are all in both lists.
    """
    declared = group_by_split(items)
    fallback = declared.get(VALID) or [*items]
    return declared.get(TRAIN) or fallback, declared.get(TEST) or fallback


def find_duplicates(train: Sequence[Item], test: Sequence[Item]) -> set[str]:
    """Return the ids of the `train` items that share data with one of the `test` items."""
    items = [replace(i, split=TRAIN) for i in train] + [replace(i, split=TEST) for i in test]
    return {item.id for item in mark_test_duplicates(items) if item.split == DUPLICATE}


def make_class_getter(labels: Labels) -> Callable[[Item], str]:
    """Return a function from an item to its class, which is empty unless it has an item label."""
    return lambda item: label if isinstance(label := labels.get(item.id), str) else ""


def list_unit_keys(items: Sequence[Item]) -> dict[str, Callable[[Item], Hashable]]:
    """Return the keys by which `items` can be held out, by description and largest unit first."""
    keys: dict[str, Callable[[Item], Hashable]] = {}
    if any(item.group for item in items):
        keys["by group"] = lambda item: item.group or item.path
    if any(item.recording_index is not None for item in items):
        keys["by file"] = lambda item: item.path
    keys[BY_RECORDING] = lambda item: item.recording_key
    return keys


def _hold_out_fraction(
    items: Sequence[Item], labels: Labels, margin: float, stratify: bool
) -> tuple[ItemPartition, str]:
    """Hold out the largest units possible: groups, files, recordings, or each recording's end."""
    get_class = make_class_getter(labels if stratify else {})

    def get_end_time(item: Item) -> float:
        label = labels[item.id]
        return (
            min(item.end_or_inf, label.ends.max()) if isinstance(label, Intervals) else item.start
        )

    for method, key in list_unit_keys(items).items():
        retained, held_out = splits.split_by_unit(items, _HELD_OUT_FRACTION, key, get_class)
        # If the key is the label, each class has a single unit, and none can be held out.
        has_all_classes = {*map(get_class, held_out)} == {*map(get_class, retained)}
        if held_out and (has_all_classes or method == BY_RECORDING):
            return (retained, held_out), method
    partition = splits.split_by_time(items, _HELD_OUT_FRACTION, margin, get_end_time)
    return partition, "by time, with a margin"
