"""CPC for grids (Hénaff et al., arXiv 1905.09272).

In each direction, the context at a patch predicts the patches in the following rows of its column.
Negatives are sampled from the patches of the whole batch.
"""

from typing import cast

import torch
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.distributed.sharding import all_gather_with_grad, draw_shared
from cpc.errors import CPCError
from cpc.nn.base import Augmentations, Batch
from cpc.nn.contexts.pixelcnn import MultiDirectionContext, orient_grid
from cpc.nn.kernels.linear import Linear, linear
from cpc.nn.tower import Tower
from cpc.objectives.base import Objective, ObjectiveSettings
from cpc.objectives.causality import check_grid_causality
from cpc.objectives.losses import ContrastiveLogits, ContrastiveLoss, ContrastiveLossSettings

_INFO_NCE_TEMPERATURE = 0.1
_DOT_PRODUCT_SCALE = 0.1


class GridCPCSettings(ContrastiveLossSettings, ObjectiveSettings):
    """Contrastive Predictive Coding for grids."""

    steps: PositiveInt = 2
    """Maximum number of rows that each context predicts."""
    skip: NonNegativeInt = 0
    """Number of rows to skip, in addition to those that share pixels with the context."""
    negatives: PositiveInt | None = None
    """Number of negatives per prediction, sampled from the batch. If null, all of its patches."""
    projection: PositiveInt = 64
    """Dimension in which logits are computed."""
    plain: bool = False
    """With infonce and no temperature, use 0.1 times the dot product instead of the cosine."""

    axes = 2

    @property
    def cosine_loss_function(self) -> ContrastiveLoss | None:
        """The loss of cosine logits, or None if the logits are dot products."""
        if (self.loss, self.temperature) != ("infonce", None):
            return self.loss_function
        loss = ContrastiveLoss.from_name(self.loss, _INFO_NCE_TEMPERATURE, self.margin)
        return None if self.plain else loss

    def build(self, tower: Tower) -> Objective:
        return GridCPCObjective(self, tower)


class GridCPCObjective(Objective):
    """Trains a grid tower with one linear predictor per direction and a shared target projection.

    Raises:
        CPCError: If the context network of `tower` has no directions.
    """

    def __init__(self, settings: GridCPCSettings, tower: Tower) -> None:
        super().__init__()
        if not isinstance(tower.context, MultiDirectionContext):
            raise CPCError("grid-cpc requires a directional `context.name`, such as 'pixelcnn'")
        self.settings = settings
        self.first_step = tower.geometry.min_disjoint_offset + settings.skip
        self.cosine_loss = settings.cosine_loss_function
        self.project = Linear(tower.encoder.width, settings.projection)
        direction_count = len(tower.context.networks)
        widths = tower.context.width // direction_count, settings.steps * settings.projection
        self.predictors = nn.ModuleList(Linear(*widths) for _ in range(direction_count))

    def forward(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> Tensor:
        logits, _ = self.compute_logits(tower, tower.latents(batch.samples, augmentations))
        return logits.compute_mean_loss()

    def compute_logits(self, tower: Tower, latents: Tensor) -> tuple[ContrastiveLogits, Tensor]:
        """Return the flattened logits of all predictions, and the row offset of each target."""
        assert isinstance(tower.context, MultiDirectionContext)
        targets, rank_offset = all_gather_with_grad(self._project_targets(latents))
        sampled = torch.arange(len(targets), device=targets.device)
        patch_ids = sampled[rank_offset:][: latents[..., 0].numel()].view(latents.shape[:3])
        anchor_rows = latents.shape[1] - self.first_step
        predictions, target_ids, row_offsets = [], [], []
        for direction, network in enumerate(tower.context.networks):
            contexts = network(orient_grid(latents, direction)[:, :anchor_rows])
            x = self.predictors[direction](contexts.flatten(1, 2))
            x = rearrange(x, "b (i j) (k c) -> k b i j c", i=anchor_rows, k=self.settings.steps)
            for step, rows in enumerate(x[:anchor_rows].unbind()):
                offset = self.first_step + step
                predictions.append(rows[:, : anchor_rows - step].flatten(0, 2))
                target_ids.append(orient_grid(patch_ids, direction)[:, offset:].flatten())
                row_offsets.append(torch.full_like(target_ids[-1], offset))
        scale = 1 / self.cosine_loss.temperature if self.cosine_loss else _DOT_PRODUCT_SCALE
        queries = self._normalize_if_cosine(torch.cat(predictions)) * scale
        positive_ids = torch.cat(target_ids)
        # Negative sampling. All ranks draw the same patches, and all predictions share them.
        if (count := self.settings.negatives) and count < len(targets):
            sampled = draw_shared(torch.rand, targets, len(targets)).topk(count, sorted=False)[1]
        negatives = linear(queries[None], F.embedding(sampled, targets))[0].float()
        positive = (queries * F.embedding(positive_ids, targets)).sum(-1).float()
        negatives = negatives.masked_fill(positive_ids[:, None] == sampled, -torch.inf)
        loss = self.cosine_loss or ContrastiveLoss("infonce")
        return ContrastiveLogits.from_flat(positive, negatives, loss), torch.cat(row_offsets)

    def measure(self, tower: Tower, batch: Batch) -> dict[str, float]:
        logits, offsets = self.compute_logits(tower, tower.latents(batch.samples))
        is_correct = logits.compute_accuracy()
        accuracies = {k: is_correct[offsets == k].mean().item() for k in offsets.unique().tolist()}
        return logits.compute_metrics(accuracies)

    def projections(self, tower: Tower, batch: Batch) -> Tensor:
        return self._project_targets(tower.latents(batch.samples))

    def verify(self, tower: Tower, shape: tuple[int, ...]) -> None:
        span = tower.geometry.span
        grid_size, channels = shape
        if span.count_outputs(grid_size) <= self.first_step:
            raise CPCError(
                f"`encoder.patch={span.size}` and `encoder.stride={span.hop}` leave nothing to "
                f"predict: `input.size={grid_size}` must be at least "
                f"{span.count_inputs(self.first_step + 1)}, or the patch must be smaller"
            )
        check_grid_causality(tower, cast(MultiDirectionContext, tower.context).networks, channels)

    def _project_targets(self, latents: Tensor) -> Tensor:
        return self._normalize_if_cosine(self.project(latents.flatten(1, 2)).flatten(0, 1))

    def _normalize_if_cosine(self, x: Tensor) -> Tensor:
        return F.normalize(x.float(), dim=-1) if self.cosine_loss else x
