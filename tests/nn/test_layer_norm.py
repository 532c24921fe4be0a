"""The fused layer norm, ReLU and pooling kernel against torch's separate operators."""

import pytest
import torch
from torch.nn import functional as F

from cpc.nn.encoders.resnet import ResNetSettings
from cpc.nn.kernels.layer_norm import PooledLayerNormReLU


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_output_and_gradients_match_torch(dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 3, 70), (70,), (70,), (5, 70)
    x, weight, bias, grad = (torch.randn(shape, generator=generator) for shape in shapes)
    inputs = [tensor.requires_grad_() for tensor in ((x + 3).to(dtype), weight, bias)]
    actual = PooledLayerNormReLU.apply(*inputs, 1e-5)
    expected = F.layer_norm(inputs[0].float(), (70,), weight, bias).relu().mean(1).to(dtype)
    results = [(y, *torch.autograd.grad(y, inputs, grad.to(dtype))) for y in (actual, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    inputs[0].detach()[1, 2, 3] = torch.nan
    is_nan = PooledLayerNormReLU.apply(*inputs, 1e-5).isnan().all(1)
    assert is_nan.tolist() == [False, True, False, False, False]


def test_resnet_training_pass_matches_its_feature_map(monkeypatch):
    monkeypatch.setattr("cpc.nn.encoders.resnet._MIN_FUSED_ELEMENTS", 0)
    encoder = ResNetSettings().build(3)
    patches = torch.randn(2, 3, 12, 12)
    latents = encoder(patches)
    assert "PooledLayerNormReLU" in latents.grad_fn.name()
    torch.testing.assert_close(latents, encoder.feature_map(patches).mean((2, 3)))
