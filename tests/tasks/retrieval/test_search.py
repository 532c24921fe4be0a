"""Search is exact, and its vector cache is never stale."""

import shutil

import numpy as np
import pytest
import torch

import cpc
from cpc.cli.main import main
from cpc.tasks.retrieval import cosine_index
from support import SAMPLE_RATE, generate_noise, read_rows, write_audio


@pytest.mark.parametrize("queries", [1, 9])
def test_find_nearest_matches_full_sort(monkeypatch, queries):
    monkeypatch.setattr(cosine_index, "_MAX_SCORE_COUNT", 200)
    monkeypatch.setattr(cosine_index, "_BLOCK_ROWS", 16)
    rows, query_vectors = (5 + torch.randn(n, 6) * torch.arange(6) for n in (50, queries))
    cosines, indices = cosine_index.CosineIndex(rows.clone()).find_nearest(query_vectors, 4)
    deviation = rows.std(0, correction=0)
    a, b = (
        (x - rows.mean(0)) / (deviation + 0.1 * deviation.mean()) for x in (query_vectors, rows)
    )
    expected = torch.cosine_similarity(a[:, None], b, dim=2).sort(descending=True)
    assert torch.equal(indices, expected.indices[:, :4])
    torch.testing.assert_close(cosines, expected.values[:, :4])


def test_search_encodes_only_new_and_changed_items(run, corpus, tmp_path, messages):
    data = shutil.copytree(corpus, tmp_path / "data")
    query = data / "voice01/take2.wav"
    first = cpc.search(run, data, query, top=3)
    assert (first.matches[0].source, first.matches[0].similarity) == (str(query), 1)
    assert "Encoding 20 items" in messages.text
    messages.clear()
    assert cpc.search(run, data, query, top=3) == first
    assert "Encoding" not in messages.text
    write_audio(query, seed=5)
    (best,) = (
        cpc.SearchIndex(run, data).search(generate_noise(1, 5), 1, sample_rate=SAMPLE_RATE).matches
    )
    assert "Encoding 1 item," in messages.text
    assert (best.source, best.similarity) == (str(query), pytest.approx(1, abs=1e-3))


def test_cache_is_keyed_by_weights_and_options(run, corpus):
    model = cpc.load(run)
    indexes = [
        cpc.SearchIndex(model, corpus),
        cpc.SearchIndex(model.untrained(), corpus),
        cpc.SearchIndex(model, corpus, layer="latent"),
        cpc.SearchIndex(model, corpus, pool="mean-max"),
    ]
    assert len({index.cosine_index.vectors.sum().item() for index in indexes}) == 4


def test_repeated_items_are_read_from_cache(run, corpus):
    files = sorted(corpus.rglob("*.wav"))[:3] * 2
    fresh, cached = (cpc.SearchIndex(run, files, pool="min").cosine_index.vectors for _ in range(2))
    np.testing.assert_allclose(cached, fresh, atol=1e-5)


def test_search_command_reports_unreadable_file_and_rejects_invalid_query(run, tmp_path, capsys):
    valid_paths, out = (
        [write_audio(tmp_path / f"data/={n}.wav", seed=n) for n in range(3)],
        tmp_path / "o",
    )
    (tmp_path / "data/broken.wav").write_text("not audio")
    command = ["search", str(run), str(tmp_path / "data"), "--query"]
    assert main([*command, str(valid_paths[1]), "--out", str(out)]) == 3
    assert [(row["rank"], row["id"]) for row in read_rows(out)][:1] == [("1", "'=1")]
    assert len(read_rows(out)) == 3
    for arguments in (["missing.wav"], ["some words"], [str(valid_paths[0]), "--pool", "none"]):
        assert main([*command, *arguments]) == 1
    assert "missing.wav does not exist" in capsys.readouterr().err


def test_nearest_neighbor_probe_beats_majority_baseline(run, corpus):
    result = cpc.probe(run, corpus, corpus / "phones.csv", neighbours=True)
    assert result.format_heading().startswith("Nearest-neighbo")
    assert result.accuracy["MFCC"].value > 2 * result.accuracy["majority"].value


def test_damaged_cache_file_is_encoded_again(run, corpus, tmp_path, monkeypatch, messages):
    monkeypatch.setenv("CPC_CACHE", str(tmp_path / "cache"))
    expected = cpc.SearchIndex(run, corpus).cosine_index.vectors
    path = max(
        (p for p in tmp_path.glob("cache/**/*") if p.is_file()), key=lambda p: p.stat().st_size
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 64
    path.write_bytes(content)
    torch.testing.assert_close(cpc.SearchIndex(run, corpus).cosine_index.vectors, expected)
    assert "is damaged" in messages.text
    assert not path.exists()
