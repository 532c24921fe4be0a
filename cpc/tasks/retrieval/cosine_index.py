"""Exact nearest-neighbor search by cosine similarity."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc.nn.kernels.linear import matmul
from cpc.tasks.scaling import regularize_std

_MAX_SCORE_COUNT = 1 << 24
"""Maximum number of similarities in memory at a time."""
_BLOCK_ROWS = 1 << 12
"""Number of rows that are normalized at a time, which bounds temporary memory."""


class CosineIndex:
    """A brute-force index over `vectors` of shape `(count, width)`, which it modifies in place.

    Unless `raw` is set, each feature is standardized first, so that neither an offset that all
    items share nor a few large features determine the ranking.
    """

    def __init__(self, vectors: Tensor, *, raw: bool = False) -> None:
        self.vectors = vectors
        self.mean, self.scale = vectors.new_zeros(()), vectors.new_ones(())
        blocks = vectors.split(_BLOCK_ROWS)
        if not raw and len(vectors) > 1:
            self.mean = torch.stack([block.sum(0) for block in blocks]).sum(0) / len(vectors)
            squares = torch.stack([(block - self.mean).square_().sum(0) for block in blocks])
            self.scale = 1 / regularize_std((squares.sum(0) / len(vectors)).sqrt())
        for block in blocks:
            block.copy_(self.normalize_vectors(block))

    def normalize_vectors(self, vectors: Tensor) -> Tensor:
        """Standardize `vectors` with the index's statistics, and scale them to unit length."""
        return F.normalize((vectors - self.mean) * self.scale, dim=1)

    def find_nearest(self, queries: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """Return the similarities and the row indices of each query's neighbors, nearest first.

        Both have shape `(len(queries), min(top, count))`.
        """
        results = [
            self._compute_cosines(self.normalize_vectors(block)).topk(min(top, len(self.vectors)))
            for block in queries.split(max(1, _MAX_SCORE_COUNT // len(self.vectors)))
        ]
        return torch.cat([r.values for r in results]), torch.cat([r.indices for r in results])

    def _compute_cosines(self, queries: Tensor) -> Tensor:
        if len(queries) == 1:
            return self.vectors.mv(queries[0])[None]
        return matmul(queries, self.vectors.T)
