"""The optimization loop that classification and CTC fine-tuning share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cpc.data.cache.builder import cache_items
from cpc.data.cache.sources import Clip
from cpc.device import DeviceConfig, fork_seeded_rng
from cpc.errors import TrainingError
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.model.model import Model
from cpc.nn.base import Augmentation
from cpc.tasks.scaling import regularize_std
from cpc.training.schedule import Budget, TrainState
from cpc.training.trainer import build_optimizer
from cpc.utils.logging import show_progress

type LearningRates = Mapping[nn.Module, float]
"""The modules to train, each with its peak learning rate."""

_MAX_RATE_AFTER_MUON = 2e-3
"""The AdamW rate of the default presets. Muon is stable at rates that are too high for AdamW."""


@dataclass(frozen=True)
class FinetuningOptions:
    """The arguments of `cpc.finetune` that apply to every kind of head."""

    layer: str
    frozen: bool
    steps: int | None
    seed: int

    def resolve_steps(self, default: int, bounds: tuple[int, int]) -> int:
        """Return `steps` if it is set, and otherwise `default` clamped to `bounds`."""
        return min(max(default, bounds[0]), bounds[1]) if self.steps is None else self.steps


class Finetuner:
    """Runs the forward pass and the optimizer for `model`, on its device with mixed precision."""

    def __init__(self, model: Model, options: FinetuningOptions) -> None:
        self.model = model
        self.options = options
        self.device_config = DeviceConfig.resolve(str(model.device), "auto")

    @property
    def base_learning_rate(self) -> float:
        """The rate at which AdamW would pretrain the model, which the fine-tuning rates scale."""
        settings = self.model.config.training
        max_rate = _MAX_RATE_AFTER_MUON if settings.optimizer == "muon" else math.inf
        return min(settings.learning_rate, max_rate)

    def compute_features(self, samples: Tensor, augmentations: Sequence[Augmentation]) -> Tensor:
        """Return the float32 output of the selected layer for a batch of `samples`."""
        tower = self.model.network.tower
        with self.device_config.autocast():
            latents = tower.latents(samples.to(self.device_config.device), augmentations)
            return (tower.contexts(latents) if self.options.layer == "context" else latents).float()

    def run_loop(
        self, title: str, compute_loss: Callable[[int], Tensor], rates: LearningRates, steps: int
    ) -> None:
        """Minimize a loss with AdamW, with warmup and decay.

        Args:
            title: The caption of the progress bar.
            compute_loss: Returns the loss for a step index.
            rates: The modules to train in place, with their peak learning rates.
            steps: The number of optimizer steps.

        Raises:
            TrainingError: If a parameter is not finite at the end.
        """
        modules, device = nn.ModuleList(rates), self.device_config.device
        schedule = {"learning_rate": 1, "warmup_steps": steps // 10 + 1, "decay": 0.7}
        settings = self.model.config.training.model_copy(update=schedule)
        optimizer = build_optimizer(modules[0].parameters(), settings, self.device_config)
        for module in [*rates][1:]:
            optimizer.add_param_group({"params": list(module.parameters())})
        scaler = torch.GradScaler(device.type, enabled=self.device_config.precision == "fp16")
        modules.train()
        with show_progress(title, steps) as update, fork_seeded_rng(self.options.seed, device):
            for step in range(steps):
                scaler.scale(compute_loss(step)).backward()
                lr_multiplier = TrainState(Budget(steps), step).compute_learning_rate(settings)
                for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                    group["lr"] = rate * lr_multiplier
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                update(step + 1)
        modules.eval()
        if not math.isfinite(sum(p.detach().sum().item() for p in modules.parameters())):
            raise TrainingError("fine-tuning diverged to non-finite weights: pass `frozen=True`")


def cache_readable_items(
    model: Model, items: Sequence[Item], skipped: dict[str, SkippedItem]
) -> list[Clip]:
    """Decode `items` into the cache, and return their clips. Add those that fail to `skipped`."""
    clips, failures = cache_items([i for i in items if i.id not in skipped], model.config.input)
    skipped |= {failure.item.id: skip_item(failure.item, failure.reason) for failure in failures}
    return clips


def compute_mean_and_scale(features: Tensor) -> tuple[nn.Buffer, nn.Buffer]:
    """Return buffers that standardize `features` of shape `(rows, feature_dim)` for a head."""
    scale = regularize_std(features.std(0, correction=0))
    return nn.Buffer(features.mean(0)), nn.Buffer(scale)
