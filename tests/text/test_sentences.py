import textwrap

import pytest

from cpc_plugins.text.sentences import split_sentences

CASES = [
    ["Mr. Darcy met Dr. J. Watson at 3.5 miles from St. Ives.", '"Stop!" he said.', "So did I."],
    ["\u201cIs it so, my dear?\u201d", "Nobody knew\u2026", "Why?!"],
    ["今天天气很好。", "「你去吗\uff1f」", "不去\uff01"],
    ["यह पहला वाक्य है।", "यह दूसरा है।"],
    ["هل أنت بخير؟", "نعم."],
]


@pytest.mark.parametrize("expected", CASES)
@pytest.mark.parametrize("between", [" ", "\n", "\r\n\r\n"])
def test_split_sentences_handles_several_scripts(expected, between):
    assert split_sentences(between.join(expected)) == expected


def test_split_sentences_needs_no_spaces_in_chinese():
    assert split_sentences("".join(CASES[2])) == CASES[2]
    mixed = ["我买了手机。", "iPhone很好用!", "你呢?"]
    assert split_sentences("".join(mixed)) == mixed


@pytest.mark.parametrize("width", [60, 72])
def test_split_sentences_ignores_wrapping_and_isolates_heading(width):
    expected = 3 * CASES[0]
    wrapped = textwrap.fill(" ".join(expected), width)
    assert split_sentences(f"Chapter 1\n{wrapped}") == ["Chapter 1", *expected]


@pytest.mark.parametrize("text", ["some words " * 2000, "a" * 20_000])
def test_split_sentences_bounds_length_without_loss(text):
    actual = split_sentences(text)
    assert max(map(len, actual)) <= 4096
    assert (" " if " " in text else "").join(actual) == text.strip()


def test_split_sentences_is_linear_in_repeated_stops():
    assert "".join(split_sentences("." * 300_000 + "a")) == "." * 300_000 + "a"
