"""Recurrent context networks: the GRU, with its CPU forward and backward pass, and the LSTM."""

from itertools import pairwise
from typing import Annotated, Any

import torch
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cpc.nn.base import Context, ContextSettings, State
from cpc.nn.kernels.linear import Linear, build_packed_linear, disable_autocast, linear, matmul
from cpc.utils.settings import ONE_OR_MORE
lazy from cpc.nn.kernels.batched_gru import CompiledGRULayerFunction
lazy from cpc.nn.kernels.gru import CompiledGRU
lazy from cpc.nn.kernels.small_matmul import SUPPORTED_DTYPES

_MIN_COMPILED_TRAINING_FRAMES = 128
_MIN_COMPILED_INFERENCE_FRAMES = 2048
"""Loading the compiled recurrence takes half a second, which smaller batches rarely amortize."""
_MAX_SERIAL_STEP_SIZE = 1 << 20
"""The `batch * width ** 2` up to which one core in compiled code beats several in torch."""


class GRUSettings(ContextSettings):
    """A gated recurrent unit."""

    width: PositiveInt = 256
    """Size of the hidden state."""
    layers: PositiveInt = 1
    """Number of stacked recurrent layers."""
    with_latents: bool = False
    """Concatenate each latent to the hidden state, which tends to lose recent detail."""
    mlp: Annotated[tuple[PositiveInt, ...], ONE_OR_MORE] = Field((), exclude_if=lambda mlp: not mlp)
    """Layer widths of an MLP that is applied last. The final one is the width of the features."""

    def build(self, channels: int) -> Context:
        rnn = self.build_rnn(channels)
        context = LatentConcatContext(rnn, channels) if self.with_latents else rnn
        return MLPContext.from_widths(context, self.mlp) if self.mlp else context

    def build_rnn(self, channels: int) -> Context:
        """Create the recurrent layers alone."""
        return GRU(channels, self.width, self.layers)


class LSTMSettings(GRUSettings):
    """A long short-term memory network."""

    def build_rnn(self, channels: int) -> Context:
        return LSTM(channels, self.width, self.layers)


class LatentConcatContext(Context):
    """Concatenates the output of the context network `inner` and its input."""

    def __init__(self, inner: Context, channels: int) -> None:
        super().__init__()
        self.width = inner.width + channels
        self.inner = inner
        self.channels = channels

    def initial_state(self, batch: int) -> State:
        return self.inner.initial_state(batch)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        contexts, state = self.inner(latents, state)
        return torch.cat([contexts, latents.to(contexts.dtype)], dim=-1), state

    def for_few(self) -> Context:
        return LatentConcatContext(self.inner.for_few(), self.channels)


class MLPContext(Context):
    """Applies `mlp` to each output frame of the context network `inner`."""

    def __init__(self, inner: Context, mlp: nn.Module, width: int) -> None:
        super().__init__()
        self.inner = inner
        self.mlp = mlp
        self.width = width

    @classmethod
    def from_widths(cls, inner: Context, widths: tuple[int, ...]) -> MLPContext:
        """Add a linear layer of each width, with layer norm and ReLU between them."""
        mlp = nn.Sequential(Linear(inner.width, widths[0]))
        for in_width, out_width in pairwise(widths):
            mlp.extend([nn.LayerNorm(in_width), nn.ReLU(), Linear(in_width, out_width)])
        return cls(inner, mlp, widths[-1])

    def initial_state(self, batch: int) -> State:
        return self.inner.initial_state(batch)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        contexts, state = self.inner(latents, state)
        return self.mlp(contexts), state

    def for_few(self) -> Context:
        return MLPContext(self.inner.for_few(), self.mlp, self.width)


