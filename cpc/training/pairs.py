"""Two-tower training setup: from a manifest and settings to a configuration and paired clips."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from cpc.config import schema
from cpc.config.presets import build_config, merge_overrides, unflatten_keys
from cpc.config.schema import Config, PairedTowerConfig, flatten_settings, validate_settings
from cpc.data import pairs as pair_manifest
from cpc.data.corpus.discovery import Corpus
from cpc.data.corpus.items import Data
from cpc.data.corpus.splits import TRAIN, VALID, group_by_split, split_by_unit
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.items import Item, skip_item
from cpc.modality.pretrained import PretrainedSource
from cpc.model.hub import is_model_reference
from cpc.model.model import Model, load
from cpc.objectives.clip import DEFAULT_PAIR_OBJECTIVE, CLIPSettings
from cpc.plugin import PAIRS
from cpc.registry import get_component_class, get_preset_kind, get_registry
from cpc.training import datasets
from cpc.training.datasets import DecodedCorpus, TrainValidSplit, decode_corpus
from cpc.utils.files import is_output_directory
from cpc.utils.logging import logger
from cpc.utils.strings import format_count
from cpc.utils.tables import Table

_COMMON_SECTIONS = "objective", "training"
"""The settings sections that apply to both towers. Any other section is named after a column."""
_MAX_WINDOW_FRAMES = 1000
_MIN_RECORDINGS_TO_HOLD_OUT = 40
_DEFAULT_EPOCHS = 100
_DEFAULT_FINETUNING_EPOCHS = 3
_MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS = 300, 20_000


@dataclass(frozen=True)
class TowerSpec:
    """How to build the tower of one manifest column."""

    column: str
    modality: str
    base: str | Config
    """The name of a preset, or the configuration of `run`."""
    overrides: dict[str, Any]
    run: Model | None
    """The tower that `source` names, if that is a cpc model."""
    source: str | None
    """The value of `COLUMN.from`."""
    frozen: bool


@dataclass(frozen=True)
class DecodedPairs:
    """A manifest of pairs whose two columns are cached."""

    tower_specs: list[TowerSpec]
    common_settings: dict[str, Any]
    items: tuple[list[Item], list[Item]]
    """The items of each column, aligned by manifest row."""
    corpora: list[DecodedCorpus]
    """One per column, or one for both if the tower is shared."""


def decode_pairs(
    data: Data,
    columns: Sequence[str],
    preset: str,
    settings: Mapping[str, Any],
    *,
    all_splits: bool = False,
) -> DecodedPairs:
    """Apply `decode_corpus` to two columns of a manifest. Empty `columns` are inferred."""
    table = pair_manifest.open_pair_manifest(data, columns)
    columns = pair_manifest.select_pair_columns(table, columns)
    specs, common = build_tower_specs(table, columns, preset, settings)
    modalities = [build_config(spec.modality, spec.base, spec.overrides).input for spec in specs]
    first, second = pair_manifest.read_pair_items(table.path, modalities)
    second = [item.with_id(f"{item.id}#{specs[1].column}") for item in second]
    tower_items = [first + second] if _parse_objective(common).shared else [first, second]
    corpora = [
        decode_corpus(spec.modality, corpus, spec.base, spec.overrides, all_splits=all_splits)
        for spec, corpus in zip(specs, map(Corpus, tower_items), strict=False)
    ]
    return DecodedPairs(specs, common, (first, second), corpora)


def split_pairs(decoded: DecodedPairs) -> tuple[TrainValidSplit, list[Model | None]]:
    """Select and log the training and validation pairs, omitting rows with an unreadable cell.

    Returns:
        The split, and for each tower the run that initializes it, if any.
    """
    clips = {clip.item.id: clip for corpus in decoded.corpora for clip in corpus.clips}
    for corpus in decoded.corpora:
        for skipped in corpus.unreadable:
            skip_item(skipped.item, skipped.reason)
    rows = zip(*decoded.items, strict=True)
    partners = {a.id: clips[b.id] for a, b in rows if a.id in clips and b.id in clips}
    splits = group_by_split(decoded.items[0])
    train = [item for item in splits.pop(TRAIN, []) if item.id in partners]
    valid = [item for item in splits.pop(VALID, []) if item.id in partners]
    if not train:
        raise make_no_usable_input_error("training pairs")
    if valid:
        origin = "the validation split"
    elif len({item.recording_key for item in train}) >= _MIN_RECORDINGS_TO_HOLD_OUT:
        origin = "held-out pairs"
        train, valid = split_by_unit(train, datasets.VALID_FRACTION, lambda x: x.recording_key)
    else:
        origin = "the same pairs, as there are too few to hold any out"
        valid = train
    towers = " and ".join(f"{spec.column} as {spec.modality}" for spec in decoded.tower_specs)
    logger.info("Learning from %s: %s.", format_count(len(train), "pair"), towers)
    logger.info("Validating on %s: %s.", origin, format_count(len(valid), "pair"))
    datasets.log_unused_splits(splits)
    train_clips, valid_clips = ([clips[item.id] for item in items] for items in (train, valid))
    split = TrainValidSplit(_build_config(decoded, len(train)), train_clips, valid_clips, partners)
    return split, [spec.run for spec in decoded.tower_specs]


def build_tower_specs(
    table: Table, columns: Sequence[str], preset: str, settings: Mapping[str, Any]
) -> tuple[list[TowerSpec], dict[str, Any]]:
    """Return the specification of each column's tower, and the settings common to both.

    Raises:
        CPCError: A setting names no column, or the towers cannot be trained together.
    """
    sections = unflatten_keys(settings)
    preset_sections, common = _load_preset(preset, sections)
    section_names = [*columns, *_COMMON_SECTIONS]
    for key, section in sections.items():
        if _normalize_key(key) not in map(_normalize_key, section_names):
            allowed = ", ".join(section_names)
            raise CPCError(f"a setting for pairs starts with one of {allowed}, not {key}")
        if not isinstance(section.get("input", {}), Mapping):
            raise CPCError(f"`{key}.input` is a section: give one of its settings")
    objective = _parse_objective(common)
    is_shared = objective.shared
    tower_keys = [key for key in sections if key not in _COMMON_SECTIONS]
    overrides, inputs = {}, {}
    for column in columns:
        keys = [k for k in tower_keys if is_shared or _normalize_key(k) == _normalize_key(column)]
        merged = reduce(merge_overrides, [sections[key] for key in keys], dict[str, Any]())
        name = merged.get("input", {}).get("name")
        inputs[column] = pair_manifest.infer_column_modality(table, column, name)
        overrides[column] = merge_overrides(merged, {"input": inputs[column]})
    specs = [
        _build_tower_spec(index, column, preset_sections, overrides[column])
        for index, column in enumerate(pair_manifest.sort_pair_columns(table, inputs))
    ]
    if all(spec.frozen for spec in specs) and objective.projection is None:
        raise CPCError("frozen towers with no `objective.projection` leave nothing to train")
    if is_shared and specs[0].modality != specs[1].modality:
        modalities = " and ".join(spec.modality for spec in specs)
        raise CPCError(f"one shared tower cannot read both {modalities}: choose another `preset`")
    return specs, common


def flatten_pair_settings(
    preset: str, settings: Mapping[str, Any]
) -> Iterator[tuple[str, Any, str]]:
    """Yield `(key, value, description)` as `flatten_settings` does, without a manifest."""
    _, common = _load_preset(preset, unflatten_keys(settings))
    yield from flatten_settings({"objective": _parse_objective(common)})
    training = validate_settings(schema.TrainingSettings, common["training"])
    yield from flatten_settings({"training": training})
    yield "COLUMN.from", "SOURCE", "Start the tower from a run, or a Hugging Face or timm model."
    yield "COLUMN.frozen", "true", "Train only its projection into the joint space."
    yield "COLUMN.SECTION.KEY", "VALUE", "Any setting of the column's modality."


def _load_preset(name: str, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return all sections of a preset, and its common sections with `overrides` applied."""
    preset = get_registry().load_target(get_preset_kind(PAIRS), name)
    common = {"objective": {}, "training": {"window": _MAX_WINDOW_FRAMES}}
    for layer in (preset, overrides):
        common = merge_overrides(common, {k: layer[k] for k in _COMMON_SECTIONS if k in layer})
    return preset, common


