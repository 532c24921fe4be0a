"""Matrix products, the linear layer and unpadded 1-D convolution, with fast CPU paths.

torch dispatches float32 products to MKL, which on AMD processors with AVX-512 runs at less than
half the speed of the oneDNN kernels that torch also ships. Only this module calls those kernels,
which are private operators of torch.

The CPU convolution has a manual backward pass, because oneDNN's gradient for channels-last weights
runs at a third of the speed of its matrix product. Other devices use torch's kernels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.nn.base import Span

MAX_SMALL_INPUT_ROWS = 16
"""Up to this many rows, as in a stream, reordering a weight for oneDNN costs more than it saves."""
_MIN_ONEDNN_ELEMENTS = 1 << 17
"""The input size per sequence from which `batched_linear` calls oneDNN once for each sequence."""
_MIN_PACKED_ROWS = 4
"""Below this many rows, oneDNN's overhead per call outweighs its faster arithmetic."""


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the autocast dtype if autocast is enabled on the device of `x`, else `x.dtype`."""
    return torch.get_autocast_dtype(x.device.type) if _is_autocast_enabled(x) else x.dtype


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast on the device of `x`."""
    return (
        torch.autocast(x.device.type, enabled=False) if _is_autocast_enabled(x) else nullcontext()
    )


def _is_autocast_enabled(x: Tensor) -> bool:
    device_type = x.device.type
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for two matrices with the fastest kernel. It does not support autograd."""
    if a.dtype != torch.float32 or not _is_onednn_supported(a):
        return a @ b
    # Without AVX-512, oneDNN is a thousand times slower on a slice of a wider matrix.
    a, b = (x if x.is_contiguous() or x.T.is_contiguous() else x.contiguous() for x in (a, b))
    # oneDNN copies a transposed left operand, so make that the smaller of the two.
    if not a.is_contiguous() and a.numel() > b.numel():
        return _onednn_linear(b.T, a).T
    return _onednn_linear(a, b.T)


def add_matmul(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
    """Return `beta * x + alpha * a @ b`, as `torch.addmm` does. It does not support autograd."""
    if a.dtype != torch.float32 or not _is_onednn_supported(a):
        return torch.addmm(x, a, b, beta=beta, alpha=alpha)
    product = matmul(a, b)
    return (product if alpha == 1 else product.mul_(alpha)).add_(x, alpha=beta)


def build_packed_linear(weight: Tensor, row_count: int) -> Callable[[Tensor], Tensor]:
    """Pack `weight` once, and return `x -> x @ weight.T` for many inputs of `row_count` rows.

    The function does not support autograd.
    """
    is_small = row_count < _MIN_PACKED_ROWS and weight.dtype == torch.float32
    if is_small or not _is_onednn_supported(weight):
        transposed = weight.T.contiguous()
        return lambda x: x.mm(transposed)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), row_count)
    return lambda x: _onednn_linear(x, packed)


def _is_onednn_supported(x: Tensor) -> bool:
    if not (x.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if x.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return x.dtype == torch.float32


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], ""))


def is_small_input(x: Tensor, frame_count: int) -> bool:
    """Return whether torch's kernels are faster for `frame_count` frames per sequence of `x`."""
    return x.shape[0] * frame_count <= MAX_SMALL_INPUT_ROWS and not torch.is_grad_enabled()


