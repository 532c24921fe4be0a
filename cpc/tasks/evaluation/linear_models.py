"""Logistic and ridge regression with preconditioned L-BFGS and a search for the L2 penalty."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn import functional as F

from cpc.device import choose_worker_count, divide_threads
from cpc.errors import CPCError
from cpc.nn.kernels.linear import matmul
from cpc.tasks.evaluation.targets import Task

type Dataset = tuple[Tensor, Tensor]
"""Features of shape `(rows, feature_dim)`, and targets as `TargetSpace.encode_labels` gives."""
type _Map = Callable[..., Iterator[tuple[Tensor, ...]]]

L2_PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
RIDGE_PENALTIES = (100.0, 10.0, *L2_PENALTIES)
DEFAULT_PENALTY = 0.1
"""The L2 penalty when there are too few examples to hold any out for validation."""
_BLOCK_ROWS = 4096
"""Rows per block. A block stays in the CPU cache between its logits and its gradient."""
DEFAULT_TOLERANCE = 1e-4
_MAX_ITERATIONS = 200
_MIN_LOG_PROBABILITY = -40.0
"""Lower values are clamped, since `exp` is several times slower where it underflows."""
_MAX_PRINCIPAL_AXES = 512
"""Maximum rank of the curvature estimate. The bound keeps the cost of a fit linear in the data."""
_RELATIVE_EPSILON = 1e-6
"""Smallest fraction of a value that float32 distinguishes from rounding error."""
_get_threadpool_controller = cache(ThreadpoolController)
"""A new controller scans all loaded libraries, which takes as long as a small fit."""


@dataclass(frozen=True)
class LinearModel:
    """An affine map from unstandardized features to logits, or to values for regression."""

    weight: Tensor
    """Shape `(feature_dim, output_count)`."""
    bias: Tensor
    penalty: float
    """The L2 penalty that the model was fitted with."""

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map features of shape `(rows, feature_dim)` to the shape `(rows, output_count)`."""
        return matmul(features, self.weight) + self.bias

    def predict(self, features: Tensor) -> Tensor:
        """Return the index of the most probable class for each row of `features`."""
        return torch.cat([self.compute_logits(x).argmax(1) for x in features.split(_BLOCK_ROWS)])


