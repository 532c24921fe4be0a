import bz2
import gzip
import lzma
import zipfile
from compression import zstd

import openpyxl
import pytest

from cpc import CPCError, ReadError
from cpc.utils.data_options import use_data_options
from cpc.utils.tables import Table
from cpc.utils.text_files import open_utf8, read_text

TEXT = "path,label\na.wav,кошка\n"
ROWS = [{"path": "a.wav", "label": "кошка"}]


def read_cells(path):
    return [row.cells for row in Table(path, ["path"])]


def test_legacy_encoding_is_refused_until_named(tmp_path):
    (legacy := tmp_path / "a.csv").write_text(TEXT, "cp1251")
    (utf8 := tmp_path / "b.csv").write_text(TEXT, "utf-8")
    with pytest.raises(ReadError, match="set `encoding`"):
        read_text(legacy)
    with use_data_options(encoding="cp1251"), open_utf8(legacy) as stream:
        assert read_text(legacy) == read_text(utf8) == stream.read().decode() == TEXT
    with pytest.raises(CPCError, match="must name a codec"), use_data_options(encoding="klingon"):
        pass


@pytest.mark.parametrize(
    ("suffix", "codec"), {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.items()
)
def test_compressed_table_is_read_and_truncation_is_reported(tmp_path, suffix, codec):
    path = tmp_path / f"a.csv.{suffix}"
    path.write_bytes(codec.compress(TEXT.encode("utf-16")))
    assert read_cells(path) == ROWS
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(ReadError, match="cut off or damaged"):
        read_text(path)


def test_zipped_table_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("a.csv", TEXT)
    assert read_cells(tmp_path / "a.csv.zip") == ROWS


def test_workbook_is_read_unless_several_sheets_have_cells(tmp_path):
    workbook = openpyxl.Workbook()
    for line in TEXT.split():
        workbook.active.append(line.split(","))
    sheet = workbook.create_sheet("Notes")
    workbook.save(tmp_path / "a.xlsx")
    assert read_cells(tmp_path / "a.xlsx") == ROWS
    sheet.append(["note"])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(ReadError, match="Sheet, Notes"):
        read_text(tmp_path / "a.xlsx")
