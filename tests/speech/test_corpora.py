import gzip
import json
import tarfile

import numpy as np
import pytest
import soundfile

import cpc
from cpc import CPCError
from cpc.data.corpus.discovery import find_corpus
from cpc_plugins.speech.corpora.librispeech import download_subset
from cpc_plugins.speech.modality import SpeechModality
from support import SAMPLE_RATE, TINY, build_untrained_model, generate_noise, read_rows


class ListedSpeech(SpeechModality):
    requires_files = False


def find_items(data):
    return find_corpus(data, ListedSpeech(name="speech")).items


def describe_items(data):
    return [
        (i.id, i.path.name, i.start, i.end, i.split, i.group, i.columns.get("text"))
        for i in find_items(data)
    ]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(
            (gzip.compress if name.endswith(".gz") else bytes)(text.encode())
        )


def test_librispeech_transcripts_are_reread_after_edit(tmp_path):
    for text in "THE FIRST", "THE SECOND":
        write_files(
            tmp_path, {"19/8/19-8-0001.flac": "", "19/8/19-8.trans.txt": f"19-8-0001 {text}\n"}
        )
        assert describe_items(tmp_path)[0][-2:] == ("19", text)


def test_common_voice_tables_give_splits_speakers_and_text(tmp_path):
    rows = ['c1\ta.mp3\t"Yes, she said\n', 'c2\tb.mp3\t"""No"", I said"\n', "c3\tc.mp3\t\n"]
    tables = {"train": rows[:1], "test": rows[1:2], "validated": rows}
    header = "client_id\tpath\tsentence\n"
    write_files(
        tmp_path, {f"cy/{name}.tsv": header + "".join(lines) for name, lines in tables.items()}
    )
    write_files(tmp_path, {f"cy/clips/{name}.mp3": "" for name in "abc"})
    a, b, c = [
        ("a", "a.mp3", 0, None, "train", "c1", '"Yes, she said'),
        ("b", "b.mp3", 0, None, "test", "c2", '"No", I said'),
        ("c", "c.mp3", 0, None, None, "c3", ""),
    ]
    assert describe_items(tmp_path) == describe_items(tmp_path / "cy") == [b, a, c]
    assert describe_items(tmp_path / "cy/train.tsv") == [a]
    assert [item.split for item in find_items(tmp_path / "cy/validated.tsv")] == [
        None,
        "test",
        None,
    ]
    assert all(item.path.exists() for item in find_items(tmp_path))


KALDI = {
    "audio/my day.wav": "",
    "data/train_si84/wav.scp": "day audio/my day.wav\r\n\n",
    "data/train_si84/segments": "u1 day 0.5 2\nu2\tday 3 -1\n",
    "data/train_si84/utt2spk": "u1 ann\nu2 ben\n",
    "data/train_si84/text": "u1 ŋa  ku\nu2\n",
}


def test_kaldi_directory_gives_segments_speakers_and_text(tmp_path):
    write_files(tmp_path, KALDI | {"data/all/wav.scp": "x /b.wav", "data/test/wav.scp": "x /b.wav"})
    assert describe_items(tmp_path / "data") == [
        ("x", "b.wav", 0, None, "test", None, None),
        ("u1", "my day.wav", 0.5, 2, "train", "ann", "ŋa ku"),
        ("u2", "my day.wav", 3, None, "train", "ben", None),
    ]
    assert [item.path.exists() for item in find_items(tmp_path / "data/train_si84")] == [True] * 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "day touch ran |", "Commands are never run"),
        ("wav.scp", "day a.wav\nday b.wav", "line 2: day has another entry"),
        ("segments", "u1 night 0 1", "'night' is not in wav.scp"),
        ("segments", "u1 day 0 1 top", "optionally a channel"),
        ("segments", "u1 day nan 1", "expected a recording, a start"),
    ],
)
def test_kaldi_reader_rejects_invalid_entry(tmp_path, monkeypatch, name, text, message):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, KALDI | {f"data/train_si84/{name}": text})
    with pytest.raises(CPCError, match=message):
        find_items("data/train_si84")
    assert not (tmp_path / "ran").exists()


