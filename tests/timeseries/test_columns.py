"""Only signal columns become model inputs, and statistics use only training rows."""

import json

import numpy as np
import pandas as pd
import pytest

import cpc
from cpc.cli.main import main
from support import make_sensor_log, read_rows, train_series

LOG = make_sensor_log()
STATE = np.arange(600) // 50 % 3


def test_train_logs_role_of_each_column(tmp_path, messages):
    table = LOG.assign(row_id=range(600), subject=7, Label=STATE, note="fine")
    assert train_series(table, tmp_path).config.input.channels == ("flow", "temp")
    for line in ("Channels: flow, temp", "Time: time", "Group: subject", "Label: Label, note"):
        assert line in messages.text


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (STATE, "a flag"),
        (STATE * 1.5, "a flag"),
        (STATE * 0 + 4, "a flag"),
        (np.arange(600) % 100, "a counter"),
        (np.where(np.arange(600) % 70, np.nan, STATE), "sparse labels"),
    ],
)
def test_train_rejects_column_that_resembles_label_or_counter(tmp_path, column, kind):
    table = LOG.assign(mode=column)
    with pytest.raises(cpc.CPCError, match=f"mode looks like {kind}.*`input.labels`"):
        train_series(table, tmp_path)
    assert train_series(table, tmp_path, {"input.ignore": "mode"}).config.input.width == 2


def test_train_rejects_unknown_column(tmp_path):
    with pytest.raises(cpc.CPCError, match="has no column tmep"):
        train_series(LOG, tmp_path, {"input.labels": "tmep"})


def test_probe_accepts_label_column_unless_it_is_a_channel(tmp_path):
    LOG.assign(temp=LOG["temp"] + 9 * STATE, mode=STATE).to_csv(tmp_path / "log.csv", index=False)
    model = train_series(tmp_path / "log.csv", tmp_path / "a", {"input.labels": "mode"})
    result = cpc.probe(model, tmp_path / "log.csv", "mode")
    assert (result.unit, result.split) == ("frame", "by time, with a margin")
    assert result.accuracy["trained"].value > 0.9
    assert "<td>statistics</td>" in cpc.report(model).read_text()
    leaky = train_series(tmp_path / "log.csv", tmp_path / "b", {"input.channels": ["flow", "mode"]})
    with pytest.raises(cpc.CPCError, match="Mode is an input of this model"):
        cpc.probe(leaky, tmp_path / "log.csv", "Mode")


@pytest.mark.parametrize("column", ["split", "Subset"])
def test_normalization_uses_only_training_rows(tmp_path, column):
    table = LOG.assign(**{column: np.repeat(["train", "valid", "test"], [400, 100, 100])})
    table.loc[400:, "flow"] += 500
    modality = train_series(table, tmp_path).config.input
    assert modality.mean[0] == pytest.approx(LOG["flow"][:400].mean())
    assert modality.scale[0] == pytest.approx(LOG["flow"][:400].std(ddof=0))


def test_single_recording_is_split_by_time_with_margin(tmp_path):
    model = train_series(LOG.assign(flow=LOG["flow"] + 500 * (LOG.index > 520)), tmp_path)
    assert model.config.input.mean[0] == pytest.approx(LOG["flow"][:446].mean())
    corpus = json.loads((tmp_path / "corpus.json").read_text())
    assert corpus["valid"][0]["start"] - corpus["train"][0]["end"] == pytest.approx(64 * 60)


def test_labels_and_long_ids_are_preserved(tmp_path):
    ids = 10**18 + LOG.index // 300
    states = np.array(["none", "leak", "jam"])[STATE]
    LOG.assign(session_id=ids, state=states, activity_id=STATE).to_csv(tmp_path / "log.csv")
    model = train_series(tmp_path / "log.csv", tmp_path / "run")
    assert [len(features.values) for features in model.encode_batch([tmp_path / "log.csv"])] == [
        300,
        300,
    ]
    assert cpc.probe(model, tmp_path / "log.csv", "state").classes == 3


def test_boolean_column_can_be_a_channel(tmp_path):
    LOG.assign(valve=STATE > 0).to_csv(tmp_path / "log.csv")
    model = train_series(tmp_path / "log.csv", tmp_path / "run", {"input.channels": "valve"})
    assert model.config.input.mean[0] == pytest.approx(2 / 3, abs=0.01)


def test_extract_splits_file_by_series_id(tmp_path):
    tables = [
        make_sensor_log(40 + n, seed=n).assign(id=f"s{n}", label="ab"[n % 2]) for n in range(6)
    ]
    pd.concat(tables).sort_values("time").to_csv(tmp_path / "all.csv", index=False)
    model = train_series(tmp_path, tmp_path / "run")
    for _ in range(2):  # The second time, the directory holds features too.
        rows = read_rows(cpc.extract(model, tmp_path, tmp_path / "out").index)
    assert len(rows) == 6
    row = next(row for row in rows if row["id"] == "all/s3")
    assert (row["frames"], row["label"]) == ("43", "b")
    features = np.load(tmp_path / "out" / row["features"])
    np.testing.assert_allclose(features, model.encode(tables[3]).values, atol=1e-5)


@pytest.mark.parametrize("rows", [24, 30_000])
def test_train_accepts_any_length_with_defaults(tmp_path, rows):
    make_sensor_log(rows).to_csv(tmp_path / "log.csv", index=False)
    arguments = [
        "train",
        "timeseries",
        tmp_path / "log.csv",
        "--out",
        tmp_path / "run",
        "--steps",
        3,
    ]
    assert main([*map(str, arguments)]) == 0
    assert len(cpc.load(tmp_path / "run").encode(tmp_path / "log.csv").values) == rows


def test_configured_mean_and_scale_are_preserved(tmp_path):
    modality = train_series(LOG, tmp_path, {"input.mean": [900, 1], "input.scale": 2}).config.input
    assert (modality.mean, modality.scale) == ((900, 1), (2, 2))
    with pytest.raises(cpc.CPCError, match=r"`input\.mean` has 3 values"):
        train_series(LOG, tmp_path / "invalid", {"input.mean": [1, 2, 3]})
