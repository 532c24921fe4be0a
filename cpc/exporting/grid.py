"""A model of grids with its pooling and any head, as one traceable module."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from cpc.exporting.heads import ExportHead, FrameClassifierHead, PooledClassifierHead
from cpc.inference.pooling import Pooling
from cpc.model.model import Model
from cpc.nn.tower import pool_cells
from cpc.tasks.finetuning.classifier import Classifier


class GridExportModule(nn.Module):
    """Maps `(batch, channels, size, size)` to the rows of `Model.encode`, or to predictions.

    Attributes:
        pool: The pooling in the graph. With `"none"`, the output is `(batch, patches, width)`.
    """

    def __init__(self, model: Model, layer: str | None, classifier: Classifier | None) -> None:
        super().__init__()
        layer = model.resolve_layer(layer)
        pooling = Pooling.from_options(
            model.build_engine(layer), classifier.pool if classifier else "default"
        )
        self.tower, self.has_context = deepcopy(model.network.tower).cpu().select_layer(layer)
        self.layer_widths = list(pooling.engine.layer_widths.values())
        cells = pooling.cells_per_side or int(pooling.name == "mean")
        self.pool = pooling.name if cells or classifier else "none"
        self.head = ExportHead(sum(self.layer_widths))
        if classifier:
            self.head = (FrameClassifierHead if cells else PooledClassifierHead)(classifier)
        # ONNX has no adaptive pooling, so its response to each patch becomes a matrix.
        row_count = self.tower.geometry.span.count_outputs(model.config.input.sample_shape[0])
        impulses = torch.eye(row_count**2).view(-1, row_count, row_count, 1)
        self.cell_weights = nn.Buffer(pool_cells(impulses, cells).T) if cells else None

    def forward(self, grids: Tensor) -> Tensor:
        x = self.tower.latents(grids.movedim(1, 3))
        x = (self.tower.context(x, ())[0] if self.has_context else x).flatten(1, 2)
        if self.cell_weights is not None:
            layers = (self.cell_weights @ x).split(self.layer_widths, dim=2)
            x = torch.cat([layer.flatten(1) for layer in layers], dim=1)
        return self.head.forward(x, self.head.initial_state(x.shape[0]))[0]