SOURCES = [{"type": "file", "channels": [n], "source": f"{n}.wav"} for n in range(2)]
RECORDING = {"id": "r", "sources": SOURCES, "sampling_rate": 8000, "duration": 9.0}
SUPERVISION = {"id": "s", "recording_id": "r", "start": 1, "duration": 2, "channel": 1}
SUPERVISION |= {"speaker": "ann", "text": "one"}
CUT = {"id": "c", "start": 4, "duration": 5, "channel": 0, "type": "MonoCut"}
CUT |= {
    "recording": RECORDING,
    "supervisions": [SUPERVISION | {"start": 3, "text": "two"}, SUPERVISION],
}


def test_lhotse_recordings_supervisions_and_cuts(tmp_path):
    write_files(tmp_path, {"recordings_dev.jsonl.gz": json.dumps(RECORDING), "notes.jsonl": "[1]"})
    assert describe_items(tmp_path) == [("r", "0.wav", 0, None, "valid", None, None)]
    write_files(tmp_path, {"features.jsonl": json.dumps({"recording_id": "r", "duration": 9})})
    write_files(tmp_path, {"supervisions_dev.jsonl": json.dumps(SUPERVISION)})
    for data in tmp_path, *tmp_path.glob("*_dev.*"):
        assert describe_items(data) == [("s", "1.wav", 1, 3, "valid", "ann", "one")]
    write_files(
        tmp_path,
        {"cuts.jsonl.gz": f"{json.dumps(CUT)}\n{json.dumps(CUT | {'id': 'd', 'duration': 4})}"},
    )
    assert describe_items(tmp_path / "cuts.jsonl.gz") == [
        ("c", "0.wav", 4, None, None, "ann", "one two"),
        ("d", "0.wav", 4, 8, None, "ann", None),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (RECORDING | {"sources": [SOURCES[0] | {"type": "command"}]}, "commands are never run"),
        (RECORDING | {"transforms": [{"name": "Speed"}]}, "transform Speed is not supported"),
        ({"id": "m", "type": "MixedCut"}, "line 1: a MixedCut"),
        (SUPERVISION, "needs its recordings"),
    ],
)
def test_lhotse_reader_rejects_unsupported_entry(tmp_path, entry, message):
    write_files(tmp_path, {"list.jsonl": json.dumps(entry)})
    with pytest.raises(CPCError, match=message):
        find_items(tmp_path / "list.jsonl")


def test_partially_transcribed_cut_has_no_text(tmp_path):
    supervisions = [SUPERVISION, SUPERVISION | {"start": 3, "text": None}]
    write_files(tmp_path, {"cuts.jsonl": json.dumps(CUT | {"supervisions": supervisions})})
    assert describe_items(tmp_path)[0][-1] is None


def test_recording_that_overlaps_test_cut_is_dropped(tmp_path):
    manifests = {"recordings.jsonl": json.dumps(RECORDING), "cuts_test.jsonl": json.dumps(CUT)}
    write_files(tmp_path, manifests)
    assert [(item.id, item.split) for item in find_items(tmp_path)] == [("c", "test")]


@pytest.mark.parametrize("train_table", ["", "client_id\tpath\n"])
def test_common_voice_without_train_rows_trains_on_validated_clips(tmp_path, train_table):
    rows = {"test": "p\ta\n", "validated": "p\ta\np\tb\nq\tc\n", "invalidated": "r\td\n"}
    rows["other"] = "s\te\n"
    tables = {f"{name}.tsv": f"client_id\tpath\n{text}" for name, text in rows.items()}
    write_files(tmp_path / "test/cy", tables | {"train.tsv": train_table})
    expected = {"a": "test", "b": "excluded", "c": "train", "d": "excluded", "e": None}
    assert {item.id: item.split for item in find_items(tmp_path)} == expected


def test_common_voice_spontaneous_speech_layout(tmp_path):
    table = (
        "client_id\taudio_file\ttranscription\tsplit\np\ta.mp3\tone\ttrain\nq\tb.mp3\ttwo\tdev\n"
    )
    write_files(tmp_path, {"ss-corpus-cy.tsv": table, "audios/a.mp3": "", "audios/b.mp3": ""})
    assert [row[-3:] for row in describe_items(tmp_path)] == [
        ("train", "p", "one"),
        ("valid", "q", "two"),
    ]


