"""`Signal` and `Grid`, through minimal modalities that define only `load`."""

import sys

import numpy as np
import pytest
import torch

import cpc
from cpc.cli.main import main
from cpc.data.corpus.discovery import find_corpus
from cpc.kit import Grid, Intervals, Recording, Signal
from cpc.modality.base import read_validated_blocks
from support import read_rows

SOURCE = """
import numpy as np
from cpc.kit import Recording, Signal, hookimpl

class Reader(Signal):
    gain: float = 1.0
    '''Applied to every sample.'''
    suffixes = frozenset({".head"})

    def load(self, path):
        return Recording(self.gain * np.load(path.with_suffix(".npy")), 100)

@hookimpl
def register_modalities(register):
    register("mine", Reader)
"""
TIMES = np.arange(600) / 100
WAVES = np.stack([5 + np.sin(7 * TIMES), 100 * np.cos(3 * TIMES)], axis=1)


@pytest.fixture
def workspace(tmp_path, monkeypatch, plugins):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.head").write_text("a header")
    np.save(tmp_path / "data/a.npy", WAVES)
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path


def make_modality_class(recordings):
    class Reader(Signal):
        suffixes = frozenset({".head"})

        def load(self, path):
            return recordings

    return Reader


def build_model(recordings, workspace, name="run"):
    cpc.register("modality", "mine", make_modality_class(recordings))
    return cpc.train("mine", workspace / "data", workspace / name, steps=0)


def train_one_step(name):
    assert main(f"train mine data --out {name} --steps 1 --plugin mine.py".split()) == 0
    return cpc.load(name).network.tower.encoder.layer.weight.tolist()


def test_plugin_file_provides_settings_and_is_required_by_its_model(workspace, plugins, capsys):
    main(["train", "mine", "--help", "--plugin", "mine.py"])
    assert "--input.gain 1.0" in capsys.readouterr().out
    train_one_step("run")
    plugins.entries["modality"].pop()
    assert main(["extract", "run", "data", "--out", "out"]) == 1
    assert "pass --plugin mine.py" in capsys.readouterr().err
    assert main(["extract", "run", "data", "--out", "out", "--plugin", "mine.py"]) == 0
    assert read_rows(workspace / "out/index.csv")[0]["frames"] == "600"


def test_extract_reruns_after_plugin_or_companion_changes(workspace):
    first = train_one_step("a")
    assert train_one_step("b") == first
    (workspace / "mine.py").write_text(SOURCE.replace('.npy")), 100', '.npy"))[:599], 100'))
    cpc.add_plugin("mine.py")
    model = cpc.load("a")
    assert cpc.extract(model, "data", "out").skipped == []
    assert read_rows(workspace / "out/index.csv")[0]["frames"] == "599"
    np.save(workspace / "data/a.npy", WAVES[:300])
    cpc.extract(model, "data", "out")
    assert read_rows(workspace / "out/index.csv")[0]["frames"] == "300"


