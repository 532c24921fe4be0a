"""The result of a probe, and its table and findings."""

from dataclasses import astuple, dataclass, field

import numpy as np
from numpy.typing import NDArray

from cpc.model.hub import PRETRAINED_PREFIX
from cpc.tasks.evaluation import metrics
from cpc.tasks.evaluation.confidence import Estimate
from cpc.tasks.evaluation.metrics import ClassScore, format_metric
from cpc.tasks.evaluation.results import (
    STORED,
    TRAINED,
    UNTRAINED,
    EvaluationResult,
    format_skipped_note,
)
from cpc.tasks.evaluation.targets import Task
from cpc.utils.strings import format_count, format_truncated_list

CONSTANT_BASELINES: dict[Task, str] = {
    "classification": "majority",
    "regression": "mean",
    "multilabel": "chance",
}
"""The result key of the prediction that uses no features."""
_MAX_LISTED_FOLDS = 10
_LISTED_CLASS_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class ProbeResult(EvaluationResult):
    """The result of `cpc.probe`.

    Each metric maps the name of the features to its score: a constant prediction, each baseline,
    `untrained`, the pretrained model and `trained`. The metrics of other tasks are empty. With
    folds, a score is computed over the test predictions of all folds together.
    """

    task: Task = "classification"
    accuracy: dict[str, Estimate] = field(default_factory=dict)
    """For classification, from 0 to 1."""
    balanced_accuracy: dict[str, Estimate] = field(default_factory=dict)
    """For classification: the mean recall of the test classes."""
    r2: dict[str, Estimate] = field(default_factory=dict)
    """For regression: the coefficient of determination, which is at most 1."""
    mean_absolute_error: dict[str, Estimate] = field(default_factory=dict)
    """For regression, in the unit of the labels."""
    average_precision: dict[str, Estimate] = field(default_factory=dict)
    """For multilabel: the mean over the tags that occur in the test examples, from 0 to 1."""
    gain: dict[str, Estimate]
    """The main metric of the probed features minus each other one, on the same examples."""
    per_class: dict[str, ClassScore] = field(default_factory=dict)
    """The scores of the probed features for each class or tag."""
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)
    """Their nonzero counts by true and then by predicted class. See also `confusion_matrix`."""
    folds: int | str | None = None
    """The number of folds or their column, or None for a single split."""
    per_fold: dict[str, dict[str, float]] = field(default_factory=dict)
    """The main metric by features and then by fold, where it is defined."""
    classifier: str
    """`linear` or `neighbours`."""
    chosen: dict[str, float]
    """The L2 penalty or number of neighbors that validation selected: with folds, the median."""
    unit: str
    """What one example is: `frame` or `item`."""
    classes: int
    """The number of fitted classes or tags, or 0 for regression."""
    examples: dict[str, int]
    """The number of examples in `train`, `valid` (means over folds) and `test` (their sum)."""
    split: str
    """A description of how the test split was selected."""
    test_items: int
    test_items_pretrained: int | None
    """The number of test items that pretraining used, or None if the run does not record it."""
    data: str
    data_options: dict[str, str] = field(default_factory=dict)
    """The options with which `data` was read, such as `path_column`."""
    labels: str
    tier: str | None
    layer: str | None
    pool: str
    model: str | None
    """The digest of the model's settings and weights, or None for stored features."""
    test_groups: list[str] = field(default_factory=list)
    """The groups of the test split, such as speakers, if none of them was trained on."""
    group_column: str | None = None
    """The column that defines the groups, if a column does."""

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """Counts with a row per true and a column per predicted class, ordered as `per_class`."""
        indices = {
            name: index for index, name in enumerate(self.per_class if self.confusion else ())
        }
        matrix = np.zeros((len(indices), len(indices)), np.int64)
        for name, counts in self.confusion.items():
            matrix[indices[name], [*map(indices.__getitem__, counts)]] = [*counts.values()]
        return matrix

    @property
    def primary_metric(self) -> str:
        """The name of the task's main metric: `accuracy`, `r2` or `average_precision`."""
        return metrics.PRIMARY_METRICS[self.task]

    def get_metrics(self) -> dict[str, dict[str, Estimate]]:
        """Return the scores of the task by metric, with the main metric first."""
        return {name: scores for name in metrics.METRIC_TITLES if (scores := getattr(self, name))}

    def format_heading(self) -> str:
        tested = format_count(self.examples["test"], self.unit)
        kind = "Linear" if self.classifier == "linear" else "Nearest-neighbor"
        target = {
            "classification": f"{self.classes} classes",
            "regression": "a continuous target",
            "multilabel": format_count(self.classes, "tag"),
        }[self.task]
        return f"{kind} probe of {target}, tested on {tested}. Split: {self.split}."

    def format_rows(self) -> list[tuple[str, ...]]:
        scores = self.get_metrics()
        primary, *secondary = scores
        titles = [metrics.METRIC_TITLES[metric] for metric in scores]
        rows = [("Features", titles[0], "95% interval", *titles[1:])]
        for name, score in scores[primary].items():
            value, low, high = (format_metric(primary, x) for x in astuple(score))
            details = (format_metric(metric, scores[metric][name].value) for metric in secondary)
            rows.append((name, value, f"{low} to {high}".replace("%", ""), *details))
        return rows

    def format_class_rows(self) -> list[tuple[str, ...]]:
        """Return a table of `per_class`, starting with its header."""
        columns = {"Precision": "precision", "Recall": "recall", "F1": "f1"}
        if self.task == "multilabel":
            columns = {"Average precision": "average_precision"}
        rows = [("Tag" if self.task == "multilabel" else "Class", "Examples", *columns)]
        for name, score in self.per_class.items():
            values = (getattr(score, attribute) for attribute in columns.values())
            cells = ("" if value is None else f"{value:.1%}" for value in values)
            rows.append((name, f"{score.support:,}", *cells))
        return rows

    def format_findings(self) -> list[str]:
        lines = [self._format_verdict()] if UNTRAINED in self.gain else []
        lines += [
            f"Against the pretrained model: {self._format_gain(name)}."
            for name in self.gain
            if name.startswith(PRETRAINED_PREFIX)
        ]
        lines += [self._format_overlap()] if self.model else []
        lines += self._format_folds() + self._format_lowest_classes() + self._format_groups()
        return lines + format_skipped_note(self.skipped)

    def _format_folds(self) -> list[str]:
        scores = self.per_fold.get(TRAINED if self.model else STORED, {})
        if not 0 < len(scores) <= _MAX_LISTED_FOLDS:
            return []
        values = ", ".join(format_metric(self.primary_metric, x) for x in scores.values())
        return [f"{metrics.METRIC_TITLES[self.primary_metric]} by fold: {values}."]

    def _format_lowest_classes(self) -> list[str]:
        attribute = "average_precision" if self.task == "multilabel" else "recall"
        scores = [(getattr(s, attribute), name) for name, s in self.per_class.items() if s.support]
        lowest = [f"{n} {x:.1%}" for x, n in sorted(scores)[:_LISTED_CLASS_COUNT] if x < 0.9995]
        return [f"Lowest {attribute.replace('_', ' ')}: {', '.join(lowest)}."] if lowest else []

    def _format_groups(self) -> list[str]:
        if not (groups := self.test_groups):
            return []
        column = f" of the column {self.group_column!r}" if self.group_column else ""
        names = format_truncated_list(groups, 5)
        subject = "The test folds have" if self.folds else "The test split has"
        lines = [f"{subject} {format_count(len(groups), 'unseen group')}{column}: {names}."]
        if len(groups) == 1:
            lines.append("One group cannot show how groups vary, so the intervals are wide.")
        return lines

    def _format_verdict(self) -> str:
        gain = self.gain[UNTRAINED]
        verdict = "helped" if gain.low > 0 else "hurt" if gain.high < 0 else None
        if len(self.test_groups) == 1:
            verdict = "cannot be judged on one test group"
        gains = ", ".join(
            self._format_gain(name)
            for name in reversed(self.gain)
            if name != CONSTANT_BASELINES[self.task] and not name.startswith(PRETRAINED_PREFIX)
        )
        return f"Pretraining {verdict or 'made no clear difference'}: {gains}."

    def _format_gain(self, name: str) -> str:
        is_r2 = self.task == "regression"
        value, low, high = (
            f"{x:+.3f}" if is_r2 else f"{100 * x:+.1f}" for x in astuple(self.gain[name])
        )
        return f"{value} {'in R2' if is_r2 else 'points'} over {name} ({low} to {high})"

    def _format_overlap(self) -> str:
        tested = format_count(self.test_items, "test item")
        if (overlap := self.test_items_pretrained) is None:
            return "The run does not list all its data, so test items may have been among it."
        if overlap:
            return f"The model was pretrained on {overlap:,} of the {tested}, without labels."
        return f"Pretraining learned from none of the {tested}."
