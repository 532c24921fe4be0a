import os

import numpy as np
import pytest
import torch

import cpc
from cpc.features import parquet, rows
from cpc.inference.pooling import Pooling, iter_feature_chunks
from cpc.tasks.evaluation.source import FeatureSource
from support import train_images, write_audio


def read_features(directory, manifest=None, frame_rate=None):
    """Return the times and frames of each item, and the reason for each skipped item."""
    source, skipped = FeatureSource.open(directory, manifest, None, frame_rate), {}
    actual = {
        item.id: (item.start + source.pipeline.get_times(len(chunk.values)), chunk.values)
        for item, chunk in iter_feature_chunks(source.pipeline, source.items, skipped)
    }
    return actual, {name: entry.reason for name, entry in skipped.items()}


def test_only_numeric_arrays_are_loaded_and_invalid_files_are_skipped(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    values = np.arange(6.0).reshape(3, 2)
    np.save(tmp_path / "array.npy", values)
    torch.save(torch.tensor(values[None]).bfloat16(), tmp_path / "batch.pt")
    torch.save(Code(), tmp_path / "code.pt")
    torch.save({"features": torch.ones(3, 2)}, tmp_path / "dict.pt")
    invalid = {"objects": [Code()], "nan": values * np.nan, "wide": values.T, "flat": values[0]}
    for name, array in invalid.items():
        np.save(tmp_path / f"{name}.npy", array)
    for name in ("cut.npy", "half.pt"):
        content = next(tmp_path.glob(f"[ab]*{name[-3:]}")).read_bytes()
        (tmp_path / name).write_bytes(content[:-30])
    actual, skipped = read_features(tmp_path, frame_rate=10)
    assert skipped.keys() == {*invalid, "code", "dict", "cut", "half"}
    assert not (tmp_path / "ran").exists()
    for name in ("array", "batch"):
        np.testing.assert_allclose(actual[name][0], [0.05, 0.15, 0.25])
        np.testing.assert_array_equal(actual[name][1], values)


def test_manifest_slices_recording_features_but_not_segment_features(tmp_path):
    for name in ("long", "own"):
        np.save(tmp_path / f"{name}.npy", np.arange(40)[:, None])
    lines = "id,path,start,end", "cut,long.wav,1,1.3", "own,b.wav,7,7.2", "absent,c.wav,,"
    (tmp_path / "list.csv").write_text("\n".join(lines))
    actual, skipped = read_features(tmp_path, tmp_path / "list.csv", 10)
    assert actual["cut"][1].ravel().tolist() == [10, 11, 12]
    assert actual["own"][1].ravel().tolist() == [0, 1]
    assert skipped == {"absent": "it has no features in the directory"}


def test_extracted_features_preserve_times_and_need_no_audio(run, tmp_path):
    audio = write_audio(tmp_path / "a.wav")
    (tmp_path / "list.csv").write_text("id,path,start,end\n=x,a.wav,0.255,0.8\nall,a.wav,,")
    cpc.extract(run, tmp_path / "list.csv", tmp_path / "out")
    engine = cpc.load(run).build_engine()
    audio.unlink()
    for manifest in (None, tmp_path / "list.csv"):
        actual, _ = read_features(tmp_path / "out", manifest)
        np.testing.assert_allclose(actual["=x"][0], 0.255 + engine.get_times(54))
        np.testing.assert_array_equal(actual["all"][1], np.load(tmp_path / "out/features/all.npy"))
    with pytest.raises(cpc.CPCError, match="100 frames per second"):
        read_features(tmp_path / "out", frame_rate=50)


def test_segment_named_like_its_recording_gets_correct_frames(run, tmp_path):
    for name, frames in {"whole": 40, "open": 40, "own": 3}.items():
        np.save(tmp_path / f"{name}.npy", np.arange(frames)[:, None])
    lines = "id,path,start,end", "whole,whole.wav,1,1.3", "open,open.wav,3.8,", "own,own.wav,1,1.3"
    (tmp_path / "list.csv").write_text("\n".join(lines))
    actual = read_features(tmp_path, tmp_path / "list.csv", 10)[0]
    assert [actual[name][1][0, 0] for name in ("whole", "open", "own")] == [10, 38, 0]

    write_audio(tmp_path / "a.wav")
    (tmp_path / "made.csv").write_text("id,path,start\na,a.wav,0\nb,a.wav,0.5")
    (tmp_path / "asked.csv").write_text("id,path,start\na,a.wav,0.5\nb,a.wav,0")
    cpc.extract(run, tmp_path / "made.csv", tmp_path / "out")
    actual, skipped = read_features(tmp_path / "out", tmp_path / "asked.csv")
    np.testing.assert_array_equal(actual["a"][1], np.load(tmp_path / "out/features/a.npy")[50:])
    assert skipped == {"b": "its features start at 0.5 s, after the item does"}


@pytest.mark.parametrize("file_format", ["kaldi", "parquet"])
def test_moved_shards_match_npy_and_damaged_shard_is_reported(
    run, tmp_path, monkeypatch, file_format
):
    monkeypatch.setattr(parquet, "BUFFER_BYTES", 1)
    monkeypatch.setattr(rows, "BUFFER_BYTES", 2000)
    for seed in range(3):
        write_audio(tmp_path / f"data/{seed}.wav", 0.5 + seed / 3, seed)
    cpc.extract(run, tmp_path / "data", tmp_path / "npy")
    cpc.extract(run, tmp_path / "data", tmp_path / "old", format=file_format)
    out = (tmp_path / "old").rename(tmp_path / "out")
    np.testing.assert_equal(read_features(out), read_features(tmp_path / "npy"))
    shard = next(out.glob("shards/*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(cpc.CPCError, match=r"no usable features.*damaged"):
        read_features(out)


@pytest.mark.parametrize("file_format", ["npy", "kaldi", "parquet"])
def test_probe_of_pooled_output_equals_probe_of_frames(run, corpus, tmp_path, file_format):
    cpc.extract(run, corpus, tmp_path / "frames")
    cpc.extract(run, corpus, tmp_path / "pooled", pool="mean-std", format=file_format)
    expected = cpc.probe(tmp_path / "frames", None, "speaker")
    assert cpc.probe(tmp_path / "pooled", None, "speaker").accuracy == expected.accuracy
    with pytest.raises(cpc.CPCError, match="time axis"):
        cpc.probe(tmp_path / "pooled", None, corpus / "phones.csv")
    with pytest.raises(cpc.CPCError, match="time axis"):
        cpc.units(tmp_path / "pooled", out=tmp_path / "units", k=2)


@pytest.mark.parametrize("pool", [None, "none"])
def test_image_features_are_pooled_and_probed(image_directory, tmp_path, pool):
    model = train_images(image_directory, tmp_path / "run", steps=0)
    cpc.extract(model, image_directory, tmp_path / "out", pool=pool)
    source = FeatureSource.open(tmp_path / "out", None, None, None)
    item = source.items[0]
    chunk = next(Pooling.from_options(source.pipeline, "default").encode_items([item]))
    expected = model.encode(item.path, pool=pool and "mean").values
    np.testing.assert_allclose(chunk.values, expected, atol=1e-5)
    assert cpc.probe(tmp_path / "out", None, "folders").classes == 4


@pytest.mark.parametrize("layout", ["vectors", "rows", "matrix"])
def test_probe_reads_vectors_of_another_program(tmp_path, layout):
    labels = np.arange(60) % 3
    vectors = np.eye(3)[labels] + np.random.default_rng(0).normal(0, 0.05, (60, 3))
    manifest = tmp_path / "list.csv"
    manifest.write_text("path,label\n" + "".join(f"{n}.jpg,c{n % 3}\n" for n in range(60)))
    (directory := tmp_path / "features").mkdir()
    if layout == "matrix":
        np.save(directory / "embeddings", vectors[:-1])
        with pytest.raises(cpc.CPCError, match=r"59 rows.*60 items"):
            cpc.probe(directory, manifest, "label")
        np.save(directory / "embeddings", vectors)
    else:
        for index, vector in enumerate(vectors):
            np.save(directory / str(index), vector if layout == "vectors" else vector[None])
    assert cpc.probe(directory, manifest, "label").accuracy["features"].value == 1


def test_vector_of_recording_is_not_used_for_its_segments(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, np.ones(3))
    (tmp_path / "list.csv").write_text("path,start,end\na.wav,0,1\na.wav,1,2")
    with pytest.raises(cpc.CPCError, match=r"one vector.*2 segments"):
        read_features(tmp_path, tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("car", "ship", "train"), [None, None, None]), (("test", "train"), ["test", "train"])],
)
def test_extracted_features_keep_splits_of_corpus(run, tmp_path, names, expected):
    for seed, name in enumerate(names):
        write_audio(tmp_path / "data" / name / "a.wav", seed=seed)
    cpc.extract(run, tmp_path / "data", tmp_path / "out")
    items = FeatureSource.open(tmp_path / "out", None, None, None).items
    assert [item.split for item in items] == expected
