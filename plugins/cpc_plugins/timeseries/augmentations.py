"""Augmentations of normalized windows of shape `(batch, time, channels)`."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from cpc.kit import Augmentation, normal, uniform


class Jitter(Augmentation):
    """Add Gaussian noise to every sample."""

    amount: NonNegativeFloat = 0.1
    """The noise's standard deviation, as a fraction of the window's mean absolute difference."""

    def __call__(self, x: Tensor) -> Tensor:
        mean_difference = x.diff(dim=1).abs().nanmean(1, keepdim=True).nan_to_num()
        return x + self.amount * mean_difference * normal(x, *x.shape[1:])


class Scaling(Augmentation):
    """Multiply each channel of a window by a log-normal gain."""

    amount: NonNegativeFloat = 0.1
    """The standard deviation of the log of each channel's gain."""

    def __call__(self, x: Tensor) -> Tensor:
        return x * (self.amount * normal(x, 1, x.shape[2])).exp()


class ChannelDropout(Augmentation):
    """Mark whole channels of a window as missing. At least one channel always remains."""

    chance: float = Field(0.05, ge=0, le=1)
    """The probability of dropping each channel."""

    def __call__(self, x: Tensor) -> Tensor:
        draws = uniform(x, 1, x.shape[2])
        return x.masked_fill((draws < self.chance) & (draws < draws.amax(-1, True)), torch.nan)
