"""The choice among a preset's variants: for a GPU, or from before the preset changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cpc.config.presets import Variant, build_config, get_variant_settings
from cpc.config.schema import flatten_settings
from cpc.errors import CPCError
from cpc.model.checkpoint import load_config
from cpc.training.run_directory import LATEST_STATE_FILENAME
from cpc.utils.logging import logger


def select_variant_settings(
    run_path: Path, modality: str, preset: str, overrides: Mapping[str, Any], *, prefers_gpu: bool
) -> dict[str, Any]:
    """Return the variant's settings, which `overrides` are then applied over.

    A new run takes the GPU variant if `prefers_gpu`. An existing run keeps the variants that it
    started with, so that it resumes on any device.
    """
    if not (run_path / LATEST_STATE_FILENAME).exists():
        return get_variant_settings(modality, preset, "gpu") if prefers_gpu else {}
    if previous := _match_variant(run_path, modality, preset, overrides, "previous"):
        logger.info(
            "%s keeps the settings that the preset %s had when it started.", run_path, preset
        )
    return previous | _match_variant(run_path, modality, preset, overrides, "gpu")


def _match_variant(
    run_path: Path, modality: str, preset: str, overrides: Mapping[str, Any], variant: Variant
) -> dict[str, Any]:
    """Return the settings of `variant` if the run has them, apart from `overrides`."""
    if not (settings := get_variant_settings(modality, preset, variant)):
        return {}
    saved = {key: value for key, value, _ in flatten_settings(load_config(run_path))}
    # None also removes a component, such as an augmentation, which the run then has no key for.
    settings = {key: value for key, value in settings.items() if key in saved or value is None}
    try:
        config = build_config(modality, preset, {**settings, **overrides})
    except CPCError:  # An override belongs to a component that the variant does not have.
        return {}
    resolved = {key: value for key, value, _ in flatten_settings(config)}
    prefixes = tuple(f"{key}." for key in settings)
    variant_keys = (key for key in saved | resolved if f"{key}.".startswith(prefixes))
    return settings if all(resolved.get(key) == saved.get(key) for key in variant_keys) else {}
