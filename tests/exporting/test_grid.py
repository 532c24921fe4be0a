"""Exported graphs of image models give the results of `encode` and `predict`."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import cpc
from support import train_images

IMAGES = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)


@pytest.fixture(scope="module")
def model(image_directory, tmp_path_factory):
    return train_images(image_directory, tmp_path_factory.mktemp("run"), steps=1)


def run_graph(path):
    return ReferenceEvaluator(onnx.load(path)).run(None, {"input": IMAGES})[0]


def test_graph_matches_encode(model, tmp_path):
    actual = run_graph(cpc.export(model, tmp_path / "a.onnx", layer="all"))
    expected = np.concatenate([model.encode(image, layer="all").values for image in IMAGES])
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
    with pytest.raises(cpc.CPCError, match="needs a time axis"):
        cpc.export(model, tmp_path / "a.onnx", stream=True)


def test_classifier_graph_matches_predict(model, image_directory, tmp_path):
    cpc.finetune(model, image_directory, "label", tmp_path / "classifier", frozen=True)
    classifier = cpc.Classifier.load(tmp_path / "classifier")
    actual = run_graph(cpc.export(classifier, tmp_path / "a.onnx"))
    expected = np.concatenate([classifier.predict(image).probabilities for image in IMAGES])
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
