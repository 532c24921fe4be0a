"""Tests of the CPU kernels and their manual backward passes against torch's modules."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cpc.nn.base import Span
from cpc.nn.contexts.dilated import DilatedContext
from cpc.nn.contexts.rnn import GRU
from cpc.nn.encoders.conv import ConvLayer, PaddedConvEncoder
from cpc.nn.kernels.linear import batched_linear, build_packed_linear, convolve_sequence, matmul
from cpc.nn.kernels.small_matmul import SUPPORTED_DTYPES


def assert_same_values_and_gradients(actual, expected, inputs, tolerance):
    grad_output = torch.randn_like(expected)
    results = (
        (y.to(expected.dtype), *torch.autograd.grad((y * grad_output).sum(), inputs))
        for y in (actual, expected)
    )
    for result, reference in zip(*results, strict=True):
        assert (result - reference).norm() <= tolerance * reference.norm()


def convolve_reference(x, weight, bias, stride):
    return F.conv1d(x.mT, weight.mT, bias, stride).mT


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (4, 2), (10, 5), (5, 3), (4, 4)])
@pytest.mark.parametrize("length", [10, 41])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_convolve_sequence_matches_conv1d(kernel, stride, length, bfloat16, tolerance):
    inputs = [torch.randn(s, requires_grad=True) for s in [(3, length, 6), (7, kernel, 6), 7]]
    with torch.autocast("cpu", enabled=bfloat16):
        actual = convolve_sequence(*inputs, stride)
    assert_same_values_and_gradients(actual, convolve_reference(*inputs, stride), inputs, tolerance)


@pytest.mark.parametrize("level", [1e-4, 0.1, 10])
def test_fused_norm_matches_layer_norm(level):
    layer = ConvLayer(1, 96, Span(10, 5))
    x = level * torch.randn(2, 200, 1)
    assert layer.fuses_norm
    for parameter in (layer.bias, *layer.norm.parameters()):
        nn.init.normal_(parameter, 0.5, 0.2)
    expected = layer.norm(convolve_reference(x, layer.weight, layer.bias, 5)).relu()
    assert_same_values_and_gradients(layer(x), expected, [*layer.parameters()], 1e-4)


@pytest.mark.parametrize("width", [8, 80])
def test_padded_encoder_matches_per_layer_padding(width):
    encoder = PaddedConvEncoder(1, width, [Span(10, 5), Span(8, 4), Span(4, 2)])
    for parameter in encoder.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    expected = x = torch.randn(2, 203, 1)
    for layer, padding in zip(encoder.layers, (3, 2, 1), strict=True):
        padded = F.pad(expected, (0, 0, padding, padding))
        expected = layer.norm(
            convolve_reference(padded, layer.weight, layer.bias, layer.span.hop)
        ).relu()
    x = F.pad(x, (0, 0, 33, 32))
    actual = encoder(x, x[..., 0] != 0)
    assert_same_values_and_gradients(actual, expected, [*encoder.parameters()], 1e-4)


@pytest.mark.parametrize(("batch", "frames", "layers"), [(1, 1, 1), (2, 9, 2), (8, 30, 1)])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_gru_matches_torch_gru(batch, frames, layers, bfloat16, tolerance):
    gru = GRU(5, 16, layers)
    x = torch.randn(batch, frames, 5, requires_grad=True)
    hidden = torch.randn(batch, layers, 16, requires_grad=True)
    with torch.autocast("cpu", enabled=bfloat16):
        contexts, (last,) = gru(x, (hidden,))
    torch_contexts, torch_last = gru.rnn(x, hidden.transpose(0, 1))
    actual = torch.cat([contexts, last], 1)
    expected = torch.cat([torch_contexts, torch_last.swapaxes(0, 1)], 1)
    assert_same_values_and_gradients(actual, expected, [x, hidden, *gru.parameters()], tolerance)


@pytest.mark.parametrize(("batch", "width"), [(1, 64), (5, 128), (13, 64)])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_compiled_gru_matches_torch_gru(batch, width, bfloat16, tolerance, monkeypatch):
    if bfloat16 and torch.bfloat16 not in SUPPORTED_DTYPES:
        pytest.skip("the CPU has no bfloat16 dot product")
    monkeypatch.setattr("cpc.nn.contexts.rnn._GRULayerFunction", None)
    gru = GRU(5, width, 2)
    x = (10 * torch.randn(batch, 130, 5)).requires_grad_()
    hidden = torch.randn(batch, 2, width, requires_grad=True)
    with torch.autocast("cpu", enabled=bfloat16):
        actual, _ = gru(x, (hidden,))
    expected, _ = gru.rnn(x, hidden.transpose(0, 1))
    assert_same_values_and_gradients(actual, expected, [x, hidden, *gru.parameters()], tolerance)


def test_compiled_gru_matches_torch_gru_in_inference(monkeypatch):
    monkeypatch.setattr("cpc.nn.contexts.rnn._GRULayerFunction", None)
    gru = GRU(5, 64, 1).eval()
    x = torch.randn(7, 300, 5)
    with torch.inference_mode():
        torch.testing.assert_close(gru(x, gru.initial_state(7))[0], gru.rnn(x)[0])


def test_packed_product_uses_only_the_features_of_a_generic_target(tmp_path):
    script = """
