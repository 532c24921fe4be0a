"""`predict`, streams and `classify` agree with each other, and with plain decoders."""

from itertools import groupby

import numpy as np
import pytest
import torch

import cpc
from cpc.cli.main import main
from cpc.inference import engine
from cpc.tasks.finetuning.ctc_data import join_symbols
from support import (
    SAMPLE_RATE,
    build_random_classifier,
    build_random_recognizer,
    generate_noise,
    read_rows,
    write_audio,
)

AUDIO = generate_noise(1.01) * np.linspace(0, 1, 16_160, dtype=np.float32)
CHUNKS = np.split(AUDIO, [0, 5, 700, 2000, 2320, 2640, 2641, 9000])


def run_stream(classifier):
    stream = classifier.stream(SAMPLE_RATE)
    return [*map(stream.push, CHUNKS), stream.flush()]


def test_pooled_stream_ends_with_prediction_of_recording():
    classifier = build_random_classifier("mean-std")
    expected = classifier.predict(AUDIO, SAMPLE_RATE)
    outputs = run_stream(classifier)
    assert [len(output.labels) for output in outputs] == [0, 0, 0, 1, 1, 1, 1, 1, 1, 1]
    assert outputs[-1].labels == expected.labels
    np.testing.assert_allclose(outputs[-1].probabilities, expected.probabilities, atol=1e-4)
    np.testing.assert_allclose(outputs[-1].times, expected.times)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_frame_stream_equals_prediction(task):
    classifier = build_random_classifier("none", task)
    expected = classifier.predict(AUDIO, SAMPLE_RATE)
    outputs = run_stream(classifier)
    actual = np.concatenate([output.probabilities for output in outputs])
    np.testing.assert_allclose(actual, expected.probabilities, atol=1e-4, strict=True)
    assert [label for output in outputs for label in output.labels] == expected.labels


def test_top_classes_of_intervals_equal_plain_merge(monkeypatch):
    classifier = build_random_classifier("none")
    probabilities = classifier.predict(AUDIO, SAMPLE_RATE).probabilities
    expected = []
    for _, group in groupby(range(len(probabilities)), lambda i: probabilities[i].argmax()):
        indices = list(group)
        mean = probabilities[indices].mean(0)
        for index in np.argsort(-mean)[:2]:
            row = "abc"[index], mean[index], indices[0] / 50, (indices[-1] + 1) / 50
            expected.append(pytest.approx(row, abs=2e-4))
    assert 4 < len(expected) < 2 * len(probabilities)
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 3)
    predictions = cpc.classify(classifier, [AUDIO], sample_rate=SAMPLE_RATE, top=2).predictions
    assert [(p.label, p.probability, p.start, p.end) for p in predictions] == expected


@pytest.mark.parametrize(("stride", "unit"), [(1, "characters"), (2, "tokens"), (4, "tokens")])
def test_recognizer_equals_plain_decoder_whole_and_streamed(stride, unit):
    recognizer = build_random_recognizer(stride, unit)
    head = recognizer.head
    frames = torch.from_numpy(recognizer.model.encode(AUDIO, SAMPLE_RATE).values)[None]
    probabilities = head(torch.cat([head.get_left_padding(1), frames], 1))[0].softmax(1).detach()
    expected = []
    for index, group in groupby(range(len(probabilities)), lambda i: probabilities[i].argmax()):
        rows = list(group)
        times = rows[0] * stride / 50, (rows[-1] + 1) * stride / 50
        if index:
            expected.append((recognizer.classes[index], probabilities[rows].max().item(), *times))
    assert len(expected) > 2
    for segments in ([recognizer.predict(AUDIO, SAMPLE_RATE)], run_stream(recognizer)):
        actual = np.concatenate([segment.probabilities for segment in segments])
        np.testing.assert_allclose(actual, probabilities.numpy(), atol=1e-4, strict=True)
        symbols = [
            tuple(vars(symbol).values()) for segment in segments for symbol in segment.symbols
        ]
        assert symbols == [pytest.approx(symbol, abs=1e-4) for symbol in expected]
        assert "".join(segment.text for segment in segments) == join_symbols(
            (s[0] for s in expected), unit
        )


def test_classify_command_writes_symbol_times_from_start_of_file(tmp_path):
    build_random_recognizer(2, "tokens").save(tmp_path / "recognizer")
    write_audio(tmp_path / "a.wav", 2)
    (tmp_path / "items.csv").write_text("path,start,end\na.wav,1,2")
    arguments = ["classify", tmp_path / "recognizer", tmp_path / "items.csv", "--times"]
    assert main([*map(str, arguments), "--out", str(tmp_path / "symbols.csv")]) == 0
    rows = read_rows(tmp_path / "symbols.csv")
    (transcript,) = cpc.classify(tmp_path / "recognizer", tmp_path / "items.csv").predictions
    assert " ".join(row["label"] for row in rows) == transcript.label
    assert all(1 <= float(row["start"]) < float(row["end"]) <= 2 for row in rows)
    assert main([*map(str, arguments), "--top", "2"]) == 1
    with pytest.raises(cpc.CPCError, match=r"open it with cpc\.Recognizer\.load"):
        cpc.Classifier.load(tmp_path / "recognizer")
