from functools import partial

import numpy as np
import pytest
import soundfile
import torch

import cpc
from cpc.cli.main import main
from cpc.data.corpus.discovery import find_corpus
from cpc.device import DeviceConfig
from cpc.inference import engine
from cpc.tasks.finetuning import ctc_data
from cpc.tasks.finetuning.ctc_data import check_not_transcripts, read_transcripts, split_symbols
from cpc.tasks.finetuning.ctc_training import EditErrors
from cpc.tasks.finetuning.loop import Finetuner, FinetuningOptions
from support import SAMPLE_RATE, build_untrained_model, read_rows, train_tiny, write_audio

PITCHES = {"a": 300, "tʃ": 900, "ɛ̃": 2500}


def generate_tones(tokens):
    time = np.arange(SAMPLE_RATE // 10) / SAMPLE_RATE
    sounds = [np.pad(np.sin(2 * np.pi * PITCHES[token] * time), 400) for token in tokens]
    return 0.1 * np.concatenate(sounds)


def write_manifest(path, rows):
    path.write_text("\n".join(["path,Text,split", *map(",".join, rows)]), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tones")
    rng = np.random.default_rng(0)
    rows = []
    for index in range(14):
        tokens = rng.choice(list(PITCHES), rng.integers(3, 6)).tolist()
        soundfile.write(directory / f"{index}.wav", generate_tones(tokens), SAMPLE_RATE)
        rows.append(
            [f"{directory}/{index}.wav", " ".join(tokens), "test" if index < 3 else "train"]
        )
    return rows


@pytest.fixture(scope="module")
def manifest(rows, tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("manifest") / "all.csv", rows)


@pytest.fixture(scope="module")
def model(manifest, tmp_path_factory):
    return train_tiny(manifest, tmp_path_factory.mktemp("run"), steps=0)


@pytest.fixture(scope="module")
def frozen(model, manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("frozen")
    return out, cpc.finetune(model, manifest, "text", out, ctc="tokens", frozen=True, steps=80)


def test_split_symbols_normalizes_text_and_attaches_combining_marks():
    assert split_symbols(" e\u0301t\u00e9\u200b\tɛ\u0303 ", "characters") == [*"été ", "ɛ\u0303"]
    assert split_symbols("कि t͡ʃ", "characters") == ["कि", " ", "t͡", "ʃ"]
    assert split_symbols("AH0  tʃ\u00a0e\u0301", "tokens") == ["AH0", "tʃ", "é"]


def test_edit_errors_are_summed_over_items():
    pairs = [("a b c d", "a x c"), ("e", "e e f")]
    assert EditErrors.from_pairs(pairs, "tokens") == EditErrors(0.8, 1, 1, 2, 5)


def test_frozen_recognizer_transcribes_test_split_exactly(frozen, model, rows):
    out, result = frozen
    assert result.errors["token"].rate == 0
    assert [row["recognised"] for row in read_rows(out / "transcripts.csv")] == [
        text for _, text, split in rows if split == "test"
    ]
    assert cpc.load(out).digest() == model.digest()


def test_chunked_transcription_equals_unchunked(frozen, monkeypatch):
    tokens = ["a", "a", "ɛ̃", "tʃ", "a"]
    audio = [generate_tones(tokens), np.zeros(200), np.zeros(5)]
    unchunked = cpc.classify(frozen[0], audio, sample_rate=SAMPLE_RATE)
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 3)
    chunked = cpc.classify(frozen[0], audio, sample_rate=SAMPLE_RATE)
    for result in (unchunked, chunked):
        assert [prediction.label for prediction in result.predictions] == [" ".join(tokens), ""]
        assert len(result.skipped) == 1
    assert chunked.predictions[0].probability == pytest.approx(
        unchunked.predictions[0].probability, abs=2e-4
    )


def test_ctc_finetuning_updates_tower_independently_of_test_transcripts(
    model, rows, tmp_path, capsys
):
    for name in "xy":
        changed = [[path, name if split == "test" else text, split] for path, text, split in rows]
        data = write_manifest(tmp_path / f"{name}.csv", changed)
        arguments = ["finetune", model.folder, data, "--labels", "text", "--out", tmp_path / name]
        assert main([*map(str, arguments), "--ctc", "characters", "--steps", "2"]) == 0
    assert "Word error rate" in capsys.readouterr().out
    assert cpc.load(tmp_path / "x").digest() != model.digest()
    for file in ("model.safetensors", "recogniser.safetensors", "recogniser.json"):
        assert (tmp_path / "x" / file).read_bytes() == (tmp_path / "y" / file).read_bytes()


def test_cached_and_online_features_match_encode(manifest, monkeypatch):
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 20)
    model = build_untrained_model("reference", {"encoder.width": 8, "context.width": 8})
    items = find_corpus(manifest, model.config.input).items[:4]
    utterances = ctc_data.select_utterances(model, {item: ["a"] for item in items}, {})[0]
    finetuner = Finetuner(model, FinetuningOptions("context", False, None, 0))
    finetuner.device_config = DeviceConfig.resolve("cpu")
    with ctc_data.cache_features(model, "context", utterances) as cached:
        for encode in (cached, partial(ctc_data.encode_online, finetuner)):
            for utterance, row in zip(utterances[::-1], encode(utterances[::-1]), strict=True):
                expected = torch.from_numpy(model.encode(utterance.clip.item.path).values)
                torch.testing.assert_close(
                    row[: utterance.frame_count], expected, atol=5e-3, rtol=0
                )


def test_unusable_items_are_skipped_with_reason(model, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(ctc_data, "MAX_UTTERANCE_FRAMES", 100)
    unusable = {"wordy": (0.3, "a " * 20), "long": (1.5, "a"), "unwritten": (0.3, "")}
    extra_rows = [
        [str(write_audio(tmp_path / f"{n}.wav", s)), text, "train"]
        for n, (s, text) in unusable.items()
    ]
    data = write_manifest(tmp_path / "all.csv", rows + extra_rows)
    result = cpc.finetune(model, data, "text", tmp_path / "out", ctc="tokens", steps=1)
    assert [line.removeprefix(f"{tmp_path}/") for line in result.skipped] == [
        "unwritten.wav: no transcript",
        "wordy.wav: its transcript of 20 symbols is too long for 0.3 s",
        "long.wav: 1.5 s is too long for CTC: cut it into items of up to 1 s",
    ]


def test_read_transcripts_parses_kaldi_text_file(model, manifest, tmp_path):
    items, path = find_corpus(manifest, model.config.input).items, tmp_path / "text"
    path.write_text("1\tça va\r\n\r\n 0  oui \r\n2\r\n", encoding="utf-16")
    assert read_transcripts(items, path) == {
        items[0].id: "oui",
        items[1].id: "ça va",
        items[2].id: "",
    }
    path.write_text("1 a\n1 b")
    with pytest.raises(cpc.CPCError, match="line 2: 1 has another entry"):
        read_transcripts(items, path)


def test_finetune_rejects_transcripts_as_classes(model, manifest, tmp_path):
    with pytest.raises(cpc.CPCError, match="pass `ctc="):
        cpc.finetune(model, manifest, "text", tmp_path)
    check_not_transcripts({str(n): f"speaker {n % 200}" for n in range(600)}, "speaker")
    with pytest.raises(cpc.CPCError, match="200 different values"):
        check_not_transcripts(
            {str(n): f"read by three people {n % 200}" for n in range(600)}, "text"
        )


def test_stride_shrinks_to_keep_fast_short_utterance(model, rows, tmp_path):
    def select_stride(extra_rows):
        data = write_manifest(tmp_path / "all.csv", rows + extra_rows)
        items = find_corpus(data, model.config.input).items
        transcripts = {item: item.columns["Text"].split() for item in items}
        utterances, stride = ctc_data.select_utterances(model, transcripts, {})
        assert len(utterances) == len(items)
        return stride

    path = str(write_audio(tmp_path / "short.wav", 0.1))
    assert select_stride([]) == 4
    assert select_stride([[path, "a b c d", "train"]]) == 2
    assert select_stride([[path, "a b c d e f g", "train"]]) == 1
