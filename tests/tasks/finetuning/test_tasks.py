"""Regression and multilabel fine-tuning, and the learning rate after pretraining with Muon."""

import json

import numpy as np
import pytest
import soundfile
from sklearn.metrics import average_precision_score, r2_score

import cpc
from cpc.cli.main import main
from cpc.tasks.finetuning.loop import Finetuner
from support import (
    SAMPLE_RATE,
    SMALL_DISTILL,
    build_untrained_model,
    generate_noise,
    make_sensor_log,
    read_rows,
    train_series,
    train_tiny,
)

PITCHES = {"high": 3000, "low": 300, "middle": 1200}
TAG_SETS = ["low", "high", "middle", "low;high", "middle;high", "low;middle"]
TEST_COUNT = 12


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Mixtures of tones, whose `level` is 1000 plus their noise's level in decibels."""
    directory = tmp_path_factory.mktemp("mixtures")
    time = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    rows = ["path,tags,level,split"]
    for index, level in enumerate(np.random.default_rng(0).uniform(-30, -5, 48)):
        tags = TAG_SETS[index % len(TAG_SETS)]
        tones = sum(0.2 * np.sin(2 * np.pi * PITCHES[tag] * time) for tag in tags.split(";"))
        audio = tones + 10 ** (level / 20) * generate_noise(0.25, index)
        soundfile.write(directory / f"{index:02}.wav", audio, SAMPLE_RATE)
        split = "test" if index < TEST_COUNT else "train"
        rows.append(f"{index:02}.wav,{tags},{1000 + level:.3f},{split}")
    (directory / "manifest.csv").write_text("\n".join(rows))
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def model(manifest, tmp_path_factory):
    return train_tiny(manifest, tmp_path_factory.mktemp("run"), steps=0)


def predict_test_split(directory, manifest):
    classifier = cpc.Classifier.load(directory)
    rows = read_rows(manifest)[:TEST_COUNT]
    return rows, [classifier.predict(manifest.parent / row["path"]) for row in rows]


def test_regression_is_inferred_and_predicts_in_target_unit(model, manifest, tmp_path):
    result = cpc.finetune(model, manifest, "level", tmp_path, share=0.75, steps=5)
    (point,) = result.points
    assert (result.task, point.labels) == ("regression", 27)
    assert "Mean absolute error" in str(result)
    assert cpc.load(tmp_path).digest() != model.digest()
    rows, outputs = predict_test_split(tmp_path, manifest)
    values = [output.labels[0] for output in outputs]
    expected = r2_score([float(row["level"]) for row in rows], values)
    assert 0.5 < point.pretrained == pytest.approx(expected, abs=1e-3)
    first = cpc.classify(tmp_path, manifest).predictions[0]
    assert (first.label, first.probability) == (pytest.approx(values[0], abs=1e-2), None)
    assert json.loads((tmp_path / "classifier.json").read_text())["format_version"] == 2
    with pytest.raises(cpc.CPCError, match="`top=2` needs classes"):
        cpc.classify(tmp_path, manifest, top=2)


def test_multilabel_classifier_returns_one_row_per_tag(model, manifest, tmp_path, capsys):
    arguments = ["finetune", model.folder, manifest, "--labels", "tags", "--out", tmp_path]
    assert main([*map(str, arguments), "--task", "multilabel", "--steps", "5"]) == 0
    assert "mAP on 12 test items" in capsys.readouterr().out
    rows, outputs = predict_test_split(tmp_path, manifest)
    targets = [[tag in row["tags"] for tag in PITCHES] for row in rows]
    expected = average_precision_score(targets, [output.probabilities[0] for output in outputs])
    (point,) = json.loads((tmp_path / "results.json").read_text())["points"]
    assert 0.9 < point["pretrained"] == pytest.approx(expected)
    assert outputs[3].labels == [["high", "low"]]
    for top, expected_tags in {None: {"high", "low"}, 3: {*PITCHES}}.items():
        predictions = cpc.classify(tmp_path, manifest.parent / "03.wav", top=top).predictions
        assert {prediction.label for prediction in predictions} == expected_tags

    classifier = cpc.Classifier.load(tmp_path)
    classifier.head.bias.sub_(1000)
    (untagged,) = cpc.classify(classifier, manifest.parent / "03.wav").predictions
    assert (untagged.label, untagged.probability) == ("", None)


def test_regression_on_interval_labels_predicts_each_frame(tmp_path):
    table = make_sensor_log(1200)
    table.assign(load=(3 * table["temp"]).round(3)).to_csv(tmp_path / "log.csv", index=False)
    model = train_series(tmp_path / "log.csv", tmp_path / "run", {"input.labels": "load"})
    result = cpc.finetune(model, tmp_path / "log.csv", "load", tmp_path / "out", steps=3)
    assert result.points[0].metrics["r2"] > 0.8
    predictions = cpc.classify(tmp_path / "out", tmp_path / "log.csv").predictions
    assert r2_score(3 * table["temp"], [prediction.label for prediction in predictions]) > 0.8


def test_finetune_rejects_task_that_does_not_fit(model, manifest, tmp_path):
    with pytest.raises(cpc.CPCError, match="regression needs numbers"):
        cpc.finetune(model, manifest, "tags", tmp_path, task="regression")
    with pytest.raises(cpc.CPCError, match="no `task`"):
        cpc.finetune(model, manifest, "tags", tmp_path, task="multilabel", ctc="tokens")
    with pytest.raises(cpc.CPCError, match="all training labels are the same"):
        cpc.finetune(model, manifest, "level", tmp_path, share=0.01)


@pytest.mark.parametrize(("optimizer", "expected"), [("adamw", 5e-4), ("muon", 2e-4)])
def test_learning_rate_of_muon_is_limited(manifest, tmp_path, monkeypatch, optimizer, expected):
    training = {"training.optimizer": optimizer, "training.learning_rate": 5e-3}
    model = build_untrained_model("distill", SMALL_DISTILL | training)
    rates = []
    monkeypatch.setattr(Finetuner, "run_loop", lambda *args: rates.extend(args[3].values()))
    cpc.finetune(model, manifest, "tags", tmp_path, steps=1)
    assert rates[0] == pytest.approx(expected)
