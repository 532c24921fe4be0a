"""Conversion of feature arrays to pandas data frames."""

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from cpc.modality.items import Timestamps


def build_data_frame(
    values: NDArray[np.float32],
    times: NDArray[np.float64],
    timestamps: Timestamps | None,
    positions: NDArray[np.float64] | None,
) -> pd.DataFrame:
    """Return the table of `Features.to_frame`, from the fields of `Features`."""
    if positions is not None:
        index = pd.MultiIndex.from_arrays(positions.T, names=["y", "x"])
    elif timestamps is not None:
        index = pd.Index(timestamps, name="timestamp")
    else:
        index = pd.Index(times, name="time")
    if values.ndim == 3:  # The axes are (layers, rows, width).
        values = np.concatenate(list(values), axis=1)
    return pd.DataFrame(values, index).add_prefix("feature_")
