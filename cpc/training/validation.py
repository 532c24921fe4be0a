"""Validation metrics on held-out windows, and detection of divergence and collapse."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from cpc.data.loaders import BatchLoader
from cpc.device import fork_seeded_rng
from cpc.errors import CPCError
from cpc.model.network import PretrainingModule
from cpc.nn.base import Batch
from cpc.training.metrics import CHANCE_BOUND
from cpc.training.trainer import Trainer
from cpc.utils.logging import logger

LAYERS = "latent", "context", "projection"
_VALID_WINDOWS = 64
_SPECTRUM_WINDOWS = 16
_NOMINAL_WINDOW_FRAMES = 256
"""Both window counts are for windows of this length, and are lower for longer ones."""
_SELECTION_PASSES = 2
"""Early stopping scores no more windows than cover the validation data this many times."""
_MAX_SELECTION_BATCHES = 4
_COLLAPSED_SPREAD_FRACTION = 0.03
"""Features have collapsed if their spread is below this fraction of the untrained network's."""
_DIVERGED_BOUND = -1e4
_DIVERGED_LOSS_RATIO = 1e4
"""Without a bound, a loss has exploded if it is this multiple of its initial value, and of 1."""


@dataclass(frozen=True)
class ValidationMetrics:
    """The result of one validation pass."""

    scalars: dict[str, float]
    spectra: dict[str, list[float]]
    """The singular values of each layer's centered features, in descending order."""


class Validator:
    """Scores the same windows with the same negatives each time.

    Create it before training or resuming: it records the initial metrics as a reference.
    """

    def __init__(self, trainer: Trainer, loader: BatchLoader) -> None:
        self.trainer = trainer
        settings = trainer.config.training
        windows_per_batch = settings.batch_size * max(1, settings.window // _NOMINAL_WINDOW_FRAMES)
        is_grid = loader.modality.axes == 2
        window_count = min(_VALID_WINDOWS, len(loader.clips)) if is_grid else _VALID_WINDOWS
        steps = range(math.ceil(window_count / windows_per_batch))
        self.batches = [loader.load_batch(0, step).to(trainer.device) for step in steps]
        self.spectrum_batches = self.batches[: math.ceil(_SPECTRUM_WINDOWS / windows_per_batch)]
        sample_count = _SELECTION_PASSES * sum(clip.length for clip in loader.clips)
        batch_count = math.ceil(sample_count / (loader.batch_size * loader.window_samples))
        self.selection_batches = self.batches[: min(batch_count, _MAX_SELECTION_BATCHES)]
        self.initial_metrics = self.evaluate()
        if self.initial_metrics.scalars["loss"] == 0:
            logger.warning("Too little is held out to have negatives, so validation shows nothing.")

    def evaluate(self) -> ValidationMetrics:
        """Compute the objective's metrics, and each layer's spectrum, effective rank and spread."""
        with self._enter_evaluation_mode() as network:
            objective, tower = network.objective, network.tower
            per_batch = [compute_batch_metrics(network, batch) for batch in self.batches]
            activations = [
                (*objective.compute_features(tower, batch), objective.projections(tower, batch))
                for batch in self.spectrum_batches
            ]
        scalars = {name: fmean(metrics[name] for metrics in per_batch) for name in per_batch[0]}
        spectra = {}
        for layer, outputs in zip(LAYERS, zip(*activations, strict=True), strict=True):
            if outputs[0] is not None:
                features = torch.cat(outputs).float().cpu()
                singular_values = compute_singular_values(features)
                scalars[f"effective_rank/{layer}"] = compute_effective_rank(singular_values)
                scalars[f"spread/{layer}"] = compute_spread(features)
                spectra[layer] = singular_values.tolist()
        return ValidationMetrics(scalars, spectra)

    def compute_selection_loss(self) -> float:
        """Return the negated bound, or the loss of an objective that has no bound.

        Unlike the loss, the bound does not worsen when a queue supplies more negatives.
        """
        with self._enter_evaluation_mode() as network:
            per_batch = [compute_batch_metrics(network, batch) for batch in self.selection_batches]
        return fmean(-each["bound"] if "bound" in each else each["loss"] for each in per_batch)

    @contextmanager
    def _enter_evaluation_mode(self) -> Iterator[PretrainingModule]:
        trainer = self.trainer
        with torch.no_grad(), fork_seeded_rng(0, trainer.device), trainer.device_config.autocast():
            yield trainer.network.eval()
        trainer.network.train()

    def detect_divergence(self, scalars: dict[str, float]) -> str | None:
        """Return a description of the divergence or collapse that `scalars` show, or None.

        Collapse is relative to the untrained network, so constant input is not mistaken for it.
        """
        if not all(map(math.isfinite, scalars.values())):
            return "the features are NaN"
        bound = scalars.get("bound")
        max_loss = _DIVERGED_LOSS_RATIO * max(1, abs(self.initial_metrics.scalars["loss"]))
        if scalars["loss"] > max_loss if bound is None else bound < _DIVERGED_BOUND:
            return f"the loss exploded, to {scalars['loss']:.3g}"
        if bound is not None and bound > CHANCE_BOUND:
            return None
        for layer in ("latent", "context"):
            initial = self.initial_metrics.scalars[f"spread/{layer}"]
            current = scalars[f"spread/{layer}"]
            if initial > 1e-3 and current < _COLLAPSED_SPREAD_FRACTION * initial:
                return (
                    f"the features collapsed: the {layer}s are nearly the same for every input "
                    f"(their spread fell from {initial:.2g} to {current:.2g})"
                )
        return None


def compute_batch_metrics(network: PretrainingModule, batch: Batch) -> dict[str, float]:
    """Return the objective's metrics. Raise `CPCError` if `loss` is missing."""
    metrics = network.objective.measure(network.tower, batch)
    if "loss" not in metrics:
        raise CPCError("the objective's measure must also return loss")
    return metrics


def compute_singular_values(features: Tensor) -> Tensor:
    """Return the standard deviations of `(rows, feature_dim)` along its principal axes.

    These are the singular values of the centered rows over `sqrt(rows)`, in descending order.
    """
    if not len(features):
        return torch.zeros(1)
    centered = features.to(torch.float64, copy=True)
    centered -= centered.mean(0)
    if not centered.isfinite().all():
        return torch.tensor([math.nan])
    centered = centered.T if len(centered) < centered.shape[1] else centered
    variances: Tensor = torch.linalg.eigvalsh(centered.T @ centered / len(features))
    return variances.clamp_min(0).sqrt().flip(0)[: max(1, len(features) - 1)]


def compute_effective_rank(values: Tensor) -> float:
    """Return the exponential of the entropy of singular `values`: from 1 to `len(values)`."""
    return float(torch.special.entr(values / values.sum().clamp_min(1e-30)).sum().exp())


def compute_spread(features: Tensor) -> float:
    """Return the norm of the centered rows over that of the rows: 0 if all rows are equal."""
    return float((features - features.mean(0)).norm() / features.norm().clamp_min(1e-30))
