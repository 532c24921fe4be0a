"""Sampling a fraction of the labels, and the result of a sweep over several fractions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
lazy from matplotlib.figure import Figure

from cpc.data.corpus.labels import Labels
from cpc.modality.items import Item
from cpc.modality.recording import Intervals
from cpc.tasks.evaluation.metrics import METRIC_TITLES, PRIMARY_METRICS, format_metric
from cpc.tasks.evaluation.targets import Task
from cpc.tasks.finetuning.checkpoint import RESULTS_FILENAME
from cpc.utils.files import atomic_write, write_json
from cpc.utils.strings import format_count

PLOT_FILENAME = "accuracy.png"


@dataclass(frozen=True)
class Annotation:
    """One label, for an item or for an interval of it. Label fractions count annotations."""

    item: Item
    label: str
    interval: tuple[float, float] | None = None
    """The start and end in seconds, or None if the label applies to the whole item."""


def list_annotations(items: Sequence[Item], labels: Labels) -> list[Annotation]:
    """Return the annotations of `items`, with each interval clipped to its item."""
    annotations = []
    for item in items:
        if isinstance(target := labels[item.id], str):
            annotations.append(Annotation(item, target))
            continue
        starts, ends = np.clip([target.starts, target.ends], item.start, item.end_or_inf).tolist()
        for label, start, end in zip(target.labels.tolist(), starts, ends, strict=True):
            if start < end:
                annotations.append(Annotation(item, label, (start, end)))
    return annotations


def sample_annotations(
    annotations: Sequence[Annotation], fraction: float, seed: int, stratify: bool = True
) -> tuple[list[Annotation], list[Annotation]]:
    """Return a sample of `annotations` and the remainder, both in their given order.

    With `stratify`, the sample has `fraction` of each class, and at least one annotation of each.
    For one `seed`, a larger fraction's sample contains a smaller fraction's.
    """
    indices_by_class = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(annotations)).tolist():
        indices_by_class[annotations[index].label if stratify else ""].append(index)
    selected: set[int] = set()
    for indices in indices_by_class.values():
        selected.update(indices[: max(1, round(fraction * len(indices)))])
    remainder = [annotation for i, annotation in enumerate(annotations) if i not in selected]
    return [annotations[index] for index in sorted(selected)], remainder


def group_by_item(annotations: Sequence[Annotation]) -> tuple[list[Item], Labels]:
    """Return the annotated items, and labels that hold only `annotations`."""
    items = list({annotation.item.id: annotation.item for annotation in annotations}.values())
    intervals = defaultdict(list)
    for annotation in annotations:
        if annotation.interval:
            intervals[annotation.item.id].append((*annotation.interval, annotation.label))
    if intervals:
        return items, {name: Intervals.of(entries, name) for name, entries in intervals.items()}
    return items, {annotation.item.id: annotation.label for annotation in annotations}


@dataclass(frozen=True)
class SweepPoint:
    """The test scores at one fraction of the labels."""

    share: float
    """The fraction of the training labels that was used."""
    labels: int
    """The number of annotations in that fraction."""
    pretrained: float
    """The primary metric of the task: accuracy, R2 or mean average precision."""
    scratch: float | None
    """That metric for the same network trained from scratch, or None for a single fraction."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Every metric of the pretrained network, by name."""


@dataclass(frozen=True)
class SweepResult:
    """The result of `cpc.finetune` for a classifier."""

    points: list[SweepPoint]
    """One point for each fraction of the labels, in ascending order."""
    frozen: bool
    unit: str
    """What one label covers: an `item` or an `interval`. Intervals are scored frame by frame."""
    tested: int
    split: str
    skipped: list[str]
    task: Task = "classification"

    def format_label_savings(self, point: SweepPoint) -> str:
        """Format how many times more labels training from scratch needs to match `point`.

        The ratio is interpolated linearly in the logarithm of the number of labels.
        """
        scores = np.maximum.accumulate([p.scratch or 0 for p in self.points])
        ratios = np.array([p.labels for p in self.points]) / point.labels
        if point.pretrained > scores[-1]:
            return f"over {ratios[-1]:.3g}"
        if point.pretrained <= scores[0]:
            return f"at most {ratios[0]:.3g}"
        upper = scores.searchsorted(point.pretrained)
        pair = [upper - 1, upper]
        return f"{np.exp(np.interp(point.pretrained, scores[pair], np.log(ratios[pair]))):.1f}"

    def save(self, directory: Path) -> None:
        """Write the fields as JSON and, if there are several points, a plot of them."""
        write_json(directory / RESULTS_FILENAME, asdict(self))
        if len(self.points) > 1:
            self._save_plot(directory / PLOT_FILENAME)

    def _save_plot(self, path: Path) -> None:
        figure = Figure((6, 4), layout="constrained")
        axes = figure.add_subplot()
        metric = PRIMARY_METRICS[self.task]
        percentages = [100 * point.share for point in self.points]
        for name, title in {"pretrained": self._title, "scratch": "From scratch"}.items():
            axes.plot(percentages, [getattr(p, name) for p in self.points], "o-", label=title)
        axes.set(xscale="log", xlabel="fraction of the labels (%)", ylabel=METRIC_TITLES[metric])
        axes.yaxis.set_major_formatter(lambda value, _: format_metric(metric, value))
        axes.set_xticks(percentages, [f"{percentage:g}" for percentage in percentages])
        axes.minorticks_off()
        axes.legend(frameon=False)
        with atomic_write(path) as file:
            figure.savefig(file, format="png", dpi=130)

    @property
    def _title(self) -> str:
        return "Frozen" if self.frozen else "Fine-tuned"

    def __str__(self) -> str:
        metric = PRIMARY_METRICS[self.task]
        baseline_titles = ["From scratch", "Times fewer labels"] if len(self.points) > 1 else []
        rows = [["Share", "Labels", self._title, *baseline_titles]]
        for point in self.points:
            rows.append([f"{100 * point.share:g}%", f"{point.labels:,}"])
            rows[-1].append(format_metric(metric, point.pretrained))
            if point.scratch is not None:
                rows[-1] += [format_metric(metric, point.scratch), self.format_label_savings(point)]
        column_widths = [len(title) + 4 for title in rows[0]]
        table = ["".join(map(str.rjust, row, column_widths, strict=True)) for row in rows]
        tested = format_count(self.tested, f"test {self.unit}")
        heading = f"{METRIC_TITLES[metric]} on {tested}. Split: {self.split}."
        lines = [heading, "", *table]
        if (error := self.points[-1].metrics.get("mean_absolute_error")) is not None:
            lines += ["", f"Mean absolute error: {format_metric('mean_absolute_error', error)}"]
        return "\n".join(lines)
