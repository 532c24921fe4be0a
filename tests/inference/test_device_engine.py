"""`DeviceInferenceEngine` and its pooling give the results of the CPU engine and of NumPy."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch

import cpc
from cpc.config.presets import build_config
from cpc.device import DeviceConfig
from cpc.inference import device_engine
from cpc.inference.device_engine import DeviceInferenceEngine
from cpc.inference.device_pooling import DEVICE_STATISTICS, BatchStatistics
from cpc.inference.engine import ItemFailure
from cpc.inference.pooling import Pooling, RunningStatistics
from cpc.modality.items import Item
from cpc.model.network import PretrainingModule
from support import build_untrained_model, generate_noise, write_audio

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NAMES = tuple(sorted(DEVICE_STATISTICS))
SMALL = {"encoder.width": 16, "context.width": 16}
CONFIGURATIONS = {
    "gru": ("speech", "default", SMALL),
    "lstm": ("speech", "reference", SMALL | {"context.name": "lstm", "context.layers": 2}),
    "transformer": ("speech", "default", SMALL | {"context.name": "transformer"}),
    "series": ("timeseries", "default", SMALL),
}


@pytest.fixture(autouse=True)
def _use_small_batches(monkeypatch):
    monkeypatch.setattr(device_engine, "MAX_SLOT_COUNT", 3)
    monkeypatch.setattr(device_engine, "FRAMES_PER_SLOT", 8)
    monkeypatch.setattr(device_engine, "_ENCODER_CHUNK_FRAMES", 16)


def convert_engine(engine):
    return DeviceInferenceEngine(**{f.name: getattr(engine, f.name) for f in fields(engine)})


def collect_events(events):
    """Return each stream's error message, or its frame count and its concatenated chunks."""
    chunks = {}
    results = {}
    for event in events:
        assert event.index not in results
        if isinstance(event, ItemFailure):
            results[event.index] = str(event.error)
            continue
        chunks.setdefault(event.index, []).append(event.values)
        if event.is_last:
            frame_count = event.start_frame + len(event.values)
            results[event.index] = frame_count, np.concatenate(chunks[event.index])
    return results


def assert_events_close(actual_events, expected_events):
    actual, expected = map(collect_events, [actual_events, expected_events])
    assert actual.keys() == expected.keys()
    for index, result in expected.items():
        if isinstance(result, str):
            assert actual[index] == result
        else:
            assert actual[index][0] == result[0]
            np.testing.assert_allclose(actual[index][1], result[1], atol=1e-4, strict=True)


def iter_streams(engine):
    """Yield streams of many lengths, with one that is too short and one that fails midway."""

    def iter_blocks(frame_count):
        shape = frame_count * engine.geometry.hop, engine.modality.width
        samples = np.random.default_rng(frame_count).normal(0, 0.1, shape).astype(np.float32)
        yield from np.array_split(samples, 5)
        if frame_count == 50:
            raise cpc.ReadError("truncated")

    return map(iter_blocks, [30, 1, 8, 0, 50, 9, 16, 3, 101])


@pytest.mark.parametrize("case", CONFIGURATIONS)
@pytest.mark.parametrize("device", DEVICES)
def test_frames_and_failures_equal_those_of_cpu_engine(case, device):
    config = build_config(*CONFIGURATIONS[case])
    expected, actual = (
        cpc.Model(config, PretrainingModule.create_initialized(config), None, name).build_engine()
        for name in ("cpu", device)
    )
    engines = convert_engine(actual), expected
    assert_events_close(*(engine.encode_streams(iter_streams(engine)) for engine in engines))


@pytest.mark.parametrize(
    ("layer", "pool", "window"),
    [("latent", "mean-std", None), ("all", "max-trend-mean", None), ("context", "mean", 10)],
)
@pytest.mark.parametrize("device", DEVICES)
def test_pooled_rows_equal_those_of_cpu_engine(layer, pool, window, device, tmp_path):
    paths = [write_audio(tmp_path / f"{n}.wav", n / 100, n) for n in (30, 1, 8, 17, 55)]
    items = [Item(path.name, path) for path in [*paths, tmp_path / "missing.wav"]]
    expected, actual = (
        build_untrained_model("default", SMALL, name).build_engine(layer)
        for name in ("cpu", device)
    )
    poolings = [Pooling.from_options(e, pool, window) for e in (convert_engine(actual), expected)]
    assert_events_close(*(pooling.encode_items(items) for pooling in poolings))


@pytest.mark.parametrize("device", DEVICES)
def test_batch_statistics_equal_numpy_statistics(device):
    frames = 2 * torch.randn(3, 24, 5) + torch.tensor([0, 1, -30, 1000, 0])
    frames[:, :, 4] = 0.1
    lengths = torch.tensor([24, 17, 21])
    statistics = BatchStatistics(NAMES)
    state = statistics.create_state(3, 5, torch.device(device))
    padded = frames.masked_fill(torch.arange(24)[:, None] >= lengths[:, None, None], torch.nan)
    for start in (0, 8, 16):
        chunk = padded[:, start : start + 8].to(device)
        state = statistics.add_frames(chunk, (lengths - start).clamp_max(8).to(device), state)
    actual = statistics.compute_vectors(state)[:, 0].cpu().numpy()
    for row, length, vector in zip(frames.numpy(), lengths, actual, strict=True):
        expected = RunningStatistics(NAMES).add_frames(row[:length]).compute_vector()
        np.testing.assert_allclose(vector, expected, rtol=1e-5, atol=1e-6, strict=True)
    assert not actual.reshape(3, -1, 5)[:, NAMES.index("std"), 4].any()


def test_step_runs_on_meta_device():
    model = build_untrained_model("default", SMALL)
    engine = replace(
        convert_engine(model.build_engine()),
        device_config=DeviceConfig(torch.device("meta")),
        statistics=BatchStatistics(NAMES),
    )
    model.network.to("meta")
    state = device_engine._BatchState()
    for rows, _ in engine._iter_decoded_steps(iter_streams(engine)):
        assert engine._forward_rows(rows, state).shape[:2] == (len(rows), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_gpu_features_match_cpu_features(precision, tolerance, monkeypatch):
    monkeypatch.undo()
    model = build_untrained_model(device="cuda")
    assert isinstance(model.build_engine(), DeviceInferenceEngine)
    clips = [generate_noise(0.1 + seed / 20, seed) for seed in range(200)]
    actual, expected = (
        np.concatenate([each.values for each in features])
        for features in (
            model.encode_batch(clips, 16_000, precision=precision),
            build_untrained_model(device="cpu").encode_batch(clips, 16_000),
        )
    )
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
