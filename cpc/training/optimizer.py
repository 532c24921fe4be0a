"""The Muon optimizer (Jordan et al., 2024).

`torch.optim.Muon` always orthogonalizes in bfloat16, which most CPUs only emulate, and it accepts
neither convolution kernels nor vectors.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cpc.nn.kernels.linear import add_matmul, matmul

_MOMENTUM = 0.9
_SECOND_MOMENT_DECAY = 0.98
_UPDATE_RMS = 0.2
"""That of a typical AdamW update, so that one learning rate suits matrices and vectors."""
_NEWTON_SCHULZ_COEFFICIENTS = (
    (4.08, -6.89, 2.93),
    (3.95, -6.3, 2.64),
    (3.4445, -4.775, 2.0315),
    (2.88, -3.14, 1.2),
)
"""Each iteration maps a singular value `s` to `a s + b s³ + c s⁵`."""


class Muon(torch.optim.Optimizer):
    """Updates matrices by their orthogonalized Nesterov momentum, and vectors as AdamW does.

    Orthogonalization gives rare directions of the gradient as large a step as dominant ones. Its
    cost does not depend on the batch size, so it needs about a thousand frames per step to pay off.
    It is computed in `dtype`.
    """

    def __init__(
        self, parameters: ParamsT, weight_decay: float, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype
        self.map_parameters: Callable[..., Iterator[None]] = map
        """Set this to the `map` of a thread pool to update the parameters in parallel."""

    def step(self, closure: Any = None) -> Any:
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            largest_first = sorted(group["params"], key=Tensor.numel, reverse=True)
            list(self.map_parameters(partial(self._update_parameter, group), largest_first))

    @torch.no_grad()
    def _update_parameter(self, group: dict[str, Any], parameter: Tensor) -> None:
        if parameter.grad is not None:
            update = _compute_update(parameter.grad, self.state[parameter], self.dtype)
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(update.mul_(group["lr"]))  # `alpha` cannot be a device tensor.


def orthogonalize(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `matrix` with its singular values moved close to 1, except for negligible ones."""
    is_tall = matrix.shape[0] > matrix.shape[1]  # The Gram matrix of the shorter side is cheaper.
    x: Tensor = (matrix / matrix.norm().clamp_min(1e-12)).to(dtype)
    for a, b, c in _NEWTON_SCHULZ_COEFFICIENTS:
        gram = matmul(x.T, x) if is_tall else matmul(x, x.T)
        polynomial = add_matmul(gram, gram, gram, beta=b, alpha=c)
        x = add_matmul(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a)
    return x.to(matrix.dtype)


def _compute_update(gradient: Tensor, state: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """Advance a parameter's `state` in place, and return its update for a learning rate of 1."""
    if not state:
        state["exp_avg"] = torch.zeros_like(gradient)
        if gradient.ndim < 2:
            state["exp_avg_sq"] = torch.zeros_like(gradient)
    momentum = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM)
    if gradient.ndim < 2:
        # Without bias correction, the first updates are 0.7 to 1.6 times as large as AdamW's.
        mean_square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - _SECOND_MOMENT_DECAY)
        return momentum / (mean_square.sqrt() + 1e-8)
    direction = orthogonalize(gradient.lerp(momentum, _MOMENTUM).flatten(1), dtype)
    scale: float = _UPDATE_RMS * max(direction.shape) ** 0.5
    return direction.reshape(gradient.shape) * scale
