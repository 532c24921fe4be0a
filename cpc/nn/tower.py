"""The tower: the front end, encoder and context network that map one modality to features.

`Tower` handles sequences, and `GridTower` overrides the methods that differ for grids. A batch of
grids has the shape `(batch, rows, columns, channels)`. Encoders and augmentations receive patches
in torch's layout, `(patches, channels, rows, columns)`.
"""

import copy
from dataclasses import replace
from typing import ClassVar, Self, cast

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.errors import CPCError
from cpc.nn.base import Augmentations, Batch, Context, FrameGeometry, Local, PatchEncoder
from cpc.nn.contexts.identity import IdentityContext
from cpc.nn.filter_bank import FilterBank, FilterBankContext, InputAppendingEncoder
from cpc.nn.heads import ProjectedContext
from cpc.nn.kernels.linear import disable_autocast
from cpc.nn.transforms import FractionRange, crop_grids, crop_sequences
lazy from cpc.nn import layers

ALL_LAYERS = "all"
OUTER_LAYERS = "latent", "context"
"""The outputs of the encoder and of the context network."""


class Tower(nn.Module):
    """A front end, an encoder (g_enc) and a context network (g_ar), with their frame geometry.

    Args:
        look_ahead: The number of samples that a frame reads starting at its center. It is clamped
            to the span, and defaults to half of the span.
    """

    supports_streaming: ClassVar[bool] = True
    """Whether the input has a time axis, along which inference splits it into chunks."""

    def __init__(
        self, frontend: Local, encoder: Local, context: Context, look_ahead: int | None = None
    ) -> None:
        super().__init__()
        self.frontend = frontend
        self.encoder = encoder
        self.context = context
        self.filter_bank: FilterBank | None = None
        """Extends the layer `context` in `select_layer`. Objectives do not see it."""
        span = frontend.span.compose_with(encoder.span)
        self.geometry = FrameGeometry.from_span(span, look_ahead)

    def list_layer_widths(self, inner: bool = True) -> dict[str, int]:
        """Return each layer's feature dimension by name, from the input to the output.

        Args:
            inner: Whether to include `encoder.N` and `context.N`, which are numbered from 1.
        """
        shapes = self.encoder.list_layers()[:-1] if inner else []
        stages = layers.split_context(self.context) if inner else []
        widths = [width for stage in stages for width in stage.list_layer_widths()][:-1]
        return {
            **{f"encoder.{ordinal}": shape.width for ordinal, shape in enumerate(shapes, 1)},
            "latent": self.encoder.width,
            **{f"context.{ordinal}": width for ordinal, width in enumerate(widths, 1)},
            "context": self.context.width + (self.filter_bank.width if self.filter_bank else 0),
        }

    def select_layer_widths(self, layer: str) -> dict[str, int]:
        """Return the entries of `list_layer_widths` that `layer` names: one, all or none."""
        widths = self.list_layer_widths(inner=layer not in OUTER_LAYERS)
        return {name: width for name, width in widths.items() if layer in (name, ALL_LAYERS)}

    def select_layer(self, layer: str) -> tuple[Self, bool]:
        """Return a tower for inference whose output is `layer`, and whether it needs its context.

        If it does not, the output is its latents. With `"all"`, the layers are joined.
        """
        tower, has_context = self._select_network_layer(layer)
        if (bank := self.filter_bank) and layer in ("context", ALL_LAYERS):
            encoder = InputAppendingEncoder(tower.encoder, bank.input_width)
            context = FilterBankContext(tower.context, bank)
            tower = layers.replace_submodules(tower, encoder=encoder, context=context)
        return tower, has_context

    def _select_network_layer(self, layer: str) -> tuple[Self, bool]:
        if layer in OUTER_LAYERS:
            return self, layer == "context"
        component, _, ordinal = layer.partition(".")
        encoder = self.encoder
        context: Context = IdentityContext(self.get_feature_dim(layer))
        if component != "context":
            indices = [int(ordinal) - 1] if ordinal else range(len(encoder.list_layers()))
            span = self.frontend.span
            center = (self.geometry.span.size - self.geometry.look_ahead - span.size / 2) / span.hop
            encoder = layers.EncoderLayers(encoder, indices, center)
        if component != "encoder":
            stages = layers.split_context(self.context)
            stages = layers.select_stage_layer(stages, int(ordinal) - 1) if ordinal else stages
            context = layers.LayerStack(stages, self.encoder.width, 0 if ordinal else encoder.width)
        tower = layers.replace_submodules(self, encoder=encoder, context=context)
        return tower, component != "encoder"

    def get_feature_dim(self, layer: str) -> int:
        """Return the feature dimension of `layer`. That of `"all"` is the sum over the layers."""
        return sum(self.select_layer_widths(layer).values())

    def get_components(self) -> tuple[Local, Local, Context]:
        """Return the front end, encoder and context network, without any joint-space projection."""
        context = self.context.inner if isinstance(self.context, ProjectedContext) else self.context
        return self.frontend, self.encoder, context

    def apply_frontend(self, samples: Tensor) -> Tensor:
        """Run the front end with autocast disabled."""
        with disable_autocast(samples):
            return cast(Tensor, self.frontend(samples))

    def latents(self, samples: Tensor, augmentations: Augmentations = ()) -> Tensor:
        """Augment and encode a batch.

        Args:
            samples: `(batch, time, channels)`, including `geometry.padding`.
            augmentations: Each one is applied before or after the front end, as it declares.

        Returns:
            The latents, `(batch, frames, encoder.width)`.
        """
        samples = _apply_augmentations(samples, augmentations, after_frontend=False)
        x = _apply_augmentations(self.apply_frontend(samples), augmentations, after_frontend=True)
        if not self.encoder.reads_valid_mask:
            return cast(Tensor, self.encoder(x))
        # An output frame of the front end is padding if its center sample is NaN in every channel.
        span = self.frontend.span
        is_padding = samples.isnan().all(-1).unfold(1, span.size, span.hop)[..., span.size // 2]
        return cast(Tensor, self.encoder(x, ~is_padding))

    def contexts(self, latents: Tensor) -> Tensor:
        """Return the contexts, `(batch, frames, context.width)`, from the initial state."""
        return cast(Tensor, self.context(latents, self.context.initial_state(len(latents)))[0])

    def encode_batch(
        self, batch: Batch, augmentations: Augmentations = ()
    ) -> tuple[Tensor, Tensor]:
        """Return the latents of `batch`, and a bool mask of its valid frames or patches."""
        # An augmentation may replace samples with NaN, so the mask is computed afterwards.
        samples = _apply_augmentations(batch.samples, augmentations, after_frontend=False)
        latents = self.latents(samples, [augment for augment in augmentations if augment.frontend])
        return latents, replace(batch, samples=samples).valid(self.geometry)

    def average_frames(self, features: Tensor, valid_mask: Tensor) -> Tensor:
        """Mean-pool `features` over the valid frames to `(batch, width)`."""
        valid_mask = valid_mask[..., None]
        return (features * valid_mask).sum(1) / valid_mask.sum(1).clamp_min(1)

    def crop_batch(self, batch: Batch, fractions: FractionRange) -> tuple[Batch, Tensor]:
        """Crop each item at random. Also return a `(batch,)` mask of crops with no valid frame."""
        span = self.geometry.span
        samples, lengths = crop_sequences(batch.samples, batch.lengths, span, fractions)
        crops = replace(batch, samples=samples, lengths=lengths)
        return crops, ~crops.valid(self.geometry).any(1)


class GridTower(Tower):
    """A tower for grids. Its latents and contexts are `(batch, rows, columns, width)`."""

    supports_streaming = False

    def extract_patches(self, samples: Tensor, augmentations: Augmentations = ()) -> Tensor:
        """Return the encoder's input: the augmented and normalized patches, in row-major order.

        If the patches do not cover the grid exactly, they are centered in it.
        """
        span = self.geometry.span
        start = span.get_centering_offset(samples.shape[1])
        x = samples.movedim(3, 1).contiguous()[:, :, start:, start:]
        x = x.unfold(2, span.size, span.hop).unfold(3, span.size, span.hop)
        x = rearrange(x, "b c i j y x -> (b i j) c y x")
        x = _apply_augmentations(x, augmentations, after_frontend=False)
        return _apply_augmentations(self.apply_frontend(x), augmentations, after_frontend=True)

    def latents(self, samples: Tensor, augmentations: Augmentations = ()) -> Tensor:
        latents: Tensor = self.encoder(self.extract_patches(samples, augmentations))
        row_count = self.geometry.span.count_outputs(samples.shape[1])
        return latents.reshape(samples.shape[0], row_count, row_count, -1)

    def encode_batch(
        self, batch: Batch, augmentations: Augmentations = ()
    ) -> tuple[Tensor, Tensor]:
        latents = self.latents(batch.samples, augmentations)
        return latents, torch.ones_like(latents[..., 0], dtype=torch.bool)

    def average_frames(self, features: Tensor, valid_mask: Tensor) -> Tensor:
        return features.mean((1, 2))

    def crop_batch(self, batch: Batch, fractions: FractionRange) -> tuple[Batch, Tensor]:
        crops = crop_grids(batch.samples, self.geometry.span.size, fractions)
        return replace(batch, samples=crops), torch.zeros_like(batch.lengths, dtype=torch.bool)


class Backbone(nn.Module):
    """A copy of a patch encoder that maps `(batch, channels, height, width)` to a feature map.

    Raises:
        CPCError: If `tower` does not encode grids.
    """

    def __init__(self, tower: Tower) -> None:
        super().__init__()
        if not isinstance(tower.encoder, PatchEncoder):
            raise CPCError("`backbone()` requires a model of grids, but this one encodes sequences")
        self.frontend = copy.deepcopy(tower.frontend)
        self.encoder = copy.deepcopy(tower.encoder)
        self.out_channels = tower.encoder.feature_map_width
        self.stride = tower.encoder.shrink

    def forward(self, grids: Tensor) -> Tensor:
        return self.encoder.feature_map(self.frontend(grids))


def pool_cells(grids: Tensor, cells: int) -> Tensor:
    """Average-pool each grid to at most `cells` by `cells`, and flatten it in row-major order."""
    pooled = F.adaptive_avg_pool2d(grids.movedim(3, 1), min(cells, grids.shape[1]))
    return pooled.movedim(1, 3).flatten(1)


def _apply_augmentations(x: Tensor, augmentations: Augmentations, after_frontend: bool) -> Tensor:
    for augment in augmentations:
        if bool(augment.frontend) == after_frontend:
            x = augment(x)
    return x
