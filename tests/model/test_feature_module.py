"""A model as a submodule of another network, and behind the HEAR interface."""

import numpy as np
import pytest
import torch

import cpc
from cpc.model import feature_module
from cpc_plugins.speech import hear
from support import (
    SAMPLE_RATE,
    build_untrained_model,
    generate_noise,
    make_sensor_log,
    train_series,
)

SMALL = {"encoder.width": 96, "context.width": 32}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy(), expected, atol=1e-4, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("preset", "layer"), [("default", "context"), ("modified", "context"), ("default", "latent")]
)
def test_padding_affects_neither_features_nor_gradients(preset, layer, monkeypatch):
    monkeypatch.setattr(feature_module, "MAX_FRAMES_PER_SLOT", 30)
    model, lengths = build_untrained_model(preset, SMALL), [8000, 5001, 170, 20]
    batch, module = torch.full((4, 8100), torch.nan), model.module(layer)
    batch[1] = 1e30
    for row, length in enumerate(lengths):
        batch[row, :length] = torch.from_numpy(generate_noise(1, row)[:length])
    features, frames = module(batch.requires_grad_(), torch.tensor(lengths))
    assert frames.tolist() == [50, 31, 1, 0]
    for row, length in enumerate(lengths[:3]):
        expected = model.encode(batch[row, :length], SAMPLE_RATE, layer=layer).values
        assert_close(features[row, : frames[row]], expected)
    assert not features[1, 31:].any()

    features.square().sum().backward()
    assert batch.grad[1, :5001].any()
    assert not batch.grad[1:, 5001:].any()
    assert all(
        parameter.grad.isfinite().all() and parameter.grad.any()
        for parameter in module.parameters()
    )
    assert all(parameter.grad is None for parameter in model.network.parameters())


def test_module_scales_series_like_encode(tmp_path):
    model, rows = train_series(make_sensor_log(), tmp_path), make_sensor_log(80)[["flow", "temp"]]
    samples = torch.tensor(rows.to_numpy())
    samples[5, 0], samples[9, 1] = torch.nan, torch.inf
    assert_close(model.module()(samples[None])[0][0], model.encode(samples).values)


def test_module_rejects_invalid_input():
    module = build_untrained_model(settings=SMALL).module()
    assert module(torch.zeros(2, 100))[0].shape == (2, 0, 32 + 96)
    with pytest.raises(cpc.CPCError, match=r"floats of shape \(batch, time\)"):
        module(torch.zeros(2, 1, 800))
    for lengths in ([1.0, 0.5], [800, 801], [800]):
        with pytest.raises(cpc.CPCError, match="2 integers from 0 to 800"):
            module(torch.zeros(2, 800), torch.tensor(lengths))


def test_hear_embeddings_match_encode(run):
    model, audio = hear.load_model(str(run / "model.safetensors")), 2 * torch.rand(3, 9000) - 1
    embeddings, timestamps = hear.get_timestamp_embeddings(audio, model)
    scenes, encode = hear.get_scene_embeddings(audio, model), cpc.load(run).encode
    assert isinstance(model, torch.nn.Module)
    assert (model.sample_rate, timestamps.shape) == (SAMPLE_RATE, (3, 56))
    assert embeddings.shape[2] == model.timestamp_embedding_size
    assert scenes.shape == (3, model.scene_embedding_size)
    assert_close(embeddings[2], encode(audio[2], SAMPLE_RATE).values)
    assert_close(scenes[2:], encode(audio[2], SAMPLE_RATE, pool="mean-std").values)
    np.testing.assert_allclose(timestamps[2], 1000 * encode(audio[2], SAMPLE_RATE).times)
    with pytest.raises(cpc.CPCError, match="path of a run"):
        hear.load_model()
