"""Every layer of a model can be selected by name, alone or with all others."""

import numpy as np
import pytest
import torch

import cpc
from cpc.config.presets import build_config
from cpc.model.network import PretrainingModule
from support import SAMPLE_RATE, build_untrained_model, generate_noise

CONTEXTS = {
    "gru": ({"layers": 2}, 1),
    "lstm": ({"layers": 2, "with_latents": True, "mlp": [6, 5]}, 3),
    "transformer": ({"layers": 3, "hidden": 8, "window": 4}, 2),
    "dilated": ({"layers": 2}, 2),
}
"""The settings of each context network, and its number of inner layers."""


def build_model(context="gru", **encoder):
    settings = {
        "encoder": {"width": 8, "kernels": [4, 3, 2], "strides": [2, 2, 1]} | encoder,
        "context": {"name": context, "width": 8, "mlp": [], "with_latents": False},
    }
    if context not in ("gru", "lstm"):
        settings["context"] = {"name": context, "width": 8}
    settings["context"] |= CONTEXTS[context][0]
    return build_untrained_model(settings=settings)


def join_layers(values):
    return np.concatenate(values, axis=-1) if values.ndim == 3 else values


@pytest.mark.parametrize("context", CONTEXTS)
def test_all_layers_equal_each_layer_alone_streamed_and_as_module(context):
    model = build_model(context, zero_padding=context == "lstm")
    inner = [f"context.{index + 1}" for index in range(CONTEXTS[context][1])]
    assert model.layers == ["encoder.1", "encoder.2", "latent", *inner, "context"]
    samples = generate_noise(0.5)
    expected = {
        name: model.encode(samples, SAMPLE_RATE, layer=name).values for name in model.layers
    }
    actual = model.encode(samples, SAMPLE_RATE, layer="all").values
    assert actual.ndim == (3 if context in ("gru", "transformer") else 2)
    np.testing.assert_allclose(join_layers(actual), np.hstack([*expected.values()]), atol=1e-5)

    stream = model.stream(SAMPLE_RATE, layer="all")
    chunks = [*map(stream.push, np.array_split(samples, 7)), stream.flush()]
    streamed = np.concatenate([chunk.values for chunk in chunks], axis=-2)
    np.testing.assert_allclose(streamed, actual, atol=1e-4)

    module = model.module("all")
    features = module(torch.from_numpy(samples)[None])[0][0]
    for name, columns in module.layer_columns.items():
        np.testing.assert_allclose(features[:, columns].detach(), expected[name], atol=1e-4)
    features.sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_inner_recurrent_layer_matches_torch():
    model = build_model()
    samples = generate_noise(0.5)
    latents = torch.from_numpy(model.encode(samples, SAMPLE_RATE, layer="latent").values)
    final_states = model.network.tower.context.rnn(latents)[1].detach()
    actual = model.encode(samples, SAMPLE_RATE, layer="context.1").values
    np.testing.assert_allclose(actual[-1], final_states[0], atol=1e-5)


@pytest.mark.parametrize("look_ahead", [None, 0.01])
def test_inner_convolution_is_aligned_with_frame_times(look_ahead):
    settings = {"encoder.width": 8, "frames.look_ahead": look_ahead}
    model = build_untrained_model("paper", settings)
    samples = np.zeros(3200, np.float32)
    samples[1620:1740] = generate_noise(120 / SAMPLE_RATE)
    features = model.encode(samples, SAMPLE_RATE, layer="encoder.1")
    assert np.flatnonzero(features.values.any(1)).tolist() == [10]
    assert features.times[10] * SAMPLE_RATE == pytest.approx(1680)


@pytest.mark.parametrize("options", [{"pool": "mean-std"}, {"pool": "min-max", "window": 4}])
def test_each_layer_is_pooled_separately(options):
    model = build_model()
    samples = generate_noise(0.5)
    expected = [model.encode(samples, SAMPLE_RATE, layer=n, **options).values for n in model.layers]
    actual = model.encode(samples, SAMPLE_RATE, layer="all", **options).values
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("pool", ["none", "2x2"])
def test_image_layers(pool):
    config = build_config("image", settings={"encoder.size": "small", "context.width": 4})
    model = cpc.Model(config, PretrainingModule.create_initialized(config), None, "cpu")
    assert model.layers == ["encoder.1", "encoder.2", "encoder.3", "latent", "context"]
    image = torch.rand(32, 32, 3)
    expected = [model.encode(image, layer=name, pool=pool).values for name in model.layers]
    actual = model.encode(image, layer="all", pool=pool).values
    np.testing.assert_allclose(actual, np.hstack(expected), atol=1e-4)


def test_text_layers_of_a_paired_tower(bert, tmp_path):
    (tmp_path / "posts.csv").write_text("text,label\nSome rows,rings\nchecks,columns\n")
    options = {"preset": "cdtom", "steps": 0, "settings": {"text.from": bert}}
    tower = cpc.train("pairs", tmp_path / "posts.csv", tmp_path / "run", **options).tower("text")
    assert tower.layers[0] == "encoder.1"
    expected = [tower.encode(cpc.Text("Some rows"), layer=name).values for name in tower.layers]
    actual = join_layers(tower.encode(cpc.Text("Some rows"), layer="all").values)
    np.testing.assert_allclose(actual, np.hstack(expected), atol=1e-5)


def test_unknown_layer_is_rejected_with_the_choices():
    with pytest.raises(cpc.CPCError, match=r"must be encoder\.1, .*, context or all"):
        build_model().encode(generate_noise(0.5), SAMPLE_RATE, layer="context.2")
