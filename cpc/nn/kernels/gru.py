"""A JIT-compiled GRU for CPU inference on a stream or on a single long recording.

At such small batch sizes, torch's dispatch overhead exceeds the time to read the weights. This
kernel is one compiled loop that reads the parameters without copying them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpc.nn.base import Context, State
from cpc.nn.kernels.jit import jit_compile
from cpc.nn.kernels.linear import linear

type _Array = NDArray[np.float32]
_FASTMATH_FLAGS = {"reassoc", "contract"}
"""The LLVM flags that allow the sums to be vectorized."""
ONE = np.float32(1)
"""With a Python number as an operand, numba computes in float64."""
_MAX_LOGIT = np.float32(20)
_LOG2_E = np.float32(math.log2(math.e))
_EXP2_COEFFICIENTS = tuple(np.float32(math.log(2) ** k / math.factorial(k)) for k in range(7))


class CompiledGRU(Context):
    """An inference-only equivalent of `gru`. The constructor compiles the kernel.

    Args:
        gru: The module that supplies the width and the initial state.
        parameters: Each layer's float32 CPU parameters, as in `torch.nn.GRU.all_weights`.
    """

    def __init__(self, gru: Context, parameters: Sequence[Sequence[Tensor]]) -> None:
        super().__init__()
        self.width = gru.width
        self.gru = gru
        self.layers = [[parameter.detach() for parameter in layer] for layer in parameters]
        self(torch.zeros(1, 1, parameters[0][0].shape[1]), self.initial_state(1))

    def initial_state(self, batch: int) -> State:
        return self.gru.initial_state(batch)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        x = latents
        hidden = state[0].to(torch.float32, copy=True)
        for layer, (input_weight, weight, input_bias, bias) in enumerate(self.layers):
            projected = linear(x, input_weight, input_bias).float().contiguous()
            x = projected.new_empty(*x.shape[:2], self.width)
            _scan_layer(layer, *map(Tensor.numpy, (projected, hidden, weight, bias, x)))
        return x, (hidden,)


@jit_compile(fastmath=_FASTMATH_FLAGS)
def _compute_gates(x: _Array, weight: _Array, bias: _Array, output: _Array) -> None:
    """Write `weight @ x + bias` to `output`. A unit's three sums interleave to hide latency."""
    width = len(x)
    for r in range(width):
        u, n = r + width, r + 2 * width
        reset, update, new = bias[r], bias[u], bias[n]
        for column in range(width):
            reset += weight[r, column] * x[column]
            update += weight[u, column] * x[column]
            new += weight[n, column] * x[column]
        output[r], output[u], output[n] = reset, update, new


@jit_compile(inline="always")
def approximate_sigmoid(x: np.float32) -> np.float32:
    """Compute the sigmoid to 1e-7 with operations that vectorize, which libm's `exp` does not.

    `exp(-x)` is an integer power of two, which is assembled from its bits, times a Taylor series.
    """
    y = -min(max(x, -_MAX_LOGIT), _MAX_LOGIT) * _LOG2_E
    exponent = np.rint(y)
    r = y - exponent
    c = _EXP2_COEFFICIENTS
    series = c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * (c[4] + r * (c[5] + r * c[6])))))
    power = np.int32((np.int32(exponent) + 127) << 23).view(np.float32)
    sigmoid: np.float32 = ONE / (ONE + series * power)
    return sigmoid


@jit_compile(inline="always")
def approximate_tanh(x: np.float32) -> np.float32:
    """Compute tanh to 2e-7."""
    sigmoid = approximate_sigmoid(x + x)
    return sigmoid + sigmoid - ONE


@jit_compile(fastmath=_FASTMATH_FLAGS, error_model="numpy")
def _scan_layer(
    layer: int, projected: _Array, states: _Array, weight: _Array, bias: _Array, output: _Array
) -> None:
    """Write the hidden state of each frame to `output`, and update `states[:, layer]` in place."""
    width = output.shape[2]
    hidden_gates = np.empty_like(bias)
    for row in range(len(output)):
        hidden = states[row, layer]
        for step in range(output.shape[1]):
            _compute_gates(hidden, weight, bias, hidden_gates)
            x, h = projected[row, step].reshape(3, width), hidden_gates.reshape(3, width)
            for unit in range(width):
                reset = approximate_sigmoid(x[0, unit] + h[0, unit])
                update = approximate_sigmoid(x[1, unit] + h[1, unit])
                new = approximate_tanh(x[2, unit] + reset * h[2, unit])
                output[row, step, unit] = new + update * (hidden[unit] - new)
            hidden = output[row, step]
        states[row, layer] = hidden
