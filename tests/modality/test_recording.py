"""A recording's start time, and the selection of a modality's files."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

import cpc
from cpc.data.corpus.discovery import find_corpus
from cpc.kit import Recording, Signal
from support import build_untrained_model, generate_noise, train_series

NOON = np.datetime64("2024-03-20T12:00", "us")
SAMPLES = np.sin(np.arange(200) / 3)[:, None]


class Logger(Signal):
    @classmethod
    def accepts_file(cls, path):
        return path.read_text().startswith("LOG")

    def load(self, path):
        return Recording(SAMPLES, 2, start_time=path.read_text().split()[1])

    def from_memory(self, data, rate):
        return Recording(data.to_numpy(), 2, start_time=data.index[0])


@pytest.mark.parametrize(
    ("start_time", "expected"),
    [
        (datetime(2024, 3, 20, 14, tzinfo=timezone(timedelta(hours=2))), NOON),
        (pd.Timestamp("2024-03-20 13:00", tz="Europe/Paris"), NOON),
        ("2024-03-20T12:00:00Z", NOON),
        (NOON.astype("datetime64[ns]"), NOON),
        (np.int64(90), 90.0),
        (pd.NaT, None),
    ],
)
def test_start_time_is_normalized(start_time, expected):
    assert Recording(SAMPLES, start_time=start_time).start_time == expected


@pytest.mark.parametrize("start_time", ["yesterday", np.inf, [1, 2]])
def test_invalid_start_time_is_rejected(start_time):
    with pytest.raises(cpc.ReadError, match="start_time"):
        Recording(SAMPLES, start_time=start_time)


def test_start_time_gives_timestamps_of_file_and_stream(plugins, tmp_path):
    (tmp_path / "DATA001").write_text("LOG 2024-03-20T12:00")
    cpc.register("modality", "logger", Logger)
    model = cpc.train("logger", tmp_path / "DATA001", tmp_path / "run", steps=0)
    expected = NOON + np.arange(200) * np.timedelta64(500, "ms")
    np.testing.assert_array_equal(model.encode(tmp_path / "DATA001").timestamps, expected)
    table = pd.DataFrame(SAMPLES, expected)
    stream = model.stream()
    actual = [stream.push(chunk).timestamps for chunk in (table[:50], table[50:])]
    np.testing.assert_array_equal(np.concatenate(actual), expected)


def test_builtin_modalities_use_start_time(tmp_path):
    series_model = train_series(SAMPLES, tmp_path / "run")
    assert series_model.encode(Recording(SAMPLES, start_time=NOON)).timestamps[0] == NOON
    features = build_untrained_model().encode(Recording(generate_noise(0.2), 16_000, start_time=5))
    np.testing.assert_allclose(features.timestamps, 5 + features.times)


def test_accepts_file_selects_by_contents(tmp_path):
    files = {"a": b"LOG 2024-03-20", "a.bin": b"LOG 2024-03-21", "b": b"notes", "c": b"\xff\xfe"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    items = find_corpus(tmp_path, Logger()).items
    assert [(item.path.name, item.companions) for item in items] == [("a", ()), ("a.bin", ())]
