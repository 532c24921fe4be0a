"""Batch loaders for windows of sequences, for grids and for pairs.

A batch is a function of the seed and the step alone, so resuming needs no saved generator.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpc.data.cache.sources import Clip, OnDemandSource
from cpc.data.pairs import get_content_key
from cpc.modality.base import Modality, to_float32
from cpc.nn.base import Batch, FrameGeometry
from cpc.utils.logging import show_progress

type Indices = NDArray[np.int64]
type TargetReader = Callable[[Sequence[Clip], Sequence[int], FrameGeometry, int], Tensor]
"""Maps clips, their windows' sample offsets, the geometry and the window to `Batch.targets`."""
_EMBEDDING_BATCH_SIZE = 32
_get_decoder_pool = cache(ThreadPoolExecutor)


class BatchLoader(Protocol):
    """The source of training batches. For pairs, the attributes describe the first column."""

    clips: list[Clip]
    modality: Modality
    batch_size: int
    window_samples: int
    """The number of samples that a window takes from its clip, without padding."""

    def prepare(self) -> None:
        """Do any slow work that the first batch needs, before the time budget starts."""
        return

    def load_batch(self, seed: int, step: int, rows: slice = slice(None)) -> Batch:
        """Return the given `rows` of the global batch for `seed` and `step`."""

    def get_window_loaders(self) -> dict[int, WindowLoader]:
        """Return the loader of each input that has samples, by its index in `Batch.inputs`."""


