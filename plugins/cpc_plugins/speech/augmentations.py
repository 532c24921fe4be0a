"""Data augmentations for speech. Each draws its parameters once per training window.

`AdditiveNoise` acts on the waveform, `(batch, time, 1)`. The others act on log-mel features,
`(batch, time, bands)`.
"""

import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from cpc import kit
from cpc.kit import Augmentation, CPCError, InputSpec, Item, ReadError, logger, normal, uniform

from .modality import SpeechModality
from .spectra import LOG_MEL_FLOOR, LOG_MEL_SCALE

MAX_NOISE_SAMPLES = 1 << 25
"""Size of the noise bank, which is divided equally among the files: 35 minutes at 16 kHz."""
_NOISE_COLOR_COUNT = 16
_SAMPLES_PER_COLOR = 1 << 17
_MAX_HARMONIC_DEPTH = 1.5
_MEL_RANGE = math.log1p(8000 / 700)
"""Range of the bands on the mel scale. Warps are exact at 16 kHz, approximate at other rates."""


class FrequencyWarp(Augmentation):
    """Scale all frequencies (vocal tract length perturbation)."""

    amount: float = Field(0.1, ge=0, lt=1)
    """Maximum change of log frequency."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        return x @ _sample_warp_matrices(x, self.amount)


class PitchShift(Augmentation):
    """Move and scale the harmonics, and keep the spectral envelope."""

    amount: float = Field(0.4, ge=0, lt=1)
    """Maximum change of log frequency."""
    coefficients: PositiveInt = 20
    """Number of cepstral coefficients in the envelope. The others count as harmonics."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        bands = x.shape[-1]
        band = torch.arange(bands, device=x.device)
        cosines = F.normalize(torch.cos(math.pi / bands * (band[:, None] + 0.5) * band), dim=0)
        envelope_basis, harmonic_basis = cosines.tensor_split([self.coefficients], dim=1)
        depth = _MAX_HARMONIC_DEPTH * uniform(x, 1, 1)
        shift = harmonic_basis @ harmonic_basis.T @ _sample_warp_matrices(x, self.amount)
        return x @ (envelope_basis @ envelope_basis.T + depth * shift)


class Gain(Augmentation):
    """Apply a random gain and frequency response, which simulates another microphone."""

    level: NonNegativeFloat = 10
    """Maximum change of level, in dB."""
    colour: NonNegativeFloat = 2
    """Standard deviation of each of four cosine ripples across the bands, in dB."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        angle = torch.linspace(0, math.pi, x.shape[-1], device=x.device)
        ripples = torch.cos(torch.arange(1, 5, device=x.device)[:, None] * angle)
        response = normal(x, 1, len(ripples)) @ ripples
        decibels = self.level * _sample_signed_uniform(x) + self.colour * response
        return (x + decibels * (LOG_MEL_SCALE * math.log(10) / 10)).clamp_min(LOG_MEL_FLOOR)


class LowPass(Augmentation):
    """Silence the upper bands, which simulates audio that was recorded at a lower sample rate."""

    chance: float = Field(0.15, ge=0, le=1)
    """Probability that a window is low-pass filtered."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        cutoff = 0.78 + 0.1 * _sample_signed_uniform(x)  # From 3.2 to 5.7 kHz, at 16 kHz.
        stop_band = torch.linspace(0, 1, x.shape[-1], device=x.device) > cutoff
        is_applied = _sample_signed_uniform(x) < 2 * self.chance - 1
        return x.masked_fill(stop_band & is_applied, LOG_MEL_FLOOR)


class Reverb(Augmentation):
    """Convolve each band's power with an exponential decay, which simulates reverberation."""

    chance: float = Field(0.3, ge=0, le=1)
    """Probability that a window is reverberated."""
    frames: float = Field(100, ge=1)
    """Maximum reverberation time (RT60), in frames."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        length, strength, chance = uniform(x, 3, 1, 1).unbind(1)
        frame_count = x.shape[1]
        lag = torch.arange(frame_count - 1, -frame_count, -1, device=x.device)
        echo = 1e-6 ** (lag.abs() / (self.frames * (1 + 7 * length) / 8)) * (lag > 0)
        response = (lag == 0) + 0.3 * strength * (chance < self.chance) * echo
        toeplitz = response[:, 0].unfold(1, frame_count, 1).flip(1)
        with kit.disable_autocast(x):
            return 1 + LOG_MEL_SCALE * (toeplitz @ ((x.float() - 1) / LOG_MEL_SCALE).exp()).log()


class BandReject(Augmentation):
    """Mask a range of adjacent bands (frequency masking)."""

    share: float = Field(0.2, ge=0, le=1)
    """Maximum fraction of the bands that is masked."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        return x.masked_fill(_sample_span_mask(x, x.shape[2], self.share * x.shape[2]), 0)


