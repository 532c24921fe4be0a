"""A stream returns the features of the whole recording for any chunking, with low latency."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import cpc
from cpc.kit import Recording, Signal
from support import (
    SAMPLE_RATE,
    build_untrained_model,
    generate_noise,
    make_sensor_log,
    train_series,
)

SMALL = {"encoder.width": 96, "context.width": 32}


def stream_in_chunks(stream, data, cut_count=40):
    """Split `data` at random offsets, including empty and one-sample chunks, and stream it."""
    edges = np.random.default_rng(0).integers(len(data), size=cut_count)
    edges = np.sort([0, 0, 1, 2, *edges, *edges[:3], *edges[:3] + 1, len(data)])
    features = [stream.push(data[start:end]) for start, end in pairwise(edges)]
    return [*features, stream.flush()]


def assert_same_features(chunks, whole):
    values = np.concatenate([chunk.values for chunk in chunks])
    np.testing.assert_allclose(values, whole.values, atol=1e-4, rtol=0, strict=True)
    np.testing.assert_allclose(np.concatenate([chunk.times for chunk in chunks]), whole.times)


@pytest.fixture(scope="module")
def speech():
    return build_untrained_model(settings=SMALL)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return train_series(make_sensor_log(), tmp_path_factory.mktemp("series"))


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 44_101])
def test_stream_equals_encode_at_any_sample_rate(speech, rate):
    audio = generate_noise(0.7, rate=rate)
    assert_same_features(stream_in_chunks(speech.stream(rate), audio), speech.encode(audio, rate))


@pytest.mark.parametrize(
    ("preset", "context", "layer"),
    [
        ("reference", "lstm", "context"),
        ("reference", "gru", "latent"),
        ("default", "transformer", "context"),
    ],
)
def test_stream_equals_encode_for_each_context_network(preset, context, layer):
    model, audio = (
        build_untrained_model(preset, SMALL | {"context.name": context}),
        generate_noise(3),
    )
    whole = model.encode(audio, SAMPLE_RATE, layer=layer)
    assert_same_features(
        stream_in_chunks(model.stream(SAMPLE_RATE, layer=layer), audio, cut_count=12), whole
    )


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 48_000])
def test_stream_latency_is_below_100_ms(speech, rate):
    stream, size, delays = speech.stream(rate), rate // 1000, []
    for pushed in range(size, rate // 4, size):
        delays += list(pushed / rate - stream.push(np.zeros(size)).times)
    look_ahead = speech.network.tower.geometry.look_ahead / SAMPLE_RATE
    assert len(delays) >= 14
    assert max(delays) < min(0.1, look_ahead + 0.01)


def test_stream_accepts_stereo_integers_and_tensors(speech):
    audio = (np.c_[generate_noise(0.5), generate_noise(0.5, seed=1)] * 32768).astype(np.int16)
    whole = speech.encode(audio, SAMPLE_RATE)
    assert_same_features(stream_in_chunks(speech.stream(SAMPLE_RATE), audio), whole)
    stream = speech.stream(SAMPLE_RATE)
    chunks = torch.from_numpy(audio.T).split([4000, 2, 3998], dim=1)
    assert_same_features([*map(stream.push, chunks), stream.flush()], whole)


def test_push_discards_invalid_chunk(speech):
    stream, audio = speech.stream(44_100), generate_noise(0.4, rate=44_100)
    first = stream.push(audio[:9000])
    for chunk, reason in [
        ([np.nan], "NaN"),
        (np.zeros((5, 2)), "began with 1 channel"),
        (np.zeros(5, np.int64), "no known scale"),
        (b"RIFF", "not bytes"),
    ]:
        with pytest.raises(cpc.ReadError, match=reason):
            stream.push(chunk)
    assert_same_features(
        [first, stream.push(audio[9000:]), stream.flush()], speech.encode(audio, 44_100)
    )
    with pytest.raises(cpc.CPCError, match="was flushed"):
        stream.push(audio)


def test_stream_validates_sample_rate(speech):
    assert speech.stream(44_100).flush().values.shape == (0, 32 + 96)
    for rate, reason in [(None, "requires `sample_rate`"), (16, "outside"), (0, "above zero")]:
        with pytest.raises(cpc.ReadError, match=reason):
            speech.stream(rate)


@pytest.mark.parametrize("period", [60, 60.01, 7, 150])
def test_series_stream_equals_encode_at_any_sample_rate(series, period):
    rows = make_sensor_log(300)[["flow", "temp"]].to_numpy(copy=True)
    rows[50:60, 0] = np.nan
    assert_same_features(
        stream_in_chunks(series.stream(1 / period), rows), series.encode(rows, 1 / period)
    )


def test_stream_fills_absent_table_rows(series):
    table = make_sensor_log(100).drop([20, 21, 50])[["temp", "time", "flow"]]
    chunks, whole = stream_in_chunks(series.stream(), table, cut_count=8), series.encode(table)
    assert_same_features(chunks, whole)
    np.testing.assert_array_equal(chunks[-2].timestamps[-1], whole.timestamps[-1])


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (make_sensor_log(30, period="2min"), "give the stream their sample_rate"),
        (make_sensor_log(30, period="20s"), "give the stream their sample_rate"),
        (make_sensor_log(60).drop(range(20, 40)), "20 rows are absent"),
    ],
)
def test_push_rejects_inconsistent_timestamps(series, table, reason):
    with pytest.raises(cpc.ReadError, match=reason):
        series.stream().push(table)


class Waves(Signal):
    suffixes = frozenset({".npy"})

    def load(self, path):
        return Recording(np.load(path), rate=500)


def test_stream_supports_third_party_signal(plugins, tmp_path):
    cpc.register("modality", "waves", Waves)
    samples = np.random.default_rng(0).normal(5, 2, (2000, 2))
    np.save(tmp_path / "a.npy", samples)
    model = cpc.train("waves", tmp_path / "a.npy", tmp_path / "run", steps=0, device="cpu")
    samples[300:340, 1] = np.nan
    for rate in (None, 360):
        assert_same_features(
            stream_in_chunks(model.stream(rate), samples, cut_count=10), model.encode(samples, rate)
        )
