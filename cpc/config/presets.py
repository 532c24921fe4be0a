"""Resolution of a preset and a user's overrides into a validated `Config`."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from cpc.config.schema import Config, parse_config
from cpc.errors import CPCError
from cpc.modality.defaults import Shape
from cpc.plugin import PAIRS, TWO_VIEWS
from cpc.registry import get_component_class, get_preset_kind, get_registry

type ConfigDict = dict[str, Any]
type Variant = Literal["previous", "gpu"]
"""A section of dotted settings in a preset or in defaults: their earlier or their GPU values."""


def build_config(
    modality: str,
    preset: str | Config = "default",
    settings: Mapping[str, Any] | None = None,
    shape: Shape | None = None,
) -> Config:
    """Apply `settings` to a preset and validate the result.

    Args:
        modality: The registered name of the modality.
        preset: The name of a preset, or a configuration to start from.
        settings: Overrides, nested or with dotted keys such as `"encoder.width"`.
        shape: Statistics of the training data. The default is one single-channel item of the
            modality's typical length.

    Raises:
        CPCError: If the preset, a component or a setting is unknown, or a value is invalid.
    """
    if isinstance(preset, Config):
        base = preset.model_dump(mode="json")
    else:
        base = _resolve_preset(modality, preset, shape or _get_typical_shape(modality))
        base = {key: value for key, value in base.items() if key not in get_args(Variant.__value__)}
    merged = merge_overrides(base, unflatten_keys(settings or {}, modality), modality)
    return parse_config(merge_overrides(merged, {"input": {"name": modality}}, modality))


def get_variant_settings(modality: str, preset: str, variant: Variant) -> ConfigDict:
    """Return the values that `preset` and the defaults of `modality` list under `variant`."""
    if modality == PAIRS:
        return {}
    resolved = _resolve_preset(modality, preset, _get_typical_shape(modality))
    return dict(resolved.get(variant, {}))


def unflatten_keys(settings: Mapping[str, Any], modality: str | None = None) -> ConfigDict:
    """Convert dotted keys to nested sections. A hyphen in a key is read as an underscore."""
    sections: ConfigDict = {}
    for key, value in settings.items():
        for name in reversed(key.replace("-", "_").split(".")):
            value = {name: value}  # noqa: PLW2901
        sections = merge_overrides(sections, value, modality)
    return sections


def merge_overrides(
    base: Mapping[str, Any],
    overrides: Mapping[str, Any],
    modality: str | None = None,
    kind: str = "",
) -> ConfigDict:
    """Return `base` with `overrides` applied recursively.

    If an override changes a component's `name`, only the settings that the new component also has
    are retained. `kind` is the registry kind of the section that is being merged.
    """
    result = dict(base)
    if "name" in base and overrides.get("name", base["name"]) != base["name"] and kind != "input":
        fields = get_component_class(kind, overrides["name"], modality).model_fields
        result = {key: value for key, value in base.items() if key in fields and value is not None}
    for key, value in overrides.items():
        is_section = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merge_overrides(result[key], value, modality, key) if is_section else value
    return result


def _resolve_preset(modality: str, name: str, shape: Shape) -> ConfigDict:
    """Apply the modality's preset `name`, or else the two-view preset, to its defaults."""
    registry = get_registry()
    modality_class = get_component_class("modality", modality)
    kind = get_preset_kind(modality)
    two_view_names = registry.list_names(get_preset_kind(TWO_VIEWS))
    if name in registry.list_names(kind):
        base = modality_class.defaults(shape)
    elif name in two_view_names:
        kind = get_preset_kind(TWO_VIEWS)
        base = _resolve_preset(modality, "default", shape) | {"objective": {}, "gpu": {}}
        base = merge_overrides(base, modality_class.view_defaults(shape), modality)
    elif name == "default":
        return dict(modality_class.defaults(shape))
    else:
        names = ", ".join(sorted({"default", *registry.list_names(kind), *two_view_names}))
        raise CPCError(f"no {kind} is named {name!r} (installed: {names})")
    preset = registry.load_target(kind, name, modality)
    return merge_overrides(base, preset(shape) if callable(preset) else preset, modality)


def _get_typical_shape(modality: str) -> Shape:
    return Shape(np.array([get_component_class("modality", modality).typical_length]), channels=1)
