"""The speech modality, which reads audio as mono samples at the model's sample rate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import median_high
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field
lazy from matplotlib.axes import Axes

from cpc import kit
from cpc.kit import Demo, Item, Local, Modality, ReadError, SampleBlock, Shape

from .audio.decoding import (
    AUDIO_SUFFIXES,
    AudioBlocks,
    ChunkDownmixer,
    Downmixer,
    decode_array,
    decode_file,
)
from .corpora.librispeech import read_utterance_metadata
from .spectra import MFCC, draw_spectrogram
lazy from .corpora.utterances import parse_channel
lazy from .synthetic import write_corpus

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 1_000_000
DEFAULT_SAMPLE_RATE = 16_000
_MAX_RATE_ITEMS = 32
"""The number of items that the sample rate of a corpus is estimated from."""
_MAX_AMPLITUDE = 100
"""Full scale is 1. Float samples above this amplitude are integers that were never scaled."""
_reported_rates: set[tuple[float, float]] = set()
"""The source and target rates whose loss of energy has been logged for the current corpus."""


class SpeechModality(Modality):
    """Reads audio files and arrays, downmixes them to mono and resamples them to `sample_rate`."""

    sample_rate: int | None = Field(DEFAULT_SAMPLE_RATE, ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)
    """The rate in Hz that all audio is resampled to. If null, the corpus's median rate."""
    pool: Literal["mean", "mean-std", "mean-max", "mean-std-max"] = kit.make_optional_field(
        "mean-std"
    )
    """The statistics over time that `--pool default` selects."""

    suffixes = frozenset(AUDIO_SUFFIXES)
    blank = math.nan

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        """Keep the voice unchanged, because it is what two views of a window share."""
        augment: dict[str, Any] = {"pitch": None, "warp": None, "time_drop": {}, "band_reject": {}}
        training = {"batch_size": 32, "optimizer": "adamw", "learning_rate": 2e-3}
        return {"augment": augment, "training": training}

    @property
    def rate(self) -> float:
        return self.sample_rate or DEFAULT_SAMPLE_RATE

    @property
    def pooling(self) -> str:  # type: ignore[override]
        return self.pool

    @property
    def width(self) -> int:
        return 1

    @property
    def cache_dtype(self) -> type[np.number]:
        return np.float16  # The rounding error stays 66 dB below the signal, at any level.

    def read(self, item: Item) -> Iterator[SampleBlock]:
        """Yield the item's audio in blocks of shape `(time, 1)`, at the model's sample rate."""
        if item.companions:  # The recording has one file per channel.
            paths = item.path, *item.companions
            return _average_streams(
                [self.read(replace(item, path=p, companions=())) for p in paths]
            )
        return self._read_source(item)

    def _read_source(self, item: Item) -> Iterator[SampleBlock]:
        downmixer = Downmixer(item.channels)
        for rate, group in groupby(_decode_item(item), key=lambda block: block[1]):
            _validate_sample_rate(rate)
            blocks = (_validate_samples(downmixer.downmix(samples)) for samples, _ in group)
            if rate <= self.rate or (rate, self.rate) in _reported_rates:
                yield from self.resampled(blocks, rate)
            else:
                yield from self._downsample_blocks(blocks, rate, item)

    def _downsample_blocks(
        self, blocks: Iterable[SampleBlock], rate: float, item: Item
    ) -> Iterator[SampleBlock]:
        """Resample `blocks`, and warn if that removes much of the energy."""
        energies = [0.0, 0.0]

        def measure_energy(blocks: Iterable[SampleBlock], index: int) -> Iterator[SampleBlock]:
            for block in blocks:
                energies[index] += float(np.square(block[::13]).sum())  # A subset suffices.
                yield block

        with suppress(GeneratorExit):  # A caller that stops early gets the warning too.
            yield from measure_energy(self.resampled(measure_energy(blocks, 0), rate), 1)
        removed = 1 - energies[1] * rate / (energies[0] * self.rate) if energies[0] else 0
        # Rates above 48 kHz are chosen to record ultrasound, so a smaller loss matters there.
        if removed > (0.1 if rate > 48_000 else 0.5) and (rate, self.rate) not in _reported_rates:
            _reported_rates.add((rate, self.rate))
            kit.logger.warning(
                f"Downsampling from {rate:g} Hz to {self.rate:g} Hz removes {removed:.0%} of the "
                f"energy of {item}. To keep it, train with `input.sample_rate={rate:.0f}`."
            )

    def fitted(self, items: Sequence[Item]) -> Self:
        """Set a null `sample_rate`, and log a loss by downsampling, for a cached corpus too."""
        modality = self
        if self.sample_rate is None:
            modality = self.model_copy(update={"sample_rate": _read_median_rate(items)})
        for item in kit.subsample_evenly(items, 3):
            with suppress(ReadError, OSError):
                kit.read_first_samples(modality, item, round(5 * modality.rate))
        return modality

    def forget(self) -> None:
        _reported_rates.clear()

    def feed(self, rate: float | None) -> Any:
        """Return a stream reader for chunks of audio with the sample rate `rate`."""
        if rate is None:
            raise ReadError("an audio stream requires `sample_rate`")
        _validate_sample_rate(rate)
        mixer = ChunkDownmixer()
        return self.resampled_feed(
            lambda chunk: _validate_samples(mixer.convert_chunk(chunk)), rate
        )

    def expand(self, item: Item) -> Sequence[Item]:
        """Apply a manifest's `channel`, and add the columns that LibriSpeech's layout implies."""
        columns = {name.casefold(): value for name, value in item.columns.items()}
        if "channel" in columns and (channels := parse_channel(columns["channel"])):
            item = replace(item, channels=channels)
        is_in_chapter = item.path.parent.name.isdigit()
        if not (is_in_chapter and (metadata := read_utterance_metadata(item.path))):
            return [item]
        added = {name: value for name, value in metadata.items() if name not in columns}
        return [replace(item, columns={**item.columns, **added})]

    def baselines(self, hop: int) -> dict[str, Local]:
        return {"MFCC": MFCC(self.rate, hop)}

    def demo(self, directory: Path) -> Demo:
        return write_corpus(directory)

    def draw(self, axes: Axes, samples: SampleBlock, start: float) -> None:
        draw_spectrogram(axes, samples[:, 0], self.rate, start)


