"""Contrastive Predictive Coding for sequences (van den Oord et al., arXiv 1807.03748).

Each context predicts several future latents, and must distinguish each from negatives. `CPCLoss`
holds the predictors, `sample_negatives` does the negative sampling, and `CPCObjective` connects
them to the training loop.
"""

from typing import Annotated, Literal, Self

import torch
from einops import rearrange
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.distributed.sharding import (
    all_gather_with_grad,
    apply_dropout,
    get_global_row_indices,
    uniform,
)
from cpc.nn.base import Augmentations, Batch, PredictorSettings
from cpc.nn.heads import LinearPredictorSettings
from cpc.nn.kernels.linear import Linear, batched_linear
from cpc.nn.tower import Tower
from cpc.objectives.base import Objective, ObjectiveSettings, SumAndCount
from cpc.objectives.causality import check_causality
from cpc.objectives.losses import (
    ContrastiveLogits,
    ContrastiveLoss,
    ContrastiveLossSettings,
    LossName,
)
from cpc.registry import make_component_validator
from cpc.utils.settings import make_optional_field

type NegativeSource = Literal["sequence", "group", "batch"]
_Predictor = Annotated[SerializeAsAny[PredictorSettings], make_component_validator("predictor")]
WINDOWS_PER_GROUP = 8


