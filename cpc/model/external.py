"""An external model as a `Model`: a transformers checkpoint that is used for its features only."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor, nn

from cpc.config.schema import Config, validate_settings
from cpc.device import DeviceConfig, fork_seeded_rng
from cpc.errors import CPCError
from cpc.inference.engine import InferenceEngine
from cpc.inference.external import ExternalInferenceEngine
from cpc.modality.architectures import parse_architecture
from cpc.modality.pretrained import translate_loading_errors
from cpc.model import hub
from cpc.model.checkpoint import CONFIG_FILENAME
from cpc.model.model import Layer, Model
from cpc.model.network import PretrainingModule
from cpc.nn.base import EncoderSettings
from cpc.nn.external import ExternalEncoder, ExternalTower
from cpc.objectives.base import ObjectiveSettings
from cpc.utils.files import hash_file, hash_json, read_json, write_json
from cpc.utils.logging import logger

_DEFAULT_DEPTH_FRACTION = 0.75
"""The last layers are specialized for the training objective, and transfer less well."""
_REFUSAL = "an external model cannot be built or trained by cpc"


class ExternalEncoderSettings(EncoderSettings):
    """Describes an external model. Its `name` is the architecture."""

    layers: int
    """Number of layers."""
    width: int
    """Dimension of each layer's features."""

    def build(self, channels: int) -> NoReturn:
        raise CPCError(_REFUSAL)


class ExternalObjectiveSettings(ObjectiveSettings):
    """The unknown objective of an external model."""

    name: str = "external"

    def build(self, tower: object) -> NoReturn:
        raise CPCError(_REFUSAL)


class ExternalConfig(Config):
    """The configuration of an external model. Only `input` and `encoder` describe it."""

    encoder: ExternalEncoderSettings

    @property
    def layer(self) -> str:
        return str(int(self.encoder.layers * _DEFAULT_DEPTH_FRACTION + 0.5))


class _ExternalNetwork(PretrainingModule):
    """A tower without an objective."""

    def __init__(self, tower: ExternalTower) -> None:
        nn.Module.__init__(self)
        self.tower = tower
        self.towers = [tower]
        self.normal = None


class ExternalModel(Model):
    """A model that is not causal, so it encodes recordings but does not stream or train.

    Args:
        encoder: The network.
        name: The argument of `cpc.load`, for messages.
        source_digest: A hash of the checkpoint's files, or of the seed of random parameters.
        directory: A directory in the cache, for results.
        device: A torch device, or `"auto"`.
    """

    is_causal = False

    def __init__(
        self, encoder: ExternalEncoder, name: str, source_digest: str, directory: Path, device: str
    ) -> None:
        sizes = {"layers": encoder.depth, "width": encoder.width}
        sections = {
            "input": encoder.input_settings,
            "frontend": {"name": "none"},
            "encoder": ExternalEncoderSettings(name=encoder.config.model_type, **sizes),
            "context": {"name": "none"},
            "objective": ExternalObjectiveSettings(),
        }
        config = validate_settings(ExternalConfig, sections)
        network = _ExternalNetwork(ExternalTower(encoder, config.input.width))
        super().__init__(config, network, directory, device)
        self._encoder = encoder
        self.reference = name
        self._source_digest = source_digest
        self._loaded_versions = self._list_tensor_versions()

    def check_causal(self, operation: str) -> None:
        raise CPCError(
            f"{operation} needs a causal cpc model, but {self.reference} is not causal: "
            "to train one that imitates it, pass it as `teacher`"
        )

    def untrained(self) -> Model:
        encoder = self._encoder
        seed = self.config.training.seed
        with translate_loading_errors(self.reference), fork_seeded_rng(seed, torch.device("cpu")):
            encoder = type(encoder)(encoder.config, encoder.preprocessing, None)
        digest = hash_json(self._source_digest, seed)
        return ExternalModel(encoder, self.reference, digest, self.folder, str(self.device))

    def digest(self) -> str:
        """Return the hash of the checkpoint's files, unless a tensor was updated since loading."""
        is_unchanged = self._list_tensor_versions() == self._loaded_versions
        return self._source_digest if is_unchanged else super().digest()

    def build_engine(self, layer: Layer = None, precision: str = "fp32") -> InferenceEngine:
        tower = self.network.tower
        device_config = DeviceConfig.resolve(str(self.device), precision)
        widths = tower.select_layer_widths(self.resolve_layer(layer))
        stages = self.config.input, tower.geometry, self._encoder, None
        return ExternalInferenceEngine(*stages, device_config, layer_widths=widths)

    def _list_tensor_versions(self) -> list[int]:
        return [parameter._version for parameter in self._encoder.parameters()]

    def __repr__(self) -> str:
        kind = f"{self.config.input.name}, {self.config.encoder.name}, not causal"
        return f"<cpc.Model {kind}, from {self.reference}, on {self.device}>"


def load_external_model(name: str, directory: Path, device: str) -> ExternalModel:
    """Open the transformers checkpoint in `directory`, which is only read.

    Raises:
        CPCError: If its architecture is not registered, or a file is missing or damaged.
    """
    encoder_class = hub.get_external_encoder_class(name, directory)
    state_dict, weight_hashes = load_external_weights(name, directory)
    architecture = read_json(directory / CONFIG_FILENAME)
    with translate_loading_errors(name):
        preprocessing = _read_preprocessing(directory)
        encoder = encoder_class(parse_architecture(architecture), preprocessing, state_dict)
    if not preprocessing:
        logger.warning("%s has no %s, so defaults apply.", name, hub.PREPROCESSOR_FILENAMES[0])
    digest = hash_json(architecture, preprocessing, weight_hashes)
    return ExternalModel(encoder, name, digest, create_results_directory(digest), device)


def load_external_weights(name: str, directory: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the tensors of the checkpoint in `directory`, and the hash of each of its files."""
    if not (paths := hub.find_external_weights(directory)):
        raise CPCError(f"{name} has no weights: expected model.safetensors or pytorch_model.bin")
    with translate_loading_errors(name):
        state_dict = {k: v for path in paths for k, v in _load_weight_file(path).items()}
    return state_dict, [*map(_hash_large_file, paths)]


def create_results_directory(digest: str) -> Path:
    """Return the cache directory for the results of the checkpoint with the hash `digest`."""
    directory = hub.get_models_root() / "external" / digest
    with suppress(OSError):  # Features can be extracted with a full cache.
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def _read_preprocessing(directory: Path) -> dict[str, Any]:
    """Return the feature extractor's settings. A processor nests them in another file."""
    extractor_path, processor_path = (directory / name for name in hub.PREPROCESSOR_FILENAMES)
    processor = read_json(processor_path) if processor_path.is_file() else {}
    if nested := processor.get("feature_extractor") or processor.get("audio_processor"):
        return dict(nested)
    return dict(read_json(extractor_path)) if extractor_path.is_file() else {}


def _load_weight_file(path: Path) -> Mapping[str, Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # torch's own message recommends disabling `weights_only`.
        raise CPCError(f"{path} is damaged, or holds objects other than tensors") from error


def _hash_large_file(path: Path) -> str:
    """Return `hash_file(path)`, which is cached until the file's metadata changes."""
    stat = path.stat()
    key = hash_json(os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    cached_path = hub.get_models_root() / "external" / "hashes" / f"{key}.json"
    with suppress(OSError, CPCError):
        return str(read_json(cached_path))
    digest = hash_file(path)
    with suppress(OSError):
        write_json(cached_path, digest)
    return digest
