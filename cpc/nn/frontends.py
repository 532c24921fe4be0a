"""Untrained front ends, and the untrained features that probes use as baselines."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.nn.base import FrontendSettings, InputSpec, Local, Span

_ROLLING_WINDOW_SIZE = 32
_THUMBNAIL_SIZE = 16


class PointwiseLayer(Local):
    """Applies `layer` to each frame independently."""

    def __init__(self, layer: Callable[[Tensor], Tensor], width: int) -> None:
        super().__init__()
        self.span, self.width = Span(), width
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class IdentityFrontendSettings(FrontendSettings):
    """Pass the samples to the encoder unchanged, except that NaN becomes zero."""

    def build(self, modality: InputSpec) -> Local:
        return PointwiseLayer(torch.nan_to_num, modality.width)


class DeltaFrontendSettings(FrontendSettings):
    """Give each channel's value, its first difference and a missing-value indicator."""

    def build(self, modality: InputSpec) -> Local:
        return DeltaFrontend(modality.get_statistic("roughness") or (1.0,) * modality.width)


class DeltaFrontend(Local):
    """Concatenates the values, their differences divided by `roughness`, and their NaN mask."""

    def __init__(self, roughness: Sequence[float]) -> None:
        super().__init__()
        self.span, self.width = Span(2), 3 * len(roughness)
        self.roughness = nn.Buffer(torch.tensor(roughness), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        values = samples[:, 1:]
        deltas = samples.diff(dim=1) / self.roughness
        return torch.cat([values, deltas, values.isnan()], dim=-1).nan_to_num()


class NormalizeFrontendSettings(FrontendSettings):
    """Standardize each channel with the mean and standard deviation of the training data."""

    axes = 2

    def build(self, modality: InputSpec) -> Local:
        mean = modality.get_statistic("mean") or (0.0,) * modality.width
        return NormalizeFrontend(mean, modality.get_statistic("scale") or (1.0,))


class NormalizeFrontend(Local):
    """Standardizes each channel of `(batch, channels, rows, columns)`."""

    def __init__(self, mean: Sequence[float], scale: Sequence[float]) -> None:
        super().__init__()
        self.span, self.width = Span(), len(mean)
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.scale = nn.Buffer(torch.tensor(scale)[:, None, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale


class RollingStatistics(Local):
    """A baseline for sequences: five statistics of each channel over `max(hop, 32)` samples.

    They are the mean, standard deviation, minimum, maximum and mean absolute difference. NaN
    samples are ignored.
    """

    def __init__(self, channels: int, hop: int) -> None:
        super().__init__()
        self.span, self.width = Span(max(hop, _ROLLING_WINDOW_SIZE), hop), 5 * channels

    def forward(self, samples: Tensor) -> Tensor:
        windows = samples.unfold(1, self.span.size, self.span.hop)
        mean = windows.nanmean(-1, keepdim=True)
        std = (windows - mean).square().nanmean(-1).sqrt()
        filled = torch.where(windows.isnan(), mean, windows)
        mean_delta = windows.diff().abs().nanmean(-1)
        statistics = [mean[..., 0], std, filled.amin(-1), filled.amax(-1), mean_delta]
        return torch.cat(statistics, dim=-1).nan_to_num()


class ThumbnailBaseline(Local):
    """A baseline for grids: the whole grid pooled to 16 by 16 and flattened into a single patch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.span, self.width = Span(), channels * _THUMBNAIL_SIZE**2

    def forward(self, samples: Tensor) -> Tensor:
        thumbnails = F.adaptive_avg_pool2d(samples.movedim(3, 1), _THUMBNAIL_SIZE)
        return thumbnails.flatten(1)[:, None, None]