def format_lhotse(*sources):
    recording = RECORDING | {"duration": 1, "sources": [SOURCES[0] | each for each in sources]}
    segments = [SUPERVISION | {"id": n, "channel": n, "start": 0, "duration": 1} for n in (0, 1)]
    lines = "\n".join(map(json.dumps, segments))
    return {"recordings.jsonl": json.dumps(recording), "supervisions.jsonl": lines}


def write_call(directory):
    """Write a stereo file and its two channels as mono files, and return `(2, time)`."""
    sides = np.stack([generate_noise(1, seed) for seed in (0, 1)])
    for name, samples in {"call": sides.T, "0": sides[0], "1": sides[1]}.items():
        soundfile.write(directory / f"{name}.wav", samples, SAMPLE_RATE, "FLOAT")
    return sides


def read_samples(item):
    return np.concatenate(list(SpeechModality().read(item)))[:, 0]


@pytest.mark.parametrize(
    "files",
    [
        {"list.csv": "path,channel\ncall.wav,0\ncall.wav,1"},
        {"list.csv": "path,Channel\ncall.wav,left\ncall.wav,B"},
        {"list.csv": "path,channel\n0.wav,A\n1.wav,B"},
        {"wav.scp": "c call.wav", "segments": "u c 0 1 0\nv c 0 1.4 1"},
        {"wav.scp": "a call.wav\nb call.wav", "reco2file_and_channel": "a call A\nb call 2"},
        format_lhotse({"source": "call.wav", "channels": [0, 1]}),
        format_lhotse(*SOURCES),
    ],
)
def test_each_item_reads_its_channel(tmp_path, files):
    sides = write_call(tmp_path)
    write_files(tmp_path, files)
    items = find_items(tmp_path / next(iter(files)))
    np.testing.assert_array_equal([read_samples(item) for item in items], sides)


def test_lhotse_recording_with_one_file_per_channel_is_downmixed(tmp_path):
    sides = write_call(tmp_path)
    write_files(tmp_path, {"recordings.jsonl": json.dumps(RECORDING | {"duration": 1})})
    (item,) = find_items(tmp_path / "recordings.jsonl")
    np.testing.assert_allclose(read_samples(item), sides.mean(0), atol=1e-7)


def test_only_invalid_kaldi_segments_are_skipped(tmp_path):
    write_call(tmp_path)
    segments = "good c 0 1\nempty c 0.5 0.5\nreversed c 0.5 0.2\nlong c 0 1.6\nchannel c 0 1 2"
    write_files(tmp_path, {"wav.scp": "c call.wav", "segments": segments})
    model = build_untrained_model(settings=TINY)
    cpc.extract(model, tmp_path / "wav.scp", tmp_path / "out")
    rows = read_rows(tmp_path / "out/index.csv")
    assert [row["id"] for row in rows if not row["skipped"]] == ["good"]
    assert len(rows) == 5


def test_interrupted_librispeech_download_leaves_no_partial_corpus(tmp_path, monkeypatch):
    write_files(tmp_path / "source", {f"dev-clean/1/2/1-2-000{n}.flac": "" for n in range(3)})
    downloads = []

    def download_archive(url, path, hash_prefix):
        downloads.append(url)
        with tarfile.open(path, "w:gz") as archive:
            archive.add(tmp_path / "source", "LibriSpeech")

    def extract_until_interrupt(archive, member, path, extract=tarfile.TarFile.extract):
        if member.name.endswith("0001.flac"):
            raise KeyboardInterrupt
        extract(archive, member, path)

    librispeech = pytest.importorskip("torchaudio.datasets.librispeech")
    monkeypatch.setattr(librispeech, "download_url_to_file", download_archive)
    with monkeypatch.context() as patch:
        patch.setattr(tarfile.TarFile, "extract", extract_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            download_subset(tmp_path / "root", "dev-clean")
    assert not (tmp_path / "root/LibriSpeech").exists()
    assert len(list(download_subset(tmp_path / "root", "dev-clean").rglob("*.flac"))) == 3
    assert len(downloads) == 1
