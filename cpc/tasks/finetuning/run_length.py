"""Run-length encoding of per-frame predictions that arrive in chunks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class RowRun:
    """The consecutive rows from index `start` to before `stop`, which have the same `key`."""

    key: NDArray[Any]
    start: int
    stop: int
    values: NDArray[np.float64]
    """The reduction of the rows' values."""


class RunLengthEncoder:
    """Merges consecutive rows with equal keys, and reduces their values with `reduction`."""

    def __init__(self, reduction: np.ufunc) -> None:
        self._reduction = reduction
        self._open_run: RowRun | None = None

    def push_rows(self, keys: NDArray[Any], values: NDArray[Any], is_last: bool) -> list[RowRun]:
        """Append rows, and return the runs that they end. With `is_last`, every run ends.

        Args:
            keys: Shape `(rows, key_width)`.
            values: Shape `(rows, value_width)`.
            is_last: Whether no more rows follow.
        """
        runs = [self._open_run] if self._open_run else []
        if len(keys):
            offset = runs[0].stop if runs else 0
            starts = [0, *(np.flatnonzero((keys[1:] != keys[:-1]).any(1)) + 1).tolist()]
            reduced = self._reduction.reduceat(values.astype(np.float64), starts)
            for start, stop, row in zip(starts, [*starts[1:], len(keys)], reduced, strict=True):
                run = RowRun(keys[start], offset + start, offset + stop, row)
                if not start and runs and np.array_equal(runs[0].key, run.key):
                    first = runs.pop()
                    run = RowRun(run.key, first.start, run.stop, self._reduction(first.values, row))
                runs.append(run)
        self._open_run = runs.pop() if runs and not is_last else None
        return runs
