"""Inference with an external model, in overlapping segments so that memory is bounded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from cpc.errors import ReadError
from cpc.inference.engine import (
    Event,
    FeatureChunk,
    FloatArray,
    InferenceEngine,
    ItemFailure,
    SampleStream,
)
from cpc.modality.base import SampleBlock
from cpc.nn.external import ExternalEncoder

_MARGIN_FRACTION = 0.1
"""The fraction of a segment, at each end that has a neighbor, that serves only as context."""


@dataclass(frozen=True)
class ExternalInferenceEngine(InferenceEngine):
    """Encodes one segment at a time, since padding a batch would change the model's statistics."""

    encoder: ExternalEncoder

    def encode_streams(self, streams: Iterable[SampleStream]) -> Iterator[Event]:
        for index, stream in enumerate(streams):
            try:
                yield from self._encode_stream(index, stream)
            except ReadError as error:
                yield ItemFailure(index, error)

    def _encode_stream(self, index: int, stream: SampleStream) -> Iterator[FeatureChunk]:
        span = self.encoder.span
        frames_per_segment = span.count_outputs(self.encoder.segment_length)
        margin = int(frames_per_segment * _MARGIN_FRACTION)
        stride = frames_per_segment - 2 * margin
        segments = _split_segments(stream, self.encoder.segment_length, stride * span.hop)
        for segment_index, (samples, is_last) in enumerate(segments):
            if not (frame_count := span.count_outputs(len(samples))):
                sizes = f"{len(samples)} samples; a frame needs {span.size}"
                raise ReadError(f"too short for one frame ({sizes})")
            start = margin if segment_index else 0
            values = self._forward_segment(samples, start, frame_count - (0 if is_last else margin))
            yield FeatureChunk(index, segment_index * stride + start, values, is_last)

    def _forward_segment(self, samples: SampleBlock, start: int, stop: int) -> FloatArray:
        """Return the frames from `start` to `stop` of the selected layers."""
        config = self.device_config
        inputs = self.encoder.preprocess(samples).to(config.device)
        with torch.inference_mode(), config.disable_tf32(), config.autocast():
            states = self.encoder(inputs, [*map(int, self.layer_widths)])
            features = torch.cat([state[start:stop].float() for state in states], dim=1)
        if not features.sum().isfinite():
            raise ReadError("the model's features for it hold NaN or infinity")
        return features.cpu().numpy()


def _split_segments(
    stream: SampleStream, length: int, stride: int
) -> Iterator[tuple[SampleBlock, bool]]:
    """Yield up to `length` samples from each multiple of `stride`, and whether no more follow."""
    blocks: list[SampleBlock] = []
    sample_count = 0
    for block in stream:
        blocks.append(block)
        sample_count += len(block)
        while sample_count > length:
            samples = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
            yield samples[:length], False
            blocks = [samples[stride:]]
            sample_count -= stride
    yield np.concatenate(blocks or [np.zeros(0, np.float32)]), True
