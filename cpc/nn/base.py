"""Frame geometry, the training batch, and the interfaces of a tower's replaceable components.

A plugin registers the settings class of a component under a name, and the `build` method of that
class creates the module.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor, nn

from cpc.utils.settings import Component

type State = tuple[Tensor, ...]
"""The state that a context network carries between chunks. Axis 0 of each tensor is the batch."""
type Augmentations = Sequence[Augmentation]


@dataclass(frozen=True)
class Span:
    """The receptive field of an unpadded layer: output `t` reads `size` inputs from `t * hop`."""

    size: int = 1
    hop: int = 1

    def compose_with(self, layer: Span) -> Span:
        """Return the span of this layer followed by a layer with the span `layer`."""
        return Span(self.size + (layer.size - 1) * self.hop, self.hop * layer.hop)

    def count_inputs(self, output_count: int) -> int:
        """Return the minimum input length that gives `output_count` outputs."""
        return (output_count - 1) * self.hop + self.size

    def count_outputs(self, input_count: int) -> int:
        """Return the output length for `input_count` inputs."""
        return max(0, (input_count - self.size) // self.hop + 1)

    def get_centering_offset(self, input_count: int) -> int:
        """Return the number of leading inputs to skip to center the outputs in the input."""
        return (input_count - self.count_inputs(self.count_outputs(input_count))) // 2


@dataclass(frozen=True)
class FrameGeometry:
    """The alignment of a tower's frames with the samples of a recording.

    The center of frame `t` is sample `t * hop + hop // 2`, and the frame reads `look_ahead` samples
    starting at its center. Only the input is padded, so a frame is the same function of its samples
    wherever a recording is split.
    """

    span: Span
    look_ahead: int

    @classmethod
    def from_span(cls, span: Span, look_ahead: int | None = None) -> FrameGeometry:
        """Clamp `look_ahead`, by default half of the span, to the range that `span` allows."""
        look_ahead = span.size // 2 if look_ahead is None else look_ahead
        center = span.hop // 2
        return cls(span, min(max(look_ahead, span.hop - center), span.size - center))

    def align_span(self, span: Span) -> FrameGeometry:
        """Return a geometry for `span`, of the same hop, with the same frame count and times."""
        return FrameGeometry.from_span(span)

    @property
    def hop(self) -> int:
        """The number of samples between consecutive frames."""
        return self.span.hop

    @property
    def padding(self) -> tuple[int, int]:
        """The left and right padding, in samples, that gives one frame per complete hop."""
        left = self.span.size - self.look_ahead - self.hop // 2
        return left, self.span.size - self.hop - left

    @property
    def min_disjoint_offset(self) -> int:
        """The smallest `k` for which frame `t + k` shares no sample with the frames up to `t`."""
        return -(-self.span.size // self.hop)

    def get_center_samples(self, frame_indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the index, in the unpadded recording, of the center sample of each frame."""
        return frame_indices * self.hop + self.hop // 2

    def get_center_slice(self, padded_length: int) -> slice:
        """Return the slice that selects the center sample of each frame from a padded input."""
        start = self.padding[0] + self.hop // 2
        return slice(start, start + self.span.count_outputs(padded_length) * self.hop, self.hop)

    def count_frames(self, sample_count: int) -> int:
        """Return the number of frames in an unpadded recording of `sample_count` samples."""
        return sample_count // self.hop


@dataclass(frozen=True)
class Batch:
    """A training batch of windows or grids."""

    samples: Tensor
    """`(batch, time, channels)` with the tower's padding, or `(batch, rows, columns, channels)`."""
    lengths: Tensor
    """`(batch,)`: the number of frames in each window, excluding padding."""
    groups: Tensor
    """`(batch,)`: the index of each window's group."""
    positions: Tensor
    """`(batch,)`: the corpus-wide index of each window's first frame, for detecting overlaps."""
    embeddings: Tensor | None = None
    """`(batch, width)`: a frozen tower's precomputed mean contexts. `samples` is then empty."""
    targets: Tensor | None = None
    """`(batch, frames, width)`: a teacher's features at each frame's time, for distillation."""
    partner: Batch | None = None
    """The input of the second tower, in a batch of pairs. Its rows correspond to these rows."""

    @property
    def inputs(self) -> list[Batch]:
        """The input of each tower."""
        return [self, *self.partner.inputs] if self.partner else [self]

    def valid(self, geometry: FrameGeometry) -> Tensor:
        """Return a `(batch, frames)` mask of frames that are neither padding nor entirely NaN."""
        centers = self.samples[:, geometry.get_center_slice(self.samples.shape[1])]
        is_unpadded = torch.arange(centers.shape[1], device=centers.device) < self.lengths[:, None]
        return is_unpadded & ~centers.isnan().all(-1)

    def to(self, device: torch.device) -> Batch:
        """Copy the batch to `device` without blocking."""
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Return a batch with `function` applied to every tensor, including those of `partner`."""
        tensors = {k: function(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors, partner=self.partner and self.partner.map_tensors(function))

    def list_tensors(self) -> list[Tensor]:
        """Return every tensor, including those of `partner`."""
        return [v for batch in self.inputs for v in vars(batch).values() if isinstance(v, Tensor)]


class InputSpec(Protocol):
    """The description of the input that a component may depend on. `Modality` satisfies it."""

    @property
    def name(self) -> str:
        """The registered name of the modality."""

    @property
    def rate(self) -> float:
        """The sample rate in Hz."""

    @property
    def width(self) -> int:
        """The number of channels."""

    def get_statistic(self, name: Literal["mean", "scale", "roughness"]) -> tuple[float, ...]:
        """Return a per-channel statistic of the training data, or `()` if it was not fitted."""


class LayerShape(NamedTuple):
    """The output width of an encoder's layer, and the inputs of the encoder that it reads."""

    width: int
    span: Span


