"""Encoders for sequences: a stack of strided convolutions, or a single linear layer."""

from collections import deque
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate, islice
from typing import Annotated, Self, cast

import torch
from einops import rearrange
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.nn.base import EncoderSettings, LayerShape, Local, Span
from cpc.nn.frontends import PointwiseLayer
from cpc.nn.kernels.linear import Linear, convolve_sequence, disable_autocast, linear
from cpc.utils.settings import ONE_OR_MORE


class LinearEncoderSettings(EncoderSettings):
    """One linear map of each frame, which preserves all of a low-dimensional input."""

    width: PositiveInt = 64
    """Dimension of each latent."""

    def build(self, channels: int) -> Local:
        return PointwiseLayer(Linear(channels, self.width), self.width)


class ConvEncoderSettings(EncoderSettings):
    """Strided convolutions, each followed by layer normalization and ReLU."""

    width: PositiveInt = 256
    """Output channels of every layer."""
    kernels: Annotated[tuple[PositiveInt, ...], ONE_OR_MORE] = Field((10, 8, 4, 4, 4), min_length=1)
    """Kernel size of each layer."""
    strides: Annotated[tuple[PositiveInt, ...], ONE_OR_MORE] = (5, 4, 2, 2, 2)
    """Stride of each layer."""
    zero_padding: bool = False
    """Zero-pad the input of every layer, as CPC_audio does, instead of only the first layer's."""

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        if len(self.kernels) != len(self.strides):
            raise ValueError(
                f"{len(self.kernels)} kernels need as many strides, not {self.strides}"
            )
        if any(stride > kernel for kernel, stride in zip(self.kernels, self.strides, strict=True)):
            raise ValueError(f"strides {self.strides} must not exceed kernels {self.kernels}")
        return self

    def build(self, channels: int) -> Local:
        spans = list(map(Span, self.kernels, self.strides, strict=True))
        return (PaddedConvEncoder if self.zero_padding else ConvEncoder)(
            channels, self.width, spans
        )


class ConvEncoder(Local):
    """A stack of unpadded `ConvLayer`s, one for each of `spans`."""

    def __init__(self, channels: int, width: int, spans: list[Span]) -> None:
        super().__init__()
        self.span, self.width = reduce(Span.compose_with, spans), width
        layers = [ConvLayer(width if i else channels, width, span) for i, span in enumerate(spans)]
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        """Encode `x`. `valid_mask`, `(batch, time)`, is False beyond the ends of a recording."""
        return deque(self._iter_outputs(x, valid_mask), maxlen=1)[0]

    def list_layers(self) -> list[LayerShape]:
        spans = (layer.span for layer in cast(list[ConvLayer], self.layers))
        return [LayerShape(self.width, span) for span in accumulate(spans, Span.compose_with)]

    def forward_layers(self, count: int, *inputs: Tensor) -> list[Tensor]:
        return list(islice(self._iter_outputs(*inputs), count))

    def _iter_outputs(self, x: Tensor, valid_mask: Tensor | None = None) -> Iterator[Tensor]:
        *hidden_layers, last_layer = cast(list[ConvLayer], self.layers)
        for layer in hidden_layers:
            if valid_mask is not None:
                padding = (layer.span.size - layer.span.hop + 1) // 2
                windows = valid_mask.unfold(1, layer.span.size, layer.span.hop)
                valid_mask = windows[..., padding] & windows[..., layer.span.size - 1 - padding]
            x = layer(x, None if valid_mask is None else valid_mask[..., None])
            yield x
        yield last_layer(x)


class PaddedConvEncoder(ConvEncoder):
    """An encoder that is equivalent to zero-padding every layer, however its input is chunked.

    The layers are still unpadded. The frames that padded layers would not produce are set to zero.
    """

    reads_valid_mask = True


class ConvLayer(nn.Module):
    """An unpadded convolution followed by per-frame layer normalization and ReLU."""

    def __init__(self, channels: int, width: int, span: Span) -> None:
        super().__init__()
        self.span = span
        bound = (channels * span.size) ** -0.5
        self.weight = nn.Parameter(torch.empty(width, span.size, channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width)
        self.fuses_norm = 8 * channels * span.size <= width

    def forward(self, x: Tensor, output_mask: Tensor | None = None) -> Tensor:
        """Return the output, set to zero where `output_mask`, `(batch, frames, 1)`, is False."""
        if self.fuses_norm:
            return self._convolve_with_fused_norm(x, output_mask).relu_()
        y: Tensor = self.norm(convolve_sequence(x, self.weight, self.bias, self.span.hop))
        if output_mask is not None:
            # ReLU has no gradient where its output is zero, so autograd need not record the mask.
            y.detach().mul_(output_mask)
        return y.relu_()

    def _convolve_with_fused_norm(self, x: Tensor, output_mask: Tensor | None) -> Tensor:
        """Compute the convolution and layer norm by rescaling the few inputs of each frame.

        With the weight `W` centered over the output channels, the variance of an output frame is
        the quadratic form `p' (W'W / width) p` of its input patch `p`. This leaves one pass over
        the output, which for the first layer on a waveform is the largest tensor in the model.
        """
        patches = rearrange(x.unfold(1, self.span.size, self.span.hop), "b t c k -> b t (k c)")
        patches = F.pad(patches, (0, 1), value=1.0)
        weight = torch.cat([self.weight.flatten(1), self.bias[:, None]], dim=1)
        weight = weight - weight.mean(0)
        with disable_autocast(x):
            covariance = weight.T @ weight / len(weight)
            variance = (linear(patches, covariance) * patches).sum(-1, keepdim=True)
        patches = patches * (variance.clamp_min(0) + self.norm.eps).rsqrt()
        weight = torch.cat([weight * self.norm.weight[:, None], self.norm.bias[:, None]], dim=1)
        patches = F.pad(patches, (0, 1), value=1.0)
        return linear(patches if output_mask is None else patches * output_mask, weight)
