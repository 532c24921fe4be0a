import numpy as np
import pytest
import soundfile
import torch

from cpc.data.cache.builder import cache_items
from cpc.data.loaders import WindowLoader
from cpc.modality.items import Item
from cpc.nn.base import FrameGeometry, Span
from cpc_plugins.speech.modality import SpeechModality

LENGTHS = [100, 1000, 3000, 900]


@pytest.fixture
def loader(tmp_path):
    """Every sample of clip n is n + 1."""
    items = []
    for index, length in enumerate(LENGTHS):
        path = tmp_path / f"{index}.wav"
        soundfile.write(path, np.full(length, index + 1.0), 16_000, "FLOAT")
        items.append(Item(str(index), path, group="ab"[index % 2]))
    clips, geometry = cache_items(items, SpeechModality())[0], FrameGeometry(Span(30, 10), 15)
    return WindowLoader(clips, SpeechModality(), geometry, window=20, batch_size=8, per_group=4)


def test_batch_depends_only_on_seed_and_step(loader):
    first, _, again, reseeded = (
        loader.load_batch(*key) for key in [(0, 5), (0, 6), (0, 5), (1, 5)]
    )
    assert torch.equal(first.positions, again.positions)
    assert not torch.equal(first.positions, reseeded.positions)


def test_row_slice_equals_slice_of_global_batch(loader):
    whole, shard = loader.load_batch(0, 3), loader.load_batch(0, 3, slice(2, 7))
    for name in ("samples", "lengths", "groups", "positions"):
        np.testing.assert_array_equal(getattr(shard, name), getattr(whole, name)[2:7])


def test_windows_stay_within_clip_and_group(loader):
    counts = np.zeros(4)
    for step in range(200):
        batch = loader.load_batch(0, step)
        samples = batch.samples.nan_to_num()
        clips = samples.amax((1, 2)).int() - 1
        assert ((samples == clips[:, None, None] + 1) | (samples == 0)).all()
        assert torch.equal(batch.lengths, torch.where(clips == 0, 10, 20))
        assert (clips.view(2, 4) % 2).diff().eq(0).all()
        np.add.at(counts, clips.numpy(), 1)
    np.testing.assert_allclose(counts / counts.sum(), np.divide(LENGTHS, sum(LENGTHS)), atol=0.05)