def sample_negatives(
    valid: Tensor,
    groups: Tensor,
    count: int,
    source: NegativeSource,
    without_own: bool = False,
    *,
    pool_size: int | None = None,
    replacement: bool = False,
) -> Tensor:
    """Draw up to `count` valid frames for each sequence, uniformly.

    Args:
        valid: `(batch, frames)`, True for the frames that may be drawn.
        groups: `(batch,)`, the group index of each sequence.
        count: The maximum number of negatives per sequence.
        source: Whether to draw from the same sequence, the same group or the whole batch.
        without_own: Whether to exclude the same sequence from its group or batch.
        pool_size: Splits the global batch into pools of this many consecutive sequences, and draws
            only from the same pool.
        replacement: Whether the draws are independent. Otherwise the frames are distinct.

    Returns:
        `(batch, count)` indices into the flattened frames, padded with -1. Without `replacement`,
        it has fewer columns if there are fewer frames. Unless `source` is "sequence", they index
        the frames of all ranks.
    """
    rows = torch.arange(len(valid), device=valid.device)[:, None]
    allowed = valid
    if source != "sequence":
        groups, offset = all_gather_with_grad(groups if source == "group" else 0 * groups)
        is_source = groups[offset + rows] == groups
        if pool_size:
            pools = all_gather_with_grad(get_global_row_indices(valid) // pool_size)[0]
            is_source &= pools[offset + rows] == pools
        if without_own:
            is_source = is_source.scatter(1, offset + rows, False)
        allowed = (is_source[:, :, None] & all_gather_with_grad(valid)[0]).flatten(1)
    if replacement:
        cumulative_counts = allowed.cumsum(1)
        ranks = (uniform(allowed, count) * cumulative_counts[:, -1:]).long()
        indices = torch.searchsorted(cumulative_counts, ranks, right=True)
        is_padding = indices == allowed.shape[1]
    else:
        keys = uniform(allowed, allowed.shape[1]).masked_fill(~allowed, -1)
        keys, indices = keys.topk(min(count, allowed.shape[1]), sorted=False)
        is_padding = keys < 0
    if source == "sequence":
        indices = rows * valid.shape[1] + indices
    return indices.masked_fill(is_padding, -1)


class CPCLoss(nn.Module):
    """The CPC loss as a module. It has trainable predictors, so optimize its parameters too.

    Args:
        latent_width: The number of channels of the latents.
        context_width: The number of channels of the contexts.
        steps: The number of future frames that each context predicts.
        first_step: The offset of the first target. If adjacent latents share input, use the first
            offset at which they do not.
        full_horizon: Whether to skip the last contexts, whose last target is beyond the input.
        negatives: The maximum number of negatives per prediction.
        negatives_from: Where negatives are sampled: "sequence", "group" or "batch".
        without_own: Whether to exclude a prediction's sequence from its group or batch.
        pool_size: Splits the batch into pools of this many sequences, which negatives stay within.
        independent_negatives: Whether each context draws its own negatives, with replacement, so
            that a target can be among them. Otherwise a sequence's contexts share distinct ones.
        scale_exponent: Dot products are divided by their dimension to this power.
        projection: The dimension in which logits are computed. The default is `latent_width`.
        hidden: The size of a hidden layer that the latents pass through before they are compared.
        predictor: The settings of the predictor. The default is one linear map per step.
        loss: The name of a loss of the family.
        temperature: The divisor of the cosines. With None, InfoNCE uses scaled dot products
            instead of cosines, and other losses use their default.
        margin: The margin of a loss that has one. With None, the loss uses its default.

    Raises:
        ValueError: If an argument is out of range, or is incompatible with another.
    """

    def __init__(
        self,
        latent_width: int,
        context_width: int,
        *,
        steps: int = 12,
        first_step: int = 1,
        full_horizon: bool = False,
        negatives: int = 128,
        negatives_from: NegativeSource = "sequence",
        without_own: bool = False,
        pool_size: int | None = None,
        independent_negatives: bool = False,
        scale_exponent: float = 0.5,
        projection: int | None = None,
        hidden: int | None = None,
        predictor: PredictorSettings | None = None,
        loss: LossName = "infonce",
        temperature: float | None = None,
        margin: float | None = None,
    ) -> None:
        super().__init__()
        if min(steps, first_step, negatives) < 1:
            raise ValueError(f"{steps=}, {first_step=} and {negatives=} must each be at least 1")
        _check_negative_source(negatives_from, without_own, pool_size)
        self.widths = latent_width, context_width
        self.steps = steps
        self.first_step = first_step
        self.min_frames = first_step + (steps if full_horizon else 1)
        self.negative_count = negatives
        self.negatives_from = negatives_from
        self.without_own = without_own
        self.pool_size = pool_size
        self.independent_negatives = independent_negatives
        width = projection or latent_width
        self.project = nn.Sequential()
        if hidden:
            self.project.extend([Linear(latent_width, hidden), nn.LayerNorm(hidden), nn.ReLU()])
        if projection or hidden:
            self.project.append(Linear(hidden or latent_width, width, bias=False))
        self.predictor = (predictor or LinearPredictorSettings()).build(context_width, width, steps)
        # The original loss is InfoNCE of dot products. The others need bounded logits.
        self.use_cosine = (loss, temperature, margin) != ("infonce", None, None)
        self.loss_function = ContrastiveLoss.from_name(loss, temperature, margin)
        cosine_scale = 1 / self.loss_function.temperature
        self.scale: float = cosine_scale if self.use_cosine else width**-scale_exponent

    def forward(
        self,
        latents: Tensor,
        contexts: Tensor,
        lengths: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Return the mean loss of all predictions whose anchor and target are not padding.

        Args:
            latents: `(batch, time, latent_width)`.
            contexts: `(batch, time, context_width)`. They must be a causal function of the input.
            lengths: `(batch,)`, the number of frames before the padding. The default is `time`.
            groups: `(batch,)`, the group index of each sequence, for `negatives_from="group"`.

        Raises:
            ValueError: If a shape is wrong, or `time` is too short for a prediction.
        """
        shapes = tuple(latents.shape), tuple(contexts.shape)
        if shapes != tuple((*latents.shape[:2], width) for width in self.widths):
            expected = " and ".join(f"(batch, time, {width})" for width in self.widths)
            raise ValueError(f"latents and contexts must have the shapes {expected}, not {shapes}")
        batch_size, time, _ = latents.shape
        if time < self.min_frames:
            raise ValueError(
                f"the input length {time} must be at least {self.min_frames}, "
                f"with first_step={self.first_step}"
            )
        device = latents.device
        rows = torch.arange(batch_size, device=device)
        lengths = torch.as_tensor([time] * len(rows) if lengths is None else lengths, device=device)
        valid = torch.arange(time, device=device) < lengths.view(batch_size, 1)
        latents, contexts = (x.masked_fill(~valid[..., None], 0) for x in (latents, contexts))
        groups = rows if groups is None else torch.as_tensor(groups, device=device)
        anchors = contexts[:, : -self.first_step]
        return self.compute_logits(latents, anchors, valid, groups, rows * time).compute_mean_loss()

    def compute_logits(
        self, latents: Tensor, anchors: Tensor, valid: Tensor, groups: Tensor, positions: Tensor
    ) -> ContrastiveLogits:
        """Compare prediction `[b, t, k]` with latent `[b, t + first_step + k]` and the negatives.

        Without `independent_negatives`, a target is never its own negative, even if it is sampled
        from an overlapping window.

        Args:
            latents: `(batch, frames, latent_width)`.
            anchors: The contexts of all frames except the last `first_step`.
            valid: `(batch, frames)`, False for padding and missing frames.
            groups: `(batch,)`, the group index of each sequence.
            positions: `(batch,)`, the corpus-wide index of each sequence's first frame.
        """
        anchor_count = latents.shape[1] - self.min_frames + 1
        predictions = self.predict_latents(anchors[:, :anchor_count])
        targets = self.project_targets(latents)
        sampled = sample_negatives(
            valid,
            groups,
            self.negative_count * (anchor_count if self.independent_negatives else 1),
            self.negatives_from,
            self.without_own,
            pool_size=self.pool_size,
            replacement=self.independent_negatives,
        )
        frame_ids = positions[:, None] + torch.arange(targets.shape[1], device=targets.device)
        pool, pool_ids = targets, frame_ids
        if self.negatives_from != "sequence":
            pool, pool_ids = (all_gather_with_grad(x)[0] for x in (targets, frame_ids))
        indices = sampled.clamp_min(0)
        candidates = F.embedding(indices, pool.flatten(0, 1))
        candidate_ids = pool_ids.flatten()[indices]
        if self.independent_negatives:
            shape = len(sampled), anchor_count, self.negative_count
            negatives = predictions @ candidates.view(*shape, -1).mT
            mask = torch.where(sampled.view(shape)[:, :, None] < 0, -torch.inf, 0.0)
            target_ids = self._stack_future(frame_ids[..., None])
            is_target = target_ids == candidate_ids.view(shape)[:, :, None]
        else:  # All predictions of a sequence share its negatives, so this is one matrix product.
            negatives = batched_linear(predictions.flatten(1, 2), candidates)
            negatives = negatives.unflatten(1, predictions.shape[1:3])
            is_excluded = (frame_ids[:, :, None] == candidate_ids[:, None]) | (sampled < 0)[:, None]
            mask = self._stack_future(torch.where(is_excluded, -torch.inf, 0.0))
            is_target = None
        positive = (predictions * self._stack_future(targets)).sum(-1).float()
        negatives = negatives.float() + mask
        valid = self._stack_future(valid[..., None])[..., 0] & valid[:, :anchor_count, None]
        return ContrastiveLogits(positive, negatives, valid, self.loss_function, is_target)

    def predict_latents(self, contexts: Tensor) -> Tensor:
        """Map `(batch, time, context_width)` to predictions, `(batch, time, steps, width)`."""
        predictions: Tensor = self.predictor(contexts)
        return F.normalize(predictions, dim=-1) if self.use_cosine else predictions

    def project_targets(self, latents: Tensor) -> Tensor:
        """Map latents to the scaled vectors whose dot product with a prediction is a logit."""
        targets: Tensor = self.project(latents)
        return (F.normalize(targets, dim=-1) if self.use_cosine else targets) * self.scale

    def _stack_future(self, x: Tensor) -> Tensor:
        """Gather `(batch, frames, c)` at each target into `(batch, anchors, steps, c)`."""
        anchor_count = x.shape[1] - self.min_frames + 1
        x = F.pad(x[:, self.first_step :], (0, 0, 0, self.steps - 1))
        if x.requires_grad:  # The backward pass of `unfold` is several times slower than copying.
            return torch.stack([x[:, k : k + anchor_count] for k in range(self.steps)], dim=2)
        return rearrange(x.unfold(1, self.steps, 1)[:, :anchor_count], "b t c k -> b t k c")


class CPCSettings(ContrastiveLossSettings, ObjectiveSettings):
    """Contrastive Predictive Coding for sequences."""

    steps: PositiveInt = 12
    """Number of future frames that each context predicts."""
    overlap: bool = False
    """Start at the next frame, although the first targets then share input with the context."""
    skip: NonNegativeInt = 0
    """Number of additional frames to skip before the first target."""
    full_horizon: bool = make_optional_field(False)
    """Predict only from the contexts whose targets all lie within the window."""
    negatives: PositiveInt = 128
    """Maximum number of negatives per prediction."""
    negatives_from: NegativeSource = "sequence"
    """Where negatives are sampled: the same sequence, the same group, or the whole batch."""
    without_own: bool = False
    """Sample negatives only from the other windows of the group or batch."""
    pool_size: PositiveInt | None = make_optional_field(None)
    """Number of consecutive windows that negatives stay within. If null, the whole batch."""
    independent_negatives: bool = make_optional_field(False)
    """Sample negatives for each context, with replacement, instead of once per window."""
    scale_exponent: NonNegativeFloat = make_optional_field(0.5)
    """Dot products are divided by their dimension to this power."""
    projection: PositiveInt | None = None
    """Dimension in which logits are computed, which limits the rank of each W_k."""
    hidden: PositiveInt | None = None
    """Size of a hidden layer that the latents pass through before logits are computed."""
    dropout: float = Field(0, ge=0, lt=1)
    """Dropout probability for the input of the context network."""
    predictor: _Predictor = Field({"name": "linear"}, validate_default=True)

    @model_validator(mode="after")
    def _validate_negative_source(self) -> Self:
        _check_negative_source(self.negatives_from, self.without_own, self.pool_size)
        return self

    def build(self, tower: Tower) -> Objective:
        return CPCObjective(self, tower)


class CPCObjective(Objective):
    """Trains a tower with `CPCLoss`, starting at the first frame that the context has not read."""

    def __init__(self, settings: CPCSettings, tower: Tower) -> None:
        super().__init__()
        min_offset = 1 if settings.overlap else tower.geometry.min_disjoint_offset
        self.first_step = min_offset + settings.skip
        self.dropout = settings.dropout
        if settings.negatives_from == "group":
            self.windows_per_group = settings.pool_size or WINDOWS_PER_GROUP
        names = CPCSettings.model_fields.keys() - {"name", "overlap", "skip", "dropout"}
        options = {name: getattr(settings, name) for name in names}
        widths = tower.encoder.width, tower.context.width
        self.heads = CPCLoss(*widths, first_step=self.first_step, **options)
        self.min_frames = self.heads.min_frames

    def forward(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> Tensor:
        loss_sum, count = self.terms(tower, batch, augmentations)
        return loss_sum / count.clamp_min(1)

    def terms(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> SumAndCount:
        return self.compute_logits(tower, batch, augmentations).compute_loss_sum_and_count()

    def compute_logits(
        self, tower: Tower, batch: Batch, augmentations: Augmentations
    ) -> ContrastiveLogits:
        """Run the tower on `batch`, and return the logits of all its predictions."""
        latents, valid = tower.encode_batch(batch, augmentations)
        past = apply_dropout(latents[:, : -self.first_step], self.dropout * self.training)
        anchors = tower.contexts(past)
        return self.heads.compute_logits(latents, anchors, valid, batch.groups, batch.positions)

    def measure(self, tower: Tower, batch: Batch) -> dict[str, float]:
        logits = self.compute_logits(tower, batch, ())
        accuracies = logits.compute_accuracy().tolist()
        return logits.compute_metrics(dict(enumerate(accuracies, self.first_step)))

    def projections(self, tower: Tower, batch: Batch) -> Tensor:
        return self.heads.project_targets(tower.latents(batch.samples))[batch.valid(tower.geometry)]

    def verify(self, tower: Tower, shape: tuple[int, ...]) -> None:
        # The steps that `overlap` adds share input by design, so the check starts after them.
        first_step = max(self.first_step, tower.geometry.min_disjoint_offset)
        check_causality(tower, self.heads.predictor, shape[0], first_step)


def _check_negative_source(
    negatives_from: NegativeSource, without_own: bool, pool_size: int | None
) -> None:
    allowed = ("group", "batch") if without_own else ("sequence", "group", "batch")
    if negatives_from not in allowed:
        raise ValueError(f"with {without_own=}, {negatives_from=} must be one of {allowed}")
    if pool_size is not None and pool_size < (min_size := 1 + without_own):
        raise ValueError(f"with {without_own=}, {pool_size=} must be at least {min_size}")
