"""Tests of the receptive field of each PixelCNN variant, measured by its gradient."""

from itertools import product

import pytest
import torch

from cpc.nn.contexts.pixelcnn import GatedPixelCNNSettings, PixelCNNSettings, RowPixelCNNSettings

GRID_SIZE = 4
CELLS = list(product(range(GRID_SIZE), repeat=2))
# For down, up, right and left: maps a cell to its coordinates along and across that direction.
ORIENTATIONS = [
    lambda i, j: (i, j),
    lambda i, j: (-i, j),
    lambda i, j: (j, i),
    lambda i, j: (-j, i),
]


def get_receptive_field(settings, direction, cell):
    latents = torch.randn(4, GRID_SIZE, GRID_SIZE, 5, requires_grad=True)
    contexts = settings.build(5)(latents, ())[0].chunk(4, -1)[direction]
    contexts[:, cell[0], cell[1]].sum().backward()
    return {c for c in CELLS if latents.grad[:, c[0], c[1]].any()}


def get_preceding_cells(direction, cell, mask):
    orient = ORIENTATIONS[direction]
    return {c for c in CELLS if orient(*c) < orient(*cell) or (c == cell and mask == "B")}


@pytest.mark.parametrize("direction", range(4))
@pytest.mark.parametrize("mask", "AB")
def test_gated_pixelcnn_reads_exactly_the_preceding_cells(direction, mask):
    for cell in CELLS:
        actual = get_receptive_field(
            GatedPixelCNNSettings(width=8, layers=GRID_SIZE, mask=mask), direction, cell
        )
        assert actual == get_preceding_cells(direction, cell, mask)


@pytest.mark.parametrize("direction", range(4))
@pytest.mark.parametrize("mask", "AB")
def test_pixelcnn_reads_only_preceding_cells_and_has_blind_spot(direction, mask):
    actual = {
        c: get_receptive_field(
            PixelCNNSettings(width=16, layers=GRID_SIZE, mask=mask), direction, c
        )
        for c in CELLS
    }
    assert all(actual[cell] <= get_preceding_cells(direction, cell, mask) for cell in CELLS)
    assert all((cell in actual[cell]) == (mask == "B") for cell in CELLS)
    assert any(actual[cell] < get_preceding_cells(direction, cell, mask) for cell in CELLS)


@pytest.mark.parametrize("direction", range(4))
def test_row_pixelcnn_reads_current_and_preceding_rows(direction):
    orient = ORIENTATIONS[direction]
    for cell in CELLS:
        actual = get_receptive_field(
            RowPixelCNNSettings(width=16, inner=16, layers=GRID_SIZE), direction, cell
        )
        assert actual == {c for c in CELLS if orient(*c)[0] <= orient(*cell)[0]}
