"""The features that an evaluation scores: those of a model on a corpus, or stored ones."""

import os
from dataclasses import dataclass
from pathlib import Path

from cpc.data.corpus.discovery import find_corpus, iter_data_files
from cpc.device import DeviceConfig
from cpc.errors import CPCError
from cpc.features.store import METADATA_FILENAME
from cpc.inference.engine import InferenceEngine
from cpc.modality.base import read_validated_blocks
from cpc.modality.items import Item
from cpc.model.hub import read_external_model_type
from cpc.model.model import Layer, Model, as_model
from cpc.model.network import CLASSES_BY_AXES
from cpc.tasks.evaluation.results import STORED, TRAINED, UNTRAINED
from cpc.tasks.evaluation.stored_features import FEATURE_SUFFIXES, open_feature_directory
from cpc.utils.files import is_output_directory

type RunOrFeatures = Model | str | os.PathLike[str]
"""A model, a run directory, or a directory of stored features."""


@dataclass(frozen=True)
class FeatureSource:
    """Items, and the inference engine that yields their features."""

    pipeline: InferenceEngine
    items: list[Item]
    model: Model | None = None
    """None for stored features."""
    layer: str | None = None

    @classmethod
    def open(
        cls,
        run: RunOrFeatures,
        data: str | Path | None,
        layer: Layer,
        frame_rate: float | None,
    ) -> FeatureSource:
        """Open a model with its corpus, or a directory of stored features.

        Args:
            run: A model, a run directory, or a directory of stored features.
            data: The corpus. With stored features, a manifest or None.
            layer: The model's layer, or None for its default.
            frame_rate: Frames per second of stored features that `cpc.extract` did not write.

        Raises:
            CPCError: If an argument is missing, or does not apply to this kind of `run`.
        """
        if not isinstance(run, Model) and is_feature_directory(run):
            name = None if layer is None else str(layer)
            return cls(*open_feature_directory(Path(run), data, frame_rate, name), layer=name)
        model = as_model(run)
        if data is None or frame_rate:
            raise CPCError("a model needs the data to encode, and takes no `frame_rate`")
        layer = model.resolve_layer(layer)
        engine = model.build_engine(layer)
        return cls(engine, find_corpus(data, model.config.input).items, model, layer)

    @property
    def name(self) -> str:
        """The key of these features in a result."""
        return TRAINED if self.model else STORED

    @property
    def feature_dim(self) -> int:
        """The width of the features, and at least that of a model's context network."""
        if not self.model:
            return self.pipeline.modality.width
        return max(self.model.network.tower.context.width, sum(self.pipeline.layer_widths.values()))

    def get_model_digest(self) -> str | None:
        """Return the model's digest, or None for stored features."""
        return self.model.digest() if self.model else None

    def measure_duration(self, item: Item) -> float:
        """Read `item` and return its duration in seconds. Raises `ReadError` on failure."""
        modality = self.pipeline.modality
        blocks = read_validated_blocks(modality, item) if self.model else modality.read(item)
        return sum(map(len, blocks)) / modality.rate

    def check_time_axis(self, task_name: str) -> None:
        """Raise a `CPCError` that names `task_name` if the model encodes grids."""
        if self.model and self.model.config.input.axes == 2:
            raise CPCError(f"{task_name} needs a model with a time axis")

    def build_baseline_pipelines(self) -> dict[str, InferenceEngine]:
        """Return engines by result key: the baselines, the untrained network, and this source.

        All have the same frame rate, so they are scored on the same examples. Stored features have
        no baselines.
        """
        engine, engines = self.pipeline, {}
        if self.model:
            cpu = DeviceConfig.resolve("cpu")
            for name, encoder in engine.modality.baselines(engine.geometry.hop).items():
                stages = engine.modality, engine.geometry.align_span(encoder.span), encoder, None
                engine_class = CLASSES_BY_AXES[engine.modality.axes].engine
                engines[name] = engine_class(*stages, cpu, pooling=engine.pooling)
            engines[UNTRAINED] = self.model.untrained().build_engine(self.layer)
        return engines | {self.name: engine}


def is_feature_directory(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` holds stored features.

    Callers treat every other path as a run, so that loading it reports what is wrong.
    """
    if Path(path, METADATA_FILENAME).exists():
        return True
    if not os.path.isdir(path) or is_output_directory(Path(path)):
        return False
    if read_external_model_type(Path(path)):
        return False
    return any(file.suffix.lower() in FEATURE_SUFFIXES for file in iter_data_files(Path(path)))
