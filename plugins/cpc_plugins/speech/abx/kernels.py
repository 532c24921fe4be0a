"""Numba kernels for DTW and ABX error counts. They release the GIL, so threads run in parallel."""

import numpy as np
from numpy.typing import NDArray

from cpc.kit import jit_compile

type Indices = NDArray[np.int64]


@jit_compile(fastmath={"nnan", "nsz"})
def compute_dtw_distances(
    costs: NDArray[np.float32], rows: Indices, columns: Indices
) -> NDArray[np.float32]:
    """Run dynamic time warping (DTW) on each block of a cost matrix.

    Args:
        costs: Frame distances. They are accumulated in place, one row of blocks at a time, so that
            every step except the one from the left is vectorized.
        rows: The row offsets of the blocks, followed by the row count.
        columns: The column offsets of the blocks, followed by the column count.

    Returns:
        For each block, the cost of its cheapest path divided by that path's length.
    """
    distances = np.empty((len(rows) - 1, len(columns) - 1), np.float32)
    from_above = np.empty(costs.shape[1], np.float32)
    for x in range(len(rows) - 1):
        top = rows[x]
        for i in range(top, rows[x + 1]):
            row, above = costs[i], costs[max(top, i - 1)]
            if i == top:
                from_above[:] = np.inf
            else:
                for j in range(len(row) - 1):
                    from_above[j + 1] = min(above[j], above[j + 1])
            for y in range(len(columns) - 1):
                left = np.uint64(columns[y])  # An unsigned index avoids the wraparound check.
                total = row[left] = row[left] + (above[left] if i > top else np.float32(0))
                for k in range(left + np.uint64(1), np.uint64(columns[y + 1])):
                    total = row[k] = row[k] + min(from_above[k], total)
        for y in range(len(columns) - 1):
            block = costs[top : rows[x + 1], columns[y] : columns[y + 1]]
            distances[x, y] = block[-1, -1] / np.float32(_compute_path_length(block))
    return distances


@jit_compile()
def _compute_path_length(totals: NDArray[np.float32]) -> int:
    """Backtrack the DTW path. Ties prefer the diagonal step, and then the step to the left."""
    i, j, length = totals.shape[0] - 1, totals.shape[1] - 1, 1
    while i and j:
        up, left, diagonal = totals[i - 1, j], totals[i, j - 1], totals[i - 1, j - 1]
        straight = diagonal > min(up, left)
        i, j = i - (not (straight & (left <= up))), j - (not (straight & (left > up)))
        length += 1
    return int(length + i + j)


@jit_compile()
def compute_error_rates(
    distances: NDArray[np.float32], phones: Indices, edges: Indices, x_columns: Indices
) -> NDArray[np.float64]:
    """Return `(xs, phones)`: for each X and each phone of B, the fraction of erroneous triples.

    A tie counts as half an error.

    Args:
        distances: The distance from each X to each target token, with shape `(xs, targets)`.
        phones: The phone index of each X.
        edges: Phone `p` has the columns from `edges[p]` to `edges[p + 1]`.
        x_columns: The column of each X, or -1 if it is no target. A token cannot be its own A.
    """
    errors = np.zeros((len(distances), len(edges) - 1))
    for x in range(len(distances)):
        for phone in range(len(edges) - 1):
            half_errors = triples = 0
            for a in range(edges[phones[x]], edges[phones[x] + 1]):
                if a != x_columns[x]:
                    for b in range(edges[phone], edges[phone + 1]):
                        half_errors += distances[x, b] < distances[x, a]
                        half_errors += distances[x, b] <= distances[x, a]
                        triples += 1
            errors[x, phone] = half_errors / (2 * triples)
    return errors
