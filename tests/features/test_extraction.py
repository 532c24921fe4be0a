"""`cpc.extract` writes correct features, and a rerun encodes only what has changed."""

import signal

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import cpc
from cpc.features import writers
from cpc.inference import engine
from support import build_untrained_model, read_rows, snapshot_directory, write_audio

NAMES = ["a/1.flac", "a/1.wav", "b/1.wav"]


@pytest.fixture(scope="module")
def model():
    return build_untrained_model(settings={"encoder.width": 16, "context.width": 8})


@pytest.fixture
def data(tmp_path):
    for seed, name in enumerate(NAMES):
        write_audio(tmp_path / "data" / name, 0.5 + seed, seed)
    return tmp_path / "data"


def make_ramp(x):
    return 2 * (np.arange(len(x)) + 0.5) / len(x) - 1


def test_index_locates_features_and_times(model, data, tmp_path):
    rows = read_rows(cpc.extract(model, data, tmp_path / "out").index)
    assert [row["source"] for row in rows] == [str(data / name) for name in NAMES]
    for row in rows:
        expected = model.encode(row["source"])
        times = float(row["first_time"]) + float(row["period"]) * np.arange(int(row["frames"]))
        np.testing.assert_allclose(times, expected.times)
        actual = np.load(tmp_path / "out" / row["features"])
        np.testing.assert_allclose(actual, expected.values, atol=1e-5)


@pytest.mark.parametrize(
    ("pool", "function"),
    [
        ("mean", lambda x: x.mean(0)),
        ("max", lambda x: x.max(0)),
        ("min", lambda x: x.min(0)),
        ("positive", lambda x: (x > 0).mean(0)),
        ("crossings", lambda x: np.diff(x > 0, axis=0).sum(0) / len(x)),
        ("positive1", lambda x: make_ramp(x) @ (x > 0) / len(x)),
        ("positive2", lambda x: (1.5 * make_ramp(x) ** 2 - 0.5) @ (x > 0) / len(x)),
        ("trend", lambda x: make_ramp(x) @ x / len(x)),
        ("default", lambda x: np.concatenate([x.mean(0), x.std(0)])),
    ],
)
def test_pooled_matrix_matches_reference_statistics(
    model, data, tmp_path, monkeypatch, pool, function
):
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 40)
    cpc.extract(model, data, tmp_path / "out", pool=pool)
    expected = [function(model.encode(data / name).values) for name in NAMES]
    np.testing.assert_allclose(np.load(tmp_path / "out/pooled.npy"), expected, atol=1e-5)


@pytest.mark.parametrize(("window", "hop"), [(20, 7), (10, 25)])
def test_sliding_windows_match_reference(model, data, tmp_path, monkeypatch, window, hop):
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 9)
    row = read_rows(
        cpc.extract(model, data, tmp_path / "out", pool="max", window=window, hop=hop).index
    )[2]
    whole = model.encode(row["source"])
    values, times = (sliding_window_view(x, window, 0)[::hop] for x in (whole.values, whole.times))
    np.testing.assert_allclose(
        np.load(tmp_path / "out" / row["features"]), values.max(-1), atol=1e-5
    )
    actual = float(row["first_time"]) + float(row["period"]) * np.arange(int(row["frames"]))
    np.testing.assert_allclose(actual, times.mean(1))


def test_rerun_encodes_only_missing_or_stale_items(model, data, tmp_path):
    out = tmp_path / "out"
    cpc.extract(model, data, out)
    before = snapshot_directory(out / "features")
    assert cpc.extract(model, data, out).written == 0
    assert snapshot_directory(out / "features") == before
    write_audio(data / "b/1.wav", 2.5, seed=9)
    (out / "features/a/1.wav.npy").write_bytes(b"")
    result = cpc.extract(model, data, out)
    assert (result.written, result.reused) == (2, 1)