class WindowLoader(BatchLoader):
    """Samples windows from each clip in proportion to its length. A shorter clip is used whole.

    Args:
        clips: The clips to sample from.
        modality: Gives the shape, dtype and padding value of the samples.
        geometry: The tower's hop and padding.
        window: The window length in frames.
        batch_size: The number of windows in the global batch.
        per_group: The number of consecutive windows that come from one group, such as a speaker.
            A recording without a group is its own group.
    """

    read_targets: TargetReader | None = None
    """If it is set, batches have `targets`."""
    read_host_tensor: Callable[[Indices, Indices], Tensor] | None = None
    """If a `DeviceLoader` sets it, its result for the indices and offsets is `Batch.samples`."""

    def __init__(
        self,
        clips: Sequence[Clip],
        modality: Modality,
        geometry: FrameGeometry,
        *,
        window: int,
        batch_size: int,
        per_group: int,
    ) -> None:
        groups = _assign_ids(clip.item.group or clip.item.recording_key for clip in clips)
        self.order = np.argsort(groups, kind="stable")
        self.clips = [clips[index] for index in self.order.tolist()]
        self.groups = groups[self.order]
        self.lengths = np.array([clip.length for clip in self.clips])
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        self.window = min(window, geometry.count_frames(int(self.lengths.max())))
        self.window_samples = self.window * geometry.hop
        self.padding = geometry.padding
        self.geometry = geometry
        self.modality = modality
        self.batch_size = batch_size
        self.per_group = per_group

    def load_batch(self, seed: int, step: int, rows: slice = slice(None)) -> Batch:
        rng = np.random.default_rng([seed, step])
        indices = self._sample_clip_indices(rng)
        offsets = rng.integers(self.get_max_offsets(indices) + 1)
        return self.read_windows(indices[rows], offsets[rows])

    @property
    def padded_length(self) -> int:
        """The number of samples in a row of a batch."""
        return self.window_samples + sum(self.padding)

    def get_window_loaders(self) -> dict[int, WindowLoader]:
        return {0: self}

    def get_max_offsets(self, indices: Indices) -> Indices:
        """Return the last sample at which a window can start in each of `clips[indices]`."""
        return np.asarray(np.maximum(self.lengths[indices] - self.window_samples, 0))

    def read_windows(self, indices: Indices, offsets: Indices) -> Batch:
        """Read one padded window from each of `clips[indices]`, starting at sample `offsets`."""
        samples = (self.read_host_tensor or self._read_float_samples)(indices, offsets)
        hop = self.geometry.hop
        targets = None
        if self.read_targets:
            clips = [self.clips[index] for index in indices.tolist()]
            targets = self.read_targets(clips, offsets.tolist(), self.geometry, self.window)
        return Batch(
            samples=samples,
            lengths=torch.from_numpy(np.minimum(self.lengths[indices] // hop, self.window)),
            groups=torch.from_numpy(self.groups[indices]),
            positions=torch.from_numpy((self.starts[indices] + offsets) // hop),
            targets=targets,
        )

    def read_cached_samples(self, indices: Indices, offsets: Indices) -> NDArray[Any]:
        """Return the samples of `read_windows` in the modality's `cache_dtype`."""
        shape = len(indices), self.padded_length, *self.modality.sample_shape
        samples = np.empty(shape, self.modality.cache_dtype)
        clips = [self.clips[index] for index in indices.tolist()]
        starts = offsets - self.padding[0]
        samples[(starts < 0) | (starts + shape[1] > self.lengths[indices])] = self.modality.blank
        needs_decoding = any(isinstance(clip.source, OnDemandSource) for clip in clips)
        map_clips = _get_decoder_pool().map if needs_decoding else map
        list(map_clips(Clip.read_into, clips, samples, starts.tolist()))
        return samples

    def _read_float_samples(self, indices: Indices, offsets: Indices) -> Tensor:
        samples = self.read_cached_samples(indices, offsets)
        if samples.dtype != np.float16:  # NumPy converts float16 ten times slower than torch.
            samples = to_float32(samples)
        return torch.from_numpy(samples).float()

    def _sample_clip_indices(self, rng: np.random.Generator) -> Indices:
        """Draw groups, and then clips within each group, both in proportion to their length."""
        group_count = -(-self.batch_size // self.per_group)
        indices = self.ends.searchsorted(rng.integers(self.ends[-1], size=group_count), "right")
        groups = self.groups[indices].repeat(self.per_group)[: self.batch_size]
        group_starts = self.starts[self.groups.searchsorted(groups, "left")]
        group_ends = self.ends[self.groups.searchsorted(groups, "right") - 1]
        return self.ends.searchsorted(rng.integers(group_starts, group_ends), "right")


class GridLoader(WindowLoader):
    """Samples whole grids, without replacement within a batch."""

    def __init__(self, clips: Sequence[Clip], *args: Any, **kwargs: Any) -> None:
        super().__init__(clips, *args, **kwargs)
        self.window_samples = clips[0].length
        self.padding = 0, 0
        self.batch_size = min(self.batch_size, len(clips))

    def _sample_clip_indices(self, rng: np.random.Generator) -> Indices:
        return rng.choice(len(self.clips), self.batch_size, replace=False)


class PairColumnLoader:
    """Loads one column of the pairs.

    Args:
        loader: The loader of the column's clips, given in the order of the pairs.
        encode: A frozen tower. If given, batches hold its embeddings, which are computed once.
    """

    def __init__(self, loader: WindowLoader, encode: Callable[[Batch], Tensor] | None) -> None:
        self.loader = loader
        self.encode = encode
        self.clip_indices = loader.order.argsort()
        clips = (loader.clips[index] for index in self.clip_indices.tolist())
        self.content_ids = _assign_ids(map(_get_clip_content_key, clips))

    def load_batch(self, pairs: Indices, fractions: NDArray[np.float64]) -> Batch:
        """Load the items of `pairs`. `fractions`, in [0, 1), position windows in longer items."""
        groups = torch.from_numpy(self.content_ids[pairs])
        if self.encode:
            no_samples = torch.empty(len(groups), 0)
            return Batch(no_samples, 0 * groups, groups, groups, self.embeddings[groups])
        return replace(self._read_windows(pairs, fractions), groups=groups)

    @cached_property
    def embeddings(self) -> Tensor:
        """The embedding of the center window of each distinct content, by content id."""
        assert self.encode
        distinct_pairs = np.unique(self.content_ids, return_index=True)[1]
        embeddings = []
        with show_progress("Encoding for the frozen tower", len(distinct_pairs)) as update:
            for start in range(0, len(distinct_pairs), _EMBEDDING_BATCH_SIZE):
                pairs = distinct_pairs[start : start + _EMBEDDING_BATCH_SIZE]
                embeddings.append(self.encode(self._read_windows(pairs, np.full(len(pairs), 0.5))))
                update(start)
        return torch.cat(embeddings)

    def _read_windows(self, pairs: Indices, fractions: NDArray[np.float64]) -> Batch:
        indices = self.clip_indices[pairs]
        offsets = (fractions * (self.loader.get_max_offsets(indices) + 1)).astype(np.int64)
        return self.loader.read_windows(indices, offsets)


class PairLoader(BatchLoader):
    """Samples pairs, without replacement within a batch. `Batch.groups` holds content ids."""

    def __init__(self, first: PairColumnLoader, second: PairColumnLoader) -> None:
        self.columns = first, second
        self.clips = first.loader.clips
        self.modality = first.loader.modality
        self.window_samples = first.loader.window_samples
        self.batch_size = min(first.loader.batch_size, len(self.clips))

    def prepare(self) -> None:
        self.load_batch(0, 0)

    def get_window_loaders(self) -> dict[int, WindowLoader]:
        return {i: column.loader for i, column in enumerate(self.columns) if not column.encode}

    def load_batch(self, seed: int, step: int, rows: slice = slice(None)) -> Batch:
        rng = np.random.default_rng([seed, step])
        pairs = rng.choice(len(self.clips), self.batch_size, replace=False)
        first, second = (
            column.load_batch(pairs[rows], rng.random(len(pairs))[rows]) for column in self.columns
        )
        return replace(first, partner=second)


def get_p95_length(clips: Sequence[Clip]) -> int:
    """Return the 95th percentile of the clip lengths, so that outliers do not pad every batch."""
    return int(np.percentile([clip.length for clip in clips], 95, method="higher"))


def _assign_ids(keys: Iterable[Hashable]) -> Indices:
    """Number the distinct keys in order of first occurrence, and return the id of each key."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys])


def _get_clip_content_key(clip: Clip) -> Hashable:
    return get_content_key(clip.item, lambda: clip.source.source_digest)
