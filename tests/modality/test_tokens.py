"""`Tokens`, through the manual's FASTA plugin and through data in memory."""

import gzip
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cpc
from cpc.cli.main import main
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import make_source_item
from cpc.kit import Recording, Tokens, build_config, read_first_samples
from cpc.nn.embedding import NgramCounts
from support import write_motif_fasta

DOCS = Path(__file__).parents[2] / "docs"
FASTA_PLUGIN = DOCS / "fasta.py"


class Events(Tokens):
    suffixes = frozenset({".log"})

    def load(self, path):
        return Recording(path.read_text().split())


def make_item(samples):
    recording = samples if isinstance(samples, Recording) else Recording(samples)
    return make_source_item(recording, None, 0)


def fit_modality(samples, **settings):
    return Events(**settings).fitted([make_item(samples)])


def read_ids(modality, samples):
    return read_first_samples(modality, make_item(samples), 100)[:, 0].tolist()


@pytest.fixture
def genome(tmp_path, plugins):
    cpc.add_plugin(FASTA_PLUGIN)
    return write_motif_fasta(tmp_path / "a.fa", record_count=20, length=40)


@pytest.mark.parametrize(
    ("samples", "vocabulary", "expected"),
    [
        ("bäab", ("a", "b", "ä"), [2, 3, 1, 2]),
        (b"bab", ("a", "b"), [2, 1, 2]),
        (["open", "close", "open"], ("close", "open"), [2, 1, 2]),
        (pd.Series(["b", "a"], dtype="category"), ("a", "b"), [2, 1]),
        (np.array([3, 0, 3], np.uint8), ("0", "1", "2", "3"), [4, 1, 4]),
        ([2**40 + 1, 2**40, -1], ("-1", str(2**40), str(2**40 + 1)), [3, 2, 1]),
        (Recording(lambda: iter(["ab", "", "a"])), ("a", "b"), [1, 2, 1]),
    ],
)
def test_tokens_are_read_as_ids(samples, vocabulary, expected):
    modality = fit_modality(samples)
    assert modality.vocabulary == vocabulary
    assert read_ids(modality, samples) == expected


def test_rare_and_unseen_tokens_are_unknown(messages):
    modality = fit_modality("aaabbc", vocabulary_size=2)
    assert read_ids(modality, "abcdd") == [1, 2, 0, 0, 0]
    assert "3 of its 5 tokens are not in" in messages.text


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        (np.zeros(3), {}, "floating values"),
        (np.zeros((3, 2), int), {}, r"shape \(3, 2\)"),
        (["a", None], {}, "mixed values"),
        ("", {}, "0 samples"),
        ("acgt", {"vocabulary": ("A", "C")}, "no token of the data"),
    ],
)
def test_fitted_rejects_invalid_tokens(samples, settings, message):
    with pytest.raises(cpc.CPCError, match=message):
        fit_modality(samples, **settings)


def test_tokens_are_not_resampled():
    modality = fit_modality(Recording([1, 2], rate=50))
    with pytest.raises(cpc.ReadError, match="cannot be resampled"):
        read_ids(modality, Recording([1, 2], rate=100))


@pytest.mark.parametrize("hop", [1, 3])
def test_ngram_counts_match_counter(hop):
    ids = torch.randint(5, (60,))
    baseline = NgramCounts(4, hop)
    actual = baseline(ids[None, :, None].float())[0]
    assert len(actual) == baseline.span.count_outputs(len(ids))
    for frame, counts in enumerate(actual.tolist()):
        ngrams = [
            ids[start : start + 4].tolist() for start in range(frame * hop, (frame + 1) * hop)
        ]
        known = ["".join(str(i - 1) for i in ngram[::-1]) for ngram in ngrams if all(ngram)]
        expected = Counter(int(digits, 4) for digits in known)
        assert counts == [expected[bucket] for bucket in range(256)]


def test_fasta_plugin_reads_compressed_records_with_labels(genome, tmp_path):
    genome.unlink()
    (tmp_path / "b.FA.gz").write_bytes(
        gzip.compress(b">x kind=a\r\nac\r\nNT\r\n>y split=test\nG\n")
    )
    (tmp_path / "b.tar.gz").write_bytes(gzip.compress(b"other"))
    modality = build_config("fasta").input
    first, second = find_corpus(tmp_path, modality).items
    assert (first.columns, second.split) == ({"kind": "a"}, "test")
    assert read_first_samples(modality, first, 9)[:, 0].tolist() == [1, 2, 0, 4]


def test_fasta_plugin_is_short_and_passes_checks(genome):
    source = FASTA_PLUGIN.read_text()
    assert len(source.splitlines()) <= 25
    assert source in (DOCS / "tokens.md").read_text()
    assert main(["plugins", "check", str(FASTA_PLUGIN), str(genome)]) == 0


def test_training_learns_motif_that_untrained_network_misses(genome, tmp_path):
    write_motif_fasta(genome, record_count=500, length=100)
    settings = {"training.batch_size": 16}
    model = cpc.train("fasta", genome, tmp_path / "run", steps=250, device="cpu", settings=settings)
    accuracy = cpc.probe(model, genome, "motif").accuracy
    assert accuracy["trained"].value > max(0.85, accuracy["untrained"].value + 0.1)


def test_stream_and_module_equal_encode(genome, tmp_path):
    model = cpc.train("fasta", genome, tmp_path / "run", steps=1, preset="simclr", device="cpu")
    expected = model.encode(Recording("GATTNACA")).values
    stream = model.stream()
    chunks = [stream.push([*"GAT"]), stream.push([*"TNACA"]), stream.flush()]
    np.testing.assert_allclose(np.concatenate([c.values for c in chunks]), expected, atol=1e-5)
    actual, _ = model.module()(torch.tensor([[2.0, 0, 3, 3, -1, 0, 1, 0]]))
    np.testing.assert_allclose(actual[0].detach(), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["window.py", "next_token.py"])
def test_guide_component_passes_checks_in_modality(name, genome, tmp_path, capsys):
    source = re.search(rf"# {name}\n(.*?)```", (DOCS / "plugins.md").read_text(), re.DOTALL)[1]
    (path := tmp_path / name).write_text(source)
    assert main(["plugins", "check", str(path), str(genome), "--modality", "fasta"]) == 0
    assert capsys.readouterr().out.count("ok      saving") == 2


def test_check_plugin_rejects_modality_that_cannot_use_component(plugins):
    cpc.register("frontend", "mine", "cpc.nn.embedding:EmbeddingSettings")
    with pytest.raises(cpc.CPCError, match="reads token ids, not timeseries"):
        cpc.check_plugin("cpc.register", modality="timeseries")
