"""The modality's pretrained model as a baseline, encoded on the examples of a probed model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cpc.errors import CPCError
from cpc.inference.engine import InferenceEngine
from cpc.inference.pooling import Pooling, iter_feature_chunks
from cpc.modality.items import Item, SkippedItem
from cpc.model.hub import PRETRAINED_PREFIX
from cpc.model.model import Model, load
from cpc.registry import get_registry
from cpc.tasks.evaluation.examples import LabeledExamples


def get_pretrained_name(model: Model) -> str | None:
    """Return `pretrained:MODALITY` if a model is registered under the name of the modality."""
    modality_name = model.config.input.name
    is_registered = modality_name in get_registry().list_names("pretrained model")
    return PRETRAINED_PREFIX + modality_name if is_registered else None


def build_pretrained_engine(name: str, model: Model) -> InferenceEngine | None:
    """Return the engine of the default layer of the model `name`, or None if that is `model`."""
    pretrained = load(name, str(model.device))
    return None if pretrained.digest() == model.digest() else pretrained.build_engine()


def encode_aligned_examples(
    engine: InferenceEngine, items: Sequence[Item], reference: LabeledExamples, pool: str
) -> LabeledExamples:
    """Return the `reference` examples of `items` with the features of `engine`.

    With `pool="none"`, each example gets the frame that is nearest to its time.

    Raises:
        CPCError: If `engine` cannot encode an item that has examples.
    """
    item_indices = np.unique(reference.item_indices)
    offsets = np.append(reference.item_indices.searchsorted(item_indices), len(reference.labels))
    pooling = Pooling.from_options(engine, pool)
    features: NDArray[np.float32] | None = None
    skipped: dict[str, SkippedItem] = {}
    for item, chunk in iter_feature_chunks(pooling, [items[i] for i in item_indices], skipped):
        if features is None:
            features = np.empty((len(reference.labels), chunk.values.shape[1]), np.float32)
        start, stop = offsets[chunk.index : chunk.index + 2]
        if pooling.per_item:
            features[start] = chunk.values[0]
            continue
        # The rows overlap those of the next chunk by half a frame, and that chunk overwrites them.
        first_time = item.start + engine.get_times(1, chunk.start_frame)[0]
        times = reference.times[start:stop]
        last_time = np.inf if chunk.is_last else first_time + len(chunk.values) * engine.period
        first_row = times.searchsorted(first_time - engine.period / 2) if chunk.start_frame else 0
        last_row = times.searchsorted(last_time)
        frames = np.rint((times[first_row:last_row] - first_time) / engine.period).astype(np.intp)
        features[start + first_row : start + last_row] = chunk.values.take(frames, 0, mode="clip")
    if skipped or features is None:
        raise CPCError(f"it cannot encode {next(iter(skipped.values()))}")
    return replace(reference, features=features)
