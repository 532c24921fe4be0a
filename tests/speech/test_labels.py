import pytest
from praatio import textgrid

from cpc import CPCError
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.labels import label_items
from cpc_plugins.speech.labels.text_formats import FrameLabelReader
from cpc_plugins.speech.labels.textgrid import TextGridReader
from cpc_plugins.speech.modality import SpeechModality
from support import write_audio

PHONES = [(0.1, 0.25, "ʃ"), (0.25, 0.5, 'say "a"'), (0.75, 0.9, "x")]


@pytest.fixture(params=["long_textgrid", "short_textgrid"])
def textgrid_path(request, tmp_path):
    tiers = textgrid.Textgrid(0, 1)
    tiers.addTier(textgrid.PointTier("pitch", [(0.5, "H")], 0, 1))
    tiers.addTier(textgrid.IntervalTier("words", [(0.1, 0.9, "word")], 0, 1))
    tiers.addTier(textgrid.IntervalTier("Phones", PHONES, 0, 1))
    tiers.save(str(tmp_path / "a.TextGrid"), request.param, includeBlankSpaces=True)
    return tmp_path / "a.TextGrid"


def read_intervals(reader, source, tier=None):
    assert reader.accepts(source)
    (intervals,) = (read() for read in reader.read(source, tier).values())
    return list(
        zip(intervals.starts.round(6), intervals.ends.round(6), intervals.labels, strict=True)
    )


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_textgrid_reader_selects_tier(textgrid_path, encoding, newline):
    textgrid_path.write_text(textgrid_path.read_text("utf-8"), encoding, newline=newline)
    assert read_intervals(TextGridReader(), textgrid_path.parent) == PHONES
    assert read_intervals(TextGridReader(), textgrid_path, "words") == [(0.1, 0.9, "word")]
    with pytest.raises(CPCError, match="'words', 'Phones'"):
        read_intervals(TextGridReader(), textgrid_path, "pitch")


@pytest.mark.parametrize("lines", [1, 3, 4, 8])
def test_textgrid_reader_rejects_truncated_file(textgrid_path, lines):
    textgrid_path.write_bytes(
        b"".join(textgrid_path.read_bytes().splitlines(keepends=True)[:-lines])
    )
    with pytest.raises(CPCError, match="truncated"):
        read_intervals(TextGridReader(), textgrid_path)


def test_frame_label_reader_merges_equal_labels(tmp_path):
    (tmp_path / "labels.txt").write_text("19-198-0001 0 0 7 7 7 0\n")
    expected = [(0, 0.02, "0"), (0.02, 0.05, "7"), (0.05, 0.06, "0")]
    assert read_intervals(FrameLabelReader(), tmp_path / "labels.txt") == expected


def test_textgrid_reader_parses_signs_and_exponents(textgrid_path):
    text = textgrid_path.read_text("utf-8").replace("0.1", "-0.2").replace("0.25", "6.25e-02")
    textgrid_path.write_text(text, "utf-8")
    expected = [(-0.2, 0.0625, "ʃ"), (0.0625, 0.5, 'say "a"'), PHONES[2]]
    assert read_intervals(TextGridReader(), textgrid_path) == expected


def label_recording(directory, name, text, tier=None, encoding="utf-8"):
    """Write the label file `name`, and return the intervals that it gives the recording `a`."""
    modality = SpeechModality(name="speech")
    items = find_corpus(write_audio(directory / "audio/a.wav"), modality).items
    (directory / "labels").mkdir(exist_ok=True)
    (directory / "labels" / name).write_text(text, encoding)
    (intervals,) = label_items(items, modality, directory / "labels", tier).values()
    return list(zip(intervals.starts, intervals.ends, intervals.labels, strict=True))


RAVEN = "Selection\tView\tBegin Time (s)\tEnd Time (s)\t"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "tier"),
    [
        ("a.txt", "0,1\t0,3\tx\n\\\t100\t900\n0.3\t0.5\ty\n0.7\t0.7\tpoint\n", None),
        (
            "a.Table.1.selections.txt",
            f"{RAVEN}Species\n1\tWave\t0.1\t0.3\tx\n1\tSpec\t0.1\t0.3\tx\n2\tSpec\t0.3\t0.5\ty\n",
            None,
        ),
        (
            "survey.txt",
            f"{RAVEN}Begin File\tFile Offset (s)\tSong\n"
            "1\tS\t60.1\t60.3\ta.wav\t0.1\tx\n2\tS\t60.3\t60.5\ta.wav\t0.3\ty\n",
            "song",
        ),
        ("a.PHN", "1600 4800 x\n4800 8000 y\n", None),
        ("a.wrd", "1600 4800 x\n4800 8000 y\n", "words"),
        ("all.ctm", ";; comment\na 1 0.1 0.2 x 0.9\na 1 0.3 0.2 y\n", None),
        ("all.ctm", "a A 0.1 0.2 x\na A 0.3 0.2 y\na B 0 1 z\n", "A"),
        ("a.rttm", "SPEAKER a 1 0.1 0.2 <NA> <NA> x <NA>\nSPEAKER a 1 .3 .2 <NA> <NA> y\n", None),
    ],
)
def test_text_formats_give_the_same_intervals(tmp_path, name, text, tier, encoding):
    actual = label_recording(tmp_path, name, text, tier, encoding)
    assert actual == [(0.1, 0.3, "x"), (0.3, 0.5, "y")]


def test_overlapping_speakers_are_unlabeled(tmp_path):
    text = "SPEAKER a 1 0 0.6 <NA> <NA> x\nSPEAKER a 1 0.4 0.6 <NA> <NA> y\n"
    assert label_recording(tmp_path, "a.rttm", text) == [(0, 0.4, "x"), (0.6, 1, "y")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ctm", "a A 0 1 x\na B 0 1 y\n", "channels A, B: select one with `tier`"),
        ("a.ctm", "a 1 0 1 x\na 1 1\n", "line 2 has 3 fields"),
        ("a.ctm", "a 1 nan 1 x\n", "'nan' is not a time"),
        ("a.txt", f"{RAVEN}Song\n1\tS\t0\t1\tx\n", "`tier` must name the label column"),
    ],
)
def test_ambiguous_or_malformed_labels_are_rejected(tmp_path, name, text, message):
    with pytest.raises(CPCError, match=message):
        label_recording(tmp_path, name, text)
