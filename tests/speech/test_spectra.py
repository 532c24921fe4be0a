import librosa
import numpy as np
import pytest
import scipy.fft
import torch

from cpc_plugins.speech.augmentations import FrequencyWarp, Gain, LowPass, PitchShift
from cpc_plugins.speech.modality import SpeechModality
from cpc_plugins.speech.spectra import LOG_MEL_FLOOR, LOG_MEL_SCALE, MFCC, LogMelSettings
from support import SAMPLE_RATE, generate_noise


def compute_log_mel(samples):
    frontend = LogMelSettings().build(SpeechModality())
    frontend.init_weights()
    return frontend(torch.as_tensor(samples, dtype=torch.float32)[None, :, None])


def test_log_mel_matches_librosa():
    options = {"n_fft": 512, "win_length": 400, "hop_length": 160, "htk": True, "norm": None}
    padded = np.pad(generate_noise(1), 56)
    power = librosa.feature.melspectrogram(
        y=padded, sr=SAMPLE_RATE, n_mels=64, center=False, **options
    )
    expected = 1 + LOG_MEL_SCALE * np.log(power.T + 1e-6)
    np.testing.assert_allclose(compute_log_mel(generate_noise(1))[0], expected, atol=1e-4)


def test_mfcc_matches_librosa_and_declared_span():
    mfcc = MFCC(SAMPLE_RATE, 160)
    actual = mfcc(torch.from_numpy(generate_noise(1))[None, :, None])[0].numpy()
    options = {"n_fft": 400, "hop_length": 160, "n_mels": 40, "center": False}
    static = librosa.feature.mfcc(y=generate_noise(1), sr=SAMPLE_RATE, n_mfcc=13, **options)
    assert actual.shape == (mfcc.span.count_outputs(SAMPLE_RATE), 39)
    np.testing.assert_allclose(actual[:, :13], static.T[4:-4], atol=1e-3)


def test_frequency_warp_shifts_tone_by_at_most_amount():
    def encode_tone(hertz):
        return compute_log_mel(np.sin(2 * np.pi * hertz * np.arange(800) / SAMPLE_RATE))

    bands = FrequencyWarp(amount=0.2)(encode_tone(2000).expand(300, -1, -1))[:, 0].argmax(1)
    ends = [encode_tone(2000 * np.exp(shift))[0, 0].argmax().item() for shift in (-0.2, 0.2)]
    assert [bands.min().item(), bands.max().item()] == pytest.approx(ends, abs=1)


@pytest.mark.parametrize(("coefficient", "is_envelope"), [(19, True), (20, False)])
def test_pitch_shift_changes_only_cepstral_coefficients_above_envelope(coefficient, is_envelope):
    spectrum = torch.from_numpy(scipy.fft.idct(np.eye(64, dtype=np.float32)[coefficient]))
    spectra = spectrum.expand(4, 2, 64)
    assert torch.allclose(PitchShift()(spectra), spectra, atol=1e-5) == is_envelope


def test_gain_matches_waveform_scaling():
    quiet, loud = (
        compute_log_mel(generate_noise(0.1)),
        compute_log_mel(generate_noise(0.1) * 10 ** (6 / 20)),
    )
    differences = Gain(level=6, colour=0)(quiet.expand(500, -1, -1)) - quiet
    assert differences.max().item() == pytest.approx((loud - quiet).mean().item(), rel=0.02)


def test_low_pass_silences_upper_bands_with_given_probability():
    silent = LowPass(chance=0.3)(torch.zeros(2000, 1, 64))[:, 0] == LOG_MEL_FLOOR
    assert silent[:, -1].float().mean().item() == pytest.approx(0.3, abs=0.03)
    assert not silent[:, :40].any()