def _parse_objective(common: Mapping[str, Any]) -> CLIPSettings:
    """Validate the `objective` section as the registered two-tower objective that it names."""
    section = {"name": DEFAULT_PAIR_OBJECTIVE, **common["objective"]}
    settings_class: type[CLIPSettings] = get_component_class("objective", section["name"])
    settings_class.check_tower_count(section["name"], 2)
    return validate_settings(settings_class, section)


def _normalize_key(name: str) -> str:
    return name.casefold().replace("-", "_").replace(" ", "_")


def _build_tower_spec(
    index: int, column: str, preset: Mapping[str, Any], overrides: Mapping[str, Any]
) -> TowerSpec:
    """Merge a column's `overrides` over the settings of its source, or else of the preset."""
    modality = overrides["input"]["name"]
    options = {**preset.get(modality, {}), **overrides}
    source = None if options.get("from") is None else str(options["from"])
    frozen = (options if source else overrides).get("frozen", False)
    if not isinstance(frozen, bool):
        raise CPCError(f"`{column}.frozen={frozen!r}` must be true or false")
    if frozen and not source:
        raise CPCError(f"`{column}.frozen` needs pretrained weights: set `{column}.from`")
    base: str | Config = "default"
    run = None
    if not source:
        defaults = preset.get(modality, {})
    elif is_model_reference(source) or is_output_directory(Path(source)):
        run = _select_tower(load(source, "cpu"), modality, column, index)
        base = run.config.model_copy(update={"joint": None})
        defaults = {"training": {"init": run.digest()}}
    else:
        defaults = get_component_class("modality", modality).pretrained(PretrainedSource(source))
    merged = merge_overrides(merge_overrides(defaults, overrides), schema.SINGLE_TOWER_OVERRIDES)
    settings = {key: value for key, value in merged.items() if key not in ("from", "frozen")}
    return TowerSpec(column, modality, base, settings, run, source, frozen)


