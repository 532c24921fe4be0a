"""Tests that the derived frame geometry matches the samples that a frame reads."""

import pytest
import torch

from support import SAMPLE_RATE, SPEECH_PRESETS, build_untrained_model, generate_noise


def test_reference_encoder_has_span_465_and_hop_160():
    geometry = build_untrained_model("reference").network.tower.geometry
    assert (geometry.span.size, geometry.hop, geometry.min_disjoint_offset) == (465, 160, 3)


@pytest.mark.parametrize("preset", SPEECH_PRESETS)
def test_derived_span_matches_gradient_support(preset):
    tower = build_untrained_model(preset).network.tower
    span = tower.geometry.span
    samples = torch.randn(1, span.count_inputs(9), 1, requires_grad=True)
    tower.latents(samples)[0, 4].square().sum().backward()
    read_indices = samples.grad.flatten().nonzero()
    assert 0 <= read_indices.min() - 4 * span.hop <= 1  # A Hann window starts with a zero.
    assert read_indices.max() == 4 * span.hop + span.size - 1


@pytest.mark.parametrize("look_ahead", [0.005, 0.02, 0.05])
def test_frame_reads_no_further_than_look_ahead(look_ahead):
    model = build_untrained_model(settings={"frames.look_ahead": look_ahead})
    audio = generate_noise(1)
    before = model.encode(audio, SAMPLE_RATE)
    audio[SAMPLE_RATE // 2 :] *= 5
    changed = abs(model.encode(audio, SAMPLE_RATE).values - before.values).max(1) > 1e-5
    assert 0 < before.times[changed.argmax()] + look_ahead - 0.5 <= 0.01 + 1e-9


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050])
def test_default_look_ahead_is_at_most_50_ms(rate):
    tower = build_untrained_model(settings={"input.sample_rate": rate}).network.tower
    assert 0.049 < tower.geometry.look_ahead / rate <= 0.05


def test_zero_look_ahead_needs_no_right_padding():
    tower = build_untrained_model(settings={"frames.look_ahead": 0}).network.tower
    assert tower.geometry.padding[1] == 0
