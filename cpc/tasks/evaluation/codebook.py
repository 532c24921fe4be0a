"""A k-means codebook, fitted on a reservoir sample of frames that are standardized per group."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
lazy from sklearn.cluster import KMeans

from cpc.errors import CPCError
from cpc.inference.pooling import Frames
from cpc.model.checkpoint import load_tensors, save_tensors
from cpc.utils.files import read_json, write_json
from cpc.utils.strings import format_count

type GroupedFrames = Iterable[tuple[str | None, Frames]]
"""Blocks of frames with their group, such as a speaker. None selects the global statistics."""
type _MomentsByGroup = dict[str | None, NDArray[np.float64]]
"""For each group, an array of shape `(3, feature_dim)`: frame count, sum and sum of squares."""

HEADER_FILENAME = "codebook.json"
TENSORS_FILENAME = "codebook.safetensors"
RESERVOIR_FRAMES = 100_000
FRAMES_PER_UNIT = 100
"""The reservoir holds `max(RESERVOIR_FRAMES, FRAMES_PER_UNIT * k)` frames."""
_PRIOR_FRAMES = 100
"""Weight of the global statistics within each group's, which stabilizes those of a small group."""


@dataclass(frozen=True)
class FeatureSpace:
    """Identifies the features that a codebook is valid for. The field names are saved keys."""

    model: str | None
    """The model's digest, or None for the stored features of another program."""
    layer: str | None
    pooling: str
    """The pooling of sliding windows, or `"none"`."""
    period: float

    def describe_difference(self, actual: FeatureSpace) -> str:
        """Say how these features differ from `actual`, or return an empty string."""
        if self.model != actual.model:
            return "another model"
        if self.layer != actual.layer:
            return f"the layer {self.layer}, not {actual.layer}"
        if self.pooling != actual.pooling:
            return f"the pooling {self.pooling}, not {actual.pooling}"
        if not math.isclose(self.period, actual.period):
            return f"{1 / self.period:g} frames per second, not {1 / actual.period:g}"
        return ""


@dataclass(frozen=True)
class _Header:
    """The contents of `codebook.json`."""

    features: FeatureSpace
    fitted_items: int
    speakers: list[str | None]
    """The group of each row of the tensor `statistics`."""
    format: Literal["cpc-codebook"] = "cpc-codebook"
    format_version: Literal[1] = 1


