"""Augmentations of `(patches, channels, rows, columns)` tensors, drawn for each patch.

Patches of one image share colors and continue each other's edges. Without augmentation, a model
matches them by these shortcuts and learns nothing else.
"""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from cpc.kit import Augmentation, crop_grids, uniform


class _PatchAugmentation(Augmentation):
    axes = 2


def _draw_signed(x: Tensor, channels: int = 1) -> Tensor:
    """Draw values in [-1, 1) of shape `(patches, channels, 1, 1)`."""
    return 2 * uniform(x, channels, 1, 1) - 1


def _draw_mask(x: Tensor, chance: float) -> Tensor:
    return uniform(x, 1, 1, 1) < chance


class ColorDrop(_PatchAugmentation):
    """Copy one random channel to all channels."""

    chance: float = Field(0.8, ge=0, le=1)
    """Probability for each patch."""

    frontend = "scaled"

    def __call__(self, x: Tensor) -> Tensor:
        patch_count, channels = x.shape[:2]
        selected = (channels * uniform(x, 1)).long()
        source = torch.where(
            _draw_mask(x, self.chance)[..., 0, 0], selected, torch.arange(channels, device=x.device)
        )
        planes = source + channels * torch.arange(patch_count, device=x.device)[:, None]
        return x.flatten(0, 1).index_select(0, planes.flatten()).view_as(x)


class ColorChange(_PatchAugmentation):
    """Change the brightness, contrast and tint of standardized pixels."""

    brightness: NonNegativeFloat = 0.8
    """Maximum shift of all channels, in standard deviations."""
    contrast: NonNegativeFloat = 0.4
    """Maximum change of the log contrast."""
    tint: NonNegativeFloat = 0.2
    """Maximum independent shift of each channel."""

    frontend = "scaled"

    def __call__(self, x: Tensor) -> Tensor:
        gain = (self.contrast * _draw_signed(x)).exp()
        shift = self.brightness * _draw_signed(x) + self.tint * _draw_signed(x, x.shape[1])
        return (x * gain).add_(shift)


class Flip(_PatchAugmentation):
    """Flip horizontally."""

    chance: float = Field(0.5, ge=0, le=1)
    """Probability for each patch."""

    def __call__(self, x: Tensor) -> Tensor:
        return torch.where(_draw_mask(x, self.chance), x.flip(3), x)


class PatchJitter(_PatchAugmentation):
    """Translate and shear by whole pixels, with replicate padding."""

    amount: NonNegativeFloat = 0.1
    """Maximum translation, as a fraction of the patch size."""
    shear: NonNegativeFloat = 0.0
    """Maximum slope of the shear."""

    def __call__(self, x: Tensor) -> Tensor:
        size = x.shape[3]
        offsets = torch.arange(size, device=x.device)
        rows = offsets[:, None] + self.amount * size * _draw_signed(x)
        columns = offsets + self.amount * size * _draw_signed(x)
        if self.shear:
            columns = columns + self.shear * _draw_signed(x) * (offsets[:, None] - (size - 1) / 2)
        rows, columns = (source.round().long().clamp(0, size - 1) for source in (rows, columns))
        source = (rows * size + columns).flatten(2).expand(-1, x.shape[1], -1)
        return x.flatten(2).gather(2, source).view_as(x)


class Zoom(_PatchAugmentation):
    """Crop a random rectangle, and resize it to the patch size."""

    smallest: float = Field(0.4, gt=0, le=1)
    """Minimum fraction of the area that is selected."""

    def __call__(self, x: Tensor) -> Tensor:
        return crop_grids(x.movedim(1, 3), x.shape[3], (self.smallest, 1)).movedim(3, 1)