import torch
from cpc.nn.kernels.small_matmul import *
for dtype in SUPPORTED_DTYPES:
    x, weight = torch.randn(7, 64, dtype=dtype), torch.randn(64, 128, dtype=dtype)
    output = torch.empty(7, 128)
    multiply_packed(view_as_array(x), pack_weight(weight), output.numpy())
    torch.testing.assert_close(output, x.float() @ weight.float(), atol=1e-4, rtol=0)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_compiled_gru_propagates_nan():
    gru = GRU(5, 64, 1)
    x = torch.randn(2, 70, 5)
    x[0, 30] = torch.nan
    is_nan = gru(x, gru.initial_state(2))[0].isnan().all(-1)
    assert is_nan.sum(1).tolist() == [40, 0]


def test_dilated_context_gradient_matches_autograd():
    context = DilatedContext(4, 6, 3)
    x = torch.randn(2, 20, 4, requires_grad=True)
    actual, expected = (context.train(on)(x, context.initial_state(2))[0] for on in (True, False))
    assert_same_values_and_gradients(actual, expected, [x, *context.parameters()], 1e-5)


@pytest.mark.parametrize("rows", [3, 50])
def test_matmul_accepts_transposed_operands(rows):
    a, b = torch.randn(20, rows).T, torch.randn(9, 20).T
    torch.testing.assert_close(matmul(a, b), a @ b)


def test_matmul_copies_slices_before_calling_onednn(monkeypatch):
    def multiply_checked(x, weight):
        assert weight.is_contiguous() or weight.T.is_contiguous()
        return x @ weight.T

    monkeypatch.setattr("cpc.nn.kernels.linear._onednn_linear", multiply_checked)
    a, b = torch.randn(20, 51)[:, 1:].T, torch.randn(20, 9)
    torch.testing.assert_close(matmul(a, b), a @ b)


def test_batched_linear_matches_bmm_for_large_inputs():
    x, w = inputs = [torch.randn(2, rows, 128, requires_grad=True) for rows in (1024, 5)]
    assert_same_values_and_gradients(batched_linear(x, w), x @ w.mT, inputs, 1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_private_onednn_operators_exist():
    """torch does not guarantee these operators, so a new release may remove or change them."""
    x, weight = torch.randn(8, 5), torch.randn(7, 5)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    actual = torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")
    torch.testing.assert_close(actual, x @ weight.T)
    torch.testing.assert_close(build_packed_linear(weight, len(x))(x), x @ weight.T)
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)


def test_private_aten_operators_exist():
    x = torch.randn(5)
    grad = torch.randn(5)
    torch.testing.assert_close(torch.ops.aten.tanh_backward(grad, x), grad * (1 - x * x))
    torch.testing.assert_close(torch.ops.aten.sigmoid_backward(grad, x), grad * x * (1 - x))
    expected = x.lerp(grad, 0.25)
    torch._foreach_lerp_([x], [grad], 0.25)
    torch.testing.assert_close(x, expected)
