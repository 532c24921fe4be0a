"""Streaming pooling of frames to one vector per item, per sliding window or per grid."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.errors import CPCError, ReadError
from cpc.inference.device_engine import DeviceInferenceEngine
from cpc.inference.device_pooling import DEVICE_STATISTICS, BatchStatistics
from cpc.inference.engine import Event, FeatureChunk, InferenceEngine, ItemFailure
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.nn.tower import pool_cells
from cpc.utils.logging import show_progress

POSITIVE_MOMENTS = "positive1", "positive2"
"""The mean products of the indicator of positive frames with Legendre polynomials of the time."""
STATISTICS = ("mean", "std", "max", "min", "positive", "crossings", "trend", *POSITIVE_MOMENTS)
_CELL_PATTERN = re.compile(r"([1-9])x\1")
type Frames = NDArray[np.float32]


class RunningStatistics:
    """Per-feature statistics over frames that arrive in chunks, accumulated in float64."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.frame_count = 0
        self.sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(1))
        self.extremes: dict[str, Frames] = {}
        self.first_frame = self.last_frame = np.zeros((0, 0), np.float32)

    def add_frames(self, frames: Frames) -> Self:
        """Accumulate `frames` of shape `(frame_count, width)`, and return `self`."""
        terms = {}
        if not self.frame_count:
            self.first_frame = self.last_frame = frames[:1].copy()
        if {"mean", "std", "trend"} & {*self.names}:
            centered = frames - self.first_frame  # A constant then has a std of exactly 0.
            terms["mean"] = centered.sum(0).astype(np.float64)
            terms["squares"] = np.einsum("tc,tc->c", centered, centered)
            weighted = np.einsum("t,tc->c", np.arange(len(frames), dtype=np.float32), centered)
            terms["time_weighted"] = weighted + self.frame_count * terms["mean"]
        if {"max", "min"} & {*self.names}:
            self.extremes["min"] = np.minimum(self.extremes.get("min", frames[0]), frames.min(0))
            self.extremes["max"] = np.maximum(self.extremes.get("max", frames[0]), frames.max(0))
        if {"positive", "crossings"} & {*self.names}:
            signs = np.concatenate([self.last_frame, frames]) > 0
            terms["positive"] = signs[1:].sum(0, dtype=np.int32)
            terms["crossings"] = (signs[1:] != signs[:-1]).sum(0, dtype=np.int32)
        if {*POSITIVE_MOMENTS} & {*self.names}:  # In float64, these sums are exact.
            times = self.frame_count + 0.5 + np.arange(len(frames))
            terms["time_powers"] = np.vander(times, 3, increasing=True).T @ (frames > 0)
        for name, term in terms.items():
            self.sums[name] = self.sums[name] + term
        self.frame_count += len(frames)
        self.last_frame = frames[-1:].copy()
        return self

    def compute_vector(self) -> Frames:
        """Return the concatenated statistics, with shape `(len(names) * width,)`."""
        count = self.frame_count
        values: dict[str, Any] = {name: total / count for name, total in self.sums.items()}
        if (mean := values.get("mean")) is not None:
            values["mean"] = mean + self.first_frame[0]
            values["std"] = np.sqrt(np.maximum(values["squares"] - mean**2, 0))
            # The trend is the mean product with a ramp from -1 to 1.
            values["trend"] = (2 * values["time_weighted"] - (count - 1) * mean) / count
        if "time_powers" in self.sums:
            values |= compute_positive_moments(self.sums["time_powers"], count)
        values |= self.extremes
        return np.concatenate([values[name] for name in self.names], dtype=np.float32)


def compute_positive_moments(power_sums: Any, frame_count: Any) -> dict[str, Any]:
    """Return `POSITIVE_MOMENTS` from arrays or tensors.

    `power_sums[k]` is the sum of `(index + 0.5) ** k` over the positive frames, for `k` up to 2.
    """
    m0, m1, m2 = (total / frame_count ** (k + 1) for k, total in enumerate(power_sums))
    return dict(zip(POSITIVE_MOMENTS, [2 * m1 - m0, 6 * (m2 - m1) + m0], strict=True))


