"""Tokenization of sentences into rows of token ids, with tokenizers 0.23 or 1.x.

A row holds each token's id plus one, followed by zeros as padding. A vocabulary is a tokenizer in
the JSON format of tokenizers 0.23, whichever version is installed.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import batched, chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from cpc.kit import CPCError, SampleBlock

from .bpe import learn_merges

_IS_V1 = hasattr(Tokenizer, "compile")
_MAX_UNKNOWN_FRACTION = 0.2
_BYTE_TOKENS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
"""GPT-2's printable character for each of the 256 bytes, in the order of their token ids."""
_SPACE_TOKEN = bytes([_BYTE_TOKENS.index("Ġ")])
_TEMPLATE = """{"version":"1.0","truncation":null,"padding":null,"added_tokens":[],
"normalizer":{"type":"Sequence","normalizers":[{"type":"NFKC"},{"type":"BertNormalizer",
"clean_text":true,"handle_chinese_chars":true,"strip_accents":false,"lowercase":true}]},
"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"BertPreTokenizer"},{"type":"ByteLevel",
"add_prefix_space":true,"trim_offsets":true,"use_regex":false}]},"post_processor":null,
"decoder":null,"model":{"type":"BPE","dropout":null,"unk_token":null,"continuing_subword_prefix":
null,"end_of_word_suffix":null,"fuse_unk":false,"byte_fallback":false,"ignore_merges":false}}"""
"""A learned tokenizer without its tokens. `BertNormalizer` separates Chinese characters."""
_PUNCTUATION = r"[!-/:-@\[-`{-~[\p{P}&&\p{Age=8.0}]]"
"""The characters that `BertPreTokenizer` isolates."""


def train_tokenizer(texts: Iterable[str], vocabulary_size: int) -> str:
    """Learn a BPE tokenizer and return its JSON. Every byte is a token, so none is unknown."""
    byte_tokenizer = load_tokenizer(_serialize_tokenizer([]))
    chunk_counts = Counter(chain.from_iterable(text.split(" ") for text in texts))
    word_counts = Counter[bytes]()
    for chunks in batched(chunk_counts, 4096, strict=False):
        for chunk, token_ids in zip(chunks, _tokenize(byte_tokenizer, chunks), strict=True):
            for word in bytes(token_ids).split(_SPACE_TOKEN)[1:]:
                word_counts[_SPACE_TOKEN + word] += chunk_counts[chunk]
    return _serialize_tokenizer(learn_merges(word_counts, vocabulary_size))


def _serialize_tokenizer(merges: Sequence[tuple[int, int]]) -> str:
    tokens = _BYTE_TOKENS.copy()
    for first, second in merges:
        tokens.append(tokens[first] + tokens[second])
    spec = json.loads(_TEMPLATE)
    spec["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    spec["model"]["merges"] = [(tokens[first], tokens[second]) for first, second in merges]
    return json.dumps(spec, ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=4)
def load_tokenizer(vocabulary: str) -> Any:
    """Return a tokenizer that neither pads nor truncates. In 1.x it is a `CompiledTokenizer`."""
    spec = json.loads(vocabulary) | {"truncation": None, "padding": None}
    if _IS_V1 and spec["pre_tokenizer"] == json.loads(_TEMPLATE)["pre_tokenizer"]:
        # 1.x cannot add a space before each word after splitting, so the normalizer adds it.
        boundary = {"Regex": rf"\s+|(?<={_PUNCTUATION})(?=\S)|(?<=\S)(?={_PUNCTUATION})"}
        spec["normalizer"]["normalizers"] += [
            {"type": "Prepend", "prepend": " "},
            {"type": "Replace", "pattern": boundary, "content": " "},
        ]
        split = {"type": "Split", "pattern": {"Regex": r" \S+"}, "behavior": "Removed"}
        steps = spec["pre_tokenizer"]["pretokenizers"]
        steps[:] = split | {"invert": True}, steps[1] | {"add_prefix_space": False}
    tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if _IS_V1 else tokenizer


def _tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Return the token ids of each text, without special tokens."""
    encode = tokenizer.encode_batch if _IS_V1 else tokenizer.encode_batch_fast
    return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]


def encode_sentences(sentences: Sequence[str], vocabulary: str, row_length: int) -> SampleBlock:
    """Tokenize sentences into an array of shape `(rows, row_length)`.

    A sentence of more than `row_length` tokens continues in further rows. Each row has the
    tokenizer's special tokens, such as `[CLS]` and `[SEP]`.
    """
    tokenizer = load_tokenizer(vocabulary)
    (plain,) = _tokenize(tokenizer, ["a"])
    wrapped = tokenizer.encode("a").ids
    offset = wrapped.index(plain[0])
    prefix, suffix = wrapped[:offset], wrapped[offset + len(plain) :]
    capacity = row_length - len(prefix) - len(suffix)
    rows = [
        prefix + token_ids[start : start + capacity] + suffix
        for token_ids in _tokenize(tokenizer, sentences)
        for start in range(0, len(token_ids) or 1, capacity)
    ]
    block = np.full((len(rows), row_length), -1, np.float32)
    for row, token_ids in zip(block, rows, strict=True):
        row[: len(token_ids)] = token_ids
    return block[block[:, 0] >= 0] + 1


def check_vocabulary_coverage(sentences: Iterable[str], vocabulary: str) -> None:
    """Raise `CPCError` if a pretrained vocabulary maps over 20% of the tokens to its unknown token.

    That happens when it lacks the script of `sentences`, whose words would all look identical.
    """
    if unknown_token := json.loads(vocabulary)["model"].get("unk_token"):
        tokenizer = load_tokenizer(vocabulary)
        counts = Counter(chain.from_iterable(_tokenize(tokenizer, list(sentences))))
        fraction = counts[tokenizer.token_to_id(unknown_token)] / max(counts.total(), 1)
        if fraction > _MAX_UNKNOWN_FRACTION:
            raise CPCError(
                f"the pretrained vocabulary lacks {fraction:.0%} of the text's tokens: set "
                "`COLUMN.from` to a model of the text's language"
            )