@pytest.mark.usefixtures("allow_emulated_bfloat16")
@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize(
    "change", ["pool", "layer", "precision", "shards", "model", "same ids", "different ids"]
)
def test_extract_replaces_different_features_only_with_overwrite(
    model, data, tmp_path, change, shards
):
    out = tmp_path / "out"
    arguments = {"run": model, "data": data, "out": out, "shards": shards}
    cpc.extract(**arguments)
    before = snapshot_directory(out)
    for name in NAMES if change == "same ids" else ["c.wav"]:
        write_audio(tmp_path / "second" / name, seed=7)
    if change == "model":
        arguments["run"] = build_untrained_model(settings={"encoder.width": 16, "context.width": 4})
    elif change.endswith("ids"):
        arguments["data"] = tmp_path / "second"
    else:
        values = {"pool": "mean", "layer": "latent", "precision": "bf16", "shards": not shards}
        arguments[change] = values[change]
    cause = "another corpus" if change.endswith("ids") else change
    with pytest.raises(cpc.CPCError, match=f"extracted with.*{cause}.*overwrite"):
        cpc.extract(**arguments)
    assert snapshot_directory(out) == before
    result = cpc.extract(**arguments, overwrite=True)
    assert result.reused == 0
    assert {out / row["features"] for row in read_rows(result.index)} == {*out.glob("*/**/*.npy")}
    assert cpc.extract(**arguments).written == 0


@pytest.mark.parametrize("has_journal", [True, False])
def test_extract_rejects_id_that_refers_to_another_file(model, data, tmp_path, has_journal):
    manifest = tmp_path / "list.csv"
    manifest.write_text("id,path\n=a,data/a/1.wav\n")
    cpc.extract(model, manifest, tmp_path / "out")
    if not has_journal:
        (tmp_path / "out/.journal").unlink()
    manifest.write_text("id,path\n=a,data/b/1.wav\n")
    with pytest.raises(cpc.CPCError, match=r"=a was .*a/1\.wav"):
        cpc.extract(model, manifest, tmp_path / "out")


def test_rerun_accepts_edited_extended_and_relisted_corpus(model, data, tmp_path):
    manifest = tmp_path / "list.csv"
    out = tmp_path / "out"
    manifest.write_text("id,path,start,end\nx,data/b/1.wav,0,1\n")
    cpc.extract(model, manifest, out)
    manifest.write_text("id,path,start,end\nx,data/b/1.wav,0,2\n")
    assert read_rows(cpc.extract(model, manifest, out).index)[0]["frames"] == "200"
    (tmp_path / "longer.csv").write_text(manifest.read_text() + "y,data/a/1.wav,0,1\n")
    result = cpc.extract(model, tmp_path / "longer.csv", out)
    assert (result.written, result.reused) == (1, 1)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_commits_open_shard(model, data, tmp_path, monkeypatch, stop_signal):
    finish_item = writers.ShardWriter.finish_item

    def finish_item_and_signal(writer, entry):
        finish_item(writer, entry)
        signal.raise_signal(stop_signal)

    received = []
    previous_handler = signal.signal(stop_signal, lambda code, _: received.append(code))
    try:
        with monkeypatch.context() as patch:
            patch.setattr(writers.ShardWriter, "finish_item", finish_item_and_signal)
            with pytest.raises(SystemExit):
                cpc.extract(model, data, tmp_path / "out", shards=True)
    finally:
        signal.signal(stop_signal, previous_handler)
    assert received == [stop_signal]
    assert not (tmp_path / "out/index.csv").exists()
    result = cpc.extract(model, data, tmp_path / "out", shards=True)
    assert (result.written, result.reused) == (2, 1)
    for row in read_rows(result.index):
        shard = np.load(tmp_path / "out" / row["features"])
        actual = shard[int(row["first_row"]) :][: int(row["frames"])]
        np.testing.assert_allclose(actual, model.encode(row["source"]).values, atol=1e-5)