class Local(nn.Module):
    """An unpadded map over time, from `(batch, time, channels)` to `(batch, frames, width)`."""

    span: Span
    """The inputs that each output frame reads."""
    width: int
    """The number of output channels."""
    reads_valid_mask: bool = False
    """Whether `forward` also takes a `(batch, time)` mask that is False outside the recording."""

    def list_layers(self) -> list[LayerShape]:
        """Return the layers that `forward_layers` computes. The last one is the module's output."""
        return [LayerShape(self.width, self.span)]

    def forward_layers(self, count: int, *inputs: Tensor) -> list[Tensor]:
        """Return the outputs of the first `count` layers, for the arguments of `forward`."""
        return [self(*inputs)]

    def init_weights(self) -> None:
        """Fill buffers that are slow to compute. This runs for a new model, not a loaded one."""


class PatchEncoder(Local, ABC):
    """An encoder for grids, from `(patches, channels, rows, columns)` to `(patches, width)`."""

    shrink: int
    """The output stride: the number of pixels between adjacent positions of the feature map."""

    @property
    def feature_map_width(self) -> int:
        """The channel count of the feature map, if `forward` does more than average it."""
        return self.width

    @abstractmethod
    def feature_map(self, x: Tensor) -> Tensor:
        """Map `(batch, channels, rows, columns)` of any size to `(batch, width, ...)`."""

    def forward(self, patches: Tensor) -> Tensor:
        """Return the global average of each patch's feature map."""
        features = self.feature_map(patches).movedim(1, 3).flatten(1, 2)
        # The backward pass of `mean` would allocate one more tensor of the feature map's size.
        return features.sum(1) / features.shape[1]


class Context(nn.Module, ABC):
    """A context network (g_ar): a causal map from latents and a state to contexts and a state."""

    width: int
    """The number of output channels."""

    @property
    def pooling(self) -> str | None:
        """The pooling that `pool="default"` selects for these features. If None, the modality's."""
        return None

    @abstractmethod
    def initial_state(self, batch: int) -> State:
        """Return the state before the first frame, for `batch` sequences."""

    @abstractmethod
    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        """Compute the contexts of one chunk. The result must not depend on the chunk boundaries.

        Args:
            latents: `(batch, frames, channels)`.
            state: The result of `initial_state`, or the state that the previous chunk returned.

        Returns:
            The contexts, `(batch, frames, width)`, and the state after the last frame.
        """

    def for_few(self) -> Context:
        """Return an equivalent module that is optimized for inference on up to three sequences.

        This may take a second, for example to compile a kernel. The default returns `self`.
        """
        return self


class FrontendSettings(Component, ABC):
    """The settings of a front end: a float32 stage before the encoder. It must replace NaN."""

    provides = "frontend"

    @abstractmethod
    def build(self, modality: InputSpec) -> Local:
        """Create the front end for the samples that `modality` reads."""


class EncoderSettings(Component, ABC):
    """The settings of an encoder (g_enc)."""

    provides = "encoder"

    def fitted(self, modality: InputSpec) -> Self:
        """Return a copy with the fields that depend on `modality` set. Training calls this."""
        return self

    @abstractmethod
    def build(self, channels: int) -> Local:
        """Create the encoder for a front end with `channels` output channels."""


class PatchEncoderSettings(EncoderSettings):
    """The settings of an encoder for grids. `build` returns a `PatchEncoder`."""

    patch: PositiveInt = 12
    """Side length of a patch, in pixels."""
    stride: PositiveInt = 5
    """Pixels between adjacent patches."""

    axes = 2

    @property
    def span(self) -> Span:
        """The patch size and stride along each axis."""
        return Span(self.patch, self.stride)


class ContextSettings(Component, ABC):
    """The settings of a context network (g_ar)."""

    provides = "context"

    @abstractmethod
    def build(self, channels: int) -> Context:
        """Create the context network for latents with `channels` channels."""


class PredictorSettings(Component, ABC):
    """The settings of a predictor, which maps each context to predictions of future latents."""

    provides = "predictor"

    @abstractmethod
    def build(self, channels: int, width: int, steps: int) -> nn.Module:
        """Create a causal map from `(batch, time, channels)` to `(batch, time, steps, width)`."""


class Augmentation(Component, ABC):
    """A random transform of a training batch. Its fields are its settings."""

    provides = "augmentation"

    frontend: ClassVar[str | None] = None
    """The name of the front end whose output is transformed. If None, the samples are."""
    shifts_time: ClassVar[bool] = False
    """Whether it moves samples in time, so that frames do not match per-frame targets."""

    def fitted(self, modality: InputSpec) -> Self:
        """Return a copy with the fields that depend on `modality` set. Training calls this."""
        return self

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Return a randomly transformed tensor of the same shape as `x`.

        Draw random values with `cpc.kit.uniform` and `cpc.kit.normal`, so that the result does not
        depend on how the batch is sharded.

        Args:
            x: `(batch, time, channels)`, or `(patches, channels, rows, columns)` if `axes` is 2.
        """
