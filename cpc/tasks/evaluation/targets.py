"""The supervised task that labels define, and their conversion from text to numeric targets."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from cpc.data.corpus.labels import DIRECTORY_LABELS, Labels
from cpc.errors import CPCError
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.modality.recording import Intervals
from cpc.utils.logging import logger

type Task = Literal["classification", "regression", "multilabel"]

TASKS: tuple[Task, ...] = get_args(Task.__value__)
MAX_CLASSES = 10_000
_MAX_NUMERIC_CLASSES = 20
"""Up to this many distinct numbers are taken to be classes without further evidence."""
_MAX_NUMERIC_FRAME_CLASSES = 100
"""The same limit for integers that label intervals, which are usually the ids of symbols."""
_MIN_NUMERIC_FRACTION = 0.8
"""The fraction of distinct labels that must be numbers, so that a typo does not change the task."""
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING_VALUES = frozenset({"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-"})
_TAG_SEPARATORS = ";|,"
_MAX_MAGNITUDE = 1e18
"""The square of a larger target overflows float32."""


@dataclass(frozen=True)
class TargetSpace:
    """A task with the names of its outputs."""

    task: Task
    names: tuple[str, ...]
    """The sorted classes or tags. For regression, the name of the one target."""
    separator: str | None = None
    """The character between the tags of a label, or None for whitespace."""

    def encode_labels(self, labels: Sequence[str] | NDArray[np.str_]) -> NDArray[Any]:
        """Convert labels to targets.

        Returns:
            For classification, int64 indices into `names` with shape `(rows,)`, and -1 for an
            unknown class. Otherwise shape `(rows, len(names))`: float64 values for regression, or
            a boolean mask of tags for multilabel.
        """
        distinct, inverse = np.unique_inverse(np.asarray(labels, np.str_))
        index_by_name = {name: index for index, name in enumerate(self.names)}
        targets: NDArray[Any]
        if self.task == "classification":
            targets = np.array([index_by_name.get(s, -1) for s in distinct.tolist()], np.int64)
        elif self.task == "regression":
            targets = np.array([*map(_parse_number, distinct.tolist())], np.float64)[:, None]
        else:
            targets = np.zeros((len(distinct), len(self.names)), np.bool_)
            for row, label in zip(targets, distinct.tolist(), strict=True):
                tags = _split_tags(label, self.separator) & index_by_name.keys()
                row[[index_by_name[tag] for tag in tags]] = True
        return np.asarray(targets[inverse])


def resolve_targets(
    items: Sequence[Item],
    labels: Labels,
    skipped: dict[str, SkippedItem],
    source: str | Path,
    task: str | None,
) -> tuple[TargetSpace, list[Item], Labels]:
    """Determine the task, and validate the labels for it.

    Args:
        items: Labeled items.
        labels: Their labels by item id.
        skipped: Receives the items whose regression target is missing, such as `NaN`.
        source: The user's `labels` argument, for messages.
        task: One of `TASKS`, or None to infer it from the labels.

    Returns:
        The target space, and the items and labels without missing values.

    Raises:
        CPCError: If `task` is unknown, the labels do not suit it, or it cannot be inferred.
    """
    argument = f"`labels={str(source)!r}`"
    counts = _count_labels(labels[item.id] for item in items)
    if task is None:
        is_group = all(labels[item.id] == item.group for item in items)
        if is_group or source in (DIRECTORY_LABELS, "folder"):
            task = "classification"
        else:
            task = _infer_task(counts, argument, isinstance(labels[items[0].id], Intervals))
        if task != "classification":
            logger.info("Inferred `task=%r` from the values of %s.", task, argument)
    if task == "classification":
        return TargetSpace("classification", tuple(sorted(counts))), [*items], labels
    if task == "multilabel":
        separator = _find_separator(counts)
        tags = {tag for label in counts for tag in _split_tags(label, separator)}
        if not 1 <= len(tags) <= MAX_CLASSES:
            raise CPCError(f"{argument} must have 1 to {MAX_CLASSES:,} tags, but has {len(tags):,}")
        return TargetSpace("multilabel", tuple(sorted(tags)), separator), [*items], labels
    if task != "regression":
        raise CPCError(f"`{task=}` must be one of {', '.join(TASKS)}")
    missing = {label for label in counts if label.casefold() in _MISSING_VALUES}
    _validate_numbers(counts.keys() - missing, argument)
    retained: dict[str, Any] = {}
    for item in items:
        if label := _drop_labels(item, labels[item.id], missing):
            retained[item.id] = label
        else:
            skipped[item.id] = skip_item(item, "its target value is missing")
    space = TargetSpace("regression", (Path(source).name,))
    return space, [item for item in items if item.id in retained], retained


def _count_labels(labels: Iterable[str | Intervals]) -> Counter[str]:
    """Count the items or intervals with each label."""
    counts: Counter[str] = Counter()
    for label in labels:
        counts.update([label] if isinstance(label, str) else label.labels.tolist())
    return counts


def _infer_task(counts: Counter[str], argument: str, has_intervals: bool) -> Task:
    """Infer the task from the frequency of each label. Raises `CPCError` if it is ambiguous."""
    numeric_values = [label for label in counts if _NUMBER.fullmatch(label)]
    present_count = sum(label.casefold() not in _MISSING_VALUES for label in counts)
    is_numeric = (
        bool(numeric_values) and len(numeric_values) >= _MIN_NUMERIC_FRACTION * present_count
    )
    has_commas = any("," in label for label in numeric_values)  # `1,5` is a decimal or two tags.
    has_fractions = any(_parse_number(label) % 1 for label in numeric_values)
    has_rare_values = median(counts.values()) < 3
    has_many_values = len(counts) > _MAX_NUMERIC_CLASSES
    if is_numeric and has_fractions and not has_commas and (has_many_values or has_rare_values):
        return "regression"
    if not is_numeric and _has_shared_tags(counts):
        return "multilabel"
    description = f"{argument} has {len(counts):,} distinct values among {counts.total():,} labels"
    is_mostly_unique = 2 * [*counts.values()].count(1) > counts.total()
    if has_many_values and (is_mostly_unique or (is_numeric and (has_rare_values or has_commas))):
        raise CPCError(
            f"{description}, so the task is ambiguous: pass `task='regression'`, "
            "`task='multilabel'` or `task='classification'`"
        )
    max_classes = _MAX_NUMERIC_FRAME_CLASSES if has_intervals else _MAX_NUMERIC_CLASSES
    if is_numeric and len(counts) > max_classes:
        logger.warning(
            "%s, which are treated as classes. For a quantity, pass `task='regression'`.",
            description,
        )
    return "classification"


def _has_shared_tags(labels: Collection[str]) -> bool:
    """Return whether the distinct `labels` are combinations of tags.

    Class names may contain a separator too, but their parts rarely recur in other names.
    """
    if (separator := _find_separator(labels)) is None:
        return False
    tag_sets = [_split_tags(label, separator) for label in labels]
    tag_counts = Counter(tag for tags in tag_sets for tag in tags)
    if separator == "," and len({*map(len, tag_sets)}) == 1:  # As in `Portland, Maine`.
        return False
    return 2 * sum(count > 1 for count in tag_counts.values()) >= len(tag_counts) > 0


def _find_separator(labels: Collection[str]) -> str | None:
    """Return the first of `_TAG_SEPARATORS` that any label contains."""
    return next((s for s in _TAG_SEPARATORS if any(s in label for label in labels)), None)


def _split_tags(label: str, separator: str | None) -> set[str]:
    """Return the tags in `label`, which may be written as a JSON or Python list."""
    if label.startswith("[") and label.endswith("]"):
        return {tag.strip(" '\"") for tag in label[1:-1].split(",")} - {""}
    return {tag.strip() for tag in label.split(separator)} - {""}


def _parse_number(label: str) -> float:
    """Parse a number with a decimal point or comma, or return NaN."""
    return float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else np.nan


def _validate_numbers(labels: Collection[str], argument: str) -> None:
    """Raise `CPCError` unless the distinct `labels` are at least two unambiguous numbers."""
    if invalid := [label for label in labels if not abs(_parse_number(label)) < _MAX_MAGNITUDE]:
        raise CPCError(
            f"regression needs numbers of magnitude below {_MAX_MAGNITUDE:g}, but {argument} has "
            f"{min(invalid)!r}: correct it, or pass `task='classification'`"
        )
    with_commas = sorted(label for label in labels if "," in label)
    if with_commas and all(map(_THOUSANDS.fullmatch, with_commas)):
        raise CPCError(
            f"the comma in {with_commas[0]!r} of {argument} could mark decimals or thousands: "
            "use a point, or remove it"
        )
    if len({*map(_parse_number, labels)}) < 2:
        raise CPCError(f"regression needs at least 2 distinct values in {argument}")


def _drop_labels(item: Item, label: str | Intervals, excluded: set[str]) -> str | Intervals | None:
    """Return `label` without the `excluded` values, or None if nothing then labels `item`."""
    if isinstance(label, str):
        return None if label in excluded else label
    keep_mask = ~np.isin(label.labels, [*excluded])
    retained = Intervals(label.starts[keep_mask], label.ends[keep_mask], label.labels[keep_mask])
    return retained if retained.get_labeled_seconds(item.start, item.end_or_inf) > 0 else None