def test_extract_and_search_read_manifest_in_given_encoding(model, data, tmp_path):
    manifest = data / "list.csv"
    manifest.write_text("id,path\nщи,a/1.wav\nёж,b/1.wav\n", encoding="cp1251")
    result = cpc.extract(model, manifest, tmp_path / "out", encoding="cp1251")
    assert [row["id"] for row in read_rows(result.index)] == ["щи", "ёж"]
    matches = cpc.SearchIndex(model, manifest, encoding="cp1251").search(manifest, 1).matches
    assert [match.id for match in matches] == [match.query for match in matches]


def test_unreadable_file_keeps_index_row_and_loses_features(model, data, tmp_path):
    out = tmp_path / "out"
    cpc.extract(model, data, out, pool="mean")
    (data / "a/1.wav").write_bytes((data / "a/1.wav").read_bytes()[:9000])
    result = cpc.extract(model, data, out, pool="mean")
    assert [row["skipped"][:9] for row in read_rows(result.index)] == ["", "truncated", ""]
    assert np.isnan(np.load(out / "pooled.npy")).all(1).tolist() == [False, True, False]
    assert not (out / "features/a/1.wav.npy").exists()


def test_manifest_cells_are_escaped_and_paths_stay_in_output_directory(model, data, tmp_path):
    (data / "list.csv").write_text(
        "id,path,start,end,note\n../../x,b/1.wav,1,2,=SUM(A1)\nX,a/1.wav,,,-3\nx,a/1.flac,,,ok\n"
    )
    rows = read_rows(cpc.extract(model, data / "list.csv", tmp_path / "out").index)
    paths = {str((tmp_path / "out" / row["features"]).resolve()).lower() for row in rows}
    assert len(paths) == 3
    assert all(path.startswith(str(tmp_path / "out").lower()) for path in paths)
    assert [row["note"] for row in rows] == ["'=SUM(A1)", "-3", "ok"]
    assert (rows[0]["frames"], rows[0]["first_time"]) == ("100", "1.005")


def test_extract_rejects_unrelated_output_directory(model, data):
    with pytest.raises(cpc.CPCError, match="not empty"):
        cpc.extract(model, data, data)


def test_features_survive_temporarily_missing_input(model, data, tmp_path):
    (tmp_path / "list.csv").write_text("path\ndata/b/1.wav\ndata/a/1.wav\ndata/a/1.flac\n")
    cpc.extract(model, tmp_path / "list.csv", tmp_path / "out")
    away = (data / "b").rename(tmp_path / "away")
    assert cpc.extract(model, tmp_path / "list.csv", tmp_path / "out").skipped
    away.rename(data / "b")
    assert cpc.extract(model, tmp_path / "list.csv", tmp_path / "out").reused == 3


def test_shards_contain_only_up_to_date_features(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "SHARD_BYTES", 2 * (8 + 16) * 4)
    out, options = tmp_path / "out", {"pool": "mean", "shards": True}
    cpc.extract(model, data, out, **options)
    assert len([*out.rglob("shards/*")]) == 2
    write_audio(data / NAMES[2], seed=9)
    rows = read_rows(cpc.extract(model, data, out, **options).index)
    assert {out / row["features"] for row in rows} == {*out.rglob("shards/*")}
    expected = [model.encode(data / name).values.mean(0) for name in NAMES]
    actual = [np.load(out / row["features"])[int(row["first_row"])] for row in rows]
    np.testing.assert_allclose([actual, np.load(out / "pooled.npy")], [expected] * 2, atol=1e-5)


def test_index_has_split_inferred_from_directories(run, tmp_path):
    for name in ("dev-clean/a", "train/b"):
        write_audio(tmp_path / f"data/{name}.wav")
    rows = read_rows(cpc.extract(run, tmp_path / "data", tmp_path / "out").index)
    assert [row["split"] for row in rows] == ["valid", "train"]
