"""Fine-tuning a whole tower on labels, through a temporary head that is then discarded."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.data.cache.builder import cache_items
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.items import Item
from cpc.modality.recording import Intervals
from cpc.model.model import Model
from cpc.nn.base import Augmentation, Batch
from cpc.nn.tower import pool_cells
from cpc.tasks.evaluation import linear_models as linear
from cpc.tasks.evaluation.targets import TargetSpace
from cpc.tasks.finetuning.classifier_fitting import restrict_outputs
from cpc.tasks.finetuning.label_fractions import Annotation, group_by_item
from cpc.tasks.finetuning.loop import Finetuner, compute_mean_and_scale
from cpc.training.prefetch import build_window_loader

_EPOCHS, _STEP_BOUNDS = 20, (200, 2000)
_PROBE_ROWS, _PROBE_PENALTY = 4096, 0.1
"""The number of examples and the L2 penalty of the linear probe that initializes the head."""
_DROPOUT = 0.5
_HEAD_LR_MULTIPLIER = 0.05
_GRID_CELLS = 3
"""The head reads a grid as `_GRID_CELLS` by `_GRID_CELLS` pooled cells."""
_IGNORE_INDEX = -100
"""The label index of an unlabeled frame."""
_LOSS_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "classification": F.cross_entropy,
    "regression": F.mse_loss,
    "multilabel": F.binary_cross_entropy_with_logits,
}


class LabeledWindowLoader:
    """Samples training windows that each overlap an annotation, with their labels."""

    def __init__(self, model: Model, annotations: Sequence[Annotation]) -> None:
        items, self.labels = group_by_item(annotations)
        clips = [clip for clip in cache_items(items, model.config.input)[0] if clip.length]
        if not clips:
            raise make_no_usable_input_error("labeled items")
        self.loader = build_window_loader(model.network, model.config, clips)
        self.clip_indices = {clip.item.id: index for index, clip in enumerate(self.loader.clips)}
        self.annotations = [a for a in annotations if a.item.id in self.clip_indices]
        self.distinct_labels = np.unique([annotation.label for annotation in annotations])
        self.per_frame = annotations[0].interval is not None

    def sample_batch(self, seed: int, step: int) -> tuple[Batch, Tensor]:
        """Return windows, and indices into `distinct_labels`: `(batch,)` or `(batch, frames)`."""
        rng, loader = np.random.default_rng([seed, step]), self.loader
        indices = rng.integers(len(self.annotations), size=loader.batch_size)
        batch = [self.annotations[index] for index in indices]
        clip_indices = np.array([self.clip_indices[a.item.id] for a in batch])
        max_offsets = loader.get_max_offsets(clip_indices)
        if self.per_frame:
            times = np.array([rng.uniform(*a.interval) - a.item.start for a in batch if a.interval])
            starts = times * loader.modality.rate - rng.uniform(
                0, loader.window_samples, len(batch)
            )
            offsets = starts.astype(np.int64).clip(0, max_offsets)
            items = [annotation.item for annotation in batch]
            targets = np.array([*map(self._get_frame_targets, items, offsets, strict=True)])
        else:
            offsets = rng.integers(max_offsets + 1)
            targets = self.distinct_labels.searchsorted([annotation.label for annotation in batch])
        return loader.read_windows(clip_indices, offsets), torch.from_numpy(targets)

    def _get_frame_targets(self, item: Item, offset: int) -> NDArray[np.intp]:
        """Return the label index of each frame of the window that starts at sample `offset`."""
        intervals, loader = self.labels[item.id], self.loader
        assert isinstance(intervals, Intervals)
        centers = offset + loader.geometry.get_center_samples(np.arange(loader.window))
        indices = intervals.find_indices(item.start + centers / loader.modality.rate)
        label_indices = self.distinct_labels.searchsorted(intervals.labels[indices])
        return np.where(indices < 0, _IGNORE_INDEX, label_indices)


class _TrainingHead(nn.Module):
    """A linear head that starts as a probe, since a random head would distort the features."""

    def __init__(
        self, batches: Iterable[linear.Dataset], space: TargetSpace, labels: NDArray[np.str_]
    ) -> None:
        """Fit the probe on `batches` of features and indices into the distinct `labels`."""
        super().__init__()
        self.task = space.task
        targets = torch.from_numpy(space.encode_labels(labels))
        if self.task == "regression":
            targets = (targets - targets.mean()) / targets.std()
        self.targets = nn.Buffer(targets if self.task == "classification" else targets.float())
        datasets = []
        for features, indices in batches:
            is_labeled = indices != _IGNORE_INDEX
            datasets.append((features.cpu()[is_labeled], self.targets[indices[is_labeled]]))
            if sum(len(rows) for rows, _ in datasets) >= _PROBE_ROWS:
                break
        features, _ = dataset = linear.concatenate_datasets(datasets)
        if not len(features):
            raise CPCError("the labeled intervals are too short to contain a frame")
        solver = linear.LinearSolver(dataset, len(space.names), features.device, self.task)
        probe = solver.solve(_PROBE_PENALTY)
        self.mean, self.scale = compute_mean_and_scale(features)
        self.weight = nn.Parameter(probe.weight * self.scale[:, None])
        self.bias = nn.Parameter(probe.bias + self.mean @ probe.weight)

    def forward(self, features: Tensor, label_indices: Tensor) -> Tensor:
        """Return the task's mean loss over the labeled rows."""
        outputs = F.dropout((features - self.mean) / self.scale, _DROPOUT) @ self.weight + self.bias
        is_labeled = label_indices != _IGNORE_INDEX
        targets = self.targets[label_indices[is_labeled]]
        loss_sum = _LOSS_FUNCTIONS[self.task](outputs[is_labeled], targets, reduction="sum")
        return loss_sum / max(1, len(targets))


