"""Modules that follow a tower: CPC predictors, projection heads and their batch normalization."""

from typing import cast

import torch
from einops.layers.torch import Rearrange
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.distributed.sharding import all_gather_with_grad, apply_dropout
from cpc.nn.base import Context, PredictorSettings, State
from cpc.nn.contexts.transformer import Transformer, TransformerLayerSettings, TransformerSettings
from cpc.nn.kernels.linear import Linear

_BATCH_NORM_MOMENTUM = 0.1
_PROJECTION_NORM_EPSILON = 1e-3
"""Large enough that a feature which is constant in training cannot dominate at inference time."""


class LinearPredictorSettings(PredictorSettings):
    """One matrix W_k per step, which makes a logit the bilinear form `z' W_k c`."""

    def build(self, channels: int, width: int, steps: int) -> nn.Module:
        split_steps = Rearrange("b t (k c) -> b t k c", k=steps)
        return nn.Sequential(Linear(channels, steps * width, bias=False), split_steps)


class TransformerPredictorSettings(TransformerLayerSettings, PredictorSettings):
    """One causal transformer layer per step."""

    heads: PositiveInt = 8
    """Number of attention heads."""
    window: PositiveInt = 128
    """Number of contexts that a prediction attends to."""
    hidden: PositiveInt = 2048
    """Hidden size of the feed-forward layer."""

    def build(self, channels: int, width: int, steps: int) -> nn.Module:
        settings = TransformerSettings(width=width, layers=1, **self.model_dump(exclude={"name"}))
        return _TransformerPerStep([Transformer(channels, settings) for _ in range(steps)])


class _TransformerPerStep(nn.Module):
    def __init__(self, networks: list[Transformer]) -> None:
        super().__init__()
        self.steps = nn.ModuleList(networks)
        self.initial_state = networks[0].initial_state

    def forward(self, contexts: Tensor) -> Tensor:
        state = self.initial_state(len(contexts))
        return torch.stack([network(contexts, state)[0] for network in self.steps], dim=2)


class GatheredBatchNorm(nn.Module):
    """Batch normalization of `(rows, width)` with statistics over the rows of all ranks.

    It replaces `torch.nn.SyncBatchNorm`, which rejects CPU tensors.
    """

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.mean = nn.Buffer(torch.zeros(width))
        self.variance = nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        # A head has only one row per view, so normalizing all rows on every rank is cheap.
        rows, offset = all_gather_with_grad(x)
        state = self.mean, self.variance, self.weight, self.bias
        normalized = F.batch_norm(rows, *state, self.training, _BATCH_NORM_MOMENTUM, self.epsilon)
        return normalized[offset:][: len(x)]

    def normalize_with_running_stats(self, x: Tensor) -> Tensor:
        """Normalize `(..., width)` with the running statistics, even in training mode."""
        return (x - self.mean) * (self.weight * (self.variance + self.epsilon).rsqrt()) + self.bias


def build_mlp_head(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Module:
    """Create the two-layer projection or prediction head of the two-view objectives."""
    hidden_layer = nn.Linear(input_dim, hidden_dim, bias=False), GatheredBatchNorm(hidden_dim)
    return nn.Sequential(*hidden_layer, nn.ReLU(), nn.Linear(hidden_dim, output_dim))


class ProjectedContext(Context):
    """A context network followed by a projection into the joint space of two towers.

    The projection is affine, so it commutes with mean pooling.
    """

    def __init__(self, inner: Context, width: int) -> None:
        super().__init__()
        self.width = width
        self.inner = inner
        self.norm = GatheredBatchNorm(inner.width, _PROJECTION_NORM_EPSILON)
        self.projection = Linear(inner.width, width)

    def initial_state(self, batch: int) -> State:
        return self.inner.initial_state(batch)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        contexts, state = self.inner(latents, state)
        projected = self.projection(self.norm.normalize_with_running_stats(contexts).flatten(1, -2))
        return projected.view(*contexts.shape[:-1], -1), state

    def project_pooled(self, pooled: Tensor, dropout: float) -> Tensor:
        """Project `(batch, inner.width)`. Training mode uses batch statistics and `dropout`."""
        normalized = apply_dropout(self.norm(pooled), dropout * self.training)
        return cast(Tensor, self.projection(normalized[None])[0])
