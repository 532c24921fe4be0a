"""Tests of how `Model.encode` reads a single file."""

import sys

import numpy as np
import pytest

import cpc
from support import build_untrained_model, make_sensor_log, train_series, write_audio

MAX_MODULE_COUNT = 14


def test_encode_runs_through_few_modules(tmp_path):
    model = build_untrained_model()
    write_audio(tmp_path / "a.wav", rate=44_100)
    model.encode(tmp_path / "a.wav")  # The first call also runs lazy imports.
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        model.encode(tmp_path / "a.wav")
    finally:
        sys.setprofile(None)
    names = sorted(name for name in modules if name.startswith(("cpc.", "cpc_plugins.")))
    assert "cpc.inference.engine" in names
    assert len(names) <= MAX_MODULE_COUNT, names


def test_encode_reads_table_in_given_encoding(tmp_path):
    table = make_sensor_log().rename(columns=lambda name: f"{name} °")
    table.to_csv(tmp_path / "utf8.csv")
    table.to_csv(tmp_path / "cp1252.csv", encoding="cp1252")
    model = train_series(tmp_path / "utf8.csv", tmp_path / "run")
    with pytest.raises(cpc.CPCError, match="encoding"):
        model.encode(tmp_path / "cp1252.csv")
    actual = model.encode(tmp_path / "cp1252.csv", encoding="cp1252")
    np.testing.assert_array_equal(actual.values, model.encode(tmp_path / "utf8.csv").values)