def test_expand_gives_each_recording_its_id_group_and_labels(workspace):
    beats = Intervals.of([(0, 1, "a"), (1, 2, "b")], "")
    recordings = [
        Recording(WAVES + n, 100, name=f"r{n}", group=n // 2, labels={"odd": n % 2, "beat": beats})
        for n in range(3)
    ]
    modality = build_model(recordings, workspace).config.input
    items = find_corpus(workspace / "data", modality).items
    actual = [(item.id, item.group, item.columns) for item in items]
    assert actual == [(f"a/r{n}", str(n // 2), {"odd": str(n % 2)}) for n in range(3)]
    assert modality.own_labels(items[2], "Beat") is beats


def test_encode_is_equal_for_arrays_blocks_and_named_channels(workspace):
    model = build_model(Recording(WAVES, 100, channels=["x", "y"]), workspace)
    expected = model.encode(workspace / "data/a.head").values
    for source in [
        WAVES,
        Recording(lambda: iter(np.array_split(WAVES, 7)), 100),
        Recording(np.c_[TIMES, WAVES[:, ::-1]], 100, channels=["t", "Y", "X"]),
    ]:
        np.testing.assert_allclose(model.encode(source).values, expected, atol=1e-4)


def test_read_resamples_and_preserves_missing_samples(workspace):
    modality = build_model(Recording(WAVES, 100), workspace).config.input
    times = np.arange(1500) / 250
    samples = np.stack([5 + np.sin(7 * times), 100 * np.cos(3 * times)], axis=1)
    samples[500:750, 0] = np.nan
    (item,) = find_corpus(samples, modality, 250).items
    actual = (
        np.concatenate(list(read_validated_blocks(modality, item))) * modality.scale + modality.mean
    )
    assert np.isnan(actual[200:300, 0]).all()
    np.testing.assert_allclose(actual[340:560], WAVES[340:560], atol=0.01, rtol=0.01)


def test_extract_reads_manifest_segments(workspace):
    model = build_model(Recording(lambda: iter(np.array_split(WAVES, 7)), 100), workspace)
    (workspace / "list.csv").write_text("path,start,end\ndata/a.head,1,2.5\ndata/a.head,5,9\n")
    result = cpc.extract(model, workspace / "list.csv", workspace / "out")
    actual = np.load(workspace / "out" / read_rows(result.index)[0]["features"])
    np.testing.assert_allclose(actual, model.encode(WAVES[100:250]).values, atol=1e-4)
    assert "too few" in result.skipped[0].reason


def test_signal_flattens_trailing_axes_into_channels(workspace):
    frames = np.random.default_rng(0).integers(256, size=(90, 6, 8, 3), dtype=np.uint8)
    model = build_model(Recording(lambda: iter(np.split(frames, 9)), 25), workspace)
    assert (model.config.input.width, len(model.encode(frames).values)) == (144, 90)


@pytest.mark.parametrize(
    ("loaded", "message"),
    [
        (Recording(WAVES.T, 100), "put time first"),
        (Recording(iter([WAVES]), 100), "pass the generator function"),
        (Recording(lambda: {}["key"], 100), "KeyError"),
        (Recording(["text"], 100), "not as real numbers"),
        ((WAVES, 100), "must return a Recording"),
    ],
)
def test_train_reports_invalid_load_result(loaded, message, workspace):
    with pytest.raises(cpc.CPCError, match=message):
        build_model(loaded, workspace)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "rate=0 must be positive"),
        ({"channels": ["ECG", "ecg"]}, "must be unique"),
        ({"labels": {"beat": TIMES}}, "scalars or Intervals"),
        ({"labels": "a"}, "must be a dict"),
    ],
)
def test_recording_rejects_invalid_metadata(options, message):
    with pytest.raises(cpc.ReadError, match=message):
        Recording(WAVES, **options)


def test_recording_accepts_masks_bytes_and_array_scalars(workspace):
    samples = np.ma.masked_equal(np.where(TIMES[:, None] < 1, -9999, WAVES), -9999)
    names, labels = np.array([b"a", b"b"]), {"kind": np.nan, "site": b"x"}
    model = build_model(
        Recording(samples, np.array([[100]]), channels=names, labels=labels), workspace
    )
    modality = model.config.input
    assert (modality.rate, modality.channels, round(modality.mean[0])) == (100, ("a", "b"), 5)
    assert find_corpus(workspace / "data", modality).items[0].columns == {"kind": "", "site": "x"}


@pytest.mark.parametrize("module", ["my_helper", "my_helpers.lengths"])
def test_extract_reruns_after_helper_module_changes(module, workspace, monkeypatch):
    # Python would reuse the bytecode of a file that changes within a second and keeps its size.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    source = SOURCE.replace('.npy")), 100', '.npy"))[:LENGTH], 100')
    (workspace / "mine.py").write_text(f"from {module} import LENGTH" + source)
    helper_path = workspace / f"{module.replace('.', '/')}.py"
    helper_path.parent.mkdir(exist_ok=True)
    for length in ("600", "500"):
        helper_path.write_text(f"LENGTH = {length}")
        cpc.add_plugin("mine.py")
        model = cpc.load("run") if length == "500" else cpc.train("mine", "data", "run", steps=0)
        assert read_rows(cpc.extract(model, "data", "out").index)[0]["frames"] == length


def test_probe_keeps_recordings_of_one_file_in_one_split(workspace):
    for name in "bcdef":
        (workspace / f"data/{name}.head").write_text(f"header {name}")
    model = build_model(
        [Recording(WAVES[:99] + n, labels={"odd": n % 2}) for n in range(4)], workspace
    )
    assert cpc.probe(model, "data", "odd").split.endswith("by file")


def test_grid_matches_channels_by_name_on_last_axis(workspace):
    grid = np.random.default_rng(0).normal(size=(32, 32, 2))

    class Tiles(Grid):
        suffixes = ("HEAD",)

        def load(self, path):
            return Recording(grid, channels=["u", "v"])

    cpc.register("modality", "tiles", Tiles)
    model = cpc.train("tiles", "data", "run", steps=0)
    swapped = model.encode(Recording(grid[..., ::-1], channels=["v", "u"]))
    np.testing.assert_array_equal(swapped.values, model.encode(grid).values)
    with pytest.raises(cpc.ReadError, match="put the channels last"):
        model.encode(grid.T)


def test_scaled_is_accurate_for_large_mean_without_float64():
    modality = make_modality_class([])(channels=["a"], mean=[1e6 + 0.03], scale=[0.1])
    values = 1e6 + torch.arange(8.0)[None, :, None] / 16
    expected = (values.double() - (1e6 + 0.03)) / 0.1
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = modality.scaled(values)
    torch.testing.assert_close(actual, expected.float())
    assert not any("double" in event.input_dtypes for event in profile.events())


def test_train_keeps_configured_statistics_and_measures_the_rest(workspace):
    ramp = np.c_[TIMES, -TIMES]
    cpc.register("modality", "mine", make_modality_class(Recording(ramp, 100)))
    modality = cpc.train("mine", "data", "a", steps=0, settings={"input.scale": 2}).config.input
    assert modality.scale == (2, 2)
    assert 2 < modality.mean[0] < 2.9  # The whole ramp, with its held-out end, has a mean of 3.
    model = cpc.train("mine", "data", "b", steps=0, settings={"input.mean": [1, -7]})
    assert model.config.input.mean == (1, -7)
    with pytest.raises(cpc.CPCError, match="one for each of the 2 channels"):
        cpc.train("mine", "data", "c", steps=0, settings={"input.mean": [1, 2, 3]})
