"""Layer normalization, ReLU and mean pooling as one JIT-compiled CPU kernel.

As separate operators, they pass over a wide feature map eight times in a training step, which
takes longer than the convolution that produces it. Fused, they pass over it three times.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from cpc.nn.kernels.elements import to_element, to_float32, view_as_array
from cpc.nn.kernels.jit import jit_compile

type _Array = NDArray[Any]
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
"""These allow the sums to be vectorized, and still propagate NaN."""


class PooledLayerNormReLU(torch.autograd.Function):
    """Computes `layer_norm(x).relu().mean(1)` for a float32 or bfloat16 `(groups, rows, width)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        output = x.new_empty(len(x), x.shape[2])
        statistics = x.new_empty(*x.shape[:2], 2, dtype=torch.float32)
        parameters = view_as_array(weight), view_as_array(bias)
        results = view_as_array(statistics), view_as_array(output)
        _compute_output(view_as_array(x), *parameters, *results, epsilon)
        ctx.save_for_backward(x, weight, bias, statistics)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, _ = saved = ctx.saved_tensors
        gradients = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(bias)
        _compute_gradients(*map(view_as_array, (*saved, grad.contiguous(), *gradients)))
        return *gradients, None


@jit_compile(**_OPTIONS)
def _compute_output(
    x: _Array, weight: _Array, bias: _Array, statistics: _Array, output: _Array, epsilon: float
) -> None:
    """Write `output`, and each row's mean and inverse standard deviation to `statistics`."""
    group_count, row_count, width = x.shape
    zero = np.float32(0)
    pooled = np.zeros(width, np.float32)
    for group in range(group_count):
        for row in range(row_count):
            mean = variance = zero
            for i in range(width):
                mean += to_float32(x[group, row, i])
            mean /= np.float32(width)
            for i in range(width):
                centered = to_float32(x[group, row, i]) - mean
                variance += centered * centered
            scale = np.float32(1) / np.sqrt(variance / np.float32(width) + np.float32(epsilon))
            statistics[group, row, 0] = mean
            statistics[group, row, 1] = scale
            for i in range(width):
                value = (to_float32(x[group, row, i]) - mean) * scale * weight[i] + bias[i]
                pooled[i] += zero if value <= zero else value
        for i in range(width):
            output[group, i] = to_element(pooled[i] * np.float32(1 / row_count), output)
            pooled[i] = zero


@jit_compile(**_OPTIONS)
def _compute_gradients(
    x: _Array,
    weight: _Array,
    bias: _Array,
    statistics: _Array,
    grad: _Array,
    grad_x: _Array,
    grad_weight: _Array,
    grad_bias: _Array,
) -> None:
    """Write `grad_x`, and add to `grad_weight` and `grad_bias`."""
    group_count, row_count, width = x.shape
    zero = np.float32(0)
    row_grad = np.empty(width, np.float32)
    for group in range(group_count):
        for i in range(width):
            row_grad[i] = to_float32(grad[group, i]) * np.float32(1 / row_count)
        for row in range(row_count):
            mean = statistics[group, row, 0]
            scale = statistics[group, row, 1]
            output = grad_x[group, row]
            offset = slope = zero
            # Multiplying by the mask, as opposed to branching on it, lets the loops be vectorized.
            for i in range(width):
                value = (to_float32(x[group, row, i]) - mean) * scale
                term = row_grad[i] * np.float32(value * weight[i] + bias[i] > zero)
                offset += term * weight[i]
                slope += term * weight[i] * value
                grad_weight[i] += term * value
                grad_bias[i] += term
            offset /= np.float32(width)
            slope /= np.float32(width)
            for i in range(width):
                value = (to_float32(x[group, row, i]) - mean) * scale
                term = row_grad[i] * np.float32(value * weight[i] + bias[i] > zero)
                output[i] = to_element(scale * (term * weight[i] - offset - slope * value), output)
