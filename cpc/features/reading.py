"""Reading one item's features from a file of any supported format."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.errors import ReadError
from cpc.features.kaldi import read_kaldi_rows
from cpc.features.parquet import read_parquet_rows

SUFFIX_BY_FORMAT = {"npy": ".npy", "kaldi": ".ark", "parquet": ".parquet"}


@dataclass(frozen=True, slots=True)
class FeatureLocation:
    """The position of one item's features."""

    path: Path
    offset: int = 0
    """The index of the first row in a shard, or the byte offset in a Kaldi archive."""
    row_count: int | None = None
    """The number of rows in a shard. None selects the whole file."""
    is_vector: bool = False
    """Whether the item has one pooled vector, which is read as a matrix of one row."""
    start_time: float = 0.0
    """The time in the recording, in seconds, at which the features start."""

    def read_array(self) -> NDArray[Any]:
        """Return the features without running any code from the file. `.npy` is memory-mapped.

        Raises:
            ReadError: If the file is missing or damaged, or holds no numeric array.
        """
        try:
            if self.path.suffix == SUFFIX_BY_FORMAT["kaldi"]:
                return read_kaldi_rows(self.path, self.offset, self.is_vector)
            if self.path.suffix == SUFFIX_BY_FORMAT["parquet"]:
                return read_parquet_rows(self.path, self.offset, self.row_count or 0)
            array = self._load_file()
        except OSError as error:
            raise ReadError(error.strerror or str(error)) from error
        array = np.atleast_2d(array) if self.is_vector else array
        return array if self.row_count is None else array[self.offset :][: self.row_count]

    def _load_file(self) -> NDArray[Any]:
        try:
            if self.path.suffix.lower() == ".npy":
                is_small = self.is_vector and self.row_count is None
                array = np.load(self.path, mmap_mode=None if is_small else "r")
            elif isinstance(array := torch.load(self.path, "cpu", weights_only=True), torch.Tensor):
                array = array.float().numpy(force=True)
        except (ValueError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
            raise ReadError("it is damaged, or holds pickled objects") from error
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise ReadError("it is not a single numeric array")
        return np.asarray(array)
