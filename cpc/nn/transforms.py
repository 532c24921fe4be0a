"""Batched random transforms that are independent of the modality: crops and time warping."""

import math

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor

from cpc.distributed.sharding import uniform
from cpc.nn.base import Augmentation, Span
from cpc.nn.kernels.linear import disable_autocast

type FractionRange = tuple[float, float]
"""The minimum and maximum fraction of its input that a crop retains."""
_MAX_ASPECT_RATIO = 4 / 3


def crop_sequences(
    samples: Tensor, lengths: Tensor, span: Span, fractions: FractionRange
) -> tuple[Tensor, Tensor]:
    """Crop a random range of complete frames from the unpadded frames of each window.

    Args:
        samples: `(batch, time, channels)`.
        lengths: `(batch,)`, the number of unpadded frames in each window.
        span: The samples that each frame reads.
        fractions: The range of a crop's length, relative to `lengths`.

    Returns:
        The cropped samples, and the number of frames in each crop.
    """
    length_draw, start_draw = uniform(samples, 2).unbind(1)
    max_length = math.ceil(fractions[1] * span.count_outputs(samples.shape[1]))
    cropped = (
        (lengths * _scale_to_range(fractions, length_draw)).ceil().long().clamp_max(max_length)
    )
    start = (start_draw * (lengths - cropped + 1)).long().minimum(lengths - cropped)
    offsets = torch.arange(span.count_inputs(max_length), device=samples.device)
    indices = (span.hop * start[:, None] + offsets).clamp_max(samples.shape[1] - 1)
    return samples.gather(1, indices[..., None].expand(-1, -1, samples.shape[2])), cropped


def crop_grids(grids: Tensor, output_size: int, fractions: FractionRange) -> Tensor:
    """Crop a random rectangle from each grid and resize it, as `RandomResizedCrop` does.

    Args:
        grids: `(batch, size, size, channels)`.
        output_size: The side length of the result.
        fractions: The range of a crop's area, relative to that of the grid.

    Returns:
        `(batch, output_size, output_size, channels)`.
    """
    area_draw, aspect_draw, *start_draws = uniform(grids, 4).unbind(1)
    scale = _scale_to_range(fractions, area_draw).sqrt()
    aspect = _MAX_ASPECT_RATIO ** (aspect_draw - 0.5)
    lengths = (scale * aspect).clamp_max(1), (scale / aspect).clamp_max(1)
    row_matrix, column_matrix = (
        build_resize_matrix(draw * (1 - length), length, grids.shape[1], output_size)
        for draw, length in zip(start_draws, lengths, strict=True)
    )
    with disable_autocast(grids):
        rows = rearrange(row_matrix @ grids.flatten(2), "b y (x c) -> b (c y) x", c=grids.shape[3])
        return rearrange(rows @ column_matrix.mT, "b (c y) x -> b y x c", y=output_size)


def build_resize_matrix(start: Tensor, length: Tensor, input_size: int, output_size: int) -> Tensor:
    """Return antialiased bilinear interpolation weights, `(batch, output_size, input_size)`.

    `start` and `length` have the shape `(batch,)` and are fractions of `input_size`.
    """
    step = (length * input_size / output_size)[:, None, None]
    sources = torch.arange(input_size, device=start.device) + 0.5
    targets = torch.arange(output_size, device=start.device) + 0.5
    centers = (start * input_size)[:, None, None] + step * targets[:, None]
    weights = (1 - (sources - centers).abs_().div_(step.clamp_min(1))).relu_()
    return weights / weights.sum(2, keepdim=True)


def _scale_to_range(fractions: FractionRange, draws: Tensor) -> Tensor:
    return fractions[0] + (fractions[1] - fractions[0]) * draws


class TimeWarp(Augmentation):
    """Resample a window to a random speed. Samples beyond its end become missing values."""

    amount: float = Field(0.1, ge=0, lt=1)
    """Maximum absolute change of the log speed."""
    chance: float = Field(0.2, ge=0, le=1)
    """Probability that a window is warped."""

    shifts_time = True

    def __call__(self, x: Tensor) -> Tensor:
        log_speed = self.amount * (2 * uniform(x, 1, 1) - 1)
        speed = (log_speed * (uniform(x, 1, 1) < self.chance)).exp()
        last = x.shape[1] - 1
        source = (speed * torch.arange(last + 1, device=x.device)[:, None]).expand_as(x)
        lower, upper = (x.gather(1, i.long().clamp_max(last)) for i in (source, source.ceil()))
        return lower.lerp(upper, source.frac()).masked_fill(source > last, torch.nan)
