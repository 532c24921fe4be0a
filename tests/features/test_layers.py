"""`extract(layer="all")` and `Features.to_frame`, compared with one layer at a time."""

import json

import numpy as np
import pytest

import cpc
from cpc.features import rows
from cpc.inference.engine import Features
from cpc.tasks.evaluation.source import FeatureSource
from support import build_untrained_model, write_audio


@pytest.mark.parametrize("pool", [None, "mean-std"])
@pytest.mark.parametrize(
    ("encoder_width", "file_format", "layout"),
    [(8, "npy", "stacked"), (16, "npy", "joined"), (8, "kaldi", "joined")],
)
def test_all_layers_match_single_layers(
    tmp_path, monkeypatch, encoder_width, file_format, layout, pool
):
    monkeypatch.setattr(rows, "BUFFER_BYTES", 1000)
    settings = {"encoder.width": encoder_width, "context.width": 8, "context.with_latents": False}
    model = build_untrained_model(settings=settings)
    audio = write_audio(tmp_path / "a.wav")
    out = tmp_path / "out"
    cpc.extract(model, audio, out, layer="all", pool=pool, format=file_format)
    expected = {name: model.encode(audio, layer=name, pool=pool).values for name in model.layers}
    joined = np.hstack([*expected.values()])
    metadata = json.loads((out / "extraction.json").read_text())
    assert (metadata["layout"], [*metadata["layers"]]) == (layout, model.layers)
    for name, (start, stop) in metadata["layers"].items():
        np.testing.assert_array_equal(joined[:, start:stop], expected[name])
    if file_format == "npy":
        array = np.stack([*expected.values()]) if layout == "stacked" else joined
        array = array.squeeze(-2) if pool else array
        np.testing.assert_allclose(np.load(out / "features/a.npy"), array, atol=1e-5, strict=True)
        if pool:
            pooled = np.load(out / "pooled.npy")
            np.testing.assert_allclose(pooled, array[None], atol=1e-5, strict=True)
    for name, values in (expected | {None: joined}).items():
        source = FeatureSource.open(out, None, name, None)
        chunk = next(source.pipeline.encode_items(source.items))
        np.testing.assert_allclose(chunk.values, values, atol=1e-5, strict=True)
    with pytest.raises(cpc.CPCError, match=r"holds only .*context"):
        FeatureSource.open(out, None, "missing", None)


def test_data_frame_has_most_specific_index_and_joins_layers():
    values = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    times = np.array([0.5, 1.5])
    frame = Features(values, times).to_frame()
    assert frame.loc[1.5].tolist() == [3, 4, 5, 9, 10, 11]
    assert (frame.index.name, frame.columns[5]) == ("time", "feature_5")
    timestamps = np.array(["2020-01-01", "2020-01-02"], "datetime64[us]")
    assert Features(values[0], times, timestamps).to_frame().loc["2020-01-02", "feature_0"] == 3
    positions = np.array([[0.5, 0.25], [0.5, 0.75]])
    patches = Features(values[0], times, positions=positions).to_frame()
    assert patches.xs(0.75, level="x").feature_0.tolist() == [3]
