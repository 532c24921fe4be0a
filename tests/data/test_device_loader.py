"""A `DeviceLoader` gives the batches of the host's loader, bit for bit."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cpc.data import device_loader
from cpc.data.cache.sources import Clip, InMemorySource, OnDemandSource
from cpc.data.device_loader import CachedDtypeTransfer, DeviceLoader, ResidentCorpusTransfer
from cpc.data.loaders import GridLoader, PairColumnLoader, PairLoader, WindowLoader
from cpc.distributed.sharding import BatchShard
from cpc.modality.items import Item
from cpc.nn.base import FrameGeometry, Span
from cpc.training.prefetch import prefetch_batches

CPU = torch.device("cpu")
LENGTHS = [100, 333, 45, 600, 205]


def build_loader(dtype=np.float16, sample_shape=(2,), blank=np.nan):
    """Return a loader of clips that are shorter and longer than a window, or of 8 by 8 grids."""
    is_grid = len(sample_shape) == 2
    rng = np.random.default_rng(0)
    clips = []
    for index, length in enumerate([8] * len(LENGTHS) if is_grid else LENGTHS):
        samples = rng.uniform(0, 256, (length + 7, *sample_shape)).astype(dtype)
        source = InMemorySource(str(index), len(samples), (), samples)
        clips.append(
            Clip(Item(str(index), Path(str(index)), group="ab"[index % 2]), source, length, 4)
        )
    modality = SimpleNamespace(cache_dtype=dtype, sample_shape=sample_shape, blank=blank)
    geometry = FrameGeometry(Span(4, 2), 2) if is_grid else FrameGeometry(Span(30, 10), 15)
    loader_class = GridLoader if is_grid else WindowLoader
    return loader_class(clips, modality, geometry, window=20, batch_size=8, per_group=2)


def build_grid_loader():
    return build_loader(np.uint8, (8, 3), 0)


def build_pair_loader(encode=None):
    columns = PairColumnLoader(build_grid_loader(), encode), PairColumnLoader(build_loader(), None)
    return PairLoader(*columns)


def build_distillation_loader():
    loader = build_loader()
    loader.read_targets = lambda clips, offsets, geometry, window: torch.tensor(offsets)
    return loader


BUILDERS = {
    "float16": build_loader,
    "float32": lambda: build_loader(np.float32, blank=0),
    "uint16": lambda: build_loader(np.uint16, blank=0),
    "grids": build_grid_loader,
    "pairs": build_pair_loader,
    "frozen": lambda: build_pair_loader(lambda batch: batch.samples.flatten(1)),
    "targets": build_distillation_loader,
}


def assert_batches_equal(actual, expected):
    actual_tensors = [tensor.cpu() for tensor in actual.list_tensors()]
    torch.testing.assert_close(
        actual_tensors, expected.list_tensors(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("case", BUILDERS)
@pytest.mark.parametrize("max_resident_bytes", [0, 1 << 20])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_equal_those_of_host_loader(case, max_resident_bytes, device, monkeypatch):
    monkeypatch.setattr(device_loader, "_UPLOAD_CHUNK_BYTES", 500)
    host_loader, loader = BUILDERS[case](), BUILDERS[case]()
    complete_batch = DeviceLoader(loader, torch.device(device), max_resident_bytes).complete_batch
    for step, rows in enumerate([slice(None), slice(1, 4)] * 10):
        actual = complete_batch(loader.load_batch(3, step, rows))
        assert {tensor.device.type for tensor in actual.list_tensors()} == {device}
        assert_batches_equal(actual, host_loader.load_batch(3, step, rows))


def test_corpus_is_resident_only_within_byte_limit():
    grid_bytes = len(LENGTHS) * 8 * 8 * 3
    total_bytes = grid_bytes + sum(LENGTHS) * 2 * 2
    for limit, expected in [
        (grid_bytes - 1, [CachedDtypeTransfer, CachedDtypeTransfer]),
        (total_bytes - 1, [ResidentCorpusTransfer, CachedDtypeTransfer]),
        (total_bytes, [ResidentCorpusTransfer, ResidentCorpusTransfer]),
    ]:
        transfers = DeviceLoader(build_pair_loader(), CPU, limit).transfers
        assert [*map(type, transfers.values())] == expected


def test_corpus_that_is_decoded_on_demand_is_not_resident():
    loader = build_loader()
    loader.clips[0] = replace(loader.clips[0], source=OnDemandSource("", 0, (), None, None, None))
    assert type(DeviceLoader(loader, CPU, 1 << 20).transfers[0]) is CachedDtypeTransfer


@pytest.mark.parametrize(("limit", "dtype"), [(0, torch.float16), (1 << 20, torch.int64)])
def test_host_sends_cached_dtype_or_indices_without_synchronizing(limit, dtype):
    loader = build_loader()
    complete_batch = DeviceLoader(loader, torch.device("meta"), limit).complete_batch
    batch = loader.load_batch(0, 0)
    assert batch.samples.dtype == dtype
    samples = complete_batch(batch).samples
    assert (samples.is_meta, samples.shape, samples.dtype) == (True, (8, 220, 2), torch.float32)


@pytest.mark.gpu
def test_prefetched_batches_are_in_step_order():
    shards = BatchShard.split_batch(8, 2, 0, 1)
    batches = prefetch_batches(build_loader(), shards, 3, 5, torch.device("cuda", 0))
    for step, micro_batches in enumerate(islice(batches, 30), 5):
        for shard, batch in micro_batches.items():
            assert batch.samples.is_cuda
            assert_batches_equal(batch, build_loader().load_batch(3, step, shard.local_slice))
