import errno
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from cpc import CPCError
from cpc.cli.main import main
from cpc.data.cache import builder as building
from cpc.data.cache.builder import cache_items
from cpc.data.cache.sources import CachedSource, OnDemandSource
from cpc.modality.items import Item
from cpc_plugins.speech.modality import SpeechModality
from support import write_audio

SPEECH = SpeechModality(name="speech")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CPC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/decoded"


@pytest.fixture
def items(tmp_path):
    """Of 32 kB each when decoded."""
    return [Item(str(n), write_audio(tmp_path / f"{n}.wav", seed=n)) for n in range(6)]


def get_source_types(items):
    return [type(clip.source) for clip in cache_items(items, SPEECH)[0]]


def read_window(clip, start):
    out = np.zeros((5000, 1), np.float16)
    clip.read_into(out, start)
    return out


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_on_demand_windows_equal_cached_windows(tmp_path, monkeypatch, rate):
    path = write_audio(tmp_path / "a.flac", 5, rate=rate)
    items = [Item("a", path), Item("b", path, 0.7, 4.2)]
    with monkeypatch.context() as patch:
        patch.setenv("CPC_CACHE_GB", "0")
        direct = cache_items(items, SPEECH)[0]
    for on_demand, cached in zip(direct, cache_items(items, SPEECH)[0], strict=True):
        assert (type(on_demand.source), type(cached.source), on_demand.length) == (
            OnDemandSource,
            CachedSource,
            cached.length,
        )
        for start in -100, 16_001, 33_333, on_demand.length - 4000:
            np.testing.assert_allclose(
                read_window(on_demand, start), read_window(cached, start), atol=3e-4
            )
    write_audio(path, 5, seed=1, rate=rate)
    with pytest.raises(CPCError, match="has changed"):
        read_window(direct[0], 0)


def test_oversized_corpus_is_read_on_demand(items, monkeypatch, messages):
    monkeypatch.setattr(building, "_SIZE_ESTIMATE_FILE_COUNT", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=2e9 + 1e5))
    assert get_source_types(items) == [CachedSource] + [OnDemandSource] * 5
    assert "about 160.0 kB" in messages.text
    monkeypatch.setattr(SpeechModality, "read", lambda *_: pytest.fail("decoded again"))
    assert get_source_types(items) == [CachedSource] + [OnDemandSource] * 5


def test_quota_error_falls_back_to_on_demand_sources(items, monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(building, "to_cache_dtype", over_quota)
    assert get_source_types(items) == [OnDemandSource] * 6


def test_cache_items_decodes_only_missing_or_damaged_files(items, monkeypatch):
    with open(cache_items(items[:4], SPEECH)[0][0].source.path, "r+b") as file:
        file.truncate(1000)
    read, seen = SpeechModality.read, []
    monkeypatch.setattr(
        SpeechModality, "read", lambda self, item: seen.append(item.id) or read(self, item)
    )
    assert get_source_types(items * 2) == [CachedSource] * 12
    assert sorted(seen) == ["0", "4", "5"]


def test_cache_clear_keeps_leased_directory_and_foreign_files(items, cache, capsys):
    clips = cache_items(items, SPEECH)[0]
    cache_items(items[:1], SpeechModality(name="speech", sample_rate=8000))
    (directory,) = {path.parent for path in cache.glob("*/.*lease")}
    foreign_files = [next(directory.glob("*/")) / "notes.txt", cache / "mine/ab" / ("0" * 32)]
    for path in foreign_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert main(["cache"]) == 0
    assert f"{directory.name}: 6 items, 192.3 kB" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 1
    assert list(cache.glob("speech*")) == [directory]
    assert read_window(clips[0], 0).any()
    del clips
    (directory / f".{'0' * 32}.cpc-lease").touch()  # As a killed job leaves it.
    assert main(["cache", "clear", "speech"]) == 0
    assert {path for path in cache.glob("*/**") if path.is_file()} == set(foreign_files)
