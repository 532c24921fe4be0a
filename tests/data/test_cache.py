import os

import numpy as np
import pytest

import cpc
from cpc.data.cache import directory
from cpc.data.cache.builder import cache_items
from cpc.data.corpus.discovery import find_corpus
from cpc.modality.items import Item
from cpc_plugins.speech.modality import SpeechModality
from support import generate_noise, write_audio


def read_samples(clip):
    out = np.zeros((clip.length, 1), np.float16)
    clip.read_into(out, 0)
    return out[:, 0]


def test_cache_items_decodes_file_once(tmp_path, monkeypatch):
    items = [Item("a", write_audio(tmp_path / "a.wav"))]
    cache_items(items, SpeechModality())
    monkeypatch.setattr(SpeechModality, "read", lambda *_: pytest.fail("decoded again"))
    (clip,), _ = cache_items(items, SpeechModality())
    np.testing.assert_allclose(read_samples(clip), generate_noise(1), atol=3e-4)


def test_cache_items_detects_edit_with_same_size_and_mtime(tmp_path):
    path = write_audio(tmp_path / "a.wav")
    cache_items([Item("a", path)], SpeechModality())
    before = path.stat()
    write_audio(path, seed=1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (clip,), _ = cache_items([Item("a", path)], SpeechModality())
    np.testing.assert_allclose(read_samples(clip), generate_noise(1, seed=1), atol=3e-4)


def test_read_into_raises_for_truncated_cache_file(tmp_path):
    (clip,), _ = cache_items([Item("a", write_audio(tmp_path / "a.wav"))], SpeechModality())
    os.truncate(clip.source.path, 1000)
    with pytest.raises(cpc.CPCError, match="truncated"):
        read_samples(clip)


def test_cache_key_includes_modality_settings(tmp_path):
    items = [Item("a", write_audio(tmp_path / "a.wav"))]
    lengths = [
        cache_items(items, SpeechModality(sample_rate=rate))[0][0].length
        for rate in (16_000, 8_000)
    ]
    assert lengths == [16_000, 8_000]


def test_cache_key_includes_modality_source(tmp_path, plugins):
    source = """
from cpc.kit import Recording, Signal, hookimpl
class Reader(Signal):
    suffixes = frozenset({".py"})
    def load(self, path):
        return Recording([0.0] * LENGTH)
@hookimpl
def register_modalities(register):
    register("mine", Reader)
"""
    items = [Item("a", write_audio(tmp_path / "a.wav"))]
    for length in (3, 4):
        (tmp_path / "mine.py").write_text(source.replace("LENGTH", str(length)))
        cpc.add_plugin(tmp_path / "mine.py")
        assert cache_items(items, plugins.load_target("modality", "mine")())[0][0].length == length
    notebook = {"__name__": "a notebook"}
    exec(source, notebook)
    for notebook["LENGTH"] in (5, 6):
        items = find_corpus(items[0].path, notebook["Reader"]()).items
        assert cache_items(items, notebook["Reader"]())[0][0].length == notebook["LENGTH"]


@pytest.mark.parametrize("offset", [0, 39, 47])
def test_cache_items_rebuilds_file_with_damaged_header(tmp_path, offset):
    items = [Item("a", write_audio(tmp_path / "a.wav"))]
    (expected,), _ = cache_items(items, SpeechModality())
    with open(expected.source.path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff")
    (actual,), _ = cache_items(items, SpeechModality())
    assert (actual.source.source_digest, actual.length) == (expected.source.source_digest, 16_000)


def test_unwritable_cache_falls_back_unless_configured(tmp_path, monkeypatch, messages):
    items = [Item("a", write_audio(tmp_path / "a.wav"))]
    monkeypatch.setenv("CPC_CACHE", str(tmp_path / "a.wav/cache"))
    with pytest.raises(cpc.CPCError, match="CPC_CACHE"):
        cache_items(items, SpeechModality())
    monkeypatch.delenv("CPC_CACHE")
    monkeypatch.setattr(directory, "user_cache_path", lambda _: tmp_path / "a.wav/cache")
    assert cache_items(items, SpeechModality())[0][0].length == 16_000
    assert "Set CPC_CACHE" in messages.text
