import numpy as np
import pytest

from cpc import ReadError
from cpc.modality.items import Item
from cpc_plugins.timeseries.io.roles import TableLayout
from cpc_plugins.timeseries.io.sources import load_series

NAN = np.nan
UNIVARIATE = [[[1, NAN, 3]], [[4, 5]]]
BIVARIATE = [[[1, NAN, 3], [7, 8, 9]], [[4, 5], [6, 7]]]
TS_HEADER = "# About\n@problemName X\n@classLabel true a b\n"
FILES = {
    "a.ts": (TS_HEADER + "@data\n1,?,3:7,8,9:a\n\n4,5:6,7:b\n", BIVARIATE),
    "b.ts": (
        TS_HEADER + "@timeStamps True\n@data\n(2020-01-01 00:00:00,1),(2020-01-01 00:01:00,?),"
        "(2020-01-01 00:02:00,3):a\n(2021-05-05 10:00:00,4),(2021-05-05 10:01:00,5):b",
        UNIVARIATE,
    ),
    "a.arff": (
        "% About\n@attribute x numeric\n@attribute c {a,b}\n@DATA\n1,?,3,a\n4,5,?,b\n",
        UNIVARIATE,
    ),
    "b.arff": ("@end r\n@attribute c {a,b}\n@data\n'1,?,3\\n7,8,9',a\n'4,5\\n6,7',b\n", BIVARIATE),
    "X_TRAIN.tsv": ("a\t1\tNaN\t3\nb\t4\t5\tNaN\n", UNIVARIATE),
}


@pytest.mark.parametrize("name", FILES)
def test_load_series_reads_archive_formats(tmp_path, name):
    text, expected = FILES[name]
    (tmp_path / name).write_text(text)
    actual = load_series(Item("", tmp_path / name), TableLayout())
    assert [series.labels["label"] for series in actual] == ["a", "b"]
    for series, values in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(list(series.channels.values()), values)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ts", TS_HEADER, "no @data"),
        ("a.ts", TS_HEADER + "@data\n1,2:a\n3,4", "line 6 is malformed"),
        ("a.arff", FILES["a.arff"][0][:-5], "5 is not a declared class"),
        ("X_TEST.tsv", "a\t1\t2\t3\n" * 4 + "b\t1\t2", "line 5 is truncated"),
        ("a.csv", FILES["a.ts"][0], "must end in .ts"),
    ],
)
def test_load_series_rejects_truncated_or_misnamed_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ReadError, match=message):
        load_series(Item("", tmp_path / name), TableLayout())


@pytest.mark.parametrize(
    ("attributes", "row", "labels"),
    [
        ("att1 att2 att3 price", "1,2,3,9.5", {"label": "9.5"}),
        ("a b c target", "1,2,3,9.5", {"label": "9.5"}),
        ("id t0 t1 t2 y", "7,1,2,3,9.5", {"id": "7", "label": "9.5"}),
        ("class t0 t1 t2", "4,1,2,3", {"label": "4"}),
        ("t0 t1 t2", "1,2,3", {}),
        ("RELATIONAL price", "'1,2,3',9.5", {"label": "9.5"}),
    ],
)
def test_read_arff_keeps_numeric_targets_out_of_samples(tmp_path, attributes, row, labels):
    header = "".join(f"@attribute {name} numeric\n" for name in attributes.split())
    header = header.replace("RELATIONAL numeric", "r relational\n@attribute t numeric\n@end r")
    (tmp_path / "a.arff").write_text(f"{header}@data\n{row}\n")
    (series,) = load_series(Item("", tmp_path / "a.arff"), TableLayout())
    assert (series.channels["0"].tolist(), series.labels) == ([1, 2, 3], labels)
