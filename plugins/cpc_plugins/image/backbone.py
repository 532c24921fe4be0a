"""Image networks from timm and transformers as patch encoders, and their export."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
lazy import timm

from cpc import Model
from cpc.kit import (
    BackboneSettings,
    Config,
    CPCError,
    Grid,
    InputSpec,
    LayerShape,
    Modality,
    PatchEncoder,
    PatchEncoderSettings,
    PretrainedSource,
    Shape,
    Span,
    build_config,
    translate_loading_errors,
)

from .backbone_networks import (
    TIMM_MODEL_TYPE,
    ImageNetwork,
    TimmNetwork,
    TransformersNetwork,
    average_positions,
    is_channels_last,
)
from .precision import call_in_safe_precision

_TRAINING = {
    "training.optimizer": "adamw",
    "training.batch_size": 32,
    "training.learning_rate": 1e-3,
    "training.encoder_rate": 0.02,
    "training.warmup_steps": 20,
    "training.default_steps": 300,
}
"""For pretrained weights, which the gradients from new heads would destroy at their own rate."""
_CALIBRATION_BATCH_SIZE = 16
_MIN_CALIBRATION_VARIANCE = 1e-3
_STANDARD_SIZE = 224
"""A multiple of the usual strides and token sizes."""


class ImageBackboneSettings(BackboneSettings, PatchEncoderSettings):
    """An image network from timm or transformers. --init gives it pretrained weights."""

    architecture: str = Field("", repr=False)
    """A timm name such as resnet18, hf://OWNER/NAME or a directory. Its weights are not read."""

    axes = 2

    @classmethod
    def build_source_config(cls, source: PretrainedSource) -> Config:
        native_size, mean, scale = source.load_image_preprocessing()
        size = source.load_processed_size() or native_size
        inputs = {"size": size, "channels": len(mean), "mean": mean, "scale": scale, "bits": 8}
        encoder = {"name": "backbone", "architecture": json.dumps(source.load_architecture())}
        settings = {
            "input": inputs,
            "encoder": encoder | {"patch": size, "stride": size},
            "objective.projection": None,
            "augment": dict.fromkeys(("colour_jitter", "greyscale", "blur")),
        }
        return build_config("image", "simclr", settings | _TRAINING)

    def build_preset_config(
        self, modality: Modality, preset: str, settings: Mapping[str, Any]
    ) -> Config:
        requested = build_config(modality.name, preset, {"encoder.name": self.name, **settings})
        size = cast(Grid, requested.input).size or modality.sample_shape[0]
        overrides: dict[str, Any] = {"input": dict(modality) | {"size": size}, **_TRAINING}
        overrides["encoder"] = {"name": self.name, "architecture": self.architecture}
        if requested.context.name == "none":  # Two views: the network sees whole images, as before.
            overrides |= {"encoder.patch": size, "encoder.stride": size}
            overrides["objective.crop"] = 0.3, 1
        else:
            overrides["training.batch_size"] = 8
        shape = Shape(np.array([size]), modality.width)
        base = build_config(modality.name, preset, overrides, shape)
        return build_config(modality.name, base, settings)

    def fitted(self, modality: InputSpec) -> Self:
        """Replace a name in `architecture` with the configuration that it stands for."""
        if self.source:
            raise CPCError("`encoder.source` is set by `COLUMN.from`: for weights, use `init`")
        if self.architecture.startswith("{"):
            return self
        architecture = _resolve_architecture(self.architecture, modality.width)
        return self.model_copy(update={"architecture": json.dumps(architecture)})

    def build(self, channels: int) -> PatchEncoder:
        is_timm = f'"{TIMM_MODEL_TYPE}"' in self.architecture
        network = (TimmNetwork if is_timm else TransformersNetwork)(self)
        with translate_loading_errors(f"for `encoder.patch={self.patch}`"), torch.no_grad():
            return BackboneEncoder(network, self.span, channels)


