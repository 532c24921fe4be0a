"""Loading of training windows with little work on the host, for a GPU.

The host draws the windows as it does for a CPU. The device then produces the same float32 samples,
from the corpus in its own memory or from windows that were copied in the cache's dtype.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cpc.data.cache.sources import OnDemandSource, get_sample_bytes
from cpc.data.loaders import BatchLoader, Indices, WindowLoader
from cpc.nn.base import Batch
from cpc.utils.logging import show_progress

_UPLOAD_CHUNK_BYTES = 64 << 20
_DEVICE_DTYPES = {np.dtype(name) for name in ("uint8", "int8", "int16", "float16", "float32")}
"""The cache dtypes that all of torch's kernels support, and that are no larger than float32."""


class CachedDtypeTransfer:
    """Copies the windows of `loader` in the cache's dtype, and converts them on `device`."""

    def __init__(self, loader: WindowLoader, device: torch.device) -> None:
        self.loader = loader
        # CUDA divides by a Python number through its reciprocal, which rounds differently.
        self.max_uint8 = torch.full((), 255.0, device=device)

    def read_host_tensor(self, indices: Indices, offsets: Indices) -> Tensor:
        """Return the CPU tensor that `build_samples` needs for these windows."""
        return torch.from_numpy(self.loader.read_cached_samples(indices, offsets))

    def build_samples(self, tensor: Tensor) -> Tensor:
        """Return float32 windows, given the result of `read_host_tensor` on the device."""
        return tensor / self.max_uint8 if tensor.dtype == torch.uint8 else tensor.float()


class ResidentCorpusTransfer(CachedDtypeTransfer):
    """Holds all clips of `loader` on `device`, and copies three integers per window."""

    def __init__(self, loader: WindowLoader, device: torch.device) -> None:
        super().__init__(loader, device)
        self.corpus = _upload_corpus(loader, device)
        self.window_range = torch.arange(loader.padded_length, device=device)

    def read_host_tensor(self, indices: Indices, offsets: Indices) -> Tensor:
        """Return the corpus indices of each padded window's start, and of its clip's bounds."""
        starts, ends = self.loader.starts[indices], self.loader.ends[indices]
        window_starts = starts + offsets - self.loader.padding[0]
        return torch.from_numpy(np.stack([window_starts, starts, ends], axis=1))

    def build_samples(self, tensor: Tensor) -> Tensor:
        window_starts, clip_starts, clip_ends = tensor.split(1, dim=1)
        indices = window_starts + self.window_range
        is_padding = (indices < clip_starts) | (indices >= clip_ends)
        blank_index = len(self.corpus) - 1
        return super().build_samples(self.corpus[indices.masked_fill(is_padding, blank_index)])


class DeviceLoader:
    """Divides the work of `loader` between the host and `device`.

    Args:
        loader: It is modified: its batches are then valid only after `complete_batch`.
        device: The device that trains.
        max_resident_bytes: The device memory that the corpus may occupy.
    """

    def __init__(self, loader: BatchLoader, device: torch.device, max_resident_bytes: int) -> None:
        self.device = device
        self.transfers: dict[int, CachedDtypeTransfer] = {}
        """By the index in `Batch.inputs`. Other inputs are float32 already."""
        for index, window_loader in loader.get_window_loaders().items():
            if np.dtype(window_loader.modality.cache_dtype) not in _DEVICE_DTYPES:
                continue
            byte_count = int(window_loader.ends[-1]) * get_sample_bytes(window_loader.modality)
            # A window that is decoded on demand can differ slightly from the whole clip's samples.
            is_cached = not any(isinstance(c.source, OnDemandSource) for c in window_loader.clips)
            if is_cached and byte_count <= max_resident_bytes:
                max_resident_bytes -= byte_count
                self.transfers[index] = ResidentCorpusTransfer(window_loader, device)
            else:
                self.transfers[index] = CachedDtypeTransfer(window_loader, device)
            window_loader.read_host_tensor = self.transfers[index].read_host_tensor

    def complete_batch(self, batch: Batch, input_index: int = 0) -> Batch:
        """Return a batch of `loader` on the device, with its float32 samples, without blocking."""
        partner = batch.partner and self.complete_batch(batch.partner, input_index + 1)
        batch = replace(batch, partner=partner).to(self.device)
        if transfer := self.transfers.get(input_index):
            return replace(batch, samples=transfer.build_samples(batch.samples))
        return batch


def _upload_corpus(loader: WindowLoader, device: torch.device) -> Tensor:
    """Return the concatenated clips on `device`, followed by one sample of `modality.blank`."""
    modality = loader.modality
    sample_count = int(loader.ends[-1])
    chunk_length = min(sample_count, max(1, _UPLOAD_CHUNK_BYTES // get_sample_bytes(modality)))
    buffer = np.full((chunk_length, *modality.sample_shape), modality.blank, modality.cache_dtype)
    host_tensor = torch.from_numpy(buffer)
    corpus = host_tensor.new_empty((sample_count + 1, *modality.sample_shape), device=device)
    corpus[-1] = host_tensor[0]
    with show_progress("Copying the corpus to the device", sample_count) as update_progress:
        for start in range(0, sample_count, chunk_length):
            stop = min(start + chunk_length, sample_count)
            first_index, last_index = loader.ends.searchsorted([start, stop - 1], "right")
            for index in range(first_index, last_index + 1):
                loader.clips[index].read_into(buffer, start - int(loader.starts[index]))
            corpus[start:stop] = host_tensor[: stop - start]
            update_progress(stop)
    return corpus
