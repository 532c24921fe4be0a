"""Default architectures and hyperparameters, as functions of the shape of the training data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_FRAME_RATE = 125
_MIN_FRAMES_PER_ITEM = 64
_MAX_WINDOW_FRAMES = 512
_FRAMES_PER_BATCH = 1024
_MIN_PANEL_SERIES = 10
_MAX_FILTER_BANK_FRAMES = 4096
_MAX_FILTER_BANK_CHANNELS = 128
_GRID_BATCH_SIZE = 32
_MAX_TWO_VIEW_WINDOW_FRAMES = 128
_TWO_VIEW_GRID_BATCH_SIZE = 128


@dataclass(frozen=True)
class Shape:
    """The dimensions of the training data, which `Modality.defaults` and presets receive.

    Attributes:
        lengths: The number of samples in each item. For a grid, that is its number of rows.
        channels: The number of channels.
        rate: Samples per second.
    """

    lengths: NDArray[np.int64]
    channels: int
    rate: float = 1.0


def choose_frame_hop(shape: Shape) -> int:
    """Return the smallest power of two that gives at most `_MAX_FRAME_RATE` frames per second.

    It is reduced if a typical item would have fewer than `_MIN_FRAMES_PER_ITEM` frames.
    """
    exponent = math.ceil(math.log2(shape.rate / _MAX_FRAME_RATE))
    length = max(1, _get_weighted_median_length(shape))
    max_exponent = math.floor(math.log2(length / _MIN_FRAMES_PER_ITEM))
    return 1 << max(0, min(exponent, max_exponent))


def build_sequence_defaults(shape: Shape, hop: int = 1) -> dict[str, Any]:
    """Return CPC settings for sequences, with one frame per `hop` samples, a power of two."""
    total_frames = int(shape.lengths.sum()) // hop
    item_frames = _get_weighted_median_length(shape) // hop
    window = min(max(item_frames, 8), _MAX_WINDOW_FRAMES)
    # With many short series, the context network sees each whole. With a few long ones, its
    # receptive field must be short relative to the data, or no two contexts would be similar.
    has_many_series = (
        len(shape.lengths) >= _MIN_PANEL_SERIES and item_frames <= 4 * _MAX_WINDOW_FRAMES
    )
    receptive_field = item_frames if has_many_series else min(window // 2, total_frames // 32 + 1)
    layer_count = max(3, math.ceil(math.log2(receptive_field + 1)) - 1)
    exponent = hop.bit_length() - 1
    strides = [4] * (exponent // 2) + [2] * (exponent % 2)
    convolutions = {"name": "conv", "kernels": [2 * s for s in strides], "strides": strides}
    predictor = {"steps": min(max(window // 8, 4), 16), "projection": 32, "hidden": 64}
    return {
        "frontend": {"name": "changes"},
        "encoder": {**(convolutions if strides else {"name": "linear"}), "width": 64},
        "context": {"name": "dilated", "width": 128, "layers": layer_count},
        "frames": {"look_ahead": 0},
        "objective": {"name": "cpc", **predictor, "negatives": 64},
        "training": {
            "window": window,
            "batch_size": max(4, _FRAMES_PER_BATCH // window),
            "learning_rate": 2e-3,
            "weight_decay": 0.01,
            "warmup_steps": 20,
            "default_steps": min(max(total_frames // 500, 200), 3000),
            "early_stopping": True,
        },
        "previous": {"training.early_stopping": False},
    }


def build_filter_bank_defaults(shape: Shape) -> dict[str, Any]:
    """Return the section `filter_bank`: it is enabled for many series that are each one example."""
    length = _get_weighted_median_length(shape)
    is_panel = len(shape.lengths) >= _MIN_PANEL_SERIES and length <= _MAX_FILTER_BANK_FRAMES
    if is_panel and shape.channels <= _MAX_FILTER_BANK_CHANNELS:
        return {"filters": 2048, "receptive_field": max(1, length)}
    return {}


def build_grid_defaults(shape: Shape) -> dict[str, Any]:
    """Return CPC settings for grids, with five by five patches at any grid size."""
    size = int(shape.lengths[0])
    patches = {"patch": size * 3 // 8, "stride": max(1, size * 5 // 32)}
    return {
        "frontend": {"name": "scaled"},
        "encoder": {"name": "resnet", **patches, "stem": max(1, size // 16)},
        "context": {"name": "pixelcnn", "width": 64},
        "objective": {"name": "grid-cpc", "negatives": 256},
        "training": {
            "batch_size": _GRID_BATCH_SIZE,
            "learning_rate": 3e-3,
            "weight_decay": 0.05,
            "default_steps": min(max(50 * len(shape.lengths) // _GRID_BATCH_SIZE, 300), 10_000),
        },
    }


def build_two_view_defaults(shape: Shape, hop: int = 1) -> dict[str, Any]:
    """Return two-view overrides for sequences. Windows are short enough to rarely overlap.

    Early stopping is disabled: a few held-out recordings give a two-view loss too few negatives.
    """
    total_frames = int(shape.lengths.sum()) // hop
    item_frames = _get_weighted_median_length(shape) // hop
    window = max(8, min(item_frames, _MAX_TWO_VIEW_WINDOW_FRAMES, total_frames // 16))
    return {"training": {"window": window, "batch_size": 32, "early_stopping": False}}


def build_two_view_grid_defaults(shape: Shape) -> dict[str, Any]:
    """Return two-view overrides for grids. A view is one patch, and a grid is three by three."""
    size = int(shape.lengths[0])
    steps = min(max(100 * len(shape.lengths) // _TWO_VIEW_GRID_BATCH_SIZE, 300), 20_000)
    return {
        "encoder": {"patch": size // 2, "stride": max(1, size // 4)},
        "context": {"name": "none"},
        "objective": {"crop": (0.15, 0.8)},
        "training": {"batch_size": _TWO_VIEW_GRID_BATCH_SIZE, "default_steps": steps},
    }


def _get_weighted_median_length(shape: Shape) -> int:
    """Return the median item length, weighted by length so that short fragments count little."""
    lengths = np.sort(shape.lengths)
    return int(lengths[lengths.cumsum().searchsorted(lengths.sum() / 2)])
