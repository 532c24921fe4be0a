"""Initializing a new run from the settings and weights of a trained model."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import nn

from cpc.config.presets import build_config
from cpc.config.schema import Config
from cpc.errors import CPCError
from cpc.model.backbone import BackboneModel, BackboneSettings
from cpc.model.model import Model
from cpc.model.network import PretrainingModule
from cpc.objectives.distillation import DistillationSettings
from cpc.plugin import TWO_VIEWS
from cpc.registry import get_preset_kind, get_registry
from cpc.utils.logging import logger

_FIXED_SETTINGS = (
    *("input.rate", "input.sample_shape", "frontend", "encoder", "context", "frames"),
    "filter_bank",
)
"""The attributes of a `Config` that the weights of its tower depend on."""
_MAX_SELF_TEACHING_RATE = 5e-4
"""For a model that is its own teacher. A higher learning rate makes it forget its first corpus."""


def derive_config(
    model: Model, modality: str, preset: str, settings: Mapping[str, Any], *, has_teacher: bool
) -> Config:
    """Return the configuration of `model`, with `settings` and any two-view `preset` applied.

    Without `has_teacher`, a distilled model is its own teacher, so its targets are not centered.

    Raises:
        CPCError: The model has two towers or another modality, or its tower would change.
    """
    model.check_causal("`init`")
    base = model.config
    if model.columns:
        raise CPCError(f"`init` {model.folder} is a model of pairs: use `COLUMN.from`")
    if modality != base.input.name:
        raise CPCError(f"`init` {model.folder} is a model of {base.input.name}, not of {modality}")
    applies_preset = preset != "default" or isinstance(model, BackboneModel)
    if isinstance(base.encoder, BackboneSettings) and applies_preset:
        base = base.encoder.build_preset_config(base.input, preset, settings)
        _check_unchanged(model.config, base, ["encoder.name"])
        _check_unchanged(model.config, base, ["encoder.architecture", "input.width"])
    elif preset in get_registry().list_names(get_preset_kind(TWO_VIEWS)):
        two_view = build_config(modality, preset)
        sections = {name: getattr(two_view, name) for name in ("objective", "augment", "training")}
        base = base.model_copy(update=sections)
    elif preset != "default":
        raise CPCError(f"`init` takes the settings of its model, so omit `preset={preset!r}`")
    if isinstance(base.objective, DistillationSettings):
        overrides: dict[str, Any] = {"objective.teacher_layer": None}
        if not has_teacher:
            learning_rate = min(base.training.learning_rate, _MAX_SELF_TEACHING_RATE)
            overrides |= {"objective.centering": 0, "training.learning_rate": learning_rate}
        base = build_config(modality, base, overrides)
    config = build_config(modality, base, {**settings, "training.init": model.digest()})
    _check_unchanged(base, config, _FIXED_SETTINGS)
    return config


def _check_unchanged(old: Config, new: Config, keys: Sequence[str]) -> None:
    if changed := [key for key in keys if attrgetter(key)(old) != attrgetter(key)(new)]:
        raise CPCError(
            "`init` keeps its model's rate, channels, front end, encoder, context and frames: "
            f"omit the settings that change {', '.join(changed)}"
        )


def load_initial_weights(network: PretrainingModule, model: Model) -> None:
    """Copy the tower of `model` into `network`, and its objective's heads if the shapes match."""
    source = model.network.tower
    if _list_shapes(source) == _list_shapes(network.tower):
        network.tower.load_state_dict(source.state_dict())
    else:  # A preset has given a backbone another context network.
        network.tower.encoder.load_state_dict(source.encoder.state_dict())
    if _list_shapes(model.network.objective) == _list_shapes(network.objective):
        network.objective.load_state_dict(model.network.objective.state_dict())
    elif not isinstance(model, BackboneModel):
        logger.info("The objective differs from that of %s, so its heads are new.", model.folder)


def _list_shapes(module: nn.Module) -> list[tuple[str, tuple[int, ...]]]:
    return [(key, tensor.shape) for key, tensor in module.state_dict().items()]


def load_initial_towers(network: PretrainingModule, models: Sequence[Model | None]) -> None:
    """Copy each model's tower into the tower at the same index, without its joint projection."""
    for tower, model in zip(network.towers, models, strict=False):
        if model:
            sources = model.network.tower.get_components()
            for component, source in zip(tower.get_components(), sources, strict=True):
                try:
                    component.load_state_dict(source.state_dict())
                except RuntimeError:
                    message = "keeps its layers: omit the settings that change them"
                    raise CPCError(f"a tower from {model.folder} {message}") from None
