"""The recurrence of a GRU layer and its gradient, each as one JIT-compiled loop on one core.

A loop of torch operations spends half of its time in dispatch, during which it holds the GIL.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from cpc.nn.kernels.elements import to_element, to_float32, view_as_array
from cpc.nn.kernels.gru import ONE, approximate_sigmoid, approximate_tanh
from cpc.nn.kernels.jit import jit_compile
from cpc.nn.kernels.linear import matmul
from cpc.nn.kernels.small_matmul import multiply_packed, pack_weight

type _Array = NDArray[Any]
_compile_loop = jit_compile(fastmath={"contract"}, error_model="numpy", _nrt=False)


class CompiledGRULayerFunction(torch.autograd.Function):
    """Maps `projected`, `(batch, time, 3 * width)`, to the hidden states, `(batch, time, width)`.

    The gates are in torch's order: reset, update, new. `width` must be a multiple of 64.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        needs_grad = any(ctx.needs_input_grad) and not torch.is_inference_mode_enabled()
        batch_size, frame_count, _ = projected.shape
        width = hidden.shape[1]
        states = projected.new_empty(batch_size, frame_count + 1, width)
        states[:, 0] = hidden
        saved_count = frame_count if needs_grad else 1
        gates = projected.new_empty(batch_size, saved_count, 4, width)
        tensors = (
            projected.contiguous().unflatten(2, (3, width)),
            bias.float().view(3, width),
            states,
            gates,
            torch.empty(batch_size, 3 * width, dtype=torch.float32),
        )
        _scan_forward(pack_weight(weight.T), *map(view_as_array, tensors))
        ctx.save_for_backward(states, gates, weight)
        return states[:, 1:].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        states, gates, weight = ctx.saved_tensors
        batch_size, frame_count, width = grad.shape
        grad_projected, grad_gates = grad.new_empty(2, batch_size, frame_count, 3 * width)
        grad_hidden = torch.zeros(2, batch_size, width, dtype=torch.float32)
        by_gate = grad_projected.unflatten(2, (3, width))
        tensors = grad.contiguous(), states, gates, by_gate, grad_gates, *grad_hidden
        _scan_backward(pack_weight(weight), *map(view_as_array, tensors))
        grad_weight = matmul(grad_gates.flatten(0, 1).T, states[:, :-1].flatten(0, 1))
        return grad_projected, grad_hidden.sum(0), grad_weight, grad_gates.sum((0, 1))


@_compile_loop
def _scan_forward(
    packed: _Array, projected: _Array, bias: _Array, states: _Array, gates: _Array, products: _Array
) -> None:
    """Fill `states[:, 1:]`, and `gates` with the three gates and the term `W_hn h + b_hn`.

    In inference, `gates` has a single frame, which every step overwrites.
    """
    batch_size, frame_count, _, width = projected.shape
    for step in range(frame_count):
        multiply_packed(states[:, step], packed, products)
        for row in range(batch_size):
            x = projected[row, step]
            saved = gates[row, step % gates.shape[1]]
            h = products[row]
            for gate in range(2):
                sums = h[gate * width :]
                for unit in range(width):
                    total = sums[unit] + bias[gate, unit] + to_float32(x[gate, unit])
                    sums[unit] = approximate_sigmoid(total)
                    saved[gate, unit] = to_element(sums[unit], saved)
            updates = h[width:]
            terms = h[2 * width :]
            for unit in range(width):
                term = terms[unit] + bias[2, unit]
                terms[unit] = approximate_tanh(to_float32(x[2, unit]) + h[unit] * term)
                saved[3, unit] = to_element(term, saved)
            previous = states[row, step]
            state = states[row, step + 1]
            for unit in range(width):
                new = terms[unit]
                saved[2, unit] = to_element(new, saved)
                state[unit] = to_element(
                    new + updates[unit] * (to_float32(previous[unit]) - new), state
                )


@_compile_loop
def _scan_backward(
    packed: _Array,
    grad: _Array,
    states: _Array,
    gates: _Array,
    grad_projected: _Array,
    grad_gates: _Array,
    grad_direct: _Array,
    grad_via_gates: _Array,
) -> None:
    """Fill the gradients of the gates' input terms and hidden terms.

    The last two arrays start at zero, and their sum ends as the gradient of the initial state.
    """
    batch_size, frame_count, _, width = gates.shape
    for step in range(frame_count - 1, -1, -1):
        for row in range(batch_size):
            saved = gates[row, step]
            total = grad_direct[row]
            scratch = grad_via_gates[row]
            output = grad_projected[row, step]
            hidden_output = grad_gates[row, step]
            for unit in range(width):
                total[unit] += scratch[unit] + to_float32(grad[row, step, unit])
            for unit in range(width):
                update = to_float32(saved[1, unit])
                new = to_float32(saved[2, unit])
                grad_new = total[unit] * (ONE - update)
                difference = to_float32(states[row, step, unit]) - new
                output[1, unit] = to_element(grad_new * update * difference, output)
                scratch[unit] = grad_new * (ONE - new * new)
                total[unit] *= update
            for unit in range(width):
                reset = to_float32(saved[0, unit])
                grad_term = scratch[unit] * reset
                output[0, unit] = to_element(
                    grad_term * to_float32(saved[3, unit]) * (ONE - reset), output
                )
                output[2, unit] = to_element(scratch[unit], output)
                hidden_output[2 * width + unit] = to_element(grad_term, output)
            for gate in range(2):
                for unit in range(width):
                    hidden_output[gate * width + unit] = output[gate, unit]
        multiply_packed(grad_gates[:, step], packed, grad_via_gates)
