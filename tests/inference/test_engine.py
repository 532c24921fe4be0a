"""A clip's features do not depend on how it is batched or chunked."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cpc import CPCError, ReadError
from cpc.inference import engine
from support import SAMPLE_RATE, build_untrained_model, generate_noise, write_audio

SMALL = {"encoder.width": 96, "context.width": 32}
MODELS = {
    "default": ("default", {}),
    "reference": ("reference", {}),
    "dilated": ("default", SMALL | {"context.name": "dilated"}),
    "lstm": ("reference", SMALL | {"context.name": "lstm", "context.layers": 2}),
    "transformer": ("default", SMALL | {"context.name": "transformer", "context.window": 20}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return build_untrained_model(*MODELS[request.param])


def encode_unchunked(model, audio):
    tower = model.network.tower
    blank = model.config.input.blank
    samples = F.pad(torch.from_numpy(audio), tower.geometry.padding, value=blank)[None, :, None]
    with torch.no_grad():
        return tower.contexts(tower.latents(samples))[0].numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_features_are_equal_alone_and_batched(model, monkeypatch):
    monkeypatch.setattr(engine, "MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(engine, "FRAMES_PER_SLOT", 40)
    clips = [
        generate_noise(s, seed) for seed, s in enumerate([1.3, 0.01, 0.4, 2.0, 0.405, 0.8, 0.02])
    ]
    threads = torch.get_num_threads()
    for clip, features in zip(clips, model.encode_batch(clips, SAMPLE_RATE), strict=True):
        assert len(features.values) == len(clip) // 160
        assert_close(features.values, encode_unchunked(model, clip))
        assert_close(features.values, model.encode(clip, SAMPLE_RATE).values)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("frames", [1, 7, 50])
def test_chunked_features_equal_unchunked(model, monkeypatch, frames):
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", frames)
    monkeypatch.setattr(engine, "ENCODER_CHUNK_FRAMES", 32)
    assert_close(
        model.encode(generate_noise(1), SAMPLE_RATE).values,
        encode_unchunked(model, generate_noise(1)),
    )


@pytest.mark.parametrize("clips", [1, 5, 9])
def test_jit_context_on_long_recordings_matches_reference(model, monkeypatch, clips):
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 20)
    monkeypatch.setattr(engine, "MIN_FRAMES_FOR_JIT", 30)
    audio = [generate_noise(0.5 + 0.05 * seed, seed) for seed in range(clips)]
    for clip, features in zip(audio, model.encode_batch(audio, SAMPLE_RATE), strict=True):
        assert_close(features.values, encode_unchunked(model, clip))


@pytest.mark.usefixtures("allow_emulated_bfloat16")
def test_jit_context_supports_bfloat16(monkeypatch):
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 20)
    monkeypatch.setattr(engine, "MIN_FRAMES_FOR_JIT", 30)
    test_bfloat16_is_close_to_float32(
        build_untrained_model("default", SMALL | {"context.layers": 2})
    )


def test_prefix_has_same_features_as_whole_clip(model):
    whole, start = (
        model.encode(generate_noise(2), SAMPLE_RATE),
        model.encode(generate_noise(2)[:SAMPLE_RATE], SAMPLE_RATE),
    )
    inside = start.times + model.network.tower.geometry.look_ahead / SAMPLE_RATE <= 1
    assert inside.sum() >= 94
    assert_close(start.values[inside], whole.values[:100][inside])


def test_silence_has_finite_features(model):
    assert np.isfinite(model.encode(np.zeros(SAMPLE_RATE), SAMPLE_RATE).values).all()


@pytest.mark.usefixtures("allow_emulated_bfloat16")
def test_bfloat16_is_close_to_float32(model):
    exact, fast = (
        model.encode(generate_noise(1), SAMPLE_RATE, precision=p).values for p in ("fp32", "bf16")
    )
    assert 0 < np.linalg.norm(exact - fast) < 0.05 * np.linalg.norm(exact)


def test_encode_returns_times_and_validates_input(tmp_path):
    model = build_untrained_model(settings=SMALL)
    features = model.encode(write_audio(tmp_path / "a.wav", subtype="FLOAT"), layer="latent")
    assert (features.values.shape, features.values.dtype) == ((100, 96), np.float32)
    np.testing.assert_allclose(features.times, np.arange(100) / 100 + 0.005)
    assert_close(
        features.values,
        model.encode(torch.tensor(generate_noise(1)), SAMPLE_RATE, layer="latent").values,
    )
    with pytest.raises(CPCError, match="context or all"):
        model.encode(generate_noise(1), SAMPLE_RATE, layer="last")
    with pytest.raises(ReadError, match="array 1: too short for one frame"):
        model.encode_batch([generate_noise(1), generate_noise(0.005)], SAMPLE_RATE)


def test_memory_does_not_grow_with_recording_length():
    latent_engine = build_untrained_model(settings=SMALL).build_engine("latent")

    def measure_peak_memory(minutes):
        tracemalloc.start()
        blocks = (np.zeros((6 * SAMPLE_RATE, 1), np.float32) for _ in range(10 * minutes))
        assert (
            sum(len(chunk.values) for chunk in latent_engine.encode_streams([blocks]))
            == 6000 * minutes
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(20) < 1.2 * measure_peak_memory(2)
