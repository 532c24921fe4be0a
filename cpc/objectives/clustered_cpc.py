"""CPC across two augmented views, with a loss on the cluster assignments of their frames.

Each view's contexts predict the future latents of the other view, so nothing that an augmentation
changes helps the prediction. Each frame also predicts the cluster that the other view of that frame
is assigned to, as in SwAV (Caron et al., 2020) and Spin (Chang, Liu and Glass, 2023).
"""

from dataclasses import replace

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from cpc.distributed.sharding import all_gather_with_grad, apply_dropout
from cpc.nn.base import Augmentations, Batch
from cpc.nn.kernels.linear import Linear
from cpc.nn.tower import Tower
from cpc.objectives.base import Objective, SumAndCount
from cpc.objectives.cpc import CPCObjective, CPCSettings
from cpc.objectives.losses import l2_normalize

_HEAD_WIDTH = 256
_EMBEDDING_WIDTH = 64
_PREDICTION_TEMPERATURE = 0.1
_ASSIGNMENT_TEMPERATURE = 0.03
_SINKHORN_ITERATIONS = 3
_WINDOW_CENTERING = 0.5
"""The fraction of a window's mean score that is subtracted, so that clusters are not its source."""


class ClusteredCPCSettings(CPCSettings):
    """CPC across two augmented views of a sequence, which must also agree on frame clusters."""

    clusters: int = Field(64, ge=2)
    """Number of clusters that the frames of a batch are divided among."""
    cluster_weight: NonNegativeFloat = 0.5
    """Weight of the cluster loss, beside the CPC loss."""

    def build(self, tower: Tower) -> Objective:
        return ClusteredCPCObjective(self, tower)


class ClusteredCPCObjective(CPCObjective):
    """Trains on two views of each window. Validation measures plain CPC, on one view."""

    def __init__(self, settings: ClusteredCPCSettings, tower: Tower) -> None:
        super().__init__(settings, tower)
        self.cluster_weight = settings.cluster_weight
        self.cluster_head = nn.Sequential(
            Linear(tower.context.width, _HEAD_WIDTH),
            nn.LayerNorm(_HEAD_WIDTH),
            nn.ReLU(),
            Linear(_HEAD_WIDTH, _EMBEDDING_WIDTH),
        )
        self.prototypes = nn.Parameter(0.1 * torch.randn(settings.clusters, _EMBEDDING_WIDTH))

    def terms(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> SumAndCount:
        latents, valid = encode_aligned_views(tower, batch, augmentations)
        contexts = tower.contexts(apply_dropout(latents, self.dropout * self.training))
        scores = l2_normalize(self.cluster_head(contexts)) @ l2_normalize(self.prototypes).T
        view_latents, view_scores = _split_views(latents), _split_views(scores.float())
        loss_sum = torch.zeros((), device=valid.device)
        for view, view_contexts in enumerate(_split_views(contexts)):
            logits = self.heads.compute_logits(
                view_latents[1 - view], view_contexts, valid, batch.groups, batch.positions
            )
            assignments = assign_clusters(view_scores[1 - view].detach(), valid)
            log_probabilities = (view_scores[view] / _PREDICTION_TEMPERATURE).log_softmax(-1)
            loss_sum += logits.compute_loss_sum_and_count()[0] / self.heads.steps
            loss_sum -= self.cluster_weight * (assignments * log_probabilities).sum()
        return loss_sum, 2 * valid.sum()


def encode_aligned_views(
    tower: Tower, batch: Batch, augmentations: Augmentations
) -> tuple[Tensor, Tensor]:
    """Return the latents of two adjacent views per window, and the mask of frames valid in both.

    An augmentation that moves samples in time is drawn once, so that the views stay aligned. It is
    applied to the samples, since the views already differ after the front end.
    """
    for augment in augmentations:
        if augment.shifts_time:
            batch = replace(batch, samples=augment(batch.samples))
    per_view = [augment for augment in augmentations if not augment.shifts_time]
    views = batch.map_tensors(lambda x: x.repeat_interleave(2, dim=0))
    latents, valid = tower.encode_batch(views, per_view)
    return latents, torch.logical_and(*_split_views(valid))


def _split_views(x: Tensor) -> tuple[Tensor, ...]:
    return x.reshape(-1, 2, *x.shape[1:]).unbind(1)


def assign_clusters(scores: Tensor, valid: Tensor) -> Tensor:
    """Softly assign frames so that the clusters are about equally large, by Sinkhorn's algorithm.

    Args:
        scores: `(batch, frames, clusters)`, the cosine of each frame with each prototype.
        valid: `(batch, frames)`, False for the frames to ignore.

    Returns:
        Probabilities in the shape of `scores`, which are zero for an ignored frame. The clusters
        are balanced over the windows of all ranks.
    """
    mask = valid[..., None]
    window_means = (scores * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1)
    logits = (scores - _WINDOW_CENTERING * window_means) / _ASSIGNMENT_TEMPERATURE
    weights, offset = all_gather_with_grad(logits.softmax(-1) * mask)
    for _ in range(_SINKHORN_ITERATIONS):
        weights = weights / weights.sum((0, 1)).clamp_min(1e-30)
        weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)
    return weights[offset : offset + len(scores)]
