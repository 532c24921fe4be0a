"""An encoder that convolves a spectrogram over both time and frequency."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.kit import ONE_OR_MORE, CPCError, EncoderSettings, LayerShape, Linear, Local, Span

_CONTRAST_GAIN = 8
"""The first layer's gain for the deviations within a patch, relative to that for its mean."""


class Conv2dEncoderSettings(EncoderSettings):
    """2-D convolutions over time and frequency, then a dense layer over all frequencies."""

    channels: Annotated[tuple[PositiveInt, ...], ONE_OR_MORE] = Field(
        (32, 64, 128, 128), min_length=2
    )
    """Channels of each convolution. Each halves the bands; all but the last halve the frames."""
    width: PositiveInt = 256
    """Outputs of the dense layer. A latent holds these, and then the last convolution's."""

    def build(self, channels: int) -> Local:
        if channels < 2:
            raise CPCError(
                f"`encoder.name='conv2d'` needs a front end with 2 or more bands, not {channels}"
            )
        return Conv2dEncoder(channels, self)


class Conv2dEncoder(Local):
    """Maps `(batch, time, bands)` to `(batch, frames, width)`. Only the bands are padded."""

    def __init__(self, band_count: int, settings: Conv2dEncoderSettings) -> None:
        super().__init__()
        channels = settings.channels
        layers: list[Conv2dLayer] = [ContrastLayer(channels[0])]
        for index in range(1, len(channels)):
            span = Span(3, 2 if index < len(channels) - 1 else 1)
            layers.append(Conv2dLayer(channels[index - 1], channels[index], span))
        self.layers = nn.ModuleList(layers)
        self.span = Span()
        self.shapes: list[LayerShape] = []
        for layer, channel_count in zip(layers, channels, strict=True):
            self.span = self.span.compose_with(layer.span)
            band_count = Span(layer.span.size, 2).count_outputs(band_count + 2)
            self.shapes.append(LayerShape(band_count * channel_count, self.span))
        self.dense = Linear(self.shapes[-1].width, settings.width)
        self.width = settings.width + self.shapes[-1].width

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_layers(len(self.layers) + 1, x)[-1]

    def list_layers(self) -> list[LayerShape]:
        return [*self.shapes, LayerShape(self.width, self.span)]

    def forward_layers(self, count: int, *inputs: Tensor) -> list[Tensor]:
        return list(islice(self._iter_outputs(*inputs), count))

    def _iter_outputs(self, x: Tensor) -> Iterator[Tensor]:
        x = x[..., None]
        for layer in self.layers:
            x = layer(x)
            yield x.flatten(2)
        x = x.flatten(2)
        yield torch.cat([cast(Tensor, self.dense(x)).relu(), x], dim=-1)


class Conv2dLayer(nn.Module):
    """A convolution and ReLU on `(batch, time, bands, channels)`, with a stride of two bands."""

    def __init__(self, input_channels: int, output_channels: int, span: Span) -> None:
        super().__init__()
        self.span = span
        weight = torch.empty(output_channels, span.size, span.size, input_channels)
        self.weight = nn.Parameter(nn.init.kaiming_normal_(weight))
        self.bias = nn.Parameter(torch.zeros(output_channels))

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(x, self.weight, band_padding=1)

    def _convolve(self, x: Tensor, weight: Tensor, band_padding: int) -> Tensor:
        x, weight = (tensor.permute(0, 3, 1, 2) for tensor in (x, weight))
        y = F.conv2d(x, weight, self.bias, (self.span.hop, 2), (0, band_padding))
        return y.relu_().permute(0, 2, 3, 1)


class ContrastLayer(Conv2dLayer):
    """The first layer, whose kernels are parameterized to amplify local contrast.

    Log-mels vary far more in level than within a patch, so plain kernels learn texture slowly.
    """

    def __init__(self, output_channels: int) -> None:
        super().__init__(1, output_channels, Span(4, 2))
        self.weight.detach().mul_(2 / _CONTRAST_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        mean = self.weight.mean((1, 2), keepdim=True)
        # Zero padding would add an edge whose contrast depends on the level.
        padded = torch.cat([x[:, :, :1], x, x[:, :, -1:]], dim=2)
        return self._convolve(padded, mean + _CONTRAST_GAIN * (self.weight - mean), band_padding=0)
