import inspect
import re
import shutil
from pathlib import PurePath

import pytest

import cpc
from cpc import CPCError
from cpc.cli.main import main
from cpc.config.presets import build_config
from cpc.data.corpus.discovery import find_corpus
from cpc.tasks.evaluation.source import FeatureSource
from cpc.utils.data_options import get_data_options
from cpc.utils.name_patterns import NamePattern
from support import read_rows, train_pairs, train_tiny, write_audio

OPTION_NAMES = ["path_column", "root", "name_pattern", "encoding"]
STEMS = [f"{n % 2}_{speaker}_{n}" for speaker in ("ann", "bo", "cy") for n in range(4)]


def find_items(data, modality="speech", **options):
    with cpc.use_data_options(**options):
        return find_corpus(data, build_config(modality).input).items


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text or name)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A corpus in ESC-50's layout, with spoken-digit file names. Do not change it."""
    directory = tmp_path_factory.mktemp("parent") / "shipped"
    for seed, stem in enumerate(STEMS):
        write_audio(directory / f"audio/{stem}.wav", 0.6, seed)
    rows = [f"{stem}.wav,{'dog' if stem[0] == '0' else 'rain'}" for stem in STEMS]
    write_files(directory, {"meta/clips.csv": "\n".join(["FileName,category", *rows])})
    return directory


@pytest.fixture(scope="module")
def model(shipped, tmp_path_factory):
    options = {"path_column": "filename", "root": "audio"}
    return train_tiny(shipped / "meta/clips.csv", tmp_path_factory.mktemp("r"), steps=0, **options)


def test_every_call_that_takes_data_lists_the_options():
    functions = [getattr(cpc, name) for name in cpc.__all__ if name != "CPCTransformer"]
    functions = [f for f in functions if inspect.isfunction(f) or f is cpc.SearchIndex]
    parameters = {f.__name__: inspect.signature(f).parameters for f in functions}
    with_data = [name for name in parameters if "data" in parameters[name]]
    assert len(with_data) > 10
    assert [name for name in with_data if [*parameters[name]][-4:] != OPTION_NAMES] == []
    with pytest.raises(TypeError, match=r"extract\(\) got an unexpected keyword argument 'roots'"):
        cpc.extract("run", "data", "out", roots="audio")


def test_inner_block_keeps_overrides_and_resets_options():
    with cpc.use_data_options(root=PurePath("a"), path_column="b", encoding="cp1252"):
        with cpc.use_data_options(root=None, path_column="", encoding="cp1251"):
            assert get_data_options() == {"root": "a", "encoding": "cp1251"}
        assert get_data_options()["path_column"] == "b"
    assert get_data_options() == {}


@pytest.mark.parametrize(
    ("data", "root"),
    [
        ("shipped/meta/clips.csv", "shipped/audio"),
        ("shipped/meta/clips.csv", "../audio"),
        ("shipped/meta/clips.csv", "audio"),
        ("shipped/meta/clips.csv", "shipped"),
        ("shipped", "audio"),
        ("shipped", None),
    ],
)
def test_manifest_apart_from_its_audio(shipped, monkeypatch, data, root):
    monkeypatch.chdir(shipped.parent)
    items = find_items(data, path_column="filename", root=root)
    assert [(i.id, i.path) for i in items] == [(s, shipped / f"audio/{s}.wav") for s in STEMS]
    assert items[1].columns["category"] == "rain"


def test_root_is_searched_for_bare_names_and_paths_of_another_machine(tmp_path):
    cells = ["x", "y.wav", "/home/me/audio/a/1.wav", "D:\\audio\\b\\1.wav", "gone/2.wav"]
    names = ["fold1/x.wav", "test/y.wav", "a/1.wav", "b/1.wav", "c/2.wav", "fold1/x.txt"]
    write_files(tmp_path / "audio", dict.fromkeys(names))
    write_files(tmp_path, {"list.csv": "\n".join(["path", *cells])})
    items = find_items(tmp_path / "list.csv", root=tmp_path / "audio")
    assert [i.path for i in items] == [tmp_path / "audio" / n for n in [*names[:4], "gone/2.wav"]]
    assert [item.split for item in items[:2]] == [None, "test"]
    write_files(tmp_path / "audio", {"fold2/x.wav": ""})
    with pytest.raises(CPCError, match=r"fold1/x.wav and fold2/x.wav end in x"):
        find_items(tmp_path / "list.csv", root=tmp_path / "audio")


