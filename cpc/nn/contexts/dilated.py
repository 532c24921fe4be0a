"""A context network of dilated causal convolutions (a temporal convolutional network)."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cpc.nn.base import Context, ContextSettings, State
from cpc.nn.kernels.linear import Linear

_KERNEL_SIZE = 3


class DilatedSettings(ContextSettings):
    """Dilated causal convolutions whose features are the activations of every layer."""

    width: PositiveInt = 64
    """Channels of each layer. The features concatenate the latents and every layer's output."""
    layers: int = Field(6, ge=1, le=16)
    """Number of layers. Each doubles the dilation, to cover 2 ** (layers + 1) - 2 past frames."""

    def build(self, channels: int) -> Context:
        return DilatedContext(channels, self.width, self.layers)


class DilatedContext(Context):
    """Dilated convolutions without normalization, which preserve the input's offset and amplitude.

    The state holds the most recent inputs of each layer.
    """

    def __init__(self, channels: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.width = channels + layer_count * width
        self.channels = channels
        self.dilations = [2**index for index in range(layer_count)]
        fan_in = _KERNEL_SIZE * channels
        self.filters = nn.ModuleList(Linear(fan_in, width) for _ in range(layer_count))
        self.mixers = nn.ModuleList(Linear(width, channels) for _ in range(layer_count - 1))
        for name, parameter in self.filters.named_parameters():
            # The weights preserve the input's variance, and the biases vary the ReLU thresholds.
            nn.init.normal_(parameter, std=0.3 if "bias" in name else fan_in**-0.5)

    def initial_state(self, batch: int) -> State:
        zeros = next(self.parameters()).new_zeros
        return tuple(zeros(batch, (_KERNEL_SIZE - 1) * d, self.channels) for d in self.dilations)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        frame_count = latents.shape[1]
        x = latents
        activations = [latents]
        next_state = []
        is_eager_training = self.training and not torch.compiler.is_compiling()
        join_taps = _JoinTapsFunction.apply if is_eager_training else _join_taps
        for index, (dilation, past) in enumerate(zip(self.dilations, state, strict=True)):
            if index:
                x = x + self.mixers[index - 1](activations[-1].relu())
            history = torch.cat([past.to(x.dtype), x], dim=1)
            activations.append(self.filters[index](join_taps(history, dilation)))
            next_state.append(history[:, frame_count:])
        return torch.cat(activations, dim=-1), tuple(next_state)


def _join_taps(history: Tensor, dilation: int) -> Tensor:
    """Return the inputs that each output frame reads, joined on the last axis."""
    frame_count = history.shape[1] - (_KERNEL_SIZE - 1) * dilation
    starts = range(0, _KERNEL_SIZE * dilation, dilation)
    return torch.cat([history[:, start : start + frame_count] for start in starts], dim=-1)


class _JoinTapsFunction(torch.autograd.Function):
    """`_join_taps` with one gradient buffer, where autograd would allocate one for each tap."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, dilation: int) -> Tensor:
        ctx.shape = history.shape
        ctx.dilation = dilation
        return _join_taps(history, dilation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_history = grad.new_zeros(ctx.shape)
        for tap, grad_tap in enumerate(grad.chunk(_KERNEL_SIZE, -1)):
            grad_history.narrow(1, tap * ctx.dilation, grad.shape[1]).add_(grad_tap)
        return grad_history, None
