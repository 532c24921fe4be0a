"""Every table dialect gives the features of the clean table, or an error that names the cause."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cpc
from cpc.kit import Item
from cpc_plugins.timeseries.io import delimited, sources
from cpc_plugins.timeseries.io.delimited import infer_column_type
from cpc_plugins.timeseries.io.roles import TableLayout
from support import make_sensor_log, read_rows, train_series

LOG = make_sensor_log(200)
CLEAN = LOG.to_csv(index=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_series(LOG, tmp_path_factory.mktemp("run"))


def format_log(time_format, time_header="time,"):
    text = LOG.assign(time=LOG["time"].dt.strftime(time_format)).to_csv(index=False)
    return text.replace("time,", time_header).replace('"', "")


JITTER = pd.to_timedelta(np.random.default_rng(0).uniform(-5, 5, 200) * (LOG.index % 199 > 0), "s")
LONG = LOG.melt("time")
LAG = pd.to_timedelta(np.random.default_rng(0).uniform(0, 9, 400) * (LONG.index >= 200), "s")
VARIANTS = {
    "semicolons and decimal commas": LOG.to_csv(index=False, sep=";", decimal=","),
    "tabs and CRLF": LOG.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "quoted decimal commas": LOG.to_csv(index=False, decimal=","),
    "thousands": LOG.assign(flow=LOG["flow"].map("{:,.2f}".format)).to_csv(index=False),
    "currency": LOG.assign(flow=LOG["flow"].map("${:,.2f}".format)).to_csv(index=False),
    "percent": LOG.assign(temp=LOG["temp"].map("{}%".format)).to_csv(index=False),
    "spaces": CLEAN.replace(",", " , "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "title": "Pompe à eau, 2024\n\n" + CLEAN,
    "padded title": "Pump 7,,\n,,\n" + CLEAN,
    "title with a date": "Exported,2024-03-02,\nLogger,12,\n" + CLEAN,
    "title as wide as the header": "TOA5,Station,CR1000\n" + CLEAN,
    "units row": CLEAN.replace("temp\n", "temp\n,l/s,K\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "unnamed index": LOG.to_csv(),
    "R's index": LOG.to_csv(index_label=False),
    "newest first": LOG[::-1].to_csv(index=False),
    "other order and case": LOG[["temp", "time", "flow"]]
    .rename(columns=str.upper)
    .to_csv(index=False),
    "rows that end in a comma": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "compact seconds": format_log("%Y%m%d%H%M%S"),
    "compact minutes": format_log("%Y%m%d%H%M"),
    "more columns": LOG.assign(note="ok", extra=np.pi).to_csv(index=False),
    "repeated rows": pd.concat([LOG, LOG[50:60]]).to_csv(index=False),
    "jitter": LOG.assign(time=LOG["time"] + JITTER).to_csv(index=False),
    "day first": format_log("%d.%m.%Y %H:%M"),
    "month first": format_log("%m/%d/%y %I:%M %p"),
    "month names": format_log("%d %b %Y %H:%M"),
    "with a zone": format_log("%Y-%m-%dT%H:%M:%SZ"),
    "date and time apart": format_log("%Y-%m-%d,%H:%M", "date,time,"),
    "date and AM/PM": format_log("%m/%d/%Y,%I:%M:%S %p", "date,time,"),
    "date and HHMM": format_log("%Y%m%d,%H%M", "date,time,"),
    "date and HHMMSS": format_log("%Y-%m-%d,%H%M%S", "date,time,"),
    "date and dotted time": format_log("%d/%m/%Y,%H.%M.%S", "Date,Time,"),
    "time before date": format_log("%H:%M %d/%m/%Y"),
    **{
        f"Unix {unit}": LOG.assign(time=LOG["time"].dt.as_unit(unit).astype(int)).to_csv()
        for unit in ("ms", "us", "ns")
    },
    "long form": LOG.melt("time").to_csv(index=False),
    "long form, each sensor on its own clock": LONG.assign(time=LONG["time"] + LAG).to_csv(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variant_gives_same_features_as_clean_table(model, variant, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "HEAD_BYTES", 2000)
    monkeypatch.setattr(delimited, "_BATCH_BYTES", 3000)
    content = VARIANTS[variant]
    (tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    actual = model.encode(tmp_path / "log.csv")
    np.testing.assert_allclose(actual.values, model.encode(LOG).values, atol=1e-5)
    np.testing.assert_array_equal(actual.timestamps, LOG["time"])


def test_parquet_array_and_indexed_frame_give_same_features(model, tmp_path):
    values = LOG[["flow", "temp"]].to_numpy()
    LOG.to_parquet(tmp_path / "log.parquet")
    np.save(tmp_path / "log.npy", values)
    for source in (*tmp_path.iterdir(), LOG.set_index("time"), values, values.T):
        np.testing.assert_allclose(model.encode(source).values, model.encode(LOG).values, atol=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("temp", "heat"), "no channel temp, only flow, heat"),
        (CLEAN.replace("temp", "Flow"), "two columns are named Flow"),
        (CLEAN + "2024-03-21 00:00:00,error,1\n", "flow holds the text 'error'"),
        (CLEAN + "2024-03-21 00:00:00,12", "truncated or corrupt"),
        (CLEAN + ",1,1\n", "no time in row 201"),
        (CLEAN.replace("\n", "\n2024-03-19 23:59:00,error,1\n", 1), "holds the text 'error'"),
        (pd.concat([LOG, LOG[:90]]).to_csv(), "the time restarts at 2024-03-20T00:00"),
        (LOG.assign(pump=["a", "b"] * 100).to_csv(), "pump changes with nearly every row"),
        (format_log("03/04/2024 %H:%M"), "day or the month first"),
        (format_log("%Y-%m-%d"), "most timestamps repeat"),
        (make_sensor_log(50, period="1h").to_csv(), "times the model's 60 s"),
        ('time,flow,temp\n0,"1,234",1\n', "decimals or thousands"),
        (LOG.assign(time=45371 + LOG.index / 1440).to_csv(), "seconds or a spreadsheet's date"),
        (format_log("%y-%m-%d %H:%M"), "year first or last: set `input.time_format`"),
        ("time;flow;temp\n0;1.234;1\n", "decimals or thousands: set `input.decimal`"),
        (LOG.assign(time=5 * 10**13 + LOG.index * 10**7).to_csv(), "not a Unix time"),
        ("time,flow,temp\n", "no row holds numbers"),
    ],
    ids=range(17),
)
def test_invalid_or_ambiguous_table_raises_read_error(model, tmp_path, content, message):
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(cpc.ReadError, match=message):
        model.encode(tmp_path / "log.csv")


def test_single_column_with_decimal_commas_is_parsed(tmp_path):
    LOG[["temp"]].to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False)
    modality = train_series(tmp_path / "log.csv", tmp_path / "run").config.input
    assert (modality.channels, modality.mean) == (("temp",), pytest.approx([0], abs=0.1))


def test_numeric_header_names_channels(tmp_path):
    LOG[["flow", "temp"]].to_csv(tmp_path / "log.csv", header=["101", "102"], index=False)
    assert train_series(tmp_path / "log.csv", tmp_path / "run").config.input.channels == (
        "101",
        "102",
    )


@pytest.mark.parametrize("separator", [" ", "\N{NO-BREAK SPACE}", "'"])
def test_infer_column_type_removes_thousands_separators(separator):
    cells = pa.array([f"1{separator}200,5", "7,25", f"-2{separator}000{separator}000"])
    assert infer_column_type(cells, ";").to_pylist() == [1200.5, 7.25, -2e6]


@pytest.mark.parametrize("shape", [(3, 20_001), (2, 20_001, 3)])
def test_train_rejects_array_with_too_many_columns(shape, tmp_path):
    with pytest.raises(cpc.CPCError, match="20,001 columns exceed the limit"):
        cpc.train("timeseries", np.zeros(shape), tmp_path, settings={"input.time_runs": "down"})


@pytest.mark.parametrize(
    ("delimiter", "temp", "flow", "expected"),
    [
        (";", "20,5", ["1.250", "2.000"], [1250, 2000]),
        (";", "20.5", ["1,250", "2,000"], [1250, 2000]),
        (";", "20,5", ["1,250", "2,000"], [1.25, 2]),
        ("\t", "20.5", ["1.250", "2.000"], [1.25, 2]),
        ("\t", "20", ["1.250", "997", "998", "999"], [1250, 997, 998, 999]),
        (";", "20", ["1.250.000", "2.000"], [1_250_000, 2000]),
        ("|", "20", ["12,34,567", "2,000"], [1_234_567, 2000]),
    ],
)
def test_decimal_separator_is_inferred_from_whole_table(tmp_path, delimiter, temp, flow, expected):
    rows = [f"temp{delimiter}flow", *(f"{temp}{delimiter}{cell}" for cell in flow)]
    (tmp_path / "log.csv").write_text("\n".join(rows))
    (series,) = sources.load_series(Item("", tmp_path / "log.csv"), TableLayout())
    assert series.channels["flow"].tolist() == expected


@pytest.mark.parametrize(("decimal", "mean"), [(None, 100.5), ("point", 100.5), ("comma", 100_500)])
def test_training_reports_ambiguous_point_between_tabs(tmp_path, messages, decimal, mean):
    table = LOG[["time"]].assign(flow=100.5 + np.sin(LOG.index) / 3)
    table.to_csv(tmp_path / "log.tsv", sep="\t", index=False, float_format="%.3f")
    model = train_series(tmp_path / "log.tsv", tmp_path / "run", {"input.decimal": decimal})
    assert model.config.input.mean == pytest.approx([mean], rel=1e-3)
    assert messages.text.count("'100.500' could mark decimals or thousands") == (decimal is None)


def test_readings_with_units_are_not_taken_for_labels(tmp_path):
    table = LOG.assign(dose=np.repeat(["5 mg", "10 mg"], len(LOG) // 2))
    assert sources.parse_chunk(table, TableLayout()).roles["dose"] == "label"
    with pytest.raises(cpc.CPCError, match=r"the column temp holds the text '\S+ °C'"):
        train_series(table.assign(temp=LOG["temp"].map("{:.2f} °C".format)), tmp_path)


def test_settings_override_dialect_detection(tmp_path):
    (tmp_path / "log.csv").write_text("Pump One\ntime flow\n240320 1.250\n240321 2.000\n")
    layout = TableLayout(delimiter=" ", header_row=2, decimal="comma", time_format="%y%m%d")
    (series,) = sources.load_series(Item("", tmp_path / "log.csv"), layout)
    assert series.channels["flow"].tolist() == [1250, 2000]
    assert (series.origin, series.period) == (np.datetime64("2024-03-20"), 86_400)


def test_unset_settings_are_not_saved(model):
    added = {"delimiter", "header_row", "decimal", "time_format", "missing"}
    assert added.isdisjoint(model.config.input.model_dump())


def test_compressed_tables_and_workbook_sheets_are_read(model, tmp_path):
    for name in ("a.csv.gz", "b.csv.zip", "c.xlsx"):
        (LOG.to_excel if name.endswith("x") else LOG.to_csv)(tmp_path / name, index=False)
    with pd.ExcelWriter(tmp_path / "d.xlsx") as writer:
        for name, table in {"May": LOG, "Notes": pd.Series(["text"]), "June": LOG}.items():
            table.to_excel(writer, sheet_name=name, index=False)
    rows = read_rows(cpc.extract(model, tmp_path, tmp_path / "out").index)
    assert [row["id"] for row in rows] == ["a", "b", "c", "d/May", "d/June"]
    actual = [np.load(tmp_path / "out" / row["features"]) for row in rows]
    np.testing.assert_allclose(actual, [model.encode(LOG).values] * 5, atol=1e-5)


@pytest.mark.parametrize("row", [0, 199])
def test_legacy_encoding_needs_encoding_argument(tmp_path, monkeypatch, row):
    monkeypatch.setattr(sources, "HEAD_BYTES", 2000)
    table = LOG.assign(note=np.where(LOG.index == row, "кошка", "none"))
    table.to_csv(tmp_path / "log.csv", index=False, encoding="cp1251")
    with pytest.raises(cpc.ReadError, match="set `encoding`"):
        sources.load_series(Item("", tmp_path / "log.csv"), TableLayout())
    (series,) = sources.load_series(
        Item("", tmp_path / "log.csv", encoding="cp1251"), TableLayout()
    )
    assert series.labels["note"][row] == "кошка"
