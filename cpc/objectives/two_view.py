"""Objectives that compare two random views of each item, each pooled to one embedding.

They are SimCLR (Chen et al., arXiv 2002.05709), MoCo (He et al., arXiv 1911.05722) and BYOL (Grill
et al., arXiv 2006.07733). In a batch of views, rows `2 * n` and `2 * n + 1` come from item `n`.
"""

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, cast

import torch
from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor, nn

from cpc.distributed.sharding import all_gather_with_grad
from cpc.nn.base import Augmentations, Batch
from cpc.nn.heads import build_mlp_head
from cpc.nn.tower import Tower
from cpc.nn.transforms import FractionRange
from cpc.objectives.base import Objective, ObjectiveSettings, SumAndCount, compute_mean_context
from cpc.objectives.losses import (
    ContrastiveLogits,
    ContrastiveLoss,
    ContrastiveLossSettings,
    LossName,
    compute_cosine_logits,
    l2_normalize,
)
from cpc.utils.settings import ANY_AXES

INVALID_POSITION = -1
"""The position of a view without valid frames, and of an unfilled entry of MoCo's queue."""


def swap_views(x: Tensor) -> Tensor:
    """Swap rows `2 * n` and `2 * n + 1`, which aligns each view with its positive."""
    return torch.unflatten(x, 0, (-1, 2)).flip(1).flatten(0, 1)


def get_false_negative_mask(views: Batch, candidate_positions: Tensor) -> Tensor:
    """Return a bool mask of shape `(view_count, candidate_count)`.

    An element is True if the candidate's position is `INVALID_POSITION`, or differs from
    `views.positions` by less than `views.lengths` frames.
    """
    overlaps = (views.positions[:, None] - candidate_positions).abs() < views.lengths[:, None]
    return overlaps | (candidate_positions == INVALID_POSITION)


def _validate_crop_range(fractions: FractionRange) -> FractionRange:
    if not 0 < fractions[0] <= fractions[1] <= 1:
        raise ValueError("must be two fractions with 0 < minimum <= maximum <= 1")
    return fractions


type CropRange = Annotated[FractionRange, AfterValidator(_validate_crop_range)]


class TwoViewSettings(ObjectiveSettings):
    """The settings that the two-view objectives share."""

    crop: CropRange = (0.5, 0.5)
    """Minimum and maximum fraction of a window's length, or of a grid's area, in a view."""
    projection: PositiveInt | None = 128
    """Output dimension of the projection head. If null, there is no projection head."""
    hidden: PositiveInt = 512
    """Hidden size of each head."""

    axes = ANY_AXES


