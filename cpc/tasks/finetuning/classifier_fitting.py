"""Fitting a classifier's linear head on frozen features, and scoring it on the test split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.items import SkippedItem
from cpc.model.model import Model
from cpc.tasks.evaluation import examples
from cpc.tasks.evaluation import linear_models as linear
from cpc.tasks.evaluation.metrics import PRIMARY_METRICS, compute_pseudo_values
from cpc.tasks.evaluation.targets import TargetSpace
from cpc.tasks.finetuning.classifier import Classifier
from cpc.tasks.finetuning.label_fractions import Annotation, group_by_item, sample_annotations

_TRAIN_FRACTION = 0.8


@dataclass(frozen=True)
class HeadFitter:
    """Fits and scores heads on one layer and pooling of `model`."""

    model: Model
    layer: str
    pool: str
    """`"none"` if each frame is an example."""
    space: TargetSpace
    """The task, with the classes or tags of all splits."""
    skipped: dict[str, SkippedItem]
    """Receives the items that fail."""

    def fit_classifier(self, train: Sequence[Annotation]) -> Classifier:
        """Fit a head on all of `train`.

        The L2 penalty is selected on a fifth of `train`, so that no further labels are needed.
        """
        task = self.space.task
        subsets = sample_annotations(train, _TRAIN_FRACTION, 0, stratify=task == "classification")
        splits = [*filter(None, map(self._encode_annotations, subsets))]
        if not splits:
            raise make_no_usable_input_error("labeled training items")
        space = restrict_outputs(self.space, np.concatenate([split.labels for split in splits]))
        datasets = [
            (torch.from_numpy(split.features), torch.from_numpy(space.encode_labels(split.labels)))
            for split in splits
        ]
        output_count = len(space.names)
        device = self.model.device
        if len(datasets) == 2:
            fit, valid = datasets
            head = linear.fit_linear_model(fit, valid, output_count, device, refit=True, task=task)
        else:
            solver = linear.LinearSolver(datasets[0], output_count, device, task)
            head = solver.solve(linear.DEFAULT_PENALTY)
        return Classifier(self.model, task, [*space.names], self.layer, self.pool, head)

    def score_classifier(
        self, classifier: Classifier, test: Sequence[Annotation]
    ) -> dict[str, float]:
        """Return the task's metrics on `test`. A class or tag that was not learned scores 0."""
        if (encoded := self._encode_annotations(test)) is None:
            raise make_no_usable_input_error("items in the test split")
        space = self.space
        scores = classifier.compute_scores(encoded.features)
        indices = np.searchsorted(space.names, classifier.classes)
        if space.task == "classification":
            predictions = indices[scores.argmax(1)]
        else:
            predictions = np.zeros((len(scores), len(space.names)), np.float32)
            predictions[:, indices] = scores
        values = compute_pseudo_values(space.task, space.encode_labels(encoded.labels), predictions)
        if (metric := PRIMARY_METRICS[space.task]) not in values:
            raise CPCError(f"{metric} is undefined, because all test items have the same target")
        return {name: float(array.mean()) for name, array in values.items()}

    def _encode_annotations(
        self, annotations: Sequence[Annotation]
    ) -> examples.LabeledExamples | None:
        """Return the examples that `annotations` cover, or None if there are none."""
        feature_dim = self.model.network.tower.get_feature_dim("context")
        max_rows = examples.MAX_FEATURE_VALUES // feature_dim
        engine = self.model.build_engine(self.layer)
        items, labels = group_by_item(annotations)
        return examples.encode_examples(
            engine, items, labels, pool=self.pool, max_rows=max_rows, skipped=self.skipped
        )


def restrict_outputs(space: TargetSpace, labels: NDArray[np.str_]) -> TargetSpace:
    """Return `space` with only the classes or tags of the training `labels`.

    Raises:
        CPCError: If `labels` leave nothing to learn.
    """
    if space.task == "classification":
        return replace(space, names=tuple(examples.list_classes(labels).tolist()))
    targets = space.encode_labels(np.unique(labels))
    if (targets == targets[0]).all():
        raise CPCError("all training labels are the same: use more labels, or a larger `share`")
    if space.task == "regression":
        return space
    return replace(space, names=tuple(np.array(space.names)[targets.any(0)].tolist()))
