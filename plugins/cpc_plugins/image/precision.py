"""The precision in which a third-party image network can be trained."""

from collections.abc import Callable

import torch
from torch import Tensor

from cpc.kit import disable_autocast

_MIN_AUTOCAST_SIZE = 32
"""A smaller input can shrink to one pixel before a strided convolution. In bfloat16, oneDNN then
leaves that convolution's weight gradient partly uninitialized."""


def call_in_safe_precision[T](network: Callable[[Tensor], T], images: Tensor) -> T:
    """Return `network(images)`, without autocast if that could corrupt its gradients."""
    is_small = min(images.shape[2:]) < _MIN_AUTOCAST_SIZE
    if not (is_small and images.is_cpu and torch.is_grad_enabled()):
        return network(images)
    with disable_autocast(images):
        return network(images.to(torch.promote_types(images.dtype, torch.float32)))
