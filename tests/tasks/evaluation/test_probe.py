import base64
import re
import shutil

import numpy as np
import pytest

import cpc
from cpc.tasks.evaluation import probe
from cpc.tasks.evaluation.probe_result import ProbeResult
from cpc.utils.files import read_json, write_json
from support import read_rows


def test_probe_scores_frames_beside_baselines(run, corpus):
    result = cpc.probe(run, corpus, corpus / "phones.csv", folds="none")
    assert list(result.accuracy) == [
        "majority",
        "MFCC",
        "untrained",
        "pretrained:speech",
        "trained",
    ]
    assert (result.unit, result.split) == ("frame", "by group")
    for name in ("MFCC", "trained"):
        assert result.accuracy[name].value > result.accuracy["majority"].value + 0.3
    assert 0 < result.test_items_pretrained <= result.test_items == 4
    assert "was pretrained on" in str(result)
    assert "cannot be judged on one test group" in str(result)


def test_probe_scores_shuffled_labels_at_chance(run, corpus, tmp_path):
    rows = read_rows(corpus / "phones.csv")
    labels = np.random.default_rng(0).choice(list("abcd"), len(rows))
    lines = [f"{r['id']},{r['start']},{r['end']},{x}" for r, x in zip(rows, labels, strict=True)]
    (tmp_path / "shuffled.csv").write_text("\n".join(["id,start,end,label", *lines]))
    assert cpc.probe(run, corpus, tmp_path / "shuffled.csv").accuracy["trained"].value < 0.35


def test_probe_reads_item_labels_from_column_or_directory(run, corpus):
    by_column, by_directory = (cpc.probe(run, corpus, labels) for labels in ("Speaker", "folders"))
    assert (by_column.unit, by_column.classes, by_column.split) == (
        "item",
        5,
        "5 folds by recording",
    )
    assert by_column.accuracy == by_directory.accuracy
    with pytest.raises(cpc.CPCError, match="id, path, speaker, folders"):
        cpc.probe(run, corpus, "age")


def test_probe_without_pooling_agrees_between_run_and_stored_features(
    run, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(probe, "MAX_FEATURE_VALUES", 64 * 1000)
    result = cpc.probe(run, corpus, "speaker", pool="none", folds="none")
    assert (result.unit, result.classes, result.split) == ("frame", 5, "by recording")
    assert 500 < result.examples["train"] <= 1000
    assert result.accuracy["MFCC"].value > result.accuracy["majority"].value + 0.2
    cpc.extract(run, corpus, tmp_path / "out")
    stored = cpc.probe(tmp_path / "out", None, "speaker", pool="none", folds="none")
    assert stored.accuracy["features"].value == pytest.approx(
        result.accuracy["trained"].value, abs=0.03
    )
    assert "Pretraining" not in str(stored)


def test_report_is_self_contained_and_escapes_labels(run, corpus, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "<b>data")
    labels = (data / "phones.csv").read_text().replace(",a\n", ",<script>$x^$\n")
    (data / "phones.csv").write_text(labels)
    page = cpc.report(run, data, data / "phones.csv").read_text()
    sources = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', page)
    images = "".join(base64.b64decode(source).decode() for source in sources)
    assert page.count("src=") == len(sources) == 5
    assert "<td>&lt;script&gt;$x^$</td>" in page
    assert "predicted class" in images
    assert "<td>MFCC</td>" in page
    assert "&lt;b&gt;data" in page
    assert "&lt;script&gt;$x^$" in images
    assert "<script>" not in page + images


@pytest.mark.usefixtures("small_feature_map")
def test_report_needs_no_probe_and_does_not_overwrite_unrelated_file(run):
    assert "have not been probed" in cpc.report(run).read_text()
    with pytest.raises(cpc.CPCError, match="did not make it"):
        cpc.report(run, out=run / "config.json")


def write_features(directory, speaker_count, item_count=12):
    """Write noisy features of two classes, and return the rows of their manifest."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    rows = []
    for speaker in range(speaker_count):
        for index in range(item_count):
            name = f"s{speaker}-{index}.npy"
            np.save(directory / name, rng.normal(index % 2, 2, (4, 3)))
            rows.append(f"{name},{'ab'[index % 2]},s{speaker}")
    return rows


def probe_features(directory, rows, header="path,kind,speaker", **options):
    text = "\n".join([header, *rows])
    (directory / "manifest.csv").write_text(text, options.get("encoding"))
    return cpc.probe(directory, None, "kind", frame_rate=10, **options)


def test_unreadable_items_do_not_affect_probe_split(tmp_path):
    rows = write_features(directory := tmp_path / "features", 5)
    expected = probe_features(directory, rows, "path,kind,note")
    for index in range(9):
        (directory / f"x{index}.npy").write_bytes(b"")
        rows.append(f"x{index}.npy,a,s0")
    actual = probe_features(directory, rows, "path,kind,note")
    assert len(actual.skipped) == 9
    assert (actual.accuracy, actual.examples) == (expected.accuracy, expected.examples)


def test_probe_rejects_declared_test_split_without_readable_items(tmp_path):
    directory = tmp_path / "features"
    rows = [f"{row},train" for row in write_features(directory, 1)]
    (directory / "x.npy").write_bytes(b"")
    with pytest.raises(cpc.CPCError, match="none of the labeled items in the test split"):
        probe_features(directory, [*rows, "x.npy,a,s0,test"], "path,kind,note,split")


@pytest.mark.parametrize("splits", [("", ""), ("train", "valid"), ("train", "test")])
def test_probe_does_not_train_on_copies_of_test_items(tmp_path, splits):
    rng = np.random.default_rng(0)
    rows = []
    for index in range(120):
        features, label = rng.normal(size=(2, 200)), rng.choice(["a", "b"])
        np.save(tmp_path / f"{index}.npy", features)
        rows.append(f"{index}.npy,{label},{splits[0]}")
        if index < 90:
            np.save(tmp_path / f"copy{index}.npy", features)
            rows.append(f"copy{index}.npy,{label},{splits[1]}")
    result = probe_features(tmp_path, rows, "path,kind,split")
    assert result.accuracy["features"].value < 0.7
    assert "duplicates of test items" in result.split


def test_probe_with_one_test_group_names_it_and_has_wide_interval(tmp_path):
    rows = write_features(directory := tmp_path / "features", 4, item_count=100)
    result = probe_features(directory, rows, folds="none")
    (group,) = result.test_groups
    assert f"1 unseen group of the column 'speaker': {group}." in str(result)
    assert result.accuracy["features"].high - result.accuracy["features"].low > 0.8
    ungrouped = probe_features(directory, rows, "path,kind,note").accuracy["features"]
    assert ungrouped.high - ungrouped.low < 0.3


def test_probe_reads_manifest_in_given_encoding(tmp_path):
    rows = [row.replace(",s", ",Иван") for row in write_features(tmp_path / "features", 4)]
    result = probe_features(tmp_path / "features", rows, encoding="cp1251")
    assert result.test_groups[0].startswith("Иван")


def test_probe_result_loads_without_optional_fields(tmp_path):
    rows = write_features(tmp_path / "features", 4)
    probe_features(tmp_path / "features", rows).save(path := tmp_path / "probe.json")
    optional = re.compile("group|fold|task|balanced|r2|error|precision|per_class|confusion")
    write_json(path, {k: v for k, v in read_json(path).items() if not optional.search(k)})
    result = ProbeResult.load(path)
    assert result.test_groups == []
    assert "Accuracy" in str(result)