class BackboneEncoder(PatchEncoder):
    """Its latent is the network's pooled output, and its inner layers are the stages' means."""

    def __init__(self, backbone: ImageNetwork, span: Span, channels: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.span = span
        self.channels = channels
        self.size_multiple = 1
        self.fixed_size = None if backbone.accepts_any_size else backbone.native_size
        self._measure_layout(self.fixed_size or _STANDARD_SIZE)
        try:
            self(self._create_blank(span.size))
        except AssertionError, RuntimeError, ValueError:  # Its strides do not divide the patch.
            self.size_multiple = self.shrink
            self(self._create_blank(span.size))

    @torch.no_grad()
    def init_weights(self) -> None:
        """Fit batch norm's frozen statistics to noise, or deep activations would vanish."""
        if not (norms := [each for each in self.modules() if isinstance(each, nn.BatchNorm2d)]):
            return
        shape = _CALIBRATION_BATCH_SIZE, self.channels, self.span.size, self.span.size
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        noise = noise.cumsum(2).cumsum(3)  # Like a photograph, it is mostly low frequencies.
        for norm in norms:
            norm.train().momentum = 1.0
        self(noise / noise.std())
        for norm in norms:
            cast(Tensor, norm.eval().running_var).clamp_(min=_MIN_CALIBRATION_VARIANCE)

    @property
    def feature_map_width(self) -> int:
        return self._feature_map_width

    def forward(self, patches: Tensor) -> Tensor:
        x = self._resize_input(patches)
        return call_in_safe_precision(self.backbone.compute_outputs, x)[1]

    def feature_map(self, x: Tensor) -> Tensor:
        x = self._resize_input(x)
        y = call_in_safe_precision(self.backbone.compute_outputs, x)[0]
        if y.ndim == 3:  # Class and register tokens precede those of the patches.
            rows, columns = (length // self.shrink for length in x.shape[2:])
            y = y[:, -rows * columns :].unflatten(1, (rows, columns))
        return y.movedim(3, 1) if self.has_channels_last else y

    @cached_property
    def stage_widths(self) -> list[int]:
        """The channel count of each stage."""
        blank = self._resize_input(self._create_blank(self.span.size))
        return [average_positions(y).shape[1] for y in self.backbone.compute_stages(blank)]

    def list_layers(self) -> list[LayerShape]:
        return [LayerShape(width, self.span) for width in (*self.stage_widths, self.width)]

    def forward_layers(self, count: int, *inputs: Tensor) -> list[Tensor]:
        stages = self.backbone.compute_stages(self._resize_input(*inputs))[:count]
        return [*map(average_positions, stages), *([self(*inputs)] if count > len(stages) else [])]

    def round_input_size(self, size: int) -> int:
        """Return the side length nearest to `size` that the network accepts."""
        return self.fixed_size or self.size_multiple * max(1, round(size / self.size_multiple))

    def _resize_input(self, x: Tensor) -> Tensor:
        size = [*map(self.round_input_size, x.shape[2:])]
        if size != list(x.shape[2:]):
            x = F.interpolate(x, size, mode="bilinear")
        return x.contiguous(memory_format=torch.channels_last)

    def _create_blank(self, size: int) -> Tensor:
        return next(self.parameters()).new_zeros(1, self.channels, size, size)

    def _measure_layout(self, size: int) -> None:
        """Find the feature map's layout and stride, which neither library declares uniformly."""
        feature_map, pooled = self.backbone.compute_outputs(self._create_blank(size))
        has_tokens = feature_map.ndim == 3
        self.width = pooled.shape[1]
        self.has_channels_last = has_tokens or is_channels_last(feature_map)
        self._feature_map_width: int = feature_map.shape[-1 if self.has_channels_last else 1]
        row_count = math.isqrt(feature_map.shape[1]) if has_tokens else feature_map.shape[2]
        self.shrink = round(size / row_count)
        self.size_multiple = self.shrink if has_tokens else 1


def export_timm(model: Model, directory: Path) -> None:
    """Write the encoder as a directory for `timm.create_model("local-dir:...")`."""
    _export_backbone(model, directory, TimmNetwork.library)


def export_transformers(model: Model, directory: Path) -> None:
    """Write the encoder as a directory for `transformers.AutoModel.from_pretrained`."""
    _export_backbone(model, directory, TransformersNetwork.library)


def _export_backbone(model: Model, directory: Path, format: str) -> None:
    tower = model.tower(None)
    encoder = tower.network.tower.encoder
    if not isinstance(encoder, BackboneEncoder):
        name = tower.config.encoder.name
        raise CPCError(f"`{format=}` needs the encoder backbone, but the model has {name}")
    if (library := encoder.backbone.library) != format:
        raise CPCError(f"the encoder is from {library}, so use `format={library!r}`")
    modality = cast(Grid, tower.config.input)
    size = encoder.round_input_size(modality.grid_size)
    encoder.backbone.save_checkpoint(directory, size, modality.mean, modality.scale)


def _resolve_architecture(name: str, channels: int) -> dict[str, Any]:
    """Return the configuration of a timm name, a Hub model or a directory, for `channels`."""
    if not name:
        raise CPCError("the encoder backbone needs `encoder.architecture`, such as resnet18")
    architecture: dict[str, Any]
    with translate_loading_errors(name):
        if timm.is_model(name) and name.isidentifier():
            architecture = {"model_type": TIMM_MODEL_TYPE, "architecture": name}
        elif name.startswith("hf://") or Path(name).is_dir():
            architecture = PretrainedSource(name.removeprefix("hf://")).load_architecture()
        else:
            raise CPCError(
                f"`encoder.architecture={name!r}` must be one of timm.list_models(), "
                "hf://OWNER/NAME or a directory"
            )
    if architecture["model_type"] == TIMM_MODEL_TYPE:
        model_args = architecture.get("model_args") or {}
        return architecture | {"model_args": model_args | {"in_chans": channels}}
    return architecture | {"num_channels": channels}
