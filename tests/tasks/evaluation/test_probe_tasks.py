from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cpc
from cpc.cli.main import main
from cpc.data.corpus.discovery import find_corpus
from cpc.tasks.evaluation import examples, linear_models, probe_models
from cpc.tasks.evaluation.pretrained_baseline import encode_aligned_examples
from cpc.tasks.evaluation.probe_result import ProbeResult
from cpc.tasks.evaluation.scores import load_scores
from support import TINY, build_untrained_model, train_tiny, write_audio

ROW_COUNT = 240


@pytest.fixture
def vectors(tmp_path):
    """A feature directory, its manifest with a column for each task, and its matrix."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(ROW_COUNT, 6))
    noisy = features + 0.5 * rng.normal(size=features.shape)
    columns = {
        "path": [f"{row}.wav" for row in range(ROW_COUNT)],
        "fold": rng.integers(4, size=ROW_COUNT),
        "kind": np.array([*"abc"])[(noisy[:, :3] + np.array([1, 0, 0])).argmax(1)],
        "height": (170 + 10 * noisy[:, 0]).round(2),
        "noise": rng.normal(size=ROW_COUNT),
        "tags": [";".join(np.array([*"xyz"])[row[:3] > 0]) or "[]" for row in noisy],
    }
    (directory := tmp_path / "features").mkdir()
    np.save(directory / "vectors.npy", features)
    pd.DataFrame(columns).to_csv(manifest := tmp_path / "manifest.csv", index=False)
    return directory, manifest, features


def test_fold_column_matches_scikit_learn(vectors):
    directory, manifest, features = vectors
    result = cpc.probe(directory, manifest, "kind")
    table = pd.read_csv(manifest)
    labels = table["kind"].to_numpy(str)
    reference = make_pipeline(StandardScaler(), LogisticRegression(alpha=1))
    expected = cross_val_predict(reference, features, labels, cv=PredefinedSplit(table["fold"]))
    assert (result.folds, result.examples["test"]) == ("fold", ROW_COUNT)
    assert result.chosen["features"] == pytest.approx(1 / (0.75 * ROW_COUNT), rel=0.1)
    assert abs(result.confusion_matrix - metrics.confusion_matrix(labels, expected)).max() <= 2
    balanced = metrics.balanced_accuracy_score(labels, expected)
    assert result.balanced_accuracy["features"].value == pytest.approx(balanced, abs=0.02)
    by_fold = (table["kind"] == expected).groupby(table["fold"].astype(str)).mean().to_dict()
    assert result.per_fold["features"] == pytest.approx(by_fold, abs=0.04)


def test_folds_select_smaller_penalty_for_significant_gain(vectors):
    directory, manifest, _ = vectors
    rng = np.random.default_rng(0)
    signal, nuisance = rng.normal(size=(2, 1000))
    # Only large weights recover `signal` from the difference of the two features.
    np.save(directory / "vectors.npy", np.stack([nuisance, nuisance + 0.008 * signal], 1))
    paths = [f"{row}.wav" for row in range(1000)]
    pd.DataFrame({"path": paths, "kind": signal > 0}).to_csv(manifest, index=False)
    result = cpc.probe(directory, manifest, "kind")
    assert result.chosen["features"] < 1e-3


@pytest.mark.parametrize(
    ("labels", "max_small_rows", "expected_count"),
    [("height", ROW_COUNT, 4), ("height", 100, 1), ("kind", ROW_COUNT, 1)],
)
def test_only_small_folds_repeat_tuning(
    vectors, labels, max_small_rows, expected_count, monkeypatch
):
    monkeypatch.setattr(probe_models, "_MAX_SMALL_ROWS", max_small_rows)
    solver = linear_models.LinearSolver
    with patch.object(
        solver, "search_penalty", autospec=True, side_effect=solver.search_penalty
    ) as search:
        cpc.probe(*vectors[:2], labels)
    assert search.call_count == expected_count


@pytest.mark.parametrize("options", [{}, {"neighbours": True}, {"folds": "none"}])
def test_regression_and_multilabel_beat_constant_predictions(vectors, options, tmp_path):
    regression = cpc.probe(*vectors[:2], "height", **options)
    assert regression.r2["mean"].value <= 0 < 0.5 < regression.r2["features"].value < 0.9
    assert 3 < regression.mean_absolute_error["features"].value < 7
    assert (regression.task, regression.accuracy) == ("regression", {})
    assert cpc.probe(*vectors[:2], "noise", **options).r2["features"].value < 0.05
    multilabel = cpc.probe(*vectors[:2], "tags", **options)
    scores = multilabel.average_precision
    assert scores["chance"].value < 0.65 < 0.8 < scores["features"].value
    assert [*multilabel.per_class] == [*"xyz"]
    for result in regression, multilabel:
        result.save(tmp_path / "result.json")
        assert ProbeResult.load(tmp_path / "result.json") == result


def test_command_accepts_task_and_folds(vectors, capsys):
    arguments = ["probe", *map(str, vectors[:2]), "--labels", "kind"]
    assert main([*arguments, "--task", "multilabel", "--folds", "3"]) == 0
    assert (
        "3 tags, tested on 240 items. Split: 3 folds by recording, ignoring"
        in capsys.readouterr().out
    )
    assert main([*arguments, "--verify", "--folds", "3"]) != 0


def test_folds_encode_each_item_once_and_save_scores(run, corpus, monkeypatch):
    encoded_ids = []
    encode_examples = examples.encode_examples

    def record_items(engine, items, **options):
        encoded_ids.extend(item.id for item in items)
        return encode_examples(engine, items, **options)

    monkeypatch.setattr(examples, "encode_examples", record_items)
    result = cpc.probe(run, corpus, corpus / "phones.csv", rivals=False)
    assert (result.split, len(result.test_groups)) == ("5 folds by group", 5)
    assert len(encoded_ids) == len({*encoded_ids}) == 20
    assert [*result.accuracy] == ["majority", "trained"]
    assert "Pretraining helped" not in str(result)
    (record,) = load_scores(run)
    assert (record.options["folds"], record.metrics["accuracy"]) == ("5", result.accuracy)


@pytest.mark.usefixtures("small_feature_map")
def test_report_shows_last_regression_with_its_data_options(run, corpus, tmp_path):
    paths = sorted(item.path for item in find_corpus(corpus, cpc.load(run).config.input).items)
    table = pd.DataFrame({"clip": paths, "age": ["NA", *range(19)]})
    table.to_csv(manifest := tmp_path / "ages.csv", index=False)
    cpc.probe(run, manifest, "age", task="regression", rivals=False, path_column="clip")
    page = cpc.report(run).read_text()
    assert "<th>R2</th>" in page
    assert "Confusion matrix" not in page


def test_pretrained_baseline_adds_one_row(run, corpus, tmp_path, plugins, messages):
    def probe_speakers(model):
        return cpc.probe(model, corpus, "speaker")

    plugins.entries["pretrained model"] = []
    expected = probe_speakers(run)
    cpc.register(
        "pretrained model", "speech", train_tiny(corpus, tmp_path / "other", steps=1).folder
    )
    actual = probe_speakers(run)
    assert [*actual.accuracy][-2:] == ["pretrained:speech", "trained"]
    assert actual.format_findings()[0] == expected.format_findings()[0]
    assert actual.accuracy.items() > expected.accuracy.items()
    assert "pretrained:speech" not in probe_speakers(tmp_path / "other").accuracy
    cpc.register("pretrained model", "speech", tmp_path / "missing")
    assert probe_speakers(run).accuracy == expected.accuracy
    assert "pretrained:speech is omitted" in messages.text


@pytest.mark.parametrize("reference_period", [0.007, 0.033])
def test_aligned_examples_have_nearest_frames(tmp_path, reference_period, monkeypatch):
    monkeypatch.setattr("cpc.inference.engine.MAX_FRAMES_PER_SLOT", 32)
    model = build_untrained_model(settings=TINY)
    for index in range(3):
        write_audio(tmp_path / f"{index}.wav", seed=index)
    items = find_corpus(tmp_path, model.config.input).items
    times = np.arange(0.0001, 1.05, reference_period)
    item_indices = np.repeat([0, 2], len(times))
    reference = examples.LabeledExamples(
        None, item_indices.astype(str), item_indices, np.tile(times, 2)
    )
    actual = encode_aligned_examples(model.build_engine(), items, reference, "none")
    for index in 0, 2:
        features = model.encode(items[index].path)
        expected = features.values[abs(times[:, None] - features.times).argmin(1)]
        np.testing.assert_allclose(actual.features[item_indices == index], expected, atol=1e-4)
