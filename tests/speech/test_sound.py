import numpy as np
import pytest
import soundfile
import torch
from onnx.reference import ReferenceEvaluator
from scipy.signal import correlate

import cpc
from cpc.config.presets import build_config
from cpc.modality.defaults import Shape
from cpc.modality.items import Item
from cpc_plugins.speech.modality import SpeechModality
from cpc_plugins.speech.sound.augmentations import BackgroundMix, BandShift, TimeStretch
from cpc_plugins.speech.sound.encoder import Conv2dEncoderSettings
from cpc_plugins.speech.spectra import LOG_MEL_SCALE
from support import SAMPLE_RATE, build_untrained_model, generate_noise

SMALL_SOUND = {"encoder": {"channels": (2, 3, 4), "width": 5}, "objective.hidden": 8}


def convolve_directly(x, weight, bias, time_stride):
    """Apply kernels `(output, time, bands, input)` and ReLU to `(time, bands, input)`."""
    maps = [correlate(x, kernel, "valid", "direct")[::time_stride, ::2] for kernel in weight]
    return np.maximum(np.concatenate(maps, axis=2) + bias, 0)


@pytest.mark.parametrize("band_count", [2, 11, 16])
def test_encoder_matches_direct_convolution(band_count):
    encoder = Conv2dEncoderSettings(channels=(2, 3, 4), width=5).build(band_count)
    state = {name: tensor.normal_().numpy() for name, tensor in encoder.state_dict().items()}
    spectrogram = torch.randn(1, 27, band_count)
    x = spectrogram[0, :, :, None].numpy()
    for index, time_stride in enumerate([2, 2, 1]):
        weight, bias = (state[f"layers.{index}.{name}"] for name in ("weight", "bias"))
        if index == 0:
            weight = 8 * weight - 7 * weight.mean((1, 2), keepdims=True)
        padded = np.pad(x, [(0, 0), (1, 1), (0, 0)], "constant" if index else "edge")
        x = convolve_directly(padded, weight, bias, time_stride)
    x = x.reshape(len(x), -1)
    expected = np.hstack([np.maximum(x @ state["dense.weight"].T + state["dense.bias"], 0), x])
    assert expected.shape == (encoder.span.count_outputs(27), encoder.width)
    np.testing.assert_allclose(encoder(spectrogram)[0].detach(), expected, rtol=1e-3, atol=1e-2)


def test_encoder_rejects_waveform_input():
    with pytest.raises(cpc.CPCError, match="2 or more bands, not 1"):
        Conv2dEncoderSettings().build(1)


def test_stream_and_onnx_match_encode(tmp_path):
    model = build_untrained_model("sound", SMALL_SOUND)
    audio = generate_noise(0.5)
    expected = model.encode(audio, SAMPLE_RATE, layer="all").values
    stream = model.stream(SAMPLE_RATE, layer="all")
    chunks = [*map(stream.push, np.split(audio, [100, 3000])), stream.flush()]
    np.testing.assert_allclose(np.concatenate([c.values for c in chunks]), expected, atol=1e-4)
    graph = ReferenceEvaluator(str(cpc.export(model, tmp_path / "a.onnx")))
    actual = graph.run(None, {"waveform": audio[None]})[0][0]
    np.testing.assert_allclose(actual, expected[:, -actual.shape[1] :], atol=1e-3)


def test_preset_trains_at_corpus_rate_and_pools_by_mean_and_max(tmp_path):
    clips = list(np.random.default_rng(0).normal(0, 0.1, (3, 9000)))
    settings = SMALL_SOUND | {"training.batch_size": 4}
    options = {"preset": "sound", "sample_rate": 22_050, "settings": settings, "device": "cpu"}
    for steps in (1, 2):
        cpc.train("speech", clips, tmp_path, steps=steps, **options)
    model = cpc.load(tmp_path, "cpu")
    assert model.config.input.sample_rate == 22_050
    frames = model.encode(clips[0], 22_050).values
    pooled = model.encode(clips[0], 22_050, pool="default").values[0]
    np.testing.assert_allclose(pooled, np.hstack([frames.mean(0), frames.max(0)]), atol=1e-5)


def test_null_sample_rate_is_median_of_readable_items(tmp_path):
    (tmp_path / "broken.wav").write_text("no audio")
    for index, rate in enumerate([96_000, 8000, 44_100, 500, 500]):
        soundfile.write(tmp_path / f"{index}.wav", np.zeros(100), rate)
    items = [Item(path.name, path) for path in tmp_path.iterdir()]
    assert SpeechModality(sample_rate=None).fitted(items).sample_rate == 44_100
    assert SpeechModality(sample_rate=8000).fitted(items).sample_rate == 8000
    assert "pool" not in SpeechModality().model_dump()


@pytest.mark.parametrize("rate", [1000, 4000, 12_000, 48_000, 384_000])
def test_every_mel_band_has_an_fft_bin(rate):
    shape = Shape(np.array([rate]), 1, rate)
    config = build_config("speech", "sound", {"input.sample_rate": rate}, shape)
    frontend = config.frontend.build(config.input)
    frontend.init_weights()
    assert frontend.filters.sum(1).min() > 0


def test_time_stretch_resamples_frames_at_constant_tempo():
    frames = torch.arange(20.0)[None, :, None].expand(500, -1, 2)
    stretched = TimeStretch(amount=0.3)(frames)
    tempo = stretched[:, 1:2]
    torch.testing.assert_close(stretched[:, :14], tempo * frames[:, :14])
    assert [tempo.log().min(), tempo.log().max()] == pytest.approx([-0.3, 0.3], abs=0.02)


def test_band_shift_is_affine_in_band_index():
    bands = torch.arange(40.0).expand(500, 2, -1)
    shifted = BandShift(shift=0.1, scale=0.2)(bands)[:, 0]
    offset = shifted[:, 20:21] - 20
    scale = (shifted[:, 25:26] - shifted[:, 15:16]) / 10
    expected = (20 + offset + scale * (bands[:, 0] - 20)).clamp(0, 39)
    torch.testing.assert_close(shifted, expected, atol=1e-3, rtol=0)
    assert [offset.min(), offset.max()] == pytest.approx([-4, 4], abs=0.2)
    assert [scale.log().min(), scale.log().max()] == pytest.approx([-0.2, 0.2], abs=0.02)


def test_mix_adds_one_window_within_snr_range():
    levels = torch.logspace(-2, 2, 200)
    power = levels[:, None, None] * (torch.eye(200)[:, None] + 1e-9)
    mixed = BackgroundMix(snr=(5, 15))(1 + LOG_MEL_SCALE * power.log())
    added = (((mixed - 1) / LOG_MEL_SCALE).exp() - power)[:, 0] / levels[:, None]
    assert (added > 1e-3).sum(1).tolist() == [1] * 200
    assert len(added.argmax(1).unique()) > 100
    snr = -10 * added.amax(1).log10()
    assert [snr.min(), snr.max()] == pytest.approx([5, 15], abs=0.5)
