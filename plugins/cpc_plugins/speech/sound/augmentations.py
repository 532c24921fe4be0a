"""Augmentations of log-mels, `(batch, time, bands)`, that preserve the kind of a sound."""

import torch
from pydantic import Field
from torch import Tensor

from cpc import kit
from cpc.kit import Augmentation, uniform

from ..spectra import LOG_MEL_SCALE


class TimeStretch(Augmentation):
    """Change the tempo but not the pitch. An accelerated window repeats from its start."""

    amount: float = Field(0.3, ge=0, lt=1)
    """Maximum absolute change of the log tempo."""

    frontend = "log-mel"
    shifts_time = True

    def __call__(self, x: Tensor) -> Tensor:
        frame_count = x.shape[1]
        tempo = (self.amount * (2 * uniform(x, 1) - 1)).exp()
        source = tempo * torch.arange(frame_count, device=x.device)
        rows = torch.arange(len(x), device=x.device)[:, None]
        lower, upper = (x[rows, (source.long() + offset) % frame_count] for offset in (0, 1))
        return lower.lerp(upper, source.frac()[..., None].to(x.dtype))


class BandShift(Augmentation):
    """Shift and scale the mel axis, which changes pitch and timbre. The edge bands are repeated."""

    shift: float = Field(0.1, ge=0, le=1)
    """Maximum shift, as a fraction of the bands."""
    scale: float = Field(0.2, ge=0, lt=1)
    """Maximum absolute log of the scale factor, about the center band."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        band_count = x.shape[2]
        shift, scale = (2 * uniform(x, 2, 1, 1) - 1).unbind(1)
        band = torch.arange(band_count, device=x.device)
        center = band_count / 2
        source = center + (band - center) * (self.scale * scale).exp()
        source = (source + self.shift * band_count * shift).clamp(0, band_count - 1)
        with kit.disable_autocast(x):
            return x.float() @ (1 - (source - band[:, None]).abs()).relu()


class BackgroundMix(Augmentation):
    """Add the power of a random window of the micro-batch, from any rank, as a background."""

    snr: tuple[float, float] = (0, 20)
    """Minimum and maximum ratio of a window's power to that of its background, in dB."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        index_fraction, snr_fraction = uniform(x, 2).unbind(1)
        power = (x.float() / LOG_MEL_SCALE).exp()
        candidates, _ = kit.all_gather_with_grad(power / power.mean((1, 2), keepdim=True))
        background = candidates[(index_fraction * len(candidates)).long()]
        snr = self.snr[0] + (self.snr[1] - self.snr[0]) * snr_fraction
        gain = power.mean((1, 2)) * 10 ** (-snr / 10)
        return LOG_MEL_SCALE * (power + gain[:, None, None] * background).log()
