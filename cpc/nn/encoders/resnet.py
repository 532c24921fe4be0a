"""The patch encoder: a pre-activation ResNet with layer normalization and average pooling."""

from typing import Literal, NamedTuple, cast

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.nn.base import LayerShape, PatchEncoder, PatchEncoderSettings, Span
from cpc.nn.kernels.linear import linear
lazy from cpc.nn.kernels.layer_norm import PooledLayerNormReLU

_MIN_FUSED_ELEMENTS = 1 << 19
"""The size of a training feature map from which the fused kernel repays its time to load."""


class _Stage(NamedTuple):
    block_count: int
    width: int
    inner_width: int
    stride: int


_RESNET_18_STAGES = [(2, 64, 64, 1), (2, 128, 128, 2), (2, 256, 256, 2), (2, 512, 512, 2)]
_ARCHITECTURES = {
    "tiny": (32, (3, 1), [(1, 512, 96, 2)]),
    "small": (64, (3, 1), [(1, 128, 128, 1), (2, 512, 256, 2)]),
    "resnet-18": (64, (3, 3), _RESNET_18_STAGES),
    "resnet-50": (64, (1, 3, 1), [(3, 256, 64, 1), (4, 512, 128, 2), (6, 1024, 256, 2)]),
    "resnet-101": (64, (1, 3, 1), [(3, 256, 64, 1), (4, 512, 128, 2), (23, 1024, 256, 2)]),
    "resnet-161": (64, (1, 3, 1), [(3, 256, 64, 1), (4, 512, 128, 2), (46, 4096, 512, 2)]),
}
"""The stem width, a block's kernel sizes, and the `_Stage` fields. Checkpoints depend on these."""


class ResNetSettings(PatchEncoderSettings):
    """A pre-activation residual network with layer normalization."""

    size: Literal["tiny", "small", "resnet-18", "resnet-50", "resnet-101", "resnet-161"] = "tiny"
    """One of tiny, small, resnet-18, or the first three stages of resnet-50, -101 or -161."""
    stem: PositiveInt = 2
    """Stride of the first layer. Its kernel size is twice the stride."""

    def build(self, channels: int) -> PatchEncoder:
        width, kernels, stages = _ARCHITECTURES[self.size]
        layers = nn.Sequential(_ReplicateConv2d(channels, width, 2 * self.stem, self.stem))
        output_stride = self.stem
        for stage in map(_Stage._make, stages):
            for index in range(stage.block_count):
                layers.append(_ResidualBlock(width, stage, kernels, 1 if index else stage.stride))
                width = stage.width
            output_stride *= stage.stride
        return ResNet(layers.append(_LayerNormReLU(width)), self.span, width, output_stride)


