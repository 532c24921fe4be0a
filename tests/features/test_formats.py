"""Kaldi and Parquet output, read back by other code than that of `cpc`."""

import json
import resource
import shutil
import struct

import kaldi_native_io
import numpy as np
import pandas as pd
import pytest

import cpc
from cpc.cli.main import main
from cpc.features import parquet, rows, writers
from support import build_untrained_model, read_rows, snapshot_directory, write_audio

IDS = ["b", "a one", "é|"]
sharded_formats = pytest.mark.parametrize("file_format", ["kaldi", "parquet"])


@pytest.fixture(scope="module")
def model():
    return build_untrained_model(settings={"encoder.width": 16, "context.width": 8})


@pytest.fixture
def data(tmp_path):
    for seed, name in enumerate(IDS):
        write_audio(tmp_path / "data" / f"{name}.wav", 0.5 + seed, seed)
    return tmp_path / "data"


def parse_kaldi_value(location):
    """Parse the binary matrix or vector at `PATH:OFFSET`."""
    path, _, offset = location.rpartition(":")
    with open(path, "rb") as file:
        file.seek(int(offset))
        axis_count = {b"\0BFM ": 2, b"\0BFV ": 1}[file.read(5)]
        shape = [struct.unpack("<xi", file.read(5))[0] for _ in range(axis_count)]
        return np.fromfile(file, "<f4", np.prod(shape)).reshape(shape)


def read_output(out, file_format):
    """Return the features by id. Parquet is read without the index."""
    if file_format == "parquet":
        table = pd.read_parquet(out / "shards")
        return {name: np.stack(group.features) for name, group in table.groupby("id")}
    script = dict(line.split(" ", 1) for line in (out / "feats.scp").read_text().splitlines())
    assert [*script] == sorted(script, key=str.encode)
    ids = {row["kaldi_key"]: row["id"] for row in read_rows(out / "index.csv")}
    return {ids[key]: parse_kaldi_value(location) for key, location in script.items()}


def assert_matches_model(actual, model, data, **options):
    assert actual.keys() == {path.stem for path in data.iterdir()}
    for name, values in actual.items():
        expected = model.encode(data / f"{name}.wav", **options).values
        np.testing.assert_allclose(np.atleast_2d(values), expected, atol=1e-5, strict=True)


@sharded_formats
@pytest.mark.parametrize("options", [{}, {"pool": "mean"}, {"pool": "max", "window": 20}])
def test_output_matches_encode(model, data, tmp_path, monkeypatch, file_format, options):
    for module in (rows, parquet):
        monkeypatch.setattr(module, "BUFFER_BYTES", 1000)
    out = tmp_path / "out, 1"
    cpc.extract(model, data, out, format=file_format, **options)
    actual = read_output(out, file_format)
    assert_matches_model(actual, model, data, **options)
    if options == {"pool": "mean"}:
        expected = np.vstack([actual[name] for name in sorted(IDS)])
        np.testing.assert_array_equal(np.load(out / "pooled.npy"), expected)


def test_parquet_times_count_from_start_of_recording(model, data, tmp_path):
    (tmp_path / "list.csv").write_text("path,start,end\ndata/a one.wav,1,1.03")
    cpc.extract(model, tmp_path / "list.csv", tmp_path / "out", format="parquet")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out/shards").time, [1.005, 1.015, 1.025])


def test_command_writes_archive_with_keys_of_script_file(run, data, tmp_path):
    out = tmp_path / "out"
    assert main(["extract", str(run), str(data), "--out", str(out), "--format", "kaldi"]) == 0
    shapes = []
    for specifier in (f"scp:{out}/feats.scp", f"ark:{next(out.glob('shards/*.ark'))}"):
        with kaldi_native_io.SequentialFloatMatrixReader(specifier) as reader:
            shapes.append({key: matrix.shape for key, matrix in reader})
    assert shapes[0] == shapes[1]
    assert len(shapes[0]) == len(IDS)


@sharded_formats
def test_rerun_replaces_only_stale_items(model, data, tmp_path, file_format):
    cpc.extract(model, data, tmp_path / "old", format=file_format)
    out = shutil.move(tmp_path / "old", tmp_path / "out")
    write_audio(data / "b.wav", 0.7, seed=9)
    result = cpc.extract(model, data, out, format=file_format)
    assert (result.written, result.reused) == (1, 2)
    assert_matches_model(read_output(out, file_format), model, data)
    before = snapshot_directory(out / "shards")
    assert cpc.extract(model, data, out, format=file_format).written == 0
    assert snapshot_directory(out / "shards") == before


@sharded_formats
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_extraction_resumes_after_full_disk(model, data, tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(writers, "SHARD_BYTES", 1)
    write_audio(data / "long.wav", 30)
    out = tmp_path / "out"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large|disk may be full"):
            cpc.extract(model, data, out, format=file_format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.rglob("*partial"))
    result = cpc.extract(model, data, out, format=file_format)
    assert (result.written, result.reused) == (1, 3)
    assert_matches_model(read_output(out, file_format), model, data)


def test_changing_format_needs_overwrite_and_leaves_no_old_files(model, data, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(cpc.CPCError, match="one of npy, kaldi, parquet"):
        cpc.extract(model, data, out, format="hdf5")
    cpc.extract(model, data, out, format="kaldi")
    for file_format in ("parquet", "npy"):
        with pytest.raises(cpc.CPCError, match=f"now {file_format}.*overwrite"):
            cpc.extract(model, data, out, format=file_format)
        cpc.extract(model, data, out, format=file_format, overwrite=True)
        assert {path.suffix for path in out.glob("*/*")} == {f".{file_format}"}
        assert not (out / "feats.scp").exists()


def test_directory_without_recorded_format_is_reused_as_npy(model, data, tmp_path):
    cpc.extract(model, data, tmp_path / "out")
    path = tmp_path / "out/extraction.json"
    metadata = json.loads(path.read_text())
    del metadata["file_format"]
    path.write_text(json.dumps(metadata))
    assert cpc.extract(model, data, tmp_path / "out").reused == len(IDS)
