"""Graphs with a head, run by ONNX's reference evaluator, give the probabilities of `predict`."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import cpc
from cpc.cli.main import main
from cpc.exporting.heads import build_export_head
from cpc.inference.pooling import STATISTICS, RunningStatistics
from support import SAMPLE_RATE, build_random_classifier, build_random_recognizer, generate_noise

AUDIO = generate_noise(0.41) * np.linspace(0, 1, 6560, dtype=np.float32)
CHUNKS = np.split(AUDIO, [0, 5, 2000, 2001, 2320, 2640, 5000, len(AUDIO)])
assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0, strict=True)


def run_stream_graph(path):
    graph = onnx.load(path)
    evaluator = ReferenceEvaluator(graph)
    state = {"pending": np.zeros((1, 0), np.float32)}
    for value in graph.graph.input[3:]:
        shape = [axis.dim_value or 1 for axis in value.type.tensor_type.shape.dim]
        state[value.name] = np.zeros(shape, np.float32)
    outputs = []
    for chunk in CHUNKS:
        inputs = {"waveform": chunk[None], "last": np.array([chunk is CHUNKS[-1]])}
        output, *after = evaluator.run(None, inputs | state)
        state = dict(zip(state, after, strict=True))
        outputs.append(output)
    return outputs


def test_pooled_head_equals_running_statistics_after_every_chunk():
    classifier = build_random_classifier("-".join(STATISTICS), "regression")
    head = build_export_head(classifier)
    state = head.initial_state(1)
    statistics = RunningStatistics(STATISTICS)
    frames = torch.randn(1, 300, 8) + torch.linspace(-4, 4, 8)
    for chunk in frames.tensor_split([3, 4, 100], dim=1):
        output, state = head(chunk, state)
        vector = statistics.add_frames(chunk[0].numpy()).compute_vector()
        assert_close(output.numpy(), classifier.compute_scores(vector[None]))


def test_export_command_includes_head_of_saved_classifier(tmp_path):
    build_random_classifier("mean-std").save(tmp_path / "classifier")
    assert main(["export", str(tmp_path / "classifier"), "--out", str(tmp_path / "a.onnx")]) == 0
    graph = onnx.load(tmp_path / "a.onnx")
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert json.loads(metadata["classes"]) == ["a", "b", "c"]
    clips = np.stack([AUDIO[::-1], AUDIO])
    (actual,) = ReferenceEvaluator(graph).run(["probabilities"], {"waveform": clips})
    expected = cpc.Classifier.load(tmp_path / "classifier").predict(AUDIO, SAMPLE_RATE)
    assert_close(actual[1:], expected.probabilities)


def test_classifier_stream_graph_equals_python_stream(tmp_path):
    classifier = build_random_classifier("mean-std")
    outputs = run_stream_graph(cpc.export(classifier, tmp_path / "a.onnx", stream=True))
    stream = classifier.stream(SAMPLE_RATE)
    for chunk, actual in zip(CHUNKS[:-1], outputs, strict=False):
        expected = stream.push(chunk).probabilities
        assert_close(actual, expected if len(expected) else np.zeros((1, 3), np.float32))
    assert_close(outputs[-1], classifier.predict(AUDIO, SAMPLE_RATE).probabilities)


def test_recognizer_stream_graph_equals_prediction(tmp_path):
    recognizer = build_random_recognizer(4, "tokens")
    outputs = run_stream_graph(cpc.export(recognizer, tmp_path / "a.onnx", stream=True))
    expected = recognizer.predict(AUDIO, SAMPLE_RATE).probabilities
    assert_close(np.concatenate(outputs, axis=1)[0], expected)


@pytest.mark.parametrize("layer", [None, "latent"])
def test_head_is_omitted_with_layer_or_with_warning(tmp_path, plugins, messages, layer):
    def record_options(model, path, layer=None, classifier=None):
        path.write_text(f"{layer} {classifier}")

    cpc.register("exporter", "options", record_options)
    build_random_classifier("mean").save(directory := tmp_path / "classifier")
    run = directory if layer else cpc.load(directory)
    path = cpc.export(run, tmp_path / "a", format="options", layer=layer)
    assert path.read_text() == f"{layer} None"
    assert ("without its head" in messages.text) == (layer is None)
