import numpy as np
import pytest
import soundfile
import torch

import cpc
from cpc_plugins.speech.augmentations import AdditiveNoise, BandReject, Reverb, TimeDrop
from cpc_plugins.speech.modality import SpeechModality
from cpc_plugins.speech.spectra import LOG_MEL_FLOOR, LOG_MEL_SCALE
from support import train_tiny

TONE = torch.sin(torch.arange(4000) / 5)[None, :, None].expand(100, -1, -1)


def test_additive_noise_matches_snr_range_and_probability():
    added = AdditiveNoise(chance=0.5, snr=(10, 20))(TONE) - TONE
    ratios = 10 * (0.5 / added.square().mean((1, 2))).log10()
    noisy = ratios[ratios.isfinite()]
    assert len(noisy) == pytest.approx(50, abs=12)
    assert [noisy.min(), noisy.max()] == pytest.approx([10, 20], abs=0.8)


def test_recorded_noise_is_resampled_to_model_rate(tmp_path, messages):
    soundfile.write(tmp_path / "hum.wav", 0.01 * np.sin(np.arange(44_100) * np.pi / 22.05), 44_100)
    (tmp_path / "broken.wav").write_text("no audio")
    noise = AdditiveNoise(chance=1, folder=str(tmp_path)).fitted(SpeechModality(sample_rate=8000))
    spectra = torch.fft.rfft((noise(TONE) - TONE)[..., 0]).abs()
    assert set(spectra.argmax(1).tolist()) == {1000 * 4000 // 8000}
    assert "broken.wav" in messages.text


def test_train_rejects_noise_directory_without_audio(corpus, tmp_path):
    with pytest.raises(cpc.CPCError, match="no usable recordings of noise"):
        train_tiny(corpus, tmp_path / "run", {"augment.noise.folder": str(tmp_path)}, steps=1)
    assert not (tmp_path / "run").exists()


def test_reverb_is_causal_and_decays_at_rt60():
    click = torch.full((200, 40, 2), LOG_MEL_FLOOR).index_fill(1, torch.tensor(5), 5)
    reverberated = Reverb(chance=1, frames=20)(click)
    torch.testing.assert_close(reverberated[:, 5], click[:, 5])
    assert reverberated[:, :5].max() < LOG_MEL_FLOOR + 0.1
    decibels = (reverberated[:, 6] - reverberated[:, 7]) / LOG_MEL_SCALE * 10 / np.log(10)
    assert decibels.min().item() == pytest.approx(60 / 20, abs=0.1)


@pytest.mark.parametrize(("augment", "axis"), [(TimeDrop(frames=8), 2), (BandReject(share=0.2), 1)])
def test_masking_covers_one_contiguous_span(augment, axis):
    masked = augment(torch.ones(300, 40, 40)) == 0
    assert torch.equal(masked.all(axis), masked.any(axis))
    assert masked.all(axis).sum(1).max() == 8
    assert masked.all(axis).diff().sum(1).max() == 2
