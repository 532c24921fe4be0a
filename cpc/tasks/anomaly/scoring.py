"""The network's anomaly signals, surprise and novelty, as the output of an inference engine."""

from dataclasses import replace

import torch
from torch import Tensor

from cpc.inference.engine import InferenceEngine
from cpc.model.calibration import AnomalyCalibration
from cpc.model.network import PretrainingModule
from cpc.nn.base import Context, State
from cpc.nn.kernels.linear import linear
from cpc.objectives.cpc import CPCObjective
from cpc.objectives.losses import info_nce
from cpc.tasks.scaling import regularize_std

WHITENING_AXIS_COUNT = 64
WHITENING_RIDGE = 3.0
"""This multiple of the mean variance is added to the variance of each principal axis."""


def build_signal_engine(network: PretrainingModule, engine: InferenceEngine) -> InferenceEngine:
    """Return an engine whose features are surprise, novelty and each frame's center sample."""
    scorer = AnomalyScorer(network)

    def encode_with_samples(samples: Tensor) -> Tensor:
        centers = samples[:, engine.geometry.get_center_slice(samples.shape[1])]
        latents = network.tower.latents(compress_drift(samples, scorer.normal))
        return torch.cat([latents, centers], dim=-1)

    widths = {"signals": 2 + engine.modality.width}
    return replace(engine, encoder=encode_with_samples, context=scorer, layer_widths=widths)


def compress_drift(samples: Tensor, calibration: AnomalyCalibration) -> Tensor:
    """Divide each sample's distance beyond its channel's bounds by its squared drift factor.

    Otherwise one drifting channel would move every context far from the reference contexts.
    With the square, drift tends to reach the channel's own `level` limit before that of novelty.
    """
    if not len(calibration.channel_bounds):
        return samples
    clamped = samples.clamp(calibration.channel_bounds[0], calibration.channel_bounds[1])
    return clamped + (samples - clamped) / calibration.drift_factors.square()


def compute_whitening_axes(contexts: Tensor) -> Tensor:
    """Return the `axes` of `whiten_contexts` for the reference `contexts`.

    Without whitening, the few axes along which normal contexts vary most dominate the distance.
    """
    standardized = ((contexts - contexts.mean(0)) / regularize_std(contexts.std(0))).cpu().double()
    _, singular_values, axes = torch.linalg.svd(standardized, full_matrices=False)
    variances = singular_values.square()
    ridge = WHITENING_RIDGE * variances.sum() / contexts.shape[1] + 1e-12
    gains = (ridge / (variances + ridge)).sqrt()
    scaled_axes: Tensor = axes * (1 - gains).sqrt()[:, None]
    return scaled_axes[:WHITENING_AXIS_COUNT]


def whiten_contexts(standardized: Tensor, axes: Tensor) -> Tensor:
    """Multiply the component along each of the orthogonal `axes` by 1 minus its squared norm."""
    return standardized - standardized @ axes.T @ axes if len(axes) else standardized


class AnomalyScorer(Context):
    """A wrapper of the context network that outputs each frame's surprise and novelty.

    It maps `(batch, time, latent_dim + extra)` to `(batch, time, 2 + extra)`; the extra columns
    pass through. Its state is the last `max_offset` contexts, whose predictions target later
    frames, followed by the context network's state. Surprise is 0 unless the objective is CPC.
    """

    def __init__(self, network: PretrainingModule, context: Context | None = None) -> None:
        super().__init__()
        assert network.normal is not None
        self.network = network
        objective = network.objective
        self.heads = objective.heads if isinstance(objective, CPCObjective) else None
        self.normal = normal = network.normal
        self.context = context or network.tower.context
        self.max_offset = self.heads.first_step + self.heads.steps - 1 if self.heads else 1
        self.mean = normal.contexts.mean(0)
        scale = regularize_std(normal.contexts.std(0)) * len(self.mean) ** 0.5
        standardized = (normal.contexts - self.mean) / scale
        whitened = whiten_contexts(standardized, normal.whitening_axes)
        # The references keep their norm, so whitening does not change the unit of a distance.
        gain = (standardized.norm() + 1e-9) / (whitened.norm() + 1e-9)
        self.scale = scale / gain
        self.references = whitened * gain

    def initial_state(self, batch: int) -> State:
        return self.mean.expand(batch, self.max_offset, -1), *self.context.initial_state(batch)

    def for_few(self) -> Context:
        return AnomalyScorer(self.network, self.context.for_few())

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        latents, extra = latents.tensor_split([self.network.tower.encoder.width], dim=-1)
        contexts, context_state = self.context(latents, state[1:])
        history = torch.cat([state[0], contexts], dim=1)
        signals = self._compute_surprise(history, latents), self._compute_novelty(contexts)
        return torch.dstack([*signals, extra]), (history[:, -self.max_offset :], *context_state)

    def _compute_surprise(self, history: Tensor, latents: Tensor) -> Tensor:
        """Return each latent's InfoNCE loss against the fixed negatives, averaged over offsets."""
        if self.heads is None:
            return torch.zeros_like(latents[..., 0])
        predictions = self.heads.predict_latents(history).unbind(2)
        targets = self.heads.project_targets(latents)
        negatives = self.heads.project_targets(self.normal.latents[None])[0]
        losses = []
        for offset, prediction in enumerate(predictions, self.heads.first_step):
            aligned = prediction[:, self.max_offset - offset :][:, : latents.shape[1]]
            losses.append(info_nce((aligned * targets).sum(-1), linear(aligned, negatives)))
        return torch.stack(losses).mean(0)

    def _compute_novelty(self, contexts: Tensor) -> Tensor:
        """Return the distance to the nearest reference context, which detects predictable drift."""
        references = self.references
        queries = whiten_contexts((contexts - self.mean) / self.scale, self.normal.whitening_axes)
        nearest = linear(queries, -2 * references, references.square().sum(-1)).argmin(-1)
        distances: Tensor = torch.linalg.vector_norm(queries - references[nearest], dim=-1)
        return distances
