"""The resampler against tones, whose samples at any rate are known."""

import numpy as np
import pytest

from cpc.modality.resampling import Resampler


def generate_tone(frequency, rate, sample_count):
    phases = 2 * np.pi * frequency * np.arange(sample_count) / rate
    return np.c_[np.sin(phases), np.cos(phases)].astype(np.float32)


def resample_in_chunks(samples, rate, chunk_count=1):
    blocks = np.array_split(samples, chunk_count)
    return np.concatenate(list(Resampler(rate, 16_000, 2).resample_blocks(blocks)))


@pytest.mark.parametrize("rate", [8000, 11_025, 44_100, 48_000, 16_001, 22_254.54])
def test_resampler_preserves_phase_and_amplitude(rate):
    samples = generate_tone(frequency := 0.45 * min(rate, 16_000), rate, 3001)
    actual = resample_in_chunks(samples, rate)
    expected = generate_tone(frequency, 16_000, round(3001 * 16_000 / rate))
    np.testing.assert_allclose(actual[130:-130], expected[130:-130], atol=1e-3, strict=True)
    np.testing.assert_allclose(
        resample_in_chunks(samples, rate, chunk_count=170), actual, atol=2e-6
    )


@pytest.mark.parametrize("rate", [44_100, 44_101])
def test_resampler_suppresses_aliasing(rate):
    for frequency in (8020, 9000, 20_000):
        assert (
            np.abs(resample_in_chunks(generate_tone(frequency, rate, 3000), rate)[70:-70]).max()
            < 1e-4
        )
