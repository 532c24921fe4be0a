"""A model with a CTC head: greedy decoding of recordings and streams, saving and loading."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.data.corpus.items import Data
from cpc.device import DeviceConfig
from cpc.errors import CPCError
from cpc.inference.engine import FloatArray
from cpc.inference.pooling import iter_feature_chunks
from cpc.modality.items import Item, SkippedItem
from cpc.model.model import Model, load
from cpc.nn.base import Span, State
from cpc.nn.kernels.linear import Linear, convolve_sequence
from cpc.tasks.finetuning.checkpoint import RECOGNIZER, load_head, save_checkpoint
from cpc.tasks.finetuning.ctc_data import SymbolUnit
from cpc.tasks.finetuning.run_length import RunLengthEncoder

BLANK_INDEX = 0
"""The class index of the CTC blank. The symbols have the indices from 1."""
_KERNEL_FRAMES, _HIDDEN_DIM, _DROPOUT = 8, 256, 0.2


class CTCHead(nn.Module):
    """Standardization, a strided convolution with ReLU, and a linear layer over the symbols."""

    def __init__(self, feature_dim: int, symbol_count: int, stride: int) -> None:
        super().__init__()
        self.span = Span(_KERNEL_FRAMES, stride)
        self.mean = nn.Buffer(torch.zeros(feature_dim))
        self.scale = nn.Buffer(torch.ones(feature_dim))
        self.hidden = Linear(_KERNEL_FRAMES * feature_dim, _HIDDEN_DIM)
        self.output = Linear(_HIDDEN_DIM, symbol_count + 1)

    def get_left_padding(self, batch_size: int) -> Tensor:
        """Return the frames to prepend to a recording, so that each whole stride has an output."""
        return self.mean.expand(batch_size, self.span.size - self.span.hop, -1)

    def forward(self, frames: Tensor) -> Tensor:
        """Map padded `(batch, frames, feature_dim)` to logits `(batch, outputs, symbols + 1)`."""
        return self._compute_logits((frames - self.mean) / self.scale)

    def initial_state(self, batch_size: int) -> State:
        """Return the last standardized frames, and the count of frames since the last output."""
        history = self.mean.new_zeros(batch_size, self.span.size - 1, len(self.mean))
        return history, self.mean.new_zeros(batch_size, 1)

    def forward_chunk(self, frames: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the probabilities of the outputs that unpadded `frames` complete, and the state.

        The state has a fixed shape and no branch depends on a length, so the method can be traced.
        """
        history, phase = state
        frame_count = frames.shape[1]
        stride = self.span.hop
        x = torch.cat([history, (frames - self.mean) / self.scale], dim=1)
        # The first window ends at the frame that completes the current stride.
        offset = stride - 1 - phase[0].long()
        indices = offset + torch.arange(frame_count + self.span.size, device=x.device)
        logits = self._compute_logits(F.pad(x, (0, 0, 0, stride)).index_select(1, indices))
        window_ends = offset + stride * torch.arange(logits.shape[1], device=x.device)
        complete = (window_ends < frame_count).nonzero()[:, 0]
        next_phase = ((phase.long() + frame_count) % stride).float()
        return logits.softmax(-1).index_select(1, complete), (x[:, frame_count:], next_phase)

    def _compute_logits(self, standardized: Tensor) -> Tensor:
        weight = self.hidden.weight.unflatten(1, (self.span.size, -1))
        x = convolve_sequence(standardized, weight, self.hidden.bias, self.span.hop)
        logits: Tensor = self.output(F.dropout(x.relu(), _DROPOUT, self.training))
        return logits


@dataclass(frozen=True)
class TimedSymbol:
    """A decoded symbol, with the interval of the outputs that emit it, in seconds."""

    text: str
    probability: float
    """The peak probability over those outputs."""
    start: float
    end: float


