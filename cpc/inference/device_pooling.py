"""The statistics of `RunningStatistics` for a padded batch, on its device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cpc.nn.base import State

DEVICE_STATISTICS = frozenset(["mean", "std", "max", "min", "positive", "crossings", "trend"])
_SUM_NAMES = "mean", "squares", "time_weighted", "positive", "crossings"


@dataclass(frozen=True)
class BatchStatistics:
    """Accumulates the statistics `names` of each row of a batch, without synchronizing.

    The state holds each row's frame count, first frame, last frame, minimum, maximum, and the
    float64 sums of `_SUM_NAMES`. A row with a frame count of 0 has not started.
    """

    names: tuple[str, ...]

    def create_state(self, row_count: int, width: int, device: torch.device) -> State:
        """Return the state of `row_count` rows before their first frame."""
        with device:
            zeros = torch.zeros(row_count, 1, width)
            sums = torch.zeros(row_count, len(_SUM_NAMES), width, dtype=torch.float64)
            counts = torch.zeros(row_count, 1, 1, dtype=torch.int64)
        return counts, zeros, zeros, zeros + torch.inf, zeros - torch.inf, sums

    def add_frames(self, frames: Tensor, lengths: Tensor, state: State) -> State:
        """Return the state after float32 `frames`, `(batch, time, width)`.

        Args:
            frames: The frames after `lengths` may have any value.
            lengths: `(batch,)`, each at least 1. Only a row's final chunk may be padded.
            state: The result of `create_state` or of the previous call.
        """
        counts, first, last, minimum, maximum, sums = state
        lengths = lengths[:, None, None]
        times = torch.arange(frames.shape[1], device=frames.device)[:, None]
        is_padding = times >= lengths
        first, last = (torch.where(counts == 0, frames[:, :1], x) for x in (first, last))
        terms = dict.fromkeys(_SUM_NAMES, torch.zeros_like(sums[:, :1]))

        def sum_frames(values: Tensor) -> Tensor:
            return values.masked_fill(is_padding, 0).sum(1, keepdim=True).double()

        if {"mean", "std", "trend"} & {*self.names}:
            centered = frames - first  # A constant then has a std of exactly 0.
            terms["mean"] = sum_frames(centered)
            terms["squares"] = sum_frames(centered.square())
            terms["time_weighted"] = sum_frames(centered * times) + counts * terms["mean"]
        if {"max", "min"} & {*self.names}:
            chunk_minimum, chunk_maximum = first.where(is_padding, frames).aminmax(dim=1)
            minimum = minimum.minimum(chunk_minimum[:, None])
            maximum = maximum.maximum(chunk_maximum[:, None])
        if {"positive", "crossings"} & {*self.names}:
            signs = torch.cat([last, frames], dim=1) > 0
            terms["positive"] = sum_frames(signs[:, 1:])
            terms["crossings"] = sum_frames(signs[:, 1:] != signs[:, :-1])
        sums = sums + torch.cat([*terms.values()], dim=1)
        return counts + lengths, first, frames[:, -1:].clone(), minimum, maximum, sums

    def compute_vectors(self, state: State) -> Tensor:
        """Return the concatenated statistics, with shape `(batch, 1, len(names) * width)`."""
        counts, first, _, minimum, maximum, sums = state
        values = dict(zip(_SUM_NAMES, (sums / counts).split(1, dim=1), strict=True))
        mean = values["mean"]
        values |= {
            "mean": mean + first,
            "std": (values["squares"] - mean**2).clamp_min(0).sqrt(),
            "trend": (2 * values["time_weighted"] - (counts - 1) * mean) / counts,
            "min": minimum,
            "max": maximum,
        }
        return torch.cat([values[name].float() for name in self.names], dim=2)