def _decode_item(item: Item) -> AudioBlocks:
    if item.memory:
        return decode_array(item.memory.data, item.memory.rate)
    return decode_file(item.path, item.start, item.end)


def _read_median_rate(items: Sequence[Item]) -> int:
    """Return the median sample rate of a subset of `items`, ignoring those that are unreadable."""
    rates = []
    for item in kit.subsample_evenly(items, _MAX_RATE_ITEMS):
        with suppress(ReadError, OSError, ValueError, EOFError, StopIteration):
            _, rate = next(_decode_item(item))
            _validate_sample_rate(rate)
            rates.append(round(rate))
    return median_high(rates or [DEFAULT_SAMPLE_RATE])


def _average_streams(streams: list[Iterator[SampleBlock]]) -> Iterator[SampleBlock]:
    """Downmix mono streams whose blocks differ in length, until the shortest stream ends."""
    buffers = [np.zeros((0, 1), np.float32) for _ in streams]
    downmixer = Downmixer()
    while True:
        shortest_index = min(range(len(streams)), key=lambda index: len(buffers[index]))
        if (block := next(streams[shortest_index], None)) is None:
            return
        buffers[shortest_index] = np.concatenate([buffers[shortest_index], block])
        if length := min(map(len, buffers)):
            yield downmixer.downmix(np.hstack([buffer[:length] for buffer in buffers]))[:, None]
            buffers = [buffer[length:] for buffer in buffers]


def _validate_sample_rate(rate: float) -> None:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        supported = f"[{MIN_SAMPLE_RATE}, {MAX_SAMPLE_RATE}] Hz"
        raise ReadError(f"the sample rate {rate} Hz is outside the supported range {supported}")


def _validate_samples(samples: SampleBlock) -> SampleBlock:
    """Check that mono samples are finite and scaled, and return them with shape `(time, 1)`."""
    peak = max(samples.max(initial=0), -samples.min(initial=0))
    if not np.isfinite(peak):
        raise ReadError("the audio contains NaN or infinity")
    if peak > _MAX_AMPLITUDE:
        raise ReadError(f"float samples reach {peak:g}: scale them to the range [-1, 1]")
    return samples[:, None]
