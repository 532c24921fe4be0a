"""Fixed spectral features: the log-mel front end, the MFCC baseline and the spectrogram."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
lazy import librosa
lazy from librosa.filters import mel  # Takes a second, and loading a model does not need it.
lazy from matplotlib.axes import Axes

from cpc.kit import FrontendSettings, InputSpec, Local, Span, linear

_POWER_FLOOR = 1e-6
"""Added to each band's power. It is about the power of 16-bit quantization noise in a band."""
LOG_MEL_SCALE = 0.25
"""Log-mels are `1 + LOG_MEL_SCALE * ln(power)`, so speech has about zero mean and unit scale."""
LOG_MEL_FLOOR = 1 + LOG_MEL_SCALE * math.log(_POWER_FLOOR)


class LogMelSettings(FrontendSettings):
    """A log-mel spectrogram front end."""

    bands: PositiveInt = 64
    """Number of mel bands between 0 Hz and the Nyquist frequency."""
    window: PositiveFloat = 0.025
    """STFT window length, in seconds."""
    hop: PositiveFloat = 0.01
    """STFT hop length, in seconds."""

    def build(self, modality: InputSpec) -> Local:
        rate = modality.rate
        span = Span(max(2, round(self.window * rate)), max(1, round(self.hop * rate)))
        return LogMel(span, self.bands, rate)


class LogMel(Local):
    """Maps `(batch, samples, 1)` to `(batch, frames, bands)`. NaN samples count as zero."""

    def __init__(self, span: Span, bands: int, rate: float) -> None:
        super().__init__()
        self.span, self.width = span, bands
        self.rate = rate
        self.fft_size = 1 << (span.size - 1).bit_length()
        self.taper = nn.Buffer(torch.hann_window(span.size))
        self.filters = nn.Buffer(torch.zeros(bands, self.fft_size // 2 + 1))

    def init_weights(self) -> None:
        filters = mel(sr=self.rate, n_fft=self.fft_size, n_mels=self.width, htk=True, norm=None)
        self.filters.copy_(torch.from_numpy(filters))

    def forward(self, samples: Tensor) -> Tensor:
        windows = samples[..., 0].nan_to_num().unfold(1, self.span.size, self.span.hop)
        squares = self._compute_spectra(windows * self.taper).square()
        power = linear(squares[..., 0] + squares[..., 1], self.filters)
        return 1 + LOG_MEL_SCALE * (power + _POWER_FLOOR).log()

    def _compute_spectra(self, windows: Tensor) -> Tensor:
        """Return each window's DFT, with the real and imaginary parts on the last axis."""
        if not torch.compiler.is_exporting():
            return torch.view_as_real(torch.fft.rfft(windows, self.fft_size))
        # Every runtime supports matmul, and in ONNX Runtime it is faster than the DFT operator.
        basis = np.fft.rfft(np.eye(self.span.size), self.fft_size).astype(np.complex64)
        return torch.unflatten(windows @ torch.from_numpy(basis.view(np.float32)), -1, (-1, 2))


class MFCC(Local):
    """The probe's baseline: 13 MFCCs of 40 bands and 25 ms, with both deltas over nine frames."""

    def __init__(self, rate: float, hop: int) -> None:
        super().__init__()
        self.rate = rate
        self.stft_span = Span(max(hop, round(0.025 * rate)), hop)
        self.span, self.width = self.stft_span.compose_with(Span(9)), 39

    def forward(self, samples: Tensor) -> Tensor:
        power = librosa.feature.melspectrogram(
            y=samples[..., 0].nan_to_num().numpy(force=True),
            sr=self.rate,
            n_fft=self.stft_span.size,
            hop_length=self.stft_span.hop,
            n_mels=40,
            center=False,
        )
        # librosa's default floor follows the loudest frame, which would differ from block to block.
        static = librosa.feature.mfcc(S=librosa.power_to_db(power, top_db=None), n_mfcc=13)
        deltas = [librosa.feature.delta(static, order=order) for order in (1, 2)]
        return torch.from_numpy(np.concatenate([static, *deltas], axis=1)[..., 4:-4]).mT


def draw_spectrogram(axes: Axes, samples: NDArray[np.float32], rate: float, start: float) -> None:
    """Plot the spectrogram of mono `samples`, on a time axis that begins at `start` seconds."""
    hop = max(1, round(0.005 * rate))
    magnitudes = np.abs(librosa.stft(samples, n_fft=round(0.025 * rate), hop_length=hop))
    extent = start, start + len(samples) / rate, 0, rate / 2000
    decibels = librosa.amplitude_to_db(magnitudes, top_db=70)
    axes.imshow(decibels, origin="lower", aspect="auto", extent=extent, cmap="magma")
    axes.set(ylabel="kHz", title="Spectrogram")
