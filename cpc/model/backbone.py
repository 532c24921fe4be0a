"""A backbone as a `Model`: a timm or transformers checkpoint that becomes a trainable encoder."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cpc.config.schema import Config
from cpc.modality.base import Modality
from cpc.modality.pretrained import (
    PretrainedNetwork,
    PretrainedSettings,
    PretrainedSource,
    translate_loading_errors,
)
from cpc.model.external import create_results_directory, load_external_weights
from cpc.model.model import Model
from cpc.model.network import PretrainingModule
from cpc.utils.files import hash_json


class BackboneSettings(PretrainedSettings):
    """The base settings of an encoder whose checkpoints open in place of a run.

    Register a subclass as an `encoder`, and as a `backbone` under a key of `config.json` that
    identifies such checkpoints. Its encoder holds one `PretrainedNetwork`.
    """

    @classmethod
    @abstractmethod
    def build_source_config(cls, source: PretrainedSource) -> Config:
        """Return the configuration of a model that computes the features of `source`."""

    @abstractmethod
    def build_preset_config(
        self, modality: Modality, preset: str, settings: Mapping[str, Any]
    ) -> Config:
        """Return `preset` for further training of this encoder, with `settings` applied.

        Args:
            modality: The input settings that the weights were trained with.
            preset: The name of a preset of the modality, or of a two-view preset.
            settings: The user's overrides.
        """


class BackboneModel(Model):
    """A backbone with its checkpoint's weights. Its objective is a placeholder."""


def load_backbone_model(
    settings_class: type[BackboneSettings], name: str, directory: Path, device: str
) -> BackboneModel:
    """Open the checkpoint in `directory`, which is only read.

    Raises:
        CPCError: If a file is missing or damaged, or the weights do not fit the architecture.
    """
    state_dict, weight_hashes = load_external_weights(name, directory)
    config = settings_class.build_source_config(PretrainedSource(str(directory)))
    network = PretrainingModule(config)
    (backbone,) = (module for module in network.modules() if isinstance(module, PretrainedNetwork))
    with translate_loading_errors(name):
        backbone.load_checkpoint(state_dict)
    digest = hash_json(config.model_dump(mode="json"), weight_hashes)
    return BackboneModel(config, network, create_results_directory(digest), device)