@dataclass(frozen=True)
class Transcript:
    """The decoding of a recording, or of the segment that one call of a stream completes."""

    text: str
    symbols: list[TimedSymbol]
    """Each symbol's `text`, peak `probability`, and `start` and `end` in seconds."""
    probabilities: NDArray[np.float32] = field(repr=False)
    """Shape `(outputs, classes)`, in the order of `Recognizer.classes`, for another decoder."""

    @property
    def probability(self) -> float:
        """The mean probability of the symbols, or 0 if there are none."""
        return fmean(symbol.probability for symbol in self.symbols) if self.symbols else 0.0


class _Metadata(TypedDict):
    symbols: list[str]
    unit: SymbolUnit
    layer: str
    stride: PositiveInt


@dataclass(frozen=True, eq=False)
class Recognizer:
    """A model and a CTC head, as `cpc.finetune` saves them. Open one with `Recognizer.load`.

    Attributes:
        model: The network that computes the features.
        symbols: The sorted symbols.
        unit: `"characters"` or `"tokens"`.
        layer: The layer that the head reads.
    """

    model: Model
    head: CTCHead = field(repr=False)
    symbols: list[str]
    unit: SymbolUnit
    layer: str

    @classmethod
    def load(cls, run: str | os.PathLike[str], device: str = "auto") -> Self:
        """Load the output directory of `cpc.finetune` with `ctc`.

        Args:
            run: The directory.
            device: A torch device, or `"auto"` for a GPU if there is one.

        Raises:
            CPCError: If `run` holds no recognizer, or a file is damaged.
        """
        tensors, metadata = load_head(Path(run), RECOGNIZER, _Metadata)
        model = load(Path(run), device)
        symbols = metadata["symbols"]
        layer = metadata["layer"]
        head = CTCHead(model.network.tower.get_feature_dim(layer), len(symbols), metadata["stride"])
        try:
            head.load_state_dict(tensors)
        except RuntimeError as error:
            raise CPCError(f"the head in {run} does not match {RECOGNIZER}.json") from error
        return cls(model, head.to(model.device).eval(), symbols, metadata["unit"], layer)

    @property
    def classes(self) -> list[str]:
        """The columns of the probabilities: the CTC blank as an empty string, then `symbols`."""
        return ["", *self.symbols]

    def predict(self, source: Data, sample_rate: float | None = None) -> Transcript:
        """Transcribe one recording. `cpc.classify` processes many in batches.

        Args:
            source: Anything that `Model.encode` accepts.
            sample_rate: The rate of an array or a tensor, in samples per second.

        Raises:
            ReadError: If `source` is unreadable or too short, or holds several recordings.
        """
        features = self.model.encode(source, sample_rate, layer=self.layer, pool="none")
        # A recording may have gaps, so the times of its frames are not always evenly spaced.
        starts = features.times - self.model.build_engine(self.layer).get_times(1)
        return _GreedyDecoder(self, starts.item).decode_frames(features.values, is_last=True)

    def stream(self, sample_rate: float | None = None) -> RecognizerStream:
        """Open a stream for one recording that arrives in chunks at `sample_rate`.

        Its `push(chunk)` and `flush()` return the `Transcript` of the symbols that have ended.
        Concatenated, their texts, symbols and probabilities equal those of `predict`.

        Raises:
            CPCError: If the modality does not support `sample_rate`.
        """
        return RecognizerStream(self, sample_rate)

    def save(self, directory: Path) -> None:
        # This is for `cpc.finetune`. Without a docstring, the API page omits it.
        metadata = {"symbols": self.symbols, "unit": self.unit, "layer": self.layer}
        tensors = self.head.state_dict()
        stride = self.head.span.hop
        save_checkpoint(directory, RECOGNIZER, self.model, tensors, **metadata, stride=stride)


