"""Pretrained Hugging Face and timm networks, from the Hub or from a local directory.

A saved model contains the architecture and the weights, so only a new model needs the source.
Both are untrusted input: a network is built only from the result of `parse_architecture`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from pydantic import Field
from torch import Tensor, nn
lazy import transformers

from cpc.errors import CPCError
from cpc.modality.architectures import parse_architecture
from cpc.nn.base import EncoderSettings

_REQUIRED_PACKAGES = "transformers", "timm"
_POOLER_PREFIX = "pooler.dense."


@dataclass(frozen=True)
class PretrainedSource:
    """A pretrained model, as `Modality.pretrained` receives it. None of its code is run.

    Its methods raise `CPCError` if it cannot be opened, or is not a plain, known architecture.

    Attributes:
        source: A Hub id or a local directory.
    """

    source: str

    def get_encoder_settings(self) -> dict[str, str]:
        """Return the fields of `PretrainedSettings` for this model."""
        self.load_config()
        with translate_loading_errors(self.source):
            # The saved settings are complete, and the allowlist applies whenever they are read.
            config = transformers.AutoConfig.from_pretrained(self.source, trust_remote_code=False)
            return {"source": self.source, "architecture": json.dumps(config.to_dict())}

    def load_tokenizer_json(self) -> str:
        """Return the tokenizer in the JSON format of the tokenizers library."""
        if not hasattr(config := self.load_config(), "vocab_size"):
            raise CPCError(f"{self.source} is not a model of text")
        with translate_loading_errors(self.source):
            options = {"config": config, "trust_remote_code": False}
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, **options)
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise CPCError(f"{self.source} has no tokenizer")
            return str(tokenizer.backend_tokenizer.to_str())

    def load_image_preprocessing(self) -> tuple[int, list[float], list[float]]:
        """Return the input size in pixels, and the mean and standard deviation of each channel."""
        if hasattr(config := self.load_config(), "vocab_size"):
            raise CPCError(f"{self.source} is not a model of images")
        if timm_config := getattr(config, "pretrained_cfg", None):
            return timm_config["input_size"][-1], timm_config["mean"], timm_config["std"]
        with translate_loading_errors(self.source):
            processor = transformers.ImageProcessingMixin.get_image_processor_dict(self.source)[0]
            size = getattr(config, "image_size", 224)
            return size, processor["image_mean"], processor["image_std"]

    def load_processed_size(self) -> int | None:
        """Return the side length that the model's image processor outputs, if it has one."""
        if getattr(self.load_config(), "pretrained_cfg", None):
            return None
        with translate_loading_errors(self.source):
            processor = transformers.ImageProcessingMixin.get_image_processor_dict(self.source)[0]
            is_cropped = processor.get("do_center_crop", True) and processor.get("crop_size")
            size = processor.get("crop_size" if is_cropped else "size")
            return size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size

    def load_architecture(self) -> dict[str, Any]:
        """Return the validated contents of `config.json`, without class names and provenance."""
        self.load_config()
        with translate_loading_errors(self.source):
            settings = transformers.PreTrainedConfig.get_config_dict(self.source)[0]
        return {k: v for k, v in settings.items() if not (k.startswith("_") or "label" in k)}

    def load_config(self) -> Any:
        """Return the validated transformers configuration."""
        with translate_loading_errors(self.source):
            settings = transformers.PreTrainedConfig.get_config_dict(self.source)[0]
            config = parse_architecture(settings)
            config.name_or_path = self.source
            return config


class PretrainedSettings(EncoderSettings):
    """The base settings of an encoder that wraps a `PretrainedNetwork`."""

    source: str = ""
    """The Hub id or directory of the initial weights."""
    architecture: str = Field("", repr=False)
    """The transformers configuration, as JSON."""


class PretrainedNetwork(nn.Module):
    """Holds a transformers model as `network`, with random weights until they are loaded."""

    def __init__(self, settings: PretrainedSettings) -> None:
        super().__init__()
        if not settings.architecture:
            raise CPCError(f"the encoder {settings.name} needs `COLUMN.from`, in a model of pairs")
        self.source = settings.source
        with translate_loading_errors(self.source):
            config = parse_architecture(json.loads(settings.architecture))
            self.network: Any = self.build_network(config).eval()

    def build_network(self, config: Any) -> Any:
        """Return the network of a validated transformers configuration, with random weights."""
        return transformers.AutoModel.from_config(config, dtype="float32", trust_remote_code=False)

    def load_checkpoint(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load a checkpoint's tensors, except those of its head. A missing one is an error."""
        loaded = build_transformers_model(type(self.network), self.network.config, state_dict)
        # A classifier's checkpoint has no pooler, for which the seeded parameters are retained.
        has_pooler = any(_POOLER_PREFIX in key for key in state_dict)
        items = loaded.state_dict().items()
        tensors = {k: v for k, v in items if has_pooler or not k.startswith(_POOLER_PREFIX)}
        self.network.load_state_dict(tensors, strict=False)

    def load_pretrained_weights(self) -> None:
        """Load the weights from the source's safetensors files."""
        config = PretrainedSource(self.source).load_config()
        with translate_loading_errors(self.source):
            pretrained = transformers.AutoModel.from_pretrained(
                self.source, config=config, trust_remote_code=False, use_safetensors=True
            )
            self.network.load_state_dict(pretrained.state_dict())

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that no result depends on batch statistics or dropout."""
        return self


def build_transformers_model(
    model_class: Any, config: Any, state_dict: Mapping[str, Tensor] | None
) -> Any:
    """Return a float32 `model_class` with the tensors of `state_dict`, or else with random ones.

    Raises:
        ValueError: If `state_dict` lacks a tensor, or has one of another shape.
    """
    if state_dict is None:
        return model_class(config).eval()
    options = {"dtype": "float32", "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, info = model_class.from_pretrained(None, config=config, state_dict=state_dict, **options)
    missing_keys = [key for key in info["missing_keys"] if not key.startswith(_POOLER_PREFIX)]
    if invalid := sorted([*missing_keys, *(key for key, *_ in info["mismatched_keys"])]):
        raise ValueError(f"its weights do not fit its configuration, at {invalid[0]}")
    return model


@contextmanager
def translate_loading_errors(source: str) -> Iterator[None]:
    """Require the optional packages, silence them, and convert their errors to `CPCError`."""
    if not all(map(find_spec, _REQUIRED_PACKAGES)):
        raise CPCError("a pretrained model needs an extra: pip install 'cpc-engine[pretrained]'")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except CPCError:
        raise
    except Exception as error:  # The Hub, each file format and each architecture have their own.
        reason = str(error).strip().partition("\n")[0]
        raise CPCError(f"cannot open the pretrained model {source}: {reason}") from error
