"""Sentence segmentation for several scripts, with or without wrapped lines."""

import re
from unicodedata import east_asian_width

_CLOSERS = r"""["'\u2019\u201d\u00bb)\]\u300d\u300f\uff09_]*"""
_SPACED_STOPS = r"[.!?\u2026\u061f\u06d4\u0964\u0965\u1362\u0589]"
"""Latin, Arabic, Devanagari, Ethiopic and Armenian sentence terminators, followed by a space."""
_WIDE_STOPS = r"[\u3002\uff01\uff1f]+"
_BEFORE_CHINESE = r"(?<=[\u4e00-\u9fff])[.!?]+(?=[\u4e00-\u9fff])"
_SENTENCE_END = re.compile(
    rf"(?<!{_SPACED_STOPS})(?P<spaced>{_SPACED_STOPS}+){_CLOSERS}(?:\s+|$)"
    rf"|{_WIDE_STOPS}{_CLOSERS}\s*|{_BEFORE_CHINESE}"
)
_ABBREVIATION = re.compile(
    r"(?<!\w)(?:(?i:mrs?|ms|messrs|dr|prof|rev|capt|st|vs|cf|e\.g|i\.e)|[A-HJ-Z])\.\s*\Z"
)
_MAX_LENGTH = 4096
_PIECE = re.compile(rf".{{1,{_MAX_LENGTH}}}(?:\s|\Z)|.{{{_MAX_LENGTH}}}", re.DOTALL)
_MIN_WRAPPED = 40
"""A line with fewer columns was ended deliberately, like a heading or a chat message."""


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences, with each run of whitespace replaced by one space."""
    sentences, lines = [], []
    for line in [*map(str.strip, text.splitlines()), ""]:
        lines.append(line)
        wide = (east_asian_width(character) == "W" for character in line[:_MIN_WRAPPED])
        if len(line) < _MIN_WRAPPED and len(line) + sum(wide) < _MIN_WRAPPED:
            sentences += _split_paragraph("\n".join(lines))
            lines = []
    return sentences


def _split_paragraph(text: str) -> list[str]:
    sentences = []
    start = 0
    has_capitals = text != text.lower()
    for stop in _SENTENCE_END.finditer(text):
        continues = stop["spaced"] and has_capitals and text[stop.end() : stop.end() + 1].islower()
        if not continues and not _ABBREVIATION.search(text, max(0, stop.start() - 7), stop.end()):
            sentences.append(text[start : stop.end()])
            start = stop.end()
    pieces = (
        piece for sentence in (*sentences, text[start:]) for piece in split_long_sentence(sentence)
    )
    return [" ".join(words) for words in map(str.split, pieces) if words]


def split_long_sentence(sentence: str) -> list[str]:
    """Split at spaces into pieces of up to 4,096 characters, to bound the tokenizer's memory."""
    return _PIECE.findall(sentence) if len(sentence) > _MAX_LENGTH else [sentence]
