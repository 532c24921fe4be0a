"""Knowledge distillation: a student regresses a frozen teacher's features, beside the CPC loss.

The teacher is not part of the network. `cpc.training.teacher` puts its features in each batch.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from cpc.distributed.sharding import apply_dropout
from cpc.errors import CPCError
from cpc.nn.base import Augmentations, Batch
from cpc.nn.kernels.linear import Linear
from cpc.nn.tower import Tower
from cpc.objectives.base import Objective, SumAndCount
from cpc.objectives.cpc import CPCObjective, CPCSettings
from cpc.objectives.losses import ContrastiveLogits, l2_normalize

_VALIDATION_TEMPERATURE = 0.1


class DistillationSettings(CPCSettings):
    """Distillation from a frozen teacher, for sequences."""

    teacher: str | None = None
    """Digest of the teacher model. --teacher sets it."""
    teacher_layer: str | int | None = None
    """Layer of the teacher whose features are the targets. If null, its default layer."""
    target_width: PositiveInt = 128
    """Number of principal components that a wider teacher is reduced to."""
    centering: NonNegativeFloat = 0
    """Subtract the teacher's mean over each window and this many seconds on either side of it."""
    cpc_weight: NonNegativeFloat = 0.02
    """Weight of the CPC loss, beside the cosine distance to the targets."""

    def build(self, tower: Tower) -> Objective:
        return DistillationObjective(self, tower)


class DistillationObjective(CPCObjective):
    """Minimizes each frame's cosine distance to `Batch.targets`, plus a weighted CPC loss.

    If the contexts are as wide as the targets, they are compared directly, so that the features
    take on the teacher's geometry. Otherwise a linear head maps them to the targets.
    """

    def __init__(self, settings: DistillationSettings, tower: Tower) -> None:
        super().__init__(settings, tower)
        self.cpc_weight = settings.cpc_weight
        self.target_width = settings.target_width
        widths = tower.context.width, self.target_width
        self.target_head = nn.Identity() if widths[0] == widths[1] else Linear(*widths)

    def terms(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> SumAndCount:
        latents, valid = tower.encode_batch(batch, augmentations)
        contexts = tower.contexts(apply_dropout(latents, self.dropout * self.training))
        predictions, targets = self._normalize_pair(contexts, batch)
        distances = 1 - (predictions * targets).sum(-1)
        anchors = contexts[:, : -self.first_step]
        logits = self.heads.compute_logits(latents, anchors, valid, batch.groups, batch.positions)
        cpc_sum = logits.compute_loss_sum_and_count()[0] / self.heads.steps
        return (distances * valid).sum() + self.cpc_weight * cpc_sum, valid.sum()

    def measure(self, tower: Tower, batch: Batch) -> dict[str, float]:
        """Return the loss, and how well each frame identifies its target within its window."""
        latents, valid = tower.encode_batch(batch)
        predictions, targets = self._normalize_pair(tower.contexts(latents), batch)
        scores = (predictions @ targets.mT).float() / _VALIDATION_TEMPERATURE
        is_target = torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
        negatives = scores.masked_fill(is_target | ~valid[:, None], -torch.inf)
        positive = scores.diagonal(dim1=1, dim2=2)
        logits = ContrastiveLogits(positive[..., None], negatives[:, :, None], valid[..., None])
        return logits.compute_metrics() | {"loss": self(tower, batch, ()).item()}

    def _normalize_pair(self, contexts: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the predictions and the targets at unit length, each `(batch, frames, width)`."""
        if batch.targets is None:
            raise CPCError("the objective distill needs a `teacher`")
        return l2_normalize(self.target_head(contexts)), l2_normalize(batch.targets)
