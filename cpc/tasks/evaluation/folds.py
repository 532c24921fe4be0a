"""The choice between one split and cross-validation, and the assignment of items to folds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cpc.data.corpus.duplicates import DUPLICATE
from cpc.data.corpus.labels import Labels
from cpc.data.corpus.splits import TEST, TRAIN, VALID, group_by_split
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.tasks.evaluation import splits
from cpc.tasks.evaluation.splits import EvaluationSplit
from cpc.utils.files import hash_json
from cpc.utils.strings import format_count

DEFAULT_FOLD_COUNT = 5
NO_FOLDS = "none"
"""The value of `folds` that selects a single split."""
FOLD_COLUMNS = ("fold", "folds", "kfold", "cv_fold", "fold_id")
MAX_SMALL_ITEMS, MAX_SMALL_FRAMES = 2000, 30_000
"""Data of at most this many labeled items and frames is cross-validated by default."""

type _Folds = dict[str, list[Item]]
"""The items of each fold, by the fold's name."""


@dataclass(frozen=True)
class SplitPlan:
    """The splits of an evaluation: a single one, or one for each fold."""

    splits: dict[str, EvaluationSplit]
    """By the name of the test fold. A fold's validation split may be empty."""
    method: str
    """A description of how the test items were selected."""
    folds: int | str | None = None
    """The number of folds or their column, or None for a single split."""
    ignored_column: str | None = None
    """A fold column that the data has and the plan does not use."""

    @property
    def test_items(self) -> list[Item]:
        """The test items of all splits, in order. With folds, these are all of the items."""
        return [item for split in self.splits.values() for item in split.test]


def plan_splits(
    items: Sequence[Item],
    labels: Labels,
    skipped: dict[str, SkippedItem],
    *,
    source: str | Path,
    folds: int | str | None,
    margin: float,
    stratify: bool,
    frame_count: float = 0,
) -> SplitPlan:
    """Select the splits of an evaluation.

    By default, a declared test or validation split is used, or else a fold column, or else
    `DEFAULT_FOLD_COUNT` folds if the data is small, or else a held-out fifth.

    Args:
        items: Labeled items.
        labels: Their labels by item id.
        skipped: Unusable items, which do not affect the plan. Items without a fold are added.
        source: The user's `labels` argument.
        folds: A column, a number of folds, `NO_FOLDS`, or None for the default.
        margin: Maximum number of seconds to discard where a recording is split by time.
        stratify: Whether item labels are classes, which are then distributed evenly.
        frame_count: The number of labeled frames, if frames are the examples.

    Raises:
        CPCError: If `folds` is invalid, or there are too few items to split.
    """
    fold_column = find_fold_column(items, source)
    declared = group_by_split(items)
    has_held_out_split = len(declared) > 1 and not {TEST, VALID}.isdisjoint(declared)
    candidates = [item for item in items if item.split != DUPLICATE]
    if folds is None:
        if has_held_out_split:
            folds = NO_FOLDS
        elif fold_column and len({i.columns.get(fold_column) for i in items} - {None, ""}) > 1:
            folds = fold_column
        if folds is None and len(declared) > 1:
            candidates = declared.get(TRAIN, [])
    else:
        folds = _parse_folds(folds, items, source)
    candidates = [item for item in candidates if item.id not in skipped]
    get_class = splits.make_class_getter(labels if stratify else {})

    items_by_fold: _Folds = {}
    if isinstance(folds, str) and folds != NO_FOLDS:
        items_by_fold = _read_folds(candidates, folds, skipped)
        method = f"of the column {folds!r}"
    elif isinstance(folds, int):
        method, units = _select_units(candidates, get_class)
        if len(units) < folds:
            raise CPCError(
                f"`{folds=}` is too many: the labeled items can be divided {method} into only "
                f"{format_count(len(units), 'part')}. Pass fewer folds, a column or `folds='none'`"
            )
        items_by_fold = _assign_folds(units, folds, get_class)
    elif folds is None and len(candidates) <= MAX_SMALL_ITEMS and frame_count <= MAX_SMALL_FRAMES:
        method, units = _select_units(candidates, get_class)
        if len(units) >= (DEFAULT_FOLD_COUNT if method == splits.BY_RECORDING else 2):
            folds = min(DEFAULT_FOLD_COUNT, len(units))
            items_by_fold = _assign_folds(units, folds, get_class)

    if items_by_fold:
        fold_splits, duplicate_count = _build_fold_splits(items_by_fold, get_class)
        method = f"{len(items_by_fold)} folds {method}"
        if has_held_out_split:
            method += ", over all declared splits"
        if duplicate_count:
            method += f", without {format_count(duplicate_count, 'duplicate')} of test items"
        plan = SplitPlan(fold_splits, method, folds)
    else:
        split = splits.split_labeled_items(items, labels, margin, skipped, stratify=stratify)
        plan = SplitPlan({TEST: split}, split.method)
    if fold_column in (None, plan.folds):
        return plan
    method = f"{plan.method}, ignoring the column {fold_column!r}"
    return replace(plan, method=method, ignored_column=fold_column)


