from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import homogeneity_score

import cpc
from cpc.cli.main import main
from cpc.modality.recording import Intervals
from cpc.tasks.evaluation import codebook
from cpc.tasks.evaluation.units import compute_bit_rates, compute_purity
from support import write_audio

PHONES = np.tile(np.arange(4), 25).repeat(10)


@pytest.fixture
def features(tmp_path):
    """Four phones, from speakers that differ more than the phones do. `d` has no training data."""
    rng = np.random.default_rng(0)
    manifest = ["path,speaker,split"]
    labels = []
    for name in ["a1", "b1", "c1", "a2", "d2"]:
        offset = 3 * "abcd".index(name[0])
        np.save(tmp_path / name, np.eye(4)[PHONES] + offset + rng.normal(0, 0.02, (1000, 4)))
        manifest.append(f"{name}.npy,{name[0]},{'train' if name[1] == '1' else 'test'}")
        labels += [f"{name},{n / 10},{(n + 1) / 10},{n % 4}" for n in range(100)]
    (tmp_path / "manifest.csv").write_text("\n".join(manifest))
    (tmp_path / "phones.csv").write_text("\n".join(["id,start,end,label", *labels]))
    return tmp_path


def fit_units(features, **options):
    labels, out = features / "phones.csv", features / "out"
    result = cpc.units(features, out=out, k=4, labels=labels, frame_rate=100, **options)
    return result, dict(line.split("\t") for line in Path(result.text).read_text().splitlines())


def test_units_recover_phones_with_group_standardization(features):
    result, text = fit_units(features)
    assert (result.fitted_items, result.scored_items, result.held_out) == (3, 2, True)
    assert vars(result.purity) == pytest.approx({"label": 1, "unit": 1, "information": 1})
    assert (result.bit_rate, result.merged_bit_rate) == pytest.approx((200, 20))
    assert list(text) == ["a1", "b1", "c1", "a2", "d2"]
    assert {len(line.split()) for line in text.values()} == {1000}
    assert fit_units(features, per_speaker=False)[0].purity.label < 0.6


def test_test_split_does_not_affect_training_units(features):
    _, before = fit_units(features)
    for name in ("a2", "d2"):
        np.save(features / name, np.random.default_rng(0).normal(50, 9, (1000, 4)))
    _, after = fit_units(features)
    assert [name for name in before if before[name] != after[name]] == ["a2", "d2"]


def test_reservoir_sample_is_bounded_and_uniform(monkeypatch):
    monkeypatch.setattr(codebook, "RESERVOIR_FRAMES", 1000)
    blocks = ((str(n), np.full((500, 1), n, np.float32)) for n in range(40))
    sample, speakers = codebook._sample_reservoir(blocks, k=2, seed=0)
    assert sample.ravel().tolist() == list(map(float, speakers))
    assert np.bincount(sample.ravel().astype(int) // 10) == pytest.approx([250] * 4, abs=40)


def test_purity_and_bit_rate_match_manual_computation():
    sequence = np.array([0, 0, 1, 1, 2, 2, 2, 2], np.uint16)
    labels = Intervals.of([(0, 5, "a"), (5, 7, "b")], "")
    scores = compute_purity([(sequence, np.arange(8) + 0.5, labels)], 3)
    assert (scores.label, scores.unit) == pytest.approx((6 / 7, 4 / 7))
    assert scores.information == pytest.approx(homogeneity_score([*"aaaaabb"], sequence[:7]))
    assert compute_bit_rates([sequence], 0.5) == pytest.approx((3, 3 / 4 * np.log2(3)))


def test_units_command_rejects_unrelated_directory_and_large_k(features, capsys):
    arguments = ["units", str(features), "--frame-rate", "100", "--k"]
    assert main([*arguments, "4", "--out", str(features)]) == 1
    assert main([*arguments, "4000", "--out", str(features / "out")]) == 1
    assert "exceeds the 3,000 training frames" in capsys.readouterr().err
    assert main([*arguments, "4", "--out", str(features / "out")]) == 0


def test_wrong_frame_rate_raises_or_warns(features, messages):
    labels = features / "phones.csv"
    for score in (
        partial(cpc.units, features, out=features / "out", k=4, labels=labels),
        partial(cpc.probe, features, None, labels),
        partial(cpc.abx, features, items=labels, only="across", subsample=True),
    ):
        with pytest.raises(cpc.CPCError, match="200% as long as the features"):
            score(frame_rate=200)
        for rate in (100, 50):
            messages.clear()
            with suppress(cpc.CPCError):  # These phones form no ABX triple.
                score(frame_rate=rate)
            assert ("as long as the features" in messages.text) == (rate == 50)


@pytest.mark.parametrize("per_speaker", [True, False])
def test_saved_codebook_gives_same_units_to_known_and_new_speakers(features, per_speaker):
    _, expected = fit_units(features, per_speaker=per_speaker)
    manifest = features / "new.csv"
    manifest.write_text("path,speaker\na2.npy,a\nd2.npy,new")
    options = {"out": features / "new", "codebook": features / "out", "frame_rate": 100}
    result = cpc.units(features, manifest, **options)
    assert Path(result.text).read_text() == f"a2\t{expected['a2']}\nd2\t{expected['d2']}\n"
    assert (result.units, result.fitted_items, result.speakers) == (4, 3, 2 * per_speaker)


def test_codebook_applies_only_to_its_model_and_layer(run, tmp_path, capsys):
    data = write_audio(tmp_path / "data/a.wav").parent
    first = cpc.units(run, data, out=tmp_path / "first", k=5)
    cpc.extract(run, data, tmp_path / "features")
    arguments = ["--out", str(tmp_path / "second"), "--codebook", str(tmp_path / "first")]
    assert main(["units", str(tmp_path / "features"), *arguments]) == 0
    assert (tmp_path / "second/units.txt").read_text() == Path(first.text).read_text()
    assert main(["units", str(run), str(data), *arguments, "--layer", "latent"]) == 1
    assert "the layer context, not latent" in capsys.readouterr().err
    valid = {"run": run, "data": data, "out": tmp_path / "third", "codebook": tmp_path / "first"}
    for message, change in {
        "another model": {"run": cpc.load(run).untrained()},
        "has 5 units": {"k": 6},
        "has no codebook.json": {"codebook": data},
        "must differ": {"out": tmp_path / "first"},
    }.items():
        with pytest.raises(cpc.CPCError, match=message):
            cpc.units(**valid | change)
    assert not (tmp_path / "third").exists()