def test_root_replaces_the_audio_of_a_kaldi_directory(tmp_path):
    write_files(tmp_path, dict.fromkeys(["old/a.wav", "old/b.wav", "new/a.wav"]))
    write_files(tmp_path, {"data/wav.scp": "a old/a.wav\nb old/b.wav"})
    first, second = find_items(tmp_path / "data", root=tmp_path / "new")
    assert first.path == tmp_path / "new/a.wav"
    assert not second.path.exists()


def test_directory_reads_split_tables_that_have_the_path_column(tmp_path):
    files = {"meta/train.csv": "clip\na.wav", "meta/test.csv": "clip\nb.wav", "x.csv": "clip\nc"}
    write_files(tmp_path, files | dict.fromkeys(["audio/a.wav", "audio/b.wav"]))
    items = find_items(tmp_path, path_column="clip")
    assert {item.id: item.split for item in items} == {"a": "train", "b": "test"}


@pytest.mark.parametrize(("modality", "suffix"), [("timeseries", "csv"), ("text", "txt")])
def test_path_column_marks_a_table_as_a_manifest(tmp_path, modality, suffix):
    files = {f"logs/a.{suffix}": "x,y\n1,2\n3,4\n", "list.csv": f"file,text\na.{suffix},good"}
    write_files(tmp_path, files)
    for data in tmp_path, tmp_path / "list.csv":
        (item,) = find_items(data, modality, path_column="file", root=tmp_path / "logs")
        assert (item.path.name, item.columns["text"]) == (f"a.{suffix}", "good")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("meta/clips.csv", {}, r"`path_column='FileName'`, and set `root='.*shipped/audio'`$"),
        ("meta/clips.csv", {"path_column": "filename"}, r"12 of the 12 .*`root='.*/audio'`$"),
        ("meta/clips.csv", {"path_column": "file", "root": "audio"}, r"`path_column='FileName'`$"),
        ("meta/clips.csv", {"path_column": "filename", "root": "wav"}, "is not a directory"),
        ("", {"path_column": "file"}, "no table in"),
        ("", {"root": "audio"}, "is for a manifest"),
        ("", {"name_pattern": "{a}-{b}"}, "does not parse 12 of the 12 file names"),
        ("", {"name_pattern": "{digit}_{speaker}"}, "could be .*'ann_0'.* or .*'0_ann'"),
    ],
)
def test_wrong_options_give_the_fix(shipped, data, options, message):
    with pytest.raises(CPCError, match=message):
        find_items(shipped / data, **options)


def test_suggested_root_has_the_listed_subdirectories(tmp_path):
    files = dict.fromkeys(["moved/a/1.wav", "moved/b/1.wav", "moved/b/2.wav"])
    write_files(tmp_path, files | {"list.csv": "path\nb/1.wav\nb/2.wav"})
    with pytest.raises(CPCError, match=r"set `root='.*/moved'`"):
        find_items(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("listed", "present", "root", "expected"),
    [
        ("a/1.wav b/2.wav", "other/x/1.wav other/y/2.wav", None, []),
        ("a/1.wav b/1.wav", "other/1.wav", None, []),
        (
            "1.wav 2.wav",
            "clean/1.wav clean/2.wav noisy/1.wav noisy/2.wav",
            None,
            ["clean", "noisy"],
        ),
        ("1.wav 2.wav 3.wav", "a/1.wav b/1.wav b/2.wav b/3.wav", None, ["b"]),
        ("1.wav 2.wav", "flac/1.flac flac/2.flac wav/1.wav wav/2.wav", None, ["wav"]),
        ("1.wav 2.wav", "audio/fold1/1.wav audio/fold2/2.wav", None, ["audio"]),
        ("/old/wav/a/1.wav /old/wav/b/1.wav", "new/a/1.wav new/b/1.wav", None, ["new"]),
        ("a/1.wav a/2.wav", "x/wav/a/1.wav x/wav/a/2.wav wav/3.wav", "wav", ["x/wav"]),
    ],
)
def test_every_suggested_root_locates_the_files(tmp_path, listed, present, root, expected):
    directory = tmp_path / "corpus"
    manifest = "\n".join(["path", *listed.split()])
    write_files(directory, dict.fromkeys(present.split()) | {"list.csv": manifest})
    with pytest.raises(CPCError, match="missing") as error:
        find_items(directory / "list.csv", root=root)
    roots = re.findall("`root='(.*?)'`", str(error.value))
    assert roots == [str(directory / name) for name in expected]
    for suggested in roots:
        assert all(i.path.exists() for i in find_items(directory / "list.csv", root=suggested))