def find_fold_column(items: Sequence[Item], source: str | Path) -> str | None:
    """Return the first of `FOLD_COLUMNS` that has values and is not the label `source`."""
    columns = _list_columns(items)
    names = (columns[n] for n in FOLD_COLUMNS if n in columns and n != str(source).casefold())
    return next((name for name in names if any(i.columns.get(name) for i in items)), None)


def _list_columns(items: Sequence[Item]) -> dict[str, str]:
    """Return the names of the items' columns, by their casefolded form."""
    names = dict.fromkeys(name for item in items for name in item.columns)
    return {name.casefold(): name for name in names}


def _parse_folds(folds: int | str, items: Sequence[Item], source: str | Path) -> int | str:
    """Return a number of folds, `NO_FOLDS`, or a column's name as the data spells it."""
    columns, text = _list_columns(items), str(folds).casefold()
    if text.removeprefix("-").isdecimal():
        if int(text) < 2:
            raise CPCError(f"`folds={text}` must be at least 2: for one split, pass `folds='none'`")
        return int(text)
    if text == NO_FOLDS:
        return NO_FOLDS
    if text not in columns:
        choices = f" ({', '.join(columns.values())})" if columns else ""
        raise CPCError(f"`{folds=}` must be a number, {NO_FOLDS}, or a column{choices}")
    if text == str(source).casefold():
        raise CPCError(f"`{folds=}` must differ from `labels`, or no test label is trained on")
    return columns[text]


def _read_folds(items: Sequence[Item], column: str, skipped: dict[str, SkippedItem]) -> _Folds:
    """Group `items` by their cells in `column`, and add those with an empty cell to `skipped`."""
    if not items:
        raise make_no_usable_input_error("labeled items")
    folds = defaultdict(list)
    for item in items:
        folds[item.columns.get(column, "")].append(item)
    unassigned = folds.pop("", [])
    if len(folds) < 2:
        raise CPCError(
            f"the column {column!r} defines {format_count(len(folds), 'fold')}, but at least 2 are "
            f"needed: pass `folds={DEFAULT_FOLD_COUNT}` or `folds='none'`"
        )
    skipped |= {item.id: skip_item(item, f"its cell in {column!r} is empty") for item in unassigned}
    return {name: folds[name] for name in sorted(folds, key=lambda name: (len(name), name))}


def _select_units(
    items: Sequence[Item], get_class: Callable[[Item], str]
) -> tuple[str, list[list[Item]]]:
    """Divide `items` into the largest units of which most classes have several.

    If the group is the label, a held-out group would have an unseen class, so smaller units are
    used. If there are none, all items are one unit.
    """
    for method, get_key in splits.list_unit_keys(items).items():
        units: dict[Hashable, list[Item]] = defaultdict(list)
        for item in items:
            units[get_key(item)].append(item)
        unit_counts = Counter(name for unit in units.values() for name in {*map(get_class, unit)})
        if 2 * sum(count > 1 for count in unit_counts.values()) > len(unit_counts):
            return method, [*units.values()]
    return splits.BY_RECORDING, [[*items]]


def _assign_folds(
    units: Sequence[list[Item]], fold_count: int, get_class: Callable[[Item], str]
) -> _Folds:
    """Put each unit, largest first, in the fold with the fewest items of its stratum.

    The assignment depends only on the item ids: not on their order, a seed or the files' location.
    """
    folds: list[list[Item]] = [[] for _ in range(fold_count)]
    sizes_by_stratum: dict[str | None, list[int]] = defaultdict(lambda: [0] * fold_count)
    for unit in sorted(units, key=lambda unit: (-len(unit), hash_json(min(i.id for i in unit)))):
        classes = {*map(get_class, unit)}
        sizes = sizes_by_stratum[classes.pop() if len(classes) == 1 else None]
        *_, index = min(zip(sizes, map(len, folds), range(fold_count), strict=True))
        sizes[index] += len(unit)
        folds[index] += unit
    return {str(index): fold for index, fold in enumerate(folds, 1)}


def _build_fold_splits(
    folds: _Folds, get_class: Callable[[Item], str]
) -> tuple[dict[str, EvaluationSplit], int]:
    """Return the split of each test fold, and the number of items that any of them excludes.

    The following folds, about a fifth of the data, are the validation split, so that it is as
    independent of the training split as the test fold is.
    """
    fold_splits = {}
    all_duplicates: set[str] = set()
    lists = [*folds.values()]
    valid_fold_count = max(1, round(len(folds) / DEFAULT_FOLD_COUNT))
    for index, (name, test) in enumerate(folds.items()):
        remaining = lists[index + 1 :] + lists[:index]
        duplicates = splits.find_duplicates([item for fold in remaining for item in fold], test)
        all_duplicates |= duplicates
        remaining = [[item for item in fold if item.id not in duplicates] for fold in remaining]
        if len(remaining) == 1:
            units = _select_units(remaining[0], get_class)[1]
            remaining = [*_assign_folds(units, DEFAULT_FOLD_COUNT, get_class).values()]
        valid = [item for fold in remaining[:valid_fold_count] for item in fold]
        train = [item for fold in remaining[valid_fold_count:] for item in fold]
        if not train:
            train, valid = valid, train
        if not train:
            raise CPCError(f"every item outside the fold {name!r} duplicates an item in it")
        fold_splits[name] = EvaluationSplit(train, valid, test, name, is_valid_from_train=True)
    return fold_splits, len(all_duplicates)
