"""The user-facing `Model`, and `load`, which opens one from a checkpoint."""

import copy
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from cpc.config.schema import SINGLE_TOWER_OVERRIDES, TOWER_SECTIONS, Config, parse_config
from cpc.data.corpus.items import Data
from cpc.device import DeviceConfig
from cpc.errors import CPCError, ReadError
from cpc.inference.device_engine import DeviceInferenceEngine
from cpc.inference.engine import Features, InferenceEngine, ItemFailure
from cpc.inference.pooling import Pooling, stack_layers
from cpc.inference.streaming import Stream
from cpc.modality.items import Item, open_sources
from cpc.model.checkpoint import WEIGHTS_FILENAME, load_config, load_tensors, load_weights
from cpc.model.feature_module import FeatureModule
from cpc.model.hub import find_backbone_class, read_external_model_type, resolve_run_directory
from cpc.model.network import CLASSES_BY_AXES, PretrainingModule
from cpc.nn.tower import ALL_LAYERS, Backbone
from cpc.utils.files import hash_json
lazy from cpc.model.backbone import load_backbone_model
lazy from cpc.model.external import load_external_model

type Layer = str | int | None
"""A name from `Model.layers`, `"all"`, or None for the default. A number stands for its digits."""


class Model:
    """A network in evaluation mode with its configuration, from `cpc.train` or `cpc.load`.

    Attributes:
        config: Every setting of the model and of its training.
        network: The `nn.Module` that holds the tower and the objective.
        folder: The run directory. For a model that has none, a directory in the cache.
        device: The device of the network.
    """

    is_causal = True
    """False for an external model, whose frames depend on later input, so that it cannot stream."""

    def __init__(
        self, config: Config, network: PretrainingModule, folder: Path, device: str = "auto"
    ) -> None:
        self.config = config
        self.folder = folder
        self.device = DeviceConfig.resolve(device).device
        self.network = network.to(self.device).eval()
        self.columns = [tower.joint.column for tower in config.towers if tower.joint]
        """The manifest column of each tower of a two-tower model. Other models have none."""
        self._default_layer = config.layer

    @property
    def layers(self) -> list[str]:
        """The names that `layer` accepts besides `"all"`, from the input to the output."""
        return list(self.tower(None).network.tower.list_layer_widths())

    def towers(self) -> list[Model]:
        """Return each tower as a `Model` that shares its parameters with this one."""
        return self._towers if len(self.columns) > 1 else [self]

    def tower(self, column: str | None) -> Model:
        """Return the tower that was trained on the manifest column `column`, ignoring case.

        Args:
            column: One of `columns`, or None for a model with one tower.

        Raises:
            CPCError: If `column` does not identify a tower.
        """
        if column is None and len(self.columns) < 2:
            return self
        for name, tower in zip(self.columns, self.towers(), strict=False):
            if name.casefold() == (column or "").casefold():
                return tower
        if not self.columns:
            raise CPCError(f"`tower={column!r}` needs two towers, but {self.folder} has one")
        choices = " or ".join(self.columns) + (f", not {column!r}" if column else "")
        raise CPCError(f"{self.folder} has two towers, so `tower` must be {choices}")

    def encode(self, source: Data, sample_rate: float | None = None, **options: Any) -> Features:
        """Return the features of one recording.

        Args:
            source: A path, the bytes of a file, a file object, an array, a tensor, a data frame, a
                `Recording`, or a Hugging Face dict with `array` and `sampling_rate`.
            sample_rate: The rate of an array or a tensor, in samples per second.
            **options: The keyword arguments of `encode_batch`.

        Raises:
            ReadError: If `source` is unreadable or too short, or holds several recordings.
        """
        features = self.encode_batch([source], sample_rate, **options)
        if (count := len(features)) > 1:
            raise ReadError(f"`source` holds {count} recordings: pass it to encode_batch in a list")
        return features[0]

    def encode_batch(
        self,
        sources: Sequence[Data],
        sample_rate: float | None = None,
        *,
        layer: Layer = None,
        precision: str = "fp32",
        pool: str | None = None,
        window: int | None = None,
        hop: int | None = None,
        encoding: str | None = None,
    ) -> list[Features]:
        """Return the features of every recording of every source, in order.

        Args:
            sources: A list of anything that `encode` takes.
            sample_rate: The rate of the arrays and tensors, in samples per second.
            layer: One of `layers`, or `"all"`, which stacks layers of equal width on a new first
                axis and otherwise joins them along the last. The default depends on the model.
            precision: The precision of the computation, such as `"bf16"`. Results are float32.
            pool: `"none"`, `"default"`, or statistics joined by hyphens, such as `"mean-std"`.
            window: Pool sliding windows of this many frames instead of whole items.
            hop: The frames between windows. The default is half of `window`.
            encoding: The encoding of text files that are not UTF-8 or UTF-16, such as `"cp1252"`.

        Raises:
            ReadError: If a source is unreadable or too short.
            CPCError: If an option is invalid.
        """
        engine = self.build_engine(layer, precision)
        pooling = None
        if engine.pools_by_default or (pool, window, hop) != (None, None, None):
            pooling = Pooling.from_options(engine, pool, window, hop)
        with open_sources(sources, sample_rate, self.config.input.suffixes) as opened:
            items = [replace(item, encoding=encoding) for item in opened]
            return self._encode_sources(items, engine, pooling)

    def _encode_sources(
        self, source_items: list[Item], engine: InferenceEngine, pooling: Pooling | None
    ) -> list[Features]:
        recordings = []  # Gaps divide a recording into several items.
        for item in source_items:
            try:
                items = self.config.input.expand(item)
            except ReadError, OSError:
                items = [item]  # Reading it fails too, which reports the reason.
            recordings += [[*group] for _, group in groupby(items, lambda i: i.recording_index)]
        items = [item for recording in recordings for item in recording]
        per_item = pooling is not None and pooling.per_item
        segments = _encode_items(pooling or engine, items, per_item)
        positions = None if per_item else engine.get_positions()
        joined = [_concatenate_segments(items, segments, positions) for items in recordings]
        if len(engine.layer_widths) == 1:
            return joined
        columns = (pooling or Pooling(engine)).layer_columns
        return [replace(each, values=stack_layers(each.values, columns)) for each in joined]

    def stream(self, sample_rate: float | None = None, *, layer: Layer = None) -> Stream:
        """Open a stream for one recording that arrives in chunks at `sample_rate`.

        The stream's `push(chunk)` and `flush()` return the `Features` of the completed frames.

        Raises:
            CPCError: If the model is not causal, has no time axis or rejects `sample_rate`.
        """
        self._check_time_axis("stream")
        return Stream(self.build_engine(layer), sample_rate)

    def module(self, layer: Layer = None) -> FeatureModule:
        """Return a trainable copy of a sequence model, up to `layer`.

        It maps padded samples `(batch, time[, channels])` and their lengths to features
        `(batch, frames, width)` and their lengths. With `"all"`, the layers are joined on the last
        axis, and its attribute `layer_columns` gives the slice of each.

        Raises:
            CPCError: If the model is not causal, or has no time axis.
        """
        self._check_time_axis("module")
        layer = self.resolve_layer(layer)
        return FeatureModule(self.config.input, self.network.tower, layer).train()

    def backbone(self) -> Backbone:
        """Return a trainable copy of a grid model's encoder, from whole grids to feature maps."""
        return Backbone(self.tower(None).network.tower).train()

    def untrained(self) -> Model:
        """Return the same architecture with its seeded initial parameters, as a baseline."""
        network = PretrainingModule.create_initialized(self.config)
        # Like the input statistics, a filter bank is fitted to the data without any training.
        network.tower.filter_bank = copy.deepcopy(self.network.tower.filter_bank)
        return Model(self.config, network, self.folder, str(self.device))

    def digest(self) -> str:
        """Return a hash of the settings and of the towers' current parameters and buffers."""
        tensor_hashes = {
            f"{index}.{name}": hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()
            for index, tower in enumerate(self.network.towers)
            for name, tensor in tower.state_dict().items()
        }
        return hash_json(self.config.model_dump(mode="json"), tensor_hashes)

    def build_engine(self, layer: Layer = None, precision: str = "fp32") -> InferenceEngine:
        # This is for the package's own tasks. Without a docstring, the API page omits it.
        layer = self.resolve_layer(layer)
        tower, has_context = self.network.tower.select_layer(layer)
        context = tower.context if has_context else None
        engine_class = CLASSES_BY_AXES[self.config.input.axes].engine
        if self.device.type == "cuda" and engine_class is InferenceEngine:
            engine_class = DeviceInferenceEngine
        stages = self.config.input, tower.geometry, tower.latents, context
        device_config = DeviceConfig(self.device)
        if precision != device_config.precision:
            device_config = DeviceConfig.resolve(str(self.device), precision)
        pooling = "mean" if self.config.joint else None
        widths = self.network.tower.select_layer_widths(layer)
        return engine_class(*stages, device_config, pooling=pooling, layer_widths=widths)

    def resolve_layer(self, layer: Layer) -> str:
        # Returns the validated name. Like `build_engine`, this is for the package's own tasks.
        name = self.tower(None)._default_layer if layer in (None, "") else str(layer)
        if not self.tower(None).network.tower.select_layer_widths(name):
            raise CPCError(f"`{layer=}` must be {', '.join(self.layers)} or {ALL_LAYERS}")
        return name

    def check_causal(self, operation: str) -> None:
        # An external model raises `CPCError`, since it cannot be streamed, trained or saved.
        pass

    @cached_property
    def _towers(self) -> list[Model]:
        common = self.config.model_dump(mode="json", include={"training"}) | SINGLE_TOWER_OVERRIDES
        models = []
        for settings, tower in zip(self.config.towers, self.network.towers, strict=True):
            config = parse_config(settings.model_dump(mode="json", include=TOWER_SECTIONS) | common)
            network = PretrainingModule(config, tower)
            models.append(Model(config, network, self.folder, str(self.device)))
        return models

    def _check_time_axis(self, method: str) -> None:
        self.check_causal(f"model.{method}")
        if not self.network.tower.supports_streaming:
            modality = self.config.input.name
            raise CPCError(f"model.{method} needs a time axis, but the model reads {modality}")

    def __repr__(self) -> str:
        modalities = " and ".join(tower.input.name for tower in self.config.towers)
        return f"<cpc.Model {modalities} from {self.folder}, on {self.device}>"


