"""Missing values, gaps and other rates."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import cpc
from cpc_plugins.timeseries.io.roles import TableLayout
from cpc_plugins.timeseries.io.sources import parse_chunk
from cpc_plugins.timeseries.io.timestamps import parse_timestamps
from cpc_plugins.timeseries.series import Series
from support import make_sensor_log, read_rows, train_series

LOG = make_sensor_log()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    masked = LOG.mask(np.outer(LOG.index % 50 < 3, [False, True, True]))
    return train_series(masked, tmp_path_factory.mktemp("run"), steps=10)


def test_features_are_causal_without_look_ahead(model):
    changed = LOG.assign(temp=LOG["temp"] + (LOG.index >= 300))
    differs = abs(model.encode(changed).values - model.encode(LOG).values).max(1) > 1e-4
    assert differs.argmax() == 300


def test_serial_dates_are_parsed(model):
    days = (LOG["time"] - pd.Timestamp("2024-12-31")) / pd.Timedelta(days=1) + 45657
    actual = model.encode(LOG.drop(columns="time").assign(Date=days))
    expected = model.encode(LOG)
    np.testing.assert_array_equal(actual.timestamps, expected.timestamps)
    np.testing.assert_array_equal(actual.values, expected.values)


def test_missing_value_differs_from_zero_and_mean(model):
    def encode_with_value(value):
        return model.encode(LOG.assign(flow=LOG["flow"].mask(LOG.index == 100, value))).values[100]

    missing = encode_with_value(np.nan)
    assert np.isfinite(missing).all()
    assert (
        min(abs(missing - encode_with_value(v)).max() for v in (0, model.config.input.mean[0]))
        > 0.01
    )


def test_float_max_and_absent_sensor_are_missing(model):
    sentinel, blank = (
        LOG.assign(flow=LOG["flow"].mask(LOG.index == 9, v)) for v in (3.4e38, np.nan)
    )
    np.testing.assert_array_equal(model.encode(sentinel).values, model.encode(blank).values)
    silent, blank = LOG.drop(columns="flow").melt("time"), LOG.assign(flow=np.nan)
    np.testing.assert_array_equal(model.encode(silent).values, model.encode(blank).values)


@pytest.mark.parametrize(
    ("time_fields", "period"),
    [
        ({"time_ms": 20 * LOG.index}, 0.02),
        ({"Time (us)": 20 * LOG.index}, 2e-5),
        ({"date": pd.date_range("2020-01-01", periods=600).strftime("%Y%m%d").astype(int)}, 86_400),
    ],
)
def test_numeric_time_column_sets_rate(time_fields, period, tmp_path):
    modality = train_series(LOG.drop(columns="time").assign(**time_fields), tmp_path).config.input
    assert modality.rate == pytest.approx(1 / period)


def test_short_gap_is_masked(model):
    blanked = LOG.mask(np.outer(LOG.index.isin([7, 8, 9]), [False, True, True]))
    np.testing.assert_array_equal(
        model.encode(LOG.drop([7, 8, 9])).values, model.encode(blanked).values
    )


def test_long_gap_splits_recording(model, tmp_path):
    gapped = LOG.drop(range(200, 350))
    actual = model.encode(gapped)
    np.testing.assert_array_equal(actual.timestamps, gapped["time"])
    np.testing.assert_allclose(actual.values[200:], model.encode(LOG[350:]).values, atol=1e-5)
    gapped.to_csv(tmp_path / "log.csv")
    rows = read_rows(cpc.extract(model, tmp_path / "log.csv", tmp_path / "out").index)
    assert [(row["id"], row["frames"]) for row in rows] == [("log", "200"), ("log#2", "250")]
    assert pd.Timestamp(rows[1]["first_timestamp"]) == LOG["time"][350]


@pytest.mark.parametrize("period", [0.1, 0.37, 0.9, 2.0])
@pytest.mark.parametrize("has_timestamps", [True, False])
def test_resample_preserves_alignment(period, has_timestamps):
    times = np.arange(0, 300, period)
    time_fields = {"times": times} if has_timestamps else {"rate": 1 / period}
    series = Series("", {"x": np.sin(times / 20)}, **time_fields)
    actual = series.resample(["x"], 10, 250, 1.0)[:, 0]
    np.testing.assert_allclose(actual, np.sin(np.arange(10, 260) / 20), atol=2e-3)


def test_downsampling_removes_aliasing():
    series = Series("", {"x": np.tile([1.0, -1.0], 500)}, rate=10)
    assert abs(series.resample(["x"], 5, 50, 1.0)).max() < 1e-9


def test_features_depend_on_level_and_amplitude(model):
    variants = LOG, LOG.assign(temp=LOG["temp"] + 1), LOG.assign(temp=LOG["temp"] * 2)
    original, *modified = (model.encode(table, pool="default").values for table in variants)
    assert min(abs(features - original).max() for features in modified) > 0.3


@pytest.mark.parametrize("rate", [1, 10, 25, 30, 50, 60, 100, 1000])
def test_seconds_since_midnight_are_not_serial_dates(rate):
    seconds = 45_000 + np.arange(200) / rate
    np.testing.assert_array_equal(
        parse_timestamps(pa.chunked_array([seconds]), "time", None), seconds
    )


@pytest.mark.parametrize(
    ("period", "date_format"),
    [
        ("MS", "%Y%m"),
        ("ME", "%Y-%m-%d"),
        ("QS", "%Y-%m"),
        ("YE", "%d.%m.%Y"),
        ("BME", "%Y-%m-%d"),
        ("BQS", "%Y-%m-%d"),
        ("WOM-1FRI", "%Y-%m-%d"),
        ("28D", "%Y-%m-%d"),
    ],
)
def test_calendar_frequency_keeps_row_timestamps(tmp_path, period, date_format):
    table = make_sensor_log(100, period=period).rename(columns={"time": "date"})
    table.to_csv(tmp_path / "log.csv", index=False, date_format=date_format)
    model = train_series(tmp_path / "log.csv", tmp_path / "run")
    features = model.encode(tmp_path / "log.csv")
    np.testing.assert_array_equal(features.timestamps, table["date"])
    timestamps = model.encode(table.drop([5, 6])).timestamps
    np.testing.assert_array_equal(np.delete(timestamps, [5, 6]), table["date"].drop([5, 6]))
    assert abs(timestamps - table["date"]).max() < pd.Timedelta(days=7)
    stream = model.stream()
    chunks = [stream.push(table[start:end]) for start, end in [(0, 1), (1, 40), (40, 100)]]
    np.testing.assert_array_equal(np.concatenate([c.timestamps for c in chunks]), table["date"])


@pytest.mark.parametrize(
    "date_format", ["%Y-%m", "%m/%Y", "%b %Y", "%Y-%b", "%B %Y", "%YQ%q", "%Y-Q%q", "Q%q %Y"]
)
def test_month_or_quarter_column_is_time_under_any_name(date_format):
    periods = pd.period_range("1949-01", periods=40, freq="Q" if "q" in date_format else "M")
    table = pd.DataFrame({"Month": periods.strftime(date_format), "flow": LOG["flow"][:40]})
    series = parse_chunk(table, TableLayout())
    np.testing.assert_array_equal(series.origin + series.times, periods.to_timestamp())


def test_month_that_rows_share_is_a_label():
    table = LOG.drop(columns="time").assign(Month=np.repeat(["2024-01", "2024-02"], 300))
    assert parse_chunk(table, TableLayout()).roles["Month"] == "label"


@pytest.mark.parametrize("order", ["recorded", "sorted", "reversed", "long"])
@pytest.mark.parametrize(
    ("start", "period", "zone"),
    [
        ("2023-10-28 22:00", "1min", "Europe/London"),
        ("2023-11-01", "1h", "America/Chicago"),
        ("2024-04-06", "10min", "Australia/Sydney"),
    ],
)
def test_repeated_hour_keeps_every_row(start, period, zone, order):
    table = LOG.assign(
        time=pd.date_range(start, periods=600, freq=period, tz=zone).tz_localize(None)
    )
    variants = {
        "recorded": table,
        "sorted": table.sort_values("time", kind="stable", ignore_index=True),
        "reversed": table[::-1],
        "long": table.melt("time"),
    }
    series = parse_chunk(variants[order], TableLayout())
    np.testing.assert_array_equal(series.channels["flow"], table["flow"])
    np.testing.assert_array_equal(series.times, np.arange(600) * pd.Timedelta(period).seconds)
    np.testing.assert_array_equal(series.origin + series.times, table["time"])


def test_duplicated_row_is_not_a_repeated_hour():
    table = LOG.assign(time=pd.date_range("2023-11-05", periods=600, freq="1h"))
    assert parse_chunk(pd.concat([table[:2], table[1:]]), TableLayout()).times[-1] == 599 * 3600


@pytest.mark.parametrize("date_format", ["%y-%m-%d %H:%M", "%d/%m/%y %H:%M", "%Y%m%d,%H"])
def test_several_days_determine_date_order(date_format):
    table = make_sensor_log(99, period="1h")
    columns = table["time"].dt.strftime(date_format).str.split(",", expand=True)
    columns = columns.astype(int) if "," in date_format else columns
    formatted = table.drop(columns="time").join(columns.rename(columns={0: "date", 1: "hour"}))
    series = parse_chunk(formatted, TableLayout())
    assert (series.origin, series.period) == (table["time"][0], 3600)


@pytest.mark.parametrize("codes", [[-9999], [-999.9, 9999], [np.float32(-99.9)], [32767]])
def test_missing_value_codes_are_masked_in_training_and_inference(tmp_path, messages, codes):
    rows = [30, 31, 200, 201]
    coded, blank = LOG.copy(), LOG.copy()
    coded.loc[rows, "temp"] = np.resize(codes, 4).astype(float)
    blank.loc[rows, "temp"] = np.nan
    blank.loc[5, "flow"] = coded.loc[5, "flow"] = 999  # Within this channel's range.
    model = train_series(coded, tmp_path)
    assert model.config.input.scale[1] == pytest.approx(blank["temp"].std(), rel=0.05)
    assert f"temp={codes[0]:g}" in messages.text
    assert not any(entry.startswith("flow") for entry in model.config.input.missing)
    expected = model.encode(blank).values
    np.testing.assert_array_equal(model.encode(coded).values, expected)
    np.testing.assert_allclose(model.stream().push(coded).values, expected, atol=1e-5)
    scaled = model.config.input.scaled(torch.tensor(coded[["flow", "temp"]].to_numpy()).float())
    assert scaled.isnan().nonzero().tolist() == [[row, 1] for row in rows]


def test_code_that_training_did_not_see_is_masked(model):
    coded, blank = (LOG.assign(flow=LOG["flow"].mask(LOG.index == 9, v)) for v in (-9999, np.nan))
    np.testing.assert_array_equal(model.encode(coded).values, model.encode(blank).values)


def test_missing_setting_adds_codes_and_disables_detection(tmp_path):
    table = LOG.assign(
        flow=LOG["flow"].mask(LOG.index < 9, 0), temp=LOG["temp"].mask(LOG.index == 9, -999)
    )
    modality = train_series(table, tmp_path, {"input.missing": ["flow=0", "none"]}).config.input
    assert modality.scale[0] == pytest.approx(LOG["flow"].std(), rel=0.05)
    assert modality.scale[1] > 30
