"""Exported graphs, run by ONNX's reference evaluator, give the features of `encode`."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import cpc
from cpc.cli.main import main
from cpc.exporting import onnx_export
from cpc.utils.files import validate_output_file
from support import SAMPLE_RATE, build_untrained_model, generate_noise

ONE_LAYER = {"encoder.width": 16, "encoder.kernels": 4, "encoder.strides": 1, "context.width": 8}
WAVEFORM = {"encoder.width": 16, "encoder.kernels": (8, 4), "encoder.strides": (4, 2)}


def assert_close(actual, model, audio):
    expected = model.encode(audio, SAMPLE_RATE).values
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, strict=True)


def test_clip_graph_matches_encode_at_any_length(tmp_path):
    model = build_untrained_model(settings=ONE_LAYER | {"context.layers": 2})
    graph = onnx.load(cpc.export(model, tmp_path / "a.onnx"))
    assert {entry.key: entry.value for entry in graph.metadata_props}["hop"] == "160"
    for seconds in (0.01, 0.237):
        clips = np.stack([generate_noise(seconds), generate_noise(seconds, seed=1)])
        assert_close(
            ReferenceEvaluator(graph).run(None, {"waveform": clips})[0][1], model, clips[1]
        )
    validate_output_file(tmp_path / "a.onnx", onnx_export.PRODUCER.encode())


def test_stream_graph_matches_encode_for_any_chunk_size(tmp_path):
    model = build_untrained_model(
        "modified", WAVEFORM | {"context.width": 8, "objective.predictor": {}}
    )
    graph = ReferenceEvaluator(str(cpc.export(model, tmp_path / "a.onnx", stream=True)))
    state = {"pending": np.zeros((1, 0), np.float32)}
    state |= {name: np.zeros((1, 1, 8), np.float32) for name in ("state_0", "state_1")}
    audio, actual = generate_noise(0.02), []
    for index, chunk in enumerate(np.split(audio, [0, 1, 2, 90, 90, 91, 300])):
        inputs = {"waveform": chunk[None], "last": np.array([index == 7])}
        features, *after = graph.run(None, inputs | state)
        state = dict(zip(state, after, strict=True))
        actual.append(features[0])
    assert_close(np.concatenate(actual), model, audio)


def test_export_rejects_invalid_options_and_unrelated_file(run, tmp_path, monkeypatch, capsys):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert main(["export", str(run), "--out", str(notes)]) != 0
    assert "notes.txt exists" in capsys.readouterr().err
    assert notes.read_text() == "mine"
    with pytest.raises(cpc.CPCError, match="does not support `stream`"):
        cpc.export(run, tmp_path / "a.pt", format="cpc-audio", stream=True)
    with pytest.raises(cpc.CPCError, match=r"suffix.*contradicts"):
        cpc.export(run, tmp_path / "a.pt")
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: None)
    with pytest.raises(cpc.CPCError, match=r"pip install.*\[onnx\]"):
        cpc.export(run, tmp_path / "a.onnx")


def test_export_dispatches_to_registered_exporter(run, tmp_path, plugins):
    cpc.register("exporter", "digest", lambda model, path: path.write_text(model.digest()))
    assert cpc.export(run, tmp_path / "a", format="digest").read_text() == cpc.load(run).digest()
