"""The two-tower objective: CLIP's symmetric InfoNCE (Radford et al., arXiv 2103.00020).

To add a loss for pairs, subclass `CLIPObjective` and override `compute_losses`, then register a
subclass of `CLIPSettings` that builds it.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cpc.distributed.sharding import all_gather_with_grad
from cpc.errors import CPCError
from cpc.nn.base import Augmentations, Batch
from cpc.nn.heads import ProjectedContext
from cpc.nn.kernels.linear import disable_autocast, linear
from cpc.nn.tower import Tower
from cpc.objectives.base import Objective, ObjectiveSettings, compute_mean_context
from cpc.objectives.losses import ContrastiveLogits, info_nce, l2_normalize
from cpc.utils.settings import ANY_AXES

DEFAULT_PAIR_OBJECTIVE = "clip"
INITIAL_LOGIT_SCALE = 1 / 0.07
MAX_LOGIT_SCALE = 100.0


class CLIPSettings(ObjectiveSettings):
    """CLIP: each item of a pair must identify its partner among those of the batch."""

    # The default name is not serialized, because it would change the digest of saved models.
    name: str = Field("", exclude_if=lambda name: name == DEFAULT_PAIR_OBJECTIVE)
    projection: PositiveInt | None = 128
    """Dimension of the joint space. If null, the towers' features are compared directly."""
    dropout: float = Field(0, ge=0, lt=1)
    """Dropout probability for the input of each tower's projection into the joint space."""
    shared: bool = False
    """Use one tower for both columns."""

    axes = ANY_AXES
    tower_count = 2

    @property
    def shares_tower(self) -> bool:
        return self.shared

    def build(self, tower: Tower) -> Objective:
        return CLIPObjective(self)


class CLIPObjective(Objective):
    """Compares the embeddings of two towers in both directions, with a learned temperature.

    Rows whose content is equal in either column are not negatives of each other.
    """

    min_batch_size = 2

    def __init__(self, settings: CLIPSettings) -> None:
        super().__init__()
        self.dropout = settings.dropout
        self.log_scale = nn.Parameter(torch.tensor(math.log(INITIAL_LOGIT_SCALE)))

    @property
    def logit_scale(self) -> float:
        """The inverse temperature."""
        return min(self.log_scale.exp().item(), MAX_LOGIT_SCALE)

    def bind_towers(self, towers: Sequence[Tower], augmentations: Sequence[Augmentations]) -> None:
        first, second = towers
        if first.context.width != second.context.width:
            widths = f"the unequal widths {first.context.width} and {second.context.width}"
            raise CPCError(f"the towers have {widths}: set `objective.projection`")
        self.partner = None if second is first else second  # Its keys are `objective.partner.*`.
        self.partner_augmentations = augmentations[1]

    def compute_losses(self, positive: Tensor, negatives: Tensor) -> Tensor:
        """Return the unreduced loss of each anchor. The default is InfoNCE.

        Args:
            positive: `(...)`, the cosine of each anchor with its partner, times `logit_scale`.
            negatives: `(..., n)`, the same for the candidates of all ranks. Those that are not
                negatives of the anchor are `-inf`.
        """
        return info_nce(positive, negatives)

    @torch.no_grad()
    def before_step(self, tower: Tower, step: int) -> None:
        self.log_scale.clamp_(0, math.log(MAX_LOGIT_SCALE))

    def forward(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> Tensor:
        logits = self._encode_pairs(tower, batch, augmentations, self.partner_augmentations)
        return logits.compute_mean_loss()

    def measure(self, tower: Tower, batch: Batch) -> dict[str, float]:
        metrics = self._encode_pairs(tower, batch, (), ()).compute_metrics()
        return metrics | {"scale": self.logit_scale}

    def compute_features(self, tower: Tower, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the embedding of each item of the first column, before and after projection."""
        return self._embed_items(tower, batch, ())

    def compute_logits(self, first: Tensor, second: Tensor, related: Tensor) -> ContrastiveLogits:
        """Compare L2-normalized embeddings, each `(batch, width)`, in both directions.

        `related`, `(batch, global_batch)`, is True for the rows that are not negatives.
        """
        scale = self.log_scale.exp()
        positives, negatives = [], []
        for queries, targets in [(first, second), (second, first)]:
            anchors = scale * queries
            with disable_autocast(anchors):
                logits = linear(anchors[None], all_gather_with_grad(targets)[0])[0]
            negatives.append(logits.masked_fill(related, -torch.inf))
            positives.append((anchors * targets).sum(-1))
        positive = torch.stack(positives)[:, None]
        valid = torch.ones_like(positive, dtype=torch.bool)
        return ContrastiveLogits(
            positive, torch.stack(negatives)[:, None], valid, self.compute_losses
        )

    def _encode_pairs(
        self, tower: Tower, batch: Batch, *augmentations: Augmentations
    ) -> ContrastiveLogits:
        embeddings, same_content = [], []
        for inputs in zip([tower, self.partner or tower], batch.inputs, augmentations, strict=True):
            embeddings.append(l2_normalize(self._embed_items(*inputs)[1]))
        for column in batch.inputs:
            same_content.append(column.groups[:, None] == all_gather_with_grad(column.groups)[0])
        return self.compute_logits(embeddings[0], embeddings[1], same_content[0] | same_content[1])

    def _embed_items(
        self, tower: Tower, batch: Batch, augmentations: Augmentations
    ) -> tuple[Tensor, Tensor]:
        """Return each item's mean context, and its projection into the joint space."""
        pooled = batch.embeddings
        if pooled is None:
            pooled = compute_mean_context(tower, batch, augmentations)
        if isinstance(tower.context, ProjectedContext):
            return pooled, tower.context.project_pooled(pooled, self.dropout)
        return pooled, pooled