def load(run: str | os.PathLike[str], device: str = "auto") -> Model:
    """Load a model from its checkpoint. No code from the checkpoint is run.

    Args:
        run: A run directory, `"pretrained:NAME"` for a model that a plugin provides, or
            `"hf://OWNER/NAME[@REVISION]"` for a model on the Hugging Face Hub. A directory or a
            Hub model may also be a transformers or timm checkpoint that a plugin adapts.
        device: A torch device, or `"auto"` for a GPU if there is one.

    Raises:
        CPCError: If a file is missing or damaged, or a plugin that the model needs is missing.
    """
    directory = resolve_run_directory(run)
    if read_external_model_type(directory):
        if settings_class := find_backbone_class(directory):
            return load_backbone_model(settings_class, os.fspath(run), directory, device)
        return load_external_model(os.fspath(run), directory, device)
    config = load_config(directory)
    network = PretrainingModule(config)
    load_weights(network, load_tensors(directory / WEIGHTS_FILENAME))
    return Model(config, network, directory, device)


def as_model(run: Model | str | os.PathLike[str]) -> Model:
    """Return `run` if it is a `Model`, and otherwise load it."""
    return run if isinstance(run, Model) else load(run)


def _encode_items(
    encoder: InferenceEngine | Pooling, items: Sequence[Item], per_item: bool
) -> Iterator[Features]:
    # A bytearray grows in place, whereas concatenating chunks would hold the result twice.
    buffers = [bytearray() for _ in items]
    row_counts = [0] * len(items)
    for event in encoder.encode_items(items):
        if isinstance(event, ItemFailure):
            raise ReadError(f"{items[event.index]}: {event.error}") from event.error
        buffers[event.index] += event.values.tobytes()
        row_counts[event.index] = event.start_frame + len(event.values)
        feature_dim = event.values.shape[1]
    for item, buffer, row_count in zip(items, buffers, row_counts, strict=True):
        times = item.start + encoder.get_times(row_count)
        values = np.frombuffer(buffer, np.float32).reshape(-1, feature_dim)
        yield Features(values, times.mean(keepdims=True) if per_item else times)


def _concatenate_segments(
    items: list[Item], features: Iterator[Features], positions: Any
) -> Features:
    """Consume the features of `items`, which are the segments of one recording, and join them."""
    segments = list(islice(features, len(items)))
    times = np.concatenate([segment.times for segment in segments])
    arrays = [segment.values for segment in segments]
    values = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return Features(values, times, items[0].to_timestamps(times), positions)
