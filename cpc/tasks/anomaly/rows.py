"""The mapping of per-frame anomaly scores to the rows of the input tables."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from cpc.errors import CPCError
from cpc.modality.base import Modality
from cpc.tasks.anomaly.results import AnomalyResult, AnomalyScores, build_score_columns

type RowScores = tuple[NDArray[np.intp], AnomalyScores]
"""The indices of an item's rows in their table, and the scores of those rows."""


def check_rows_supported(modality: Modality) -> None:
    """Raise `CPCError` unless `modality` implements `locate_rows`."""
    if type(modality).locate_rows is Modality.locate_rows:
        raise CPCError(f"`rows` needs a model that reads tables, not {modality.name}")


def select_row_scores(scores: AnomalyScores, modality: Modality) -> RowScores:
    """Give each of an item's rows the scores of the frame that is nearest in time."""
    indices, times = modality.locate_rows(scores.item)
    frames = ((scores.times[1:] + scores.times[:-1]) / 2).searchsorted(times)
    arrays = scores.values[frames], scores.causes[frames], scores.channel_values[frames]
    return indices, AnomalyScores(scores.item, times, *arrays)


def build_row_table(item_rows: Sequence[RowScores], result: AnomalyResult) -> pd.DataFrame:
    """Return `AnomalyResult.rows`, in which each file's rows have their original order."""
    tables = []
    for _, file_rows in groupby(item_rows, lambda rows: rows[1].item.path):
        table = pd.concat(_build_item_table(*rows, result) for rows in file_rows)
        # Indices repeat if each series has its own rows, as the sheets of a workbook do.
        tables.append(table.sort_index() if table.index.is_unique else table)
    return pd.concat(tables)


def _build_item_table(
    indices: NDArray[np.intp], scores: AnomalyScores, result: AnomalyResult
) -> pd.DataFrame:
    arrays = scores.values, scores.causes, scores.channel_values
    columns = build_score_columns(*arrays, result.threshold, result.causes, result.channels)
    keys = {"id": scores.item.id, "time": scores.times.round(9), "timestamp": scores.timestamps}
    return pd.DataFrame(keys | columns, pd.Index(indices, name="row"))
