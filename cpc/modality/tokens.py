"""`Tokens`: the base class for sequences of discrete symbols, such as DNA, events or units."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, field_validator
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from cpc.errors import CPCError, ReadError, make_no_usable_input_error
from cpc.modality.base import SampleBlock, StreamReader
from cpc.modality.defaults import Shape, build_two_view_defaults
from cpc.modality.items import Item
from cpc.modality.loading import FileModality, subsample_evenly
from cpc.modality.recording import Array, Recording
from cpc.modality.signal import slice_blocks
from cpc.nn.base import Local
from cpc.nn.embedding import NgramCounts
from cpc.utils.logging import logger
from cpc.utils.settings import Names
from cpc.utils.strings import format_count

_MAX_VOCABULARY_ITEMS = 100_000
_MAX_VOCABULARY_BLOCKS = 256
"""The number of blocks, of up to 262,144 tokens, that each item contributes to the vocabulary."""
_WINDOW_FRAMES = 64
_FRAMES_PER_BATCH = 2048


class Tokens(FileModality):
    """The base class for sequences of symbols. A subclass defines `suffixes` and `load`.

    A recording's samples are a string, in which each character is a token, or a sequence of strings
    or integers. They are read as ids: 1 plus the index in `vocabulary`, or 0 if they are not in it.
    """

    vocabulary: Names = Field((), repr=False)
    """The distinct tokens. If empty, those of the training data."""
    vocabulary_size: int = Field(8192, ge=1, le=1 << 20)
    """Maximum size of a learned vocabulary. The most frequent tokens are retained."""
    sample_rate: PositiveFloat | None = None
    """Tokens per second. If null, the most common rate in the training data, if it has one."""

    pooling = "mean-max"
    typical_length = 1000
    blank = math.nan

    @field_validator("vocabulary")
    @classmethod
    def _validate_vocabulary(cls, vocabulary: tuple[str, ...]) -> tuple[str, ...]:
        if len(_index_vocabulary(vocabulary)) < len(vocabulary):
            raise ValueError("its tokens must be unique")
        return vocabulary

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        window = min(max(int(shape.lengths.max()), 8), _WINDOW_FRAMES)
        step_count = min(max(10 * int(shape.lengths.sum()) // _FRAMES_PER_BATCH, 300), 20_000)
        # A target is the next three tokens jointly, since one token of a small vocabulary would be
        # equal to many of its negatives.
        return {
            "frontend": {"name": "embedding"},
            "encoder": {"name": "conv", "width": 32, "kernels": 3, "strides": 1},
            "context": {"name": "gru", "width": 64},
            "frames": {"look_ahead": 0},
            "objective": {"name": "cpc", "steps": 1, "projection": 16, "negatives": 64},
            "training": {
                "window": window,
                "batch_size": _FRAMES_PER_BATCH // window,
                "learning_rate": 5e-3,
                "weight_decay": 0.05,
                "warmup_steps": 20,
                "default_steps": step_count,
            },
        }

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        return build_two_view_defaults(shape) | {"augment": {"token_mask": {}}}

    @property
    def rate(self) -> float:
        return self.sample_rate or 1.0

    @property
    def width(self) -> int:
        return 1

    @property
    def distinct_tokens(self) -> int:
        """The size of the vocabulary, or its maximum size before it is learned."""
        return len(self.vocabulary) or self.vocabulary_size

    def read(self, item: Item) -> Iterator[SampleBlock]:
        recording = self.load_recording(item)
        self._validate_rate(recording.rate)
        known_count = token_count = 0
        for tokens in _iter_item_tokens(recording, item, self.rate):
            ids = self._convert_to_ids(tokens)
            known_count += int(np.count_nonzero(ids))
            token_count += len(ids)
            yield ids
        if 2 * known_count < token_count:
            message = "%s: %d of its %d tokens are not in `input.vocabulary`"
            logger.warning(message, item, token_count - known_count, token_count)

    def feed(self, rate: float | None) -> StreamReader:
        self._validate_rate(rate)

        def convert_chunk(recording: Recording) -> SampleBlock:
            self._validate_rate(recording.rate)
            return np.concatenate([*map(self._convert_to_ids, _iter_tokens(recording))])

        return self.feed_recordings(convert_chunk, rate)

    def fitted(self, items: Sequence[Item]) -> Self:
        counts = Counter[str]()
        rates = Counter[float | None]()
        first_error = ""
        for item in subsample_evenly(items, _MAX_VOCABULARY_ITEMS):
            try:
                recording = self.load_recording(item)
                blocks = _iter_item_tokens(recording, item, recording.rate or self.rate)
                for tokens in islice(blocks, _MAX_VOCABULARY_BLOCKS):
                    codes, names = _factorize_tokens(tokens)
                    counts.update(dict(zip(names, np.bincount(codes).tolist(), strict=True)))
                rates[recording.rate] += 1
            except ReadError as error:
                first_error = first_error or f"{item}: {error}"
        if not rates:
            raise make_no_usable_input_error("training items", first_error)
        vocabulary = self.vocabulary or _select_vocabulary(counts, self.vocabulary_size)
        coverage = sum(counts[token] for token in vocabulary) / counts.total()
        if not coverage:
            example = counts.most_common(1)[0][0]
            raise CPCError(f"`input.vocabulary` has no token of the data, such as {example!r}")
        size = format_count(len(vocabulary), "token")
        logger.info("The vocabulary has %s, and covers %.1f%% of the data.", size, 100 * coverage)
        rate = self.sample_rate or rates.most_common(1)[0][0]
        return self.model_validate(dict(self) | {"vocabulary": vocabulary, "sample_rate": rate})

    def scaled(self, values: torch.Tensor) -> torch.Tensor:
        """Convert indices into `vocabulary` to ids. Any other value is an unknown token."""
        return torch.where((values >= 0) & (values < self.distinct_tokens), values + 1, 0)

    def format_sample_count(self, samples: float) -> str:
        return format_count(round(samples), "token")

    def baselines(self, hop: int) -> dict[str, Local]:
        return {"n-grams": NgramCounts(self.distinct_tokens, hop)}

    def draw(self, axes: Axes, samples: SampleBlock, start: float) -> None:
        axes.plot(start + np.arange(len(samples)) / self.rate, samples, ".", markersize=2)
        axes.set(title="Token ids")

    def _validate_rate(self, rate: float | None) -> None:
        if rate and not math.isclose(rate, self.rate):
            expected = f"`input.sample_rate={self.rate:g}`"
            raise ReadError(
                f"its rate of {rate:g} is not {expected}, and tokens cannot be resampled"
            )

    def _convert_to_ids(self, tokens: Array) -> SampleBlock:
        if not self.vocabulary:
            raise CPCError("`input.vocabulary` is not set: it is learned in training")
        codes, names = _factorize_tokens(tokens)
        id_by_token = _index_vocabulary(self.vocabulary)
        return np.array([id_by_token.get(name, 0) for name in names], np.float32)[codes, None]


@lru_cache(maxsize=4)
def _index_vocabulary(vocabulary: tuple[str, ...]) -> Mapping[str, int]:
    return {token: token_id for token_id, token in enumerate(vocabulary, 1)}


def _select_vocabulary(counts: Counter[str], max_size: int) -> tuple[str, ...]:
    """Return the most frequent tokens in sorted order, or for small integers the whole range.

    In the range, an integer is its own index, so `model.module` takes units as they are.
    """
    integers = [str(value) for value in range(max_size)]
    if counts.keys() <= set(integers):
        return tuple(integers[: max(map(int, counts)) + 1])
    return tuple(sorted(token for token, _ in counts.most_common(max_size)))


def _iter_item_tokens(recording: Recording, item: Item, rate: float) -> Iterator[Array]:
    return slice_blocks(_iter_tokens(recording), item.start * rate, item.end_or_inf * rate)


def _iter_tokens(recording: Recording) -> Iterator[Array]:
    """Yield the recording's tokens as one-dimensional arrays of strings or integers."""
    for block in recording.iter_raw_blocks():
        text = block.decode("latin-1") if isinstance(block, bytes) else block
        if isinstance(text, str):  # A view of the code points, without an object per character.
            yield np.frombuffer(text.encode("utf-32-le", "replace"), "<U1")
            continue
        # In a string array, every token would take as much memory as the longest one.
        tokens = np.asarray(block, object if isinstance(block, list | tuple) else None)
        kind = pd.api.types.infer_dtype(tokens.ravel(), skipna=False)
        if tokens.ndim != 1 or (tokens.size and kind not in ("string", "bytes", "integer")):
            expected = "a flat sequence of strings or of integers"
            raise ReadError(f"read as {kind} values of shape {tokens.shape}, not as {expected}")
        yield tokens


def _factorize_tokens(tokens: Array) -> tuple[Array, list[str]]:
    """Return each token's index into the distinct tokens, and those tokens as strings."""
    codes, distinct = pd.factorize(tokens)
    return codes, [x.decode("latin-1") if isinstance(x, bytes) else str(x) for x in distinct]