class ResNet(PatchEncoder):
    """The network that `ResNetSettings.build` assembles."""

    def __init__(self, layers: nn.Sequential, span: Span, width: int, output_stride: int) -> None:
        super().__init__()
        self.span, self.width = span, width
        self.layers = layers
        self.shrink = output_stride

    def feature_map(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.layers(x))

    def forward(self, patches: Tensor) -> Tensor:
        *layers, final_norm = self.layers
        x = patches
        for layer in layers:
            x = layer(x)
        return cast(_LayerNormReLU, final_norm).compute_pooled(x)

    def list_layers(self) -> list[LayerShape]:
        """Return the stem and each block. The last block includes the final normalization."""
        stem, *blocks, _ = self.layers.children()
        convolutions = [stem, *(cast(_ResidualBlock, block).branch[-1] for block in blocks)]
        return [LayerShape(len(conv.get_parameter("bias")), self.span) for conv in convolutions]

    def forward_layers(self, count: int, *inputs: Tensor) -> list[Tensor]:
        (x,) = inputs
        *layers, final_norm = self.layers.children()
        outputs = []
        for layer in layers[:count]:
            x = layer(x)
            outputs.append((final_norm(x) if layer is layers[-1] else x).mean((2, 3)))
        return outputs


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, stage: _Stage, kernels: tuple[int, ...], stride: int) -> None:
        super().__init__()
        widths = [channels, *[stage.inner_width] * (len(kernels) - 1), stage.width]
        self.branch = nn.Sequential()
        for i, kernel in enumerate(kernels):
            layer_stride = stride if i == kernels.index(3) else 1
            self.branch.append(_LayerNormReLU(widths[i]))
            self.branch.append(_ReplicateConv2d(widths[i], widths[i + 1], kernel, layer_stride))
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or channels != stage.width:
            self.shortcut = _ReplicateConv2d(channels, stage.width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        last = self.branch[-1]
        if not (isinstance(self.shortcut, _ReplicateConv2d) and last.kernel_size == (1, 1)):
            return cast(Tensor, self.branch(x) + self.shortcut(x))
        # Fusing the two 1x1 convolutions and their sum saves passes over the widest feature map.
        stride = self.shortcut.stride[0]
        # Slicing with the channels last gives the gradient of `x` the same memory layout as `x`.
        inputs = self.branch[:-1](x).movedim(1, 3), x.movedim(1, 3)[:, ::stride, ::stride]
        fused = torch.cat(inputs, dim=3).movedim(3, 1)
        weight = torch.cat([last.get_parameter("weight"), self.shortcut.weight], dim=1)
        bias = last.get_parameter("bias") + self.shortcut.get_parameter("bias")
        return _convolve_2d(fused, weight, bias, 1)


class _LayerNormReLU(nn.LayerNorm):
    """Normalizes each position independently, so patches and whole grids are treated equally."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, 3).contiguous()).relu_().movedim(3, 1)

    def compute_pooled(self, x: Tensor) -> Tensor:
        """Return the mean of the output over its positions, `(batch, channels)`."""
        rows = x.movedim(1, 3).flatten(1, 2)
        is_eager_cpu = x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        is_supported = is_eager_cpu and self.weight.dtype == torch.float32 and x.dtype != torch.half
        if is_supported and x.numel() >= _MIN_FUSED_ELEMENTS:
            return cast(Tensor, PooledLayerNormReLU.apply(rows, self.weight, self.bias, self.eps))
        # The backward pass of `mean` would allocate one more tensor of the feature map's size.
        return super().forward(rows.contiguous()).relu_().sum(1) / rows.shape[1]


class _ReplicateConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _convolve_2d(input, self.weight, self.bias, self.stride[0])


def _convolve_2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    kernel = weight.shape[2]
    if not (x.is_cpu and torch.is_grad_enabled()):
        x = x.contiguous(memory_format=torch.channels_last)
        return F.conv2d(_pad_replicate(x, kernel, stride), weight, bias, stride)
    # The backward pass of oneDNN's convolution is slow, so use im2col and one matrix product.
    batch_size, _, rows, columns = x.shape
    indices = _pad_replicate(torch.arange(rows * columns).view(1, 1, rows, columns), kernel, stride)
    indices = indices[0, 0].unfold(0, kernel, stride).unfold(1, kernel, stride)
    x = rearrange(x, "n c y x -> n (y x) c")
    if kernel > 1 or stride > 1:
        x = x.index_select(1, indices.flatten())
    weight = rearrange(weight, "o c y x -> o (y x c)")
    y = linear(x.reshape(1, -1, weight.shape[1]), weight, bias)
    return y.reshape(batch_size, *indices.shape[:2], -1).movedim(3, 1)


def _pad_replicate(x: Tensor, kernel: int, stride: int) -> Tensor:
    """Apply "same" padding by repeating the edges, which for one pixel is symmetric padding.

    Zero padding would reveal the border of a patch, which the interior of a whole grid lacks.
    """
    padding = []
    for length in (x.shape[3], x.shape[2]):
        total = max(0, (length - 1) // stride * stride + kernel - length)
        padding += [total // 2, total - total // 2]
    return F.pad(x, padding, mode="replicate") if any(padding) else x