@dataclass(frozen=True)
class Pooling:
    """Converts an engine's frames to output rows.

    Without `statistics`, each frame is a row. Otherwise a row holds the statistics of one item, or
    of one sliding window of `window` frames.
    """

    engine: InferenceEngine
    statistics: tuple[str, ...] = ()
    window: int | None = None
    hop: int = 1

    @classmethod
    def from_options(
        cls,
        engine: InferenceEngine,
        pool: str | None,
        window: int | None = None,
        hop: int | None = None,
    ) -> Pooling:
        """Validate the user's pooling options.

        Args:
            engine: The source of the frames.
            pool: `"none"`, `"default"`, names from `STATISTICS` joined by hyphens, or cells such as
                `"3x3"` for grids. None means `"default"` if `window` is set or the model pools by
                default, and otherwise `"none"`.
            window: The length of a sliding window in frames, or None to pool whole items.
            hop: The frames between windows. The default is half of `window`.

        Raises:
            CPCError: If an option is invalid or does not apply to the modality.
        """
        is_grid = not engine.has_time_axis
        pool = pool or ("default" if window is not None or engine.pools_by_default else "none")
        default = engine.pooling or (engine.context.pooling if engine.context else None)
        name = (default or engine.modality.pooling) if pool == "default" else pool
        statistics = () if pool == "none" else tuple(name.split("-"))
        if not (is_grid and _CELL_PATTERN.fullmatch(name)) and not {*statistics} <= {*STATISTICS}:
            cells = "cells such as 3x3, " if is_grid else ""
            choices = f"none, default, {cells}or any of {', '.join(STATISTICS)} joined by hyphens"
            raise CPCError(f"`{pool=}` must be {choices}")
        if is_grid and (window or hop):
            raise CPCError("`window` and `hop` need a time axis, but the model reads grids")
        if window is None and hop is None:
            return cls(engine, statistics)
        if not statistics or window is None or min(window, 1 if hop is None else hop) < 1:
            raise CPCError(
                "sliding windows need a `pool` other than none, and a `window` and `hop` of at "
                f"least 1, but got {pool}, {window} and {hop}"
            )
        return cls(engine, statistics, window, hop or max(1, window // 2))

    @property
    def name(self) -> str:
        """The resolved value of the `pool` option."""
        return "-".join(self.statistics) or "none"

    @property
    def cells_per_side(self) -> int:
        """The number of pooling cells along each side of a grid, or 0 for other poolings."""
        return int(self.name[0]) if _CELL_PATTERN.fullmatch(self.name) else 0

    @property
    def per_item(self) -> bool:
        """Whether each item is reduced to one row."""
        return bool(self.statistics) and self.window is None

    @property
    def period(self) -> float:
        """The seconds between consecutive rows."""
        return self.hop * self.engine.period

    @property
    def layer_columns(self) -> dict[str, slice]:
        """The columns of each layer in a row, which are adjacent even if the row is pooled."""
        vector_count = len(self.statistics) or 1
        if self.cells_per_side and (positions := self.engine.get_positions()) is not None:
            vector_count = min(self.cells_per_side**2, len(positions))
        return get_layer_columns(self.engine.layer_widths, vector_count)

    def get_times(self, row_count: int) -> NDArray[np.float64]:
        """Return the times of the first rows in seconds. A window's time is its center."""
        if self.window is None:
            return self.engine.get_times(row_count)
        first_time = self.engine.get_times(1)[0] + (self.window - 1) / 2 * self.engine.period
        return np.asarray(first_time + np.arange(row_count) * self.period)

    def encode_items(self, items: Iterable[Item]) -> Iterator[Event]:
        """Yield chunks of rows, as `InferenceEngine.encode_items` yields chunks of frames.

        If `per_item`, a chunk's `start_frame` is the index of the item's last frame, so that
        `start_frame + len(values)` is still the frame count.
        """
        engine = self.engine
        is_supported = self.per_item and {*self.statistics} <= DEVICE_STATISTICS
        if is_supported and isinstance(engine, DeviceInferenceEngine):
            engine = replace(engine, statistics=BatchStatistics(self.statistics))
        events = engine.encode_items(items)
        if not self.statistics:
            return events
        if self.cells_per_side:
            events = map(self._pool_cells, events)
        elif self.window:
            events = self._pool_windows(events, self.window)
        elif engine is self.engine:  # Otherwise the device has pooled them.
            events = self._pool_items(events)
        return map(self._group_by_layer, events) if len(self.engine.layer_widths) > 1 else events

    def _group_by_layer(self, event: Event) -> Event:
        """Reorder columns that are grouped by statistic or cell, so that they group by layer."""
        if isinstance(event, ItemFailure):
            return event
        widths = self.engine.layer_widths
        indices = np.arange(event.values.shape[1]).reshape(-1, sum(widths.values()))
        order = [indices[:, columns].ravel() for columns in get_layer_columns(widths).values()]
        return replace(event, values=event.values.take(np.concatenate(order), axis=1))

    def _pool_cells(self, event: Event) -> Event:
        if isinstance(event, ItemFailure):
            return event
        patches_per_side = math.isqrt(len(event.values))
        grid = torch.from_numpy(event.values).view(1, patches_per_side, patches_per_side, -1)
        row = pool_cells(grid, self.cells_per_side).numpy()
        return replace(event, start_frame=len(event.values) - 1, values=row)

    def _pool_items(self, events: Iterator[Event]) -> Iterator[Event]:
        unfinished: dict[int, RunningStatistics] = {}
        for event in events:
            statistics = unfinished.pop(event.index, None) or RunningStatistics(self.statistics)
            if isinstance(event, ItemFailure):
                yield event
            elif event.is_last:
                row = statistics.add_frames(event.values).compute_vector()[None]
                yield replace(event, start_frame=statistics.frame_count - 1, values=row)
            else:
                unfinished[event.index] = statistics.add_frames(event.values)

    def _pool_windows(self, events: Iterator[Event], size: int) -> Iterator[Event]:
        # For each item, the index of its next window and the frames that are buffered for it.
        unfinished: dict[int, tuple[int, Frames]] = {}
        for event in events:
            next_window, buffer = unfinished.pop(event.index, (0, None))
            if isinstance(event, ItemFailure):
                yield event
                continue
            frames = event.values if buffer is None else np.concatenate([buffer, event.values])
            offset = event.start_frame + len(event.values) - len(frames)
            starts = range(next_window * self.hop - offset, len(frames) - size + 1, self.hop)
            rows = np.empty((len(starts), len(self.statistics) * frames.shape[1]), np.float32)
            for row, start in enumerate(starts):
                statistics = RunningStatistics(self.statistics)
                rows[row] = statistics.add_frames(frames[start : start + size]).compute_vector()
            if not event.is_last:
                unfinished[event.index] = next_window + len(rows), frames[-size:]
            if event.is_last and not next_window + len(rows):
                reason = f"too short for one window ({len(frames)} frames of {size})"
                yield ItemFailure(event.index, ReadError(reason))
            elif len(rows) or event.is_last:
                yield replace(event, start_frame=next_window, values=rows)


def get_layer_columns(widths: Mapping[str, int], vector_count: int = 1) -> dict[str, slice]:
    """Return each layer's columns in a row that holds `vector_count` vectors of each layer."""
    ends = accumulate(widths.values())
    return {
        name: slice((end - width) * vector_count, end * vector_count)
        for (name, width), end in zip(widths.items(), ends, strict=True)
    }


def stack_layers(values: Frames, layer_columns: Mapping[str, slice]) -> Frames:
    """View `(rows, columns)` as `(layers, rows, width)` if it joins several layers of one width."""
    widths = [columns.stop - columns.start for columns in layer_columns.values()]
    if len(widths) < 2 or len(set(widths)) > 1:
        return values
    return values.reshape(len(values), len(widths), widths[0]).swapaxes(0, 1)


def iter_feature_chunks(
    encoder: InferenceEngine | Pooling,
    items: Sequence[Item],
    skipped: dict[str, SkippedItem],
    title: str = "Encoding",
) -> Iterator[tuple[Item, FeatureChunk]]:
    """Encode `items` with a progress bar, and yield each chunk with its item.

    A chunk's `index` is its item's index in `items`. Items whose id is in `skipped` are not read.
    An item that fails is added to `skipped`, and has no chunk with `is_last`.
    """
    indices = [index for index, item in enumerate(items) if item.id not in skipped]
    finished_count = 0
    with show_progress(title, len(indices)) as update_progress:
        for event in encoder.encode_items(items[index] for index in indices):
            item = items[indices[event.index]]
            if isinstance(event, ItemFailure):
                skipped[item.id] = skip_item(item, event.error)
            else:
                yield item, replace(event, index=indices[event.index])
            finished_count += isinstance(event, ItemFailure) or event.is_last
            update_progress(finished_count)