class RecognizerStream:
    """Transcribes one recording incrementally, in constant memory. See `Recognizer.stream`."""

    def __init__(self, recognizer: Recognizer, sample_rate: float | None) -> None:
        self._stream = recognizer.model.stream(sample_rate, layer=recognizer.layer)
        self._decoder = _GreedyDecoder(recognizer)

    def push(self, chunk: Any) -> Transcript:
        """Append a chunk of any length. The errors are those of a model's stream."""
        return self._decoder.decode_frames(self._stream.push(chunk).values, is_last=False)

    def flush(self) -> Transcript:
        """End the recording, and return the remaining symbols."""
        return self._decoder.decode_frames(self._stream.flush().values, is_last=True)


class _GreedyDecoder:
    """Decodes the features of one recording chunk by chunk: merges repeats and removes blanks.

    Args:
        recognizer: Provides the head and the symbols.
        get_start_time: Maps a frame index to seconds. By default, frames are evenly spaced from 0.
    """

    def __init__(
        self, recognizer: Recognizer, get_start_time: Callable[[int], float] | None = None
    ) -> None:
        self._recognizer = recognizer
        self._period = recognizer.model.build_engine(recognizer.layer).period
        self._get_start_time = get_start_time or (lambda index: index * self._period)
        self._state = recognizer.head.initial_state(1)
        self._encoder = RunLengthEncoder(np.maximum)
        self._has_text = False
        self._is_space_pending = False

    def decode_frames(self, frames: FloatArray, is_last: bool) -> Transcript:
        """Return the symbols that end within `frames`, which are `(frame_count, feature_dim)`."""
        head = self._recognizer.head
        with torch.inference_mode(), DeviceConfig(head.mean.device).disable_tf32():
            output, self._state = head.forward_chunk(
                head.mean.new_tensor(frames[None]), self._state
            )
        probabilities = output[0].numpy(force=True)
        indices = probabilities.argmax(1, keepdims=True)
        symbols = []
        for run in self._encoder.push_rows(indices, probabilities.max(1, keepdims=True), is_last):
            if (index := run.key.item()) != BLANK_INDEX:
                start = self._get_start_time(run.start * head.span.hop)
                end = self._get_start_time(run.stop * head.span.hop - 1) + self._period
                text = self._recognizer.symbols[index - 1]
                symbols.append(TimedSymbol(text, run.values.item(), round(start, 9), round(end, 9)))
        return Transcript("".join(map(self._format_symbol, symbols)), symbols, probabilities)

    def _format_symbol(self, symbol: TimedSymbol) -> str:
        """Return the text that `symbol` adds. As in `join_symbols`, spaces lie between words."""
        if symbol.text == " ":
            self._is_space_pending = self._has_text
            return ""
        text = " " * self._is_space_pending + symbol.text
        self._has_text = True
        self._is_space_pending = self._recognizer.unit == "tokens"
        return text


def transcribe_items(
    recognizer: Recognizer, items: Sequence[Item], skipped: dict[str, SkippedItem]
) -> dict[Item, Transcript]:
    """Decode `items`, in their order, and add those that fail to `skipped`.

    An item may have any length, so the transcripts have no rows of `probabilities`. The times of
    symbols are relative to the item's start.
    """
    engine = recognizer.model.build_engine(recognizer.layer)
    empty = np.zeros((0, len(recognizer.classes)), np.float32)
    decoders = defaultdict[int, _GreedyDecoder](lambda: _GreedyDecoder(recognizer))
    segments = defaultdict[int, list[Transcript]](list)
    transcripts = {}
    for _, chunk in iter_feature_chunks(engine, items, skipped, "Transcribing"):
        segment = decoders[chunk.index].decode_frames(chunk.values, chunk.is_last)
        segments[chunk.index].append(replace(segment, probabilities=empty))
        if chunk.is_last:
            del decoders[chunk.index]
            text = "".join(segment.text for segment in segments[chunk.index])
            symbols = [
                symbol for segment in segments.pop(chunk.index) for symbol in segment.symbols
            ]
            transcripts[chunk.index] = Transcript(text, symbols, empty)
    return {items[index]: transcripts[index] for index in sorted(transcripts)}