class LinearSolver:
    """Minimizes the mean loss plus `penalty / 2` times the squared weight norm.

    The loss is the cross-entropy for classification, the sum of binary cross-entropies for
    multilabel, and half the squared error of the standardized targets for regression.

    The features are standardized first, and constant features get a weight of zero. The weights
    are preconditioned with the curvature at zero, which leaves the optimum unchanged and cuts the
    number of L-BFGS iterations several times. Each solution warm-starts the next call of `solve`.

    Args:
        dataset: Training features and targets.
        output_count: Number of classes or tags, including any that `dataset` lacks, or of values.
        device: Device that computes the loss and its gradient.
        task: Selects the loss.

    Raises:
        CPCError: If the variance of a feature overflows float32.
    """

    def __init__(
        self,
        dataset: Dataset,
        output_count: int,
        device: torch.device,
        task: Task = "classification",
    ) -> None:
        features, targets = dataset
        self.task = task
        self.mean, std = features.mean(0), features.std(0, correction=0)
        if not std.isfinite().all():
            raise CPCError("the variance of the features overflows float32")
        min_std = (_RELATIVE_EPSILON * self.mean.abs().maximum(std.median())).clamp_min(1e-30)
        self.scale = torch.where(std > min_std, 1 / std, 0)
        self.device = device
        self.row_count = len(features)
        self.blocks = [
            ((x - self.mean) * self.scale).to(device) for x in features.split(_BLOCK_ROWS)
        ]
        self.solution = torch.zeros(features.shape[1] + 1, output_count)
        """The weights for standardized features, with the bias as the last row."""
        self.output_curvature = torch.tensor([1 / output_count])
        """The second derivative of the loss in each output, at the initial solution."""
        self.target_mean = torch.zeros(output_count)
        self.target_std = torch.ones(output_count)
        if task == "regression":
            std, mean = torch.std_mean(targets, 0, correction=0)
            std = torch.where(std > 0, std, 1)
            targets = ((targets - mean) / std).float()
            self.target_mean = mean.float()
            self.target_std = std.float()
            self.output_curvature = torch.ones(1)
        elif task == "multilabel":
            priors = (targets.sum(0) + 0.5) / (self.row_count + 1)
            self.solution[-1] = priors.logit()
            self.output_curvature = priors * (1 - priors)
        self.target_blocks = targets.to(device).split(_BLOCK_ROWS)
        variances, self.axes = _compute_principal_axes(self.blocks, self.row_count)
        self.curvature = variances[:, None] * self.output_curvature

    def solve(self, penalty: float, tolerance: float = DEFAULT_TOLERANCE) -> LinearModel:
        """Fit a model with the L2 coefficient `penalty`, until a step gains under `tolerance`."""

        def evaluate_objective(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            solution = self._precondition(torch.from_numpy(flat).float(), penalty, -0.5)
            loss, gradient = self._compute_loss_and_gradient(solution, map_blocks)
            loss += penalty * solution[:-1].square().sum().item() / 2
            gradient[:-1] += penalty * solution[:-1]
            return loss, self._precondition(gradient, penalty, -0.5).double().numpy().ravel()

        start = self._precondition(self.solution, penalty, 0.5).double().numpy().ravel()
        options = {"ftol": tolerance, "maxiter": _MAX_ITERATIONS}
        # SciPy's idle BLAS threads would spin on the cores that torch needs.
        blas_limits = {"libscipy_openblas": 1, "libopenblas": 1}
        worker_count = choose_worker_count(len(self.blocks)) if self.device.type == "cpu" else 1
        with (
            _get_threadpool_controller().limit(limits=blas_limits),
            divide_threads(worker_count) as pool,
        ):
            map_blocks: _Map = pool.map if worker_count > 1 else map
            result = minimize(
                evaluate_objective, start, jac=True, method="L-BFGS-B", options=options
            )
        self.solution = self._precondition(torch.from_numpy(result.x).float(), penalty, -0.5)
        weight = self.scale[:, None] * self.solution[:-1] * self.target_std
        bias = self.solution[-1] * self.target_std + self.target_mean - self.mean @ weight
        return LinearModel(weight, bias, penalty)

    def search_penalty(self, validation: Dataset) -> LinearModel:
        """Try the penalties in descending order, and return the best model on `validation`.

        Classifiers are ranked by accuracy. Ties, which are common on small validation sets, and
        other tasks are decided by the loss. The search stops at the first fit that is no more
        accurate and has a higher loss than the best.
        """
        features, targets = validation
        best, best_score = None, (-1.0, 0.0)
        for penalty in RIDGE_PENALTIES if self.task == "regression" else L2_PENALTIES:
            model = self.solve(penalty)
            outputs = model.compute_logits(features)
            accuracy = 0.0
            if self.task == "classification":
                accuracy = (outputs.argmax(1) == targets).double().mean().item()
            score = accuracy, -_compute_loss(self.task, outputs, targets)[0].item()
            if score > best_score:
                best, best_score = model, score
            elif score[1] < best_score[1]:
                break
        assert best is not None
        return best

    def _precondition(self, values: Tensor, penalty: float, power: float) -> Tensor:
        """Multiply `values` by the penalized curvature raised to `power`.

        Outside the span of the principal axes, the curvature is taken to be the smallest within it.
        """
        weight, bias = values.view(self.solution.shape).split([len(self.axes), 1])
        factors = (self.curvature + penalty) ** power
        on_axes = matmul(self.axes, (factors - factors[0]) * matmul(weight.T, self.axes).T)
        return torch.cat([factors[0] * weight + on_axes, bias * self.output_curvature**power])

    def _compute_loss_and_gradient(
        self, solution: Tensor, map_blocks: _Map
    ) -> tuple[float, Tensor]:
        """Return the mean loss, without the penalty, and its gradient."""
        solution = solution.to(self.device)

        def evaluate_block(block: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            outputs = matmul(block, solution[:-1]) + solution[-1]
            block_loss, errors = _compute_loss(self.task, outputs, targets)
            return block_loss, matmul(errors.T, block).T, errors.sum(0)

        loss, gradient = solution.new_zeros(()), torch.zeros_like(solution)
        for terms in map_blocks(evaluate_block, self.blocks, self.target_blocks):
            for total, term in zip((loss, gradient[:-1], gradient[-1]), terms, strict=True):
                total.add_(term)
        return loss.item() / self.row_count, gradient.cpu() / self.row_count


def fit_linear_model(
    train: Dataset,
    valid: Dataset,
    output_count: int,
    device: torch.device,
    refit: bool,
    task: Task = "classification",
) -> LinearModel:
    """Select the L2 penalty on `valid`. With `refit`, fit again on both datasets with it."""
    model = LinearSolver(train, output_count, device, task).search_penalty(valid)
    if not refit:
        return model
    solver = LinearSolver(concatenate_datasets([train, valid]), output_count, device, task)
    return solver.solve(model.penalty)


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return one dataset with the rows of all `datasets`, in order."""
    features, labels = zip(*datasets, strict=True)
    return torch.cat(features), torch.cat(labels)


def _compute_loss(task: Task, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss summed over the rows, and its gradient with respect to `outputs`."""
    if task == "regression":
        errors = outputs - targets
        return errors.square().sum() / 2, errors
    if task == "multilabel":
        targets = targets.float()
        loss = F.binary_cross_entropy_with_logits(outputs, targets, reduction="sum")
        return loss, outputs.sigmoid() - targets
    # Along the last axis, torch does not vectorize a softmax of fewer than 16 classes.
    log_probs = outputs.T.contiguous().log_softmax(0)
    indices = targets[None]
    loss = -log_probs.gather(0, indices).sum()
    probabilities = log_probs.clamp_min_(_MIN_LOG_PROBABILITY).exp_()
    return loss, probabilities.scatter_add_(0, indices, outputs.new_full(indices.shape, -1)).T


def _compute_principal_axes(blocks: Sequence[Tensor], row_count: int) -> tuple[Tensor, Tensor]:
    """Return the variances along the principal axes in ascending order, and the axes as columns.

    With more than `_MAX_PRINCIPAL_AXES` features, the axes are restricted to the subspace that one
    power iteration gives from evenly spaced rows.
    """
    basis = None
    if blocks[0].shape[1] > _MAX_PRINCIPAL_AXES:
        subset = torch.cat([x[:: math.ceil(row_count / _MAX_PRINCIPAL_AXES)] for x in blocks])
        directions = reduce(torch.add, (matmul(matmul(subset, x.T), x) for x in blocks))
        basis = torch.linalg.qr(directions.T).Q
    projected = (x if basis is None else matmul(x, basis) for x in blocks)
    covariance = reduce(torch.add, (matmul(x.T, x) for x in projected)).cpu().double() / row_count
    with divide_threads(torch.get_num_threads()):  # LAPACK synchronizes threads for each column.
        variances, axes = map(Tensor.float, torch.linalg.eigh(covariance))
    axes = axes if basis is None else matmul(basis.cpu(), axes)
    return variances.clamp_min(_RELATIVE_EPSILON * variances[-1]), axes
