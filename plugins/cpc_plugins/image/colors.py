"""SimCLR's augmentations, on pixels from 0 to 1 of shape `(views, channels, rows, columns)`."""

import math

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from cpc.kit import Augmentation, disable_autocast, uniform

LUMINANCE = 0.299, 0.587, 0.114


class ColorJitter(Augmentation):
    """Change brightness, contrast, saturation and hue with one affine map of the colors."""

    chance: float = Field(0.8, ge=0, le=1)
    """Probability for each view."""
    strength: float = Field(0.4, ge=0, le=1)
    """Maximum relative change of brightness, contrast and saturation."""
    hue: float = Field(0.1, ge=0, le=0.5)
    """Maximum hue rotation, as a fraction of the color wheel."""

    axes = 2

    def __call__(self, x: Tensor) -> Tensor:
        deltas = (2 * uniform(x, 4, 1, 1) - 1) * (uniform(x, 1, 1, 1) < self.chance)
        brightness, contrast, saturation = (1 + self.strength * deltas[:, :3]).unbind(1)
        gray = _build_gray_matrix(x)
        identity = torch.eye(x.shape[1], device=x.device)
        with disable_autocast(x):
            rotation = identity
            if len(identity) == 3:  # Rotate about the gray axis.
                angle = 2 * math.pi * self.hue * deltas[:, 3]
                cross = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
                rotation = angle.cos() * identity + angle.sin() * cross
            mixing = brightness * contrast * (gray + saturation * (identity - gray) @ rotation)
            pixels = x.flatten(2)
            level = brightness * (1 - contrast) * (gray @ pixels.mean(2, keepdim=True))
            return torch.baddbmm(level, mixing, pixels).view_as(x)


class Grayscale(Augmentation):
    """Replace every channel with the luminance."""

    chance: float = Field(0.2, ge=0, le=1)
    """Probability for each view."""

    axes = 2

    def __call__(self, x: Tensor) -> Tensor:
        identity = torch.eye(x.shape[1], device=x.device)
        with disable_autocast(x):
            mixing = torch.where(uniform(x, 1, 1) < self.chance, _build_gray_matrix(x), identity)
            return (mixing @ x.flatten(2)).view_as(x)


class Blur(Augmentation):
    """Apply a Gaussian blur, as two matrix products."""

    chance: float = Field(0.5, ge=0, le=1)
    """Probability for each view."""
    amount: PositiveFloat = 0.03
    """Maximum standard sigma, as a fraction of the view's size."""

    axes = 2

    def __call__(self, x: Tensor) -> Tensor:
        size = x.shape[3]
        scale, draw = uniform(x, 2, 1, 1).unbind(1)
        sigma = (self.amount * size * scale * (draw < self.chance)).clamp_min(0.01)
        offsets = torch.arange(size, device=x.device)
        # The clamp avoids denormal floats, which are slow on a CPU.
        exponents = (((offsets - offsets[:, None]) / sigma).square() / -2).clamp_min(-30)
        weights = exponents.softmax(2).mT
        with disable_autocast(x):
            blurred_rows = (x.flatten(1, 2) @ weights).view_as(x)
            return (blurred_rows.mT.flatten(1, 2) @ weights).view_as(x).mT


def _build_gray_matrix(x: Tensor) -> Tensor:
    """Return the matrix that maps each channel to the luminance or, if not RGB, to the mean."""
    channels = x.shape[1]
    weights = LUMINANCE if channels == 3 else [1 / channels] * channels
    return torch.stack([x.new_full((channels,), weight) for weight in weights], dim=1)