class TwoViewObjective(Objective):
    """Crops two views of each item, and leaves their comparison to a subclass."""

    min_batch_size = 2

    def __init__(self, settings: TwoViewSettings, tower: Tower, loss: ContrastiveLoss) -> None:
        super().__init__()
        self.crop = settings.crop
        self.width = settings.projection or tower.context.width
        self.loss_function = loss
        self.projector: nn.Module = nn.Identity()
        if settings.projection:
            self.projector = build_mlp_head(tower.context.width, settings.hidden, self.width)

    @abstractmethod
    def compute_logits(
        self, tower: Tower, views: Batch, augmentations: Augmentations
    ) -> ContrastiveLogits:
        """Compare each view with the second view of its item, and with the views of other items."""

    def forward(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> Tensor:
        return self._compute_valid_logits(tower, batch, augmentations).compute_mean_loss()

    def terms(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> SumAndCount:
        return self._compute_valid_logits(tower, batch, augmentations).compute_loss_sum_and_count()

    def measure(self, tower: Tower, batch: Batch) -> dict[str, float]:
        return self._compute_valid_logits(tower, batch, ()).compute_metrics()

    def projections(self, tower: Tower, batch: Batch) -> Tensor:
        return l2_normalize(self.project_views(tower, self.crop_views(tower, batch), ()))

    def crop_views(self, tower: Tower, batch: Batch) -> Batch:
        """Return two random crops of each item. If either is empty, both get `INVALID_POSITION`."""
        repeated = batch.map_tensors(lambda x: x.repeat_interleave(2, dim=0))
        views, is_empty = tower.crop_batch(repeated, self.crop)
        positions = views.positions.masked_fill(is_empty | swap_views(is_empty), INVALID_POSITION)
        return replace(views, positions=positions)

    def project_views(self, tower: Tower, views: Batch, augmentations: Augmentations) -> Tensor:
        """Return the unnormalized projection of each view, `(view_count, width)`."""
        return cast(Tensor, self.projector(compute_mean_context(tower, views, augmentations)))

    def _compute_valid_logits(
        self, tower: Tower, batch: Batch, augmentations: Augmentations
    ) -> ContrastiveLogits:
        views = self.crop_views(tower, batch)
        logits = self.compute_logits(tower, views, augmentations)
        return replace(logits, valid=logits.valid & (views.positions != INVALID_POSITION))


class SimCLRSettings(ContrastiveLossSettings, TwoViewSettings):
    """SimCLR: the negatives of a view are the views of the other items in the batch."""

    def build(self, tower: Tower) -> Objective:
        return SimCLRObjective(self, tower, self.loss_function)


class SimCLRObjective(TwoViewObjective):
    """Contrasts the views of all ranks with each other."""

    def compute_logits(
        self, tower: Tower, views: Batch, augmentations: Augmentations
    ) -> ContrastiveLogits:
        z = l2_normalize(self.project_views(tower, views, augmentations))
        excluded = get_false_negative_mask(views, all_gather_with_grad(views.positions)[0])
        positives, candidates = swap_views(z), all_gather_with_grad(z)[0]
        return compute_cosine_logits(z, positives, candidates, excluded, self.loss_function)


class ViewLoss(nn.Module):
    """SimCLR's loss (NT-Xent), or another loss of the family, for a custom training loop.

    Args:
        loss: The name of a loss of the family.
        temperature: The divisor of the cosines. With None, the loss uses its default.
        margin: The margin of a loss that has one. With None, the loss uses its default.

    Raises:
        ValueError: If `loss` is unknown, or a parameter is not positive or not used by the loss.
    """

    def __init__(
        self,
        loss: LossName = "infonce",
        *,
        temperature: float | None = None,
        margin: float | None = None,
    ) -> None:
        super().__init__()
        self.loss_function = ContrastiveLoss.from_name(loss, temperature, margin)

    def forward(self, first: Tensor, second: Tensor, *, normalise: bool = True) -> Tensor:
        """Return the mean loss over both directions.

        Args:
            first: `(batch, width)`, the embedding of one view of each item.
            second: `(batch, width)`, the embedding of the second view.
            normalise: If False, dot products replace the cosines.

        Raises:
            ValueError: If the shapes differ, or `batch` is less than 2.
        """
        if first.ndim != 2 or first.shape != second.shape or len(first) < 2:
            shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
            raise ValueError(f"first and second must both be (batch >= 2, width), not {shapes}")
        z = torch.stack([first, second], dim=1).flatten(0, 1)
        z = l2_normalize(z) if normalise else z.float()
        items = torch.arange(len(z), device=z.device) // 2
        excluded = items[:, None] == items
        logits = compute_cosine_logits(z, swap_views(z), z, excluded, self.loss_function)
        return logits.compute_mean_loss()


class EMASettings(TwoViewSettings):
    """The settings of an objective with a momentum encoder."""

    momentum: float = Field(0.98, ge=0, lt=1)
    """Decay of the exponential moving average per step."""


class EMAObjective(TwoViewObjective):
    """Takes its targets from an exponential moving average (EMA) of the tower and the projector."""

    def __init__(self, settings: EMASettings, tower: Tower, loss: ContrastiveLoss) -> None:
        super().__init__(settings, tower, loss)
        self.momentum = settings.momentum
        self.slow_tower = copy.deepcopy(tower).requires_grad_(False)
        self.slow_projector = copy.deepcopy(self.projector).requires_grad_(False)

    @torch.no_grad()
    def before_step(self, tower: Tower, step: int) -> None:
        """Update the EMA. It starts as a plain mean, so step 0 copies, also after a warm start."""
        if step == 0:  # A pretrained network also has buffers, which do not change afterwards.
            self.slow_tower.load_state_dict(tower.state_dict())
        averaged: list[Tensor] = [*self.slow_tower.parameters(), *self.slow_projector.parameters()]
        online: list[Tensor] = [*tower.parameters(), *self.projector.parameters()]
        torch._foreach_lerp_(averaged, online, max(1 - self.momentum, 1 / (step + 1)))

    def encode_queries_and_keys(
        self, tower: Tower, views: Batch, augmentations: Augmentations
    ) -> tuple[Tensor, Tensor]:
        """Return the unnormalized online projections and the L2-normalized EMA projections."""
        with torch.no_grad():
            keys = self.slow_projector(compute_mean_context(self.slow_tower, views, augmentations))
        return self.project_views(tower, views, augmentations), l2_normalize(keys)


class MoCoSettings(ContrastiveLossSettings, EMASettings):
    """MoCo: the negatives are keys from a momentum encoder, including those of earlier steps."""

    queue: PositiveInt = 1024
    """Number of keys from earlier steps that are retained as negatives."""

    def build(self, tower: Tower) -> Objective:
        return MoCoObjective(self, tower)


class MoCoObjective(EMAObjective):
    """MoCo with the batch's keys as further negatives, so batch norm cannot reveal the positive."""

    def __init__(self, settings: MoCoSettings, tower: Tower) -> None:
        super().__init__(settings, tower, settings.loss_function)
        self.keys = nn.Buffer(torch.zeros(settings.queue, self.width))
        self.positions = nn.Buffer(torch.full((settings.queue,), INVALID_POSITION))

    def compute_logits(
        self, tower: Tower, views: Batch, augmentations: Augmentations
    ) -> ContrastiveLogits:
        queries, keys = self.encode_queries_and_keys(tower, views, augmentations)
        candidates, positions = (all_gather_with_grad(x)[0] for x in (keys, views.positions))
        if self.training:  # In validation, queued keys would be distinguishable by their staleness.
            candidates = torch.cat([candidates, self.keys])
            positions = torch.cat([positions, self.positions])
            self.keys.copy_(candidates[: len(self.keys)])
            self.positions.copy_(positions[: len(self.keys)])
        excluded = get_false_negative_mask(views, positions)
        z = l2_normalize(queries)
        return compute_cosine_logits(z, swap_views(keys), candidates, excluded, self.loss_function)


class BYOLSettings(EMASettings):
    """BYOL: each view predicts a momentum encoder's projection of the second view."""

    def build(self, tower: Tower) -> Objective:
        return BYOLObjective(self, tower)


class BYOLObjective(EMAObjective):
    """BYOL. Its loss ignores the negative logits, which only supply comparable metrics."""

    def __init__(self, settings: BYOLSettings, tower: Tower) -> None:
        super().__init__(settings, tower, ContrastiveLoss.from_name("infonce"))
        self.predictor = build_mlp_head(self.width, settings.hidden, self.width)

    def compute_logits(
        self, tower: Tower, views: Batch, augmentations: Augmentations
    ) -> ContrastiveLogits:
        queries, keys = self.encode_queries_and_keys(tower, views, augmentations)
        z = l2_normalize(self.predictor(queries))
        excluded = get_false_negative_mask(views, views.positions)
        logits = compute_cosine_logits(z, swap_views(keys), keys, excluded, self.loss_function)
        return replace(logits, loss_function=self._compute_squared_distance)

    def _compute_squared_distance(self, positive: Tensor, negatives: Tensor) -> Tensor:
        return 2 - 2 * self.loss_function.temperature * positive
