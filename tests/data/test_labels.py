from pathlib import Path

import numpy as np
import pytest

from cpc import CPCError
from cpc.data.corpus import labels as labelling
from cpc.modality.items import Item
from cpc_plugins.speech.modality import SpeechModality


def label_items(items, source):
    return labelling.label_items(items, SpeechModality(), source)


def make_items(*names):
    return [Item(name.rpartition(".")[0], Path("/data", name)) for name in names]


def test_directory_labels_skip_split_directories():
    actual = label_items(
        make_items("train/dog/1.wav", "test/train/1.wav", "test/dog/1.wav"), "folders"
    )
    assert list(actual.values()) == ["dog", "train", "dog"]
    actual = label_items(make_items("dog/train/1.wav", "cat/test/1.wav"), "folders")
    assert list(actual.values()) == ["dog", "cat"]


def test_label_items_rejects_labels_differing_only_in_case():
    with pytest.raises(CPCError, match="differ only in case"):
        label_items(make_items("dog/1.wav", "Dog/2.wav"), "folders")


def test_label_table_reads_intervals(tmp_path):
    (tmp_path / "labels.csv").write_text("File;Start;End;Phone\nx.wav;1,5;2;b\nx.wav;0;1;a\n")
    intervals = label_items(make_items("deep/x.wav"), tmp_path / "labels.csv")["deep/x"]
    assert intervals.labels.tolist() == ["a", "b"]
    assert intervals.find_indices(np.array([0, 0.99, 1, 1.5, 2])).tolist() == [0, 0, -1, 1, -1]


def test_label_items_rejects_ambiguous_file_name(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("path,start,end,label\na/1.wav,0,1,x\n")
    assert list(label_items(make_items("a/1.wav", "b/1.wav"), table)) == ["a/1"]
    table.write_text("path,start,end,label\n1.wav,0,1,x\n")
    with pytest.raises(CPCError, match="cannot pair"):
        label_items(make_items("a/1.wav", "b/1.wav"), table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,start,end,label\nx,0,2,a\nx,1,3,b", "overlap at 1 s"),
        ("id,label\nx,a", "needs the columns start and end"),
        ("id,start,end,word,phone\nx,0,1,a,b", "`tier`"),
        ("id,start,end,label\ny,0,1,a", "labels for none of the items"),
    ],
)
def test_invalid_label_table_raises_with_cause(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(CPCError, match=message):
        label_items(make_items("x.wav"), tmp_path / "labels.csv")


def test_label_items_ignores_key_in_different_directory(tmp_path):
    (tmp_path / "l.csv").write_text("path,start,end,label\nanna/1,0,1,x\nanna/2,0,1,x\n")
    assert list(label_items(make_items("anna/1.wav", "ben/2.wav"), tmp_path / "l.csv")) == [
        "anna/1"
    ]


def test_label_items_rejects_segment_relative_times(tmp_path):
    (tmp_path / "l.csv").write_text("id,start,end,label\nu,0,8,x\n")
    with pytest.raises(CPCError, match="from the start of the file"):
        label_items([Item("u", Path("a.wav"), 1, 9)], tmp_path / "l.csv")


def test_label_items_matches_composed_and_decomposed_accents(tmp_path):
    apart, whole = "the\N{COMBINING ACUTE ACCENT}", "th\N{LATIN SMALL LETTER E WITH ACUTE}"
    actual = make_items(f"{apart}/1.wav", f"{whole}/2.wav")
    assert set(label_items(actual, "folders").values()) == {whole}
    (tmp_path / "labels.csv").write_text(f"id,start,end,label\n{whole}/1,0,1,{apart}")
    assert label_items(actual, tmp_path / "labels.csv")[f"{apart}/1"].labels.tolist() == [whole]
