"""The text modality: a document is a sequence of sentences, and a sentence is a row of tokens."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from typing import Any, Self

from pydantic import Field
lazy from matplotlib.axes import Axes

from cpc.kit import (
    CPCError,
    Demo,
    Item,
    Local,
    Modality,
    PretrainedSource,
    ReadError,
    SampleBlock,
    Shape,
    Text,
    build_two_view_defaults,
    format_count,
    get_format_suffix,
    has_column,
    read_text,
    slice_blocks,
    subsample_evenly,
    use_data_options,
)

from .records import DEFAULT_COLUMN, RECORD_SUFFIXES, read_records
from .sentences import split_long_sentence, split_sentences
from .tokens import BagOfTokens
from .vocabulary import (
    check_vocabulary_coverage,
    encode_sentences,
    load_tokenizer,
    train_tokenizer,
)
lazy from .synthetic import write_corpus

_PLAIN_SUFFIXES = frozenset({".txt", ".md"})
_MAX_VOCABULARY_ITEMS = 100_000
_MAX_VOCABULARY_CHARACTERS = 50_000_000
_BLOCK_SENTENCES = 1024
_COVERAGE_SENTENCES = 2000


class TextModality(Modality):
    """Reads documents and table rows as `(sentences, tokens)` arrays of token ids."""

    text: str = "text"
    """The column of a table, or the key of JSON Lines, that holds the text."""
    sentences: bool = True
    """Split each text into sentences. If false, a text of up to 4,096 characters is one."""
    tokens: int = Field(64, ge=4, le=512)
    """Tokens per row. A longer sentence continues in the next row."""
    vocabulary_size: int = Field(8192, ge=256, le=1 << 20)
    """Maximum number of tokens to learn from the training texts."""
    vocabulary: str | None = Field(None, repr=False)
    """The tokenizer, as JSON. If null, it is learned."""

    suffixes = _PLAIN_SUFFIXES | RECORD_SUFFIXES
    class_directories = True
    layer = "latent"
    pooled = True
    time_unit = "sentences"
    typical_length = 5000

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        step_count = min(max(int(shape.lengths.sum()) // 16, 300), 100_000)  # About 30 epochs.
        return {
            "frontend": {"name": "none"},
            "encoder": {"name": "sentence-conv"},
            "context": {"name": "gru", "width": 256},
            "objective": {"name": "cpc", "steps": 3, "projection": 128}
            | {"negatives_from": "batch", "negatives": 256},
            "augment": {"token_drop": {}},
            "training": {"window": 16, "batch_size": 32, "learning_rate": 3e-3}
            | {"weight_decay": 0.3, "default_steps": step_count},
        }

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        window = min(8, build_two_view_defaults(shape)["training"]["window"])
        return {"context": {"name": "none"}, "training": {"window": window, "batch_size": 128}}

    @classmethod
    def for_cells(cls, column: str) -> dict[str, Any]:
        return {"text": column, "sentences": False}

    @classmethod
    def pretrained(cls, model: PretrainedSource) -> dict[str, Any]:
        return {
            "input": {"vocabulary": model.load_tokenizer_json(), "tokens": 128},
            "encoder": {"name": "bert", **model.get_encoder_settings()},
            "context": {"name": "none"},
            "augment": {"token_drop": None},
        }

    @property
    def rate(self) -> float:
        return 1.0

    @property
    def width(self) -> int:
        return self.tokens

    @property
    def distinct_tokens(self) -> int:
        """The size of the vocabulary, or its maximum size before it is learned."""
        if self.vocabulary is None:
            return self.vocabulary_size
        return int(load_tokenizer(self.vocabulary).get_vocab_size())

    def holds_data(self, path: Path) -> bool:
        if get_format_suffix(path) in _PLAIN_SUFFIXES:
            return True
        has_path_column = self.column != type(self).model_fields["column"].default
        return not has_path_column and has_column(path, self.text, DEFAULT_COLUMN)

    def expand(self, item: Item) -> Sequence[Item]:
        has_records = not item.memory and get_format_suffix(item.path) in RECORD_SUFFIXES
        return read_records(item, self.text) if has_records else [item]

    def read(self, item: Item) -> Iterator[SampleBlock]:
        if self.vocabulary is None:
            raise CPCError("`input.vocabulary` is not set: it is learned in training")
        groups = batched(self._read_sentences(item), _BLOCK_SENTENCES, strict=False)
        blocks = (encode_sentences(group, self.vocabulary, self.tokens) for group in groups)
        return slice_blocks(blocks, item.start, item.end_or_inf)

    def fitted(self, items: Sequence[Item]) -> Self:
        """Learn the vocabulary from `items`, or check that a given one covers them."""
        texts = self._sample_sentences(subsample_evenly(items, _MAX_VOCABULARY_ITEMS))
        if self.vocabulary is not None:
            check_vocabulary_coverage(islice(texts, _COVERAGE_SENTENCES), self.vocabulary)
            return self
        return self.model_copy(update={"vocabulary": train_tokenizer(texts, self.vocabulary_size)})

    def format_sample_count(self, samples: float) -> str:
        return format_count(round(samples), "sentence")

    def baselines(self, hop: int) -> dict[str, Local]:
        return {"words": BagOfTokens()}

    def demo(self, directory: Path) -> Demo:
        return write_corpus(directory)

    def draw(self, axes: Axes, samples: SampleBlock, start: float) -> None:
        axes.stairs((samples > 0).sum(1), [start + n for n in range(len(samples) + 1)], fill=True)
        axes.set(title="Tokens in each sentence")

    def _sample_sentences(self, items: Sequence[Item]) -> Iterator[str]:
        """Yield evenly spaced sentences of each item, within an equal budget of characters."""
        for item in items:
            with suppress(ReadError, OSError):  # The item is named when it is decoded.
                stop = None if item.end is None else round(item.end)
                sentences = self._read_sentences(item)[round(item.start) : stop]
                character_count = sum(map(len, sentences)) * len(items)
                stride = math.ceil(character_count / _MAX_VOCABULARY_CHARACTERS) or 1
                yield from sentences[::stride]

    def _read_sentences(self, item: Item) -> list[str]:
        if item.memory and not isinstance(item.memory.data, Text):
            raise ReadError("words in memory must be given as cpc.Text(words)")
        with use_data_options(encoding=item.encoding):
            self.expand(item)  # A table is read whole only if expanding it failed: raise why.
            text = item.text if item.memory else read_text(item.path)
        if "\0" in text:
            raise ReadError("it is binary data, not text")
        if not text.strip():
            raise ReadError("it has no text")
        text = text.encode(errors="replace").decode()  # JSON can hold a lone surrogate.
        return split_sentences(text) if self.sentences else split_long_sentence(text)
