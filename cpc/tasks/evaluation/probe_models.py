"""A probe's model: linear or k-nearest neighbors, tuned on validation data."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpc.errors import CPCError
from cpc.tasks.evaluation import linear_models as linear
from cpc.tasks.evaluation.examples import LabeledExamples, list_classes
from cpc.tasks.evaluation.metrics import Predictions
from cpc.tasks.evaluation.targets import TargetSpace, Task
from cpc.tasks.retrieval.cosine_index import CosineIndex

NEIGHBOR_COUNTS = (1, 3, 5, 10, 20, 50, 100)
_DEFAULT_NEIGHBOR_COUNT = 5
"""The number of neighbors when there are too few examples to hold any out for validation."""
_MAX_SMALL_ROWS = 2000
_PRECISE_TOLERANCE = 1e-6
"""Few examples are separable, so the loss is near 0 and the default tolerance stops too early."""
_VOTE_TEMPERATURE = 0.1
"""A neighbor's vote has the weight `exp(cosine / _VOTE_TEMPERATURE)`."""


@dataclass(frozen=True)
class KNNModel:
    """Predicts by a weighted vote, or a weighted mean, of the nearest training examples."""

    index: CosineIndex
    targets: Tensor
    task: Task

    def select_neighbor_count(self, valid: linear.Dataset) -> int:
        """Return the entry of `NEIGHBOR_COUNTS` with the lowest error on `valid`."""
        features, targets = valid
        cosines, rows = self.index.find_nearest(features, max(NEIGHBOR_COUNTS))

        def compute_error(k: int) -> float:
            predictions = self._aggregate_neighbors(cosines[:, :k], rows[:, :k])
            if self.task == "classification":
                return int((predictions != targets).sum())
            return float((predictions - targets.double()).square().sum())

        return min(min(NEIGHBOR_COUNTS, key=compute_error), len(self.targets))

    def predict(self, features: Tensor, neighbor_count: int) -> Tensor:
        """Return a class index, or a row of values, for each row of `features`."""
        return self._aggregate_neighbors(*self.index.find_nearest(features, neighbor_count))

    def _aggregate_neighbors(self, cosines: Tensor, rows: Tensor) -> Tensor:
        """Combine the targets of neighbors, from two tensors of shape `(queries, neighbors)`."""
        weights = (cosines / _VOTE_TEMPERATURE).exp()
        if self.task == "classification":
            votes = cosines.new_zeros(len(rows), int(self.targets.max()) + 1)
            return votes.scatter_add_(1, self.targets[rows], weights).argmax(1)
        weights = F.normalize(weights.double(), p=1)
        return F.embedding_bag(rows, self.targets.double(), mode="sum", per_sample_weights=weights)


@dataclass(frozen=True)
class SplitExamples:
    """The examples of one split."""

    train: LabeledExamples
    valid: LabeledExamples
    test: LabeledExamples
    refit: bool
    """Whether the final fit uses `valid` too, so that no label is unused."""
    is_fold: bool

    @property
    def is_small(self) -> bool:
        """Whether the examples are so few that a selected hyperparameter is partly noise."""
        return len(self.train.labels) + len(self.valid.labels) <= _MAX_SMALL_ROWS

    @property
    def conventional_penalty(self) -> float:
        """A unit Gaussian prior on the weights of a fold's final fit: the setting `C=1`."""
        return 1 / (len(self.train.labels) + len(self.valid.labels))

    def get_fitted_subsets(self) -> list[LabeledExamples]:
        """Return the examples of the final fit."""
        return [self.train, self.valid] if self.refit else [self.train]


def fit_and_predict(
    split: SplitExamples,
    space: TargetSpace,
    device: torch.device,
    *,
    knn: bool,
    hyperparameter: float | None = None,
) -> tuple[Predictions, float]:
    """Fit a model, and predict the test examples.

    Args:
        split: The examples. Validation examples of a class that is not fitted are ignored.
        space: The task and its outputs.
        device: Device for a linear model.
        knn: Whether to use k-nearest neighbors instead of a linear model.
        hyperparameter: The number of neighbors or the L2 penalty. By default it is selected on the
            validation examples.

    Returns:
        The predictions, whose class indices refer to `space`, and the hyperparameter.

    Raises:
        CPCError: If the number of classes is unsupported, or validation has none of them.
    """
    task, output_count = space.task, len(space.names)
    if task == "classification":
        classes = list_classes(np.concatenate([s.labels for s in split.get_fitted_subsets()]))
        output_count = len(classes)

    def make_dataset(examples: LabeledExamples) -> linear.Dataset:
        if task == "classification":
            return examples.to_dataset(classes)
        targets = space.encode_labels(examples.labels)
        return torch.from_numpy(examples.features), torch.from_numpy(targets)

    train, valid = make_dataset(split.train), make_dataset(split.valid)
    if not len(valid[1]):
        if not split.refit:
            raise CPCError("the training and validation splits have no label in common")
        hyperparameter = _DEFAULT_NEIGHBOR_COUNT if knn else linear.DEFAULT_PENALTY
    features = torch.from_numpy(split.test.features)
    datasets = [train, valid] if split.refit else [train]
    if knn:
        if hyperparameter is None:
            tuning_model = KNNModel(CosineIndex(train[0].clone()), train[1], task)
            hyperparameter = tuning_model.select_neighbor_count(valid)
        fitted_features, targets = linear.concatenate_datasets(datasets)
        knn_model = KNNModel(CosineIndex(fitted_features), targets, task)
        outputs = knn_model.predict(features, int(hyperparameter))
    else:
        if hyperparameter is None and split.is_fold and split.is_small and task == "classification":
            solver = linear.LinearSolver(train, output_count, device)
            hyperparameter = _select_fold_penalty(solver, valid, split.conventional_penalty)
        if hyperparameter is None:
            model = linear.fit_linear_model(train, valid, output_count, device, split.refit, task)
        else:
            dataset = linear.concatenate_datasets(datasets)
            solver = linear.LinearSolver(dataset, output_count, device, task)
            tolerance = _PRECISE_TOLERANCE if split.is_small else linear.DEFAULT_TOLERANCE
            model = solver.solve(hyperparameter, tolerance)
        hyperparameter = model.penalty
        outputs = (model.predict if task == "classification" else model.compute_logits)(features)
    if task == "classification":
        return space.encode_labels(classes)[outputs.numpy()], hyperparameter
    return outputs.numpy(), hyperparameter


def _select_fold_penalty(
    solver: linear.LinearSolver, valid: linear.Dataset, default_penalty: float
) -> float:
    """Return `default_penalty`, unless the search finds a significantly more accurate one.

    A fold's validation split is often so small that the best penalty on it is noise.
    """
    features, targets = valid
    best = solver.search_penalty(valid)
    default = solver.solve(default_penalty)
    gains = (best.predict(features) == targets).int() - (default.predict(features) == targets).int()
    is_significant = gains.sum() > 2 * gains.abs().sum().sqrt()  # McNemar's test.
    return (best if is_significant else default).penalty


def predict_constant(split: SplitExamples, space: TargetSpace) -> Predictions:
    """Predict without features: the majority class, the mean value, or a tie for every tag."""
    row_count = len(split.test.labels)
    if space.task == "multilabel":
        return np.zeros((row_count, len(space.names)), np.float32)
    targets = space.encode_labels(split.train.labels)
    if space.task == "regression":
        return np.full((row_count, 1), targets.mean())
    return np.full(row_count, np.bincount(targets).argmax())
