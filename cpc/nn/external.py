"""The interface of an external model: a sequence network from transformers that is not causal."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpc.nn.base import FrameGeometry, Local, Span
from cpc.nn.contexts.identity import IdentityContext
from cpc.nn.frontends import PointwiseLayer
from cpc.nn.tower import Tower


class ExternalEncoder(Local, ABC):
    """Adapts one transformers architecture. Register it under the architecture's `model_type`.

    Frame `t` is centered on the `span.size` samples from `t * span.hop`, but may depend on all
    samples of its segment.

    Args:
        config: The transformers configuration, which holds only plain settings.
        preprocessing: The checkpoint's feature extractor settings, which may be empty.
        state_dict: The checkpoint's tensors, or None for random parameters.
    """

    input_settings: dict[str, Any]
    """The `input` section that reads the model's samples, including the modality's `name`."""
    depth: int
    """The number of layers. Hidden state 0 is their input, and the last one is their output."""
    segment_length: int
    """The maximum number of samples per call of `preprocess`."""

    def __init__(
        self, config: Any, preprocessing: Mapping[str, Any], state_dict: Mapping[str, Tensor] | None
    ) -> None:
        super().__init__()
        self.config = config
        self.preprocessing = preprocessing

    @abstractmethod
    def preprocess(self, samples: NDArray[np.float32]) -> Tensor:
        """Convert one segment, `(time, channels)`, to the network's input."""

    @abstractmethod
    def forward(self, inputs: Tensor, indices: Sequence[int]) -> list[Tensor]:
        """Return the hidden states with the ascending `indices`, each `(frames, width)`.

        Frames beyond the end of the segment are discarded by the caller.
        """


@dataclass(frozen=True)
class ExternalGeometry(FrameGeometry):
    """Frames with the count and the centers that the unpadded span `reference` gives."""

    reference: Span

    @classmethod
    def from_reference(cls, reference: Span, span: Span) -> ExternalGeometry:
        """Align the frames of `span`, which has the same hop, with those of `reference`."""
        return cls(span, span.size - span.size // 2, reference)

    def align_span(self, span: Span) -> FrameGeometry:
        return self.from_reference(self.reference, span)

    @property
    def padding(self) -> tuple[int, int]:
        total = max(0, self.span.size - self.reference.size)
        return total // 2, total - total // 2

    def get_center_samples(self, frame_indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return frame_indices * self.hop + self.reference.size // 2

    def count_frames(self, sample_count: int) -> int:
        return self.reference.count_outputs(sample_count)


class ExternalTower(Tower):
    """A tower that consists of an `ExternalEncoder`. Its layers are named by their indices."""

    encoder: ExternalEncoder

    def __init__(self, encoder: ExternalEncoder, channels: int) -> None:
        frontend = PointwiseLayer(torch.nan_to_num, channels)
        super().__init__(frontend, encoder, IdentityContext(encoder.width))
        self.geometry = ExternalGeometry.from_reference(encoder.span, encoder.span)

    def list_layer_widths(self, inner: bool = True) -> dict[str, int]:
        return {str(index): self.encoder.width for index in range(self.encoder.depth + 1)}
