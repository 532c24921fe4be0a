import gzip
import io
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

import cpc
from cpc import CPCError
from support import build_untrained_model, make_sensor_log, train_images, train_series, write_audio

RATE = 22_050


@pytest.fixture(scope="module")
def model():
    return build_untrained_model(settings={"encoder.width": 16, "context.width": 16})


def assert_same_features(model, expected_source, sources):
    expected = model.encode(expected_source).values
    for source in sources:
        np.testing.assert_allclose(model.encode(source).values, expected, atol=1e-5)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_contents_of_audio_file_encode_as_its_path(model, tmp_path, monkeypatch, suffix):
    path = write_audio(tmp_path / f"a.{suffix}", 0.5, rate=RATE)
    if suffix == "ogg":  # A chained file is read whole only under its suffix.
        path.write_bytes(path.read_bytes() + write_audio(tmp_path / "b.ogg", 0.3).read_bytes())
    content = path.read_bytes()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with path.open("rb") as file:
        sources = [content, bytearray(content), memoryview(content), io.BytesIO(content), file]
        sources += [{"bytes": content, "path": None}, {"bytes": None, "path": str(path)}]
        assert_same_features(model, path, sources)
        assert not file.closed
    assert not any((tmp_path / "temporary").iterdir())


def test_decoded_audio_encodes_as_its_path(model, tmp_path):
    path = write_audio(tmp_path / "a.wav", 0.5, rate=RATE)
    samples, _ = soundfile.read(path)
    decoded = SimpleNamespace(data=torch.tensor(samples)[None], sample_rate=RATE)
    sources = [
        cpc.Recording(samples, RATE),
        cpc.Recording(lambda: iter(np.array_split(samples[:, None], 3)), RATE),
        {"path": "gone.wav", "array": samples, "sampling_rate": RATE},
        {"array": torch.tensor(samples), "sampling_rate": RATE},
        SimpleNamespace(get_all_samples=lambda: decoded),
    ]
    assert_same_features(model, path, sources)
    assert len(model.encode_batch([*sources, path.read_bytes(), path])) == 7


def test_series_sources_encode_as_their_path(tmp_path):
    frame = make_sensor_log(200)[["flow", "temp"]]
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.csv.gz", index=False)
    recording = cpc.Recording(frame[["temp", "flow"]].to_numpy(), channels=["temp", "flow"])
    with gzip.open(tmp_path / "a.csv.gz") as unpacked, (tmp_path / "a.csv.gz").open("rb") as packed:
        sources = [recording, frame.to_parquet(), io.StringIO(path.read_text()), unpacked, packed]
        assert_same_features(train_series(path, tmp_path / "run"), path, sources)


def test_image_bytes_encode_as_their_path(image_directory, tmp_path):
    path = next(image_directory.rglob("*.png"))
    assert_same_features(train_images(image_directory, tmp_path, 0), path, [path.read_bytes()])


@pytest.mark.parametrize(
    ("source", "sample_rate", "message"),
    [
        (b"no audio", None, "^source 0: not audio"),
        ({"bytes": b"no audio", "path": "../x.wav"}, None, r"^\.\./x.wav: not audio"),
        (io.BytesIO(), None, r"at its end: seek\(0\)"),
        (io.TextIOWrapper(io.BytesIO(b"\xff"), "utf-8"), None, "binary mode"),
        (b"RIFF", 8000, "`sample_rate` is for arrays"),
        ({"array": np.zeros(9000), "sampling_rate": 9000}, 8000, "contradicts"),
        (cpc.Recording(np.zeros(9000)), None, "requires `sample_rate`"),
        ({"audio": {}, "label": 1}, None, "needs the keys array and sampling_rate"),
    ],
)
def test_unusable_source_gives_the_reason(model, source, sample_rate, message):
    with pytest.raises(CPCError, match=message):
        model.encode(source, sample_rate)


@pytest.mark.parametrize("source", ["a.wav", b"RIFF", io.BytesIO(b"RIFF"), {"array": []}])
def test_encode_batch_rejects_a_single_source(model, source):
    with pytest.raises(CPCError, match="must be a list"):
        model.encode_batch(source)
