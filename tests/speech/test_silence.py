import re

import numpy as np
import pytest
import soundfile

from cpc.training.datasets import decode_corpus, split_train_valid
from cpc_plugins.speech.silence import SilenceDetector
from support import SAMPLE_RATE, TINY, build_untrained_model, generate_noise


def generate_speech(seconds, seed=0):
    """Return noise bursts at the syllable rate."""
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    return generate_noise(seconds, seed) * (0.02 + np.cos(np.pi * 2.5 * time) ** 4)


def generate_silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE))


def find_pauses(samples, block=10_001):
    detector = SilenceDetector(SAMPLE_RATE)
    for start in range(0, len(samples), block):
        detector.add(samples[start : start + block, None].astype(np.float32))
    return np.divide(detector.pauses(), SAMPLE_RATE)


@pytest.mark.parametrize("gain", [1, 1e-4])
@pytest.mark.parametrize("floor", [0, 0.01, 0.1])
def test_detector_finds_only_long_pauses_at_any_level(gain, floor):
    samples = np.concatenate(
        [
            generate_silence(3),
            generate_speech(2),
            generate_silence(1),
            generate_speech(2),
            generate_silence(30),
            generate_speech(2),
            generate_silence(2.5),
        ]
    )
    samples[20 * SAMPLE_RATE] = 0.9
    samples = gain * (samples + floor * generate_noise(42.5, seed=1))
    np.testing.assert_allclose(
        find_pauses(samples), [(0, 2.75), (8.25, 37.75), (40.25, 42.5)], atol=0.2
    )
    np.testing.assert_array_equal(find_pauses(samples), find_pauses(samples, block=len(samples)))


def test_stationary_sound_and_distant_speaker_are_not_pauses():
    tone = np.sin(np.arange(10 * SAMPLE_RATE) * 0.2)
    for samples in (
        generate_noise(10),
        tone,
        np.concatenate([generate_speech(5), 0.01 * generate_speech(5)]),
    ):
        assert not len(find_pauses(samples))
    np.testing.assert_allclose(
        find_pauses(np.append(tone, generate_silence(5))), [(10.25, 15)], atol=0.1
    )


@pytest.mark.parametrize("recordings", [1, 6])
def test_silence_is_excluded_from_training_but_not_extraction(tmp_path, messages, recordings):
    for n in range(recordings):
        samples = np.concatenate(
            [
                generate_speech(4, n),
                generate_silence(10),
                generate_speech(4, n + 9),
                generate_silence(12),
            ]
        )
        soundfile.write(tmp_path / f"{n}.wav", samples, SAMPLE_RATE, "FLOAT")
    split = split_train_valid(decode_corpus("speech", tmp_path, "default", TINY))
    assert split.valid
    for clip in split.train + split.valid:
        start, end = clip.get_time_range(SAMPLE_RATE)
        assert end < 4.3 or 13.7 < start < end < 18.3
    assert sum(c.length for c in split.train + split.valid) > 8 * SAMPLE_RATE * recordings
    assert re.search(r"(21\.\d s of 30 s|2.1 min of 3.0 min)", messages.text)
    assert build_untrained_model(settings=TINY).encode(tmp_path / "0.wav").times[-1] > 29.9
