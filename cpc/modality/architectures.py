"""The allowlist for transformers configurations, which are untrusted input.

transformers acts on many optional keys: they make it import code, fetch a kernel or open another
file. So a network is built only from the fields that a built-in configuration class declares.
"""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

lazy import transformers

_SHARED_KEYS = {"is_encoder_decoder", "tokenizer_class", "rope_scaling"}
"""Keys that are allowed although the class of an architecture does not declare them."""
_REFUSED_KEYS = "auto_map", "quantization_config", "per_layer_config"
"""Keys that cannot be dropped, because the weights would then run in a different network."""
_TIMM_STRING_ARGUMENTS = {"global_pool", "act_layer", "norm_layer", "pos_embed", "stem_type"}
_TIMM_PREPROCESSING_KEYS = "input_size", "mean", "std"
_PLAIN_STRING = re.compile(r"(\w[\w.+-]*)?", re.ASCII)


def parse_architecture(settings: Mapping[str, Any]) -> Any:
    """Return the transformers configuration with the allowed keys of `settings`.

    Undeclared keys are dropped, except numbers, which may be an earlier spelling of a field.

    Raises:
        ValueError: If the architecture is not a single built-in network, or a setting is not plain.
    """
    config_class = _get_config_class(settings.get("model_type"))
    for key in _REFUSED_KEYS:
        if settings.get(key):
            raise ValueError(f"its setting {key} needs code other than the built-in architecture")
    inherited = {field.name for field in fields(transformers.PreTrainedConfig)}
    declared = {field.name for field in fields(config_class)} - inherited
    allowed = declared | config_class.attribute_map.keys() | _SHARED_KEYS
    selected = {
        key: value
        for key, value in settings.items()
        if key in allowed or (type(value) in (int, float) and not hasattr(config_class, key))
    }
    if config_class.model_type == "timm_wrapper":
        for key, value in (selected.get("model_args") or {}).items():
            if isinstance(value, str | dict) and key not in _TIMM_STRING_ARGUMENTS:
                raise ValueError(f"its setting model_args.{key}={value!r} is not a plain setting")
        timm_config = settings.get("pretrained_cfg") or {}
        keys = [key for key in _TIMM_PREPROCESSING_KEYS if key in timm_config]
        selected["pretrained_cfg"] = {key: timm_config[key] for key in keys}
    for key, value in selected.items():
        if not _is_plain(value):
            raise ValueError(f"its setting {key}={value!r} is not a plain setting")
    return config_class(**selected)


def _get_config_class(model_type: object) -> Any:
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"its model_type={model_type!r} is not built into transformers")
    config_class: Any = transformers.CONFIG_MAPPING[model_type]
    if config_class.sub_configs or model_type == "timm_backbone":
        raise ValueError(f"its model_type={model_type!r} wraps other models")
    return config_class


def _is_plain(value: object) -> bool:
    """Return whether every string in `value` is a name, as opposed to a path or a repository."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, str) or bool(_PLAIN_STRING.fullmatch(value))
