"""One interface to the image networks of timm and of transformers."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor
lazy import timm
lazy import transformers

from cpc.kit import PretrainedNetwork, write_json

TIMM_MODEL_TYPE = "timm_wrapper"
_TIMM_DYNAMIC_SIZE_MODULES = "vision_transformer", "deit", "eva"
"""The families that can interpolate their position embeddings."""


class ImageNetwork(PretrainedNetwork, ABC):
    """A network without a classifier. Its feature maps are in the library's own layout."""

    library: str
    """The name of the library, which is also that of the export format."""
    native_size: int
    """The side length of the images that the architecture is designed for."""
    accepts_any_size: bool
    """False if its attention windows or position embeddings fit only `native_size`."""

    @abstractmethod
    def compute_outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last feature map, and the vectors that the library's classifier would read."""

    @abstractmethod
    def compute_stages(self, x: Tensor) -> Sequence[Tensor]:
        """Return the feature map of each stage or block, if the architecture provides them."""

    @abstractmethod
    def save_checkpoint(
        self, directory: Path, size: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        """Write the files that the library loads, for square inputs of `size` pixels."""


class TimmNetwork(ImageNetwork):
    """A timm model. The wrapper in transformers is not used, since it replaces timm's init."""

    library = "timm"

    def build_network(self, config: Any) -> Any:
        self.architecture = config.architecture
        self.model_args = {**(config.model_args or {}), "num_classes": 0}
        is_dynamic = timm.models.is_model_in_modules(self.architecture, _TIMM_DYNAMIC_SIZE_MODULES)
        if is_dynamic:
            self.model_args["dynamic_img_size"] = True
        network: Any = timm.create_model(self.architecture, pretrained=False, **self.model_args)
        self.native_size = (network.pretrained_cfg | config.pretrained_cfg)["input_size"][-1]
        self.accepts_any_size = is_dynamic or not network.pretrained_cfg.get("fixed_input_size")
        return network

    def load_checkpoint(self, state_dict: Mapping[str, Tensor]) -> None:
        if missing_keys := self.network.load_state_dict(state_dict, strict=False).missing_keys:
            raise ValueError(f"its weights do not fit its configuration, at {missing_keys[0]}")

    def compute_outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        feature_map = self.network.forward_features(x)
        return feature_map, self.network.forward_head(feature_map, pre_logits=True)

    def compute_stages(self, x: Tensor) -> Sequence[Tensor]:
        if not hasattr(self.network, "forward_intermediates"):
            return []
        return cast(list[Tensor], self.network.forward_intermediates(x, intermediates_only=True))

    def save_checkpoint(
        self, directory: Path, size: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        preprocessing: dict[str, Any] = {"input_size": [len(mean), size, size]}
        preprocessing |= {"mean": mean, "std": std}
        preprocessing |= {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"}
        # timm uses these keys to adapt the weights to another channel count, and to add a head.
        defaults = self.network.pretrained_cfg
        layer_names = {key: defaults[key] for key in defaults.keys() & {"first_conv", "classifier"}}
        model_args = {k: v for k, v in self.model_args.items() if k != "num_classes"}
        config = {"architecture": self.architecture, "num_classes": 0, "model_args": model_args}
        config["pretrained_cfg"] = preprocessing | layer_names
        write_json(directory / "config.json", config)
        tensors = {key: x.cpu().contiguous() for key, x in self.network.state_dict().items()}
        (directory / "model.safetensors").write_bytes(safetensors.torch.save(tensors))


class TransformersNetwork(ImageNetwork):
    """The `AutoModel` of a transformers configuration."""

    library = "transformers"

    def build_network(self, config: Any) -> Any:
        if hasattr(config, "mask_ratio"):  # A masked autoencoder would drop random patches.
            config.mask_ratio = 0.0
        network = super().build_network(config)
        self.native_size = getattr(config, "image_size", None) or 224
        parameters = inspect.signature(network.forward).parameters
        self.options = dict.fromkeys(parameters.keys() & {"interpolate_pos_encoding"}, True)
        self.accepts_any_size = not hasattr(config, "window_size")
        return network

    def compute_outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = self._run_network(x)
        feature_map = output.last_hidden_state
        # A dense pooler is absent from a classifier's checkpoint, which reads the class token.
        if hasattr(getattr(self.network, "pooler", None), "dense"):
            return feature_map, feature_map[:, 0]
        pooled = getattr(output, "pooler_output", None)
        return feature_map, average_positions(feature_map) if pooled is None else pooled.flatten(1)

    def compute_stages(self, x: Tensor) -> Sequence[Tensor]:
        return self._run_network(x, output_hidden_states=True).hidden_states or []

    def save_checkpoint(
        self, directory: Path, size: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        self.network.save_pretrained(directory)
        transformers.ViTImageProcessor(
            size={"height": size, "width": size},
            do_normalize=True,
            image_mean=list(mean),
            image_std=list(std),
        ).save_pretrained(directory)

    def _run_network(self, x: Tensor, **options: Any) -> Any:
        if hasattr(config := self.network.config, "mask_ratio"):  # It sorts its tokens by `noise`.
            token_count = (x.shape[2] // config.patch_size) * (x.shape[3] // config.patch_size)
            options["noise"] = torch.arange(token_count, device=x.device).expand(x.shape[0], -1)
        return self.network(x, **self.options, **options)


def is_channels_last(feature_map: Tensor) -> bool:
    """Return whether the feature map of a square image is `(batch, rows, columns, channels)`."""
    return (
        feature_map.ndim == 4
        and feature_map.shape[1] == feature_map.shape[2] != feature_map.shape[3]
    )


def average_positions(feature_map: Tensor) -> Tensor:
    """Pool the tokens or the feature map of a square image to `(batch, channels)`."""
    if feature_map.ndim == 3:
        return feature_map.mean(1)
    return feature_map.mean((1, 2) if is_channels_last(feature_map) else (2, 3))