def finetune_tower(
    finetuner: Finetuner, train: Sequence[Annotation], space: TargetSpace, lr_multiplier: float
) -> None:
    """Train the model's tower in place, at `lr_multiplier` times the base learning rate."""
    model, options = finetuner.model, finetuner.options
    config, tower = model.config, model.network.tower
    windows = LabeledWindowLoader(model, train)
    space = restrict_outputs(space, windows.distinct_labels)
    steps_per_epoch = math.ceil(len(train) / windows.loader.batch_size)
    if not (steps := options.resolve_steps(_EPOCHS * steps_per_epoch, _STEP_BOUNDS)):
        return
    # Some augmentations shift frames in time, which would misalign them with frame labels.
    augmentations = [] if windows.per_frame else list(config.augment.values())

    def encode_batch(step: int, augmentations: Sequence[Augmentation] = ()) -> linear.Dataset:
        batch, targets = windows.sample_batch(options.seed, step)
        batch = batch.to(model.device)
        x = finetuner.compute_features(batch.samples, augmentations)
        if config.input.axes == 2:
            x = pool_cells(x, _GRID_CELLS)
        elif not windows.per_frame:
            valid_mask = batch.valid(tower.geometry)[..., None]
            x = (x * valid_mask).sum(1) / valid_mask.sum(1).clamp_min(1)
        return x.flatten(0, -2), targets.flatten()

    with torch.no_grad():
        probe_batches = map(encode_batch, range(steps, steps + 2 * steps_per_epoch))
        head = _TrainingHead(probe_batches, space, windows.distinct_labels).to(model.device)

    def compute_loss(step: int) -> Tensor:
        features, label_indices = encode_batch(step, augmentations)
        loss: Tensor = head(features, label_indices.to(model.device))
        return loss

    base_rate = finetuner.base_learning_rate
    rates = {tower: lr_multiplier * base_rate, head: _HEAD_LR_MULTIPLIER * base_rate}
    finetuner.run_loop("Fine-tuning", compute_loss, rates, steps)
