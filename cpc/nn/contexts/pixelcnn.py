"""Context networks for grids: three PixelCNN variants, each applied in up to four directions.

A PixelCNN is causal from the top row to the bottom row. The other directions flip or transpose the
grid. All tensors have the shape `(batch, rows, columns, channels)`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Literal, cast

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.nn.base import Context, ContextSettings, State
from cpc.nn.kernels.linear import Linear, linear

type Offsets = Sequence[tuple[int, int]]
"""The (row, column) offset from an output position to each input position that it reads."""
_ROW_ABOVE_OFFSETS = [(-1, -1), (-1, 0), (-1, 1)]
_SAME_ROW_OFFSETS = {"A": [(0, -1)], "B": [(0, -1), (0, 0)]}
"""By PixelCNN mask type."""
_MAX_SMALL_GRID = 32
"""Up to this many positions, one matrix product shifts all taps faster than padding each one."""


def orient_grid(grids: Tensor, direction: int) -> Tensor:
    """Reorient `grids` so that `direction` (0 to 3: down, up, right, left) runs down the rows."""
    grids = grids.transpose(1, 2) if direction >= 2 else grids
    return grids.flip(1) if direction % 2 else grids


def restore_orientation(grids: Tensor, direction: int) -> Tensor:
    """Invert `orient_grid`."""
    grids = grids.flip(1) if direction % 2 else grids
    return grids.transpose(1, 2) if direction >= 2 else grids


class MultiDirectionContext(Context):
    """Applies one network per direction and concatenates their outputs. It has no state."""

    def __init__(self, networks: Sequence[nn.Module], width: int) -> None:
        super().__init__()
        self.width = len(networks) * width
        self.networks = nn.ModuleList(networks)

    def initial_state(self, batch: int) -> State:
        return ()

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        contexts = []
        for direction, network in enumerate(self.networks):
            contexts.append(
                restore_orientation(network(orient_grid(latents, direction)), direction)
            )
        return torch.cat(contexts, dim=-1), state


class GridContextSettings(ContextSettings):
    """The settings of a context network for grids. A subclass implements `downwards`."""

    directions: int = Field(4, ge=1, le=4)
    """Number of directions, in the order down, up, right, left. Each has a separate network."""
    width: PositiveInt = 128
    """Context dimension of each direction."""

    axes = 2

    @abstractmethod
    def downwards(self, channels: int) -> nn.Module:
        """Create the network of one direction, in which no output depends on a lower row.

        It maps `(batch, rows, columns, channels)` to `(batch, rows, columns, width)`.
        """

    def build(self, channels: int) -> Context:
        networks = [self.downwards(channels) for _ in range(self.directions)]
        return MultiDirectionContext(networks, self.width)


class PixelCNNSettings(GridContextSettings):
    """Masked 3x3 convolutions in residual blocks, with a blind spot at the upper right."""

    layers: PositiveInt = 2
    """Number of layers. Each extends the receptive field by one patch."""
    mask: Literal["A", "B"] = "B"
    """Mask of the first layer: A excludes the center patch, B includes it. Later layers use B."""

    def downwards(self, channels: int) -> nn.Module:
        width = self.width
        offsets = _ROW_ABOVE_OFFSETS + _SAME_ROW_OFFSETS[self.mask]
        layers = nn.Sequential(_MaskedConv2d(channels, width, offsets))
        for _ in range(self.layers - 1):
            masked = _MaskedConv2d(width, width, _ROW_ABOVE_OFFSETS + _SAME_ROW_OFFSETS["B"])
            layers.append(_ResidualBlock(nn.ReLU(), masked, nn.ReLU(), _MaskedConv2d(width, width)))
        return layers


class GatedPixelCNNSettings(PixelCNNSettings):
    """Gated PixelCNN: a vertical stack feeds a horizontal stack, which removes the blind spot."""

    def downwards(self, channels: int) -> nn.Module:
        return _GatedPixelCNN(channels, self.width, self.layers, self.mask)


class RowPixelCNNSettings(GridContextSettings):
    """The network of CPC v2: residual blocks that read the whole current row and the row above."""

    layers: PositiveInt = 5
    """Number of residual blocks. Each extends the receptive field by one patch."""
    inner: PositiveInt = 256
    """Hidden channels of a block."""

    def downwards(self, channels: int) -> nn.Module:
        width, inner = self.width, self.inner
        layers = nn.Sequential(
            nn.Identity() if channels == width else _MaskedConv2d(channels, width)
        )
        for _ in range(self.layers):
            expand = _MaskedConv2d(width, inner)
            horizontal = _MaskedConv2d(inner, inner, [(0, -1), (0, 0), (0, 1)])
            vertical = _MaskedConv2d(inner, inner, [(-1, 0), (0, 0)])
            reduce = _MaskedConv2d(inner, width)
            layers.append(
                _ResidualBlock(expand, nn.ReLU(), horizontal, vertical, nn.ReLU(), reduce)
            )
        return layers.append(nn.ReLU())


class _MaskedConv2d(nn.Module):
    """A masked convolution that stores only the unmasked weights. By default it is pointwise."""

    def __init__(self, channels: int, width: int, offsets: Offsets = ((0, 0),)) -> None:
        super().__init__()
        self.offsets = tuple(offsets)
        self.linear = Linear(len(offsets) * channels, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each tap's product is shifted instead of the input, which usually has more channels.
        tap_count = len(self.offsets)
        weight = rearrange(self.linear.weight, "o (tap c) -> (tap o) c", tap=tap_count)
        products = linear(x.flatten(0, 2)[None], weight).reshape(*x.shape[:3], tap_count, -1)
        y = self.linear.bias.to(products.dtype)
        _, rows, columns, _ = x.shape
        if (
            tap_count > 1
            and x.is_cpu
            and products.requires_grad
            and rows * columns <= _MAX_SMALL_GRID
        ):
            shifts = torch.from_numpy(_build_shift_matrix(self.offsets, rows, columns))
            shifts = shifts.to(products.dtype).expand(len(x), -1, -1)
            sums = torch.baddbmm(y, shifts, products.flatten(1, 3))
            return torch.unflatten(sums, 1, (rows, columns))
        for (i, j), tap in zip(self.offsets, products.unbind(3), strict=True):
            y = y + (F.pad(tap, (0, 0, -j, j, -i, i)) if i or j else tap)
        return y


@cache
def _build_shift_matrix(offsets: Offsets, rows: int, columns: int) -> NDArray[np.float32]:
    """Return the matrix that adds the `(positions * taps)` products of a grid to their outputs."""
    taps = [np.kron(np.eye(rows, k=i), np.eye(columns, k=j)) for i, j in offsets]
    return np.stack(taps, axis=2, dtype=np.float32).reshape(rows * columns, -1)


class _ResidualBlock(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, x + self.branch(x))


class _GatedPixelCNN(nn.Module):
    def __init__(self, channels: int, width: int, layer_count: int, mask: str) -> None:
        super().__init__()
        # The first vertical layer reads only the row above, so later ones may read the same row.
        self.vertical = nn.ModuleList([_MaskedConv2d(channels, 2 * width, _ROW_ABOVE_OFFSETS)])
        for _ in range(layer_count - 1):
            self.vertical.append(_MaskedConv2d(width, 2 * width, [*product((-1, 0), (-1, 0, 1))]))
        self.horizontal = nn.ModuleList(
            [_MaskedConv2d(channels, 2 * width, _SAME_ROW_OFFSETS[mask])]
        )
        for _ in range(layer_count - 1):
            self.horizontal.append(_MaskedConv2d(width, 2 * width, _SAME_ROW_OFFSETS["B"]))
        self.link = nn.ModuleList(_MaskedConv2d(2 * width, 2 * width) for _ in range(layer_count))
        self.out = nn.ModuleList(_MaskedConv2d(width, width) for _ in range(layer_count))

    def forward(self, latents: Tensor) -> Tensor:
        above = left = latents
        layers = zip(self.vertical, self.horizontal, self.link, self.out, strict=True)
        for index, (vertical, horizontal, link, project) in enumerate(layers):
            above = vertical(above)
            residual = project(_apply_gate(horizontal(left) + link(above)))
            above = _apply_gate(above)
            left = left + residual if index else residual
        return left


def _apply_gate(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, dim=-1)
    return values.tanh() * gates.sigmoid()
