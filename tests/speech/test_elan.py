import numpy as np
import pytest

from cpc import CPCError
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.labels import label_items
from cpc_plugins.speech.modality import SpeechModality

SPEECH = SpeechModality(name="speech")


def format_annotation(name, first, last, text):
    return f"""<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="{name}" TIME_SLOT_REF1="{first}"
    TIME_SLOT_REF2="{last}"><ANNOTATION_VALUE>{text}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION>
    </ANNOTATION>"""


EAF = f"""<?xml version="1.0" encoding="UTF-8"?><ANNOTATION_DOCUMENT><HEADER>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/trip/day%201.wav" MIME_TYPE="audio/x-wav"
 TIME_ORIGIN="500"/></HEADER>
<TIME_ORDER><TIME_SLOT TIME_SLOT_ID="1" TIME_VALUE="500"/><TIME_SLOT TIME_SLOT_ID="2"/>
<TIME_SLOT TIME_SLOT_ID="3" TIME_VALUE="2500"/><TIME_SLOT TIME_SLOT_ID="4" TIME_VALUE="4000"/>
</TIME_ORDER>
<TIER TIER_ID="tx@B">{format_annotation("b", 3, 4, "ɲe &amp; o")}</TIER>
<TIER TIER_ID="tx@A" PARTICIPANT="Ann">{format_annotation("a", 1, 3, "ŋa ku")}</TIER>
<TIER TIER_ID="notes"/>
<TIER TIER_ID="words" PARENT_REF="tx@A">{format_annotation("v", 1, 2, "ŋa")}
{format_annotation("w", 2, 3, "ku")}</TIER>
<TIER TIER_ID="English" PARENT_REF="tx@A"><ANNOTATION><REF_ANNOTATION ANNOTATION_ID="t"
 ANNOTATION_REF="a"><ANNOTATION_VALUE>I go</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>
</ANNOTATION_DOCUMENT>"""


@pytest.fixture
def eaf_path(tmp_path):
    (tmp_path / "day 1.wav").touch()
    (tmp_path / "story.eaf").write_text(EAF, "utf-8")
    return tmp_path / "story.eaf"


def read_segments(data):
    items = find_corpus(data, SPEECH).items
    assert all(item.path.name == "day 1.wav" and item.path.exists() for item in items)
    return [(item.start, item.end, item.group, item.columns.get("text")) for item in items]


def test_tiers_are_read_as_segments(eaf_path):
    expected = [(1, 3, "Ann", "ŋa ku"), (3, 4.5, "B", "ɲe & o")]
    assert read_segments(eaf_path) == read_segments(f"{eaf_path.parent}#TX") == expected
    assert read_segments(f"{eaf_path}#english") == [(1, 3, None, "I go")]
    assert read_segments(eaf_path.parent) == [(0, None, None, None)]


def test_tier_is_read_as_interval_labels(eaf_path):
    items = find_corpus(eaf_path.parent, SPEECH).items
    (words,) = label_items(items, SPEECH, eaf_path.parent, "words").values()
    np.testing.assert_array_equal([words.starts, words.ends], [[1, 2], [2, 3]])
    assert words.labels.tolist() == ["ŋa", "ku"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EAF.replace("tx@B", "gesture"), "choose a tier by adding #TIER.*'gesture'"),
        (EAF.replace("tx@", "ref@"), "choose a tier"),
        (EAF[:500], "is truncated"),
    ],
    ids=["ambiguous", "utterance_ids", "truncated"],
)
def test_ambiguous_tier_or_truncated_file_is_rejected(eaf_path, text, message):
    eaf_path.write_text(text, "utf-8")
    with pytest.raises(CPCError, match=message):
        read_segments(eaf_path)


def test_file_with_empty_tier_is_skipped_with_warning(eaf_path, messages):
    empty = EAF.replace("tx@", "other@").replace('"notes"', '"tx"')
    (eaf_path.parent / "untranscribed.eaf").write_text(empty, "utf-8")
    assert read_segments(f"{eaf_path.parent}#tx") == read_segments(eaf_path)
    assert "untranscribed.eaf has no annotations" in messages.text


def test_media_link_matches_any_unicode_normalization(eaf_path):
    eaf_path.write_text(EAF.replace("day%201", "r\u00e9cit"), "utf-8")
    (eaf_path.parent / "re\u0301cit.wav").touch()
    assert find_corpus(eaf_path, SPEECH).items[0].path.exists()
