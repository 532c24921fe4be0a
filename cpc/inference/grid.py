"""Batched inference on any number of grids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice, product

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.device import open_worker_pool, set_thread_count
from cpc.errors import ReadError
from cpc.inference.engine import Event, FeatureChunk, InferenceEngine, ItemFailure, SampleStream
from cpc.modality.base import SampleBlock

_CPU_BATCH_PIXELS = 1 << 16
_GPU_BATCH_PIXELS = 1 << 21
_MAX_WORKERS = 16
type _Batch = Iterable[tuple[int, SampleStream]]


@dataclass(frozen=True)
class GridInferenceEngine(InferenceEngine):
    """Yields one chunk per grid, with one row per patch in row-major order."""

    @property
    def has_time_axis(self) -> bool:
        return False

    @property
    def image_size(self) -> int:
        """The side length of the square input, in pixels."""
        return self.modality.sample_shape[0]

    def get_times(self, frame_count: int, start_frame: int = 0) -> NDArray[np.float64]:
        """Return zeros, since a grid has no time axis."""
        return np.zeros(frame_count)

    def get_patch_centers(self) -> NDArray[np.float64]:
        """Return the patch centers along either axis, as fractions of `image_size`."""
        span = self.geometry.span
        offset = span.get_centering_offset(self.image_size)
        starts = offset + span.hop * np.arange(span.count_outputs(self.image_size))
        return np.asarray((starts + span.size / 2) / self.image_size)

    def get_positions(self) -> NDArray[np.float64]:
        return np.array(list(product(self.get_patch_centers(), repeat=2)))

    def encode_streams(self, streams: Iterable[SampleStream]) -> Iterator[Event]:
        """Decode one batch per worker thread. On a CPU, the same worker also encodes it."""
        on_cpu = self.device_config.device.type == "cpu"
        total_threads = torch.get_num_threads()
        batch_size = (_CPU_BATCH_PIXELS if on_cpu else _GPU_BATCH_PIXELS) // self.image_size**2
        queue = batched(enumerate(streams), max(1, batch_size), strict=False)
        first_batches = list(islice(queue, min(total_threads, _MAX_WORKERS)))
        workers = max(1, len(first_batches))
        batches = chain(first_batches, queue)

        def decode_and_encode(batch: _Batch) -> list[Event]:
            set_thread_count(total_threads // workers)
            return self._encode_batch(_decode_batch(batch))

        with open_worker_pool(workers) as pool:
            if on_cpu:
                steps = pool.map(decode_and_encode, batches, buffersize=2 * workers)
            else:
                decoded = pool.map(_decode_batch, batches, buffersize=workers)
                steps = map(self._encode_batch, decoded)
            if on_cpu and workers > 1:  # The caller's threads would spin on the workers' cores.
                set_thread_count(1)
            yield from chain.from_iterable(steps)

    def _encode_batch(self, decoded: dict[int, SampleBlock | ReadError]) -> list[Event]:
        grids = [grid for grid in decoded.values() if not isinstance(grid, ReadError)]
        features = iter(self._forward_grids(np.stack(grids)) if grids else [])
        return [
            ItemFailure(index, grid)
            if isinstance(grid, ReadError)
            else FeatureChunk(index, 0, next(features), is_last=True)
            for index, grid in decoded.items()
        ]

    def _forward_grids(self, grids: SampleBlock) -> list[NDArray[np.float32]]:
        config = self.device_config
        with torch.inference_mode(), config.disable_tf32(), config.autocast():
            features = self.encoder(torch.from_numpy(grids).to(config.device))
            if self.context is not None:
                features = self.context(features, ())[0]
            return list(features.flatten(1, 2).to("cpu", torch.float32).numpy())


def _decode_batch(batch: _Batch) -> dict[int, SampleBlock | ReadError]:
    decoded: dict[int, SampleBlock | ReadError] = {}
    for index, stream in batch:
        try:
            decoded[index] = np.concatenate(list(stream))
        except ReadError as error:
            decoded[index] = error
    return decoded
