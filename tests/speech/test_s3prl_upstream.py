"""The interface that s3prl calls."""

import numpy as np
import pytest
import torch

import cpc
from cpc_plugins.speech.s3prl_upstream import UpstreamExpert
from support import build_untrained_model, generate_noise


def test_upstream_matches_encode_and_is_differentiable(monkeypatch):
    model = build_untrained_model(settings={"encoder.width": 16, "context.width": 8})
    monkeypatch.setattr(cpc, "load", lambda *_: model)
    upstream = UpstreamExpert(ckpt="run", model_config=None, refresh=False).eval()
    waveforms = [torch.from_numpy(generate_noise(seconds)) for seconds in (0.3, 0.5)]
    outputs = upstream(waveforms)
    hidden_states = torch.stack(outputs["hidden_states"]).detach()
    assert hidden_states.shape == (len(model.layers), 2, 50, 24)
    for layer, state in zip(model.layers, hidden_states, strict=True):
        expected = model.encode(waveforms[0], 16_000, layer=layer).values
        np.testing.assert_allclose(outputs[layer][0, :30].detach(), expected, atol=1e-4)
        padded = np.pad(expected, [(0, 20), (0, 24 - expected.shape[1])])
        np.testing.assert_allclose(state[0], padded, atol=1e-4)
    assert torch.equal(outputs["last_hidden_state"], outputs["context"])
    assert upstream.get_downsample_rates("hidden_states") == 160
    outputs["last_hidden_state"].sum().backward()
    assert all(parameter.grad is not None for parameter in upstream.parameters())


def test_upstream_requires_run():
    with pytest.raises(cpc.CPCError, match="pass a run"):
        UpstreamExpert(ckpt=None)