def convolve_sequence(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Apply an unpadded strided convolution over time.

    Args:
        x: `(batch, time, in_channels)`.
        weight: `(out_channels, kernel, in_channels)`.
        bias: `(out_channels,)`, or None.
        stride: The number of input frames between output frames.

    Returns:
        `(batch, (time - kernel) // stride + 1, out_channels)`.
    """
    if not x.is_cpu or torch.compiler.is_exporting():
        return _convolve_channels_last(x, weight, bias, stride)
    kernel = weight.shape[1]
    if kernel == stride == 1:  # On one thread, torch's pointwise convolution would use MKL.
        return linear(x, weight.squeeze(1), bias)
    if is_small_input(x, Span(kernel, stride).count_outputs(x.shape[1])):
        patches = x.unfold(1, kernel, stride).mT.flatten(2)
        return F.linear(patches, weight.flatten(1), bias)
    dtype = get_compute_dtype(x)
    bias = None if bias is None else bias.to(dtype)
    return cast(Tensor, _ConvolutionFunction.apply(x.to(dtype), weight.to(dtype), bias, stride))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for `(batch, time, channels)`, with the fastest kernel."""
    if not x.is_cpu or torch.compiler.is_exporting() or is_small_input(x, x.shape[1]):
        return F.linear(x, weight, bias)
    dtype = get_compute_dtype(x)
    operands = (None if y is None else y.to(dtype).contiguous() for y in (x, weight, bias))
    return cast(Tensor, _LinearFunction.apply(*operands))


def batched_linear(x: Tensor, weights: Tensor) -> Tensor:
    """Compute `x @ weights.mT` for 3-D tensors. torch's is slow for large float32 CPU products."""
    if x.is_cpu and get_compute_dtype(x) == torch.float32 and x[0].numel() >= _MIN_ONEDNN_ELEMENTS:
        return torch.cat([linear(row[None], w) for row, w in zip(x, weights, strict=True)])
    return x @ weights.mT


class Linear(nn.Linear):
    """A `torch.nn.Linear` for `(batch, time, channels)` that uses the faster CPU kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _convolve_channels_last(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    to_2d = "n t c -> n c 1 t"
    y = F.conv2d(rearrange(x, to_2d), rearrange(weight, to_2d), bias, (1, stride))
    return rearrange(y, "n c 1 t -> n t c")


def _pad_or_truncate(x: Tensor, length: int) -> Tensor:
    """Truncate or zero-pad axis 1 to `length`."""
    return x if x.shape[1] == length else F.pad(x, (0, 0, 0, length - x.shape[1]))


class _LinearFunction(torch.autograd.Function):
    """A linear layer of contiguous tensors, in few operators since each contends for the GIL."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        function = _onednn_linear if _is_onednn_supported(x) else F.linear
        return function(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.contiguous().flatten(0, -2)
        grad_x = matmul(rows, weight).reshape(x.shape) if ctx.needs_input_grad[0] else None
        grad_weight = matmul(rows.T, x.flatten(0, -2)) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


class _ConvolutionFunction(torch.autograd.Function):
    """A convolution whose input gradient and weight gradient are one matrix product each.

    With `stride` consecutive frames flattened into a row, each output reads `tap_count` adjacent
    rows. The backward pass concatenates copies of the output gradient, one shifted by each tap.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return _convolve_channels_last(x, weight, bias, stride).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        batch_size, frame_count, width = grad.shape
        kernel, stride = weight.shape[1], ctx.stride
        tap_count = -(-kernel // stride)
        row_count = frame_count + tap_count - 1

        shifted = grad
        if tap_count > 1:
            shifted = grad.new_empty(batch_size, row_count, tap_count, width)
            shifted[:, : tap_count - 1] = shifted[:, frame_count:] = 0
            for tap in range(tap_count):
                shifted[:, tap : tap + frame_count, tap] = grad
        shifted = shifted.reshape(batch_size * row_count, tap_count * width)

        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            padded = _pad_or_truncate(weight, tap_count * stride)
            by_tap = rearrange(padded, "o (tap s) i -> (tap o) (s i)", s=stride)
            grad_x = matmul(shifted, by_tap).reshape(batch_size, row_count * stride, -1)
            grad_x = _pad_or_truncate(grad_x, x.shape[1])
        if ctx.needs_input_grad[1]:
            rows = _pad_or_truncate(x, row_count * stride).reshape(batch_size * row_count, -1)
            by_tap = matmul(shifted.T, rows)
            grad_weight = rearrange(by_tap, "(tap o) (s i) -> o (tap s) i", s=stride, tap=tap_count)
            grad_weight = grad_weight[:, :kernel]
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 1))
        return grad_x, grad_weight, grad_bias, None
