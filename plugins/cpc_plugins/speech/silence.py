"""Detection of long pauses. Levels are relative to the recording, so its gain does not matter."""

import numpy as np
from numpy.typing import NDArray
lazy from scipy.fft import rfft
lazy from scipy.ndimage import grey_opening, median_filter

from cpc.kit import PauseFinder, SampleBlock

_FRAME_SECONDS = 0.05
_MIN_PAUSE_FRAMES = 38
_MARGIN_FRAMES = 5
"""Frames that are retained at each end of a pause."""
_MAX_CLICK_FRAMES = 3
"""A transient of up to this many frames per second does not end a pause."""
_PEAK_FRAMES = 10
"""The reference level is the one that this many frames reach."""
_BAND_HZ = 200, 4000
"""The analyzed band. Wind and hum lie below it, and little but hiss lies above it."""
_MAX_SPREAD_DB = 5
"""Maximum level of a pause above the local noise floor."""
_MIN_CONTRAST_DB = 10
"""Minimum distance of a pause below the level of the recording's other sound."""
_DYNAMIC_RANGE_DB = 70
"""Levels further than this below the reference level are clipped, and so count as stationary."""


class SilenceDetector(PauseFinder):
    """Finds segments with a stationary level that is well below the recording's other sound.

    Speech is never stationary for that long, however quiet it is. A recording of one stationary
    sound has no louder part, and therefore no pauses.
    """

    def __init__(self, rate: float) -> None:
        super().__init__(rate)
        self._hop = round(_FRAME_SECONDS * rate)
        self._window = np.hanning(self._hop).astype(np.float32)
        self._remainder = np.zeros(0, np.float32)
        self._powers = [np.zeros(0)]

    def add(self, block: SampleBlock) -> None:
        """Accumulate the in-band power of each complete frame."""
        samples = np.concatenate([self._remainder, block[:, 0]])
        complete, self._remainder = np.split(samples, [len(samples) - len(samples) % self._hop])
        frames = complete.reshape(-1, self._hop)
        spectra = rfft((frames - frames.mean(1, keepdims=True)) * self._window)
        low, high = (round(hertz * _FRAME_SECONDS) for hertz in _BAND_HZ)
        self._powers.append(np.square(np.abs(spectra[:, low:high]), dtype=np.float64).sum(1))

    def pauses(self) -> list[tuple[int, int]]:
        """Return the `(start, stop)` sample indices of each pause, without its margins."""
        powers = np.concatenate(self._powers)
        frame_count = len(powers)
        if frame_count < _MIN_PAUSE_FRAMES:
            return []
        sample_count = frame_count * self._hop + len(self._remainder)
        return [
            (
                (first + _MARGIN_FRAMES) * self._hop if first else 0,
                (stop - _MARGIN_FRAMES) * self._hop if stop < frame_count else sample_count,
            )
            for first, stop in _find_long_runs(_compute_silence_mask(powers))
        ]


def _compute_silence_mask(powers: NDArray[np.float64]) -> NDArray[np.bool_]:
    peak = np.sort(powers)[-_PEAK_FRAMES] or powers.max()
    if not peak:
        return np.ones(len(powers), bool)
    levels = 10 * np.log10((powers / peak).clip(10 ** (-_DYNAMIC_RANGE_DB / 10)))
    # A local noise floor tracks background noise that drifts over hours.
    floor = grey_opening(median_filter(levels, _MARGIN_FRAMES), _MIN_PAUSE_FRAMES)
    above = levels > floor + _MAX_SPREAD_DB
    above_per_second = np.convolve(above, np.ones(round(1 / _FRAME_SECONDS) + 1), "same")
    is_steady = np.zeros(len(levels), bool)
    for first, stop in _find_long_runs(~above | (above_per_second <= _MAX_CLICK_FRAMES)):
        is_steady[first:stop] = True
    varying_levels = levels[~is_steady]
    sound_level = np.percentile(varying_levels, 90) if len(varying_levels) >= _PEAK_FRAMES else 0
    return np.asarray(is_steady & (floor < sound_level - _MIN_CONTRAST_DB))


def _find_long_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return `(start, stop)` of each run of True that has at least `_MIN_PAUSE_FRAMES` frames."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [(first, stop) for first, stop in edges.tolist() if stop - first >= _MIN_PAUSE_FRAMES]
