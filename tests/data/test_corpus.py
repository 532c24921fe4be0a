import errno
import gzip
import os
import shutil
import unicodedata

import pytest

from cpc import CPCError
from cpc.config.presets import build_config
from cpc.data.corpus.discovery import find_corpus
from cpc_plugins.speech.modality import SpeechModality
from support import write_audio


class ListedSpeech(SpeechModality):
    requires_files = False


def find_items(data):
    return find_corpus(data, ListedSpeech(name="speech")).items


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_find_corpus_gives_unique_ids_and_ignores_side_files(tmp_path):
    create_files(tmp_path, "a/1.wav", "a/1.flac", "b/1.WAV", "b/1.txt", ".DS_Store", "b/._1.WAV")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert [item.id for item in find_items(tmp_path)] == ["a/1.flac", "a/1.wav", "b/1"]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train-clean-100/x.wav", "train"),
        ("Dev/dog/x.wav", "valid"),
        ("dog/test-other/x.wav", "test"),
        ("Coffee_TEST.wav", "test"),
        ("train_station/x.wav", None),
    ],
)
def test_find_corpus_infers_split_from_path(tmp_path, name, split):
    create_files(tmp_path, name)
    assert find_items(tmp_path)[0].split == split


def test_find_corpus_infers_librispeech_speakers(tmp_path):
    create_files(tmp_path, "19/198/19-198-0001.flac", "logs/2024-01-0930.flac")
    assert [item.group for item in find_items(tmp_path)] == ["19", None]


