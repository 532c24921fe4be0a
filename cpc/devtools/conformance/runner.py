"""Builds a model configuration for each entry of a plugin, and runs the checks on it."""

import functools
import math
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import numpy as np
import torch

from cpc.config.presets import build_config
from cpc.config.schema import Config
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import Data
from cpc.device import fork_seeded_rng
from cpc.devtools.conformance.checks import CHECKS, ConformanceError, ModelUnderTest
from cpc.errors import CPCError, ReadError
from cpc.modality.base import Modality, read_first_samples
from cpc.modality.defaults import Shape
from cpc.modality.loading import subsample_evenly
from cpc.modality.pretrained import PretrainedSettings
from cpc.model.checkpoint import iter_components
from cpc.nn.embedding import EmbeddingSettings
from cpc.plugin import PAIRS, TWO_VIEWS
from cpc.registry import (
    COMPONENT_KINDS,
    RegistryEntry,
    add_plugin,
    format_exception,
    get_component_class,
    get_preset_kind,
    get_registry,
)
from cpc.training.pairs import flatten_pair_settings
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.logging import logger, suppress_info_logs

_CHECKED_ITEM_COUNT = 8
_MAX_VALUES_PER_ITEM = 1 << 22
_LIBRARY_DIRECTORIES = Path(__file__).parents[2], Path(torch.__file__).parent
_LIBRARY_PATHS = functools.__file__, *(f"{path}{os.sep}" for path in _LIBRARY_DIRECTORIES)
"""An unexpected error is attributed to the innermost stack frame outside these paths."""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check on one plugin entry. `error_message` is empty if it passed."""

    subject: str
    check: str
    error_message: str = ""

    def __str__(self) -> str:
        if self.error_message:
            return f"{self.subject}: FAILED  {self.check}: {self.error_message}"
        return f"{self.subject}: ok      {self.check}"


@with_data_options
def check_plugin(
    plugin: str | os.PathLike[str],
    data: Data = None,
    *,
    preset: str = "default",
    modality: str | None = None,
    **data_options: Unpack[DataOptions],
) -> list[CheckResult]:
    """Check everything that a plugin provides against the contract.

    Args:
        plugin: The name of a plugin, its package or its modality, or the path of a `.py` file.
        data: The data to read. By default, the corpus that the modality's `demo` writes.
        preset: The preset with which its modalities, and the components in `modality`, are checked.
        modality: The modality that reads `data`, and in whose model the components are checked.
            By default, each component gets the first modality that accepts it.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        One result for each check.

    Raises:
        CPCError: A check failed. The message lists every failure, with a suggested fix.
    """
    results = list(run_checks(plugin, data, preset, modality))
    if failures := [str(result) for result in results if result.error_message]:
        raise CPCError("\n".join(failures))
    return results


def run_checks(
    plugin: str | os.PathLike[str], data: Data, preset: str, modality: str | None = None
) -> Iterator[CheckResult]:
    """Yield each result as its check finishes. The arguments are those of `check_plugin`."""
    entries = _find_entries(os.fspath(plugin))
    modalities = [entry.name for entry in entries if entry.kind == "modality"]
    if modality is not None:
        get_component_class("modality", modality)  # An unknown name is not a defect of the plugin.
        modalities = [modality] if modality in modalities or data is not None else []
    elif data is not None and not modalities:
        logger.warning("%s has no modality, so `data` is not read unless `modality` is set", plugin)
    configs: list[Config] = []

    def check_model(subject: str, step: str, build: Callable[[], Config]) -> Iterator[CheckResult]:
        yield (result := _run_check(subject, step, lambda: configs.append(build())))
        for name, check in {} if result.error_message else CHECKS.items():
            yield _run_check(subject, name, partial(check, ModelUnderTest(configs[-1])))

    for name in modalities:
        build = partial(check_reading, name, preset, data)
        yield from check_model(f"modality {name}", "reading", build)
    base = configs[0] if configs else preset
    for entry in (entry for entry in entries if entry.kind != "modality"):
        subject = f"{entry.kind} {entry.name}"
        checked = {(c.provides, c.name) for config in configs for c in iter_components(config)}
        if entry.kind.endswith(get_preset_kind("")):
            yield _run_check(subject, "settings", partial(_check_preset, entry))
        elif entry.kind not in COMPONENT_KINDS or _is_unusable(entry, bool(modality or modalities)):
            yield _run_check(subject, "loading", entry.load_target)
        elif (entry.kind, entry.name) not in checked:
            build = partial(_build_config_with_component, entry, modalities)
            if modality is not None:
                build = partial(_replace_component, entry, modality, base)
            yield from check_model(subject, "settings", build)


def check_reading(modality_name: str, preset: str, data: Data) -> Config:
    """Check that a few items read identically twice, and return a configuration fitted to them."""
    unfitted = build_config(modality_name, preset).input
    if data is None:
        if type(unfitted).demo is Modality.demo:
            raise ConformanceError("it has no sample data: pass `data`, or implement demo")
        with TemporaryDirectory() as directory:
            return check_reading(modality_name, preset, unfitted.demo(Path(directory)).data)
    items = subsample_evenly(find_corpus(data, unfitted).items, _CHECKED_ITEM_COUNT)
    passes = []
    for _ in range(2):
        unfitted.forget()
        modality = build_config(modality_name, preset).input.fitted(items)
        max_samples = _MAX_VALUES_PER_ITEM // math.prod(modality.sample_shape)
        passes.append(samples := list[np.ndarray]())
        for item in items:
            modality.forget()  # Otherwise a read could come from the in-memory cache.
            try:
                samples.append(read_first_samples(modality, item, max_samples))
            except ReadError as error:
                message = f"{item}: {error}. Fix the modality, or check it on valid files"
                raise ConformanceError(message) from error
    for item, first, second in zip(items, *passes, strict=True):
        if not np.array_equal(first, second, equal_nan=True):
            raise ConformanceError(
                f"{item} is read differently each time, which no seed controls. Samples are "
                "cached, so reading must be deterministic: put randomness in an Augmentation"
            )
    shape = Shape(np.array([*map(len, samples)]), modality.width, modality.rate)
    return build_config(modality_name, preset, shape=shape).with_fitted_modality(modality)


def _find_entries(name: str) -> list[RegistryEntry]:
    """Return the entries of the plugin with this file, name, package or modality."""
    registry = get_registry()
    if name.endswith(".py"):
        plugin = add_plugin(name)
        return registry.group_by_plugin()[plugin]
    for plugin, error_message in registry.failures.items():
        if name in (plugin.name, plugin.package):
            raise CPCError(f"the plugin {plugin} failed to load: {error_message}")
    by_plugin = registry.group_by_plugin()
    entries = [entry for p in by_plugin if name in (p.name, p.package) for entry in by_plugin[p]]
    if not entries and name not in registry.list_names("modality"):
        names = ", ".join(plugin.name for plugin in by_plugin)
        raise CPCError(f"no plugin is named {name!r} (installed: {names}), and it is no .py file")
    return entries or by_plugin[registry.find_entry("modality", name).plugin]


def _check_preset(entry: RegistryEntry) -> None:
    """Validate a preset's settings for each modality that it applies to."""
    modality = entry.kind.removesuffix(get_preset_kind(""))
    if modality == PAIRS:
        list(flatten_pair_settings(entry.name, {}))
    else:
        for name in get_registry().list_names("modality") if modality == TWO_VIEWS else [modality]:
            build_config(name, entry.name)