class TimeDrop(Augmentation):
    """Mask a range of consecutive frames (time masking)."""

    frames: NonNegativeFloat = 10
    """Maximum number of masked frames."""

    frontend = "log-mel"

    def __call__(self, x: Tensor) -> Tensor:
        return x.masked_fill(_sample_span_mask(x, x.shape[1], self.frames).mT, 0)


class AdditiveNoise(Augmentation):
    """Add synthetic or recorded noise to the waveform."""

    chance: float = Field(0.5, ge=0, le=1)
    """Probability that noise is added to a window."""
    snr: tuple[float, float] = (10, 35)
    """Minimum and maximum signal-to-noise ratio, in dB."""
    folder: str | None = None
    """Directory of noise recordings. If null, colored noise from brown to blue is generated."""
    sample_rate: int = 16_000
    """The model's sample rate, which training fills in."""

    def fitted(self, modality: InputSpec) -> Self:
        """Take the model's sample rate, and load the recordings so that errors surface early."""
        if self.folder:
            _load_noise_bank.cache_clear()
            _load_noise_bank(self.folder, round(modality.rate), torch.device("cpu"))
        return self.model_copy(update={"sample_rate": round(modality.rate)})

    def __call__(self, x: Tensor) -> Tensor:
        bank = _load_noise_bank(self.folder, self.sample_rate, x.device)
        offset, snr_fraction, chance = uniform(x, 3, 1, 1).unbind(1)
        if len(bank) < x.shape[1]:
            bank = bank.repeat(x.shape[1] // len(bank) + 2)
        segments = bank.unfold(0, x.shape[1], 1)
        starts = (offset.flatten() * len(segments)).long().clamp_max(len(segments) - 1)
        noise = segments[starts][..., None]
        signal_power = x.square().nanmean(1, keepdim=True)
        noise_power = noise.square().mean(1, keepdim=True)
        snr = self.snr[0] + (self.snr[1] - self.snr[0]) * snr_fraction
        gain = (signal_power / noise_power.clamp_min(1e-4)).sqrt() * 10 ** (-snr / 20)
        return torch.addcmul(x, noise, gain * (chance < self.chance))


def _sample_warp_matrices(x: Tensor, amount: float) -> Tensor:
    """Return `(batch, bands, bands)`, which scale frequencies by up to `amount` in logarithm."""
    bands = x.shape[-1]
    band = torch.arange(bands, device=x.device)
    spacing = _MEL_RANGE / (bands + 1)
    scale = (amount * _sample_signed_uniform(x)).exp()
    frequency = torch.expm1((band + 1) * spacing) * scale
    source = (torch.log1p(frequency) / spacing - 1).clamp(0, bands - 1)
    return (1 - (source - band[:, None]).abs()).relu()


def _sample_span_mask(x: Tensor, size: int, max_length: float) -> Tensor:
    """Return a mask `(batch, 1, size)` that is True over one span of random center and length."""
    center, length = uniform(x, 2, 1, 1).unbind(1)
    return (torch.arange(size, device=x.device) - center * size).abs() < length * max_length / 2


def _sample_signed_uniform(x: Tensor) -> Tensor:
    """Return one value in [-1, 1) per window, with shape `(batch, 1, 1)`."""
    return 2 * uniform(x, 1, 1) - 1


@lru_cache(maxsize=2)
def _load_noise_bank(directory: str | None, rate: int, device: torch.device) -> Tensor:
    """Return the concatenation of all noise signals, each normalized to unit power."""
    noises = _read_noise_recordings(directory, rate) if directory else _generate_colored_noise()
    normalized = [noise / noise.std() for noise in noises]
    return torch.from_numpy(np.concatenate(normalized, dtype=np.float32)).to(device)


def _generate_colored_noise() -> list[np.ndarray]:
    shape = _NOISE_COLOR_COUNT, _SAMPLES_PER_COLOR
    white = np.fft.rfft(np.random.default_rng(0).normal(size=shape))
    # The lower bound keeps the power of brown noise out of inaudible frequencies.
    frequencies = np.linspace(0, 1, white.shape[1]).clip(0.01)
    exponents = np.linspace(-1, 0.5, _NOISE_COLOR_COUNT)[:, None]
    return list(np.fft.irfft(white * frequencies**exponents))


def _read_noise_recordings(directory: str, rate: int) -> list[np.ndarray]:
    modality = SpeechModality(sample_rate=rate)
    files = kit.iter_data_files(Path(os.path.expanduser(directory)))
    items = [Item(path.name, path) for path in files if path.suffix.lower() in modality.suffixes]
    noises = []
    for item in items:
        try:
            noise = kit.read_first_samples(modality, item, MAX_NOISE_SAMPLES // len(items))[:, 0]
            noises += [noise] if len(noise) and noise.std() else []
        except ReadError as error:
            logger.warning("skipped %s: %s", item.path, error)
    if not noises:
        raise CPCError(f"`augment.noise.folder={directory!r}` has no usable recordings of noise")
    return noises