CLEAN = "path,start,end,speaker,split\nsub/café.wav,0.5,1.25,Zoë,train\nb.wav,,,Al,test\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").replace("/", "\\").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", "\t").encode(),
        CLEAN.replace(",", " , ").encode(),
        CLEAN.replace(",", ";").replace("0.5", "0,5").replace("1.25", "1,25").encode(),
        CLEAN.replace("path", "Path").replace("split", "SPLIT").replace("test", "Test").encode(),
        CLEAN.replace("0.5", "0:00:00.500").replace("1.25", "00:01.25").encode(),
        ("My corpus, 2024\n\n" + CLEAN.replace("\n", "\n,,,,\n\n")).encode(),
    ],
)
def test_manifest_dialects_give_same_items(tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    actual = [(i.path, i.start, i.end, i.group, i.split) for i in find_items(tmp_path / "list.csv")]
    assert actual == [
        (tmp_path / "sub/café.wav", 0.5, 1.25, "Zoë", "train"),
        (tmp_path / "b.wav", 0, None, "Al", "test"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file\na.wav", "column named path"),
        ("path,Path\na.wav,b.wav", "names a column twice"),
        ("path,start\na.wav,soon", "line 2: start is 'soon'"),
        ('path,start\na.wav,"1,250"', "decimals or thousands"),
        ("path,start\na.wav,1:75:00", "not a time in seconds or as h:mm:ss"),
        ("path,start,end\na.wav,1:02:03.5,62:03", "3723 s, is not after the start, 3723.5 s"),
        ("path,start,end\na.wav,2,1", "not after the start"),
        ("path\na.wav,dog", "2 cells under a header of 1"),
        ("path,label\n,dog", "names no file"),
        ("path", "has no speech files"),
    ],
)
def test_invalid_manifest_raises_with_cause(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(CPCError, match=message):
        find_items(tmp_path / "list.csv")


def test_directory_manifest_applies_and_keeps_unlisted_files(tmp_path):
    create_files(tmp_path, "a.wav", "b.wav")
    (tmp_path / "manifest.csv").write_text("path,split\nb.wav,test\n")
    assert [(item.id, item.split) for item in find_items(tmp_path)] == [("b", "test"), ("a", None)]


def test_test_split_survives_symlink_and_empty_cell(tmp_path):
    create_files(tmp_path, "real/a.wav", "real/test/b.wav")
    (tmp_path / "real/manifest.csv").write_text(
        f"path,split\n{tmp_path}/real/a.wav,test\ntest/b.wav,"
    )
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert [item.split for item in find_items(tmp_path / "link")] == ["test", "test"]


def test_manifest_accepts_markdown_fence_and_decomposed_accents(tmp_path):
    name = unicodedata.normalize("NFD", "José uno.wav")
    write_audio(tmp_path / name)
    (tmp_path / "list.csv").write_text("```csv\npath,split\nJosé uno.wav,Test.\n```\n", "utf-8")
    (item,) = find_corpus(tmp_path / "list.csv", build_config("speech").input).items
    assert (item.path.name, item.split) == (name, "test")


@pytest.mark.parametrize(
    "layout",
    [
        "train/car/a=train train/train/a=train test/car/a=test test/train/a=test",
        "train/test/a=train train/car/a=train val/train/a=valid val/car/a=valid",
        "car/a= ship/a= train/a=",
        "Anna/a= Val/a= Dev/a=",
        "Val/a= Dev/a=",
        "car/a= ship/a= train/a= Val/a= Dev/a=",
        "car/a= ship/a= train/a= test/train/a=test test/car/a=test",
        "train/Val/a=train train/Dev/a=train test/Dev/a=test",
        "audio/a= val/a=valid",
        "anna/a= ben/a= test/a=test",
        "train/a=train test/a=test extra_stuff/a=",
        "train_audio/a=train test_audio/a=test",
        "audio/a= audio_test/a=test",
        "seg_train/a=train seg_test/a=test seg_pred/a=",
        "train2017/a=train val2017/a=valid",
        "train_station/a= test_tube/a= dog/a=",
        "test/train/a=train test/val/a=valid",
        "dog/train/a=train dog/test/a=test cat/train/a=train",
        "train_01=train train_02=train test_01=test",
        "train= test= car= ship=",
    ],
)
def test_split_names_are_judged_by_their_siblings(tmp_path, layout):
    expected = dict(entry.split("=") for entry in layout.split())
    create_files(tmp_path, *(f"{name}.wav" for name in expected))
    assert {item.id: item.split or "" for item in find_items(tmp_path)} == expected


SPLIT_TABLE = "path,split\naudio/a.wav,train\naudio/b.wav,test\n"


@pytest.mark.parametrize(
    "tables",
    [
        {"Manifest.csv": SPLIT_TABLE},
        {"manifest.tsv": SPLIT_TABLE.replace(",", "\t")},
        {"manifest.csv.gz": SPLIT_TABLE},
        {"metadata.csv": SPLIT_TABLE.replace("path", "file_name")},
        {"train.csv": "path\naudio/a.wav", "test.csv": "path\naudio/b.wav"},
        {"train.csv": "fname,label\na.wav,dog", "test.csv": "fname,label\nb.wav,cat"},
        {"meta/labels.csv": "id,split\na,train\nb,test"},
        {"testing_list.txt": "audio/b.wav"},
        {"metadata.csv": SPLIT_TABLE.replace("split", "Set")},
        {"meta/labels.csv": "id,subset\na,train\nb,test"},
        {"manifest.csv": "path,set\naudio/a.wav,indoor\naudio/b.wav,", "test.txt": "b.wav"},
        {"metadata.jsonl": '{"file": "a.wav", "split": "train"}\n{"f": "b.wav", "split": "test"}'},
        {"test_manifest.json": '{"audio_filepath": "audio/b.wav", "text": "a"}\n'},
        {"data.json": f'{{"clips": [{"{}, " * 20_000}{{"name": "b.wav", "split": "test"}}]}}'},
    ],
)
def test_tables_in_directory_give_splits(tmp_path, tables):
    create_files(tmp_path, "audio/a.wav", "audio/b.wav", *tables)
    for name, text in tables.items():
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    actual = sorted((item.path.name, item.split == "test") for item in find_items(tmp_path))
    assert actual == [("a.wav", False), ("b.wav", True)]


def test_data_tables_named_train_and_test_are_splits(tmp_path):
    for name in "train.csv", "test.csv", "notes.csv":
        (tmp_path / name).write_text(f"text\nA row of {name}")
    items = find_corpus(tmp_path, build_config("text").input).items
    assert [item.split for item in items] == [None, "test", "train"]


def test_training_items_that_repeat_test_data_are_set_aside(tmp_path, messages):
    for seed, name in enumerate("abc"):
        write_audio(tmp_path / f"{name}.wav", seed=seed)
    shutil.copy(tmp_path / "a.wav", tmp_path / "copy.wav")
    rows = ["a.wav,,,test", "a.wav,,,train", "copy.wav,,,valid", "b.wav,,,train"]
    rows += ["c.wav,0,0.4,train", "c.wav,0.4,0.8,test", "c.wav,0.7,1,train"]
    (tmp_path / "list.csv").write_text("\n".join(["path,start,end,split", *rows]))
    actual = [item.split for item in find_items(tmp_path / "list.csv")]
    assert actual == ["test", "duplicate", "duplicate", "train", "train", "test", "duplicate"]
    assert "Set aside 3 items" in messages.text


def test_unreadable_directory_and_link_loop_are_skipped(tmp_path, monkeypatch, messages):
    create_files(tmp_path, "a.wav", "locked/b.wav")
    (tmp_path / "loop").symlink_to("loop")
    scandir = os.scandir

    def deny_locked(path):
        if path.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_locked)
        assert [item.id for item in find_items(tmp_path)] == ["a"]
    assert "locked: Permission denied" in messages.text
    assert f"skipped {tmp_path / 'loop'}" in messages.text
