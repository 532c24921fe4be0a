"""Incremental inference on one recording that arrives in chunks."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from cpc.errors import CPCError, ReadError
from cpc.inference.engine import MAX_FRAMES_PER_SLOT, Features, InferenceEngine, SequenceSlot
from cpc.inference.pooling import get_layer_columns, stack_layers
from cpc.modality.items import Item


class Stream:
    """Returns each frame from the call that completes its input, with the values of `encode`."""

    def __init__(self, engine: InferenceEngine, sample_rate: float | None):
        if sample_rate is not None and not 0 < sample_rate < math.inf:
            raise ReadError(f"`{sample_rate=}` must be finite and above zero")
        self._reader = engine.modality.feed(sample_rate)
        self._feature_dim = sum(engine.layer_widths.values())
        self._layer_columns = get_layer_columns(engine.layer_widths)
        self._engine = replace(engine, context=engine.context and engine.context.for_few())
        self._slot = SequenceSlot(engine.modality, engine.geometry)

    def push(self, chunk: Any) -> Features:
        """Append a chunk of any length, and return the frames that it completes.

        Raises:
            ReadError: If `chunk` is invalid. It is discarded, and the stream stays usable.
            CPCError: If the stream was flushed.
        """
        self._check_open()
        samples = chunk.numpy(force=True) if isinstance(chunk, Tensor) else chunk
        if not hasattr(samples, "__len__") or isinstance(samples, str | bytes):
            raise ReadError(f"`chunk` must be an array of samples, not {type(samples).__name__}")
        if 0 not in getattr(samples, "shape", [len(samples)]):
            self._slot.append_samples(self._reader.push(samples))
        return self._encode_ready_frames()

    def flush(self) -> Features:
        """End the recording, and return the frames that were waiting for their look-ahead."""
        self._check_open()
        self._slot.append_samples(self._reader.flush())
        self._slot.close_input()
        return self._encode_ready_frames()

    def _check_open(self) -> None:
        if self._slot.is_input_closed:
            raise CPCError("this stream was flushed: call model.stream() for the next recording")

    def _encode_ready_frames(self) -> Features:
        slot = self._slot
        times = self._engine.get_times(slot.ready_frame_count, slot.emitted_frame_count)
        chunks = [np.zeros((0, self._feature_dim), np.float32)]
        while slot.ready_frame_count:
            chunks += self._engine.forward_chunks({slot: slot.pop_frames(MAX_FRAMES_PER_SLOT)})
        recording = Item("stream", Path(), origin=self._reader.origin)
        values = stack_layers(np.concatenate(chunks), self._layer_columns)
        return Features(values, times, recording.to_timestamps(times))