def test_mostly_missing_files_give_one_warning(model, tmp_path, messages):
    write_audio(tmp_path / "data/a.wav")
    write_files(tmp_path / "data", {f"{n}.flac": "" for n in range(9)})
    manifest = tmp_path / "data/list.csv"
    manifest.write_text("\n".join(["path", "a.wav", *(f"{n}.wav" for n in range(9))]))
    result = cpc.extract(model, manifest, tmp_path / "out")
    (warning,) = [record.message for record in messages.records if record.levelname == "WARNING"]
    assert "9 of the 10 files" in warning
    assert "check their suffixes" in warning
    assert len(result.skipped) == 9
    manifest.write_text("path\na.wav\n0.wav")
    cpc.extract(model, manifest, tmp_path / "other")
    assert "0.wav: No such file" in messages.text


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("{a}_{b}", "7_jo", [{"a": "7", "b": "jo"}]),
        ("{a}_{b}", "7-jo", []),
        ("{a}_{b}", "x_y_1", [{"a": "x", "b": "y_1"}, {"a": "x_y", "b": "1"}]),
        ("{a}_{b:d}", "x_y_1", [{"a": "x_y", "b": "1"}]),
        ("{a}_*", "x_y_1", [{"a": "x"}]),
        ("*_{a}", "x_y_1", [{"a": "1"}]),
        ("{a:2}{}.{b:1d}", "03ab.5", [{"a": "03", "b": "5"}]),
        ("{a}/s({b})", "x/yes/s(1)", [{"a": "yes", "b": "1"}]),
    ],
)
def test_name_pattern_parses_fields(pattern, name, expected):
    assert NamePattern(pattern).parse_path(PurePath(name)) == expected


@pytest.mark.parametrize("pattern", ["label", "{}", "{a", "{a}{A}", "{a:f}", "{a!r}", "{start}"])
def test_malformed_name_pattern_is_rejected(pattern):
    with pytest.raises(CPCError, match="is invalid"):
        NamePattern(pattern)


def test_name_pattern_gives_labels_groups_and_splits(tmp_path, messages):
    write_files(tmp_path, dict.fromkeys(["x/cat.ann.test.png", "x/dog.bo.train.png", "x/a.png"]))
    items = find_items(tmp_path, "image", name_pattern="{label}.{speaker}.{split}")
    actual = [(item.columns["label"], item.group, item.split) for item in items]
    assert actual == [("x", None, None), ("cat", "ann", "test"), ("dog", "bo", "train")]
    assert "does not parse 1 of the 3 file names" in messages.text


def test_commands_apply_the_options_and_the_model_does_not_keep_them(model, shipped, tmp_path):
    assert model.config.input.column == "path"
    flags = ["--path-column", "filename", "--root", "audio", "--name-pattern", "{digit}_{who}_*"]
    manifest = str(shipped / "meta/clips.csv")
    assert main(["extract", str(model.folder), manifest, "--out", str(tmp_path), *flags]) == 0
    row = read_rows(tmp_path / "index.csv")[-1]
    assert (row["category"], row["digit"], row["who"]) == ("rain", "1", "cy")
    with cpc.use_data_options(name_pattern="*_{speaker}_{take}"):
        assert FeatureSource.open(tmp_path, None, None, None).items[-1].group == "cy"
    with cpc.use_data_options(path_column="filename"):
        for data in manifest, shipped:
            assert len(FeatureSource.open(tmp_path, data, None, None).items) == len(STEMS)


def test_experiment_file_repeats_the_options(model, tmp_path):
    repeat = cpc.train(config=model.folder / "experiment.toml", out=tmp_path)
    assert repeat.digest() == model.digest()
    assert 'root = "audio"' in (tmp_path / "experiment.toml").read_text()


def test_search_query_need_not_follow_the_options_of_the_data(model, shipped, tmp_path):
    shutil.copy(shipped / f"audio/{STEMS[5]}.wav", tmp_path / "query.wav")
    options = {"path_column": "filename", "root": "audio", "name_pattern": "{a}_{b}_{c}"}
    manifest = shipped / "meta/clips.csv"
    assert cpc.search(model, manifest, tmp_path, top=1, **options).matches[0].id == STEMS[5]
    assert len(cpc.search(model, manifest, manifest, top=1, **options).matches) == len(STEMS)


def test_pairs_read_another_path_column_and_root(captions, image_directory, tmp_path):
    model = train_pairs(captions, tmp_path / "run", steps=0)
    text = captions.read_text().replace(f"{image_directory}/", "").replace("path,", "photo,")
    (tmp_path / "list.csv").write_text(text)
    options = {"path_column": "photo", "root": image_directory, "name_pattern": "{n:d}"}
    assert str(cpc.recall(model, tmp_path / "list.csv", **options)) == str(
        cpc.recall(model, captions)
    )