def _is_unusable(entry: RegistryEntry, has_modality: bool) -> bool:
    """Return whether no default model can use the component.

    Pretrained encoders and objectives over two towers need pairs. Components for token ids need a
    modality from the plugin or the caller, since no built-in one derives from `Tokens`.
    """
    with suppress(CPCError):
        cls = get_component_class(entry.kind, entry.name)
        if issubclass(cls, EmbeddingSettings) or getattr(cls, "frontend", None) == "embedding":
            return not has_modality
        return issubclass(cls, PretrainedSettings) or getattr(cls, "tower_count", 1) > 1
    return False


def _replace_component(entry: RegistryEntry, modality: str, base: str | Config) -> Config:
    """Return the preset or configuration `base`, with the component of `entry` in it."""
    section = "objective.predictor" if entry.kind == "predictor" else entry.kind
    settings: dict[str, object] = {f"{section}.name": entry.name}
    if entry.kind == "augmentation":
        settings = {f"augment.{entry.name}": {}}
    config = build_config(modality, base, settings)
    return config.with_fitted_modality(config.input) if isinstance(base, Config) else config


def _build_config_with_component(entry: RegistryEntry, plugin_modalities: list[str]) -> Config:
    """Put the component into the default configuration of the first modality that accepts it."""
    component_class = get_component_class(entry.kind, entry.name, *plugin_modalities[:1])
    errors = []
    for modality in [*plugin_modalities, *get_registry().list_names("modality")]:
        try:
            if component_class.supports_axes(get_component_class("modality", modality).axes):
                return _replace_component(entry, modality, "default")
        except CPCError as error:
            errors.append(f"{modality}: {error}")
    raise ConformanceError(f"no modality accepts its default settings ({'; '.join(errors)})")


def _run_check(subject: str, check: str, function: Callable[[], object]) -> CheckResult:
    """Call `function` with a fixed seed, and convert any exception to a failed result."""
    try:
        with suppress_info_logs(), fork_seeded_rng(0, torch.device("cpu")):
            function()
    except CPCError as error:
        return CheckResult(subject, check, str(error))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([f for f in frames if not f.filename.startswith(_LIBRARY_PATHS)] or frames)[-1]
        location = f"{frame.filename}, line {frame.lineno}"
        return CheckResult(subject, check, f"{format_exception(error)} ({location})")
    return CheckResult(subject, check)
