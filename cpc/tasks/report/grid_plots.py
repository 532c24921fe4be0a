"""The report's plots for a model of grids: patches, augmentations and nearest neighbors."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from cpc.device import fork_seeded_rng
from cpc.modality.base import SampleBlock
from cpc.modality.grid import Grid
from cpc.model.model import Model
from cpc.nn.tower import GridTower
from cpc.objectives.grid_cpc import GridCPCObjective
from cpc.tasks.retrieval.cosine_index import CosineIndex

_QUERY_COUNT = 6
_NEIGHBOR_COUNT = 7


def plot_patches(model: Model, grid: SampleBlock) -> Figure:
    """Plot `grid` with a patch and its first target, then its patches and two augmented copies."""
    modality = model.config.input
    tower, objective = model.network.tower, model.network.objective
    assert isinstance(modality, Grid)
    assert isinstance(tower, GridTower)
    span = tower.geometry.span
    figure = Figure((10, 2.9))
    grid_axes, *panels = figure.subplots(1, 4)
    grid_axes.imshow(modality.to_rgb(grid), extent=(0, len(grid), len(grid), 0))
    color_by_row = {0: "tab:blue"}
    if isinstance(objective, GridCPCObjective):
        color_by_row[objective.first_step] = "tab:red"
    offset = span.get_centering_offset(len(grid))
    for row, color in color_by_row.items():
        corner = offset, offset + row * span.hop
        grid_axes.add_patch(Rectangle(corner, span.size, span.size, fill=False, color=color, lw=2))
    grid_axes.set_title("A patch and a target" if len(color_by_row) > 1 else "A patch")
    samples = torch.from_numpy(grid[None]).to(model.device)
    augmentations = list(model.config.augment.values())
    with fork_seeded_rng(0, model.device):
        views = [tower.extract_patches(samples, a) for a in ([], augmentations, augmentations)]
    for axes, patches, title in zip(panels, views, ["Patches", "Augmented", "Again"], strict=True):
        pixels = patches.movedim(1, 3).numpy(force=True) * modality.scale + modality.mean
        axes.imshow(_tile_images([*map(modality.to_rgb, pixels)], span.count_outputs(len(grid))))
        axes.set_title(title)
    for axes in figure.axes:
        axes.set_axis_off()
    return figure


def find_nearest_neighbors(vectors: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return indices `(queries, 1 + neighbors)`: each of the first rows, then its neighbors.

    Neighbors are ranked by the cosine similarity of standardized vectors.
    """
    rows = torch.tensor(vectors)
    _, indices = CosineIndex(rows.clone()).find_nearest(rows[:_QUERY_COUNT], 1 + _NEIGHBOR_COUNT)
    ranked = enumerate(indices.tolist())
    # A duplicate of a query can rank above the query itself.
    return np.array([[query, *(i for i in row if i != query)][: len(row)] for query, row in ranked])


def plot_image_rows(modality: Grid, rows: Sequence[Sequence[SampleBlock]]) -> Figure:
    """Plot equally long rows of grids as one mosaic."""
    figure = Figure((10, 10 * len(rows) / (1 + _NEIGHBOR_COUNT)))
    axes = figure.add_subplot()
    axes.imshow(_tile_images([modality.to_rgb(grid) for row in rows for grid in row], len(rows[0])))
    axes.set_axis_off()
    return figure


def _tile_images(images: Sequence[SampleBlock], column_count: int) -> SampleBlock:
    gap = len(images[0]) // 24 + 1
    padded = np.pad(images, [(0, 0), (0, gap), (0, gap), (0, 0)], constant_values=1)
    return rearrange(padded, "(i j) y x c -> (i y) (j x) c", j=column_count)