class GRU(Context):
    """A GRU whose state is the hidden state, `(batch, layers, width)`."""

    def __init__(self, channels: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.width = width
        self.rnn = nn.GRU(channels, width, layer_count, batch_first=True)

    def initial_state(self, batch: int) -> State:
        return (_create_zero_state(self.rnn, batch),)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        (hidden,) = state
        if not latents.is_cpu:
            # Even bfloat16 autocast runs cuDNN in float16, in which small gradients underflow.
            with disable_autocast(latents):
                contexts, hidden = self.rnn(latents.to(hidden.dtype), _swap_leading_axes(hidden))
            return contexts, (_swap_leading_axes(hidden),)
        x = latents
        final_states = []
        for parameters, initial in zip(self.rnn.all_weights, hidden.unbind(1), strict=True):
            input_weight, hidden_weight, input_bias, hidden_bias = parameters
            x = linear(x, input_weight, input_bias)
            operands = (tensor.to(x.dtype) for tensor in (initial, hidden_weight, hidden_bias))
            function = (
                CompiledGRULayerFunction if self._is_compiled_faster(x) else _GRULayerFunction
            )
            x = function.apply(x, *operands)
            final_states.append(x[:, -1])
        return x, (torch.stack(final_states, dim=1),)

    def for_few(self) -> Context:
        return CompiledGRU(self, self.rnn.all_weights) if next(self.parameters()).is_cpu else self

    def _is_compiled_faster(self, projected: Tensor) -> bool:
        """Return whether `CompiledGRULayerFunction` supports this batch, and is faster."""
        batch_size, frame_count, _ = projected.shape
        is_training = self.training and projected.requires_grad
        min_frames = (
            _MIN_COMPILED_TRAINING_FRAMES if is_training else _MIN_COMPILED_INFERENCE_FRAMES
        )
        return (
            not torch.compiler.is_compiling()
            and self.width % 64 == 0
            and batch_size * frame_count >= min_frames
            and (
                torch.get_num_threads() == 1 or batch_size * self.width**2 <= _MAX_SERIAL_STEP_SIZE
            )
            and projected.dtype in SUPPORTED_DTYPES
        )


class LSTM(Context):
    """An LSTM whose state is the hidden state and the cell state, each `(batch, layers, width)`."""

    def __init__(self, channels: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.width = width
        self.rnn = nn.LSTM(channels, width, layer_count, batch_first=True)

    def initial_state(self, batch: int) -> State:
        return _create_zero_state(self.rnn, batch), _create_zero_state(self.rnn, batch)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        # The cell state accumulates over the whole sequence, which bfloat16 is too coarse for.
        dtype = next(self.parameters()).dtype
        with disable_autocast(latents):
            contexts, state = self.rnn(latents.to(dtype), tuple(map(_swap_leading_axes, state)))
        return contexts, tuple(map(_swap_leading_axes, state))


def _create_zero_state(rnn: nn.RNNBase, batch_size: int) -> Tensor:
    return next(rnn.parameters()).new_zeros(batch_size, rnn.num_layers, rnn.hidden_size)


def _swap_leading_axes(state: Tensor) -> Tensor:
    """Convert between `(batch, layers, width)` and torch's `(layers, batch, width)`."""
    return rearrange(state, "a b width -> b a width").contiguous()


class _GRULayerFunction(torch.autograd.Function):
    """The recurrence of one GRU layer on the CPU, with a manual backward pass.

    torch has a fused CPU kernel for the LSTM but none for the GRU. Everything that does not depend
    on the previous step is computed for the whole sequence at once, which leaves six small
    operations per step in the forward pass and four in the backward pass.

    The input `projected` is `(batch, time, 3 * width)`, with the gates in torch's order: reset,
    update, new. The output is the hidden states, `(batch, time, width)`.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        batch_size, width = hidden.shape
        projected = rearrange(projected, "b t gates -> t b gates")
        # After the loop, `gates` holds the reset gate, the update gate and `W_hn h + b_hn`.
        gates = projected.new_empty(projected.shape)
        torch.add(projected[..., : 2 * width], bias[: 2 * width], out=gates[..., : 2 * width])
        gates[..., 2 * width :] = bias[2 * width :]
        new = projected[..., 2 * width :].clone(memory_format=torch.contiguous_format)
        states = hidden.new_empty(len(projected) + 1, batch_size, width)
        states[0] = hidden

        hidden = states[0]
        project_hidden = build_packed_linear(weight, batch_size)
        tensors = (gates, gates[..., : 2 * width], *gates.chunk(3, -1), new, states[1:])
        with torch.inference_mode():
            for row, sigmoids, reset, update, term, candidate, output in zip(*tensors, strict=True):
                row.add_(project_hidden(hidden))
                sigmoids.sigmoid_()
                candidate.addcmul_(reset, term).tanh_()
                hidden = torch.lerp(candidate, hidden, update, out=output)
        ctx.save_for_backward(gates, new, states, weight)
        return rearrange(states[1:], "t b c -> b t c").contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        gates, new, states, weight = ctx.saved_tensors
        reset, update, term = gates.chunk(3, -1)
        previous = states[:-1]

        # A slope is the derivative of a step's hidden state by a gate's pre-activation.
        new_slope = torch.ops.aten.tanh_backward(1 - update, new)
        reset_slope = torch.ops.aten.sigmoid_backward(new_slope * term, reset)
        update_slope = torch.ops.aten.sigmoid_backward(previous - new, update)
        slopes = torch.stack([reset_slope, update_slope, new_slope * reset], dim=2)
        grad_states = grad.new_zeros(states.shape)
        grad_states[1:] = rearrange(grad, "b t c -> t b c")
        grad_gates = slopes.flatten(2)  # A view, which the loop converts to gradients in place.

        backproject = build_packed_linear(weight.T, len(grad))
        tensors = (slopes, grad_gates, update, grad_states[1:, :, None], grad_states[1:])
        with torch.inference_mode():
            steps = list(zip(*tensors, grad_states[:-1], strict=True))
            for slope, row, step_update, grad_per_gate, grad_state, grad_previous in steps[::-1]:
                slope.mul_(grad_per_gate)
                grad_previous.addcmul_(grad_state, step_update).add_(backproject(row))

        grad_weight = matmul(grad_gates.flatten(0, 1).T, previous.flatten(0, 1))
        grad_bias = grad_gates.sum((0, 1))
        torch.mul(new_slope, grad_states[1:], out=slopes[:, :, 2])
        return grad_gates.transpose(0, 1), grad_states[0], grad_weight, grad_bias