def _select_tower(model: Model, modality: str, column: str, index: int) -> Model:
    """Return the tower of `model` for `modality`. If it has two, match `column`, then `index`."""
    model.check_causal(f"`{column}.from`")
    towers = [tower for tower in model.towers() if tower.config.input.name == modality]
    if not towers:
        raise CPCError(f"`{column}.from` needs a tower for {modality}, which {model.folder} lacks")
    matches = (t for t in towers if [*map(_normalize_key, t.columns)] == [_normalize_key(column)])
    return next(matches, towers[min(index, len(towers) - 1)])


def _build_config(decoded: DecodedPairs, pair_count: int) -> Config:
    """Combine the fitted tower configurations, and derive the default step count."""
    common = decoded.common_settings
    width = _parse_objective(common).projection
    towers = []
    for spec, corpus in zip(decoded.tower_specs, decoded.corpora * 2, strict=False):
        tower = corpus.config.model_dump(mode="json", include=schema.TOWER_SECTIONS)
        tower.pop("filter_bank", None)  # The features of a pair's tower are its projection.
        # A shared tower was fitted once, so restore the input settings that name this column.
        for key in tower["input"]:
            if spec.overrides["input"].get(key) == spec.column:
                tower["input"][key] = spec.column
        tower["joint"] = PairedTowerConfig(
            column=spec.column, width=width, source=spec.source, frozen=spec.frozen
        )
        towers.append(tower)
    config = schema.parse_config(towers[0] | common | {"partner": towers[1]})
    is_finetuning = any(spec.source and not spec.frozen for spec in decoded.tower_specs)
    epochs = _DEFAULT_FINETUNING_EPOCHS if is_finetuning else _DEFAULT_EPOCHS
    steps = epochs * pair_count // config.training.batch_size
    steps = min(max(steps, _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS)
    budget = {"default_steps": common["training"].get("default_steps", steps)}
    return config.model_copy(update={"training": config.training.model_copy(update=budget)})
