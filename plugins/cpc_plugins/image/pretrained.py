"""A pretrained image encoder, such as a ResNet or a vision transformer."""

from functools import partial
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc.kit import (
    InputSpec,
    Modality,
    PatchEncoder,
    PatchEncoderSettings,
    PretrainedNetwork,
    PretrainedSettings,
    Span,
)

from .precision import call_in_safe_precision


class PretrainedImageSettings(PretrainedSettings, PatchEncoderSettings):
    """A pretrained image encoder from Hugging Face or timm."""

    axes = 2

    def fitted(self, modality: InputSpec) -> Self:
        """Set the patch size to the image size, so that the image is one patch."""
        size = cast(Modality, modality).sample_shape[0]
        return self.model_copy(update={"patch": size, "stride": size})

    def build(self, channels: int) -> PatchEncoder:
        return PretrainedImageEncoder(PretrainedNetwork(self), self.span, channels)


class PretrainedImageEncoder(PatchEncoder):
    """Adapts a pretrained network to the `PatchEncoder` interface."""

    def __init__(self, pretrained: PretrainedNetwork, span: Span, channels: int) -> None:
        super().__init__()
        self.published = pretrained
        self.span = span
        with torch.no_grad():
            blank = torch.zeros(1, channels, span.size, span.size)
            self.has_stages = pretrained.network(blank).last_hidden_state.ndim == 4
            features = self.feature_map(blank)
        self.width = features.shape[1]
        self.shrink = span.size // features.shape[2]

    def init_weights(self) -> None:
        self.published.load_pretrained_weights()

    def feature_map(self, x: Tensor) -> Tensor:
        """Concatenate all stages of a CNN, since the last one has lost much color and texture."""
        x = x.contiguous(memory_format=torch.channels_last)
        network = partial(self.published.network, output_hidden_states=self.has_stages)
        output = call_in_safe_precision(network, x)
        last: Tensor = output.last_hidden_state
        if last.ndim == 3:  # These are a transformer's tokens, and not all of them have a position.
            return last.mean(1)[..., None, None]
        stages = [*map(_to_channels_first, output.hidden_states or [last])]
        rows, columns = stages[-1].shape[2:]
        return torch.cat([F.adaptive_avg_pool2d(y, (rows, columns)) for y in stages], 1)


def _to_channels_first(x: Tensor) -> Tensor:
    return x if x.shape[2] == x.shape[3] or x.shape[1] != x.shape[2] else x.movedim(3, 1)
