"""The Kaiser-windowed sinc resampler that files and streams share.

It emits each output sample as soon as its inputs are available. FFT-based resamplers emit their
output in bursts, which adds too much latency to a stream.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

type Samples = NDArray[np.float32]
"""An array of shape `(time, channels)`."""

_HALF_WIDTH_SECONDS = 0.008
_MIN_ZERO_CROSSINGS, _MAX_ZERO_CROSSINGS = 32, 64
"""Bounds on the filter's half width, in samples at the lower rate."""
_KAISER_BETA = 9.0
"""Gives 90 dB of stopband attenuation."""
_HALF_TRANSITION = 2.9
"""Half the transition band as a fraction of Nyquist, times the number of zero crossings."""
_PHASE_COUNT = 2048
"""Lookup table entries per sample at the lower rate."""
_MIN_MATRIX_COLUMNS = 64
_MAX_MATRIX_ELEMENTS = 1 << 20
_MAX_MISSING_WEIGHT = 0.2
"""An output is NaN if the total filter weight of its missing inputs exceeds this."""


class Resampler:
    """A streaming resampler whose output does not depend on how the input is chunked.

    NaN marks a missing sample, and does not spread over the width of the filter.
    """

    def __init__(self, input_rate: float, output_rate: float, channel_count: int) -> None:
        rates = float(input_rate), float(output_rate)
        self._filter = None if input_rate == output_rate else _build_filter(*rates)
        half_width = self._filter.half_width if self._filter else 0
        self._buffer = np.zeros((half_width, channel_count), np.float32)
        self._buffer_start = -half_width
        self._output_count = 0

    def push(self, block: Samples) -> Samples:
        """Append `block`, and return the outputs whose inputs are now all available."""
        if not self._filter:
            return block
        self._buffer = np.concatenate([self._buffer, block])
        input_end = self._buffer_start + len(self._buffer) - self._filter.half_width
        return self._emit_until(self._filter, math.ceil(input_end / self._filter.step))

    def flush(self) -> Samples:
        """Return the remaining outputs, treating input after the end as zero."""
        if not self._filter:
            return self._buffer
        input_end = self._buffer_start + len(self._buffer)
        return self._emit_until(self._filter, round(input_end / self._filter.step))

    def resample_blocks(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Resample all the blocks of one recording."""
        yield from map(self.push, blocks)
        if self._filter:
            yield self.flush()

    def _emit_until(self, sinc: _SincFilter, end: int) -> Samples:
        """Compute the outputs before index `end`, and drop the inputs that no later one needs."""
        buffer = self._buffer
        outputs = range(self._output_count, end)
        if not outputs:
            return buffer[:0]
        if (is_missing := np.isnan(buffer)).any():
            stacked = np.hstack([np.where(is_missing, 0, buffer), is_missing], dtype=np.float32)
            values, weights = np.hsplit(sinc.filter_buffer(stacked, self._buffer_start, outputs), 2)
            values = np.where(np.abs(weights) > _MAX_MISSING_WEIGHT, np.nan, values)
        else:
            values = sinc.filter_buffer(buffer, self._buffer_start, outputs)
        next_start = math.floor(end * sinc.step) - sinc.half_width
        self._buffer = buffer[next_start - self._buffer_start :]
        self._buffer_start = next_start
        self._output_count = end
        return values


class ResamplingStreamReader:
    """A `StreamReader` that converts each chunk to samples and resamples them."""

    origin = None

    def __init__(self, convert: Callable[[Any], Samples], resampler: Resampler) -> None:
        self._convert = convert
        self._resampler = resampler

    def push(self, chunk: Any) -> Samples:
        return self._resampler.push(self._convert(chunk))

    def flush(self) -> Samples:
        return self._resampler.flush()


class _SincFilter(ABC):
    """Output `n` is centered on input `n * step`, and reads `half_width` inputs on each side."""

    def __init__(self, input_rate: float, output_rate: float) -> None:
        self.step = Fraction(input_rate) / Fraction(output_rate)
        self.dilation = max(1.0, input_rate / output_rate)
        zero_crossings = _HALF_WIDTH_SECONDS * min(input_rate, output_rate)
        self.zero_crossings = min(max(zero_crossings, _MIN_ZERO_CROSSINGS), _MAX_ZERO_CROSSINGS)
        self.half_width = math.ceil(self.zero_crossings * self.dilation)

    def compute_taps(self, offsets: NDArray[np.float64]) -> NDArray[np.float32]:
        """Return the weights of inputs at these offsets from an output. Each row sums to 1."""
        x = offsets / self.dilation
        cutoff = 1 - _HALF_TRANSITION / self.zero_crossings
        support = np.maximum(1 - (x / self.zero_crossings) ** 2, 0)
        window = np.where(support > 0, np.i0(_KAISER_BETA * np.sqrt(support)), 0)
        taps = np.sinc(cutoff * x) * window
        return np.asarray(taps / taps.sum(-1, keepdims=True), np.float32)

    @abstractmethod
    def filter_buffer(self, buffer: Samples, buffer_start: int, outputs: range) -> Samples:
        """Compute `outputs` from the inputs from index `buffer_start` on. Other inputs are zero."""


class _PolyphaseFilter(_SincFilter):
    """For rates with a short common period, where all outputs are one matrix product."""

    def __init__(self, input_rate: float, output_rate: float) -> None:
        super().__init__(input_rate, output_rate)
        self.columns, self.hop = _get_period(self.step)
        inputs = np.arange(-self.half_width, self.hop + self.half_width)
        positions = np.arange(self.columns) * float(self.step)
        self.matrix = torch.from_numpy(self.compute_taps(inputs - positions[:, None]).T.copy())

    def filter_buffer(self, buffer: Samples, buffer_start: int, outputs: range) -> Samples:
        first_period, offset = divmod(outputs.start, self.columns)
        period_count = -(-(offset + len(outputs)) // self.columns)
        tap_count = self.matrix.shape[0]
        start = first_period * self.hop - self.half_width - buffer_start
        signal = _slice_zero_padded(buffer, start, (period_count - 1) * self.hop + tap_count)
        windows = sliding_window_view(signal, tap_count, axis=1)[:, :: self.hop].copy()
        values = torch.from_numpy(windows.reshape(-1, tap_count)).mm(self.matrix).numpy()
        return values.reshape(len(signal), -1)[:, offset : offset + len(outputs)].T


class _LookupTableFilter(_SincFilter):
    """For arbitrary rates. Each output uses the precomputed taps of the nearest phase."""

    def __init__(self, input_rate: float, output_rate: float) -> None:
        super().__init__(input_rate, output_rate)
        self.phase_count = math.ceil(_PHASE_COUNT / self.dilation)
        inputs = np.arange(-self.half_width, self.half_width + 1)
        self.table = self.compute_taps(inputs - np.linspace(0, 1, self.phase_count + 1)[:, None])

    def filter_buffer(self, buffer: Samples, buffer_start: int, outputs: range) -> Samples:
        positions = np.arange(outputs.start, outputs.stop) * float(self.step)
        centers = positions.astype(int)
        phases = np.rint((positions - centers) * self.phase_count).astype(int)
        tap_count = self.table.shape[1]
        start = centers[0] - self.half_width - buffer_start
        signal = _slice_zero_padded(buffer, start, centers[-1] - centers[0] + tap_count)
        windows = sliding_window_view(signal, tap_count, axis=1)
        batch_count = -(-len(outputs) * tap_count * len(signal) // (_MAX_MATRIX_ELEMENTS // 8))
        values = [
            np.vecdot(windows[:, centers[batch] - centers[0]], self.table[phases[batch]]).T
            for batch in np.array_split(np.arange(len(outputs)), min(batch_count, len(outputs)))
        ]
        return np.concatenate(values)


@lru_cache(maxsize=8)
def _build_filter(input_rate: float, output_rate: float) -> _SincFilter:
    columns, hop = _get_period(Fraction(input_rate) / Fraction(output_rate))
    filter_class = _PolyphaseFilter if columns * hop <= _MAX_MATRIX_ELEMENTS else _LookupTableFilter
    return filter_class(input_rate, output_rate)


def _get_period(step: Fraction) -> tuple[int, int]:
    """Return a number of outputs, and the whole number of inputs that they span."""
    repeats = -(-_MIN_MATRIX_COLUMNS // step.denominator)
    return repeats * step.denominator, repeats * step.numerator


def _slice_zero_padded(buffer: Samples, start: int, length: int) -> NDArray[np.float32]:
    """Return `buffer[start : start + length].T`, with zeros for indices outside the buffer."""
    signal = np.zeros((buffer.shape[1], length), np.float32)
    overlap = buffer[max(0, start) : start + length]
    signal[:, max(0, -start) :][:, : len(overlap)] = overlap.T
    return signal