@dataclass(frozen=True)
class Codebook:
    """Centroids in the space of standardized features."""

    centroids: Frames
    """Shape `(k, feature_dim)`."""
    statistics_by_group: dict[str | None, Frames]
    """The mean and the standard deviation of each group, with shape `(2, feature_dim)`."""
    prior: NDArray[np.float64]
    """The moments of `_PRIOR_FRAMES` average training frames, with shape `(3, feature_dim)`."""

    @classmethod
    def fit(cls, train: GroupedFrames, k: int, seed: int) -> Codebook:
        """Fit `k` centroids to the frames of `train`.

        Args:
            train: Training frames.
            k: Number of centroids.
            seed: Seed of the reservoir sample and of k-means.

        Raises:
            CPCError: If `train` has fewer than `k` frames.
        """
        sums: _MomentsByGroup = defaultdict(lambda: np.zeros(1))
        sample, groups = _sample_reservoir(_accumulate_moments(train, sums), k, seed)
        if len(sample) < k:
            raise CPCError(f"`k={k}` exceeds the {format_count(len(sample), 'training frame')}")
        sums[None] = global_sums = np.sum([*sums.values()], axis=0)
        prior = global_sums / global_sums[0] * _PRIOR_FRAMES
        statistics = {group: _compute_mean_and_std(sums[group] + prior) for group in sums}
        for frame, group in zip(sample, groups, strict=True):
            mean, std = statistics[group]
            frame[:] = (frame - mean) / std
        kmeans = KMeans(k, max_iter=100, copy_x=False, random_state=seed).fit(sample)
        return cls(kmeans.cluster_centers_, statistics, prior)

    @classmethod
    def load(cls, directory: Path, features: FeatureSpace) -> tuple[Codebook, int]:
        """Return the codebook in `directory`, and the number of items that it was fitted on.

        Raises:
            CPCError: If it is missing or damaged, or was not fitted on `features`.
        """
        if not (path := directory / HEADER_FILENAME).is_file():
            raise CPCError(f"`codebook={directory}` has no {HEADER_FILENAME}: cpc units writes one")
        try:
            header = TypeAdapter(_Header).validate_python(read_json(path))
        except ValidationError as error:
            raise CPCError(f"{path} is damaged, or needs a later version of cpc") from error
        if difference := header.features.describe_difference(features):
            raise CPCError(f"`codebook={directory}` was fitted on the features of {difference}")
        arrays = {key: t.numpy() for key, t in load_tensors(directory / TENSORS_FILENAME).items()}
        try:
            statistics = dict(zip(header.speakers, arrays["statistics"], strict=True))
            return cls(arrays["centroids"], statistics, arrays["prior"]), header.fitted_items
        except (KeyError, ValueError) as error:
            raise CPCError(f"{directory / TENSORS_FILENAME} does not match {path.name}") from error

    def save(self, directory: Path, features: FeatureSpace, fitted_item_count: int) -> None:
        """Write the files that `load` reads."""
        header = _Header(features, fitted_item_count, [*self.statistics_by_group])
        write_json(directory / HEADER_FILENAME, asdict(header))
        statistics = np.stack([*self.statistics_by_group.values()])
        arrays = {"centroids": self.centroids, "statistics": statistics, "prior": self.prior}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        save_tensors(directory / TENSORS_FILENAME, tensors)

    def add_groups(self, blocks: GroupedFrames) -> Codebook:
        """Return a copy with the statistics of the new groups in `blocks`, and equal centroids."""
        sums: _MomentsByGroup = defaultdict(lambda: self.prior)
        for _ in _accumulate_moments(blocks, sums):
            pass
        statistics = {group: _compute_mean_and_std(moments) for group, moments in sums.items()}
        return replace(self, statistics_by_group=self.statistics_by_group | statistics)

    def quantize_frames(self, group: str | None, frames: Frames) -> NDArray[np.uint16]:
        """Standardize `frames` as those of `group`, and return each frame's nearest centroid."""
        mean, std = self.statistics_by_group.get(group, self.statistics_by_group[None])
        standardized = torch.from_numpy((frames - mean) / std)
        distances = torch.cdist(standardized, torch.from_numpy(self.centroids))
        return distances.argmin(1).numpy().astype(np.uint16)


def _accumulate_moments(blocks: GroupedFrames, sums: _MomentsByGroup) -> GroupedFrames:
    """Yield `blocks` unchanged, and add the moments of each to `sums`."""
    for group, frames in blocks:
        x = frames.astype(np.float64)
        sums[group] = sums[group] + np.broadcast_arrays(
            len(x), x.sum(0), np.einsum("tc,tc->c", x, x)
        )
        yield group, frames


def _sample_reservoir(
    blocks: GroupedFrames, k: int, seed: int
) -> tuple[Frames, NDArray[np.object_]]:
    """Return a uniform sample of bounded size, and the group of each sampled frame."""
    rng = np.random.default_rng(seed)
    capacity = max(RESERVOIR_FRAMES, FRAMES_PER_UNIT * k)
    sample, groups = np.empty((0, 0), np.float32), np.empty(capacity, object)
    frame_count = 0
    for group, frames in blocks:
        if not frame_count:
            sample = np.empty((capacity, frames.shape[1]), np.float32)
        indices = frame_count + np.arange(len(frames))
        slots = np.where(indices < capacity, indices, rng.integers(indices + 1))
        keep_mask = slots < capacity
        sample[slots[keep_mask]], groups[slots[keep_mask]] = frames[keep_mask], group
        frame_count += len(frames)
    return sample[:frame_count], groups[:frame_count]


def _compute_mean_and_std(sums: NDArray[np.float64]) -> Frames:
    """Convert moments to statistics. A constant feature gets a standard deviation of 1."""
    _, mean, mean_square = sums / sums[0]
    variance = mean_square - mean**2
    is_constant = variance <= 1e-12 * mean_square
    return np.array([mean, np.sqrt(np.where(is_constant, 1, variance))], np.float32)
